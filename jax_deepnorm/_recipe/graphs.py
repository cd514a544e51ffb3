"""Walks and copies a model's tree. In nnx it is a graph: several paths may lead to one object."""

import collections
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar, cast

import jax
from jax.tree_util import PyTreeDef

_Tree = TypeVar("_Tree")

# A detour is an edge to a node that an earlier edge already leads to. After following this many
# edges, `leaves` gives up on paths that have two detours or more.
_MOST_STEPS = 200_000


class Place(NamedTuple):
    """Where a leaf is stored, whichever path leads there."""

    owner: int  # The id of the nearest nnx object or Ref, or 0.
    keys: tuple[str, ...]  # The path from that object to the leaf.

    def of(self, node: object, key: str) -> "Place":
        return Place(id(node), ()) if _is_reference(node) else Place(self.owner, (*self.keys, key))


_OUTSIDE = Place(0, ())


def _is_nnx(node: object, class_name: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, getattr(nnx, class_name))


def _is_reference(node: object) -> bool:
    """Whether two paths to this object mean one shared thing.

    Anything else is a plain value: the same array under two keys of a dict is two parameters.
    """
    return isinstance(node, jax.Ref) or _is_nnx(node, "Variable") or _is_nnx(node, "Pytree")


def _is_leaf(node: object) -> bool:
    """Whether the walk stops here.

    It also stops at a linen `Partitioned` or an `nnx.Variable`, so that their field "value" does
    not appear in a path.
    """
    if hasattr(type(node), "unbox") or _is_nnx(node, "Variable"):
        return True
    if (leaf := jax.tree_util.all_leaves([node])) and _is_nnx(node, "Pytree"):
        raise TypeError(
            f"{type(node).__name__} is not a pytree, so its arrays cannot be reached. "
            "Pass nnx.state(model), and give the result to nnx.update."
        )
    return leaf


def _children(node: object) -> tuple[list[tuple[str, object]], PyTreeDef]:
    entries, structure = jax.tree.flatten_with_path(node, lambda path, _: bool(path), True)
    return [(jax.tree_util.keystr(key, simple=True), child) for key, child in entries], structure


class _Edge(NamedTuple):
    key: str
    child: Place
    is_detour: bool  # An earlier edge leads to this child too.


def _graph(tree: object) -> tuple[dict[Place, list[_Edge]], dict[Place, object]]:
    """The edges of each node that is no leaf, and each leaf."""
    edges: dict[Place, list[_Edge]] = {}
    found: dict[Place, object] = {}

    def visit(node: object, place: Place) -> None:
        if _is_leaf(node):
            found[place] = node
            return
        edges[place] = []
        for key, child in _children(node)[0]:
            below = place.of(child, key)
            is_detour = below in edges or below in found
            edges[place].append(_Edge(key, below, is_detour))
            if not is_detour:
                visit(child, below)

    visit(tree, _OUTSIDE.of(tree, ""))
    return edges, found


def leaves(tree: object) -> Iterator[tuple[str, Place, object]]:
    """Yields (path, place, leaf) once for each path to each leaf. A path is keys joined by "/".

    Shared modules inside shared modules can have more paths than could ever be listed. So paths
    with fewer detours come first, and only those with one detour or none are sure to be listed.
    """
    edges, found = _graph(tree)
    # Each entry is a path's count of detours, its keys, and the places along it.
    paths: collections.deque[tuple[int, tuple[str, ...], tuple[Place, ...]]]
    paths, steps = collections.deque([(0, (), (_OUTSIDE.of(tree, ""),))]), 0
    while paths:
        detours, keys, places = paths.popleft()
        if detours > 1 and steps > _MOST_STEPS:
            return
        if (place := places[-1]) in found:
            yield "/".join(keys), place, found[place]
        for key, child, is_detour in reversed(edges.get(place, [])):
            steps += 1
            if child not in places:  # A module may hold its parent.
                add = paths.append if is_detour else paths.appendleft
                add((detours + is_detour, (*keys, key), (*places, child)))


def contents(leaf: object) -> Iterator[object]:
    """The arrays, Refs and other values that a leaf holds, or the leaf itself."""
    for value in jax.tree.leaves(leaf):
        if _is_nnx(value, "Variable"):  # A hijax Variable is no pytree.
            yield from contents(value.get_raw_value())
        else:
            yield value


def map_contents(change: Callable[[object], object], leaf: object) -> object:
    """A leaf with changed values. It shares no Variable or Ref with the old one."""

    def changed(value: object) -> object:
        if isinstance(value, jax.Ref):
            return jax.new_ref(change(value[...]))
        if _is_nnx(value, "Variable"):
            return value.copy(map_contents(change, value.get_raw_value()))  # type: ignore[attr-defined]
        return change(value)

    return jax.tree.map(changed, leaf)


def copy(tree: _Tree, change: Callable[[Place, object], object]) -> _Tree:
    """A copy of the tree, with `change` applied once to each leaf.

    An object that several paths lead to is copied once, and is shared in the copy too.
    """
    copies: dict[Place, object] = {}

    def build(node: object, place: Place) -> object:
        if place in copies and _is_reference(node):
            return copies[place]
        if _is_leaf(node):
            copies[place] = change(place, node)
            return copies[place]
        # Make the copy before its children's, because a child may refer back to it.
        if _is_reference(node):
            copies[place] = object.__new__(type(node))
        children, structure = _children(node)
        built = structure.unflatten(build(child, place.of(child, key)) for key, child in children)
        if not _is_reference(node):
            return built
        vars(copies[place]).update(vars(built))
        return copies[place]

    return cast(_Tree, build(tree, _OUTSIDE.of(tree, "")))
