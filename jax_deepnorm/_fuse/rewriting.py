"""Replaces the norms of a traced program, and of the programs inside it."""

import dataclasses
import re
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_deepnorm._backends import Implementation
from jax_deepnorm._call import unfused
from jax_deepnorm._fuse import bodies, emitting, matching
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.bodies import NewBody, Program
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.report import DIFFERENTIATED, UNFUSED, Entry
from jax_deepnorm._op.signatures import FORWARD
from jax_deepnorm._rules.primitives import PRIMITIVES


class Rewritten(NamedTuple):
    body: NewBody | None  # None if nothing in it was replaced.
    entries: Sequence[Entry]


# JAX reuses a jitted function's program, so each layer of a model may have the very same one.
_CACHE: weakref.WeakKeyDictionary[Program, dict[Implementation | None, Rewritten]]
_CACHE = weakref.WeakKeyDictionary()


def rewrite(program: Program, implementation: Implementation | None) -> Rewritten:
    jaxpr = bodies.closed(program).jaxpr
    graph = Graph(jaxpr)
    norms = {found.candidate.root: found for found in matching.find(graph)}
    entries: list[Entry] = []
    new: dict[JaxprEqn, JaxprEqn] = {}
    for eqn in graph.equations:
        if eqn.primitive is PRIMITIVES[FORWARD]:
            kind = _kind(is_centred=eqn.params["op"].options.norm == "layer")
            here = [Entry(_source(eqn), kind, _type(eqn.invars[0]), was_ours=True)]
        elif eqn in norms and not norms[eqn].match and _is_in_unfused(eqn):
            here = []  # Our own functions' plain formulas are among these.
        elif eqn in norms:
            candidate, match, reason = norms[eqn]
            kind = _kind(match.norm.rstd.is_centred) if match else "norm"
            here = [
                Entry(_source(eqn), kind, _type(match.x if match else candidate.summed), reason)
            ]
            if match and not reason and not _is_in_unfused(eqn):
                last = graph.equations[graph.position[match.result]]
                new[last] = emitting.replacement(match, eqn, implementation)
        else:
            here, changed = _with_bodies_rewritten(eqn, implementation)
            if changed:
                new[eqn] = changed
        entries += (_seen_from(eqn, entry) for entry in here)
    if not new:
        return Rewritten(None, entries)
    jaxpr = jaxpr.replace(eqns=graph.rebuilt(new))
    is_closed = isinstance(program, ClosedJaxpr)
    rewritten = ClosedJaxpr(jaxpr, bodies.closed(program).consts) if is_closed else jaxpr
    return Rewritten(NewBody(rewritten), entries)


def _with_bodies_rewritten(
    eqn: JaxprEqn, implementation: Implementation | None
) -> tuple[list[Entry], JaxprEqn | None]:
    """The entries for its bodies' norms, and a new equation if any of those is replaced."""
    entries: list[Entry] = []
    new: dict[Program, NewBody] = {}
    for body in bodies.of(eqn):
        known = _CACHE.setdefault(body, {})
        if implementation not in known:
            known[implementation] = rewrite(body, implementation)
        new_body, inner = known[implementation]
        entries += inner
        if new_body:
            new[body] = new_body
    if not new or _is_in_unfused(eqn):
        return entries, None
    if place := bodies.out_of_reach(eqn):
        return [entry.left_alone(f"it is inside a {place}") for entry in entries], None
    return entries, bodies.replaced(eqn, new)


def _seen_from(eqn: JaxprEqn, entry: Entry) -> Entry:
    """The entry for a norm at or inside this equation, with what the equation's scope tells."""
    if _is_in_unfused(eqn):
        return entry.left_alone(UNFUSED)
    # A gradient reads a norm's statistics, and may have no use for its last steps.
    is_taken_apart = entry.reason in (matching.READ_ELSEWHERE, matching.NOT_EXACT)
    if is_taken_apart and "jvp(" in str(eqn.source_info.name_stack):
        return dataclasses.replace(entry, reason=DIFFERENTIATED)
    return entry


def _is_in_unfused(eqn: JaxprEqn) -> bool:
    return unfused.SCOPE in str(eqn.source_info.name_stack)


def _kind(is_centred: bool) -> str:
    return "layer norm" if is_centred else "RMS norm"


def _source(eqn: JaxprEqn) -> str:
    """The innermost line that is not in JAX, nor in Keras's wrappers of jnp."""
    lines = source_info_util.summarize(eqn.source_info, num_frames=6).splitlines()
    own = [line for line in lines if not re.search(r"keras.src.(backend|ops)\b", line)]
    return "".join((own or lines)[-1:])


def _type(atom: Atom) -> str:
    return f"{type_of(atom).dtype}[{','.join(map(str, type_of(atom).shape))}]"
