"""What the linen and nnx layers share. Imports no Flax."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm import _checks
from jax_deepnorm._api import Implementation, Save, deep_norm


class Fields(Protocol):
    alpha: ArrayLike
    epsilon: float
    dtype: DTypeLike | None
    implementation: Implementation | None
    save: Save
    forward_mode: bool
    dropout_rate: float


class Parameters(NamedTuple):
    scale: Array | None
    bias: Array | None
    branch_bias: Array | None


def check_initial_scale(scale_init: Initializer, features: int, dtype: DTypeLike) -> None:
    """For save="output". The real scale may be traced, so this draws one of its own."""
    with jax.ensure_compile_time_eval():
        scale = scale_init(jax.random.key(0), (features,), dtype)
    leaves = jax.tree.leaves(getattr(scale, "raw_value", scale))
    # An initializer that closes over traced values cannot be checked.
    if not any(isinstance(leaf, jax.core.Tracer) or np.all(np.asarray(leaf)) for leaf in leaves):
        raise ValueError(
            "save='output' gives a scale of 0 no gradient, and scale_init returns zeros, which "
            "would never train. Use save='inputs', or another scale_init."
        )


def dropout(
    layer: Fields, is_off: Callable[[], bool], draw_key: Callable[[], Array]
) -> tuple[float, Array | None]:
    """The rate and the key. As in Flax's Dropout, no key is drawn unless it changes the result."""
    rate = _checks.rate("dropout_rate", layer.dropout_rate)
    if rate == 0 or is_off():
        return 0.0, None
    return rate, draw_key() if rate < 1 else jax.random.key(0)


def apply(
    layer: Fields,
    x: ArrayLike,
    gx: ArrayLike,
    parameters: Parameters,
    branch_scale: ArrayLike | None,
    rate_and_key: tuple[float, Array | None],
) -> Array:
    """`deep_norm` with the layer's fields. Only the result is ever narrowed."""
    x = _checks.array("x", x)
    dtype = x.dtype if layer.dtype is None else jax.dtypes.canonicalize_dtype(layer.dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}.")
    # y has x's dtype, and must not be rounded to it on the way, nor may a weak x yield.
    if dtype != x.dtype or (layer.dtype is not None and jax.typeof(x).weak_type):
        x = x.astype(np.float64 if np.float64 in (x.dtype, dtype) else np.float32)
    y = deep_norm(
        x,
        gx,
        parameters.scale,
        parameters.bias,
        alpha=layer.alpha,
        epsilon=layer.epsilon,
        branch_bias=parameters.branch_bias,
        branch_scale=branch_scale,
        dropout_rate=rate_and_key[0],
        dropout_key=rate_and_key[1],
        implementation=layer.implementation,
        save=layer.save,
        forward_mode=layer.forward_mode,
    )
    return y if layer.dtype is None else y.astype(dtype)
