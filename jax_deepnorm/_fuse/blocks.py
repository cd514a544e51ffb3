"""Widens each norm to its block, `norm(alpha*x + dropout(gx + bias))`, as far as is wanted."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_deepnorm._fuse import candidates, dropouts, matching
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.dropouts import Declined, Dropout
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.keys import Keys
from jax_deepnorm._fuse.matching import Match
from jax_deepnorm._fuse.primitives import Role, is_bernoulli, is_plain, may_be


class Wanted(NamedTuple):
    dropout: bool
    bare_sum: bool  # A layer norm's sum, even if it has no dropout.


@dataclasses.dataclass(frozen=True)
class Block:
    add: JaxprEqn
    stream: Atom
    branch: Atom
    alpha: float = 1.0
    bias: Atom | None = None
    dropout: Dropout | None = None
    returns_sum: bool = False
    # Something reads the sum before the norm has ended, so the call must take the sum's place.
    comes_early: bool = False

    @property
    def total(self) -> Var:
        return self.add.outvars[0]

    @property
    def inputs(self) -> dict[str, Atom]:
        key = self.dropout.key if self.dropout else None
        found = {"x": self.stream, "gx": self.branch, "branch_bias": self.bias, "key": key}
        return {name: atom for name, atom in found.items() if atom is not None}

    @property
    def parts(self) -> tuple[str, ...]:
        present = {"sum": True, "bias": self.bias is not None, "dropout": self.dropout is not None}
        return tuple(name for name, is_present in present.items() if is_present)


class Widened(NamedTuple):
    block: Block | None = None  # None if the norm is to be replaced alone.
    own_mask: str = ""  # Why a dropout before it keeps its mask.


def widen(graph: Graph, matches: list[Match], wanted: Wanted, keys: Keys) -> Iterator[Widened]:
    """For each norm in turn. No block reaches into a norm, or into an earlier block."""
    results = {match.result for match in matches}
    graph = graph.hiding(results)
    for match in matches:
        add, block, own_mask = _sum_before(graph, match), None, ""
        if wanted.dropout:
            try:
                block = _with_dropout(graph, match, add, keys)
            except Declined as reason:
                own_mask = str(reason)
        if add and not block and wanted.bare_sum and match.norm.rstd.is_centred:
            block = _bare(graph, match, add)
        if block:
            results.add(block.total)
        yield Widened(block, own_mask)


def _sum_before(graph: Graph, match: Match) -> JaxprEqn | None:
    eqn = graph.source(match.x)
    while eqn and _only_regroups_rows(eqn, match):
        eqn = graph.source(eqn.invars[0])
    if eqn is None or eqn.primitive.name != "add" or not is_plain(eqn, Role.ADD):
        return None
    is_of_arrays = all(candidates.is_whole(graph, term, eqn.outvars[0]) for term in eqn.invars)
    return eqn if is_of_arrays else None


def _only_regroups_rows(eqn: JaxprEqn, match: Match) -> bool:
    """Whether the block could run in the shape from before this reshape."""
    if eqn.primitive.name != "reshape" or not is_plain(eqn, Role.MOVE):
        return False
    before, after, features = eqn.invars[0], eqn.outvars[0], slice(-match.feature_ndim, None)
    keeps_rows = type_of(before).shape[features] == type_of(after).shape[features]
    return keeps_rows and match.rows_share_parameters and not (_splits(before) or _splits(after))


def _when(graph: Graph, atom: Atom) -> int:
    """The number of the equation that computes it, or -1 for an input."""
    first = graph.copies(atom)[-1]
    return graph.position.get(first, -1) if isinstance(first, Var) else -1


def _bare(graph: Graph, match: Match, add: JaxprEqn) -> Block | None:
    """The stream is the term that has a factor, or else the older one."""

    def rank(term: Atom) -> tuple[bool, int]:
        return not graph.scaling(term), _when(graph, term)

    stream, branch = sorted(add.invars, key=rank)
    block = _completed(graph, match, Block(add, stream, branch))
    return block if not block.returns_sum and _fits(graph, match, block) else None


def _with_dropout(graph: Graph, match: Match, add: JaxprEqn | None, keys: Keys) -> Block | None:
    """Raises Declined if a dropout is there, but cannot be taken in."""
    refusal = None
    # If both terms have one, the later is the branch's and the earlier is the embedding's.
    terms = sorted(add.invars if add else (), key=lambda term: -_when(graph, term))
    for branch, stream in zip(terms, reversed(terms), strict=True):
        try:
            if add and (dropout := dropouts.at(graph, branch)):
                block = Block(add, stream, dropout.branch, dropout=dropout)
                _check_dropout(graph, match, block, dropout, branch, keys)
                return _checked(graph, match, _completed(graph, match, _with_bias(graph, block)))
        except Declined as reason:
            refusal = refusal or reason
    if refusal:
        raise refusal
    if _follows_a_dropout(graph, match.x):
        raise Declined("its result is not a term of a sum that goes straight into the norm")
    return None


def _check_dropout(
    graph: Graph, match: Match, block: Block, dropout: Dropout, result: Atom, keys: Keys
) -> None:
    if match.feature_ndim > 1:
        raise Declined("the norm takes several axes")
    if keys.is_shared(dropout.key):
        raise Declined("something else reads its key")
    steps = graph.between([dropout.branch, dropout.key], result)
    is_in_both_terms = graph.producer(block.stream) in steps
    if is_in_both_terms or dropout.draw not in graph.only_for(block.add, steps):
        raise Declined("something else reads its mask or its result")


def _checked(graph: Graph, match: Match, block: Block) -> Block:
    if not _fits(graph, match, block):
        raise Declined("the block's steps differ in their shardings or settings")
    if block.comes_early and making_parameters(graph, match) is None:
        raise Declined("the sum is read before the norm's scale is known")
    return block


def _with_bias(graph: Graph, block: Block) -> Block:
    add = graph.source(block.branch)
    if add is None or add.primitive.name != "add" or not is_plain(add, Role.ADD):
        return block
    for branch, bias in (add.invars, add.invars[::-1]):
        if type_of(branch).shape == type_of(block.total).shape and (row := _row(graph, bias)):
            longer = dataclasses.replace(block, branch=branch, bias=row)
            if add in graph.only_for(block.add, graph.between(longer.inputs.values(), block.total)):
                return longer
    return block


def _row(graph: Graph, atom: Atom) -> Var | None:
    """The one row that this array repeats."""
    while any(size != 1 for size in type_of(atom).shape[:-1]):
        eqn, last = graph.source(atom), type_of(atom).ndim - 1
        if eqn is None or eqn.primitive.name != "broadcast_in_dim" or not is_plain(eqn, Role.MOVE):
            return None
        if last not in eqn.params["broadcast_dimensions"][-1:]:
            return None
        atom = eqn.invars[0]
    return atom if isinstance(atom, Var) else None


def _completed(graph: Graph, match: Match, block: Block) -> Block:
    """With its alpha, its narrowest arrays, and what the sum's other readers need."""
    last = graph.equations[graph.position[match.result]]
    own = graph.only_for(
        last, graph.between([block.total, *match.parameters.values()], match.result)
    )
    others = [eqn for eqn in graph.readers(block.total) if eqn not in own]
    returns_sum = bool(others) or block.total in graph.outputs
    stream, alpha = graph.scaling(block.stream) or (block.stream, 1.0)
    # A sum that is returned gets the stream's dtype.
    streams = [each for each in graph.copies(stream) if _has_the_dtype(each, block.total)]
    if returns_sum and not streams:
        streams, alpha = [block.stream], 1.0
    return dataclasses.replace(
        block,
        stream=streams[-1] if returns_sum else graph.copies(stream)[-1],
        alpha=alpha,
        branch=graph.copies(block.branch)[-1],
        returns_sum=returns_sum,
        comes_early=any(graph.index[eqn] <= graph.index[last] for eqn in others),
    )


