"""Replaces the norms of a traced program, and of the programs inside it.

Each level takes three steps: `matching` finds its norms, `blocks` widens them, and `emitting` makes
their replacements.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_deepnorm._backends import Implementation
from jax_deepnorm._compat import Program
from jax_deepnorm._fuse import blocks, bodies, emitting, entries, matching
from jax_deepnorm._fuse.bodies import NewBody
from jax_deepnorm._fuse.dropouts import TRACED_RATE
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.keys import Keys
from jax_deepnorm._fuse.report import Entry


class Request(NamedTuple):
    implementation: Implementation | None
    takes_bare_sums: bool  # A layer norm's sum is taken in even if it has no dropout.


class Rewritten(NamedTuple):
    body: NewBody | None  # None if nothing in it was replaced.
    entries: Sequence[Entry]


# JAX reuses a jitted function's program, so each layer of a model may have the very same one.
_CACHE: weakref.WeakKeyDictionary[Program, dict[Hashable, Rewritten]] = weakref.WeakKeyDictionary()


def rewrite(
    program: Program, request: Request, scalars: Mapping[Var, object], keys: Keys | None
) -> Rewritten:
    """`scalars` are inputs whose values are known. With no `keys`, dropouts are left alone."""
    jaxpr = bodies.closed(program).jaxpr
    graph = Graph(jaxpr, scalars)
    if keys:
        keys.follow(graph.equations)
    norms = {found.candidate.root: found for found in matching.find(graph)}
    matches = {
        root: found.match
        for root, found in norms.items()
        if found.match and not found.reason and not entries.is_in_unfused(root)
    }
    each_block = blocks.widen(graph, list(matches.values()), keys, request.takes_bare_sums)
    widened = dict(zip(matches, each_block, strict=True))

    listed: list[Entry] = []
    new: dict[JaxprEqn, Sequence[JaxprEqn]] = {}
    for root, match in matches.items():
        block = widened[root].block
        new |= emitting.replacements(graph, root, match, block, request.implementation)
    for eqn in graph.equations:
        if eqn in norms and not norms[eqn].match and entries.is_in_unfused(eqn):
            continue  # Our own functions' plain formulas are among these.
        if eqn in norms:
            here = [entries.of_found(norms[eqn], widened.get(eqn), request.implementation)]
        elif entry := entries.of_ours(eqn):
            here = [entry]
        else:
            here, changed = _with_bodies_rewritten(eqn, request, graph, keys)
            new |= {eqn: [changed]} if changed else {}
        listed += (entries.seen_from(eqn, entry) for entry in here)
    if not new:
        return Rewritten(None, listed)
    jaxpr = jaxpr.replace(eqns=graph.rebuilt(new))
    is_closed = isinstance(program, ClosedJaxpr)
    rewritten = ClosedJaxpr(jaxpr, bodies.closed(program).consts) if is_closed else jaxpr
    return Rewritten(NewBody(rewritten), listed)


def _with_bodies_rewritten(
    eqn: JaxprEqn, request: Request, graph: Graph, keys: Keys | None
) -> tuple[list[Entry], JaxprEqn | None]:
    """The entries for its bodies' norms, and a new equation if any of those is replaced."""
    found = [(body, _rewrite_body(eqn, body, request, graph, keys)) for body in bodies.of(eqn)]
    listed = [entry for _, rewritten in found for entry in rewritten.entries]
    new = {body: rewritten.body for body, rewritten in found if rewritten.body}
    if not new or entries.is_in_unfused(eqn):
        return listed, None
    if place := bodies.out_of_reach(eqn):
        return [entry.left_alone(f"it is inside a {place}") for entry in listed], None
    return listed, bodies.replaced(eqn, new)


def _rewrite_body(
    eqn: JaxprEqn, body: Program, request: Request, graph: Graph, keys: Keys | None
) -> Rewritten:
    arguments = bodies.arguments(eqn, body)
    its_keys = keys.inside(eqn, body) if keys else None
    shared = its_keys.which_are_shared(body) if its_keys else None

    def knowing(scalars: Mapping[Var, object]) -> Rewritten:
        known, case = _CACHE.setdefault(body, {}), (request, shared, tuple(scalars.items()))
        if case not in known:
            known[case] = rewrite(body, request, {**bodies.closed_over(body), **scalars}, its_keys)
        return known[case]

    found = knowing({})
    # A body that knows its operands is compiled again for each new value, so that is a last resort.
    if not any(
        e.reason == matching.TRACED_EPSILON or e.own_mask == TRACED_RATE for e in found.entries
    ):
        return found
    numbers = {var: graph.constant(arguments[var]) for var in bodies.unchanging(eqn, body)}
    return knowing({var: number for var, number in numbers.items() if number is not None})
