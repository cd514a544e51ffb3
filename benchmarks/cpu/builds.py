"""Times the installed CPU kernels beside those of another commit, compiler or instruction set."""

import importlib.util
import itertools
import os
import pathlib
import shutil
import statistics
import tempfile
from unittest import mock

import jax

from benchmarks import cases, printing, timing
from benchmarks.cpu import times
from benchmarks.cpu.calls import CALLS, Call
from jax_deepnorm._ffi import custom_call, modules

OTHER = "other"  # In the place of a backend's name.


def register_other(path: pathlib.Path, instruction_set: str) -> str:
    """Returns the instruction set that it will run, which is its best if none is named."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(path, folder)  # One file is loaded only once, with one instruction set.
        spec = importlib.util.spec_from_file_location(f"{OTHER}.{modules.NATIVE.name}", copy)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    for target, capsule in module.cpu.items():
        jax.ffi.register_ffi_target(modules.target_name(OTHER, target), capsule)
    with mock.patch.dict(os.environ, JAX_DEEPNORM_CPU_ISA=instruction_set):
        return module.cpu_instruction_set()


def other_timer(call: Call, case: cases.Case, dy: object, passes: str) -> timing.Timer:
    def target_name(_: str, target: str) -> str:
        return modules.target_name(OTHER, target)

    with mock.patch.object(custom_call, "target_name", side_effect=target_name) as named:
        timer = times.timer(call, None, case, dy, passes)
        if passes != "both":  # Checking the results has lowered both passes already.
            named.reset_mock()
        timer(1)
    assert named.called, "JAX reused a program that calls the installed kernels"
    return timer


def compare(
    call: Call, shape: tuple[int, ...], dtype: str, passes: str, rounds: int
) -> list[float]:
    """The other build's share of `a + b`, the installed one's, and its time over the other's."""
    case, dy = times.inputs(call, shape, dtype)
    timers = {
        "installed": times.timer(call, None, case, dy, passes),
        OTHER: other_timer(call, case, dy, passes),
        "add": times.add_timer(case["x"]),
    }
    installed, other, add = timing.interleave(timers, rounds, seconds=0.015).values()
    shares = (times.share_of_add(call, passes, each, add) for each in (other, installed))
    return [*shares, installed.over(other).median]


def main() -> None:
    parser = times.parser_of_cases("benchmarks.cpu.builds", __doc__)
    installed = modules.NATIVE.load()
    parser.add_argument(
        "other",
        nargs="?",
        type=pathlib.Path,
        default=installed.__file__,
        help="its file _jax_deepnorm_native.*, if it is not the installed one",
    )
    parser.add_argument("--instruction-set", default="", help="the other build's, such as avx2")
    parser.add_argument("--passes", nargs="+", choices=times.PASSES, default=times.PASSES[:2])
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    other = register_other(options.other, options.instruction_set)
    print(f"{printing.processor()}; installed: {installed.cpu_instruction_set()}; other: {other}")
    for name, passes in itertools.product(options.calls, options.passes):
        call = CALLS[name]
        found = {
            f"{shape} {dtype}": compare(call, shape, dtype, passes, options.rounds)
            for shape, dtype in itertools.product(options.shapes or call.shapes, options.dtypes)
        }
        columns = zip(*found.values(), strict=True)
        found["Geometric mean"] = list(map(statistics.geometric_mean, columns))
        header = [
            f"{name}, {passes}",
            "Other's share of a + b",
            "Installed one's",
            "Time over other's",
        ]
        rows = [[title, *(f"{ratio:.2f}" for ratio in row)] for title, row in found.items()]
        print(f"\n{printing.table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
