"""Finds what looks like a norm: the root of a sum of products, which then scales an array.

This only says where to look, and what to report. Whether a formula is a norm is for `matching`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_deepnorm import _compat
from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.primitives import Role, may_be

_MOST_STEPS = 48  # Of one walk.
_MOST_STAGES = 4

# Steps that a norm's statistics may have, and that the kernels lack.
_LACKING = {
    "select_n": "its statistics have a mask",
    "stop_gradient": "its statistics have a stop_gradient",
    "sharding_constraint": "its statistics have a sharding constraint",
    **dict.fromkeys(["psum", "psum_invariant"], "its statistics are taken across devices"),
}


class Stage(NamedTuple):
    """An array that may be the norm's x."""

    # Its exact copies. The narrowest comes first, because the backward keeps x.
    copies: list[Var]
    is_subtracted_from: bool  # To give the stage that is listed before it.


class Candidate(NamedTuple):
    root: JaxprEqn  # Takes the square root.
    summed: Atom  # The array of squares.
    width: int | None  # How many of them each sum takes, unless that is symbolic.
    stages: list[Stage]  # The array that is squared, the one that it was made from, and so on.
    takes_all: bool  # The sum is of the whole array, as in an optimizer.
    lacking: str  # A reason from `_LACKING`, or "".
    is_grouped: bool  # As in a group norm, it centres each part of an axis that was split.


def at(graph: Graph, root: JaxprEqn) -> Candidate | None:
    if not may_be(root, Role.ROOT):
        return None
    if root.primitive.name == "pow" and graph.constant(root.invars[1]) not in (0.5, -0.5):
        return None
    statistics = list(_upstream(graph, root, _is_among_statistics))
    for total in (eqn for eqn in statistics if may_be(eqn, Role.SUM)):
        terms = list(_upstream(graph, total, _is_among_terms))
        square = next((eqn for eqn in terms if may_be(eqn, Role.SQUARE)), None)
        summed = total.invars[0]
        if square and (_scales_an_array_like(graph, root, summed) or _is_saved(graph, root)):
            width = math.prod(type_of(summed).shape[axis] for axis in total.params["axes"])
            steps = [*statistics, *terms]
            lacking = [_LACKING[eqn.primitive.name] for eqn in steps if _is_lacking(graph, eqn)]
            stages = _stages(graph, square.invars[0])
            is_centred = any(stage.is_subtracted_from for stage in stages) or (
                sum(may_be(eqn, Role.SUM) for eqn in statistics) > 1
            )
            return Candidate(
                root=root,
                summed=summed,
                width=width if isinstance(width, int) else None,
                stages=stages,
                takes_all=not type_of(total.outvars[0]).shape,
                lacking=next(iter(lacking), ""),
                is_grouped=is_centred and any(_is_grouped(graph, s, total) for s in stages),
            )
    return None


def walk(
    start: JaxprEqn, neighbours: Callable[[JaxprEqn], Iterable[JaxprEqn]]
) -> Iterator[JaxprEqn]:
    """The equations near `start`, the nearest first."""
    found = [start]
    for eqn in found:
        yield eqn
        for each in neighbours(eqn):
            if len(found) < _MOST_STEPS and each not in found:
                found.append(each)


def _is_among_statistics(eqn: JaxprEqn) -> bool:
    return (
        may_be(eqn, ~(Role.SUM | Role.PLACE | Role.PART | Role.KEY))
        or eqn.primitive.name in _LACKING
    )


def _is_among_terms(eqn: JaxprEqn) -> bool:
    name = _compat.primitive_of(eqn)[0]
    return may_be(eqn, Role.COPY | Role.CAST) or name in ("add", "div", "name", *_LACKING)


def _upstream(
    graph: Graph, start: JaxprEqn, is_passed: Callable[[JaxprEqn], bool]
) -> Iterator[JaxprEqn]:
    def producers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        if eqn is not start and not is_passed(eqn):
            return ()
        arrays = (atom for atom in eqn.invars if graph.constant(atom) is None)
        return filter(None, map(graph.producer, arrays))

    return walk(start, producers)


def _is_lacking(graph: Graph, eqn: JaxprEqn) -> bool:
    """`jnp.var` has a select too, but on a constant."""
    return eqn.primitive.name in _LACKING and graph.constant(eqn.invars[0]) is None


def _scales_an_array_like(graph: Graph, root: JaxprEqn, like: Atom) -> bool:
    def readers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        return graph.readers(eqn.outvars[0]) if _is_among_statistics(eqn) else ()

    scalings = (eqn for eqn in walk(root, readers) if may_be(eqn, Role.SCALE))
    return any(_is_as_large(eqn.outvars[0], like) for eqn in scalings)


def is_differentiated(eqn: JaxprEqn) -> bool:
    return "jvp(" in str(eqn.source_info.name_stack)


def _is_saved(graph: Graph, root: JaxprEqn) -> bool:
    """For a backward pass, which may then be the only one to scale anything by it."""
    return root.outvars[0] in graph.outputs and is_differentiated(root)


def _is_as_large(atom: Atom, like: Atom) -> bool:
    """An ensemble's scales add an axis."""
    return bool(type_of(atom).size == type_of(like).size or type_of(atom).ndim > type_of(like).ndim)


def _stages(graph: Graph, squared: Atom) -> list[Stage]:
    """What is squared may be x, or x less its mean, and either may have been cast."""
    stages: list[Stage] = []
    atom, is_subtracted_from = squared, False
    while len(stages) < _MOST_STAGES and type_of(atom).dtype in KERNEL_DTYPES:
        copies = graph.copies(atom)
        arrays = [each for each in reversed(copies) if isinstance(each, Var)]
        stages.append(Stage(arrays, is_subtracted_from))
        eqn = graph.producer(copies[-1])
        sources = [] if eqn is None else _sources(graph, eqn)
        if eqn is None or len(sources) != 1:  # With two, it is the model's residual sum.
            break
        atom, is_subtracted_from = sources[0], may_be(eqn, Role.ADD)
    return stages


def _is_grouped(graph: Graph, stage: Stage, total: JaxprEqn) -> bool:
    """Whether an axis was split in two, of which the sum takes the inner one alone."""
    eqn = graph.source(stage.copies[0]) if stage.copies else None
    if eqn is None or eqn.primitive.name != "reshape":
        return False
    before, after = type_of(eqn.invars[0]).shape, type_of(eqn.outvars[0]).shape
    summed = total.params["axes"]
    return any(
        before == (*after[:axis], after[axis] * after[axis + 1], *after[axis + 2 :])
        for axis in range(len(after) - 1)
        if axis not in summed and axis + 1 in summed
    )


def _sources(graph: Graph, eqn: JaxprEqn) -> list[Atom]:
    """The arrays that this may be casting, or subtracting a mean from."""
    if eqn.primitive.name == "add":
        return [atom for atom in eqn.invars if is_whole(graph, atom, like=eqn.outvars[0])]
    return eqn.invars[:1] if may_be(eqn, Role.ADD | Role.CAST) else []


def is_whole(graph: Graph, atom: Atom, like: Atom) -> bool:
    """Whether it has that array's shape, and not by broadcasting."""
    eqn = graph.source(atom)
    is_broadcast = eqn is not None and eqn.primitive.name == "broadcast_in_dim"
    return bool(type_of(atom).shape == type_of(like).shape) and not is_broadcast
