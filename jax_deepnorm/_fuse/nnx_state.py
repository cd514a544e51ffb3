"""Carries the state of nnx's modules across a trace.

nnx lets a module change only in the trace that made it, so the function gets copies. Only what it
changes is written back, because a module that it only reads may belong to an outer trace.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

from jax_deepnorm._fuse import substitutes, tracing
from jax_deepnorm._fuse.tracing import Call, Run
from jax_deepnorm._fuse.trees import is_nnx, take_out

_CONTEXT = "jax_deepnorm.fuse"


def _nnx() -> ModuleType:
    return sys.modules["flax.nnx"]


def run_on_copies(call: Call) -> object:
    """The call's result beside its modules' new state, with the modules themselves unchanged."""
    modules, with_modules = take_out(call, is_nnx)
    copies = _nnx().from_tree(_nnx().to_tree(modules)) if modules else []
    return with_modules(copies).run(), copies


class _Changes(NamedTuple):
    """What leaves the trace."""

    new_values: object  # An `nnx.State`, with each Variable that was assigned to under its number.
    # The states of the result's new modules, and then of each argument whose structure has changed.
    # nnx rebuilds those as it does after its own transforms.
    to_rebuild: list[object]
    result: object  # It has `_NEW` in the place of each new module.


_NEW = object()


def evaluated(call: Call, run: Run) -> object:
    """Like `tracing.evaluated`, for a call whose arguments may have modules."""
    modules, with_modules = take_out(call, is_nnx)
    if not modules:
        return tracing.evaluated(lambda: substitutes.run(call, call, {}), call, run)
    nnx, objects = _nnx(), _objects(modules)
    around = {
        id(old)
        for old, _ in substitutes.copied_containers(call, with_modules(_NEW for _ in modules))
    }

    def is_whole(node: object) -> bool:  # Looking inside it would make a copy of it.
        return is_nnx(node) or id(node) in around

    with nnx.update_context(_CONTEXT):
        states = nnx.to_tree(modules, ctxtag=_CONTEXT)

        def on_copies() -> _Changes:
            copies = nnx.from_tree(states, ctxtag=_CONTEXT, is_inner=True)
            watched = _Copies(copies, objects)
            return watched.changes(
                substitutes.run(with_modules(copies), call, watched.originals), is_whole
            )

        changes = tracing.evaluated(on_copies, call, run)
        nnx.update(_variables(objects), changes.new_values)
        rebuilt = iter(nnx.from_tree(changes.to_rebuild, ctxtag=_CONTEXT, is_inner=False))
    nodes, with_nodes = take_out(changes.result, lambda node: node is _NEW or is_whole(node))
    return with_nodes(next(rebuilt) if node is _NEW else node for node in nodes)


class _Copies:
    """Remembers how the copies started."""

    def __init__(self, copies: list[object], originals: list[object]) -> None:
        objects = _objects(copies)
        self.originals = dict(zip(map(id, objects), originals, strict=True))  # By the copies' ids.
        self._structures = [(copy, _nnx().graphdef(copy), _parts(copy)) for copy in copies]
        self._values = [(each, jax.tree.leaves(each)) for each in _variables(objects)]

    def changes(self, result: object, is_whole: Callable[[object], bool]) -> _Changes:
        nnx = _nnx()
        assigned = {
            number: variable
            for number, (variable, leaves) in enumerate(self._values)
            if not _are_same(jax.tree.leaves(variable), leaves)
        }
        # A part that is replaced by one like it leaves the graphdef as it was.
        restructured = [
            copy
            for copy, graphdef, parts in self._structures
            if nnx.graphdef(copy) != graphdef or not _are_same(_parts(copy), parts)
        ]
        returned, with_returned = take_out(result, is_whole)
        known = set(map(id, self.originals.values()))
        new = [each for each in returned if is_nnx(each) and id(each) not in known]
        return _Changes(
            new_values=nnx.state(assigned),
            to_rebuild=nnx.to_tree([*new, *restructured], ctxtag=_CONTEXT),
            result=with_returned(_NEW if id(each) in map(id, new) else each for each in returned),
        )


def _parts(root: object) -> list[object]:
    """Its modules and Variables, and the arrays that a module holds with no Variable."""
    nodes = (node for _, node in _nnx().iter_graph(root))
    return [node for node in nodes if is_nnx(node) or isinstance(node, jax.Array | np.ndarray)]


def _objects(root: object) -> list[object]:
    return list(filter(is_nnx, _parts(root)))


def _variables(objects: list[object]) -> list[object]:
    return [each for each in objects if isinstance(each, _nnx().Variable)]


def _are_same(first: list[object], second: list[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))
