"""Reads the values of a program as polynomials in one array, x."""

from fractions import Fraction

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import algebra, primitives
from jax_deepnorm._fuse.algebra import ONE, Factor, Kind, Polynomial
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.graph import Graph, is_exact_copy
from jax_deepnorm._fuse.primitives import Role

# No norm needs more than these, and they keep the work for each norm bounded.
_MOST_TERMS, _MOST_POWER, _MOST_DEPTH, _MOST_VALUES = 8, 2, 48, 256


def _own_axes(atom: Atom) -> algebra.Axes:
    return tuple(None if size == 1 else axis for axis, size in enumerate(type_of(atom).shape))


class Reader:
    def __init__(self, graph: Graph, x: Var, root: JaxprEqn, width: int) -> None:
        """`root` takes the norm's square root, and its means should take `width` elements."""
        self.graph, self.x, self.root, self._width = graph, x, root, width
        self.x_factor = Factor(Kind.X, _own_axes(x))
        self.others: list[Atom] = []  # By their factors' numbers.
        self._known: dict[Var, Polynomial] = {x: algebra.of(self.x_factor)}

    def read(self, atom: Atom, depth: int = 0) -> Polynomial:
        value = self.graph.constant(atom)
        if value is not None and np.isfinite(value):
            return algebra.constant(Fraction(float(value)))
        if isinstance(atom, Literal):
            return self._other(atom)
        if atom not in self._known:
            eqn = self.graph.producer(atom)
            may_go_on = depth < _MOST_DEPTH and len(self._known) < _MOST_VALUES
            found = self._apply(eqn, depth) if eqn and may_go_on else None
            self._known[atom] = self._other(atom) if found is None else found
        return self._known[atom]

    def _other(self, atom: Atom) -> Polynomial:
        self.others.append(atom)
        return algebra.of(Factor(Kind.OTHER, _own_axes(atom), number=len(self.others) - 1))

    def _apply(self, eqn: JaxprEqn, depth: int) -> Polynomial | None:
        name, result, rule = eqn.primitive.name, eqn.outvars[0], primitives.rule_for(eqn)
        # The kernel's call can have only one context, such as a `set_xla_metadata`.
        if rule is None or eqn.ctx != self.root.ctx:
            return None
        if name == "select_n" and (which := self.graph.constant(eqn.invars[0])) is not None:
            cases = dict(enumerate(eqn.invars[1:]))  # `jnp.var` selects so.
            return self.read(cases[which.item()], depth + 1) if which.item() in cases else None
        if rule.read is None:
            return None
        # A cast between two of the kernels' dtypes only rounds. Any other may do more.
        arrays = [atom for atom in eqn.invars if self.graph.constant(atom) is None]
        if not arrays or not all(
            type_of(atom).dtype in KERNEL_DTYPES for atom in (*arrays, result)
        ):
            return None
        # A scale is read through steps that keep its values, so that the kernel gets it small.
        keeps_values = Role.MOVE in rule.role or is_exact_copy(eqn)
        if not keeps_values and self.graph.position[result] < self.graph.position.get(self.x, 0):
            return None  # It comes before x, so it cannot depend on x.
        operands = [self.read(atom, depth + 1) for atom in eqn.invars]
        given = set().union(*map(algebra.factors, operands))
        if not keeps_values and all(factor.kind is Kind.OTHER for factor in given):
            return None
        if name in ("mul", "div"):
            operands = list(map(self._unrounded, eqn.invars, operands))
        found = rule.read(eqn, *operands)
        if found is None or len(found) > _MOST_TERMS:
            return None
        if any(abs(power) > _MOST_POWER for term in found for _, power in term):
            return None
        # The model adds a number to x for its accuracy, so that must not cancel against the mean.
        if ONE in found and algebra.of(self.x_factor).keys() <= found.keys():
            return None
        # An array that cancels, as in `0 * a`, would still pass on its inf or NaN.
        return found if _numbers(given) == _numbers(algebra.factors(found)) else None

    def _unrounded(self, atom: Atom, polynomial: Polynomial) -> Polynomial:
        """A constant that is the width or its reciprocal, rounded to its dtype, stands for that."""
        if polynomial.keys() == {ONE}:
            for exact in (Fraction(self._width), Fraction(1, self._width)):
                with np.errstate(over="ignore"):
                    if self.graph.constant(atom) == type_of(atom).dtype.type(float(exact)):
                        return algebra.constant(exact)
        return polynomial


def _numbers(factors: set[Factor]) -> set[int]:
    return {factor.number for factor in factors if factor.kind is Kind.OTHER}
