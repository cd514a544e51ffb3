"""Dropout's mask, packed four elements to a byte.

One run of the generator decides four neighbouring columns, and one byte holds their four bits. With
`dropout.keep`, XLA's GPU compiler would run the generator for each element, and store a byte for
each.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_deepnorm._backends.xla.gpu.axes import GpuAxes
from jax_deepnorm._op.dropout import numbered, threefry
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import Arrays


def _draw(row_key: Array, width: int, threshold: int) -> Array:
    """`dropout.keep`, for one feature axis."""
    first, second, row = jnp.split(row_key, 3, -1)
    shape = (1,) * (row_key.ndim - 1) + (-(-width // 4),)
    a, b = threefry((first, second), (numbered(shape, [len(shape) - 1]), row))
    halves = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    bits = ((half >= threshold).astype(np.uint8) << place for place, half in enumerate(halves))
    return functools.reduce(jnp.bitwise_or, bits)


def _unpack(packed: Array, width: int) -> Array:
    place = jax.lax.broadcast_to_rank(jnp.arange(4, dtype=np.uint8), packed.ndim + 1)
    bits = packed[..., None] >> place
    return bits.reshape(*packed.shape[:-1], 4 * packed.shape[-1])[..., :width] & 1 == 1


def added_to(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    if "row_key" not in arrays or not axes.has_plain_rows:
        return arrays
    packed = _draw(arrays["row_key"], axes.width, op.options.threshold)
    return {**arrays, "mask": _unpack(jax.lax.optimization_barrier(packed), axes.width)}
