"""Swaps some nodes of a tree, and leaves the rest alone.

`jax.tree.map` will not do for a model's arguments and results: it copies every container, and sorts
every dict.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp

_Tree = TypeVar("_Tree")
Rebuild = Callable[[Iterable[object]], _Tree]  # Puts new nodes in the places of those taken out.

_Builder = Callable[[Iterator[object]], object]


def take_out(
    tree: _Tree, is_wanted: Callable[[object], bool]
) -> tuple[list[object], Rebuild[_Tree]]:
    """The wanted nodes, and a function that rebuilds the tree. That function keeps none of them."""
    found: list[object] = []
    build = _builder(tree, is_wanted, found) or _always(tree)
    return found, lambda nodes: cast(_Tree, build(iter(nodes)))


def _builder(
    node: object, is_wanted: Callable[[object], bool], found: list[object]
) -> _Builder | None:
    """None if nothing in this node is wanted."""
    if is_wanted(node):
        found.append(node)
        return next
    children, join = one_level(node)
    builders = [_builder(child, is_wanted, found) for child in children]
    if not any(builders):
        return None
    each = [build or _always(child) for build, child in zip(builders, children, strict=True)]
    return lambda nodes: join([build(nodes) for build in each])


def is_leaf(node: object) -> bool:
    return bool(jax.tree_util.all_leaves([node]))


def is_nnx(node: object) -> bool:
    """Whether it is a module or a Variable. If nobody has imported nnx, it cannot be."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


def needs_a_tracer(node: object) -> bool:
    """Whether it is a concrete array that a trace could not treat as the function alone does.

    `zeros_like` would lose a split array's sharding, and `a, b = keys` would raise.
    """
    if not isinstance(node, jax.Array) or isinstance(node, jax.core.Tracer):
        return False
    return is_split(node) or (node.ndim > 0 and jnp.issubdtype(node.dtype, jax.dtypes.prng_key))


def is_split(array: jax.Array) -> bool:
    """Whether it is split along an axis of an Explicit mesh."""
    return any(jax.typeof(array).sharding.spec)


def _always(value: object) -> _Builder:
    return lambda _: value


def one_level(node: object) -> tuple[Sequence[object], Callable[[list[object]], object]]:
    if type(node) is dict:
        keys = list(node)
        return list(node.values()), lambda values: dict(zip(keys, values, strict=True))
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    return [] if is_leaf(node) else children, functools.partial(jax.tree.unflatten, structure)
