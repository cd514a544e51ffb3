"""save="output", whose backward recovers n from y."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import harness, oracle
from tests.support.harness import with_vjp
from tests.support.oracle import ALPHA, BF16, F16, F32, KERNEL_DTYPES

NAMES = ("y", "dx", "dgx", "dgamma", "dbeta")


def from_output(implementation, case):
    function = with_vjp(harness.ours(implementation, save="output"))
    kernels = harness.kernels_for(implementation, "output")
    values = harness.run(implementation, function, *case, kernels=kernels)
    return dict(zip(NAMES, jax.device_get(values), strict=True))


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    list(zip(itertools.cycle([(3, 20001), (70, 1024), (3, 9001)]), [*KERNEL_DTYPES, (BF16, F32)])),
    ids=str,
)
def test_save_output_is_accurate_to_ys_rounding(implementation, shape, dtypes):
    (dtype, gx_dtype), case = dtypes, oracle.inputs(shape, *dtypes)
    bounds = harness.bounds(implementation, by_grad=True)
    results, references = from_output(implementation, case), oracle.solve(case, ALPHA)
    oracle.assert_within(results, references, bounds, ["y", "dx", "dbeta"])
    assert results["dgx"].dtype == gx_dtype
    assert oracle.error(results["dgx"], references["dgx"]) <= max(bounds[dtype], bounds[gx_dtype])
    # n inherits y's rounding, magnified by at most 1 + abs(beta/gamma), which is 2 here.
    assert oracle.error(results["dgamma"], references["dgamma"]) <= 2 * bounds[dtype]


@pytest.mark.parametrize("zero", [0.0, -0.0, 1e-42])
def test_save_output_takes_n_as_zero_where_gamma_is(implementation, zero):
    case = oracle.inputs((5, 19))
    case.gamma[[0, 18]] = zero
    results, references = from_output(implementation, case), oracle.solve(case, ALPHA)
    assert all(np.isfinite(result).all() for result in results.values())
    np.testing.assert_array_equal(results["dgamma"][[0, 18]], 0)
    for name in ("dgamma", "dx"):
        np.testing.assert_allclose(results[name][..., 1:18], references[name][..., 1:18], atol=1e-4)


@pytest.mark.parametrize(
    ("width", "dtype", "gx_dtype"),
    [*((64, *d) for d in [*KERNEL_DTYPES[:3], (BF16, F32), (F16, F32)]), (2**14, BF16, BF16)],
    ids=str,
)
def test_save_output_with_scales_that_ys_rounding_hides(implementation, width, dtype, gx_dtype):
    """Column 0's scale falls from harmless to hopeless, beside an ordinary and a minute beta."""
    case = oracle.inputs((4, width), dtype, gx_dtype)
    function = with_vjp(harness.ours(implementation, save="output"))
    kernels = harness.kernels_for(implementation, "output")
    compiled = harness.compile_with(implementation, function, *case, kernels=kernels)
    info, bound = jnp.finfo(dtype), 4 * harness.bounds(implementation)[dtype]
    for beta, gamma in itertools.product([0.3, -4e-8], np.logspace(-1, -20, 39)):
        case.beta[0], case.gamma[0] = beta, gamma
        results = dict(zip(NAMES, jax.device_get(compiled(*case)), strict=True))
        references = oracle.solve(case, ALPHA)
        assert oracle.error(results["dx"][:, 1:], references["dx"][:, 1:]) <= bound
        # What docs/training.md promises: n is off by y's rounding over gamma, or it is dropped.
        rounding = max(float(info.eps) * abs(beta), float(info.smallest_subnormal)) / 2
        n = (ALPHA * case.x.astype(float) + case.gx - references["mean"]) * references["rstd"]
        slack = abs(n[:, 0]) if gamma < rounding else rounding / gamma
        slope = ALPHA * references["rstd"][:, 0] * abs((case.dy * case.gamma * n).mean(1))
        off = abs(results["dx"][:, 0].astype(float) - references["dx"][:, 0])
        assert (off <= slope * slack * (1 + bound) + bound * abs(references["dx"]).max()).all()
        assert results["dgamma"][0] == 0 or gamma >= rounding
        assert results["dgamma"][0] != 0 or gamma < 8 * rounding


def test_save_output_keeps_the_first_term_where_n_is_lost(implementation):
    """A large beta hides n, but that column's dy*gamma still counts."""
    case = oracle.inputs((4, 64), BF16)
    case.beta[0] = 1e4
    results = from_output(implementation, case)
    assert results["dgamma"][0] == 0
    expected = oracle.solve(case, ALPHA)["dx"][:, 0]
    assert oracle.error(results["dx"][:, 0], expected) < 0.5
