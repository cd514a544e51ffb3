"""The values of a traced program: its variables, and its literal numbers."""

from collections.abc import Iterable
from typing import cast

from jax.core import ShapedArray
from jax.extend.core import Literal, Var

Atom = Var | Literal


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def variables(atoms: Iterable[Atom]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}
