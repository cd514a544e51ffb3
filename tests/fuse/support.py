"""Holds `fuse(f)` to `f`."""

import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_deepnorm import dropout_mask, fuse
from jax_deepnorm._compat import reshard
from tests.support import harness, oracle

RATE = 0.3  # No dtype holds 0.7 exactly.
EPSILON = 0.1  # So large that a misplaced one shows.


def inputs(shape=(6, 6, 6), dtype=oracle.F32, features=1, parameter_dtype=None):
    """x, a scale and a shift. All axes have one size, so a wrong one still has a valid shape."""
    case = oracle.inputs(shape, dtype, None, parameter_dtype or dtype, shape[-features:])
    return case.x + dtype.type(0.5), case.gamma, case.beta


def with_gradients(function):
    """Its results, and the gradients of an uneven sum of them."""

    def both(*arrays):
        results, vjp = jax.vjp(function, *arrays)
        return results, vjp(jax.tree.map(_uneven, results))

    return both


def _uneven(like):
    wave = np.sin(np.arange(like.size) ** 2.0).reshape(like.shape) + 0.5
    return jnp.zeros_like(like) + wave.astype(like.dtype)


def assert_same(function, *arrays, implementation="cpu", kernels=harness.BOTH, bound=None):
    """In values, gradients and dtypes. `kernels` must run, and no others."""
    fused = fuse(function, implementation=implementation)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jax_deepnorm.fuse changed nothing")
        results = harness.run(implementation, with_gradients(fused), *arrays, kernels=kernels)
    references = harness.jit(with_gradients(function))(*arrays)
    harness.assert_close(results, references, bound or _bound(arrays, results))


def assert_fused(function, *arrays, count=1, **options):
    found = fuse(function).report(*arrays)
    assert [entry.fused for entry in found] == [True] * count, found
    assert_same(function, *arrays, **options)


def with_our_masks(function, rate=RATE):
    """The oracle for `dropout=True`: the same model, with `dropout_mask` for `bernoulli`."""

    def draw(key, p, shape, out_sharding=None):
        mask = dropout_mask(key, rate, tuple(shape))
        return reshard(mask, out_sharding) if out_sharding and any(out_sharding.spec) else mask

    def patched(*arrays):
        with mock.patch.object(jax.random, "bernoulli", draw):
            return function(*arrays)

    return patched


def assert_block(make, *arrays, parts, implementation="cpu", kernels=harness.BOTH, bound=None):
    """`make()` gives the model afresh, so that JAX cannot reuse a trace that has the other mask.

    `parts` has a string for each norm. If any has "dropout", all of the model's masks must change.
    """
    fused = fuse(make(), implementation=implementation, dropout=True)
    found = fused.report(*arrays)
    assert [" ".join(entry.parts) for entry in found if entry.fused] == parts, found
    results = harness.run(implementation, with_gradients(fused), *arrays, kernels=kernels)
    expected = with_our_masks(make()) if "dropout" in str(parts) else make()
    references = harness.jit(with_gradients(expected))(*arrays)
    harness.assert_close(results, references, bound or _bound(arrays, results))
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, references)
    return found


def _bound(*arrays):
    return 2e-2 if any(array.dtype.itemsize == 2 for array in jax.tree.leaves(arrays)) else 2e-5


def dropout(x, key, rate=RATE):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def steps(function, *arrays):
    """The names of the primitives in the fused function that give an array of x's shape."""
    program = jax.make_jaxpr(fuse(function))(*arrays)
    large = (eqn for eqn in program.eqns if eqn.outvars[0].aval.shape == arrays[0].shape)
    return [eqn.primitive.name for eqn in large if eqn.primitive.name != "reduce_sum"]


def layer_norm(x, scale=1.0, shift=0.0, epsilon=EPSILON):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + epsilon) * scale + shift


def rms_norm(x, scale=1.0):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPSILON) * scale
