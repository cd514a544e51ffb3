"""What is particular to the CPU kernels: instruction sets, threads and memory."""

import ctypes
import hashlib
import os
import sys

import jax
import numpy as np
import pytest

from tests.support import forms, harness, oracle, processor
from tests.support.forms import FUSED, GATED, PRE_NORM, SUM, USUAL
from tests.support.harness import SAVES
from tests.support.oracle import BF16, F32

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


def digest():
    arrays = []
    for shape, dtype in [((3001, 515), F32), ((20000, 64), BF16), ((9, 70001), F32)]:
        function = harness.both_primitives("cpu")
        arrays += harness.run("cpu", function, *oracle.inputs(shape, dtype)).values()
        function = harness.with_gradients(harness.ours("cpu"))
        arrays += harness.run("cpu", function, *forms.inputs(shape, dtype=dtype)).values()
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


@linux
@pytest.mark.slow
def test_the_same_bits_on_every_run_and_for_any_number_of_threads():
    script = """
        import os, sys
        os.sched_setaffinity(0, [int(sys.argv[1])])
        from tests.backends.test_cpu import digest
        print(digest())
    """
    core = min(os.sched_getaffinity(0))
    # XLA's pool has a thread for each core, or for each device if those are more.
    forced = {harness.python(script, core, JAX_NUM_CPU_DEVICES=n).strip() for n in (1, 64)}
    assert len(forced | {digest() for _ in range(3)}) == 1


@pytest.mark.slow
def test_each_instruction_set_passes_the_tests_of_numbers(instruction_set):
    forced = {"JAX_DEEPNORM_CPU_ISA": instruction_set}
    assert f" {instruction_set} kernels" in harness.python("-m", "jax_deepnorm", **forced)
    if instruction_set != processor.runnable()[0]:  # The quick tests run that one.
        tests = "tests/numerics", "tests/backends/test_sweeps.py"
        assert " passed" in harness.python("-m", "pytest", "--implementation=cpu", *tests, **forced)


@pytest.mark.parametrize("has_branch", [True, False])
@pytest.mark.parametrize("width", [100, 300, 2080])
def test_rows_that_are_summed_once_beside_rows_that_are_summed_twice(width, has_branch):
    """A row is summed again if abs(mean) is over half its deviation, whatever is beside it."""
    case, dy = forms.inputs((64, width), {}, has_branch=has_branch)
    deviation = np.hypot(oracle.ALPHA, 1) / oracle.ALPHA if has_branch else 1  # In x's units.
    means = np.resize(np.float32([0, 0.45, -0.55, 0.25, 3, -0.48, 0.52]), (64, 1))
    case["x"] += np.float32(deviation) * means
    y = harness.check("cpu", case, dy)["y"]
    order = np.argsort(abs(means[:, 0]))
    moved = {name: array[order] if array.ndim == 2 else array for name, array in case.items()}
    np.testing.assert_array_equal(harness.check("cpu", moved, dy[order])["y"], y[order])


@linux
@pytest.mark.slow
def test_a_failed_allocation_is_an_error_and_the_next_call_works():
    script = """
        import resource, jax, jax.numpy as jnp
        from jax_deepnorm import deep_norm_fwd
        x = jnp.ones(2**24)
        run = lambda: deep_norm_fwd(x, x, x, x, alpha=1).y[0].item()
        run()
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        # Room for y, but not for the kernel's scratch space too.
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + int(1.5 * x.nbytes), unlimited[1]))
        try:
            run()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        print("then", run())
    """
    output = harness.python(script, MALLOC_ARENA_MAX=1)
    assert "RESOURCE_EXHAUSTED: jax_deepnorm: out of host memory" in output
    assert "then 1.0" in output


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_ten_thousand_steps_keep_their_bits_and_their_memory():
    """Counts live bytes: the resident size drifts by whole arrays as the heap fragments."""
    script = """
        import ctypes, jax, numpy as np
        from tests.support import harness, oracle

        class Heap(ctypes.Structure):
            names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
            _fields_ = [(name, ctypes.c_size_t) for name in names.split()]

        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = Heap
        case = jax.device_put(oracle.inputs((128, 1024), oracle.BF16))  # Enough to share out.
        step = harness.compile_with("cpu", harness.with_vjp(harness.ours(None)), *case)
        bits = lambda: [np.asarray(array).view(np.uint64) for array in step(*case)]
        first, live = bits(), np.zeros(10_000, np.int64)
        for index in range(len(live)):
            assert all(map(np.array_equal, bits(), first))
            heap = libc.mallinfo2()
            live[index] = heap.uordblks + heap.hblkhd
        print(live[-1000:].min() - live[1000:2000].min())
    """
    # The two are 8,000 steps apart, and the smallest allocation takes 32 bytes.
    assert int(harness.python(script)) < 8000 * 16


@pytest.mark.parametrize(
    "options", [USUAL, FUSED, GATED | {"branch_scale": ()}], ids=["usual", "all", "scalars"]
)
@SAVES
def test_the_cpu_makes_no_pass_outside_its_two_calls(options, save):
    case, dy = forms.inputs((256, 1024), options, BF16)
    function = harness.with_gradients(harness.ours("cpu", save=save))
    kernels = harness.kernels_for("cpu", save)
    compiled = harness.compile_with("cpu", function, case, dy, kernels=kernels)
    assert compiled.as_text().count('custom_call_target="jax_deepnorm_') == 2
    assert compiled.memory_analysis().temp_size_in_bytes < dy.size / 8  # Not a bit an element.


@pytest.mark.parametrize(
    ("kind", "options", "gradients"),
    [({}, PRE_NORM, "dgx dbeta dgamma"), (USUAL, SUM, "dx dgx dbeta dgamma dbranch_bias")],
    ids=["pre-norm", "usual"],
)
def test_the_cpu_adds_the_sums_cotangent_in_its_kernel(kind, options, gradients):
    case, dy = forms.inputs((256, 1024), kind, BF16)
    dy = forms.cotangents(dy, **SUM)
    function = harness.with_gradients(harness.ours("cpu", **options))
    compiled = harness.compile_with("cpu", function, case, dy)
    assert compiled.as_text().count('custom_call_target="jax_deepnorm_') == 2
    assert '"dy dh h gamma ' in compiled.as_text() and f'-> {gradients}"' in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < case["x"].size / 8


def test_an_operand_that_is_not_differentiated_costs_no_sums():
    function = jax.jit(harness.with_gradients(harness.ours("cpu"), ["x", "branch_bias"]))
    assert '-> dx dgx dbranch_bias"' in function.lower(*forms.inputs((8, 64))).as_text()
