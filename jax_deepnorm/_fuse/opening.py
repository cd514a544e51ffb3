"""Shows the equations of a small jitted function, such as `jnp.var` or `jnp.where`."""

import itertools
from collections.abc import Iterator

import jax
from jax.extend.core import JaxprEqn, Var

from jax_deepnorm import _compat
from jax_deepnorm._fuse import equations, primitives
from jax_deepnorm._fuse.atoms import Atom

_MOST_IN_A_HELPER = 64  # Equations.

_JIT_PARAMETERS = frozenset(
    {"jaxpr", "name", "inline", "keep_unused", "ctx_mesh", "compiler_options_kvs"}
    | {"in_shardings", "out_shardings", "in_layouts", "out_layouts", "donated_invars"}
)


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether it is a jit with no settings of its own."""
    if eqn.primitive.name != "jit" or not primitives.sets_only(eqn.params, _JIT_PARAMETERS):
        return False
    params = eqn.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    settings = *params["in_layouts"], *params["out_layouts"], *params["donated_invars"]
    is_placed = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return not (is_placed or any(settings) or params["compiler_options_kvs"])


def _can_be_opened(eqn: JaxprEqn) -> bool:
    """A draw stays whole, because it is known by its call."""
    if not is_plain_jit(eqn) or primitives.is_bernoulli(eqn):
        return False
    body = eqn.params["jaxpr"]
    return not body.consts and all(each.ctx == eqn.ctx for each in body.eqns)


def _steps(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations that this runs. Any jit that cannot be opened is one step."""
    if _can_be_opened(eqn):
        return itertools.chain.from_iterable(map(_steps, eqn.params["jaxpr"].eqns))
    return iter([eqn])


def opened(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Equations that together do what this one does."""
    if _can_be_opened(eqn):
        steps = list(itertools.islice(_steps(eqn), _MOST_IN_A_HELPER + 1))
        if len(steps) <= _MOST_IN_A_HELPER and all(map(_is_known, steps)):
            return list(_body_of(eqn))
    return _compat.one_for_each_operand(eqn)


def _is_known(eqn: JaxprEqn) -> bool:
    return primitives.may_be(eqn) or primitives.is_bernoulli(eqn)


def _body_of(call: JaxprEqn) -> Iterator[JaxprEqn]:
    """With new variables, since the function may be called again."""
    body, source = call.params["jaxpr"].jaxpr, call.source_info
    scope = source.name_stack.extend(f"jit({call.params['name']})")
    names: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))
    for eqn in equations.duplicates(body.eqns, names):
        place = source.replace(name_stack=scope + eqn.source_info.name_stack)
        yield from opened(eqn.replace(source_info=place))
    for result, var in zip(body.outvars, call.outvars, strict=True):
        yield equations.alias(equations.renamed(result, names), var, like=call)
