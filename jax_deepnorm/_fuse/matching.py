"""Finds the norms of a graph: which candidates are exactly one that we can run, and its end."""

import dataclasses
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_deepnorm import _compat
from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import algebra, candidates
from jax_deepnorm._fuse.algebra import Factor, Kind
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.candidates import Candidate, Stage
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.primitives import Role, may_be
from jax_deepnorm._fuse.reading import Reader

NOT_EXACT = "its formula is not exactly a layer norm or an RMS norm"
READ_ELSEWHERE = "something else reads its statistics"
GROUP_NORM = "it is a group norm, which the kernels lack"
TRACED_EPSILON = "its epsilon is traced. Make that a Python number"
_NOT_LAST = "the axes that it normalises are not the last"
_OTHER_TYPE = "its result is weakly typed, or is not sharded as its input is"


@dataclasses.dataclass(frozen=True)
class Match:
    x: Var
    result: Var
    norm: algebra.Norm
    parameters: dict[str, Atom]  # Any of gamma and beta.

    @property
    def feature_ndim(self) -> int:
        return int(type_of(self.x).ndim) - min(self.norm.rstd.features)

    @property
    def inputs(self) -> list[Atom]:
        return [self.x, *self.parameters.values()]

    @property
    def rows_share_parameters(self) -> bool:
        axes = (axis for each in (self.norm.gamma, self.norm.beta) if each for axis in each.axes)
        return all(axis is None or axis >= min(self.norm.rstd.features) for axis in axes)


class Found(NamedTuple):
    candidate: Candidate
    match: Match | None  # None if it is not a norm.
    reason: str  # Why it must be left alone, or "".


def find(graph: Graph) -> Iterator[Found]:
    """Each norm in turn. No two that can be replaced share a step."""
    results: set[Var] = set()
    taken: set[JaxprEqn] = set()
    graph = graph.hiding(results)  # A norm's result may be the next one's x.
    for eqn in graph.equations:
        if eqn in taken or not (candidate := candidates.at(graph, eqn)):
            continue
        match, reason = _match(graph, candidate, taken)
        if candidate.is_grouped and reason in (NOT_EXACT, _NOT_LAST):
            yield Found(candidate, None, GROUP_NORM)
            continue
        if match and not reason:
            taken |= graph.between(match.inputs, match.result)
            results.add(match.result)
        if match or not candidate.takes_all:
            yield Found(candidate, match, reason)


class _Attempt(NamedTuple):
    reader: Reader
    match: Match
    obstacle: str


def _match(
    graph: Graph, candidate: Candidate, taken: Container[JaxprEqn]
) -> tuple[Match | None, str]:
    """x is the last array of which this is a norm, so the model's own earlier steps stay."""
    root, stages, width = candidate.root, candidate.stages, candidate.width
    dtype = type_of(root.outvars[0]).dtype
    if dtype not in KERNEL_DTYPES or type_of(candidate.summed).dtype not in KERNEL_DTYPES:
        return None, "the kernels take only float32, bfloat16 and float16"
    if not width:
        return None, "its width is symbolic or 0"
    for stage, earlier in zip(stages, [*stages[1:], None], strict=False):
        if not (found := _attempt(graph, stage, root, width)):
            continue
        # A layer norm is also the RMS norm of the centred x.
        if not found.match.norm.rstd.is_centred and earlier and earlier.is_subtracted_from:
            found = _attempt(graph, earlier, root, width) or found
        if found.obstacle:
            return found.match, found.obstacle
        return _extended(found.reader, found.match, taken), ""
    readers = (Reader(graph, x, root, width) for stage in stages for x in stage.copies)
    if any(map(_has_traced_epsilon, readers)):
        return None, TRACED_EPSILON
    return None, candidate.lacking or NOT_EXACT


def _attempt(graph: Graph, stage: Stage, root: JaxprEqn, width: int) -> _Attempt | None:
    found = None
    for x in stage.copies:
        reader = Reader(graph, x, root, width)
        if (match := _first_result(reader)) and _reads_x_unrounded(graph, match):
            found = _Attempt(reader, match, _obstacle(reader, match))
            if found.obstacle != _OTHER_TYPE:  # A copy of this x may still have the result's type.
                break
    return found


def _reads_x_unrounded(graph: Graph, match: Match) -> bool:
    """If each step reads x through a cast that rounds, then that cast is the model's own."""
    steps = graph.between(match.inputs, match.result)
    operands = (a for eqn in steps if not may_be(eqn, Role.COPY | Role.CAST) for a in eqn.invars)
    return any(match.x in graph.copies(atom) for atom in operands)


def _has_rstd(reader: Reader, eqn: JaxprEqn) -> bool:
    return len(eqn.outvars) == 1 and Kind.RSTD in algebra.kinds(reader.read(eqn.outvars[0]))


