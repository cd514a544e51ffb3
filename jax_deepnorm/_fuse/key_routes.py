"""Finds the keys that a program reaches by two routes, as it does in `keys[0]` and `keys[::-1]`."""

import collections
import itertools
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jax_deepnorm._fuse.atoms import type_of
from jax_deepnorm._fuse.primitives import Role, may_be

# The indices on each axis that is cut. Axes count from the end, because a loop drops the first.
Region = Mapping[int, range]

_OTHER_REARRANGEMENTS = frozenset(
    {"concatenate", "stack", "tile", "rev", "select_n", "gather", "dynamic_slice"}
    | {"dynamic_update_slice", "scatter"}
)


class Origin(NamedTuple):
    array: Hashable  # The number of the array that some keys come from.
    region: Region
    is_copied: bool  # Otherwise they are new keys, as from `split`.


def rearranges(eqn: JaxprEqn) -> bool:
    """Whether its results are made of its operands' own elements."""
    return may_be(eqn, Role.MOVE | Role.PART) or eqn.primitive.name in _OTHER_REARRANGEMENTS


def region_of(eqn: JaxprEqn, place: int) -> Region:
    """Where in its operand that result comes from. What is not known counts as all of an axis."""
    name, params, operand = eqn.primitive.name, eqn.params, type_of(eqn.invars[0])
    cuts = {}
    if name == "slice":
        strides = params["strides"] or (1,) * operand.ndim
        bounds = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
        cuts = dict(enumerate(bounds))
    elif name == "unstack":
        cuts = {params["axis"]: (place, place + 1, 1)}
    elif name == "split":
        start = sum(params["sizes"][:place])
        cuts = {params["axis"]: (start, start + params["sizes"][place], 1)}
    key_axes = operand.ndim - (operand.dtype == np.uint32)  # A raw key has an axis of words.
    return {
        axis - key_axes: range(*cut)
        for axis, cut in cuts.items()
        if all(isinstance(each, int | np.integer) for each in cut)
    }


def reached_twice(
    origins: Mapping[Hashable, list[Origin]], used: Container[Hashable]
) -> set[Hashable]:
    """The arrays whose keys, or the keys that those were made from, another array may hold too.

    `origins` is in the order of the program. `used` has the arrays that are read as they are.
    """
    copies = collections.defaultdict(list)
    for number, its_origins in origins.items():
        for origin in its_origins:
            if origin.is_copied:
                copies[origin.array].append((number, origin.region))

    found = {array for array in copies if array in used}
    for parts in copies.values():
        for (first, here), (second, there) in itertools.combinations(parts, 2):
            if first != second and _overlap(here, there):
                found |= {first, second}
    for number, its_origins in origins.items():
        if any(origin.array in found for origin in its_origins):
            found.add(number)
    return found


def _overlap(a: Region, b: Region) -> bool:
    return all(any(index in b[axis] for index in a[axis]) for axis in a if axis in b)
