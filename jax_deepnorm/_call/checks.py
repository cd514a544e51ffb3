"""Checks of one argument at a time. Each error gives the rule, the values and a fix."""

import functools
import numbers
from collections.abc import Callable
from typing import ParamSpec, SupportsFloat, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._op import dropout
from jax_deepnorm._op.signatures import DType

KERNEL_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
DTYPES = (*KERNEL_DTYPES, np.dtype(np.float64))

_P = ParamSpec("_P")
_R = TypeVar("_R")

WITHOUT_GX = (
    "For a norm with no branch, use layer_norm or rms_norm, or our layers LayerNorm and RMSNorm."
)


def needs_gx(position: int) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Makes a function raise a helpful error if gx, its argument at `position`, is not given.

    gx has no default because `norm(x + f(x))` would then run, and silently ignore alpha.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if (args[position] if len(args) > position else kwargs.get("gx")) is None:
                raise TypeError(
                    "DeepNorm needs the branch gx apart from x, as in norm(x, f(x)), and got no "
                    f"gx. {WITHOUT_GX}"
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


def python_value(name: str, value: object) -> object:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known at trace time, got a traced value. Make it static.")
    return value.tolist() if isinstance(value, Array | np.ndarray | np.generic) else value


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
    """What dropout divides a kept element by.

    The mask drops a multiple of 1/65536 of the elements. This raises if that share is so far from
    `rate` that the division would not restore the branch's mean.
    """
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
    """A boolean, 0 or 1, as a bool. `bool(value)` would take the string "False" for true."""
    plain = python_value(name, value)
    if not isinstance(plain, int) or plain not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(plain)


def _is_raw_key(key: Array | np.typing.NDArray[np.generic]) -> bool:
    """Whether this is the uint32 data of a key.

    Two or four words are accepted even if JAX's default generator has keys of another length,
    because Keras's seeds do not follow that default.
    """
    return key.dtype == np.uint32 and (
        key.shape[-1:] in [(2,), (4,)]
        or key.shape[-1:] == jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    )


def key_words(name: str, key: ArrayLike | None, many: bool = False) -> Array:
    """The data of a typed or raw key. With `many`, it may be an array of keys."""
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
    if words.ndim > 1 and not many:
        raise ValueError(
            f"{name} must be a single key, got shape {words.shape[:-1]}. "
            "Use jax.vmap to give each example its own."
        )
    if typed and jax.config.values["jax_debug_key_reuse"]:
        # JAX counts a key as used only when jax.random draws from it, so draw an empty array.
        draw = functools.partial(jax.random.bits, shape=(0,))
        for _ in key.shape:
            draw = jax.vmap(draw)
        draw(key)
    return words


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
