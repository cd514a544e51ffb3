"""Dropout's mask. Its bits never change, and xla_ffi/cpu/dropout.h makes the same ones.

Threefry-2x32 with 13 rounds (Salmon et al., SC11) turns the key and the counter (column // 4, row)
into two words, a and b. Four neighbouring columns take the low and the high half of a, and then of
b. An element is kept if its 16 bits are at least rate * 65536. Rows and columns are numbered in
memory order.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_Words = tuple[Array, Array]

LEVELS = 2**16  # How many values an element's 16 random bits can take.

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13


def threefry(key: _Words, counter: _Words) -> _Words:
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    a, b = counter[0] + schedule[0], counter[1] + schedule[1]
    for index in range(_ROUNDS):
        left, (step, phase) = _ROTATIONS[index % 8], divmod(index + 1, 4)
        a += b
        b = (b << left | b >> (32 - left)) ^ a
        if phase == 0:
            a, b = a + schedule[step % 3], b + (schedule[(step + 1) % 3] + step)
    return a, b


def threshold(rate: float) -> int:
    return math.ceil(rate * LEVELS)


def numbered(shape: tuple[int, ...], axes: Sequence[int]) -> Array:
    """Each element's index in row-major order, counting along these axes only.

    It is built from iotas, with no reshape, so that XLA is free to shard it in any way.
    """
    number = jnp.zeros(shape, np.uint32)
    for axis in axes:
        size = jnp.asarray(shape[axis], np.uint32)
        number = number * size + jax.lax.broadcasted_iota(np.uint32, shape, axis)
    return number


def row_keys(key_words: Array, rows: Array) -> Array:
    """Three words for each row: the key's two, and the row's number in the whole array.

    A kernel sees only its own shard, so it could not work out that number itself.
    """
    words = list(key_words)
    if len(words) % 2:
        words.append(jnp.uint32(0))
    first, second, *rest = words
    key = first, second
    for pair in zip(rest[::2], rest[1::2], strict=True):  # Some kinds of key are longer.
        key = threefry(key, pair)
    return jnp.concatenate([*(jnp.zeros_like(rows) + word for word in key), rows], -1)


def keep(row_key: Array, features: tuple[int, ...], threshold: int) -> Array:
    """True where an element is kept."""
    shape = (1,) * (row_key.ndim - len(features)) + features
    column = numbered(shape, range(len(shape) - len(features), len(shape)))
    first, second, row = jnp.split(row_key, 3, -1)
    a, b = threefry((first, second), (column >> 2, row))
    # Comparing with zeros like `row`, and not with 0, gives the condition the same sharding as a
    # and b. On an Explicit mesh `where` needs that, even for a single row.
    word = jnp.where(column & 2 == jnp.zeros_like(row), a, b)
    return (word >> (column & 1) * 16) & 0xFFFF >= threshold
