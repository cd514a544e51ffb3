"""A norm that replaces a model's own is finite wherever that is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import fuse
from tests.support import harness, oracle
from tests.support.oracle import BF16, F32

REAL_ROWS = 3


def as_flax_computes(norm, variables, x):
    """Written out, because these tests also run on platforms where Flax is not installed."""
    params, wide = variables["params"], x.astype(F32)
    mean = wide.mean(-1, keepdims=True) if norm == "layer" else 0
    variance = jnp.maximum(0, jnp.square(wide).mean(-1, keepdims=True) - mean**2)
    y = (wide - mean) * (jax.lax.rsqrt(variance + 1e-6) * params["scale"])
    if norm == "layer":
        y += params["bias"]
    return y.astype(jnp.result_type(x, params["scale"]))


NORMS = {norm: functools.partial(as_flax_computes, norm) for norm in ("layer", "rms")}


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


def assert_as_without_padding(found, apply, variables, x, bound):
    expected = masked_gradient(apply)(variables, x * (np.arange(9) < REAL_ROWS)[:, None])
    harness.assert_close(found, expected, bound)


def check_padding(implementation, norm, width, dtype):
    x, variables = padded(width, dtype)
    apply = fuse(NORMS[norm], implementation=implementation)
    found = harness.run(implementation, masked_gradient(apply), variables, x)
    bound = 5 * max(harness.bounds(implementation)[dtype], 1e-5)
    assert_as_without_padding(found, NORMS[norm], variables, x, bound)
    assert np.isfinite(harness.run(implementation, apply, variables, x, kernels=["fwd"])).all()


@pytest.mark.both_routes
@pytest.mark.parametrize(("width", "dtype"), [(40, F32), (2080, F32), (300, BF16)], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_huge_padding_that_is_masked_later_changes_no_gradient(implementation, norm, width, dtype):
    check_padding(implementation, norm, width, dtype)


@pytest.mark.parametrize("norm", NORMS)
def test_a_row_that_has_diverged_still_shows(implementation, norm):
    x, variables = padded(40, F32)
    x[0, 3], x[1, 5] = np.nan, np.inf
    apply = fuse(NORMS[norm], implementation=implementation)
    y = harness.run(implementation, apply, variables, x, kernels=["fwd"])
    assert np.isnan(y).any(1).tolist() == [True, True] + [False] * 7
