"""The programs inside an equation, such as a loop's body, and how to put new ones there."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_deepnorm import _compat
from jax_deepnorm._compat import Program
from jax_deepnorm._fuse import primitives
from jax_deepnorm._fuse.atoms import Atom
from jax_deepnorm._fuse.equations import calling

_RUN_ONCE = frozenset({"jit", *_compat.CHECKPOINT_NAMES})
# These primitives keep their bodies as traced programs, so a rewritten body must be traced again.
_TRACED_AGAIN = _RUN_ONCE | {"scan", "while", "cond"}
# These evaluate their bodies whenever they are evaluated themselves.
_EVALUATED = frozenset({"shard_map"})
_CHECKPOINT_PARAMETERS = "jaxpr", "policy", "prevent_cse"


def closed(program: Program) -> ClosedJaxpr:
    return program if isinstance(program, ClosedJaxpr) else ClosedJaxpr(program, ())


def evaluate(program: Program, *arguments: object) -> list[object]:
    return list(jax.core.eval_jaxpr(closed(program).jaxpr, closed(program).consts, *arguments))


class NewBody:
    """A program whose new equations call Python functions, so that it can only be evaluated."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @functools.cached_property
    def traced_again(self) -> Program:
        """An ordinary program. It is kept, so that JAX finds it again in its own caches."""
        old = closed(self.program)
        new = jax.make_jaxpr(functools.partial(evaluate, old))(*old.in_avals)
        new = ClosedJaxpr(new.jaxpr.replace(debug_info=old.jaxpr.debug_info), new.consts)
        return new if isinstance(self.program, ClosedJaxpr) else new.jaxpr


def of(eqn: JaxprEqn) -> Iterator[Program]:
    return _programs_in(tuple(eqn.params.values()))


def _programs_in(value: object) -> Iterator[Program]:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        yield value
    elif isinstance(value, jax.stages.Traced):
        yield value.jaxpr
    elif isinstance(value, tuple):
        for each in value:
            yield from _programs_in(each)
    elif (parameters := _compat.hijax_parameters(value)) is not None:
        yield from _programs_in(tuple(parameters.values()))


def runs_once(eqn: JaxprEqn) -> bool:
    """Whether its results are simply those of its one body."""
    return _compat.primitive_of(eqn)[0] in _RUN_ONCE


def arguments(eqn: JaxprEqn, body: Program) -> dict[Var, Atom]:
    """The operand that each of the body's inputs starts as. Any others, as a cond's, come first."""
    operands = list(eqn.invars)
    if body is eqn.params.get("cond_jaxpr"):  # A while's condition lacks the body's constants.
        start = eqn.params["cond_nconsts"]
        del operands[start : start + eqn.params["body_nconsts"]]
    return dict(zip(reversed(closed(body).jaxpr.invars), reversed(operands), strict=False))


def unchanging(eqn: JaxprEqn, body: Program) -> list[Var]:
    """Those of the body's inputs that always are their operands, as a loop's carry is not."""
    inputs, name = closed(body).jaxpr.invars, _compat.primitive_of(eqn)[0]
    if name == "scan":
        return list(inputs[: _compat.scan_constants(eqn)])
    return list(inputs) if name != "while" and not out_of_reach(eqn) else []


def closed_over(program: Program) -> dict[Var, object]:
    """Its constants that are concrete floating-point scalars."""
    pairs = zip(closed(program).jaxpr.constvars, closed(program).consts, strict=False)
    return {var: value for var, value in pairs if _is_a_number(value)}


def _is_a_number(value: object) -> bool:
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array | np.ndarray):
        return False
    return not value.shape and jax.dtypes.issubdtype(value.dtype, np.floating)


def out_of_reach(eqn: JaxprEqn) -> str:
    """What this is called, if its bodies cannot be replaced, and otherwise ""."""
    name, parameters = _compat.primitive_of(eqn)
    if eqn.primitive.name in _TRACED_AGAIN | _EVALUATED:
        return ""
    if name == "checkpoint" and primitives.sets_only(parameters, _CHECKPOINT_PARAMETERS):
        return ""
    return name.removesuffix("_call")


def replaced(eqn: JaxprEqn, new: Mapping[Program, NewBody]) -> JaxprEqn:
    """The equation, with these new bodies."""
    name, parameters = eqn.primitive.name, _compat.primitive_of(eqn)[1]

    def swapped(value: object) -> object:
        if type(value) is tuple:
            return tuple(map(swapped, value))
        if not isinstance(value, ClosedJaxpr | Jaxpr) or value not in new:
            return value
        return new[value].program if name in _EVALUATED else new[value].traced_again

    def params() -> dict[str, object]:
        return {key: swapped(value) for key, value in parameters.items()}

    if name in _EVALUATED:
        return cast(JaxprEqn, eqn.replace(params=params()))

    # The bodies are traced when the equation is evaluated, and so under the right mesh.
    def bind(*arrays: object) -> Sequence[object]:
        results: Sequence[object] = eqn.primitive.bind(*arrays, **params())
        return results

    # Under JAX_REMAT3, a checkpoint is an object of a private class, so JAX must make the new one.
    def checkpoint(*arrays: object) -> Sequence[object]:
        (body,) = new.values()
        settings = {key: value for key, value in parameters.items() if key != "jaxpr"}
        run = functools.partial(evaluate, body.traced_again)
        return list(jax.checkpoint(run, **settings)(*arrays))  # type: ignore[arg-type]

    return calling(bind if name in _TRACED_AGAIN else checkpoint, eqn.invars, eqn.outvars, like=eqn)
