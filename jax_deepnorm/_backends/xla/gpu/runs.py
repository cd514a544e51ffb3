"""Sums over rows in two steps: first each *run* of consecutive rows, and then the runs' sums.

With up to 4,096 rows, XLA has each thread block sum whole columns. That makes few blocks, which
leave most of the card's multiprocessors idle. Before jax 0.12, XLA also stores dgx in that slow
kernel. From 0.12, it gives the sum a kernel of its own, which costs another pass over memory.

Summing in runs makes enough blocks to fill the card, and stays in the kernel that stores dgx.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_deepnorm._rules import meshes

_MOST_UNCUT = 4096
# This many groups fill the card without runs, so padding the rows would only cost a pass.
_ENOUGH_GROUPS = 16
# The lengths that a run may have. The shortest has one row for each of a block's 32 warps. With
# shorter runs, their sums would be too many bytes to write and read again.
_LENGTHS = range(32, 1024)


@dataclasses.dataclass(frozen=True)
class Runs:
    shape: tuple[int, ...]  # What the row axes are reshaped to.
    axis: int  # The axis of that shape that goes along a run, and is summed first.
    padding: int = 0  # Rows of zeros to append, if no run length divides the number of rows.

    def sums(self, terms: Array, rows: tuple[int, ...]) -> Array:
        """Each run's sum. A barrier must follow, or XLA merges the two steps into one again."""
        groups, features = terms.shape[: rows[0]], terms.shape[rows[-1] + 1 :]
        if self.padding:
            widths = [(0, 0)] * len(groups) + [(0, self.padding)] + [(0, 0)] * len(features)
            terms = jnp.pad(terms.reshape(*groups, -1, *features), widths)
        return terms.reshape(*groups, *self.shape, *features).sum(rows[0] + self.axis)

    def total(self, sums: Array, rows: tuple[int, ...]) -> Array:
        return sums.sum(tuple(range(rows[0], rows[0] + len(self.shape) - 1)))


def _xla_cuts_evenly(rows: int) -> bool:
    """Whether XLA can split a long sum into two steps itself, without padding.

    It looks for a divisor of `rows` near its square root. If there is none it pads, which costs a
    pass.
    """
    root = math.isqrt(rows)
    return any(rows % divisor == 0 for divisor in range(root // 2 + 1, root + 1))


def _cuts(sizes: list[int], devices: int) -> list[tuple[int, int]]:
    """Each (axis, run length) for which no run spans two devices, whichever axis is sharded."""
    return [
        (axis, length)
        for axis, size in reversed(list(enumerate(sizes)))
        for length in _LENGTHS
        if size // math.gcd(size, devices) % length == 0
    ]


def choose(stream: ShapedArray, rows: tuple[int, ...], devices: int) -> Runs | None:
    """How to cut the rows into runs, or None to leave the sums to XLA.

    XLA can then compute the sublayer's bias gradient in the same kernel as our sums.
    """
    if not stream.size or not all(isinstance(size, int) for size in stream.shape):
        return None
    sizes = [stream.shape[axis] for axis in rows]
    on_a_device = math.prod(sizes) // devices
    flat = devices == 1 and meshes.explicit_mesh([stream]) is None
    if on_a_device < 2 * _LENGTHS.start:
        return None
    if on_a_device > _MOST_UNCUT and (not flat or _xla_cuts_evenly(on_a_device)):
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
        # Take each whole sequence as a run. So short a sequence is seldom sharded, and if it is,
        # the result is still right: the devices add up their parts of each run's sum.
        cuts = [(1, sizes[1])]
    if not cuts:
        return None
    axis, length = min(cuts, key=lambda cut: abs(math.log(cut[1] / best)))
    return Runs((*sizes[:axis], sizes[axis] // length, length, *sizes[axis + 1 :]), axis + 1)
