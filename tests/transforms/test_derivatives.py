"""Derivatives against finite differences, and cases that test_table.py's comparison would miss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jax_deepnorm import deep_norm_fwd, deep_norm_grad
from tests.support import harness, oracle
from tests.support.harness import MODES, SAVES, matches_plain, with_vjp
from tests.support.implementations import on
from tests.support.oracle import ALPHA

pytestmark = [on("cpu"), pytest.mark.autodiff, pytest.mark.quick_compile]


CASE = oracle.inputs((3, 12))


def test_the_backward_is_not_transposed_in_what_it_is_not_linear_in():
    _, mean, rstd = deep_norm_fwd(*CASE[:4], alpha=ALPHA)

    def dx(x):
        return deep_norm_grad(CASE.dy, x, CASE.gx, CASE.gamma, mean, rstd, alpha=ALPHA).dx

    with pytest.raises(TypeError, match=r"linear in dy, but not in \['x'\]"):
        jax.linear_transpose(dx, CASE.x)(CASE.dy)


# Finite differences in float32 need a long step.
STEP = {"eps": 1e-2, "atol": 1e-2, "rtol": 1e-2}


@MODES
def test_check_grads(implementation, options):
    modes = ["fwd", "rev"] if "forward_mode" in options else ["rev"]
    check_grads(jax.jit(harness.ours(implementation, **options)), CASE[:4], 2, modes, **STEP)


def test_check_grads_of_the_primitives(implementation):
    forward = functools.partial(deep_norm_fwd, implementation=implementation)
    backward = functools.partial(deep_norm_grad, implementation=implementation)
    alpha = np.float32(ALPHA)
    check_grads(jax.jit(lambda alpha, *a: forward(*a, alpha=alpha)), (alpha, *CASE[:4]), 2, **STEP)
    _, mean, rstd = forward(*CASE[:4], alpha=ALPHA)
    arrays = (alpha, CASE.dy, *CASE[:3], mean, rstd)
    check_grads(jax.jit(lambda alpha, *a: backward(*a, alpha=alpha)), arrays, 1, **STEP)


@pytest.mark.slow
def test_check_grads_in_float64():
    with jax.enable_x64():
        arrays = tuple(array.astype(np.float64) for array in CASE)
        check_grads(jax.jit(harness.both_primitives(None)), arrays, 2)


@SAVES
@pytest.mark.optimised
def test_a_learned_alpha_for_each_layer(implementation, save):
    def transform(norm):
        def stack(alphas, x, gx, gamma, beta):
            layer = lambda h, a: (norm(h, jnp.sin(h + gx), gamma, beta, alpha=a), None)  # noqa: E731
            return (jax.lax.scan(layer, x, alphas)[0] * CASE.dy).sum()

        return jax.value_and_grad(stack, range(5))

    matches_plain(implementation, transform, np.float32([0.5, 0, 3]), *CASE[:4], save=save)


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize(("save", "activations"), [("inputs", 2), ("output", 1)])
def test_what_the_backward_keeps(save, activations, forward_mode):
    y, vjp = jax.vjp(harness.ours(None, save=save, forward_mode=forward_mode), *CASE[:4])
    kept = [leaf for leaf in jax.tree.leaves(vjp) if leaf.shape == y.shape]
    assert len(kept) == activations
    assert np.array_equal(kept[0], y) == (save == "output")


def test_save_output_has_finite_second_derivatives_where_gamma_is_zero():
    gamma, norm = CASE.gamma.copy(), harness.ours(None, save="output")
    gamma[:3] = 0.0, -0.0, 1e-42

    def penalty(arrays):
        return sum((each**2).sum() for each in with_vjp(norm)(*arrays, CASE.dy))

    second = harness.jit(jax.grad(penalty))(CASE._replace(gamma=gamma)[:4])
    assert all(np.isfinite(array).all() for array in second)
