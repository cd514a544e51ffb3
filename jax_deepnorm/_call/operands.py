"""Turns checked arguments into a primitive's operands. All of this is differentiated by JAX."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_deepnorm import _backends
from jax_deepnorm._op import dropout
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import PARAMETERS, Arrays, DType, Signature, names
from jax_deepnorm._rules import meshes


def layout(x: Array, feature_ndim: int, options: Options) -> meshes.Layout:
    split = meshes.splits_rows(jax.typeof(x), feature_ndim)
    split &= _backends.takes_split_rows(options.implementation)
    return meshes.Layout(x, feature_ndim, whole_rows=not split)


def group_ndim(parameter: Array, layout: meshes.Layout) -> int:
    """How many leading axes of x it takes to cover all the row axes that a parameter varies along.

    For an x of [B, T, D], that is 0 for a parameter of [D], 1 for [B, 1, D] and 2 for [B, T, 1].
    """
    shape = (1,) * (layout.x.ndim - parameter.ndim) + parameter.shape
    rows = enumerate(shape[: -layout.feature_ndim], 1)
    return max((count for count, size in rows if size != 1), default=0)


def complete(signature: Signature, arrays: Arrays, layout: meshes.Layout, wide: DType) -> Arrays:
    """The primitive's operands, with a missing gamma or beta filled in.

    A group is a set of rows that share their parameters. Every parameter is broadcast to one row
    for each group.
    """
    x, operands = layout.x, dict(arrays)
    row_ndim = x.ndim - layout.feature_ndim
    features = x.shape[row_ndim:]
    for name, fill in (("gamma", jnp.ones), ("beta", jnp.zeros)):
        if name in names(signature.operands) and name not in arrays:
            operands[name] = fill(features, arrays["x"].dtype)
    parameters = {name: operands[name] for name in PARAMETERS if name in operands}
    groups = max(group_ndim(parameter, layout) for parameter in parameters.values())
    shape = x.shape[:groups] + (1,) * (row_ndim - groups) + features
    for name, parameter in parameters.items():
        # The gradient of a broadcast is a sum, so widen first, to take that sum in the wide dtype.
        if groups or parameter.shape != features:
            spread = layout.broadcast(
                jax.lax.broadcast_to_rank(parameter.astype(wide), x.ndim), shape
            )
            operands[name] = spread.squeeze(tuple(range(groups, row_ndim)))
    return dataclasses.replace(layout, group_ndim=groups).align(signature, operands)


def row_keys(key_words: Array, layout: meshes.Layout) -> Array:
    """Any leading axes of the keys are x's, and each key then numbers its own rows."""
    examples, ndim = key_words.ndim - 1, layout.x.ndim
    rows = row_numbers(layout.x.shape, layout.feature_ndim, first_axis=examples)
    if examples:
        key_words = jnp.expand_dims(jnp.moveaxis(key_words, -1, 0), range(examples + 1, ndim + 1))
    return dropout.row_keys(key_words, layout.broadcastable(rows))


def row_numbers(shape: tuple[int, ...], feature_ndim: int, first_axis: int = 0) -> Array:
    rows = shape[:-feature_ndim]
    return dropout.numbered(rows + (1,) * feature_ndim, range(first_axis, len(rows)))
