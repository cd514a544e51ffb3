"""All that `fuse` knows of each primitive that a block can be written with. Each has one entry.

A rule may always give up. Its result then counts as an array of which nothing is known, which is
never wrong. So each rule states only the cases in which it is exact.
"""

import dataclasses
import enum
import math
import os
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_deepnorm import _compat
from jax_deepnorm._fuse import algebra
from jax_deepnorm._fuse.algebra import ONE, Kind, Polynomial
from jax_deepnorm._fuse.atoms import type_of


class Role(enum.Flag):
    """What a primitive may do in a norm."""

    UNKNOWN = 0
    COPY = enum.auto()  # It returns its operand's values.
    CAST = enum.auto()
    MOVE = enum.auto()  # It adds, drops or reorders axes.
    SUM = enum.auto()
    ADD = enum.auto()  # Or subtracts.
    SQUARE = enum.auto()
    ROOT = enum.auto()
    SCALE = enum.auto()  # It multiplies or divides one array by another.
    OTHER = enum.auto()
    # These are never in a norm itself, but may make its scale, or a dropout's key or mask.
    PLACE = enum.auto()  # It changes only the sharding.
    PART = enum.auto()  # It returns a part of its operand.
    KEY = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    role: Role
    # The result's polynomial, from the equation and its operands' polynomials.
    read: Callable[..., Polynomial | None] | None = None
    # The result's one number, where each operand holds one number throughout.
    fold: Callable[..., object] | None = None
    parameters: Collection[str] = ()  # Those that the rule allows for.


def sets_only(parameters: Mapping[str, object], known: Collection[str]) -> bool:
    """Any other, such as `out_dtype` or one that a newer JAX adds, may change what it computes."""
    return all(name in known or value is None for name, value in parameters.items())


def rule_for(eqn: JaxprEqn) -> Rule | None:
    name, parameters = _compat.primitive_of(eqn)
    rule = _RULES.get(name)
    return rule if rule and sets_only(parameters, rule.parameters) else None


def may_be(eqn: JaxprEqn, role: Role = ~Role.UNKNOWN) -> bool:
    """By its primitive alone, which is enough to say where to look."""
    rule = _RULES.get(_compat.primitive_of(eqn)[0])
    return bool(rule and rule.role & role)


def is_plain(eqn: JaxprEqn, role: Role) -> bool:
    """It has that role, and no parameter that its rule does not know."""
    return may_be(eqn, role) and rule_for(eqn) is not None


def is_bernoulli(eqn: JaxprEqn) -> bool:
    """Whether it is all of `jax.random.bernoulli`. Its operands are then the key and p."""
    if eqn.primitive.name != "jit" or eqn.params["name"] != "_bernoulli" or len(eqn.invars) != 2:
        return False
    place = eqn.params["jaxpr"].jaxpr.debug_info.func_src_info
    return f"_bernoulli at {os.path.dirname(jax.__file__)}{os.sep}" in place


def _same(value: object) -> object:
    return value


def _unchanged(_: JaxprEqn, a: Polynomial) -> Polynomial:
    return a


def _broadcast(eqn: JaxprEqn, a: Polynomial) -> Polynomial:
    return algebra.moved(a, eqn.params["broadcast_dimensions"].__getitem__)


def _transposed(eqn: JaxprEqn, a: Polynomial) -> Polynomial:
    return algebra.moved(a, list(eqn.params["permutation"]).index)


def _reshaped(eqn: JaxprEqn, a: Polynomial) -> Polynomial | None:
    """Only axes of size 1 may come and go."""
    before, after = (
        [(axis, size) for axis, size in enumerate(type_of(atom).shape) if size != 1]
        for atom in (eqn.invars[0], eqn.outvars[0])
    )
    if [size for _, size in before] != [size for _, size in after]:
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
    # A `DotAlgorithm` in this place may round the operands to any dtype.
    precision = jax.tree.leaves(eqn.params["precision"])
    if summed or not all(isinstance(each, jax.lax.Precision) for each in precision):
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


