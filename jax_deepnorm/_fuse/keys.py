"""Which random keys of a program have more than one use."""

import collections
import functools
from collections.abc import Hashable, Iterable

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.primitives import Role, may_be


def may_be_a_key(atom: Atom) -> bool:
    dtype = type_of(atom).dtype
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32)


def _is_the_same_key(eqn: JaxprEqn) -> bool:
    return may_be(eqn, Role.COPY) or eqn.primitive.name in ("random_wrap", "random_unwrap")


class Keys:
    """Keys that are made in the same way count as one, as `fold_in(key, 3)` does if it is twice."""

    def __init__(self, graph: Graph, used_outside: Iterable[Var]) -> None:
        self._graph, self._used_outside = graph, list(used_outside)
        self._first: dict[Var, Hashable] = {}  # For each key, the first that has its value.

    def is_shared(self, key: Atom) -> bool:
        uses = self._uses
        return uses[self._identity(key)] > 1

    def _identity(self, atom: Atom) -> Hashable:
        return str(atom.val) if isinstance(atom, Literal) else self._first.get(atom, atom)

    @functools.cached_property
    def _uses(self) -> collections.Counter[Hashable]:
        recipes: dict[Hashable, Var] = {}
        used: list[Atom] = [*self._used_outside, *self._graph.outputs]
        for eqn in self._graph.equations:
            if _is_the_same_key(eqn):
                self._first[eqn.outvars[0]] = self._identity(eqn.invars[0])
                continue
            used += filter(may_be_a_key, eqn.invars)
            if may_be(eqn) and may_be_a_key(eqn.outvars[0]):
                recipe = eqn.primitive, str(eqn.params), *map(self._identity, eqn.invars)
                for number, var in enumerate(eqn.outvars):
                    self._first[var] = recipes.setdefault((recipe, number), var)
        return collections.Counter(map(self._identity, used))
