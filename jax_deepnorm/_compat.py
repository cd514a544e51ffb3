"""Everything that differs between the supported versions of JAX."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, NoReturn, cast

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

# The newest XLA FFI API that the tests have seen load our handlers (jaxlib 0.12.2).
NEWEST_TESTED_FFI = (0, 6)

# The value of `jax.jit`'s `inline` argument with which no jit equation appears in the caller's
# jaxpr. In versions that have `jax.Inline`, True no longer does that.
INLINE_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# A Jaxpr has no constants. From jax 0.12, the two are one class.
Program = jax.extend.core.ClosedJaxpr | jax.extend.core.Jaxpr

# The names that `jax.checkpoint`'s primitive has had.
CHECKPOINT_NAMES = "checkpoint", "remat", "remat2"


class ManualAxes(NamedTuple):
    """The `shard_map` axes along which an array is varying, reduced or unreduced, by its type.

    Along any other axis, all devices hold the same value.
    """

    varying: frozenset[Hashable]
    # All devices hold the same value, but its cotangent is not yet summed over them.
    reduced: frozenset[Hashable]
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
    """What a custom_vjp's backward returns for an operand that is not being differentiated.

    jax 0.8.1 insists that the backward always returns the same structure, so it gets zeros. Later
    versions get None, because they would check more of the zeros' type than a backward can know.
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
    # Before jax 0.9, the gradient through a reshard that drops a reduced axis is wrong: it adds up
    # the devices' identical copies as if each were a partial sum. So differentiating raises.
    if jax.__version_info__ < (0, 9) and jax.typeof(array).sharding.spec.reduced:
        array = _without_derivative(array)
    function = jax.reshard if hasattr(jax, "reshard") else jax.sharding.reshard
    return cast(jax.Array, function(array, sharding))


def is_of_the_current_trace() -> Callable[[object], bool]:
    """A test for the tracers that the trace now in force has made."""
    core = jax.extend.core if hasattr(jax.extend.core, "find_top_trace") else jax.core
    trace = core.find_top_trace(())
    return lambda node: isinstance(node, jax.core.Tracer) and node._trace is trace


def scan_constants(eqn: jax.extend.core.JaxprEqn) -> int:
    """How many of a scan's first operands its body gets unchanged."""
    if "num_consts" in eqn.params:
        return int(eqn.params["num_consts"])
    return len(eqn.params["ft_in"].unpack()[0])


def one_for_each_operand(eqn: jax.extend.core.JaxprEqn) -> list[jax.extend.core.JaxprEqn]:
    """jax 0.8.1 gives one `pvary` several operands. Any other equation stays as it is."""
    if eqn.primitive.name != "pvary" or len(eqn.outvars) == 1:
        return [eqn]
    return [eqn.replace([a], [b]) for a, b in zip(eqn.invars, eqn.outvars, strict=True)]


# Under JAX_REMAT3 and JAX_CUSTOM_VJP3, these are objects in one primitive's parameters.
_HIJAX_NAMES = {
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
    "CustomVJPTraced": "custom_vjp_call",
}


def hijax_parameters(value: object) -> Mapping[str, object] | None:
    """The parameters of such an object, or None for anything else."""
    is_one = hasattr(value, "expand") and hasattr(value, "in_avals")
    return cast(Mapping[str, object], getattr(value, "params", None)) if is_one else None


def primitive_of(eqn: jax.extend.core.JaxprEqn) -> tuple[str, Mapping[str, object]]:
    """The name and the parameters of what an equation runs."""
    if eqn.primitive.name == "call_hi_primitive":
        (operation,) = eqn.params.values()
        name = type(operation).__name__
        return _HIJAX_NAMES.get(name, name), hijax_parameters(operation) or {}
    return eqn.primitive.name, eqn.params
