"""What the layers that replace a framework's own norm share.

Each asks `fused_ndim` whether our kernels can do its call, and otherwise runs its parent's code.
Each framework's module keeps a private alias of that parent, because a user may assign our class to
the framework's name, as in `nn.LayerNorm = jax_deepnorm.linen.LayerNorm`.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_deepnorm._call import checks
from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._call.norm import call_replacement
from jax_deepnorm._call.unfused import is_unfused
from jax_deepnorm._op.options import Norm

Axes = int | Sequence[int]
_Layer = TypeVar("_Layer", bound=type)

# The arguments of Flax's layers that our kernels honour. `use_fast_variance` is among them because
# either value is satisfied: our variance is both fast and accurate.
FLAX_ARGUMENTS = frozenset(
    {"epsilon", "dtype", "param_dtype", "use_bias", "use_scale", "bias_init", "scale_init"}
    | {"reduction_axes", "feature_axes", "use_fast_variance"}
)


def _defined_in(function: object) -> str | None:
    """The name of the module that defined this function.

    It comes from the globals, because `functools.wraps` overwrites `__module__`.
    """
    return getattr(function, "__globals__", {}).get("__name__")


# The modules that define the decorators which frameworks put on their own calls: linen's method
# wrapper, and the `jax.named_scope` that Equinox uses. A wrapper from these is not a patch.
_DECORATORS_MODULES = "flax.linen.module", _defined_in(jax.named_scope("any")(lambda: None))


def _is_patched(call: object, parent: type) -> bool:
    """Whether any of this call's code comes from outside its framework."""
    if wrapped := getattr(call, "__wrapped__", None):
        return _defined_in(call) not in _DECORATORS_MODULES or _is_patched(wrapped, parent)
    return _defined_in(call) != parent.__module__


def follows_patches(method: str) -> Callable[[_Layer], _Layer]:
    """Makes a layer run its parent's `method` in `unfused()`, and while a tool has replaced that.

    This decorates the class and not the method, so that the check runs outside the wrapper that
    linen puts around each method. That is where the patch of a tool such as qwix runs too.
    """

    def decorate(layer_class: _Layer) -> _Layer:
        (parent,), own = layer_class.__bases__, getattr(layer_class, method)

        @functools.wraps(own)
        def call(*args: object, **kwargs: object) -> object:
            inherited = getattr(parent, method)
            if inherited is not call and (is_unfused() or _is_patched(inherited, parent)):
                return inherited(*args, **kwargs)
            return own(*args, **kwargs)

        setattr(layer_class, method, call)
        return layer_class

    return decorate


@functools.cache
def _defaults(init: Callable[..., None]) -> Mapping[str, object]:
    return {name: p.default for name, p in inspect.signature(init).parameters.items()}


def sets_only(layer: object, parent: type[object], followed: Collection[str]) -> bool:
    """Whether every argument of `parent` that is not in `followed` has its default in this layer.

    Those are the arguments that our kernels do not honour, such as `axis_name`, and any that a
    newer release of the framework has added.
    """
    defaults = _defaults(parent.__init__).items()
    return all(name in followed or getattr(layer, name, value) is value for name, value in defaults)


def positive(axes: Axes, ndim: int) -> tuple[int, ...]:
    """The axes as non-negative numbers.

    They come in a Python set's order, because Flax orders its parameters' axes in that way.
    """
    listed = np.ravel(list(axes) if isinstance(axes, Collection) else axes).tolist()
    return tuple({axis + ndim if axis < 0 else axis for axis in listed})


def fused_ndim(x: object, axes: Axes, epsilon: object, *others: Array | DTypeLike | None) -> int:
    """The number of `axes` if our kernels can do this call, or else 0.

    They can if those axes are x's last, epsilon is a static number in float32's range, and all
    dtypes are ones that they take. `others` are the parameters and the result, or their dtypes.
    """
    if not isinstance(x, Array | np.ndarray) or not isinstance(epsilon, numbers.Real):
        return 0
    dtypes = (jnp.result_type(each) for each in (x, *others) if each is not None)
    limits = np.finfo(np.float32)
    usual = epsilon == 0 or float(limits.tiny) <= float(epsilon) <= float(limits.max)
    found = sorted(positive(axes, x.ndim))
    last = found == list(range(x.ndim))[-len(found) :]
    if last and usual and all(dtype in KERNEL_DTYPES for dtype in dtypes):
        return len(found)
    return 0


def along(axes: Axes, x: Array, parameter: Array | None) -> Array | None:
    """A parameter that has these axes of x, in a shape that broadcasts to x's."""
    if parameter is None:
        return None
    kept = positive(axes, x.ndim)
    spanned = range(min(kept, default=x.ndim), x.ndim)
    return parameter.reshape([x.shape[axis] if axis in kept else 1 for axis in spanned])


def normalise(
    norm: Norm,
    x: Array,
    parameters: Sequence[Array | None],
    feature_ndim: int,
    epsilon: float,
    dtype: DTypeLike | None,
) -> Array:
    """Runs that norm. `parameters` are the scale and perhaps a bias.

    With no `dtype`, y has the dtype that x and the parameters promote to.
    """
    given = [each for each in parameters if each is not None]
    if dtype is None:
        dtype = jnp.result_type(x, *given)
    function = functools.partial(
        call_replacement, norm=norm, epsilon=epsilon, feature_ndim=feature_ndim, implementation=None
    )
    if all(each.dtype in KERNEL_DTYPES for each in given):
        named = dict(zip(("gamma", "beta"), parameters, strict=False))
        return function(checks.given(x=x, **named), dtype=dtype)["y"]
    # A linen layer is handed whatever a checkpoint holds: integers, float64 or complex numbers.
    y, (scale, bias) = function(checks.arrays(x=x), dtype=jnp.float32)["y"], parameters
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(dtype)
