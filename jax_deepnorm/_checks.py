"""Checks of the public functions' arguments. Each error gives the rule, the values and a fix."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import ParamSpec, SupportsFloat, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._op import dropout
from jax_deepnorm._op.signatures import PARAMETERS, Arrays, DType

DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))

_P = ParamSpec("_P")
_R = TypeVar("_R")

_BY_VMAP = "Use jax.vmap to give each example its own {}."
_BY_FEATURE_NDIM = "To broadcast {}, pass feature_ndim, which is 1 to normalise the last axis."
_WITHOUT_GX = (
    "For a norm with no branch, use layer_norm or rms_norm, or our layers LayerNorm and RMSNorm."
)


def needs_gx(position: int) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """gx has no default, since `norm(x + f(x))` would then lose alpha in silence."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if (args[position] if len(args) > position else kwargs.get("gx")) is None:
                raise TypeError(
                    "DeepNorm needs the branch gx apart from x, as in norm(x, f(x)), and got no "
                    f"gx. {_WITHOUT_GX}"
                )
            return function(*args, **kwargs)

        return checked

    return decorate


def array(name: str, value: ArrayLike) -> Array:
    if not isinstance(value, Array):
        if not isinstance(value, np.ndarray | np.generic) and not hasattr(value, "__jax_array__"):
            raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}.")
        value = jnp.asarray(value)
    if value.dtype not in DTYPES:
        raise TypeError(
            f"{name} must be float32, bfloat16, float16 or float64, got {value.dtype}. "
            f"For real values, pass {name}.astype(jnp.float32)."
        )
    return value


def arrays(**values: ArrayLike) -> dict[str, Array]:
    return {name: array(name, value) for name, value in values.items()}


def given(**values: ArrayLike | None) -> dict[str, Array]:
    return {name: array(name, value) for name, value in values.items() if value is not None}


def output_dtype(name: str, value: DTypeLike) -> DType:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(f"{name} must be a type such as jnp.bfloat16, got {value!r}.") from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating-point type, got {dtype}.")
    return cast(DType, jax.dtypes.canonicalize_dtype(dtype))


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
                + f" {_WITHOUT_GX}"
                * (name == "gx")
            )


def feature_shape(arrays: Arrays, cure: str = _BY_VMAP) -> tuple[int, ...]:
    """The trailing axes of x that are normalised: those of gamma and beta, or else the last."""
    if (x := arrays["x"]).ndim == 0:
        raise ValueError("x must have at least one axis to normalise, got a scalar.")
    shapes = {name: arrays[name].shape for name in ("gamma", "beta") if name in arrays}
    for name, shape in shapes.items():
        if not shape or x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{name} must have the shape of x's last axes, such as {x.shape[-1:]}; got {shape} "
                f"for x of shape {x.shape}."
                + f" {cure.format(name)}"
                * can_broadcast(shape, x.shape)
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


def _python_value(name: str, value: object) -> object:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known at trace time, got a traced value. Make it static.")
    return value.tolist() if isinstance(value, Array | np.ndarray | np.generic) else value


def _count_of_axes(value: object, shape: Sequence[int]) -> int:
    count = _python_value("feature_ndim", value)
    if type(count) is not int or not 1 <= count <= len(shape):
        raise ValueError(
            f"feature_ndim must count the normalised axes of the shape {shape}, from 1 to "
            f"{len(shape)}; got {value!r}."
        )
    return count


def one_axis_unless_stated(arrays: Arrays, stated: int | None) -> None:
    """A gamma of shape [H, D] is far more often one scale for each head than one norm of both."""
    if stated is None and (ndim := len(feature_shape(arrays, _BY_FEATURE_NDIM))) > 1:
        name = "gamma" if "gamma" in arrays else "beta"
        raise ValueError(
            f"{name} has the shape {arrays[name].shape}, whose {ndim} axes do not say what to "
            "normalise. Pass feature_ndim=1 for the last axis alone, as with one scale for each "
            f"head, or feature_ndim={ndim} for the last {ndim} axes together."
        )


def feature_ndim(arrays: Arrays, stated: int | None) -> int:
    """How many of x's last axes are normalised. Every parameter's shape must go with that."""
    x = arrays["x"]
    if stated is None or x.ndim == 0:
        features = feature_shape(arrays, _BY_FEATURE_NDIM)
        if features == x.shape and x.ndim > 1:
            name = "gamma" if "gamma" in arrays else "beta"
            raise ValueError(
                f"{name} has x's whole shape {x.shape}, which does not say what to normalise. Pass "
                f"feature_ndim=1 for the last axis, or feature_ndim={x.ndim} for all of x together."
            )
        for name, shapes in (("branch_bias", [features]), ("alpha", [features, ()])):
            if name in arrays and arrays[name].shape not in shapes:
                raise ValueError(
                    f"{name} must have the shape {features} of the normalised axes, got "
                    f"{arrays[name].shape}."
                    + f" {_BY_FEATURE_NDIM.format(name)}"
                    * can_broadcast(arrays[name].shape, x.shape)
                )
    count = len(features) if stated is None else _count_of_axes(stated, x.shape)
    for name in PARAMETERS:
        if name in arrays and not can_broadcast(arrays[name].shape, x.shape):
            row, each = x.shape[-count:], (*x.shape[:1], *[1] * (x.ndim - 1))
            for_each = (
                f" For one value in each example, give it the shape {each}, and for a row in each, "
                f"{each[:-count] + row}."
            )
            raise ValueError(
                f"{name} must broadcast to x's shape {x.shape}, got {arrays[name].shape}. For one "
                f"value in each feature, the shape is {row}.{for_each * (count < x.ndim)}"
            )
    return count


