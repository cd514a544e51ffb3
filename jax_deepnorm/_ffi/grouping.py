"""Reshapes arrays to the kernels' [groups, rows, width], in a way that XLA can partition.

XLA's batch partitioner shards only the leading axes that all operands have, and which axes are
sharded is unknown until after lowering. So on n devices gamma gets a copy for every shard that each
row axis could have. The last such axis, T, is cut into (s, T/s) with s = gcd(T, n):

    x [B, T, D] -> [B, s, T/s, D]        gamma [D] -> [n, s, D]

B stays whole: XLA merges our reshape with the caller's, and could shard either part of a cut B.
gamma is broadcast, and dgamma summed over the same axes, from which XLA derives the all-reduce.
The kernel deals rows to gamma's copies in memory order; any order is right, since they are equal.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_deepnorm._op.signatures import Role
from jax_deepnorm._rules.meshes import device_count

Shape = tuple[int, ...]  # Sizes may be symbolic.


@dataclasses.dataclass(frozen=True)
class Grouping:
    activation: Shape  # As the handler sees it: leading axes, one axis of rows, and the width.
    parameter: Shape  # As many leading axes, each dividing the activation's, and the width.
    group_ndim: int | None = None  # If partitioned: the leading axes after these hold copies.

    @classmethod
    def of(cls, aval: ShapedArray, group_ndim: int, feature_ndim: int, devices: int) -> "Grouping":
        """For an activation that the partitioner may spread over `devices`."""
        row_axes = slice(group_ndim, aval.ndim - feature_ndim)
        groups, rows = aval.shape[:group_ndim], aval.shape[row_axes]
        width = math.prod(aval.shape[row_axes.stop :])
        if devices == 1:
            return cls((math.prod(groups), math.prod(rows), width), (math.prod(groups), width))

        # An explicit mesh axis shards what the type says; any other could shard anything.
        mesh = aval.sharding.mesh
        undecided = devices // device_count(mesh, mesh.explicit_axes)
        splits = [
            math.gcd(size, device_count(mesh, axes) * undecided)
            for size, axes in zip(rows, tuple(aval.sharding.spec)[row_axes], strict=True)
        ]
        last, split = max(((axis, s) for axis, s in enumerate(splits) if s > 1), default=(0, 1))
        # XLA may shard any other size unevenly. Its padding then needs copies of its own, to stay
        # out of dgamma.
        copies = [devices if size % devices == 0 else size for size in rows[:last]]
        activation = (*groups, *rows[:last], split, math.prod(rows[last:]) // split, width)
        return cls(activation, (*groups, *copies, split, width), group_ndim)

    @property
    def groups(self) -> int:
        return math.prod(self.parameter[:-1])

    @property
    def rows(self) -> int:
        """In each group."""
        return math.prod(self.activation[:-1]) // self.groups

    @property
    def width(self) -> int:
        return self.parameter[-1]

    def shape(self, role: Role) -> Shape:
        return {
            Role.ACTIVATION: self.activation,
            Role.PARAMETER: self.parameter,
            Role.STATISTIC: (*self.activation[:-1], 1),
            Role.ROW_KEY: (*self.activation[:-1], 3),
        }[role]

    def _copy_axes(self, role: Role) -> tuple[int, ...]:
        if role is not Role.PARAMETER or self.group_ndim is None:
            return ()
        return tuple(range(self.group_ndim, len(self.parameter) - 1))

    def to_kernel(self, role: Role, array: Array) -> Array:
        shape, copy_axes = self.shape(role), self._copy_axes(role)
        single = [1 if axis in copy_axes else size for axis, size in enumerate(shape)]
        return jnp.broadcast_to(array.reshape(single), shape)

    def from_kernel(self, role: Role, array: Array, shape: Shape) -> Array:
        copy_axes = self._copy_axes(role)
        return (array.sum(copy_axes) if copy_axes else array).reshape(shape)
