"""Sums over rows in two steps: runs of rows first, and then the runs' sums.

XLA gives each block whole columns of up to 4,096 rows, so such a sum fills few of the card's
multiprocessors. Before jax 0.12, the store of dgx shares that slow kernel. From 0.12, the sum gets
a kernel of its own, which costs a pass. In runs, it fills the card and shares the store's kernel.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_deepnorm._rules import meshes

_MOST_UNCUT = 4096
_ENOUGH_GROUPS = 16  # So many fill the card, and padding would only cost a pass.
# With less than a row for each of a block's 32 warps, the runs' sums are too many bytes.
_LENGTHS = range(32, 1024)


@dataclasses.dataclass(frozen=True)
class Runs:
    shape: tuple[int, ...]  # For the rows.
    axis: int  # Of that shape: the one along a run.
    padding: int = 0  # Rows of zeros, where no length divides the rows.

    def sums(self, terms: Array, rows: tuple[int, ...]) -> Array:
        """Each run's. A barrier must follow, or XLA merges the two steps again."""
        groups, features = terms.shape[: rows[0]], terms.shape[rows[-1] + 1 :]
        if self.padding:
            widths = [(0, 0)] * len(groups) + [(0, self.padding)] + [(0, 0)] * len(features)
            terms = jnp.pad(terms.reshape(*groups, -1, *features), widths)
        return terms.reshape(*groups, *self.shape, *features).sum(rows[0] + self.axis)

    def total(self, sums: Array, rows: tuple[int, ...]) -> Array:
        return sums.sum(tuple(range(rows[0], rows[0] + len(self.shape) - 1)))


def _xla_cuts_evenly(rows: int) -> bool:
    """It looks for a divisor near the root, and otherwise pads, which costs a pass."""
    root = math.isqrt(rows)
    return any(rows % divisor == 0 for divisor in range(root // 2 + 1, root + 1))


def _cuts(sizes: list[int], devices: int) -> list[tuple[int, int]]:
    """Axes and lengths whose runs stay on one device, whichever axis the partitioner splits."""
    return [
        (axis, length)
        for axis, size in reversed(list(enumerate(sizes)))
        for length in _LENGTHS
        if size // math.gcd(size, devices) % length == 0
    ]


def choose(
    stream: ShapedArray, rows: tuple[int, ...], devices: int, at_any_size: bool = False
) -> Runs | None:
    """None leaves the sums to XLA, which can then join the sublayer's own to them."""
    if not stream.size or not all(isinstance(size, int) for size in stream.shape):
        return None
    sizes = [stream.shape[axis] for axis in rows]
    on_a_device = math.prod(sizes) // devices
    flat = devices == 1 and meshes.explicit_mesh([stream]) is None
    if on_a_device < 2 * _LENGTHS.start:
        return None
    if (
        on_a_device > _MOST_UNCUT
        and not at_any_size
        and (not flat or _xla_cuts_evenly(on_a_device))
    ):
        return None
    best = max(math.isqrt(on_a_device), _LENGTHS.start)
    sizes = [on_a_device] if flat else sizes
    cuts = [cut for cut in _cuts(sizes, devices) if cut[1] < on_a_device]
    if not cuts and flat:
        groups = math.prod(stream.shape[: rows[0]])
        if groups >= _ENOUGH_GROUPS and groups * on_a_device > _MOST_UNCUT:
            return None
        return Runs((-(-on_a_device // best), best), 1, -on_a_device % best)
    is_short_sequence = len(sizes) == 2 and sizes[1] in _LENGTHS
    if not cuts and is_short_sequence and stream.sharding.spec[rows[1]] is None:
        # So short a sequence is seldom split. If it is, the devices add up the runs' sums.
        cuts = [(1, sizes[1])]
    if not cuts:
        return None
    axis, length = min(cuts, key=lambda cut: abs(math.log(cut[1] / best)))
    return Runs((*sizes[:axis], sizes[axis] // length, length, *sizes[axis + 1 :]), axis + 1)
