"""Talks to tests/support/native/driver.cc."""

import contextlib
import os
import struct
import subprocess

import numpy as np

from tests.support import forms, oracle
from tests.support.oracle import ALPHA, BF16, F16, F32

CODES = {F32: 0, BF16: 1, F16: 2}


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

    def _send(self, problems, threads, misaligned, norm, return_sum, alpha):
        cases = [case | {"dy": dy} for case, dy in problems]
        arrays = {name: np.stack([case[name] for case in cases]) for name in cases[0]}
        has_branch = "gx" in arrays
        arrays.setdefault("gx", arrays["x"])  # Sent, but not used.
        shape, rate = arrays["x"].shape, oracle.RATE if "dropout_key" in arrays else 0
        if rate:
            arrays["row_key"] = np.uint32(
                [[*key, row] for key in arrays["dropout_key"] for row in range(shape[1])]
            )
        request = [*shape, *(CODES[arrays[name].dtype] for name in ("x", "gx", "dy", "gamma"))]
        request += [threads, misaligned, *(name in arrays for name in oracle.VECTORS)]
        request += [round(rate * 2**16), norm == "rms", return_sum, has_branch]
        request += [alpha, 1e-6, 1 / (1 - rate)]
        self.process.stdin.write(struct.pack("16q3d", *request))
        for name in ("x", "gx", "dy", "gamma", "beta", *oracle.VECTORS, "row_key"):
            if name in arrays:
                self.process.stdin.write(arrays[name].tobytes())
        self.process.stdin.flush()

    def check(
        self,
        shape,
        dtypes=(F32, F32),
        threads=1,
        misaligned=False,
        bounds=oracle.BOUNDS,
        options=(),
        norm="layer",
        return_sum=False,
        offset=0,
        y_dtype=None,
        has_branch=True,
        alpha=ALPHA,
    ):
        """Runs one [groups, rows, width] problem against the oracle, and returns its bytes."""
        (groups, rows, width), (dtype, gx_dtype) = shape, dtypes
        y_dtype = dtype if y_dtype is None else y_dtype
        alpha = alpha if has_branch else 1
        problems = [
            forms.inputs(
                shape[1:], dict(options), *dtypes, seed=g, y_dtype=y_dtype, has_branch=has_branch
            )
            for g in range(groups)
        ]
        for case, _ in problems:
            case["x"] += dtype.type(offset)
        if self.name == "ascend":
            for case, _ in problems:
                case |= {name: case[name].astype(dtype) for name in ("gamma", "beta")}
        self._send(problems, threads, misaligned, norm, return_sum, alpha)

        statistic, total = ((groups, rows, 1), F32), ((groups, width), F32)
        outputs = {"y": (shape, y_dtype)} | ({"mean": statistic} if norm == "layer" else {})
        outputs |= {"rstd": statistic} | ({"h": (shape, dtype)} if return_sum else {})
        results = self._read(outputs)
        sums = ["beta", "gamma", *(name for name in oracle.VECTORS if name in options)]
        gradients = {"dx": (shape, dtype)} | ({"dgx": (shape, gx_dtype)} if alpha != 1 else {})
        gradients |= {f"d{name}": total for name in sums}
        results |= self._read(gradients)
        formula = {"norm": norm, "alpha": alpha}
        each = [
            oracle.solve_case(case, (dy, case["x"]), h=results["h"][group], **formula)[0]
            if return_sum
            else oracle.solve_case(case, dy, **formula)[0]
            for group, (case, dy) in enumerate(problems)
        ]
        references = {name: np.stack([solved[name] for solved in each]) for name in results}
        bounds = oracle.off_centre(references) if offset else bounds
        oracle.assert_within(results, references, bounds, results.keys() - {"mean"})
        if self.name != "ascend" and not return_sum:
            for name, result in self._read(gradients).items():  # n now inherits y's rounding.
                bound = 2 * max(bounds[y_dtype], bounds[result.dtype])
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
