"""Reshapes arrays to the kernels' [groups, rows, width], in a way that XLA can partition.

XLA's batch partitioner can shard a custom call only along leading axes that all its operands have,
so gamma needs such axes too. Which of x's axes will be sharded is unknown until after lowering. So
on n devices, gamma gets a leading axis for each row axis of x that could be sharded, with a copy
for every shard that the axis could have. The last such axis, T, is cut into (s, T/s) with
s = gcd(T, n), and T/s becomes the kernel's axis of rows:

    x [B, T, D] -> [B, s, T/s, D]        gamma [D] -> [n, s, D]

B is not cut in that way, because XLA merges our reshape with any of the caller's, and could then
shard either of B's two parts.

dgamma is summed over the same axes that gamma is broadcast along, and XLA turns that sum into the
all-reduce. The kernel gives each copy of gamma an equal share of consecutive rows. Which rows go
with which copy does not matter, since the copies are equal.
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
    # As many leading axes as the activation, each of a size that divides the activation's, and then
    # the width.
    parameter: Shape
    # None on one device. Otherwise, how many leading axes number real groups. The parameter's other
    # leading axes only hold copies.
    group_ndim: int | None = None

    @classmethod
    def of(cls, aval: ShapedArray, group_ndim: int, feature_ndim: int, devices: int) -> "Grouping":
        """For an activation that the partitioner may spread over `devices`."""
        row_axes = slice(group_ndim, aval.ndim - feature_ndim)
        groups, rows = aval.shape[:group_ndim], aval.shape[row_axes]
        width = math.prod(aval.shape[row_axes.stop :])
        if devices == 1:
            return cls((math.prod(groups), math.prod(rows), width), (math.prod(groups), width))

        # An explicit mesh axis shards only the array axis that the type names. XLA may use the
        # other mesh axes to shard any array axis.
        mesh = aval.sharding.mesh
        undecided = devices // device_count(mesh, mesh.explicit_axes)
        splits = [
            math.gcd(size, device_count(mesh, axes) * undecided)
            for size, axes in zip(rows, tuple(aval.sharding.spec)[row_axes], strict=True)
        ]
        last, split = max(((axis, s) for axis, s in enumerate(splits) if s > 1), default=(0, 1))
        # If the device count does not divide an axis, XLA may pad it to shard it. Such an axis gets
        # a copy for each index, so that padding rows never share a copy with real ones, and stay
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
