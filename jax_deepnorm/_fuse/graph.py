"""One level of a traced program, as a graph that the matcher can walk in both directions.

Parts of a norm often sit in small functions that JAX jits, such as `jnp.var` and `jnp.where`. The
graph shows the equations of those in place of their calls, and `Graph.rebuilt` puts back each call
that no norm was taken from.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Self, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import primitives
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.primitives import Role


class _Macro(Primitive):
    """Evaluating its equation calls a Python function, so no traced program ever holds it."""

    multiple_results = True

    def bind(self, *arrays: object, function: Callable[..., object]) -> object:
        return function(*arrays)


_CALL, _ALIAS = _Macro("call_in_python"), _Macro("alias")

_MOST_IN_A_HELPER = 64  # Equations.

_JIT_PARAMETERS = frozenset(
    {"jaxpr", "name", "inline", "keep_unused", "ctx_mesh", "compiler_options_kvs"}
    | {"in_shardings", "out_shardings", "in_layouts", "out_layouts", "donated_invars"}
)


def is_exact_copy(eqn: JaxprEqn) -> bool:
    """Whether it gives its operand's very values, in one of the kernels' dtypes as that has."""
    if not primitives.is_plain(eqn, Role.COPY | Role.CAST):
        return False
    before, after = type_of(eqn.invars[0]).dtype, type_of(eqn.outvars[0]).dtype
    return before in KERNEL_DTYPES and after in (before, np.float32)


def _number(value: object, like: Atom) -> np.generic | None:
    """In that array's dtype, unless XLA might make something else of it than NumPy does."""
    dtype = type_of(like).dtype
    if not any(jax.dtypes.issubdtype(dtype, kind) for kind in (np.floating, np.integer, np.bool_)):
        return None
    with np.errstate(all="ignore"):
        number = cast(np.generic, np.asarray(value).astype(dtype)[()])
    if jax.dtypes.issubdtype(dtype, np.floating):
        is_subnormal = 0 < abs(float(number)) < float(np.finfo(np.float32).tiny)
        return None if is_subnormal else number
    return number if number == value else None


def calling(
    function: Callable[..., Sequence[object]],
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    like: JaxprEqn,
) -> JaxprEqn:
    """An equation that calls `function`, with the source line, scope and context of `like`."""
    return cast(JaxprEqn, like.replace(list(inputs), list(outputs), _CALL, {"function": function}))


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._outputs = variables(jaxpr.outvars)
        self._parts = [(eqn, _opened(eqn)) for eqn in jaxpr.eqns]
        self.equations = _live([each for _, part in self._parts for each in part], self._outputs)
        self.position = {var: i for i, eqn in enumerate(self.equations) for var in eqn.outvars}
        self._readers: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        self._constants: dict[Var, np.generic] = {}
        self._hidden: Container[Var] = ()
        self.donated: set[Var] = set()
        for eqn in self.equations:
            for var in variables(eqn.invars):
                self._readers[var].append(eqn)
            self.donated |= variables(
                itertools.compress(eqn.invars, eqn.params.get("donated_invars", ()))
            )
            self._fold(eqn)

    def producer(self, atom: Atom) -> JaxprEqn | None:
        if isinstance(atom, Literal) or atom not in self.position or atom in self._hidden:
            return None
        return self.equations[self.position[atom]]

    def readers(self, var: Var) -> Sequence[JaxprEqn]:
        return self._readers.get(var, ())

    def is_output(self, var: Var) -> bool:
        return var in self._outputs

    def hiding(self, results: Container[Var]) -> Self:
        """A view in which nothing is known of where these values come from."""
        view = copy.copy(self)
        view._hidden = results
        return view

    def between(self, inputs: Iterable[Atom], result: Var) -> set[JaxprEqn]:
        """The equations that make the result from these inputs and from constants."""
        found, waiting, stops = set(), {result}, variables(inputs)
        while waiting:
            var = waiting.pop()
            eqn = None if var in stops or var in self._constants else self.producer(var)
            if eqn and eqn not in found:
                found.add(eqn)
                waiting |= variables(eqn.invars)
        return found

    def copies(self, atom: Atom) -> list[Atom]:
        """The value, the one that it is an exact copy of, and so on."""
        found = [atom]
        while (eqn := self.producer(found[-1])) and is_exact_copy(eqn):
            found.append(eqn.invars[0])
        return found

    def constant(self, atom: Atom) -> np.generic | None:
        """The number that every element has, if that is known."""
        if not isinstance(atom, Literal):
            return self._constants.get(atom)
        return None if type_of(atom).shape else _number(atom.val, like=atom)

    def _fold(self, eqn: JaxprEqn) -> None:
        if (rule := primitives.rule_for(eqn)) and rule.fold:
            values, (var,) = list(map(self.constant, eqn.invars)), eqn.outvars
            if all(value is not None for value in values):
                with np.errstate(all="ignore"):
                    if (number := _number(rule.fold(*values), like=var)) is not None:
                        self._constants[var] = number

    def rebuilt(self, new: Mapping[JaxprEqn, JaxprEqn]) -> list[JaxprEqn]:
        """The program's equations with some replaced, and without those that are then unused."""
        flat = _live([new.get(eqn, eqn) for eqn in self.equations], self._outputs)
        kept, read = set(flat), variables(a for eqn in new.values() for a in eqn.invars)
        dropped = set(self.equations) - kept
        equations = []
        for eqn, part in self._parts:
            inner = {var for each in part for var in each.outvars} - set(eqn.outvars)
            if dropped.isdisjoint(part) and read.isdisjoint(inner):
                equations.append(eqn)
            else:
                equations += [new.get(each, each) for each in part]
        return _live(equations, self._outputs)


