"""Each transform that test_table.py gives our norm and the plain one.

A transform is a function of `norm`, a case, its dy, and `other`: a second case, which supplies
tangents and a second example. Its results are compared, so it returns all that it computes.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tests.support.harness import mapped, with_gradients, with_vjp

SMALL = (2, 3, 12)  # For whole Jacobians.


class Transform(NamedTuple):
    function: Callable
    shape: tuple = (4, 6, 24)
    kernels: tuple | None = None  # That must run. None means the forward and the backward.
    most_calls: int | None = None  # Of kernels. If it is given, there may be no loop either.


def floats(case):
    return {name: array for name, array in case.items() if name != "dropout_key"}


def stacked(case, other, axes):
    """Both cases' arrays along these new axes, and `in_axes` for that."""
    arrays = {name: jnp.stack([case[name], other[name]], axis) for name, axis in axes.items()}
    return case | arrays, dict.fromkeys(case) | axes


def vmap_of(*names):
    """Inside the gradient and outside it. With no name, every array is mapped."""

    def function(norm, case, dy, other):
        arrays, axes = stacked(case, other, dict.fromkeys(names or case, 0))
        dys = jnp.stack([dy, dy**2])
        inside = jax.vmap(with_gradients(norm), (axes, 0))(arrays, dys)
        return inside, with_gradients(mapped(norm, axes))(arrays, dys)

    return Transform(function, most_calls=4)


def vmap_along(dy_axis, **chosen):
    def function(norm, case, dy, other):
        arrays, axes = stacked(case, other, chosen)
        dys = dy if dy_axis is None else jnp.stack([dy, dy**2], dy_axis)
        return jax.vmap(with_gradients(norm), (axes, dy_axis), out_axes=1)(arrays, dys)

    return Transform(function, most_calls=2)


def vmap_of_every_subset(norm, case, dy, other):
    results = []
    for dy_axis, *axes in itertools.product([None, 0], repeat=1 + len(case)):
        chosen = {name: 0 for name, axis in zip(case, axes, strict=True) if axis == 0}
        if chosen or dy_axis == 0:
            results.append(vmap_along(dy_axis, **chosen).function(norm, case, dy, other))
    return results


def vmap_of_no_operand(norm, case, dy, _):
    return jax.vmap(lambda w: w * with_gradients(norm)(case, dy)["dgamma"])(jnp.arange(2.0))


def nested_vmap(outer, inner):
    def function(norm, case, dy, other):
        arrays, _ = stacked(case, other, dict.fromkeys([*outer, *inner], 0))
        twice = with_gradients(norm)
        for names in (inner, outer):
            twice = jax.vmap(twice, (dict.fromkeys(case) | dict.fromkeys(names, 0), None))
        return twice(arrays, dy)

    return Transform(function, most_calls=2)


def vmap_of_typed_keys_and_scalars(norm, case, dy, other):
    arrays, axes = stacked(case, other, {"alpha": 0, "branch_scale": 0})

    def with_key(key):
        return jax.vmap(with_gradients(norm), (axes, None))(arrays | {"dropout_key": key}, dy)

    return jax.vmap(with_key, out_axes=-1)(jax.random.split(jax.random.key(0), 3))


def one_token_at_a_time(norm, case, dy, _):
    """As an Equinox model calls a norm. The gradient is summed, and then each token's own."""
    if "dropout_key" in case:
        case = case | {"dropout_key": jax.random.split(case["dropout_key"], dy.shape[:-1])}
    axes = {name: 0 if array.ndim > 1 else None for name, array in case.items()}
    summed = with_gradients(mapped(mapped(norm, axes), axes))
    by_example = jax.vmap(with_gradients(mapped(norm, axes)), (axes, 0))
    by_token = jax.vmap(jax.vmap(with_gradients(norm), (axes, 0)), (axes, 0))
    return [function(case, dy) for function in (summed, by_example, by_token)]


def scan(wrap):
    """Each layer has parameters, and a key, of its own."""

    def function(norm, case, dy, other):
        names = case.keys() - {"x", "gx"}

        def stack(x, gx=None, **parameters):
            def layer(h, own):
                return norm(jnp.tanh(h), None if gx is None else jnp.tanh(h * gx), **own), None

            return jax.lax.scan(wrap(layer), x, parameters)[0]

        return with_gradients(stack)(stacked(case, other, dict.fromkeys(names, 0))[0], dy)

    return Transform(function)


def cond(norm, case, dy, _):
    def either(predicate):
        def function(x, gx, **rest):
            first, second = lambda a, b: norm(a, b, **rest), lambda a, b: norm(b, a, **rest)
            return jax.lax.cond(predicate, first, second, x, gx)

        return with_gradients(function)(case, dy)

    return either(dy.sum() > 0), either(dy.sum() <= 0)


