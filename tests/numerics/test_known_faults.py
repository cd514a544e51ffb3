"""Kinds of fault that users of other normalisation kernels have reported."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import deep_norm, deep_norm_fwd
from tests.numerics import ramp
from tests.numerics.ramp import assert_close
from tests.support import harness, oracle
from tests.support.harness import MODES
from tests.support.oracle import ALPHA, BF16, F16, F32

pytestmark = pytest.mark.versioned
primitives = pytest.mark.primitives
own_kernels = pytest.mark.own_kernels

RAMP = oracle.Inputs(**ramp.RAMP, dy=ramp.DY)


@own_kernels
@pytest.mark.parametrize("offset", [0, 50000])
@primitives
def test_cancellation_in_the_variance(implementation, offset):
    results = harness.solve(implementation, RAMP._replace(x=RAMP.x + offset), 2, epsilon=0)
    assert_close(results["y"], [-1.341641, -0.447214, 0.447214, 1.341641])
    assert_close(results["dgx"], [0.134164, -0.178885, -0.044721, 0.089443])
    assert_close(results["dgamma"], [-1.341641, 0, 0, 0])


@primitives
def test_squares_summed_in_16_bits(implementation):
    signs = np.resize(np.float16([1, -1]), 64)
    case = (signs * F16.type(60000), 0 * signs, abs(signs), 0 * signs, signs)
    np.testing.assert_array_equal(harness.solve(implementation, case, 2)["y"], signs)


@primitives
def test_parameter_gradients_summed_in_16_bits(implementation):
    case = oracle.inputs((4096, 8), BF16, parameter_dtype=BF16)
    results = harness.solve(implementation, case._replace(dy=np.ones_like(case.dy)))
    np.testing.assert_array_equal(results["dbeta"], 4096)


@primitives
def test_alpha_on_the_wrong_operand(implementation):
    case = RAMP._replace(x=np.float32([1, 0, 0, 0]), gx=np.float32([0, 1, 0, 0]))
    y = harness.solve(implementation, case, 2, epsilon=0)["y"]
    assert_close(y, [1.507557, 0.301511, -0.904534, -0.904534])


@primitives
def test_zero_in_gamma(implementation):
    results = harness.solve(implementation, RAMP._replace(gamma=np.float32([0, 1, 1, 1])), 2, 0)
    np.testing.assert_array_equal(results["dx"], 0)
    assert_close(results["dgamma"][0], -1.341641)


@own_kernels
@pytest.mark.parametrize("width", [3, 67])
@primitives
def test_tail_lanes_leak_into_the_statistics(implementation, width):
    """tests/backends/test_sweeps.py gives the kernels every such width."""
    case = oracle.inputs((8, width))
    case = case._replace(x=case.x + 100)
    references = oracle.solve(case, ALPHA)
    oracle.assert_within(
        harness.solve(implementation, case), references, oracle.off_centre(references)
    )


@primitives
def test_last_partial_block_of_rows_lost(implementation):
    case = oracle.inputs((4099, 8))
    case.dy[:-1], case.dy[-1] = 0, 1
    np.testing.assert_array_equal(harness.solve(implementation, case)["dbeta"], 1)


@pytest.mark.parametrize("features", [(7,), (5, 7), (2, 3, 5, 7)], ids=str)
@primitives
def test_width_taken_from_the_wrong_axes(implementation, features):
    case = oracle.inputs((2, 3, 5, 7), features=features)
    flat = [a.reshape(-1, case.gamma.size) for a in case]
    flat[2], flat[3] = case.gamma.ravel(), case.beta.ravel()
    expected = oracle.solve(flat, ALPHA)
    results = harness.solve(implementation, case)
    results = {name: result.reshape(expected[name].shape) for name, result in results.items()}
    oracle.assert_within(
        results, expected, harness.bounds(implementation), results.keys() - {"mean"}
    )


@own_kernels
@pytest.mark.huge
@primitives
def test_more_than_two_billion_elements(implementation):
    if harness.is_jnp(implementation):
        pytest.skip("its float32 temporaries need over 30 GiB")
    rows, width = 2**19 + 3, 4096
    case = oracle.inputs((2, width), BF16)

    def function(pattern, dy, gamma, beta):
        # The last row differs, and lies past any 32-bit offset.
        x = jnp.where(jnp.arange(rows)[:, None] < rows - 1, pattern[0], pattern[1])
        results = harness.both_primitives(implementation)(x, x, gamma, beta, x)
        return {n: a[jnp.array([0, -1])] if a.ndim == 2 else a for n, a in results.items()}

    results = harness.run(implementation, function, case.x, case.dy, case.gamma, case.beta)
    references = oracle.solve(case._replace(gx=case.x, dy=case.x), ALPHA)
    references["dbeta"] = np.float64([rows - 1, 1]) @ case.x.astype(np.float64)
    oracle.assert_within(results, references, names=["y", "dx", "dgx", "rstd", "dbeta"])


@pytest.mark.handlers
@pytest.mark.both_routes
def test_deadlock_in_the_thread_pool(implementation, watchdog):
    case = oracle.inputs((512 if implementation == "cpu" else 16, 1024))  # Enough to share out.
    function = harness.both_primitives(implementation)

    def independent_calls(x, *rest):
        return [function(x + i, *rest)["dbeta"] for i in range(24)]

    for dbeta in harness.run(implementation, independent_calls, *case):
        assert (
            oracle.error(dbeta, case.dy.astype(float).sum(0)) < harness.bounds(implementation)[F32]
        )


@MODES
@pytest.mark.slow
def test_saved_statistics_held_constant(implementation, options):
    def f(t):
        x, settings = jnp.stack([t, 0 * t]), {"alpha": 2, "epsilon": 1, **options}
        return deep_norm(x, jnp.zeros(2), implementation=implementation, **settings)[0]

    def derivatives(t):
        first = jax.grad(f)
        return first(t), jax.grad(first)(t), jax.grad(jax.grad(first))(t)

    kernels = harness.kernels_for(implementation, options.get("save", "inputs"))
    results = harness.run(implementation, derivatives, np.float32(1), kernels=kernels)
    assert_close(results, [0.353553, -0.530330, 0.795495])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (4, 0)], ids=str)
@primitives
def test_empty_arrays(implementation, shape):
    case = oracle.inputs(shape)
    results = harness.run(
        implementation, harness.both_primitives(implementation), *case, kernels=()
    )
    assert results["y"].shape == results["dx"].shape == results["dgx"].shape == shape
    assert results["mean"].shape == (*shape[:-1], 1)
    assert np.isfinite(results["rstd"]).all()
    for name in ("dbeta", "dgamma"):
        np.testing.assert_array_equal(results[name], np.zeros(shape[-1:], F32), strict=True)


@pytest.mark.parametrize("given", ["", "gamma", "beta"])
def test_missing_parameters(implementation, given):
    case = oracle.inputs((4, 5, 7), features=(5, 7) if given else None)
    defaults = {"gamma": np.ones_like(case.gamma), "beta": np.zeros_like(case.beta)}
    passed = {given: getattr(case, given)} if given else {}

    def function(x, gx):
        return deep_norm_fwd(x, gx, **passed, alpha=ALPHA, implementation=implementation)._asdict()

    results = harness.run(implementation, function, case.x, case.gx, kernels=["fwd"])
    references = oracle.solve(case._replace(**defaults | passed), ALPHA)
    oracle.assert_within(results, references, harness.bounds(implementation), ["y"])
