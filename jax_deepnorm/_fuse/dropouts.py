"""Recognises a dropout whose mask our kernels may draw in its place."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_deepnorm._call import checks
from jax_deepnorm._fuse import bodies
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.primitives import Role, is_bernoulli, is_plain, may_be

TRACED_RATE = "its rate is traced. Make that a Python number"


class Declined(Exception):
    """Its message says why a dropout keeps its own mask."""


class Dropout(NamedTuple):
    branch: Atom  # What it is applied to.
    result: Atom
    draw: JaxprEqn  # Makes its mask.
    key: Atom
    key_axes: tuple[int, ...]  # Under `vmap`, the keys' axis for each leading axis of the mask.
    rate: float
    factor: float  # Of a kept element. It is 1 / (1 - rate), as the model has rounded that.


class _Parts(NamedTuple):
    """What has been found so far, on the way back from a dropout's result."""

    rest: Atom
    mask: Atom | None = None
    factor: float | None = None
    precision: float = 0  # Of the factor's dtype.
    fills_with_zero: bool = True


def at(graph: Graph, result: Atom) -> Dropout | None:
    """None if this is not a dropout's result at all."""
    parts = _Parts(result)
    while longer := _masked(graph, parts) or _scaled(graph, parts):
        parts = longer
    steps = [] if parts.mask is None else _drawing(graph, parts.mask)
    if not steps:
        return None
    *moves, draw = steps
    shapes = {type_of(eqn.outvars[0]).shape for eqn in steps} | {type_of(parts.rest).shape}
    if shapes != {type_of(result).shape} or any(eqn.primitive.name == "transpose" for eqn in moves):
        raise Declined("it has no draw of its own for each element")
    if not parts.fills_with_zero:
        raise Declined("it does not set the dropped elements to 0")
    if (keep := graph.constant(draw.invars[1])) is None or type_of(draw.invars[1]).shape:
        raise Declined(TRACED_RATE)
    rate, factor = 1 - float(keep), 1.0 if parts.factor is None else parts.factor
    if not math.isclose(factor * float(keep), 1, rel_tol=2 * parts.precision):
        raise Declined("it does not divide by the share that it keeps")
    try:
        checks.share_kept(checks.rate("rate", rate))
    except ValueError:
        raise Declined("its rate is too close to 1, or below 0") from None
    key = draw.invars[0]
    while (eqn := graph.producer(key)) and may_be(eqn, Role.PLACE):
        key = eqn.invars[0]
    return Dropout(parts.rest, result, draw, key, _key_axes(draw), rate, factor)


def _scaled(graph: Graph, parts: _Parts) -> _Parts | None:
    if parts.factor is not None or not (scaling := graph.scaling(parts.rest)):
        return None
    array, factor = scaling
    precision = float(jnp.finfo(type_of(array).dtype).eps)
    return parts._replace(rest=array, factor=factor, precision=precision)


def _masked(graph: Graph, parts: _Parts) -> _Parts | None:
    eqn = graph.source(parts.rest)
    if parts.mask is not None or eqn is None:
        return None
    if eqn.primitive.name == "select_n" and len(eqn.invars) == 3:
        mask, dropped, kept = eqn.invars
        return parts._replace(rest=kept, mask=mask, fills_with_zero=graph.constant(dropped) == 0)
    if eqn.primitive.name == "mul" and is_plain(eqn, Role.SCALE):
        for mask, rest in (eqn.invars, eqn.invars[::-1]):
            # As in `x * (mask / keep)`, the factor may be on the mask.
            found = _scaled(graph, parts._replace(rest=mask)) or parts._replace(rest=mask)
            if _drawing(graph, found.rest):
                return found._replace(rest=rest, mask=found.rest)
    return None


def _drawing(graph: Graph, mask: Atom) -> list[JaxprEqn]:
    """The steps from a mask back to its draw, or none if it is made in any other way."""
    steps = []
    while eqn := graph.producer(mask):
        steps.append(eqn)
        if is_bernoulli(eqn):
            return steps
        if not is_plain(eqn, Role.COPY | Role.CAST | Role.MOVE | Role.PLACE):
            break
        mask = eqn.invars[0]
    return []


def _key_axes(draw: JaxprEqn) -> tuple[int, ...]:
    """Random bits have their keys' axes first, but nested `vmap`s may then reorder them.

    Keys of [A, B] may give a mask of [B, A, D], and the result is then (1, 0).
    """
    ndim, examples = type_of(draw.outvars[0]).ndim, type_of(draw.invars[0]).ndim
    steps = list(_all_steps(draw))
    bits = [type_of(eqn.outvars[0]) for eqn in steps if eqn.primitive.name == "random_bits"]
    order = list(range(ndim))  # For each axis of the mask, that of the bits.
    if [each.ndim for each in bits] != [ndim]:
        raise Declined("its mask is drawn in an unusual way")
    for eqn in steps:
        if eqn.primitive.name == "transpose":  # Of the bits, or of the keys, which have fewer axes.
            permutation = eqn.params["permutation"]
            order = [order[axis] for axis in permutation] + order[len(permutation) :]
    if examples == ndim or order[examples:] != list(range(examples, ndim)):
        raise Declined("its keys are not for whole rows")
    return tuple(order[:examples])


def _all_steps(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    yield eqn
    for body in bodies.of(eqn):
        for each in bodies.closed(body).jaxpr.eqns:
            yield from _all_steps(each)
