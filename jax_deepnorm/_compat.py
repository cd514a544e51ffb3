"""Everything that differs between the supported versions of JAX."""

from collections.abc import Hashable
from typing import NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

# The newest XLA FFI API that the tests have seen load our handlers (jaxlib 0.12.2).
NEWEST_TESTED_FFI = (0, 6)

# `jax.jit`'s `inline` that leaves no jit in a jaxpr. Where `jax.Inline` exists, True leaves one.
INLINE_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


class ManualAxes(NamedTuple):
    """What a type says of each `shard_map` axis. Along any other, all devices hold one value."""

    varying: frozenset[Hashable]
    reduced: frozenset[Hashable]  # One value too, but with a cotangent that is not yet summed.
    unreduced: frozenset[Hashable]  # Each device holds a term of a sum.


def manual_axes(aval: ShapedArray) -> ManualAxes:
    if (kind := getattr(aval, "manual_axis_type", None)) is not None:
        return ManualAxes(kind.varying, kind.reduced, kind.unreduced)
    spec, manual = aval.sharding.spec, frozenset(aval.sharding.mesh.manual_axes)
    return ManualAxes(getattr(aval, "vma"), spec.reduced & manual, spec.unreduced & manual)  # noqa: B009


def to_varying(array: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    if not axes:
        return array
    names = tuple(sorted(axes, key=str))
    if hasattr(jax.lax, "pcast"):
        return cast(jax.Array, jax.lax.pcast(array, names, to="varying"))
    return cast(jax.Array, jax.lax.pvary(array, names))  # type: ignore[attr-defined]


def unwanted_cotangent(like: jax.Array, dtype: DTypeLike) -> jax.Array | None:
    """jax 0.8.1 insists that a custom_vjp's backward always returns the same structure.

    Later versions check more of the zeros' type than a backward can know.
    """
    if jax.__version_info__ < (0, 8, 2) and jnp.issubdtype(dtype, jnp.floating):
        return jnp.zeros_like(like, dtype)
    return None


@jax.custom_jvp
def _without_derivative(array: jax.Array) -> jax.Array:
    return array


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise TypeError(
        f"jax {jax.__version__} gives wrong gradients for an array with reduced axes, such as "
        f"{jax.typeof(primals[0])}. Upgrade to jax 0.9 or later."
    )


def reshard(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    # Before 0.9, the transpose of dropping a reduced axis counts each device's copy as a term.
    if jax.__version_info__ < (0, 9) and jax.typeof(array).sharding.spec.reduced:
        array = _without_derivative(array)
    function = jax.reshard if hasattr(jax, "reshard") else jax.sharding.reshard
    return cast(jax.Array, function(array, sharding))
