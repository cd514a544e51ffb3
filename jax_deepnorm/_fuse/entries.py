"""Describes each norm of a traced program for the report."""

import dataclasses
import re

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_deepnorm import _backends
from jax_deepnorm._call import unfused
from jax_deepnorm._fuse import candidates, matching
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.blocks import Widened
from jax_deepnorm._fuse.report import DIFFERENTIATED, UNFUSED, Entry
from jax_deepnorm._op.signatures import FORWARD
from jax_deepnorm._rules import meshes
from jax_deepnorm._rules.primitives import PRIMITIVES


def of_found(found: matching.Found, widened: Widened | None, implementation: str | None) -> Entry:
    candidate, match, reason = found
    source = _source(candidate.root)
    if match is None:
        kind = "group norm" if reason == matching.GROUP_NORM else "norm"
        return Entry(source, kind, _type(candidate.summed), reason)
    block, own_mask = widened or Widened()
    split_rows = meshes.splits_rows(type_of(match.x), match.feature_ndim)
    return Entry(
        source,
        _kind(match.norm.rstd.is_centred),
        _type(match.x),
        reason,
        parts=block.parts if block else (),
        own_mask=own_mask,
        implementation=_backends.resolve(implementation, np.dtype(np.float32), split_rows),
    )


def of_ours(eqn: JaxprEqn) -> Entry | None:
    if eqn.primitive is not PRIMITIVES[FORWARD]:
        return None
    op = eqn.params["op"]
    parts = {"sum": op.has_branch, "bias": op.uses("branch_bias"), "dropout": op.uses("row_key")}
    return Entry(
        _source(eqn),
        _kind(is_centred=op.options.norm == "layer"),
        _type(eqn.invars[0]),
        parts=tuple(name for name, is_present in parts.items() if is_present),
        implementation=op.options.implementation,
        was_ours=True,
    )


def seen_from(eqn: JaxprEqn, entry: Entry) -> Entry:
    """The entry for a norm at or inside this equation, with what the equation's scope tells."""
    entry = dataclasses.replace(entry, name="/".join(filter(None, [*_scopes(eqn), entry.name])))
    if is_in_unfused(eqn):
        return entry.left_alone(UNFUSED)
    # A gradient reads a norm's statistics, and may have no use for its last steps.
    is_taken_apart = entry.reason in (matching.READ_ELSEWHERE, matching.NOT_EXACT)
    if is_taken_apart and candidates.is_differentiated(eqn):
        return dataclasses.replace(entry, reason=DIFFERENTIATED)
    return entry


def is_in_unfused(eqn: JaxprEqn) -> bool:
    return unfused.SCOPE in str(eqn.source_info.name_stack)


def _scopes(eqn: JaxprEqn) -> list[str]:
    """Those that the model has named, without the transforms and the jits between them."""
    named = (
        each.name for each in eqn.source_info.name_stack.stack if type(each).__name__ == "Scope"
    )
    return [name for name in named if not name.startswith("jit(")]


def _kind(is_centred: bool) -> str:
    return "layer norm" if is_centred else "RMS norm"


def _source(eqn: JaxprEqn) -> str:
    """The innermost line that is not in JAX, nor in Keras's wrappers of jnp."""
    lines = source_info_util.summarize(eqn.source_info, num_frames=6).splitlines()
    own = [line for line in lines if not re.search(r"keras.src.(backend|ops)\b", line)]
    return "".join((own or lines)[-1:])


def _type(atom: Atom) -> str:
    return f"{type_of(atom).dtype}[{','.join(map(str, type_of(atom).shape))}]"
