"""One level of a traced program, as a graph that the matcher can walk in both directions.

Parts of a norm often sit in small functions that JAX jits, such as `jnp.var` and `jnp.where`. The
graph shows the equations of those in place of their calls, and `Graph.rebuilt` puts back each call
that no norm was taken from.
"""

import collections
import copy
import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Self, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import equations, opening, primitives
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.primitives import Role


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


class Graph:
    def __init__(self, jaxpr: Jaxpr, scalars: Mapping[Var, object]) -> None:
        """`scalars` has the values of those inputs that are known."""
        self.outputs = variables(jaxpr.outvars)
        self._parts = [(eqn, opening.opened(eqn)) for eqn in jaxpr.eqns]
        flat = [each for _, part in self._parts for each in part]
        self.equations = equations.live(flat, self.outputs)
        self.index = {eqn: i for i, eqn in enumerate(self.equations)}
        self.position = {var: i for eqn, i in self.index.items() for var in eqn.outvars}
        self._readers: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        numbers = {var: _number(value, like=var) for var, value in scalars.items()}
        self._constants = {var: number for var, number in numbers.items() if number is not None}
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

    def hiding(self, results: Container[Var]) -> Self:
        """A view in which nothing is known of where these values come from."""
        view = copy.copy(self)
        view._hidden = results
        return view

    def between(self, inputs: Iterable[Atom], result: Atom) -> set[JaxprEqn]:
        """The equations that make the result from these inputs and from constants."""
        found, waiting, stops = set(), variables([result]), variables(inputs)
        while waiting:
            var = waiting.pop()
            if var in self.position and var not in stops and var not in self._constants:
                stops.add(var)
                found.add(eqn := self.equations[self.position[var]])
                waiting |= variables(eqn.invars)
        return found

    def only_for(self, last: JaxprEqn, steps: Iterable[JaxprEqn]) -> set[JaxprEqn]:
        """`last`, and those of the steps that nothing else needs."""
        found = {last}
        for eqn in sorted(steps, key=self.index.__getitem__, reverse=True):
            readers = (reader for var in eqn.outvars for reader in self.readers(var))
            if self.outputs.isdisjoint(eqn.outvars) and found.issuperset(readers):
                found.add(eqn)
        return found

    def making(self, atoms: Iterable[Atom], limit: int) -> list[JaxprEqn] | None:
        """In order, all that it takes to make these from the inputs, unless that is too much."""
        found: set[int] = set()
        waiting = variables(atoms)
        while waiting and len(found) <= limit:
            if (index := self.position.get(waiting.pop())) is not None and index not in found:
                found.add(index)
                waiting |= variables(self.equations[index].invars)
        return [self.equations[index] for index in sorted(found)] if len(found) <= limit else None

    def copies(self, atom: Atom) -> list[Atom]:
        """The value, the one that it is an exact copy of, and so on."""
        found = [atom]
        while (eqn := self.producer(found[-1])) and is_exact_copy(eqn):
            found.append(eqn.invars[0])
        return found

    def source(self, atom: Atom) -> JaxprEqn | None:
        """What computes the value, before any copies."""
        return self.producer(self.copies(atom)[-1])

    def scaling(self, atom: Atom) -> tuple[Atom, float] | None:
        """The array and the factor, if this is an array times or over a constant."""
        eqn = self.source(atom)
        if eqn is None or eqn.primitive.name not in ("mul", "div") or not primitives.rule_for(eqn):
            return None
        is_product = eqn.primitive.name == "mul"
        for array, other in (eqn.invars, eqn.invars[::-1]) if is_product else [eqn.invars]:
            number, is_whole = self.constant(other), type_of(array).shape == type_of(atom).shape
            if number and np.isfinite(number) and is_whole and isinstance(array, Var):
                return array, float(number) if is_product else 1 / float(number)
        return None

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

    def rebuilt(self, new: Mapping[JaxprEqn, Sequence[JaxprEqn]]) -> list[JaxprEqn]:
        """The program's equations with some replaced, and without those that are then unused."""

        def replaced(old: Iterable[JaxprEqn]) -> list[JaxprEqn]:
            return [each for eqn in old for each in new.get(eqn, [eqn])]

        kept = equations.live(replaced(self.equations), self.outputs)
        dropped = set(self.equations).difference(kept)
        read = variables(atom for eqn in replaced(new) for atom in eqn.invars)
        has_moved = not all(new.values())  # A block's sum is now made elsewhere, or not at all.
        found = []
        for eqn, part in self._parts:
            inner = {var for each in part for var in each.outvars} - set(eqn.outvars)
            is_untouched = dropped.isdisjoint(part) and read.isdisjoint(inner)
            if is_untouched and has_moved:  # No call may still take an operand that it ignores.
                live = (each for each in part if each in self.index)
                is_untouched = variables(eqn.invars) <= variables(a for e in live for a in e.invars)
            found += [eqn] if is_untouched else replaced(part)
        return equations.live(found, self.outputs)