def _has_the_dtype(atom: Atom, like: Atom) -> bool:
    return bool(type_of(atom).dtype == type_of(like).dtype)


def _fits(graph: Graph, match: Match, block: Block) -> bool:
    """Whether one call can have the context of each step, and give each result its type."""
    inputs = [*block.inputs.values(), *match.parameters.values()]
    last = graph.equations[graph.position[match.result]]
    arrays = block.stream, block.branch, match.result
    return (
        all(eqn.ctx == last.ctx for eqn in graph.between(inputs, block.total))
        and graph.donated.isdisjoint(variables(inputs))
        and all(_splits(array) == _splits(block.total) for array in arrays)
        and all(matching.has_our_type(each, inputs) for each in (block.total, match.result))
    )


def _splits(atom: Atom) -> dict[int, object]:
    """On an Explicit mesh, how each axis that is split among devices is split."""
    return {axis: names for axis, names in enumerate(type_of(atom).sharding.spec) if names}


def making_parameters(graph: Graph, match: Match) -> list[JaxprEqn] | None:
    """The steps that make gamma and beta from the program's inputs, if they are few and plain."""
    steps = graph.making(match.parameters.values(), limit=16)
    return steps if steps is not None and all(map(may_be, steps)) else None


def _follows_a_dropout(graph: Graph, x: Var) -> bool:
    def producers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        is_passed = may_be(eqn) and eqn.primitive.name != "dot_general"
        return filter(None, map(graph.producer, eqn.invars if is_passed else ()))

    start = graph.producer(x)
    return start is not None and any(map(is_bernoulli, candidates.walk(start, producers)))
