"""Talks to tests/support/native/driver.cc."""

import contextlib
import os
import struct
import subprocess

import numpy as np

from tests.support import oracle
from tests.support.harness import ALPHA
from tests.support.oracle import BF16, F16, F32

CODES = {F32: 0, BF16: 1, F16: 2}
GRADIENTS = ("dx", "dgx", "dbeta", "dgamma")


class Driver:
    def __init__(self, process):
        self.process = process
        self.name = process.stdout.readline().decode().strip()  # For cpu, the instruction set.

    def _read(self, like):
        results = {}
        for name, (shape, dtype) in like.items():
            data = self.process.stdout.read(int(np.prod(shape)) * dtype.itemsize)
            assert data, "the driver stopped; see its report on stderr"
            results[name] = np.frombuffer(data, dtype).reshape(shape)
        return results

    def check(self, shape, dtypes=(F32, F32), threads=1, misaligned=False, bounds=oracle.BOUNDS):
        """Runs one [groups, rows, width] problem against the oracle, and returns its bytes."""
        (groups, rows, width), (dtype, gx_dtype) = shape, dtypes
        parameter_dtype = dtype if self.name == "ascend" else F32
        cases = [
            oracle.inputs((rows, width), *dtypes, parameter_dtype, seed=g) for g in range(groups)
        ]
        x, gx, gamma, beta, dy = map(np.stack, zip(*cases, strict=True))
        codes = (CODES[array.dtype] for array in (x, gx, gamma))
        header = struct.pack("8q2d", *shape, *codes, threads, misaligned, ALPHA, 1e-6)
        self.process.stdin.write(header + b"".join(a.tobytes() for a in (x, gx, dy, gamma, beta)))
        self.process.stdin.flush()

        statistic, total = ((groups, rows, 1), F32), ((groups, width), F32)
        results = self._read({"y": (shape, dtype), "mean": statistic, "rstd": statistic})
        gradients = dict(
            zip(GRADIENTS, [(shape, dtype), (shape, gx_dtype), total, total], strict=True)
        )
        results |= self._read(gradients)
        each = [oracle.solve(case, ALPHA) for case in cases]
        references = {name: np.stack([solved[name] for solved in each]) for name in results}
        oracle.assert_within(results, references, bounds, ["y", "rstd", *GRADIENTS])
        if self.name != "ascend":
            for name, result in self._read(gradients).items():  # n now inherits y's rounding.
                bound = 2 * max(bounds[dtype], bounds[result.dtype])
                assert oracle.error(result, references[name]) <= bound, name
        return b"".join(result.tobytes() for result in results.values())


@contextlib.contextmanager
def running(*command, **environment):
    """The driver must also exit cleanly, which is when leaks are reported."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        yield Driver(process)
    assert process.returncode == 0