def checkpoint(policy):
    def function(norm, case, dy, _):
        def layer(x, gx, gamma, beta):
            return norm(x, x @ jnp.outer(gamma, beta) + gx, gamma, beta)

        return with_gradients(jax.checkpoint(layer, policy=policy))(case, dy)

    return Transform(function)


def one_jit_differentiated_in_several_ways(norm, case, dy, _):
    cached, choices = jax.jit(norm), (["x"], ["alpha", "branch_scale"], ["x"], ["gamma"])
    return [with_gradients(cached, only)(case, dy) for only in choices]


def derivative(kind, kernels=None, most_calls=None):
    """`kind(f, at, along, dy)`, where f is the norm as a function of a dict of its float arrays."""

    def function(norm, case, dy, other):
        return kind(lambda moved: norm(**case | moved), floats(case), floats(other), dy)

    return Transform(function, SMALL, kernels, most_calls)


def loss(f, dy):
    return lambda arrays: (f(arrays) ** 3 * dy).sum()


def tangent(f, along):
    return lambda arrays: jax.jvp(f, [arrays], [along])[1]


def hessian(f, at, _, dy):
    """The gradient is returned too: a Hessian alone leaves the backward's value unused."""
    return jax.hessian(loss(f, dy))(at), jax.grad(loss(f, dy))(at)


def each_operand_alone(f, at, along, dy):
    def in_both_modes(name):
        def alone(array):
            return f({name: array})

        return tangent(alone, along[name])(at[name]), with_vjp(alone)(at[name], dy)

    return [in_both_modes(name) for name in at]


def transposed_vjp(f, at, along, dy):
    """As iterative solvers do."""
    y, vjp = jax.vjp(f, at)
    return y, jax.linear_transpose(vjp, dy)((along,))


FORWARD, POLICIES = ("fwd",), jax.checkpoint_policies
ENSEMBLE, BATCH = ("gamma", "beta"), ("x", "gx")
OPERANDS = "x", "gx", "gamma", "alpha", "branch_bias", "branch_scale", "dropout_key"

TRANSFORMS = {
    **{f"vmap of {name}": vmap_of(name) for name in OPERANDS},
    "vmap of all": vmap_of(),
    "vmap of a batch": vmap_of(*BATCH),
    "vmap of an ensemble": vmap_of(*ENSEMBLE),
    "vmap of every subset": Transform(vmap_of_every_subset),
    "vmap of no operand": Transform(vmap_of_no_operand),
    "vmap along inner axes": vmap_along(2, x=1, gx=3),
    "vmap along a parameter's last axis": vmap_along(0, x=3, gamma=1, beta=0),
    "ensemble of batches": nested_vmap(ENSEMBLE, BATCH),
    "batch of ensembles": nested_vmap(BATCH, ENSEMBLE),
    "vmap of typed keys and scalars": Transform(vmap_of_typed_keys_and_scalars),
    "one token at a time": Transform(one_token_at_a_time),
    "scan": scan(lambda layer: layer),
    "scan of checkpoint": scan(jax.checkpoint),
    "cond": Transform(cond),
    "checkpoint saving nothing": checkpoint(POLICIES.nothing_saveable),
    "checkpoint saving all": checkpoint(POLICIES.everything_saveable),
    "checkpoint saving products": checkpoint(POLICIES.dots_saveable),
    "one jit, several gradients": Transform(one_jit_differentiated_in_several_ways),
    "vjp": derivative(lambda f, at, _, dy: with_vjp(f)(at, dy)),
    "jacrev": derivative(lambda f, at, *_: jax.jacrev(f)(at), most_calls=2),
    "transposed vjp": derivative(transposed_vjp, FORWARD),
    "hessian": derivative(hessian),
    "jvp of grad": derivative(lambda f, at, v, dy: jax.jvp(jax.grad(loss(f, dy)), [at], [v])),
    "vjp of grad": derivative(lambda f, at, v, dy: with_vjp(jax.grad(loss(f, dy)))(at, v)),
    # The rest need forward_mode.
    "jvp": derivative(lambda f, at, v, _: jax.jvp(f, [at], [v]), FORWARD),
    "jacfwd": derivative(lambda f, at, *_: jax.jacfwd(f)(at), FORWARD),
    "linearize": derivative(lambda f, at, v, _: jax.linearize(f, at)[1](v), FORWARD),
    "transposed linearize": derivative(
        lambda f, at, _, dy: jax.linear_transpose(jax.linearize(f, at)[1], at)(dy)
    ),
    "jvp of jvp": derivative(lambda f, at, v, _: tangent(tangent(f, v), v)(at), FORWARD),
    "grad of jvp": derivative(lambda f, at, v, dy: jax.grad(loss(tangent(f, v), dy))(at), FORWARD),
    "each operand alone": derivative(each_operand_alone),
}
