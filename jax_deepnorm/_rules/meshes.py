"""Gives a primitive's operands matching types under explicit meshes and `shard_map`."""

from collections.abc import Iterable, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_deepnorm import _compat
from jax_deepnorm._rules.signatures import Arrays, Role, Signature


def explicit_mesh(avals: Iterable[ShapedArray]) -> AbstractMesh | None:
    """The mesh with explicit axes that any of these types is on, or None."""
    return next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)


def _reshard(array: Array, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    same = jax.typeof(array).sharding.spec == spec
    return array if same else _compat.reshard(array, NamedSharding(mesh, spec))


def share_mesh(operands: Sequence[Array]) -> Sequence[Array]:
    """Puts operands that are on no mesh onto the others', so that vmap can shard them."""
    if (mesh := explicit_mesh(map(jax.typeof, operands))) is None:
        return operands
    replicated = NamedSharding(mesh, PartitionSpec())
    return [
        _compat.reshard(array, replicated) if jax.typeof(array).sharding.mesh.empty else array
        for array in operands
    ]


def repeat(array: Array, axis: int, like: Array, like_axis: int) -> Array:
    """`array` along a new axis, which has the size and the explicit sharding of `like`'s."""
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
        # One cast cannot take axes of both kinds.
        array = _compat.to_varying(array, kind.reduced)
        aligned.append(_compat.to_varying(array, wanted - kind.varying - kind.reduced))
    return aligned


def _row_spec(x: Array, feature_ndim: int) -> PartitionSpec:
    spec = jax.typeof(x).sharding.spec.update(reduced=frozenset(), unreduced=frozenset())
    return PartitionSpec(*tuple(spec)[:-feature_ndim], *[None] * feature_ndim)


def by_rows_of(array: Array, x: Array, feature_ndim: int) -> Array:
    """`array`, which broadcasts to x, with the rows that it has split as x's are explicitly."""
    if (mesh := explicit_mesh(map(jax.typeof, (x, array)))) is None:
        return array
    splits = zip(_row_spec(x, feature_ndim), array.shape, x.shape, strict=True)
    return _reshard(
        array, mesh, PartitionSpec(*(a if n == full else None for a, n, full in splits))
    )


def align(signature: Signature, arrays: Arrays) -> dict[str, Array]:
    """Puts whole rows on each device, split as x's are, and makes all operands vary alike.

    This must happen outside the `custom_vjp`, which would hide it from differentiation.
    """
    operands = list(arrays.values())
    if (mesh := explicit_mesh(map(jax.typeof, operands))) is not None:
        roles = {slot.name: slot.role for slot in signature.operands}
        ndim = arrays["gamma"].ndim
        whole, by_rows = PartitionSpec(*[None] * ndim), _row_spec(arrays[signature.stream], ndim)
        operands = [
            _reshard(array, mesh, whole if roles[name] is Role.PARAMETER else by_rows)
            for name, array in arrays.items()
        ]
    return dict(zip(arrays, vary_alike(operands), strict=True))


def like(result: Array, operand: Array) -> Array:
    """`result`, with the dtype and the explicit sharding that `operand` came with."""
    result = result.astype(operand.dtype)
    if (mesh := explicit_mesh([jax.typeof(operand)])) is None:
        return result
    # Partial sums were added up on the way in, and a result has none.
    return _reshard(result, mesh, jax.typeof(operand).sharding.spec.update(unreduced=frozenset()))
