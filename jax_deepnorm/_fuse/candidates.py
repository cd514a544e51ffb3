"""Finds what looks like a norm: the root of a sum of products, which then scales an array.

This only says where to look, and what to report. Whether a formula is a norm is for `matching`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse.graph import IDENTITIES, KNOWN, ROOTS, Atom, Graph, type_of

_MOST_STEPS = 48  # Of one walk.
_CASTS = IDENTITIES | {"convert_element_type"}
_PRODUCTS = frozenset({"square", "integer_pow", "pow", "mul"})

# Steps that a norm's statistics may have, and that the kernels lack.
_LACKING = {
    "select_n": "its statistics have a mask",
    "stop_gradient": "its statistics have a stop_gradient",
    "name": "its statistics have a checkpoint_name",
    "sharding_constraint": "its statistics have a sharding constraint",
    **dict.fromkeys(["psum", "psum_invariant"], "its statistics are taken across devices"),
}


class Candidate(NamedTuple):
    root: JaxprEqn  # Takes the square root.
    summed: Atom  # The array of squares.
    width: int | None  # How many of them each sum takes, unless that is symbolic.
    inputs: list[Var]  # The arrays that may be its x, the likeliest first.
    takes_all: bool  # The sum is of the whole array, as in an optimizer.
    lacking: str  # A reason from `_LACKING`, or "".


def at(graph: Graph, root: JaxprEqn) -> Candidate | None:
    if root.primitive.name not in ROOTS:
        return None
    if root.primitive.name == "pow" and graph.constant(root.invars[1]) not in (0.5, -0.5):
        return None
    statistics = list(_upstream(graph, root, through=KNOWN - {"reduce_sum"}))
    for total in (eqn for eqn in statistics if eqn.primitive.name == "reduce_sum"):
        terms = list(_upstream(graph, total, through=_CASTS | {"add", "div"}))
        square = next((eqn for eqn in terms if eqn.primitive.name in _PRODUCTS), None)
        summed = total.invars[0]
        if square and _scales_an_array_like(graph, root, summed):
            width = math.prod(type_of(summed).shape[axis] for axis in total.params["axes"])
            steps = [*statistics, *terms]
            lacking = [_LACKING[eqn.primitive.name] for eqn in steps if _is_lacking(graph, eqn)]
            return Candidate(
                root=root,
                summed=summed,
                width=width if isinstance(width, int) else None,
                inputs=_inputs(graph, square.invars[0]),
                takes_all=not type_of(total.outvars[0]).shape,
                lacking=next(iter(lacking), ""),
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


def _upstream(graph: Graph, start: JaxprEqn, through: frozenset[str]) -> Iterator[JaxprEqn]:
    def producers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        if eqn is not start and eqn.primitive.name not in through.union(_LACKING):
            return ()
        arrays = (atom for atom in eqn.invars if graph.constant(atom) is None)
        return filter(None, map(graph.producer, arrays))

    return walk(start, producers)


def _is_lacking(graph: Graph, eqn: JaxprEqn) -> bool:
    """`jnp.var` has a select too, but on a constant."""
    return eqn.primitive.name in _LACKING and graph.constant(eqn.invars[0]) is None


def _scales_an_array_like(graph: Graph, root: JaxprEqn, like: Atom) -> bool:
    def readers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        is_passed = eqn.primitive.name in KNOWN.union(_LACKING) - {"reduce_sum"}
        return graph.readers(eqn.outvars[0]) if is_passed else ()

    return any(
        eqn.primitive.name in ("mul", "div", "dot_general") and _is_as_large(eqn.outvars[0], like)
        for eqn in walk(root, readers)
    )


def _is_as_large(atom: Atom, like: Atom) -> bool:
    """An ensemble's scales add an axis."""
    return bool(type_of(atom).size == type_of(like).size or type_of(atom).ndim > type_of(like).ndim)


def _inputs(graph: Graph, squared: Atom) -> list[Var]:
    """What is squared may be x, or x less its mean, and either may have been cast.

    The array before the subtraction comes first, because a layer norm is also the RMS norm of the
    centred x. Among casts the narrowest comes first, because the backward keeps it.
    """
    stages = [_casts(graph, squared)]
    while len(stages) < 3 and stages[0]:
        difference = graph.producer(stages[0][-1])
        if difference is None or difference.primitive.name not in ("sub", "add"):
            break
        if difference.primitive.name == "sub":
            whole = difference.invars[:1]
        else:
            whole = [atom for atom in difference.invars if _is_whole(graph, atom, squared)]
        if len(whole) != 1:  # It is the model's residual sum.
            break
        stages.insert(0, _casts(graph, whole[0]))
    return [
        x for each in stages for x in sorted(each[::-1], key=lambda x: type_of(x).dtype.itemsize)
    ]


def _casts(graph: Graph, atom: Atom) -> list[Var]:
    """The array, the one that it was cast from, and so on."""
    if isinstance(atom, Literal) or type_of(atom).dtype not in KERNEL_DTYPES:
        return []
    steps = [] if (eqn := graph.producer(atom)) is None else _upstream(graph, eqn, _CASTS)
    found = [atom]
    for step in itertools.takewhile(lambda step: step.primitive.name in _CASTS, steps):
        (source,) = step.invars
        if isinstance(source, Literal) or type_of(source).dtype not in KERNEL_DTYPES:
            break
        found.append(source)
    return found


def _is_whole(graph: Graph, atom: Atom, like: Atom) -> bool:
    """Whether it has that array's shape, and not by broadcasting."""
    sources = _casts(graph, atom)
    eqn = graph.producer(sources[-1]) if sources else None
    is_broadcast = eqn is not None and eqn.primitive.name == "broadcast_in_dim"
    return bool(type_of(atom).shape == type_of(like).shape) and not is_broadcast
