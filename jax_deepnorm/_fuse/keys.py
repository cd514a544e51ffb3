"""Which random keys have more than one use, anywhere in a program or in those inside it.

Values that are made in the same way get the same number. So `fold_in(key, 3)` counts as one key,
however often and in whichever loop or checkpoint it is made.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Self

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_deepnorm import _compat
from jax_deepnorm._compat import Program
from jax_deepnorm._fuse import bodies, equations, key_routes
from jax_deepnorm._fuse.atoms import Atom, type_of, variables
from jax_deepnorm._fuse.key_routes import Origin
from jax_deepnorm._fuse.primitives import Role, is_bernoulli, may_be

_KEEP_KEYS = frozenset(
    {"random_wrap", "random_unwrap", "random_clone", "name", "stop_gradient"}
    | {"device_put", "optimization_barrier", "sharding_constraint"}
)


@dataclasses.dataclass(frozen=True)
class Keys:
    """For one level of the program. All levels share every field but the last."""

    _recipes: dict[Hashable, int]  # The number for each way of making a value.
    _uses: collections.Counter[Hashable]
    _origins: dict[Hashable, list[Origin]]
    _reached_twice: set[Hashable]
    _numbers: dict[Var, Hashable]

    @classmethod
    def of(cls, program: Program) -> Self:
        keys = cls({}, collections.Counter(), {}, set(), _of_constants(program))
        keys._uses.update(keys._all_uses(program))
        keys._reached_twice.update(key_routes.reached_twice(keys._origins, keys._uses))
        return keys

    def inside(self, eqn: JaxprEqn, body: Program) -> Self:
        """A loop's carry and its slices count as the arrays that they start from."""
        given = {var: self._number(atom) for var, atom in bodies.arguments(eqn, body).items()}
        return dataclasses.replace(self, _numbers=given | _of_constants(body))

    def follow(self, steps: Iterable[JaxprEqn]) -> None:
        """Numbers the results of these equations, which may be those of an opened jit."""
        collections.deque(self._uses_in(steps), maxlen=0)

    def is_shared(self, key: Atom) -> bool:
        return self._is_shared(self._number(key))

    def which_are_shared(self, program: Program) -> tuple[bool, ...]:
        """For each use of a key in it. This is all that its rewriting depends on."""
        return tuple(map(self._is_shared, self._all_uses(program)))

    def _is_shared(self, number: Hashable) -> bool:
        return self._uses[number] != 1 or number in self._reached_twice

    def _number(self, atom: Atom) -> Hashable:
        return str(atom.val) if isinstance(atom, Literal) else self._numbers.get(atom, atom)

    def _all_uses(self, program: Program, counts_results: bool = True) -> Iterator[Hashable]:
        jaxpr = bodies.closed(program).jaxpr
        yield from self._uses_in(equations.live(jaxpr.eqns, variables(jaxpr.outvars)))
        if counts_results:
            yield from map(self._number, filter(_may_be_a_key, jaxpr.outvars))

    def _uses_in(self, steps: Iterable[JaxprEqn]) -> Iterator[Hashable]:
        for eqn in steps:
            inner = list(bodies.of(eqn))
            if is_bernoulli(eqn):
                yield self._number(eqn.invars[0])
            elif _is_the_same_value(eqn):
                self._numbers.update(zip(eqn.outvars, map(self._number, eqn.invars), strict=True))
            elif inner and bodies.runs_once(eqn):  # As if it were opened.
                keys, results = self.inside(eqn, inner[0]), bodies.closed(inner[0]).jaxpr.outvars
                yield from keys._all_uses(inner[0], counts_results=False)
                self._numbers.update(zip(eqn.outvars, map(keys._number, results), strict=True))
            elif inner:
                for body in inner:
                    yield from self.inside(eqn, body)._all_uses(body)
                self._number_results(eqn, recipe=tuple(map(id, inner)))
            else:
                yield from self._uses_in_plain_step(eqn)

    def _uses_in_plain_step(self, eqn: JaxprEqn) -> Iterator[Hashable]:
        """To rearrange keys is not to use them, so only their route is noted."""
        arrays = list(map(self._number, filter(_may_be_a_key, eqn.invars)))
        is_copied = key_routes.rearranges(eqn)
        if not is_copied:
            yield from arrays
        if any(map(_may_go_into_a_key, eqn.outvars)):
            self._number_results(eqn, recipe=(eqn.primitive, str(eqn.params)))
        if is_copied or may_be(eqn, Role.KEY):
            # The second operand of `fold_in` is only a number.
            self._note_origins(eqn, arrays if is_copied else arrays[:1], is_copied)

    def _note_origins(self, eqn: JaxprEqn, arrays: list[Hashable], is_copied: bool) -> None:
        for place, var in enumerate(eqn.outvars):
            if _may_be_a_key(var):
                region = key_routes.region_of(eqn, place)
                origins = [Origin(array, region, is_copied) for array in arrays]
                self._origins[self._number(var)] = origins

    def _number_results(self, eqn: JaxprEqn, recipe: Hashable) -> None:
        operands = tuple(map(self._number, eqn.invars))
        for place, var in enumerate(eqn.outvars):
            self._numbers[var] = self._recipes.setdefault(
                (recipe, operands, place), len(self._recipes)
            )


def _of_constants(program: Program) -> dict[Var, Hashable]:
    closed = bodies.closed(program)
    pairs = zip(closed.jaxpr.constvars, closed.consts, strict=False)
    return {var: ("constant", id(value)) for var, value in pairs}


def _is_the_same_value(eqn: JaxprEqn) -> bool:
    return _compat.primitive_of(eqn)[0] in _KEEP_KEYS or may_be(eqn, Role.COPY | Role.PLACE)


def _may_be_a_key(atom: Atom) -> bool:
    return _has_dtype(atom, jax.dtypes.prng_key, np.uint32)


def _may_go_into_a_key(atom: Atom) -> bool:
    return _has_dtype(atom, jax.dtypes.prng_key, np.integer)


def _has_dtype(atom: Atom, *kinds: type) -> bool:
    is_array = isinstance(atom.aval, jax.core.ShapedArray)  # A token has no dtype.
    return is_array and any(jax.dtypes.issubdtype(type_of(atom).dtype, kind) for kind in kinds)
