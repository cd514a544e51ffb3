"""Raw calls to our targets, and many threads."""

import concurrent.futures

import jax
import numpy as np
import pytest

from tests.support import harness, oracle
from tests.support.implementations import WITH_HANDLERS, on
from tests.support.oracle import BF16, F32

pytestmark = [pytest.mark.handlers, on(*WITH_HANDLERS)]

ACTIVATION, PARAMETER, STATISTIC = ((2, 3, 16), F32), ((2, 16), F32), ((2, 3, 1), F32)
ROW_KEY = (2, 3, 3), np.dtype(np.uint32)
GRADIENTS = [ACTIVATION, ACTIVATION, PARAMETER, PARAMETER]
FORWARD = [ACTIVATION] * 2 + [PARAMETER] * 2, [ACTIVATION, STATISTIC, STATISTIC]
BACKWARD = [ACTIVATION] * 3 + [PARAMETER, STATISTIC, STATISTIC]
EXTRAS, EXTRAS_NAMES = [PARAMETER] * 3 + [ROW_KEY], "alpha branch_bias branch_scale row_key"
SIGNATURES = {
    "fwd": FORWARD,
    "bwd": (BACKWARD, GRADIENTS),
    "bwd_from_output": ([ACTIVATION] * 2 + [PARAMETER] * 2 + [STATISTIC], GRADIENTS),
    "fwd_block": (FORWARD[0] + EXTRAS, FORWARD[1]),
    "bwd_block": (BACKWARD + EXTRAS, GRADIENTS + [PARAMETER] * 3),
}
NAMES = {
    "fwd_block": f"x gx gamma beta {EXTRAS_NAMES} -> y mean rstd",
    "bwd_block": f"dy x gx gamma mean rstd {EXTRAS_NAMES} -> "
    "dx dgx dbeta dgamma dalpha dbranch_bias dbranch_scale",
}
ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def raw_call(implementation, operation, operands, results, **attributes):
    defaults = {"alpha": 2, "epsilon": 1e-6} if "fwd" in operation else {"alpha": 2}
    if operation in NAMES:
        defaults |= {"buffers": NAMES[operation], "gain": 1, "threshold": 1}
    types = {"buffers": str, "threshold": np.int32}
    attributes = {
        name: types.get(name, np.float32)(value)
        for name, value in (defaults | attributes).items()
        if value is not None
    }
    if implementation == "cuda" and "bwd" in operation:
        results = [*results, ((2, 4, 2, 16), F32)]
    target = f"jax_deepnorm_{implementation}_{operation}"
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(*result) for result in results])
    return jax.block_until_ready(call(*(np.ones(*operand) for operand in operands), **attributes))


def named_call(implementation, buffers, **attributes):
    kinds = dict.fromkeys(["x", "gx", "y", "h", "dy", "dx", "dgx", "dh"], ACTIVATION)
    kinds |= dict.fromkeys(["mean", "rstd", "rrms"], STATISTIC)
    sides = ([kinds.get(n, PARAMETER) for n in side.split()] for side in buffers.split("->"))
    target = "bwd_block" if "dy" in buffers else "fwd_block"
    plain = {"buffers": buffers, "alpha": 1, "threshold": 0}
    return raw_call(implementation, target, *sides, **plain | attributes)


@pytest.mark.quick_compile
@pytest.mark.slow
def test_each_buffer_is_checked(implementation):
    # Ascend's handlers take no more buffers than those of its first targets.
    for operation in ["fwd", "bwd"] if harness.is_ascend(implementation) else SIGNATURES:
        operands, results = SIGNATURES[operation]
        raw_call(implementation, operation, operands, results)
        buffers, cut = operands + results, len(operands)
        for index, (shape, dtype) in enumerate(buffers):
            wrong = [((3, *shape[1:]), dtype), (shape, np.dtype(np.int32))]
            is_x = index == {"fwd": 0, "bwd": 1}[operation[:3]]  # gx and y may be narrower.
            if shape != ACTIVATION[0] or is_x:
                wrong.append((shape, BF16))
            for buffer in wrong:
                changed = [*buffers[:index], buffer, *buffers[index + 1 :]]
                with pytest.raises(ERRORS, match=r"jax_deepnorm: \w+.* must "):
                    raw_call(implementation, operation, changed[:cut], changed[cut:])


def test_malformed_calls(implementation):
    operands, results = SIGNATURES["fwd"]

    def everywhere(old, new):
        return [
            [new if buffer == old else buffer for buffer in part] for part in (operands, results)
        ]

    for buffers, attributes, message in [
        ((operands[:3], results), {}, "expected 4 operands and 3 results, got 3 and 3"),
        ((operands, results[:1]), {}, "got 4 and 1"),
        (everywhere(PARAMETER, ((), F32)), {}, r"got \[2, 3, 16\] and \[\]"),
        (everywhere(PARAMETER, ((2, 15), F32)), {}, r"got \[2, 3, 16\] and \[2, 15\]"),
        (everywhere(PARAMETER, ((0, 16), F32)), {}, r"got \[2, 3, 16\] and \[0, 16\]"),
        (
            everywhere(PARAMETER, ((2, 16), BF16)),
            {},
            "got x float32, gx float32, y float32 and gamma bfloat16",
        ),
        (everywhere(ACTIVATION, ((), F32)), {}, r"got \[\] and \[2, 16\]"),
        (everywhere(ACTIVATION, ((2, 0, 16), F32)), {}, "must not be empty"),
        ((operands, results), {"alpha": np.inf}, "alpha must be finite"),
        ((operands, results), {"epsilon": -1}, "epsilon must be finite and not negative"),
        ((operands, results), {"epsilon": None}, "attribute"),
        ((operands, results), {"alpha": None, "epsilon": None}, "attribute"),
        ((operands, results), {"gain": 2}, "attribute"),
    ]:
        with pytest.raises(ERRORS, match=message):
            raw_call(implementation, "fwd", *buffers, **attributes)


