"""`vmap` over single rows, which is how an Equinox model calls a norm. See test_table.py too."""

import jax
import numpy as np
import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import USUAL
from tests.support.harness import mapped, matches_plain, with_gradients
from tests.support.implementations import EVERY, on
from tests.support.oracle import BF16, F32

pytestmark = [on("cpu"), pytest.mark.quick_compile]

BOTH_MODES = pytest.mark.parametrize("forward_mode", [False, True])


def tokens(shape, kind, dtype=F32):
    """Each has a key of its own."""
    case, dy = forms.inputs(shape, kind, dtype)
    if "dropout_key" in case:
        case["dropout_key"] = np.asarray(jax.random.split(case["dropout_key"], shape[:-1]))
    return case, dy, {name: 0 if array.ndim > 1 else None for name, array in case.items()}


@BOTH_MODES
def test_an_ensemble_of_such_models_and_its_second_derivative(implementation, forward_mode):
    case, dy, axes = tokens((5, 24), USUAL)

    def transform(norm):
        def penalty(gamma, case):
            found = with_gradients(mapped(norm, axes))(case | {"gamma": gamma}, dy)
            return sum((array**2).sum() for array in found.values())

        return jax.vmap(jax.value_and_grad(penalty), (0, None))

    gammas = case["gamma"] * np.float32([[1], [2]])
    matches_plain(implementation, transform, gammas, case, forward_mode=forward_mode)


@on(*EVERY)
def test_a_16_bit_branch_leaves_its_bias_an_unrounded_gradient(implementation):
    case, dy, axes = tokens((40, 64), {"branch_bias": "G"}, BF16)
    function = with_gradients(mapped(harness.ours(implementation), axes))
    found = harness.run(implementation, function, case, dy)
    oracle.assert_case_within({"dbranch_bias": found["dbranch_bias"]}, case, dy)


@pytest.mark.parametrize(
    ("forward_mode", "dtype", "activations"),
    [(True, F32, 0.1), (True, BF16, 0.1), (False, F32, 1.1)],
)
@pytest.mark.parametrize("kind", [{}, USUAL], ids=["bare", "usual"])
def test_no_parameter_is_copied_for_each_token(kind, forward_mode, dtype, activations):
    case, dy, axes = tokens((8, 64, 512), kind, dtype)
    function = with_gradients(
        mapped(mapped(harness.ours("cpu", forward_mode=forward_mode), axes), axes)
    )
    memory = harness.compile_with("cpu", function, case, dy).memory_analysis()
    assert memory.temp_size_in_bytes < activations * dy.nbytes