def can_broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def scalar(name: str, value: object) -> None:
    if shape := getattr(value, "shape", ()):
        raise ValueError(
            f"{name} must be a scalar, got shape {shape}. "
            "To use several values, loop over them with jax.lax.scan."
        )


def _real(name: str, value: object) -> None:
    if isinstance(value, Array | np.ndarray | np.generic):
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


def scalar_factor(name: str, value: ArrayLike, dtype: DType) -> float | Array:
    """A float if it is static, and otherwise the JAX scalar."""
    if hasattr(value, "__jax_array__") and not isinstance(value, Array):
        value = jnp.asarray(value)
    _real(name, value)
    if isinstance(value, jax.core.Tracer):
        return value
    number = finite(name, cast(SupportsFloat, value), dtype)
    return value if isinstance(value, Array) else number


def _static(name: str, value: float, dtype: DType) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known at trace time, got a traced value. "
            "Pass a Python number, or list it in jax.jit's static_argnames."
        )
    scalar(name, value)
    _real(name, value)
    return finite(name, value, dtype)


def epsilon(value: float, dtype: DType) -> float:
    if (number := _static("epsilon", value, dtype)) < 0:
        raise ValueError(f"epsilon must not be negative, got {number}. The default is 1e-6.")
    if 0 < number < (least := float(np.finfo(dtype).tiny)):
        raise ValueError(
            f"epsilon must be 0 or at least {least}, got {number}, which {dtype} arithmetic "
            "takes for 0. The default is 1e-6."
        )
    return number


def rate(name: str, value: float) -> float:
    if not 0 <= (number := _static(name, value, np.dtype(np.float64))) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {number}. It is the share to drop.")
    return number


def share_kept(rate: float) -> float:
    """What a kept element is divided by, if the mask is fine enough for that to keep the mean."""
    if rate == 1:
        return 1.0
    threshold = dropout.threshold(rate)
    if (mean := (1 - threshold / dropout.LEVELS) / (1 - rate)) < 0.999:
        raise ValueError(
            f"dropout_rate={rate} would multiply the branch's mean by {mean:.4g}, because the "
            f"share dropped is a multiple of 1/{dropout.LEVELS}. This close to 1, pass such a "
            f"multiple, as {threshold - 1}/{dropout.LEVELS} is."
        )
    return 1 - rate


def flag(name: str, value: object) -> bool:
    """Python's truth will not do: by that, the "False" of a configuration file is true."""
    plain = _python_value(name, value)
    if not isinstance(plain, int) or plain not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(plain)


def _is_raw_key(key: Array | np.typing.NDArray[np.generic]) -> bool:
    """One of two or four words is taken whatever the default generator is, as Keras needs."""
    return key.dtype == np.uint32 and (
        key.shape[-1:] in [(2,), (4,)]
        or key.shape[-1:] == jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    )


def key_words(name: str, key: ArrayLike | None) -> Array:
    """The data of one typed or raw key."""
    if key is None:
        raise ValueError(
            f"dropout needs a {name}, such as jax.random.key(0), got None. "
            "To turn dropout off, pass a rate of 0."
        )
    typed = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(
            f"{name} must be a JAX key, such as jax.random.key(0), got {type(key).__name__}."
        )
    if not typed and not _is_raw_key(key):
        raise TypeError(
            f"{name} must be a JAX key, got {key.dtype} of shape {key.shape}. "
            "Make one from a seed with jax.random.key."
        )
    words = jax.random.key_data(key) if typed else jnp.asarray(key)
    if words.ndim > 1:
        raise ValueError(
            f"{name} must be a single key, got shape {words.shape[:-1]}. "
            "Use jax.vmap to give each example its own."
        )
    if typed and jax.config.values["jax_debug_key_reuse"]:
        jax.random.bits(key, (0,))  # That check sees only jax.random's own draws.
    return words


def mask_shape(shape: Sequence[int], feature_ndim: int) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(
        jax.export.is_symbolic_dim(size) or (isinstance(size, numbers.Integral) and size >= 0)
        for size in shape
    ):
        raise TypeError(f"shape must be a sequence of sizes, such as x.shape, got {shape!r}.")
    _count_of_axes(feature_ndim, shape)
    sizes = (size if jax.export.is_symbolic_dim(size) else int(size) for size in shape)
    shape = cast(tuple[int, ...], tuple(sizes))
    for count in (math.prod(shape[:-feature_ndim]), math.prod(shape[-feature_ndim:])):
        if isinstance(count, int) and count >= 2**32:
            raise ValueError(
                f"dropout needs fewer than 2^32 rows and columns, got the shape {shape}. "
                "Split the call, and its key."
            )
    return shape


def modes(norm: str, return_sum: bool, save: str) -> None:
    if norm not in ("layer", "rms"):
        raise ValueError(f"norm must be 'layer' or 'rms', got {norm!r}.")
    if save not in ("inputs", "output"):
        raise ValueError(f"save must be 'inputs' or 'output', got {save!r}.")
    if flag("return_sum", return_sum) and save == "output":
        raise ValueError(
            "save='output' cannot go with return_sum=True, whose backward already keeps one "
            "array, h. Drop save='output'."
        )