@pytest.mark.parametrize(
    ("operation", "change", "message"),
    [
        ("fwd_block", {"threshold": 0}, "threshold must be from 1 to 65536 .* got 0"),
        ("bwd_block", {"threshold": 65537}, "threshold must be from 1 to 65536 .* got 65537"),
        ("fwd_block", {"gain": np.nan}, "gain must be finite"),
        ("fwd_block", (" -> ", " "), "must have an arrow"),
        ("fwd_block", (" alpha", ""), "expected 7 operands and 3 results, got 8 and 3"),
        ("fwd_block", ("beta", "delta"), "beta must be among the buffers"),
        ("fwd_block", ("alpha", "newer"), "newer must not be among .* older than the program"),
        ("fwd_block", ("alpha", "branch_bias"), "branch_bias must not be among"),
        ("bwd_block", ("row_key", "other"), "0 without; got 1"),
        ("bwd_block", ("dalpha", "dnewer"), "dnewer must not be among"),
        ("bwd_block", (" x ", " y "), "beta must be among the buffers"),
        ("fwd_block", ("rstd", "rrms"), "mean must not be among"),
        ("bwd_block", ("rstd", "rrms"), "mean must not be among"),
        ("fwd_block", ("rstd", "rrms_or_0"), "mean must not be among"),
        ("bwd_block", ("rstd", "rstd_or_0"), "rstd must be among"),
        ("fwd_block", ("mean", "h"), r"h must have shape \[2, 3, 16\]"),
        ("bwd_block", (" x ", " dh "), "x must be among the buffers"),
        ("bwd_block", (" x ", " h "), "x must be among the buffers"),  # For dalpha.
        ("bwd_block", ("dx ", "dh "), "dh must not be among"),
    ],
)
def test_malformed_calls_with_extras(operation, change, message):
    if isinstance(change, tuple):
        change = {"buffers": NAMES[operation].replace(*change)}
    with pytest.raises(ERRORS, match=message):
        raw_call("cpu", operation, *SIGNATURES[operation], **change)


@pytest.mark.parametrize(
    ("buffers", "change", "missing"),
    [
        ("x gamma beta -> y mean rstd", {"alpha": 2}, "gx"),
        ("x gamma beta -> y mean rstd", {"gain": 2}, "gx"),
        ("x gamma beta branch_bias -> y mean rstd", {}, "gx"),
        ("x gamma beta -> y h mean rstd", {}, "gx"),
        ("dy x gamma mean rstd -> dx", {"alpha": 2}, "dgx"),
        ("dy x gamma mean rstd -> dx dalpha", {}, "dgx"),
        ("dy x dh gamma mean rstd -> dx", {}, "dgx"),
        ("dy x gamma mean rstd -> dx dgx", {}, "gx"),
    ],
)
def test_a_call_with_no_branch_has_no_option_of_one(buffers, change, missing):
    with pytest.raises(ERRORS, match=f" {missing} must be among the buffers"):
        named_call("cpu", buffers, **change)


def test_the_rms_norm_is_told_by_its_statistics_name(implementation):
    function = jax.jit(harness.ours(implementation, norm="rms"))
    assert "-> y rrms" in function.lower(*oracle.inputs((4, 64))[:4]).as_text()


@on("cpu", "cuda")
def test_our_own_kernels_need_beta(implementation):
    if harness.is_ascend(implementation):
        pytest.skip("its RMS operator has none")
    with pytest.raises(ERRORS, match="beta must be among the buffers"):
        named_call(implementation, "x gamma -> y rrms")


@pytest.mark.parametrize("width", [16, 2**14 + 8])
def test_a_backward_may_leave_out_dx(width):
    activation, statistic = ((1, 2, width), F32), ((1, 2, 1), F32)
    operands = [activation] * 3 + [((1, width), F32), statistic, statistic]
    options = {"buffers": "dy x gx gamma mean rstd -> dgx", "threshold": 0}
    (dgx,) = raw_call("cpu", "bwd_block", operands, [activation], **options)
    np.testing.assert_array_equal(dgx, -4)  # Every operand is 1, so n is 2.


@pytest.mark.slow
def test_many_python_threads(implementation, watchdog):
    rows = 512 if implementation == "cpu" else 32  # Enough to share out.
    cases = [oracle.inputs((rows, 1024), seed=seed) for seed in range(8)]
    function = harness.compile_with(
        implementation, harness.both_primitives(implementation), *cases[0]
    )
    expected = [jax.device_get(function(*case)) for case in cases]
    repeats = 15 if implementation == "cpu" else 3

    def work(index):
        for _ in range(repeats):
            # The vendor's backward is not deterministic.
            bound = 1e-6 if harness.is_ascend(implementation) else 0
            harness.assert_close(jax.device_get(function(*cases[index])), expected[index], bound)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
