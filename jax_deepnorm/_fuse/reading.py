"""Reads the values of a program as polynomials in one array, x. Each primitive has one rule.

A rule may always give up. Its result then counts as an array of which nothing is known, which is
never wrong. So each rule states only the cases in which it is exact.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_deepnorm._call.checks import KERNEL_DTYPES
from jax_deepnorm._fuse import algebra
from jax_deepnorm._fuse.algebra import ONE, Factor, Kind, Polynomial
from jax_deepnorm._fuse.graph import IDENTITIES, MOVES, Atom, Graph, type_of

# No norm needs more than these, and they keep the work for each norm bounded.
_MOST_TERMS, _MOST_POWER, _MOST_DEPTH, _MOST_VALUES = 8, 2, 48, 256


def _own_axes(atom: Atom) -> algebra.Axes:
    return tuple(None if size == 1 else axis for axis, size in enumerate(type_of(atom).shape))


class Reader:
    def __init__(self, graph: Graph, x: Var, width: int) -> None:
        """`width` is the number of elements that the means are expected to take."""
        self.graph, self.x, self._width = graph, x, width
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
        name, result = eqn.primitive.name, eqn.outvars[0]
        if name == "select_n" and (which := self.graph.constant(eqn.invars[0])) is not None:
            cases = dict(enumerate(eqn.invars[1:]))  # `jnp.var` selects so.
            return self.read(cases[which.item()], depth + 1) if which.item() in cases else None
        if name not in _RULES:
            return None
        # A cast between two of the kernels' dtypes only rounds. Any other may do more.
        arrays = [atom for atom in eqn.invars if self.graph.constant(atom) is None]
        if not arrays or not all(
            type_of(atom).dtype in KERNEL_DTYPES for atom in (*arrays, result)
        ):
            return None
        # A scale is read through steps that keep its values, so that the kernel gets it small.
        keeps_values = name in IDENTITIES | MOVES or (
            name == "convert_element_type" and type_of(result).dtype == np.float32
        )
        if not keeps_values and self.graph.position[result] < self.graph.position.get(self.x, 0):
            return None  # It comes before x, so it cannot depend on x.
        operands = [self.read(atom, depth + 1) for atom in eqn.invars]
        given = set().union(*map(algebra.factors, operands))
        if not keeps_values and all(factor.kind is Kind.OTHER for factor in given):
            return None
        if name in ("mul", "div"):
            operands = list(map(self._unrounded, eqn.invars, operands))
        found = _RULES[name](eqn, *operands)
        if found is None or len(found) > _MOST_TERMS:
            return None
        if any(abs(power) > _MOST_POWER for term in found for _, power in term):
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


def _reshaped(eqn: JaxprEqn, a: Polynomial) -> Polynomial | None:
    """Only axes of size 1 may come and go."""
    before, after = (
        [(axis, size) for axis, size in enumerate(type_of(atom).shape) if size != 1]
        for atom in (eqn.invars[0], eqn.outvars[0])
    )
    is_permuted = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if is_permuted or [size for _, size in before] != [size for _, size in after]:
        return None
    places = {old: new for (old, _), (new, _) in zip(before, after, strict=True)}
    return algebra.moved(a, places.__getitem__)


def _summed(eqn: JaxprEqn, a: Polynomial) -> Polynomial | None:
    axes, shape = tuple(eqn.params["axes"]), type_of(eqn.invars[0]).shape
    count, mean = math.prod(shape[axis] for axis in axes), algebra.mean(a, axes)
    if mean is None or not isinstance(count, int):
        return None
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    return algebra.times(algebra.moved(mean, kept.index), algebra.constant(count))


def _outer_product(eqn: JaxprEqn, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """An einsum that sums nothing. Its result has the shared axes, then a's others, then b's."""
    (summed, _), (shared_a, shared_b) = eqn.params["dimension_numbers"]
    if summed:
        return None
    own_a, own_b = (
        [axis for axis in range(type_of(atom).ndim) if axis not in shared]
        for atom, shared in zip(eqn.invars, (shared_a, shared_b), strict=True)
    )
    places_a, places_b = [*shared_a, *own_a], [*shared_b, *[None] * len(own_a), *own_b]
    return algebra.times(algebra.moved(a, places_a.index), algebra.moved(b, places_b.index))


def _power(a: Polynomial, exponent: Fraction | float | None) -> Polynomial | None:
    if exponent == 1:
        return a
    if exponent == 2:
        return algebra.times(a, a)
    if exponent == -1:
        return algebra.inverse(a)
    if exponent in (0.5, -0.5) and (rstd := algebra.reciprocal_root(a)):
        return algebra.of(rstd, -1 if exponent == 0.5 else 1)
    return None


def _quotient(_: JaxprEqn, a: Polynomial, b: Polynomial) -> Polynomial | None:
    inverse = algebra.inverse(b)
    return None if inverse is None else algebra.times(a, inverse)


def _clamped(_: JaxprEqn, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """In exact arithmetic a variance is never negative, so a clamp at 0 does nothing."""
    for spread, floor in ((a, b), (b, a)):
        if not floor and algebra.reciprocal_root(spread):
            return spread
    return None


def _number(polynomial: Polynomial) -> Fraction | None:
    return polynomial.get(ONE, Fraction(0)) if polynomial.keys() <= {ONE} else None


_RULES: Mapping[str, Callable[..., Polynomial | None]] = {
    **dict.fromkeys([*IDENTITIES, "convert_element_type"], lambda _, a: a),
    "broadcast_in_dim": lambda e, a: algebra.moved(a, e.params["broadcast_dimensions"].__getitem__),
    "transpose": lambda e, a: algebra.moved(a, list(e.params["permutation"]).index),
    "reshape": _reshaped,
    "squeeze": _reshaped,
    "reduce_sum": _summed,
    "add": lambda _, a, b: algebra.plus(a, b),
    "sub": lambda _, a, b: algebra.minus(a, b),
    "neg": lambda _, a: algebra.minus({}, a),
    "mul": lambda _, a, b: algebra.times(a, b),
    "dot_general": _outer_product,
    "div": _quotient,
    "square": lambda _, a: _power(a, 2),
    "integer_pow": lambda e, a: _power(a, e.params["y"]),
    "pow": lambda _, a, b: _power(a, _number(b)),
    "sqrt": lambda _, a: _power(a, 0.5),
    "rsqrt": lambda _, a: _power(a, -0.5),
    "max": _clamped,
}
