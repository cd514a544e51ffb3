"""A gain, which multiplies parameters: one number, or an array that broadcasts to each."""

import dataclasses
from collections.abc import Sequence
from typing import SupportsFloat, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_deepnorm._call import checks, shapes

GainLike = ArrayLike | Sequence["GainLike"]
Gain = float | Array | np.typing.NDArray[np.generic]
_Tree = TypeVar("_Tree")


def _is_record(node: object) -> bool:
    return hasattr(node, "_fields")


def checked(gain: GainLike) -> Gain:
    array = gain if isinstance(gain, jax.core.Tracer) else np.asarray(gain)
    if isinstance(gain, SupportsFloat) and isinstance(array, np.ndarray) and not array.ndim:
        return checks.finite("gain", gain, np.dtype(np.float64))
    real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    # Named tuples are refused, or a whole `Constants` would pass for an array of two gains.
    if not real or any(map(_is_record, jax.tree.leaves(gain, is_leaf=_is_record))):
        raise TypeError(
            f"gain must be a number, such as Constants.init_gain, or an array; got {gain!r}."
        )
    if not isinstance(array, jax.core.Tracer) and not np.isfinite(array).all():
        raise ValueError(f"gain must be finite, got {gain!r}.")
    return array


def times(tree: _Tree, gain: Gain, name: str = "the initializer's result") -> _Tree:
    """Each array keeps its dtype and its partition metadata."""
    if "raw_value" in getattr(type(tree), "__dataclass_fields__", ()):  # From nnx.with_metadata.
        return dataclasses.replace(tree, raw_value=times(tree.raw_value, gain))  # type: ignore[attr-defined, type-var]

    def product(array: Array) -> Array:
        if isinstance(gain, int | float):
            return array * gain
        if not shapes.can_broadcast(gain.shape, array.shape):
            raise ValueError(
                f"gain must broadcast to the shape {array.shape} of {name}, got {gain.shape}. "
                "Scale arrays of other shapes in a call of their own."
            )
        shape = (1,) * (array.ndim - gain.ndim) + gain.shape
        return array * gain.astype(array.dtype).reshape(shape)

    return cast(_Tree, jax.tree.map(product, tree))