def _at(reader: Reader, result: Var) -> Match | None:
    norm = algebra.as_norm(reader.read(result), reader.x_factor)
    if norm is None or type_of(result).shape != type_of(reader.x).shape:
        return None
    present = {"gamma": norm.gamma, "beta": norm.beta}
    parameters = {name: reader.others[each.number] for name, each in present.items() if each}
    return Match(reader.x, result, norm, parameters)


def _first_result(reader: Reader) -> Match | None:
    """The first value after the root that is a whole norm."""

    def readers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        return (each for each in reader.graph.readers(eqn.outvars[0]) if _has_rstd(reader, each))

    if not _has_rstd(reader, reader.root):
        return None
    found = (_at(reader, eqn.outvars[0]) for eqn in candidates.walk(reader.root, readers))
    return next(filter(None, found), None)


def _extended(reader: Reader, found: Match, taken: Container[JaxprEqn]) -> Match:
    """Takes in the scale, the shift and the cast that follow, if nothing else reads the steps."""
    graph, var = reader.graph, found.result
    while len(graph.readers(var)) == 1 and var not in graph.outputs:
        (eqn,) = graph.readers(var)
        if eqn in taken or not _has_rstd(reader, eqn):
            break
        var = eqn.outvars[0]
        longer = _at(reader, var)
        if longer is None and eqn.primitive.name == "dot_general":
            continue  # An einsum's transpose is still to come.
        if longer is None or longer.norm.factor != found.norm.factor or _obstacle(reader, longer):
            break
        added = {longer.norm.gamma, longer.norm.beta} - {found.norm.gamma, found.norm.beta}
        if any(each and _varies_by_row(each, longer) for each in added):
            break  # It is a gate or a residual sum, which the kernel would leave to jnp anyway.
        if not added and sum(graph.constant(atom) is None for atom in eqn.invars) > 1:
            break  # It adds an array that is 0 in exact arithmetic, such as a rounding error.
        is_widened = type_of(var).dtype.itemsize > type_of(found.result).dtype.itemsize
        if added or not is_widened:  # Taking in a cast to a wider type would only make y larger.
            found = longer
    return found


def _varies_by_row(parameter: Factor, found: Match) -> bool:
    shape = type_of(found.x).shape[: -found.feature_ndim]
    rows = [axis for axis, size in enumerate(shape) if size != 1]
    return bool(rows) and rows[-1] in parameter.axes


def _obstacle(reader: Reader, found: Match) -> str:
    x, rstd = type_of(found.x), found.norm.rstd
    last_axes = range(min(rstd.features), x.ndim)
    if rstd.features != tuple(axis for axis in last_axes if x.shape[axis] != 1):
        return _NOT_LAST
    limits = np.finfo(np.float32)
    if rstd.epsilon and not float(limits.tiny) <= rstd.epsilon <= float(limits.max):
        return "its epsilon is outside float32's range"
    if _statistics_are_read(reader, found):
        return READ_ELSEWHERE
    if reader.graph.donated & variables(found.inputs):
        return "one of its inputs is donated, so the kernel could not read it later"
    is_sharded_alike = type_of(found.result).sharding.spec == x.sharding.spec
    return "" if is_sharded_alike and has_our_type(found.result, found.inputs) else _OTHER_TYPE


def has_our_type(result: Var, inputs: Iterable[Atom]) -> bool:
    """Our results are strongly typed, and under `shard_map` they vary wherever an input does."""
    kinds = [_compat.manual_axes(type_of(atom)) for atom in inputs]
    if type_of(result).weak_type or any(kind.reduced or kind.unreduced for kind in kinds):
        return False
    varying = frozenset().union(*(kind.varying for kind in kinds))
    return _compat.manual_axes(type_of(result)).varying == varying


def _statistics_are_read(reader: Reader, found: Match) -> bool:
    """Whether anything but the norm itself reads a step that holds one of its statistics."""
    graph, steps, waiting = reader.graph, {found.result}, [found.result]
    while waiting:
        eqn = graph.producer(waiting.pop())
        for var in variables(eqn.invars if eqn else ()) - steps:
            if algebra.kinds(reader.read(var)) & algebra.STATISTICS:
                steps.add(var)
                waiting.append(var)
    return any(
        var in graph.outputs or any(steps.isdisjoint(eqn.outvars) for eqn in graph.readers(var))
        for var in steps - {found.result}
    )


def _has_traced_epsilon(reader: Reader) -> bool:
    spread = reader.read(reader.root.invars[0])
    others = (each for each in algebra.factors(spread) if each.kind is Kind.OTHER)
    return any(algebra.reciprocal_root(algebra.minus(spread, algebra.of(each))) for each in others)
