"""What the layers of all frameworks share. Nothing here imports a framework."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.typing import DTypeLike


# Pickled layers name this function by its module, so it stays here.
def unit_scale(key: Array, shape: Sequence[int], dtype: DTypeLike = float) -> Array:
    """The default `scale_init`, which gives ones.

    A layer with `zero_centered_gamma` recognises this function, and starts from zeros instead.
    """
    return jax.nn.initializers.ones(key, shape, dtype)
