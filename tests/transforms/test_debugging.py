"""JAX's debugging tools report what the data does, and nothing that our own code does."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jax_deepnorm import deep_norm_fwd, deep_norm_grad
from tests.support import harness, oracle
from tests.support.harness import MODES, SAVES, with_vjp
from tests.support.implementations import on
from tests.support.oracle import ALPHA

pytestmark = [on("cpu"), pytest.mark.quick_compile]

CASE = oracle.inputs((4, 5, 24))
ZEROS = np.zeros((2, 8), "f")


@contextlib.contextmanager
def switched_on(names):
    with contextlib.ExitStack() as stack:
        for name in names.split():
            stack.enter_context(getattr(jax, name)(True))
        yield


@SAVES
@pytest.mark.parametrize(
    "mode", ["", "disable_jit", "debug_nans", "disable_jit debug_nans debug_infs"]
)
def test_outside_jit(implementation, mode, save):
    function = with_vjp(harness.ours(implementation, save=save))
    kernels = harness.kernels_for(implementation, save)
    expected = harness.run(implementation, function, *CASE, kernels=kernels)
    with switched_on(mode):
        results = function(*CASE)
    # Only the same kernels give the same bits.
    exact = not harness.is_jnp(implementation) and not harness.is_ascend(implementation)
    harness.assert_close(results, expected, 0 if exact else 1e-6)


def second_derivative(norm):
    case = CASE._replace(gamma=CASE.gamma * (np.arange(24) > 0))
    return jax.grad(lambda x: (with_vjp(norm)(x, *case[1:])[1] ** 2).sum())


@MODES
def test_second_derivatives_of_finite_data_trip_nothing(options):
    function = second_derivative(harness.ours(None, **options))
    with switched_on("disable_jit debug_nans debug_infs"):
        eager = function(CASE.x)
    error, checked = harness.jit(checkify.checkify(function, checkify.float_checks))(CASE.x)
    assert error.get() is None
    harness.assert_close(eager, checked)


@pytest.mark.parametrize("jit", ["", "disable_jit"])
@on("cpu", "xla")
def test_debug_nans_and_debug_infs_name_the_primitive(implementation, jit):
    norm, ramp = harness.ours(implementation, epsilon=0), np.arange(8, dtype=np.float16)
    with (
        switched_on(f"{jit} debug_nans"),
        pytest.raises(FloatingPointError, match=r"nan.*deep_norm"),
    ):
        norm(ZEROS, ZEROS)
    with (
        switched_on(f"{jit} debug_infs"),
        pytest.raises(FloatingPointError, match=r"inf.*deep_norm"),
    ):
        norm(ramp, ramp, np.full(8, 6e4, np.float16))


def reported(implementation, function, *arrays, kernels):
    checked = checkify.checkify(function, checkify.float_checks)
    return harness.run(implementation, checked, *arrays, kernels=kernels)[0].get() or ""


@MODES
def test_checkify_reports_a_nan_from_the_forward(implementation, options):
    norm = harness.ours(implementation, epsilon=0, **options)
    assert "nan generated" in reported(implementation, norm, ZEROS, ZEROS, kernels=["fwd"])
    assert not reported(implementation, norm, *CASE[:4], kernels=["fwd"])


@SAVES
@on("cpu", "gpu_jnp")
def test_checkify_reports_a_nan_from_the_backward(implementation, save):
    function, dy = with_vjp(harness.ours(implementation, save=save)), CASE.dy.copy()
    kernels = harness.kernels_for(implementation, save)
    assert not reported(implementation, function, *CASE, kernels=kernels)
    dy[0, 0, 0] = np.inf
    assert "nan generated" in reported(implementation, function, *CASE[:4], dy, kernels=kernels)


def test_checkify_reports_a_nan_from_the_primitives():
    def forward(x):
        return deep_norm_fwd(x, x, alpha=1, epsilon=0)

    def backward(x):
        return deep_norm_grad(x, x, x, None, x[:, :1], x[:, :1] + np.inf, alpha=1)

    assert "nan generated" in reported("cpu", forward, ZEROS, kernels=["fwd"])
    assert "nan generated" in reported("cpu", backward, ZEROS, kernels=["bwd"])


def with_inf(array):
    array = array.copy()
    array.flat[0] = np.inf
    return array


def test_the_tangent_along_beta_beside_an_inf_row(implementation):
    def tangents(beta):
        def forward(beta):
            options = {"alpha": ALPHA, "implementation": implementation}
            return deep_norm_fwd(with_inf(CASE.x), CASE.gx, CASE.gamma, beta, **options)

        norm = harness.ours(implementation, forward_mode=True)
        alone = jax.jvp(lambda b: norm(with_inf(CASE.x), *CASE[1:3], b), (beta,), (CASE.gamma,))
        return alone, jax.jvp(forward, (beta,), (CASE.gamma,))[1]

    (_, y_dot), each = harness.run(implementation, tangents, CASE.beta, kernels=["fwd"])
    for tangent in (y_dot, each.y):
        np.testing.assert_array_equal(tangent, np.broadcast_to(CASE.gamma, CASE.x.shape))
    np.testing.assert_array_equal([each.mean, each.rstd], 0)


def test_the_tangent_along_gamma_does_not_meet_an_inf_in_gamma():
    norm = harness.ours(None, forward_mode=True)
    along = jax.jvp(lambda g: norm(*CASE[:2], g), (with_inf(CASE.gamma),), (CASE.beta,))[1]
    harness.assert_close(along, harness.plain(*CASE[:2], CASE.beta, 0))


def test_the_backwards_tangent_along_gamma_beside_an_inf_in_dy():
    _, mean, rstd = deep_norm_fwd(*CASE[:4], alpha=ALPHA)

    def backward(gamma):
        return deep_norm_grad(with_inf(CASE.dy), *CASE[:2], gamma, mean, rstd, alpha=ALPHA)

    tangents = jax.jvp(backward, (CASE.gamma,), (CASE.beta,))[1]
    np.testing.assert_array_equal([tangents.dbeta, tangents.dgamma], 0)


@SAVES
def test_an_unused_y_sends_no_nan_back(save):
    def loss(gamma):
        y = harness.ours(None, save=save)(with_inf(CASE.x), CASE.gx, gamma)
        return jnp.sum(gamma), y

    np.testing.assert_array_equal(jax.grad(loss, has_aux=True)(CASE.gamma)[0], 1)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda g: jax.jit(loss)(g)[0]))(CASE.gamma), 1)
