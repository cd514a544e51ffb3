"""`jax.jit` with a small cache. JAX's own would keep thousands of programs, of 1.5 MB each."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import jax

from jax_deepnorm import _compat

MOST_PROGRAMS = 128

_Result = TypeVar("_Result")


def call_jitted(function: Callable[..., _Result], *args: object, **static: Hashable) -> _Result:
    """`function(*args, **static)`, jitted.

    An eager call is a single dispatch. Inside a trace, the function's operations are inlined.
    """
    leaves, structure = jax.tree.flatten(args)
    types = structure, *map(jax.typeof, leaves)
    return cast(_Result, _jitted(function, types, **static)(*args))


@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _jitted(
    function: Callable[..., object], _types: Hashable, **static: Hashable
) -> jax.stages.Wrapped:
    """A separate jit for each set of argument types, so that evicting one frees its program.

    A single jit would keep a program for every shape that it meets.
    """
    return jax.jit(functools.partial(function, **static), inline=_compat.INLINE_WHILE_TRACING)