def _named(_: JaxprEqn, a: Polynomial) -> Polynomial | None:
    """Only a name inside the statistics may be dropped. The kernels keep less than any of those."""
    kinds = algebra.kinds(a)
    is_squared = any(factor.kind is Kind.X and power == 2 for term in a for factor, power in term)
    return a if is_squared or (kinds and kinds <= algebra.STATISTICS) else None


def _number(polynomial: Polynomial) -> Fraction | None:
    return polynomial.get(ONE, Fraction(0)) if polynomial.keys() <= {ONE} else None


def _selected(which: np.generic, *cases: object) -> object:
    return cases[min(max(int(which), 0), len(cases) - 1)]


_RULES: Mapping[str, Rule] = {
    "alias": Rule(Role.COPY, _unchanged, _same, ["function"]),  # Of `equations.py`.
    "copy": Rule(Role.COPY, _unchanged, _same),
    "pvary": Rule(Role.COPY, _unchanged, _same, ["axes"]),  # It changes a type under `shard_map`.
    "convert_element_type": Rule(
        Role.CAST, _unchanged, _same, ["new_dtype", "weak_type", "sharding"]
    ),
    "broadcast_in_dim": Rule(
        Role.MOVE, _broadcast, _same, ["shape", "broadcast_dimensions", "sharding"]
    ),
    "transpose": Rule(Role.MOVE, _transposed, _same, ["permutation"]),
    "reshape": Rule(Role.MOVE, _reshaped, _same, ["new_sizes", "sharding"]),
    "squeeze": Rule(Role.MOVE, _reshaped, _same, ["dimensions"]),
    "reduce_sum": Rule(Role.SUM, _summed, parameters=["axes", "out_sharding"]),
    "add": Rule(Role.ADD, lambda _, a, b: algebra.plus(a, b), np.add),
    "sub": Rule(Role.ADD, lambda _, a, b: algebra.minus(a, b), np.subtract),
    "neg": Rule(Role.OTHER, lambda _, a: algebra.minus({}, a), np.negative),
    "mul": Rule(Role.SCALE | Role.SQUARE, lambda _, a, b: algebra.times(a, b), np.multiply),
    "div": Rule(Role.SCALE, _quotient, np.divide),
    "dot_general": Rule(
        Role.SCALE,
        _outer_product,
        parameters=["dimension_numbers", "precision", "preferred_element_type", "out_sharding"],
    ),
    "square": Rule(Role.SQUARE, lambda _, a: _power(a, 2)),
    "integer_pow": Rule(Role.SQUARE, lambda e, a: _power(a, e.params["y"]), parameters=["y"]),
    "pow": Rule(Role.SQUARE | Role.ROOT, lambda _, a, b: _power(a, _number(b)), np.power),
    "sqrt": Rule(Role.ROOT, lambda _, a: _power(a, 0.5), np.sqrt),
    "rsqrt": Rule(Role.ROOT, lambda _, a: _power(a, -0.5)),
    "max": Rule(Role.OTHER, _clamped),
    "name": Rule(Role.OTHER, _named, parameters=["name"]),
    "stop_gradient": Rule(Role.OTHER, fold=_same),
    # `jnp.var` selects on a constant, which `Reader` follows.
    "gt": Rule(Role.OTHER, fold=np.greater),
    "select_n": Rule(Role.OTHER, fold=_selected),
    "reshard": Rule(Role.PLACE, fold=_same, parameters=["dst_sharding", "concrete_mesh"]),
    **dict.fromkeys(["slice", "split", "unstack"], Rule(Role.PART)),
    **dict.fromkeys(["random_seed", "random_split", "random_fold_in"], Rule(Role.KEY)),
    **dict.fromkeys(["random_wrap", "random_unwrap"], Rule(Role.KEY)),
}
