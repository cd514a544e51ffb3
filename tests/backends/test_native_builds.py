"""The C++ alone: under sanitizers, with 16 lanes, and on older processors under QEMU."""

import functools
import itertools
import platform

import pytest

from tests.backends.test_sweeps import CPU_PROBLEMS, OTHER_FORMS, RAGGED_MASKS, TAILS, in_turn
from tests.support import driver, oracle, processor, stand_ins
from tests.support.builds import build, require
from tests.support.forms import ALONE, FUSED, RMS, SUM, USUAL
from tests.support.oracle import BF16, F16, F32, KERNEL_DTYPES

pytestmark = pytest.mark.slow


def check_cpu(*command, isa, **environment):
    """One thread and seven give the same bits, whether or not the arrays are aligned."""
    with driver.running(*command, "cpu", **environment) as cpu:
        assert cpu.name == isa
        for shape, dtypes, options, formula in CPU_PROBLEMS:
            check = functools.partial(cpu.check, shape, dtypes, options=options, **formula)
            assert check() == check(7, misaligned=True)


@pytest.mark.parametrize(
    ("variant", "isa"),
    [*(("address", isa) for isa in processor.runnable()), ("thread", "baseline")],
)
def test_cpu(variant, isa):
    check_cpu(build(variant, "driver") / "driver", isa=isa, JAX_DEEPNORM_CPU_ISA=isa)


def test_cpu_with_the_16_lanes_of_avx512_in_generic_code():
    wide, usual = (build(variant, "driver") / "driver" for variant in ("16_lanes", "plain"))
    check_cpu(wide, isa="baseline")
    with driver.running(wide, "cpu") as cpu, driver.running(usual, "cpu") as four_lanes:
        assert cpu.check((1, 9, 1000)) != four_lanes.check(
            (1, 9, 1000)
        )  # It sums in another order.
        for width in TAILS:
            cpu.check((1, 9, width), offset=100)
            cpu.check((1, 9, width), offset=100, **ALONE)
        for width in RAGGED_MASKS:
            cpu.check((1, 19, width), options=USUAL)


@pytest.mark.parametrize("variant", ["address", "thread"])
def test_cpu_with_the_most_tasks_on_many_threads(variant):
    with driver.running(build(variant, "driver") / "driver", "cpu") as cpu:
        cpu.check((1, 8200, 1024), threads=100)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")
@pytest.mark.parametrize(("model", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
@pytest.mark.release
def test_cpu_on_older_processors(model, isa):
    """No newer instruction may leak into the code that they run."""
    check_cpu(require("qemu-x86_64"), "-cpu", model, build("release", "driver") / "driver", isa=isa)


@pytest.mark.parametrize("variant", ["address", "thread"])
@pytest.mark.parametrize("soc", ["Ascend910B3", "Ascend310P3"])
def test_ascend_from_many_threads_by_both_routes(variant, soc, tmp_path):
    home = stand_ins.install_cann(tmp_path, variant=variant)
    program = build(variant, "driver") / "driver"
    with driver.running(program, "ascend", ASCEND_HOME_PATH=home, FAKE_CANN_SOC=soc) as npu:
        for shape, dtype in itertools.product([(1, 8, 64), (3, 5, 19), (2, 99, 300)], [F32, F16]):
            npu.check(shape, (dtype, dtype), threads=6, bounds=oracle.VENDOR_BOUNDS)


@pytest.mark.parametrize("period", [61, 67, 71])
def test_ascend_error_paths(period, tmp_path):
    """Every so many CANN calls fails, and the driver tries again."""
    home = stand_ins.install_cann(tmp_path, variant="address")
    program = build("address", "driver") / "driver"
    with driver.running(
        program, "ascend", ASCEND_HOME_PATH=home, FAKE_CANN_FAIL_EVERY=period
    ) as npu:
        for width in range(17, 80):
            npu.check((1, 4, width), (BF16, BF16), bounds=oracle.VENDOR_BOUNDS)


# Each size of team and number of packs, with and without 16-byte accesses.
CUDA_WIDTHS = [8, 24, 56, 128, 200, 512, 768, 1536, 2560, 4000, 16384]
CUDA_WIDTHS += [7, 13, 17, 36, 63, 101, 255, 511, 1001, 1025, 4097]
CUDA_WIDTHS += [16385, 16388, 16392, 17411]  # In tiles, the last of which is very short.
CUDA_OPTIONS = [(FUSED, {}), (USUAL, RMS | SUM), ({}, RMS), (FUSED, SUM)]


def on_the_cuda_stand_in(**environment):
    program = build("address", "cuda_driver") / "cuda_driver"
    options = "detect_stack_use_after_return=0"  # It cannot follow fibers.
    return driver.running(program, "cuda", ASAN_OPTIONS=options, **environment)


@pytest.mark.parametrize("dtypes", KERNEL_DTYPES, ids=str)
def test_cuda_kernels_on_the_host(dtypes):
    """Here `threads` is the workspace's room for slabs. The dtypes take turns at the options."""
    with on_the_cuda_stand_in() as gpu:
        for turn, width in enumerate(CUDA_WIDTHS, KERNEL_DTYPES.index(dtypes)):
            rows = 2 + 2500 // width
            options, formula = CUDA_OPTIONS[turn % len(CUDA_OPTIONS)]
            gpu.check((1, rows, width), dtypes, threads=0)
            gpu.check((2, rows, width), dtypes, threads=3, options=options, **formula)
        gpu.check((1, 9, 256), dtypes, threads=2, misaligned=True, options=FUSED)
        gpu.check((41, 2, 24), dtypes, threads=1)  # More groups than a grid has.


def test_cuda_kernels_with_no_branch_or_a_narrow_y():
    with on_the_cuda_stand_in() as gpu:
        for shape, dtypes, options, formula in OTHER_FORMS:
            gpu.check(shape, dtypes, options=options, **formula)
        gpu.check((1, 2, 16392), y_dtype=BF16, **ALONE)  # In tiles.


def test_cuda_kernels_with_many_rows():
    with on_the_cuda_stand_in() as gpu:
        for shape in [(1, 67, 8200), (1, 67, 4200), (1, 17000, 8)]:  # More than one flush takes.
            gpu.check(shape, (BF16, BF16), options=USUAL)
        gpu.check((1, 70, 1032), (F32, BF16), threads=64, options=FUSED)  # Teams with barriers.
        gpu.check((1, 37, 520), threads=64)
        gpu.check((2, 20, 16385), threads=2)  # More rows than a grid has blocks.


def test_cuda_kernels_on_a_card_of_full_size():
    """Only here are there more slabs than AddSlabs has warps, as there always are on a real one."""
    with on_the_cuda_stand_in(FAKE_CUDA_MULTIPROCESSORS=132) as gpu:
        gpu.check((1, 300, 520), (BF16, BF16), threads=256, options=USUAL)
        gpu.check((2, 70, 1032), (F32, BF16), threads=40, options=FUSED)
        gpu.check((34, 30, 264), threads=8)  # Several waves of blocks.


def test_cuda_kernels_on_a_t4():
    """It has little shared memory, and cannot copy in the background."""
    with on_the_cuda_stand_in(FAKE_CUDA_ARCHITECTURE=75) as gpu:
        for width, dtypes in in_turn([64, 1024, 3072, 3080, 8192]):
            gpu.check((1, 3 + 20000 // width, width), dtypes, threads=2, options=FUSED)
            gpu.check((1, 3 + 20000 // width, width), dtypes, options=USUAL, **SUM)
        gpu.check((1, 67, 4200), (F16, F16), options=USUAL)
