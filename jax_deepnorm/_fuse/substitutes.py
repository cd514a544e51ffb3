"""Runs a call with substitutes for some of its arguments, as if it had the originals."""

from collections.abc import Iterator
from typing import cast

import jax

from jax_deepnorm import _compat
from jax_deepnorm._fuse import holders
from jax_deepnorm._fuse.tracing import Call
from jax_deepnorm._fuse.trees import is_leaf, is_nnx, is_split, needs_a_tracer, one_level, take_out


def _with_tracers(call: Call) -> Call:
    nodes, with_nodes = take_out(call, lambda node: is_nnx(node) or needs_a_tracer(node))
    return with_nodes(node if is_nnx(node) else _as_tracer(cast(jax.Array, node)) for node in nodes)


def _as_tracer(array: jax.Array) -> jax.Array:
    if is_split(array):
        return _compat.reshard(array, jax.typeof(array).sharding)
    return cast(jax.Array, jax.random.clone(array))


def run(given: Call, call: Call, modules: dict[int, object]) -> object:
    """Runs `given`, which is `call` with substitutes, in copies of the containers around them.

    What it does to such a container is done to the original, and its result has the originals.
    `modules` has the original of each nnx module, by its substitute's id.
    """
    given = _with_tracers(given)
    if given is call:
        return call.run()
    containers = [(old, holders.Snapshot(new)) for old, new in copied_containers(call, given)]
    originals = modules | {id(snapshot.holder): old for old, snapshot in containers}

    def with_originals(tree: object) -> object:
        nodes, with_nodes = take_out(tree, lambda node: id(node) in originals or is_nnx(node))
        return with_nodes(originals.get(id(node), node) for node in nodes)

    result = given.run()
    for old, snapshot in containers:
        if not snapshot.is_current():
            holders.Snapshot(snapshot.holder).copy_to(old, with_originals)
    return with_originals(result)


def copied_containers(old: object, new: object) -> Iterator[tuple[object, object]]:
    if old is not new and not is_nnx(old) and not is_leaf(old):
        yield old, new
        for pair in zip(one_level(old)[0], one_level(new)[0], strict=True):
            yield from copied_containers(*pair)
