"""Raw calls to our targets, and many threads."""

import concurrent.futures

import jax
import numpy as np
import pytest

from jax_deepnorm._backends.choice import TABLE
from tests.support import harness, oracle
from tests.support.oracle import BF16, F32

ACTIVATION, PARAMETER, STATISTIC = ((2, 3, 16), F32), ((2, 16), F32), ((2, 3, 1), F32)
GRADIENTS = [ACTIVATION, ACTIVATION, PARAMETER, PARAMETER]
SIGNATURES = {
    "fwd": ([ACTIVATION] * 2 + [PARAMETER] * 2, [ACTIVATION, STATISTIC, STATISTIC]),
    "bwd": ([ACTIVATION] * 3 + [PARAMETER, STATISTIC, STATISTIC], GRADIENTS),
    "bwd_from_output": ([ACTIVATION] * 2 + [PARAMETER] * 2 + [STATISTIC], GRADIENTS),
}
ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def raw_call(implementation, operation, operands, results, **attributes):
    defaults = {"alpha": 2, "epsilon": 1e-6} if operation == "fwd" else {"alpha": 2}
    attributes = {k: np.float32(v) for k, v in (defaults | attributes).items() if v is not None}
    if implementation == "cuda" and operation != "fwd":
        results = [*results, ((2, 4, 2, 16), F32)]
    target = f"jax_deepnorm_{implementation}_{operation}"
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(*result) for result in results])
    return jax.block_until_ready(call(*(np.ones(*operand) for operand in operands), **attributes))


@pytest.mark.handlers
def test_each_buffer_is_checked(implementation):
    for operation in TABLE[implementation].targets:
        operands, results = SIGNATURES[operation]
        raw_call(implementation, operation, operands, results)
        buffers, cut = operands + results, len(operands)
        for index, (shape, dtype) in enumerate(buffers):
            wrong = [((3, *shape[1:]), dtype), (shape, np.dtype(np.int32))]
            wrong += [(shape, BF16)] * (shape != ACTIVATION[0] or index == 0)
            for buffer in wrong:
                changed = [*buffers[:index], buffer, *buffers[index + 1 :]]
                with pytest.raises(ERRORS, match=r"jax_deepnorm: \w+.* must "):
                    raw_call(implementation, operation, changed[:cut], changed[cut:])


@pytest.mark.handlers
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
            "got x float32, gx float32 and gamma bfloat16",
        ),
        (everywhere(ACTIVATION, ((), F32)), {}, r"got \[\] and \[2, 16\]"),
        (everywhere(ACTIVATION, ((2, 0, 16), F32)), {}, "must not be empty"),
        ((operands, results), {"alpha": np.inf}, "alpha must be finite"),
        ((operands, results), {"epsilon": -1}, "epsilon must be finite and not negative"),
        ((operands, results), {"epsilon": None}, "attribute"),
    ]:
        with pytest.raises(ERRORS, match=message):
            raw_call(implementation, "fwd", *buffers, **attributes)


@pytest.mark.handlers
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
