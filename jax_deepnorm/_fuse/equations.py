"""Making new equations, and dropping those that nothing needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from jax_deepnorm._fuse.atoms import Atom, variables


class _Macro(Primitive):
    """Evaluating its equation calls a Python function, so no traced program ever holds it."""

    multiple_results = True

    def bind(self, *arrays: object, function: Callable[..., object]) -> object:
        return function(*arrays)


_CALL, _ALIAS = _Macro("call_in_python"), _Macro("alias")


def calling(
    function: Callable[..., Sequence[object]],
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    like: JaxprEqn,
) -> JaxprEqn:
    """An equation that calls `function`, with the source line, scope and context of `like`."""
    return cast(JaxprEqn, like.replace(list(inputs), list(outputs), _CALL, {"function": function}))


def alias(atom: Atom, name: Var, like: JaxprEqn) -> JaxprEqn:
    return cast(JaxprEqn, like.replace([atom], [name], _ALIAS, {"function": lambda array: [array]}))


def renamed(atom: Atom, names: dict[Var, Atom]) -> Atom:
    return atom if isinstance(atom, Literal) else names.get(atom, atom)


def duplicates(equations: Iterable[JaxprEqn], names: dict[Var, Atom]) -> Iterator[JaxprEqn]:
    """They read the variables that `names` gives, and add their own new ones to it."""
    for eqn in equations:
        inputs = [renamed(atom, names) for atom in eqn.invars]
        outputs = [Var(var.aval) for var in eqn.outvars]
        names.update(zip(eqn.outvars, outputs, strict=True))
        yield eqn.replace(inputs, outputs)


def live(equations: Sequence[JaxprEqn], outputs: set[Var]) -> list[JaxprEqn]:
    """Those that an output or a side effect needs."""
    needed, found = set(outputs), []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed |= variables(eqn.invars)
            found.append(eqn)
    return found[::-1]
