"""Forward mode, higher orders, and a learned alpha."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jax_deepnorm import deep_norm_fwd, deep_norm_grad
from tests.support import block, harness, oracle
from tests.support.harness import ALPHA, MODES, SAVES, matches_plain, with_gradients
from tests.support.implementations import on

pytestmark = [on("cpu"), pytest.mark.quick_compile]


def kinds(names, *variants):
    """Each kind of derivative in each variant. The first is optimised, and runs on jnp too."""
    marks = [pytest.mark.optimised, on("cpu", "xla")]
    return [
        pytest.param(name, each, marks=marks if each is variants[0] else (), id=f"{name}-{each}")
        for name in names
        for each in variants
    ]


CASE, TANGENTS = oracle.inputs((3, 12)), oracle.inputs((3, 12), seed=1)[:4]


def loss(norm):
    return lambda arrays: (norm(*arrays) ** 3 * CASE.dy).sum()


def squared_gradient(f):
    return lambda arrays: sum((g**2).sum() for g in jax.grad(f)(arrays))


SECOND_ORDER = {
    "hessian": jax.hessian,
    "hessian-vector product": lambda f: lambda a: jax.jvp(jax.grad(f), (a,), (TANGENTS,)),
    "grad of grad": lambda f: jax.grad(squared_gradient(f)),
}


@pytest.mark.parametrize(
    ("name", "options"), kinds(SECOND_ORDER, {}, {"save": "output"}, {"forward_mode": True})
)
def test_second_order(implementation, name, options):
    def transform(norm):
        # The gradient is returned too: a Hessian alone leaves the backward's value unused.
        return lambda a: (SECOND_ORDER[name](loss(norm))(a), jax.grad(loss(norm))(a))

    matches_plain(implementation, transform, CASE[:4], **options)


def tangent(norm):
    return lambda *arrays: jax.jvp(norm, arrays, TANGENTS)[1]


FORWARD_MODE = {
    "jvp": lambda norm: lambda *arrays: jax.jvp(norm, arrays, TANGENTS),
    "jacfwd": lambda norm: jax.jacfwd(norm, (0, 1, 2, 3)),
    "linearize": lambda norm: lambda *arrays: jax.linearize(norm, *arrays)[1](*TANGENTS),
    "jvp of jvp": lambda norm: tangent(tangent(norm)),
    "grad of jvp": lambda norm: lambda *arrays: jax.grad(loss(tangent(norm)))(arrays),
}


@pytest.mark.parametrize(("name", "save"), kinds(FORWARD_MODE, "inputs", "output"))
def test_forward_mode(implementation, name, save):
    options = {"kernels": ["fwd"], "forward_mode": True, "save": save}
    matches_plain(implementation, FORWARD_MODE[name], *CASE[:4], **options)


def transposed(norm):
    def function(*arrays):
        return jax.linear_transpose(jax.linearize(norm, *arrays)[1], *arrays)(CASE.dy)

    return function


REVERSE_MODE = {
    "vjp": lambda norm: lambda *arrays: with_gradients(norm)(*arrays, CASE.dy),
    "one argument": lambda norm: jax.grad(lambda *arrays: loss(norm)(arrays), 2),
    "linear_transpose": transposed,
    "jacrev": lambda norm: jax.jacrev(norm, (0, 1, 2, 3)),
}


@pytest.mark.parametrize(("name", "save"), kinds(REVERSE_MODE, "inputs", "output"))
def test_forward_mode_keeps_the_fused_backward(implementation, name, save):
    matches_plain(implementation, REVERSE_MODE[name], *CASE[:4], forward_mode=True, save=save)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("options", "forward_mode"),
    [({}, False), ({"save": "output"}, True), (block.SUM, False), (block.SUM, True)],
    ids=str,
)
def test_a_vjp_can_be_transposed_as_iterative_solvers_do(options, forward_mode):
    case, dy = block.inputs((3, 12))
    key = {"dropout_key": case.pop("dropout_key")}

    def transform(norm):
        def function(case):
            y, vjp = jax.vjp(lambda moved: norm(moved | key), case)
            return y, jax.linear_transpose(vjp, dy)((case,))

        return function

    block.matches_plain("cpu", transform, case, only=["fwd"], forward_mode=forward_mode, **options)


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
    second = jax.jit(jax.grad(squared_gradient(loss(norm))))(CASE._replace(gamma=gamma)[:4])
    assert all(np.isfinite(array).all() for array in second)
