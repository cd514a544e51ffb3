"""Decides whether a candidate is exactly a norm that we can run, and where that norm ends."""

import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jax_deepnorm import _api, _compat
from jax_deepnorm._backends import Implementation
from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import algebra, candidates
from jax_deepnorm._fuse.algebra import Factor, Kind
from jax_deepnorm._fuse.candidates import Candidate
from jax_deepnorm._fuse.graph import Atom, Graph, type_of, variables
from jax_deepnorm._fuse.reading import Reader

_NOT_EXACT = "its formula is not exactly a layer norm or an RMS norm"
_OTHER_TYPE = "its result is weakly typed, or is not sharded as its input is"
_READ_ELSEWHERE = (
    "something else reads its statistics. If that is a gradient, fuse first: grad(fuse(f))"
)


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

    def run(self, x: Array, *arrays: Array, implementation: Implementation | None) -> list[Array]:
        """Computes the result from the values of `inputs`."""
        placed = {
            name: _along(getattr(self.norm, name).axes, jnp.asarray(array), x.ndim)
            for name, array in zip(self.parameters, arrays, strict=True)
        }
        function = _api.layer_norm if self.norm.rstd.is_centred else _api.rms_norm
        y = function(
            x,
            placed.get("gamma"),
            placed.get("beta"),
            epsilon=float(self.norm.rstd.epsilon),
            dtype=type_of(self.result).dtype,
            feature_ndim=self.feature_ndim,
            implementation=implementation,
            forward_mode=True,
        )
        return [y]


def _along(axes: algebra.Axes, parameter: Array, ndim: int) -> Array:
    """The parameter, in a shape that broadcasts to x with its axes in those places."""
    places = [axis for axis in axes if axis is not None]
    unit_axes = tuple(i for i, axis in enumerate(axes) if axis is None)
    ordered = parameter.squeeze(unit_axes).transpose(np.argsort(places).tolist())
    first = min(places, default=ndim)
    return jnp.expand_dims(ordered, [a - first for a in range(first, ndim) if a not in places])


def match(graph: Graph, candidate: Candidate) -> tuple[Match | None, str]:
    """The norm, if it is one, and the reason for leaving it alone, if there is one."""
    dtype = type_of(candidate.root.outvars[0]).dtype
    if dtype not in KERNEL_DTYPES or type_of(candidate.summed).dtype not in KERNEL_DTYPES:
        return None, "the kernels take only float32, bfloat16 and float16"
    if not candidate.width:
        return None, "its width is symbolic or 0"
    reason = candidate.lacking or _NOT_EXACT
    for x in candidate.inputs:
        reader = Reader(graph, x, candidate.width)
        if found := _first_result(reader, candidate.root):
            if not (reason := _obstacle(reader, found)):
                return _extended(reader, found), ""
            if reason != _OTHER_TYPE:  # A cast of this x may still have the result's type.
                return found, reason
        elif _has_traced_epsilon(reader, candidate.root):
            reason = "its epsilon is traced. Make that a Python number"
    return None, reason


def _has_rstd(reader: Reader, eqn: JaxprEqn) -> bool:
    return len(eqn.outvars) == 1 and Kind.RSTD in algebra.kinds(reader.read(eqn.outvars[0]))


def _at(reader: Reader, result: Var) -> Match | None:
    norm = algebra.as_norm(reader.read(result), reader.x_factor)
    if norm is None or type_of(result).shape != type_of(reader.x).shape:
        return None
    present = {"gamma": norm.gamma, "beta": norm.beta}
    parameters = {name: reader.others[each.number] for name, each in present.items() if each}
    return Match(reader.x, result, norm, parameters)


def _first_result(reader: Reader, root: JaxprEqn) -> Match | None:
    """The first value after the root that is a whole norm."""

    def readers(eqn: JaxprEqn) -> Iterable[JaxprEqn]:
        return (each for each in reader.graph.readers(eqn.outvars[0]) if _has_rstd(reader, each))

    if not _has_rstd(reader, root):
        return None
    found = (_at(reader, eqn.outvars[0]) for eqn in candidates.walk(root, readers))
    return next(filter(None, found), None)


def _extended(reader: Reader, found: Match) -> Match:
    """Takes in the scale, the shift and the cast that follow, if nothing else reads the steps."""
    graph, var = reader.graph, found.result
    while len(graph.readers(var)) == 1 and not graph.is_output(var):
        (eqn,) = graph.readers(var)
        if eqn in graph.claimed or not _has_rstd(reader, eqn):
            break
        var = eqn.outvars[0]
        longer = _at(reader, var)
        if longer is None and eqn.primitive.name == "dot_general":
            continue  # An einsum's transpose is still to come.
        if longer is None or _obstacle(reader, longer):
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
        return "the axes that it normalises are not the last"
    limits = np.finfo(np.float32)
    if rstd.epsilon and not float(limits.tiny) <= rstd.epsilon <= float(limits.max):
        return "its epsilon is outside float32's range"
    if _statistics_are_read(reader, found):
        return _READ_ELSEWHERE
    if reader.graph.donated & variables(found.inputs):
        return "one of its inputs is donated, so the kernel could not read it later"
    return "" if _keeps_its_type(found) else _OTHER_TYPE


def _keeps_its_type(found: Match) -> bool:
    """Our result is strongly typed, is sharded as x is, and varies wherever an input does."""
    x, y = type_of(found.x), type_of(found.result)
    kinds = [_compat.manual_axes(type_of(atom)) for atom in found.inputs]
    if y.weak_type or any(kind.reduced or kind.unreduced for kind in kinds):
        return False
    varying = frozenset().union(*(kind.varying for kind in kinds))
    return bool(y.sharding.spec == x.sharding.spec) and _compat.manual_axes(y).varying == varying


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
        graph.is_output(var) or any(steps.isdisjoint(eqn.outvars) for eqn in graph.readers(var))
        for var in steps - {found.result}
    )


def _has_traced_epsilon(reader: Reader, root: JaxprEqn) -> bool:
    spread = reader.read(root.invars[0])
    others = (each for each in algebra.factors(spread) if each.kind is Kind.OTHER)
    return any(algebra.reciprocal_root(algebra.minus(spread, algebra.of(each))) for each in others)
