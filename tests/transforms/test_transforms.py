"""vmap and control flow: the values of plain jnp, with the custom calls kept."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import harness, oracle
from tests.support.harness import ALPHA, SAVES, matches_plain, with_gradients
from tests.support.implementations import EVERY, on
from tests.support.oracle import mapped

pytestmark = [on("cpu"), pytest.mark.quick_compile]

CASE = oracle.inputs((4, 5, 24))


def loss(norm):
    return lambda x, gx, gamma, beta, dy: (jnp.sin(norm(x, gx, gamma, beta)) * dy).sum()


def gradient(function):
    return jax.grad(function, argnums=(0, 1, 2, 3))


def assert_one_call_each(compiled, implementation):
    # The formulas have no calls, and XLA may loop over their sums.
    if not harness.is_jnp(implementation):
        assert compiled.as_text().count('custom_call_target="jax_deepnorm_') <= 2
        assert " while(" not in compiled.as_text()


def test_vmap_of_every_subset_of_arguments(implementation):
    subsets = [axes for axes in itertools.product([None, 0], repeat=5) if 0 in axes]

    def transform(norm):
        return lambda cases: [
            jax.vmap(with_gradients(norm), axes)(*case)
            for axes, case in zip(subsets, cases, strict=True)
        ]

    matches_plain(implementation, transform, [mapped(axes) for axes in subsets])


@SAVES
@pytest.mark.parametrize("axes", [(1, 3, None, None, 2), (3, None, 1, 0, 0)], ids=str)
def test_vmap_of_grad_along_any_axis(implementation, axes, save):
    def transform(norm):
        return jax.vmap(gradient(loss(norm)), axes, out_axes=1)

    compiled = matches_plain(implementation, transform, *mapped(axes), save=save)
    assert_one_call_each(compiled, implementation)


@SAVES
@pytest.mark.parametrize("ensemble_outside", [False, True])
@on("cpu", "gpu_jnp")
def test_nested_vmap_of_an_ensemble_and_a_batch(implementation, ensemble_outside, save):
    ensemble, batch = (None, None, 0, 0, None), (0, 0, None, None, 0)
    outer, inner = (ensemble, batch) if ensemble_outside else (batch, ensemble)

    def transform(norm):
        return jax.vmap(jax.vmap(gradient(loss(norm)), inner), outer)

    compiled = matches_plain(implementation, transform, *mapped(ensemble), save=save)
    assert_one_call_each(compiled, implementation)


@SAVES
@pytest.mark.parametrize("axes", [(0, 0, None, None), (None, None, 0, 0)], ids=str)
def test_grad_of_vmap(implementation, axes, save):
    def transform(norm):
        return gradient(loss(jax.vmap(norm, axes)))

    compiled = matches_plain(implementation, transform, *mapped((*axes, 0)), save=save)
    assert_one_call_each(compiled, implementation)


def test_vmap_that_maps_none_of_the_operands(implementation):
    def transform(norm):
        return lambda w, *case: jax.vmap(lambda w: w * gradient(loss(norm))(*case)[2])(w)

    matches_plain(implementation, transform, np.float32([1, 2]), *CASE)


def test_jacrev(implementation):
    case = oracle.inputs((2, 9))[:4]
    compiled = matches_plain(implementation, lambda norm: jax.jacrev(norm, (0, 1, 2, 3)), *case)
    assert_one_call_each(compiled, implementation)


@pytest.mark.parametrize("axes", [(0, 0, None, None, 0), (None, 2, 1, None, None)], ids=str)
@on(*EVERY)
def test_vmap_of_the_primitives(implementation, axes):
    arrays = mapped(axes)
    function = jax.vmap(harness.both_primitives(implementation), axes)
    compiled = harness.compile_with(implementation, function, *arrays)
    assert_one_call_each(compiled, implementation)
    results = compiled(*arrays)
    for i in range(3):
        one = [a if axis is None else a.take(i, axis) for a, axis in zip(arrays, axes, strict=True)]
        result = {name: value[i] for name, value in results.items()}
        oracle.assert_within(result, oracle.solve(one, ALPHA), harness.bounds(implementation))


@on("cpu", "cuda", "ascend")
def test_many_large_groups(implementation):
    axes = (0, 0, 0, 0, 0)
    arrays = mapped(axes, shape=(700, 260))
    matches_plain(implementation, lambda norm: jax.vmap(with_gradients(norm)), *arrays)


@SAVES
@on("cpu", "xla")
def test_scan(implementation, save):
    def transform(norm):
        def stack(x, gx, gammas, betas):
            layer = lambda h, p: (norm(h, jnp.tanh(h * gx), *p), None)  # noqa: E731
            return jax.lax.scan(layer, x, (gammas, betas))[0]

        return with_gradients(stack)

    matches_plain(implementation, transform, *mapped((None, None, 0, 0, None)), save=save)


@SAVES
@pytest.mark.parametrize("branch", [False, True])
def test_cond(implementation, branch, save):
    def transform(norm):
        def swapped(x, gx, gamma, beta):
            return norm(gx, x, gamma, beta)

        return lambda p, *case: with_gradients(lambda *a: jax.lax.cond(p, norm, swapped, *a))(*case)

    matches_plain(implementation, transform, np.bool_(branch), *CASE, save=save)


@SAVES
@pytest.mark.parametrize("policy", ["nothing_saveable", "everything_saveable", "dots_saveable"])
def test_checkpoint(implementation, policy, save):
    def transform(norm):
        def block(x, gx, gamma, beta):
            return norm(x, x @ jnp.outer(gamma, beta) + gx, gamma, beta)

        return with_gradients(
            jax.checkpoint(block, policy=getattr(jax.checkpoint_policies, policy))
        )

    matches_plain(implementation, transform, *CASE, save=save)


@on(*EVERY)
def test_donated_buffers(implementation):
    function = with_gradients(harness.ours(implementation))
    donated = [jnp.array(array) for array in CASE]
    compiled = harness.compile_with(implementation, function, *donated, donate_argnums=range(5))
    harness.assert_close(compiled(*donated), with_gradients(harness.plain)(*CASE))
    assert all(array.is_deleted() for array in donated)
