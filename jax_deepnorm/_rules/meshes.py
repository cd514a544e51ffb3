"""Gives a primitive's operands matching types under explicit meshes and `shard_map`."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_deepnorm import _compat
from jax_deepnorm._op.signatures import Arrays, Role, Signature


def explicit_mesh(avals: Iterable[ShapedArray]) -> AbstractMesh | None:
    """The mesh with explicit axes that any of these types is on, or None."""
    return next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)


def _onto(mesh: AbstractMesh, array: Array) -> Array:
    """Puts an array that is on no mesh onto this one.

    It multiplies by a 1 that is on the mesh, because vmap fails on the transpose of a reshard from
    no mesh.
    """
    if not jax.typeof(array).sharding.mesh.empty:
        return array
    one = _compat.reshard(jax.lax.full((), 1, array.dtype), NamedSharding(mesh, PartitionSpec()))
    return array * one


def _reshard(array: Array, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    same = jax.typeof(array).sharding.spec == spec
    return array if same else _compat.reshard(_onto(mesh, array), NamedSharding(mesh, spec))


def share_mesh(operands: Sequence[Array]) -> Sequence[Array]:
    """Puts operands that are on no mesh onto the others', so that vmap can shard them."""
    mesh = explicit_mesh(map(jax.typeof, operands))
    return operands if mesh is None else [_onto(mesh, array) for array in operands]


def repeat(array: Array, axis: int, like: Array, like_axis: int) -> Array:
    """Repeats `array` along a new axis, with the size and explicit sharding of `like_axis`."""
    shape = (*array.shape[:axis], like.shape[like_axis], *array.shape[axis:])
    array = jax.lax.broadcast_in_dim(array, shape, [i for i in range(len(shape)) if i != axis])
    if (mesh := explicit_mesh([jax.typeof(like)])) is None:
        return array
    spec = list(jax.typeof(array).sharding.spec)
    spec[axis] = jax.typeof(like).sharding.spec[like_axis]
    return _reshard(array, mesh, PartitionSpec(*spec))


def vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Makes each operand vary along every `shard_map` axis that any of them varies along.

    The transpose of that cast is what sums a shared parameter's gradient over the devices.
    """
    kinds = [_compat.manual_axes(jax.typeof(array)) for array in operands]
    wanted = frozenset().union(*(kind.varying | kind.reduced for kind in kinds))
    aligned = []
    for array, kind in zip(operands, kinds, strict=True):
        if kind.unreduced:
            raise TypeError(
                f"an operand must hold whole values, got the partial sums {jax.typeof(array)}. "
                "Add them up with jax.lax.psum first."
            )
        # One cast cannot take both reduced axes and plain replicated ones, so there are two.
        array = _compat.to_varying(array, kind.reduced)
        aligned.append(_compat.to_varying(array, wanted - kind.varying - kind.reduced))
    return aligned


def device_count(mesh: AbstractMesh, axes: object) -> int:
    """The product of the sizes of the mesh axes in `axes`, which are `PartitionSpec` entries."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def _entries(aval: ShapedArray) -> tuple[str | tuple[str, ...] | None, ...]:
    return tuple(aval.sharding.spec.update(reduced=frozenset(), unreduced=frozenset()))


def splits_rows(aval: ShapedArray, feature_ndim: int) -> bool:
    """Whether the type says that a row is spread over several devices."""
    return device_count(aval.sharding.mesh, _entries(aval)[-feature_ndim:]) > 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a call's arrays are split over an explicit mesh.

    They follow x's type. With `whole_rows`, which a kernel needs, the feature axes are not split.
    """

    x: Array
    feature_ndim: int
    whole_rows: bool
    group_ndim: int = 0

    def _spec(self, role: Role) -> PartitionSpec:
        entries, n = _entries(jax.typeof(self.x)), self.feature_ndim
        whole = self.whole_rows or role in (Role.STATISTIC, Role.ROW_KEY)
        features = (None,) * n if whole else entries[-n:]
        rows = entries[: self.group_ndim if role is Role.PARAMETER else -n]
        return PartitionSpec(*rows, *features)

    def broadcastable(self, array: Array) -> Array:
        """Reshards an array that broadcasts to x, so that its full-size axes are split as x's are.

        An axis of size 1 is never split, because JAX could not transpose a squeeze of it.
        """
        if (mesh := explicit_mesh(map(jax.typeof, (self.x, array)))) is None:
            return array
        splits = zip(self._spec(Role.ACTIVATION), array.shape, strict=True)
        spec = PartitionSpec(*(None if size == 1 else axes for axes, size in splits))
        return _reshard(array, mesh, spec)

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Broadcasts `array` to `shape`, both of x's rank.

        On an explicit mesh each device makes only its own part, so that no gradient is gathered.
        """
        if explicit_mesh(map(jax.typeof, (self.x, array))) is None:
            return jnp.broadcast_to(array, shape)
        if array.shape == shape:
            return self.broadcastable(array)
        factors = map(self.broadcastable, (array, jnp.ones(shape, array.dtype)))
        return jnp.multiply(*vary_alike(list(factors)))

    def align(self, signature: Signature, arrays: Arrays) -> dict[str, Array]:
        """Splits each operand as its role asks, and makes all of them vary alike.

        This must happen outside the `custom_vjp`, which would hide it from differentiation.
        """
        operands = list(arrays.values())
        if (mesh := explicit_mesh(map(jax.typeof, operands))) is not None:
            roles = {slot.name: slot.role for slot in signature.operands}
            operands = [_reshard(a, mesh, self._spec(roles[name])) for name, a in arrays.items()]
        return dict(zip(arrays, vary_alike(operands), strict=True))


def like(result: Array, operand: Array) -> Array:
    """`result`, with the dtype and the explicit sharding that `operand` came with."""
    return split_like(result.astype(operand.dtype), operand)


def split_like(result: Array, operand: Array) -> Array:
    if (mesh := explicit_mesh([jax.typeof(operand)])) is None:
        return result
    # If the operand held partial sums (unreduced axes), they were added up before the primitive
    # ran. So the result has no unreduced axes.
    return _reshard(result, mesh, jax.typeof(operand).sharding.spec.update(unreduced=frozenset()))
