"""The arrays and the pieces that the tests of blocks and of their look-alikes share."""

import jax
import jax.numpy as jnp

from tests.fuse.support import (
    RATE,
    dropout,
    inputs,
    layer_norm,
)

X, W, B = ARRAYS = inputs((4, 4, 4))
KEEP = 1 - RATE


def key_of(seed=0):
    return jax.random.key(seed)


def post_norm(x, w, b, key, drop=dropout):
    return layer_norm(1.75 * x + drop(jnp.sin(x) + b, key), w, b)


def mask(x, key):
    return jax.random.bernoulli(key, KEEP, x.shape)


def mapped(function, *axes):
    for x_axis, key_axis in reversed(axes):
        function = jax.vmap(function, (x_axis, None, None, key_axis))
    return function
