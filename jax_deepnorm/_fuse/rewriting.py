"""Replaces the norms of a traced program, and of the programs inside it.

A rewritten program is only ever evaluated, because its new equations call Python functions (see
`graph.calling`). Evaluating it under a trace gives an ordinary program again.
"""

import functools
import re
import weakref
from collections.abc import Iterator, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from jax_deepnorm._backends import Implementation
from jax_deepnorm._call import unfused
from jax_deepnorm._fuse import candidates, matching
from jax_deepnorm._fuse.graph import Atom, Graph, calling, type_of
from jax_deepnorm._fuse.report import Entry
from jax_deepnorm._op.signatures import FORWARD
from jax_deepnorm._rules.primitives import PRIMITIVES

Program = ClosedJaxpr | Jaxpr  # A Jaxpr has no constants. From jax 0.12, the two are one class.

UNFUSED = "unfused() is in force"

# These primitives keep their bodies as traced programs, so a rewritten body must be traced again.
_TRACED_AGAIN = frozenset({"jit", "scan", "while", "cond", "checkpoint", "remat", "remat2"})
# These evaluate their bodies whenever they are evaluated themselves.
_EVALUATED = frozenset({"shard_map"})


class Rewritten:
    def __init__(self, program: Program | None, entries: Sequence[Entry]) -> None:
        self.changed = program  # None if nothing in it was replaced.
        self.entries = entries

    @functools.cached_property
    def traced_again(self) -> Program:
        """Kept, so that JAX finds a body that it has compiled before in its own caches."""
        assert self.changed is not None
        old = _closed(self.changed)
        new = jax.make_jaxpr(jaxpr_as_fun(old))(*old.in_avals)
        new = ClosedJaxpr(new.jaxpr.replace(debug_info=old.jaxpr.debug_info), new.consts)
        return new if isinstance(self.changed, ClosedJaxpr) else new.jaxpr


# JAX reuses a jitted function's program, so each layer of a model may have the very same one.
_CACHE: weakref.WeakKeyDictionary[Program, dict[Implementation | None, Rewritten]]
_CACHE = weakref.WeakKeyDictionary()


def evaluate(program: Program) -> list[object]:
    """A program that takes no arguments."""
    return list(jaxpr_as_fun(_closed(program))())


def rewrite(program: Program, implementation: Implementation | None) -> Rewritten:
    jaxpr = _closed(program).jaxpr
    graph = Graph(jaxpr)
    entries: list[Entry] = []
    new: dict[JaxprEqn, JaxprEqn] = {}
    for eqn in graph.equations:
        if eqn.primitive is PRIMITIVES[FORWARD]:
            kind = _kind(is_centred=eqn.params["op"].options.norm == "layer")
            entries.append(Entry(_source(eqn), kind, _type(eqn.invars[0]), was_ours=True))
        elif any(_bodies(eqn)):
            inner, changed = _with_bodies_rewritten(eqn, implementation)
            entries += inner
            if changed:
                new[eqn] = changed
        elif eqn not in graph.claimed and (candidate := candidates.at(graph, eqn)):
            found, reason = matching.match(graph, candidate)
            if not found and candidate.takes_all:
                continue
            if _is_in_unfused(eqn):
                reason = UNFUSED
            kind = _kind(found.norm.rstd.is_centred) if found else "norm"
            x = found.x if found else candidate.summed
            entries.append(Entry(_source(eqn), kind, _type(x), reason))
            if found and not reason:
                run = functools.partial(found.run, implementation=implementation)
                last = graph.equations[graph.position[found.result]]
                new[last] = calling(run, found.inputs, [found.result], like=eqn)
                graph.claim(found.inputs, found.result)
    if not new:
        return Rewritten(None, entries)
    jaxpr = jaxpr.replace(eqns=graph.rebuilt(new))
    is_closed = isinstance(program, ClosedJaxpr)
    return Rewritten(ClosedJaxpr(jaxpr, _closed(program).consts) if is_closed else jaxpr, entries)


def _closed(program: Program) -> ClosedJaxpr:
    return program if isinstance(program, ClosedJaxpr) else ClosedJaxpr(program, ())


def _bodies(eqn: JaxprEqn) -> Iterator[Program]:
    for value in eqn.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, ClosedJaxpr | Jaxpr):
                yield each


def _with_bodies_rewritten(
    eqn: JaxprEqn, implementation: Implementation | None
) -> tuple[list[Entry], JaxprEqn | None]:
    """The entries for its bodies' norms, and a new equation if any of those is replaced."""
    name, rewritten = eqn.primitive.name, {}
    entries: list[Entry] = []
    for body in _bodies(eqn):
        known = _CACHE.setdefault(body, {})
        if implementation not in known:
            known[implementation] = rewrite(body, implementation)
        entries += known[implementation].entries
        if known[implementation].changed is not None:
            rewritten[body] = known[implementation]
    if name not in _TRACED_AGAIN | _EVALUATED:
        place = name.removesuffix("_call")
        return [entry.left_alone(f"it is inside a {place}") for entry in entries], None
    if entries and _is_in_unfused(eqn):
        return [entry.left_alone(UNFUSED) for entry in entries], None
    if not rewritten:
        return entries, None

    def params() -> dict[str, object]:
        def swapped(value: object) -> object:
            if type(value) is tuple:
                return tuple(map(swapped, value))
            if not isinstance(value, ClosedJaxpr | Jaxpr) or value not in rewritten:
                return value
            return rewritten[value].changed if name in _EVALUATED else rewritten[value].traced_again

        return {key: swapped(value) for key, value in eqn.params.items()}

    if name in _EVALUATED:
        return entries, eqn.replace(params=params())

    # The bodies are traced when the equation is evaluated, and so under the right mesh.
    def bind(*arrays: object) -> Sequence[object]:
        results: Sequence[object] = eqn.primitive.bind(*arrays, **params())
        return results

    return entries, calling(bind, eqn.invars, eqn.outvars, like=eqn)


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
