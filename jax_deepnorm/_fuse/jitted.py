"""Spares a fused `jax.jit` function the few milliseconds that tracing each call would take.

Such a function is already traced only once for each kind of argument, so we may put a jit around
it. That would ignore its settings, such as donation, and could not tell which Python values are
static. So a function or a call that has any of those is traced each time.
"""

from collections.abc import Callable

import jax
import numpy as np

from jax_deepnorm import _compat
from jax_deepnorm._fuse import opening
from jax_deepnorm._fuse.fuser import Fuser, is_off
from jax_deepnorm._fuse.tracing import Call

_JITTED = type(jax.jit(abs))


def runner(fn: Callable[..., object], fuser: Fuser) -> Callable[[Call], object]:
    """What runs the calls of `fn`."""
    if not isinstance(fn, _JITTED):
        return fuser.run
    is_plain: dict[object, bool] = {}  # For each structure of arguments.

    def fused(*args: object, **kwargs: object) -> object:
        return fuser.run(Call(fn, args, kwargs))

    compiled = jax.jit(fused, inline=_compat.INLINE_WHILE_TRACING)

    def run(call: Call) -> object:
        leaves, structure = jax.tree.flatten((call.args, call.kwargs))
        if is_off() or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
            return fuser.run(call)
        if structure not in is_plain:
            equations = jax.make_jaxpr(call.run)().eqns
            is_plain[structure] = len(equations) == 1 and opening.is_plain_jit(equations[0])
        return compiled(*call.args, **call.kwargs) if is_plain[structure] else fuser.run(call)

    return run
