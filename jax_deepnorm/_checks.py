"""Checks of the public functions' arguments. Each error gives the rule, the values and a fix."""

import numbers
from typing import SupportsFloat, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_deepnorm._rules.signatures import Arrays, DType

_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def array(name: str, value: ArrayLike) -> Array:
    if not isinstance(value, Array):
        if not isinstance(value, np.ndarray | np.generic) and not hasattr(value, "__jax_array__"):
            raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}.")
        value = jnp.asarray(value)
    if value.dtype not in _DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}. "
            f"For real values, pass {name}.astype(jnp.float32)."
        )
    return value


def arrays(**values: ArrayLike) -> dict[str, Array]:
    return {name: array(name, value) for name, value in values.items()}


def given(**values: ArrayLike | None) -> dict[str, Array]:
    return {name: array(name, value) for name, value in values.items() if value is not None}


def weak_types_yield(arrays: Arrays) -> Arrays:
    """Under x64, weakly typed arrays become float32 beside strongly typed, narrower ones."""
    strong = [a.dtype for a in arrays.values() if not jax.typeof(a).weak_type]
    if not strong or np.float64 in strong:
        return arrays
    return {
        name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()
    }


def same_shape(arrays: Arrays, *names: str) -> None:
    for name in names:
        if (shape := arrays[name].shape) != arrays["x"].shape:
            raise ValueError(
                f"{name} must have x's shape {arrays['x'].shape}, got {shape}. Nothing is "
                f"broadcast; if that is what you mean, pass jnp.broadcast_to({name}, x.shape)."
            )


def feature_shape(arrays: Arrays) -> tuple[int, ...]:
    """The trailing axes of x that are normalised: those of gamma and beta, or else the last."""
    if (x := arrays["x"]).ndim == 0:
        raise ValueError("x must have at least one axis to normalise, got a scalar.")
    shapes = {name: arrays[name].shape for name in ("gamma", "beta") if name in arrays}
    for name, shape in shapes.items():
        if not shape or x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{name} must have the shape of x's last axes, such as {x.shape[-1:]}; got {shape} "
                f"for x of shape {x.shape}. Use jax.vmap to give each example its own {name}."
            )
    if len(set(shapes.values())) > 1:
        raise ValueError(f"gamma and beta must have the same shape, got {shapes}.")
    return next(iter(shapes.values()), x.shape[-1:])


def _statistic_shape(x: Array, feature_ndim: int) -> tuple[int, ...]:
    return x.shape[:-feature_ndim] + (1,) * feature_ndim


def normalised_shape(arrays: Arrays) -> tuple[int, ...]:
    """gamma's shape, or else the fewest trailing axes of x that can have given this mean."""
    if "gamma" not in arrays:
        x = arrays["x"]
        for ndim in range(1, x.ndim + 1):
            if arrays["mean"].shape == _statistic_shape(x, ndim):
                return x.shape[-ndim:]
    return feature_shape(arrays)


def statistics_shape(arrays: Arrays) -> None:
    x, features = arrays["x"], normalised_shape(arrays)
    expected = _statistic_shape(x, len(features))
    for name in ("mean", "rstd"):
        if arrays[name].shape != expected:
            raise ValueError(
                f"{name} must have shape {expected} for x of shape {x.shape} normalised over "
                f"{features}, got {arrays[name].shape}. Pass it as deep_norm_fwd returned it, with "
                "the same gamma."
            )


def _check_scalar(name: str, value: object) -> None:
    if isinstance(value, Array | np.ndarray | np.generic):
        if value.ndim != 0:
            raise ValueError(
                f"{name} must be a scalar, got shape {value.shape}. "
                "To use several values, loop over them with jax.lax.scan."
            )
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    else:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real:
        raise TypeError(f"{name} must be a real number, got {value!r}.")


def finite(name: str, value: SupportsFloat, dtype: DType) -> float:
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite in {dtype}, got a number past 1e308.") from None
    if not abs(number) <= float(np.finfo(dtype).max):
        raise ValueError(f"{name} must be finite in {dtype}, got {number}.")
    return number


def alpha(value: ArrayLike, dtype: DType) -> float | Array:
    """A float if it is static, and otherwise the JAX scalar."""
    if hasattr(value, "__jax_array__") and not isinstance(value, Array):
        value = jnp.asarray(value)
    _check_scalar("alpha", value)
    if isinstance(value, jax.core.Tracer):
        return value
    number = finite("alpha", cast(SupportsFloat, value), dtype)
    return value if isinstance(value, Array) else number


def epsilon(value: float, dtype: DType) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "epsilon must be known at trace time, got a traced value. "
            "Pass a Python number, or list it in jax.jit's static_argnames."
        )
    _check_scalar("epsilon", value)
    if (number := finite("epsilon", value, dtype)) < 0:
        raise ValueError(f"epsilon must not be negative, got {number}. The default is 1e-6.")
    return number


def save(value: str, forward_mode: bool) -> None:
    if value not in ("inputs", "output"):
        raise ValueError(f"save must be 'inputs' or 'output', got {value!r}.")
    if value == "output" and forward_mode:
        raise ValueError(
            "save='output' needs the fused backward, which forward_mode=True turns off. "
            "Drop one of the two."
        )
