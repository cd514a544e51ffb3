"""The `custom_vjp` that sends `jax.grad` to the fused backward."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jax_deepnorm import _compat
from jax_deepnorm._op import gradients
from jax_deepnorm._op.operation import Hints, Operation
from jax_deepnorm._op.signatures import Arrays, DType, Role, names
from jax_deepnorm._rules import reverse
from jax_deepnorm._rules.guard import guard
from jax_deepnorm._rules.primitives import bind

# Static, so that the backward can know each operand's dtype without keeping the array.
_DTypes = tuple[tuple[str, DType], ...]


def outputs(op: Operation, arrays: Arrays) -> Arrays:
    """The forward's results, but for its statistics."""
    if op.options.forward_mode:
        return _outputs_alone(op, arrays)
    dtypes = tuple((name, array.dtype) for name, array in sorted(arrays.items()))
    return _fused(op, dtypes, dict(zip(arrays, guard(list(arrays.values())), strict=True)))


def _outputs_among(op: Operation, arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in names(op.results, Role.ACTIVATION)}


def _outputs_alone(op: Operation, arrays: Arrays) -> Arrays:
    hinted = dataclasses.replace(op, hints=Hints(statistics_unread=True))
    return _outputs_among(op, bind(hinted, arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(op: Operation, dtypes: _DTypes, arrays: Arrays) -> Arrays:
    return _outputs_alone(op, arrays)


class _Flags(NamedTuple):
    """Booleans that the forward rule passes to the backward rule, at trace time.

    A static residual cannot carry them. JAX remembers only the last tree structure that the forward
    rule returned, even where a cached jaxpr is differentiated in several ways. It does remember
    each way's shapes, so the booleans are the shape of an array with no elements.
    """

    empty: Array

    @classmethod
    def of(cls, flags: Iterable[bool]) -> Self:
        return cls(jax.lax.full((0, *map(int, flags)), 0, np.float32))

    def read(self) -> list[bool]:
        return [size == 1 for size in self.empty.shape[1:]]


class _Residuals(NamedTuple):
    """Their tree structure is the same whatever is differentiated, for the same reason."""

    saved: Arrays  # All that a backward might read. What this one will not is an empty array.
    is_differentiated: _Flags  # For each operand, in the order of `dtypes`.


def _forward(
    op: Operation, dtypes: _DTypes, primals: Mapping[str, CustomVJPPrimal]
) -> tuple[Arrays, _Residuals]:
    known = reverse.forward(op, {name: primal.value for name, primal in primals.items()})
    differentiated = [  # JAX may call an integer operand perturbed, such as dropout's key.
        name
        for name, dtype in dtypes
        if primals[name].perturbed and jnp.issubdtype(dtype, jnp.floating)
    ]
    flags = _Flags.of(name in differentiated for name, _ in dtypes)
    read, might_be_read = gradients.kept(op, differentiated), gradients.kept(op, primals)
    saved = {name: known[name] if name in read else flags.empty for name in might_be_read}
    return _outputs_among(op, known), _Residuals(saved, is_differentiated=flags)


def _backward(
    op: Operation,
    dtypes: _DTypes,
    residuals: _Residuals,
    cotangents: Mapping[str, Array | SymbolicZero],
) -> tuple[Mapping[str, Array | None]]:
    saved, is_differentiated = residuals
    differentiated = set(itertools.compress(dict(dtypes), is_differentiated.read()))
    given = {
        name: ad.Zero(each.aval) if isinstance(each, SymbolicZero) else each
        for name, each in cotangents.items()
    }
    found = reverse.backward(op, saved, given, differentiated)

    def cotangent(name: str, dtype: DType) -> Array | None:
        if name in differentiated:
            return found[name].astype(dtype)
        return _compat.unwanted_cotangent(found.get(name, saved["gamma"]), dtype)

    return ({name: cotangent(name, dtype) for name, dtype in dtypes},)


_fused.defvjp(_forward, _backward, symbolic_zeros=True)
