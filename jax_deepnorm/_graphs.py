"""Walks and copies a model's tree. In nnx it is a graph: several paths may lead to one object."""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar, cast

import jax
from jax.tree_util import PyTreeDef

_Tree = TypeVar("_Tree")


class Place(NamedTuple):
    """Where a leaf is stored, whichever path leads there."""

    owner: int  # The id of the nearest nnx object, or 0.
    keys: tuple[str, ...]  # From that object.

    def of(self, node: object, key: str) -> "Place":
        return Place(id(node), ()) if _is_reference(node) else Place(self.owner, (*self.keys, key))


_OUTSIDE = Place(0, ())


def _is_reference(node: object) -> bool:
    """All else is a value: one array under two keys of a dict is two parameters."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable | nnx.Pytree)


def _is_leaf(node: object) -> bool:
    """Also a linen `Partitioned` or an `nnx.Variable`, whose field "value" is no part of a path."""
    if hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata"):
        return True
    if (leaf := jax.tree_util.all_leaves([node])) and _is_reference(node):
        raise TypeError(
            f"{type(node).__name__} is not a pytree, so its arrays cannot be reached. "
            "Pass nnx.state(model), and give the result to nnx.update."
        )
    return leaf


def _children(node: object) -> tuple[list[tuple[str, object]], PyTreeDef]:
    entries, structure = jax.tree.flatten_with_path(node, lambda path, _: bool(path), True)
    return [(jax.tree_util.keystr(key, simple=True), child) for key, child in entries], structure


def leaves(tree: object) -> Iterator[tuple[str, Place, object]]:
    """A leaf comes once for each path to it, as keys joined by "/"."""

    def walk(
        node: object, keys: list[str], above: list[Place]
    ) -> Iterator[tuple[str, Place, object]]:
        if _is_leaf(node):
            yield "/".join(keys), above[-1], node
            return
        for key, child in _children(node)[0]:
            if (place := above[-1].of(child, key)) not in above:  # A module may hold its parent.
                yield from walk(child, [*keys, key], [*above, place])

    return walk(tree, [], [_OUTSIDE.of(tree, "")])


def copy(tree: _Tree, change: Callable[[Place, object], object]) -> _Tree:
    """With `change` applied once to each leaf. What the tree shares, the copy shares."""
    copies: dict[Place, object] = {}

    def build(node: object, place: Place) -> object:
        if place in copies and _is_reference(node):
            return copies[place]
        if _is_leaf(node):
            copies[place] = change(place, node)
            return copies[place]
        if _is_reference(node):  # Before its children, which may lead back to it.
            copies[place] = object.__new__(type(node))
        children, structure = _children(node)
        built = structure.unflatten(build(child, place.of(child, key)) for key, child in children)
        if not _is_reference(node):
            return built
        vars(copies[place]).update(vars(built))
        return copies[place]

    return cast(_Tree, build(tree, _OUTSIDE.of(tree, "")))
