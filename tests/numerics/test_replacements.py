"""A norm that replaces a model's own is finite wherever that is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import fuse, linen
from tests.support import harness, oracle
from tests.support.oracle import BF16, F32

NORMS = {"layer": (nn.LayerNorm, linen.LayerNorm), "rms": (nn.RMSNorm, linen.RMSNorm)}
REAL_ROWS = 3


def padded(width, dtype):
    """A few ordinary rows, and then each kind of huge one."""
    case, largest = oracle.inputs((9, width), dtype), float(jnp.finfo(dtype).max)
    signs = np.resize([1, -1], width)
    padding = [-1e30, -largest, largest * signs, 1e19 * signs, 1e30 * case.x[0], -1e9]
    for row, values in enumerate(padding, REAL_ROWS):
        case.x[row] = values
    return case.x, {"params": {"scale": case.gamma, "bias": case.beta}}


def masked_gradient(apply):
    def loss(variables, x):
        real = jnp.arange(len(x))[:, None] < REAL_ROWS
        return jnp.where(real, jnp.sin(apply(variables, x)), 0).sum()

    return jax.value_and_grad(loss, (0, 1))


def assert_as_without_padding(found, layer, variables, x, bound):
    expected = masked_gradient(layer.apply)(variables, x * (np.arange(9) < REAL_ROWS)[:, None])
    harness.assert_close(found, expected, bound)


def check_padding(implementation, norm, width, dtype):
    (x, variables), layer = padded(width, dtype), NORMS[norm][0]()
    apply = fuse(layer.apply, implementation=implementation)
    found = harness.run(implementation, masked_gradient(apply), variables, x)
    bound = 5 * max(harness.bounds(implementation)[dtype], 1e-5)
    assert_as_without_padding(found, layer, variables, x, bound)
    assert np.isfinite(harness.run(implementation, apply, variables, x, kernels=["fwd"])).all()


@pytest.mark.both_routes
@pytest.mark.parametrize(("width", "dtype"), [(40, F32), (2080, F32), (300, BF16)], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_huge_padding_that_is_masked_later_changes_no_gradient(implementation, norm, width, dtype):
    check_padding(implementation, norm, width, dtype)


@pytest.mark.parametrize("norm", NORMS)
def test_so_too_in_a_drop_in_layer(norm):
    (x, variables), (theirs, ours) = padded(40, F32), NORMS[norm]
    found = harness.run("cpu", masked_gradient(ours().apply), variables, x)
    assert_as_without_padding(found, theirs(), variables, x, 1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_a_row_that_has_diverged_still_shows(implementation, norm):
    x, variables = padded(40, F32)
    x[0, 3], x[1, 5] = np.nan, np.inf
    apply = fuse(NORMS[norm][0]().apply, implementation=implementation)
    y = harness.run(implementation, apply, variables, x, kernels=["fwd"])
    assert np.isnan(y).any(1).tolist() == [True, True] + [False] * 7
