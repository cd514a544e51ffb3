"""What every framework's `DeepNorm` layer shares."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._api import Implementation, Norm, Save, deep_norm
from jax_deepnorm._call import checks
from jax_deepnorm._layers import unit_scale


class Fields(Protocol):
    """The fields that every framework's layer has, under the names of `deep_norm`'s arguments."""

    implementation: Implementation | None
    save: Save
    forward_mode: bool
    norm: Norm
    zero_centered_gamma: bool
    return_sum: bool


class Parameters(NamedTuple):
    shape: tuple[int, ...]  # Of the normalised axes.
    alpha: ArrayLike
    scale: Array | None
    bias: Array | None
    branch_bias: Array | None


def scale_initializer(scale_init: Initializer, zero_centered: bool) -> Initializer:
    return jax.nn.initializers.zeros if zero_centered and scale_init is unit_scale else scale_init


def check_initial_scale(draw: Callable[[], object], zero_centered: bool, argument: str) -> None:
    """Raises if the initial scale has a zero, which save="output" would never train.

    The layer's real scale may be traced, so this runs the initializer again, through `draw`.
    """
    with jax.ensure_compile_time_eval():
        scale = draw()
    leaves = jax.tree.leaves(getattr(scale, "raw_value", scale))
    zero, name = (-1, "-1") if zero_centered else (0, "zeros")
    # An initializer that closes over traced values cannot be checked.
    if not any(isinstance(a, jax.core.Tracer) or np.all(np.asarray(a) != zero) for a in leaves):
        raise ValueError(
            f"save='output' gives a scale of 0 no gradient, and {argument} returns {name}, which "
            f"would never train. Use save='inputs', or another {argument}."
        )


def check_switch(name: str, *values: object) -> None:
    """Checks the flags that turn dropout on or off, such as `deterministic`.

    None is allowed, and so is a traced value, which works where the rate is 0.
    """
    for value in values:
        if not isinstance(value, jax.core.Tracer | None):
            checks.flag(name, value)


def dropout(
    rate: float, is_off: Callable[[], bool], draw_key: Callable[[], Array]
) -> tuple[float, Array | None]:
    """The rate and the key. As in Flax's Dropout, no key is drawn unless it changes the result."""
    rate = checks.rate("dropout_rate", rate)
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
    epsilon: float,
    y_dtype: DTypeLike | None = None,
) -> Array | tuple[Array, Array]:
    """`deep_norm` with the layer's fields."""
    x, (shape, alpha, scale, bias, branch_bias) = checks.array("x", x), parameters
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x's shape must end in the layer's, {shape}, got {x.shape}.")
    return deep_norm(
        # `astype` drops a weak type, so that a weak float64 x is not narrowed to float32.
        x if y_dtype is None else x.astype(x.dtype),
        gx,
        scale,
        bias,
        alpha=alpha,
        epsilon=epsilon,
        branch_bias=branch_bias,
        branch_scale=branch_scale,
        dropout_rate=rate_and_key[0],
        dropout_key=rate_and_key[1],
        norm=layer.norm,
        zero_centered_gamma=layer.zero_centered_gamma,
        return_sum=layer.return_sum,
        implementation=layer.implementation,
        save=layer.save,
        forward_mode=layer.forward_mode,
        dtype=y_dtype,
        feature_ndim=len(shape),
    )
