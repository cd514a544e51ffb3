"""Gives a primitive's operands matching types under explicit meshes and `shard_map`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_deepnorm import _compat
from jax_deepnorm._operations import PARAMETERS, Operation


def explicit_mesh(avals: Iterable[Any]) -> Any:
    """The mesh with explicit axes that any of these types is on, or None."""
    return next((a.sharding.mesh for a in avals if a.sharding.mesh.explicit_axes), None)


def _reshard(array: Array, mesh: Any, spec: PartitionSpec) -> Any:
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


def align(operation: Operation, operands: Sequence[Array]) -> list[Array]:
    """Puts whole rows on each device, split as x's are, and makes all operands vary alike.

    This must happen outside the `custom_vjp`: its transpose is what sums a shared parameter's
    gradient over the devices of a `shard_map`.
    """
    aligned = list(operands)
    if (mesh := explicit_mesh(map(jax.typeof, operands))) is not None:
        whole = (None,) * operation.feature_ndim(operands, 0)
        x = operands[operation.operands.index("x")]
        rows = tuple(jax.typeof(x).sharding.spec)[: -len(whole)]
        aligned = [
            _reshard(array, mesh, PartitionSpec(*(whole if name in PARAMETERS else rows + whole)))
            for name, array in zip(operation.operands, operands, strict=True)
        ]
    varying = frozenset().union(*map(_compat.varying_axes, aligned))
    missing = [tuple(sorted(varying - _compat.varying_axes(a), key=str)) for a in aligned]
    return [
        _compat.to_varying(array, axes) if axes else array
        for array, axes in zip(aligned, missing, strict=True)
    ]


def like(result: Array, operand: Array) -> Any:
    """`result`, with the dtype and the explicit sharding that `operand` came with."""
    result = result.astype(operand.dtype)
    mesh = explicit_mesh([jax.typeof(operand)])
    return result if mesh is None else _reshard(result, mesh, jax.typeof(operand).sharding.spec)
