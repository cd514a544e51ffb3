"""Polynomials in an array x, its statistics and other arrays, with exact coefficients.

Two values with equal polynomials are equal in exact arithmetic, and so are their gradients. So a
norm is recognised by comparing polynomials, whatever the order of its steps.

Each factor records where its axes lie among those of the value. A mean that is broadcast along the
wrong axis is then another factor than the right one, even if every axis has the same size.
"""

import collections
import enum
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

# For each axis of a factor, the value's axis that it lies along. None is for an axis that has size
# 1, or that a statistic was taken over.
Axes = tuple[int | None, ...]


class Kind(enum.Enum):
    X = enum.auto()
    MEAN = enum.auto()
    MEAN_SQUARE = enum.auto()
    RSTD = enum.auto()  # 1/sqrt(variance + epsilon), or the same of the mean square.
    OTHER = enum.auto()  # Any array of which nothing is known.


STATISTICS = frozenset({Kind.MEAN, Kind.MEAN_SQUARE, Kind.RSTD})


class Factor(NamedTuple):
    kind: Kind
    axes: Axes
    features: tuple[int, ...] = ()  # The axes of x that a statistic was taken over.
    is_centred: bool = False  # An RSTD is of the variance, and not of the mean square.
    epsilon: Fraction = Fraction(0)  # Of an RSTD.
    number: int = 0  # Which OTHER array it is.


Term = frozenset[tuple[Factor, int]]  # A product of factors, each with its power.
Polynomial = Mapping[Term, Fraction]  # A sum of terms, each with its coefficient.

ONE: Term = frozenset()


def constant(value: Fraction | int) -> Polynomial:
    return {ONE: Fraction(value)} if value else {}


def of(factor: Factor, power: int = 1) -> Polynomial:
    return {frozenset({(factor, power)}): Fraction(1)}


def factors(polynomial: Polynomial) -> set[Factor]:
    return {factor for term in polynomial for factor, _ in term}


def kinds(polynomial: Polynomial) -> set[Kind]:
    return {factor.kind for factor in factors(polynomial)}


def _term(powers: Iterable[tuple[Factor, int]]) -> Term:
    total: collections.Counter[Factor] = collections.Counter()
    for factor, power in powers:
        total[factor] += power
    return frozenset(each for each in total.items() if each[1])


def _collected(terms: Iterable[tuple[Term, Fraction]]) -> Polynomial:
    total: dict[Term, Fraction] = {}
    for term, coefficient in terms:
        total[term] = total[term] + coefficient if term in total else coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def plus(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected([*a.items(), *b.items()])


def minus(a: Polynomial, b: Polynomial) -> Polynomial:
    return plus(a, {term: -coefficient for term, coefficient in b.items()})


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collected((_term([*s, *t]), p * q) for s, p in a.items() for t, q in b.items())


def inverse(polynomial: Polynomial) -> Polynomial | None:
    """Only a constant or a root is ever a divisor."""
    if len(polynomial) != 1 or not kinds(polynomial) <= {Kind.RSTD}:
        return None
    ((term, coefficient),) = polynomial.items()
    return {frozenset((factor, -power) for factor, power in term): 1 / coefficient}


def moved(polynomial: Polynomial, to: Callable[[int], int]) -> Polynomial:
    """With each of the value's axes in a new place."""

    def move(factor: Factor) -> Factor:
        return factor._replace(axes=tuple(None if a is None else to(a) for a in factor.axes))

    return _collected((_term((move(f), p) for f, p in t), c) for t, c in polynomial.items())


def mean(polynomial: Polynomial, axes: tuple[int, ...]) -> Polynomial | None:
    """Over these axes, which keep their places. Only x or its square may vary along them."""
    terms = []
    for term, coefficient in polynomial.items():
        varying = [each for each in term if set(each[0].axes) & set(axes)]
        if varying:
            (x, power), *others = varying
            if others or x.kind is not Kind.X or power not in (1, 2):
                return None
            statistic = Factor(
                Kind.MEAN if power == 1 else Kind.MEAN_SQUARE,
                axes=tuple(None if axis in axes else axis for axis in x.axes),
                features=tuple(i for i, axis in enumerate(x.axes) if axis in axes),
            )
            term = _term([*term.difference(varying), (statistic, 1)])
        terms.append((term, coefficient))
    return _collected(terms)


def reciprocal_root(polynomial: Polynomial) -> Factor | None:
    """Its RSTD, if it is a variance or a mean square, plus a constant that is not negative."""
    epsilon = polynomial.get(ONE, Fraction(0))
    spread = minus(polynomial, constant(epsilon))
    for square in factors(spread):
        if square.kind is Kind.MEAN_SQUARE and epsilon >= 0:
            variance = minus(of(square), of(square._replace(kind=Kind.MEAN), 2))
            if spread in (of(square), variance):
                is_centred = spread == variance
                return square._replace(kind=Kind.RSTD, is_centred=is_centred, epsilon=epsilon)
    return None


class Norm(NamedTuple):
    rstd: Factor
    gamma: Factor | None
    beta: Factor | None
    factor: Fraction  # A constant that multiplies gamma.


def as_norm(polynomial: Polynomial, x: Factor) -> Norm | None:
    """Its parts, if it is `(x - mean) * rstd * gamma + beta`, or the same with no mean."""
    with_x = [term for term in polynomial if (x, 1) in term]
    if len(with_x) != 1:
        return None
    by_kind = {factor.kind: factor for factor, _ in with_x[0]}
    rstd, gamma = by_kind.get(Kind.RSTD), by_kind.get(Kind.OTHER)
    if rstd is None:
        return None
    rows = tuple(None if i in rstd.features else axis for i, axis in enumerate(x.axes))
    if rstd.axes != rows:
        return None
    centred = minus(of(x), of(Factor(Kind.MEAN, rows, rstd.features))) if rstd.is_centred else of(x)
    factor = polynomial[with_x[0]]
    if not 2**-20 < abs(factor) < 2**20:  # Its product with gamma must stay in range.
        return None
    scale = times(of(gamma) if gamma else constant(1), constant(factor))
    scaled = times(times(centred, of(rstd)), scale)
    if not (rest := minus(polynomial, scaled)):
        return Norm(rstd, gamma, None, factor)
    for beta in factors(rest):
        if beta.kind is Kind.OTHER and rest == of(beta):
            return Norm(rstd, gamma, beta, factor)
    return None
