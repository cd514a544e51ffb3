"""Widens each norm to its block, `norm(alpha*x + dropout(gx + bias))`, as far as is wanted."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import candidates, dropouts, matching
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.dropouts import Declined, Dropout
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.keys import Keys
from jax_deepnorm._fuse.matching import Match
from jax_deepnorm._fuse.primitives import Role, is_bernoulli, is_plain, may_be


@dataclasses.dataclass(frozen=True)
class Block:
    add: JaxprEqn
    stream: Atom
    branch: Atom
    alpha: float = 1.0
    bias: Atom | None = None
    dropout: Dropout | None = None
    # Something reads the sum before the norm has ended, so the call must take the sum's place.
    comes_early: bool = False

    @property
    def total(self) -> Var:
        return self.add.outvars[0]

    @property
    def returns_sum(self) -> bool:
        """A call with dropout always does, so that its backward keeps one array and not two."""
        return self.dropout is not None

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


def widen(
    graph: Graph, matches: list[Match], keys: Keys | None, takes_bare_sums: bool
) -> Iterator[Widened]:
    """For each norm in turn. No block reaches into a norm, or into an earlier block."""
    results = {match.result for match in matches}
    graph = graph.hiding(results)  # It also hides what is added to that set below.
    for match in matches:
        add, block, own_mask = _sum_before(graph, match), None, ""
        try:
            block = _with_dropout(graph, match, add, keys) if add and keys else None
        except Declined as reason:
            own_mask = str(reason)
        if keys and not block and not own_mask and _follows_a_dropout(graph, match.x):
            own_mask = "it is not followed directly by a sum of equal shapes, and the norm"
        if add and not block and takes_bare_sums and match.norm.rstd.is_centred:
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
    if _other_readers(graph, match, add) or add.outvars[0] in graph.outputs:
        return None  # jnp would have to make the sum in any case.
    term, branch = sorted(add.invars, key=lambda t: (not graph.scaling(t), _when(graph, t)))
    stream, alpha = graph.scaling(term) or (term, 1.0)
    block = Block(add, graph.copies(stream)[-1], graph.copies(branch)[-1], alpha)
    return block if _fits(graph, match, block) else None


def _with_dropout(graph: Graph, match: Match, add: JaxprEqn, keys: Keys) -> Block | None:
    """Raises Declined if a term is a dropout's result, but cannot be taken in."""
    refusals = []
    # If both terms have one, the later is the branch's and the earlier is the embedding's.
    earlier, later = sorted(add.invars, key=lambda term: _when(graph, term))
    for stream, branch in ((earlier, later), (later, earlier)):
        try:
            if dropout := dropouts.at(graph, branch):
                _check_readers(graph, dropout, add, stream, keys)
                return _around(graph, match, dropout, add, stream)
        except Declined as reason:
            refusals.append(reason)
    if refusals:
        raise refusals[0]
    return None


def _check_readers(graph: Graph, dropout: Dropout, add: JaxprEqn, stream: Atom, keys: Keys) -> None:
    if keys.is_shared(dropout.key):
        raise Declined("something else reads its key")
    steps = graph.between([dropout.branch, dropout.key], dropout.result)
    is_in_both_terms = graph.producer(stream) in steps
    if is_in_both_terms or dropout.draw not in graph.only_for(add, steps):
        raise Declined("something else reads its mask or its result")


def _around(graph: Graph, match: Match, dropout: Dropout, add: JaxprEqn, term: Atom) -> Block:
    """The block, whose stream is that term of the sum."""
    stream, alpha = graph.scaling(term) or (term, 1.0)
    if type_of(stream).dtype != type_of(term).dtype:  # The returned sum has the stream's dtype.
        stream, alpha = term, 1.0
    branch, bias = _without_bias(graph, dropout, add, term)
    end = graph.position[match.result]
    comes_early = any(graph.index[eqn] <= end for eqn in _other_readers(graph, match, add))
    block = Block(add, stream, graph.copies(branch)[-1], alpha, bias, dropout, comes_early)
    if match.feature_ndim > 1:
        raise Declined("the norm takes several axes")
    if not _fits(graph, match, block):
        raise Declined("one call could not have the shardings or settings of all its steps")
    if comes_early and making_parameters(graph, match) is None:
        raise Declined("the sum is read before the norm's scale is known")
    return block


def _other_readers(graph: Graph, match: Match, add: JaxprEqn) -> set[JaxprEqn]:
    """Those that would still read the sum once the norm is replaced."""
    (total,), last = add.outvars, graph.equations[graph.position[match.result]]
    steps = graph.between([total, *match.parameters.values()], match.result)
    return set(graph.readers(total)) - graph.only_for(last, steps)


def _without_bias(
    graph: Graph, dropout: Dropout, add: JaxprEqn, stream: Atom
) -> tuple[Atom, Atom | None]:
    """The branch and its bias."""
    biased = graph.source(dropout.branch)
    if biased and biased.primitive.name == "add" and is_plain(biased, Role.ADD):
        steps = graph.between([*biased.invars, dropout.key, stream], dropout.result)
        for branch, bias in (biased.invars, biased.invars[::-1]):
            is_whole, row = type_of(branch).shape == type_of(stream).shape, _row(graph, bias)
            if is_whole and row and biased in graph.only_for(add, steps):
                return branch, row
    return dropout.branch, None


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


def _fits(graph: Graph, match: Match, block: Block) -> bool:
    """Whether one call can have the context of each step, and give each result its type."""
    inputs = [*block.inputs.values(), *match.parameters.values()]
    last = graph.equations[graph.position[match.result]]
    arrays = block.stream, block.branch, match.result
    # A draw may have a mesh of its own, on which its bits do not depend.
    steps = (eqn for eqn in graph.between(inputs, block.total) if not _is_of_the_draw(eqn))
    return (
        block.total not in inputs  # On a single row, it may be the norm's scale or shift.
        and all(eqn.ctx == last.ctx for eqn in steps)
        and graph.donated.isdisjoint(variables(inputs))
        and all(_splits(array) == _splits(block.total) for array in arrays)
        and all(matching.has_our_type(each, inputs) for each in (block.total, match.result))
    )


def _is_of_the_draw(eqn: JaxprEqn) -> bool:
    return type_of(eqn.outvars[0]).dtype not in KERNEL_DTYPES


def _splits(atom: Atom) -> dict[int, object]:
    """On an Explicit mesh, how each axis that is split among devices is split."""
    return {axis: names for axis, names in enumerate(type_of(atom).sharding.spec) if names}


def making_parameters(graph: Graph, match: Match) -> list[JaxprEqn] | None:
    """The steps that make gamma and beta from the program's inputs, if they are few and plain."""
    steps = graph.making(match.parameters.values(), limit=16)
    return steps if steps is not None and all(map(may_be, steps)) else None


def _follows_a_dropout(graph: Graph, x: Var) -> bool:
    def producers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        name = eqn.primitive.name
        is_passed = name == "sharding_constraint" or (may_be(eqn) and name != "dot_general")
        return filter(None, map(graph.producer, eqn.invars if is_passed else ()))

    start = graph.producer(x)
    return start is not None and any(map(is_bernoulli, candidates.walk(start, producers)))
