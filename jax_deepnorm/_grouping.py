"""Reshapes arrays to the kernels' [groups, rows, width], in a way that XLA can partition.

XLA's batch partitioner shards only the leading axes that all operands have, and which axes are
sharded is unknown until after lowering. So on several devices each row axis of size n is cut into
(s, n/s), where s is a multiple of any number of devices that could share it:

    x [B, T, D] -> [s0, B/s0, s1, T/s1, D]        gamma [D] -> [s0, 1, s1, D]

gamma is broadcast, and dgamma summed over the same axes, from which XLA derives the all-reduce.
The kernel deals rows to gamma's copies in memory order; any order is right, since they are equal.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_deepnorm._operations import PARAMETERS, STATISTICS

Shape = tuple[Any, ...]  # Sizes may be symbolic.


def _device_count(mesh: Any, axes: Any) -> int:
    """`axes` is an entry of a PartitionSpec: None, a name, or a tuple of names."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


@dataclasses.dataclass(frozen=True)
class Grouping:
    activation: Shape  # As the handler sees it: leading axes, one axis of rows, and the width.
    parameter: Shape  # As many leading axes, each of the activation's size or 1, and the width.
    group_ndim: int | None = None  # If partitioned: the leading axes after these hold copies.

    @classmethod
    def of(cls, aval: Any, group_ndim: int, feature_ndim: int, devices: int) -> "Grouping":
        """For an activation that the partitioner may spread over `devices`."""
        row_axes = slice(group_ndim, aval.ndim - feature_ndim)
        groups, rows = aval.shape[:group_ndim], aval.shape[row_axes]
        width = math.prod(aval.shape[row_axes.stop :])
        if devices == 1:
            return cls((math.prod(groups), math.prod(rows), width), (math.prod(groups), width))

        # An explicit mesh axis shards what the type says; any other could shard anything.
        mesh = aval.sharding.mesh
        undecided = devices // _device_count(mesh, mesh.explicit_axes)
        sizes, copies = [1], [1]
        for size, axes in zip(rows, tuple(aval.sharding.spec)[row_axes], strict=True):
            local = size // _device_count(mesh, axes)
            rest = local // math.gcd(local, undecided)
            sizes += [size // rest, rest]
            # If s cannot take every device, XLA may shard the rest unevenly. Its padding then
            # needs copies of its own, to stay out of dgamma.
            copies += [size // rest, 1 if local % undecided == 0 else rest]
        end = 1 + max((axis for axis in range(1, len(sizes), 2) if sizes[axis] > 1), default=0)
        activation = (*groups, *sizes[:end], math.prod(sizes[end:]), width)
        return cls(activation, (*groups, *copies[:end], width), group_ndim)

    @property
    def groups(self) -> Any:
        return math.prod(self.parameter[:-1])

    @property
    def rows(self) -> Any:
        """In each group."""
        return math.prod(self.activation[:-1]) // self.groups

    @property
    def width(self) -> Any:
        return self.parameter[-1]

    def shape(self, name: str) -> Shape:
        if name in STATISTICS:
            return (*self.activation[:-1], 1)
        return self.parameter if name in PARAMETERS else self.activation

    def _copy_axes(self, name: str) -> tuple[int, ...]:
        if name not in PARAMETERS or self.group_ndim is None:
            return ()
        return tuple(range(self.group_ndim, len(self.parameter) - 1))

    def to_kernel(self, name: str, array: Array) -> Array:
        shape, copy_axes = self.shape(name), self._copy_axes(name)
        single = [1 if axis in copy_axes else size for axis, size in enumerate(shape)]
        return jnp.broadcast_to(array.reshape(single), shape)

    def from_kernel(self, name: str, array: Array, shape: Shape) -> Array:
        copy_axes = self._copy_axes(name)
        return (array.sum(copy_axes) if copy_axes else array).reshape(shape)