def _live(equations: Sequence[JaxprEqn], outputs: set[Var]) -> list[JaxprEqn]:
    """Those that an output or a side effect needs."""
    needed, found = set(outputs), []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed |= variables(eqn.invars)
            found.append(eqn)
    return found[::-1]


def _is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether it is a jit with no settings of its own, and no context that its body lacks."""
    if eqn.primitive.name != "jit" or not primitives.sets_only(eqn.params, _JIT_PARAMETERS):
        return False
    params, body = eqn.params, eqn.params["jaxpr"]
    shardings = *params["in_shardings"], *params["out_shardings"]
    settings = *params["in_layouts"], *params["out_layouts"], *params["donated_invars"]
    has_settings = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    if has_settings or any(settings) or params["compiler_options_kvs"] or body.consts:
        return False
    return all(each.ctx == eqn.ctx for each in body.eqns)


def _steps(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations that this runs. Any jit that is not plain is one step."""
    if _is_plain_jit(eqn):
        return itertools.chain.from_iterable(map(_steps, eqn.params["jaxpr"].eqns))
    return iter([eqn])


def _opened(eqn: JaxprEqn) -> list[JaxprEqn]:
    if eqn.primitive.name == "pvary" and len(eqn.outvars) > 1:  # As jax 0.8.1 writes it.
        return [eqn.replace([a], [b]) for a, b in zip(eqn.invars, eqn.outvars, strict=True)]
    if eqn.primitive.name == "jit":
        steps = list(itertools.islice(_steps(eqn), _MOST_IN_A_HELPER + 1))
        if len(steps) <= _MOST_IN_A_HELPER and all(map(primitives.may_be, steps)):
            return list(_body_of(eqn))
    return [eqn]


def _body_of(call: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of a jitted function, with new variables, since it may be called again."""
    body, source = call.params["jaxpr"].jaxpr, call.source_info
    scope = source.name_stack.extend(f"jit({call.params['name']})")
    renamed: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))

    def outer(atom: Atom) -> Atom:
        return atom if isinstance(atom, Literal) else renamed[atom]

    for eqn in body.eqns:
        outputs = [Var(var.aval) for var in eqn.outvars]
        place = source.replace(name_stack=scope + eqn.source_info.name_stack)
        opened = eqn.replace(list(map(outer, eqn.invars)), outputs, source_info=place)
        renamed.update(zip(eqn.outvars, outputs, strict=True))
        yield from _opened(opened)
    for result, var in zip(body.outvars, call.outvars, strict=True):
        yield call.replace([outer(result)], [var], _ALIAS, {"function": lambda array: [array]})
