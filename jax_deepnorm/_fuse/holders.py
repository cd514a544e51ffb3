"""Finds where a function has stored arrays in the mutable objects that it was given."""

import collections
import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Container, Iterator
from types import MemberDescriptorType, ModuleType
from typing import NamedTuple

import jax
import numpy as np

from jax_deepnorm._fuse.trees import take_out

_PLAIN = jax.Array, np.ndarray, np.generic, str, bytes, numbers.Number, type, ModuleType, type(None)
_IMMUTABLE = tuple, functools.partial  # These are rebuilt as pytrees, in whatever holds them.

_Container = dict[object, object] | list[object] | collections.deque[object]


class Place(NamedTuple):
    """An item or an attribute."""

    value: object
    assign: Callable[[object], None]


class Reached(NamedTuple):
    holders: dict[int, object]  # Each mutable object, by its id.
    places: list[Place]  # Those of their places that hold a wanted array.


def reach(root: object, is_wanted: Callable[[object], bool], known: Container[int] = ()) -> Reached:
    """Follows items and attributes from `root`, but not closures, globals or `known` holders."""
    reached, waiting = Reached({}, []), list(filter(_is_holder, _unpacked(root)))
    while waiting:
        holder = waiting.pop()
        if id(holder) in reached.holders or id(holder) in known:
            continue
        reached.holders[id(holder)] = holder
        for place in _places(holder):
            nodes = _unpacked(place.value)
            waiting += filter(_is_holder, nodes)
            if any(map(is_wanted, nodes)):
                reached.places.append(place)
    return reached


class Snapshot:
    """What one holder holds now."""

    def __init__(self, holder: object) -> None:
        self.holder = holder
        self._contents = list(map(_contents, _containers(holder)))
        self._slots = list(_slots(holder))

    def values(self) -> list[object]:
        items = [value for contents in self._contents for _, value in contents]
        return items + [place.value for place in self._slots]

    def is_current(self) -> bool:
        return self._identities() == Snapshot(self.holder)._identities()

    def _identities(self) -> list[object]:
        keys = [key for contents in self._contents for key, _ in contents]
        return [*keys, *map(id, self.values())]

    def copy_to(self, holder: object, convert: Callable[[object], object] = lambda v: v) -> None:
        """Makes a holder of the same type hold these values."""
        for container, contents in zip(_containers(holder), self._contents, strict=True):
            container.clear()
            if isinstance(container, dict):
                for key, value in contents:
                    container[key] = convert(value)
            else:
                container.extend(convert(value) for _, value in contents)
        for slot, place in zip(_slots(holder), self._slots, strict=False):
            slot.assign(convert(place.value))


@contextlib.contextmanager
def kept_free_of(is_unwanted: Callable[[object], bool], root: object) -> Iterator[None]:
    """Afterwards, each holder under `root` that has gained an unwanted array is as it was."""
    known = reach(root, is_unwanted).holders
    snapshots = list(map(Snapshot, known.values()))
    try:
        yield
    finally:
        for before in snapshots:
            if reach(Snapshot(before.holder).values(), is_unwanted, known).places:
                before.copy_to(before.holder)


def _containers(holder: object) -> Iterator[_Container]:
    """The holder itself, if it has items, and the dict of its attributes."""
    has_attributes = type(holder).__dictoffset__ != 0  # `hasattr` could run its `__getattr__`.
    for each in (holder, vars(holder) if has_attributes else None):
        if isinstance(each, dict | list | collections.deque):
            yield each


def _contents(container: _Container) -> list[tuple[object, object]]:
    """Each key or index, with its value."""
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _is_holder(node: object) -> bool:
    return not isinstance(node, _PLAIN + _IMMUTABLE)


def _unpacked(value: object) -> list[object]:
    """The value, or what is in it if that cannot be replaced in place."""
    if not isinstance(value, _IMMUTABLE):
        return [value]
    return take_out(value, lambda node: not isinstance(node, _IMMUTABLE))[0]


def _places(holder: object) -> Iterator[Place]:
    for container in _containers(holder):
        for key, value in _contents(container):
            yield Place(value, functools.partial(operator.setitem, container, key))
    yield from _slots(holder)


def _slots(holder: object) -> Iterator[Place]:
    for base in type(holder).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It is not set.
                    yield Place(slot.__get__(holder), functools.partial(slot.__set__, holder))
