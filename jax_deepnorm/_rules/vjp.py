"""The `custom_vjp` that sends `jax.grad` to the fused backward."""

import dataclasses
import functools

import jax
from jax import Array

from jax_deepnorm._rules.guard import guard
from jax_deepnorm._rules.primitives import bind
from jax_deepnorm._rules.signatures import (
    BACKWARD,
    BACKWARD_FROM_OUTPUT,
    FORWARD,
    Arrays,
    DType,
    Options,
)

_BACKWARDS = {"inputs": BACKWARD, "output": BACKWARD_FROM_OUTPUT}

# Static, so that the backward can know each operand's dtype without keeping the array.
_DTypes = tuple[tuple[str, DType], ...]


def output(arrays: Arrays, options: Options) -> Array:
    """y, from the forward's operands."""
    if options.forward_mode:
        return _y_alone(arrays, options)
    dtypes = tuple((name, array.dtype) for name, array in arrays.items())
    return _fused(options, dtypes, dict(zip(arrays, guard(list(arrays.values())), strict=True)))


def _y_alone(arrays: Arrays, options: Options) -> Array:
    return bind(FORWARD, arrays, dataclasses.replace(options, y_apart=True))["y"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(options: Options, dtypes: _DTypes, arrays: Arrays) -> Array:
    return _y_alone(arrays, options)


def _forward(options: Options, dtypes: _DTypes, arrays: Arrays) -> tuple[Array, Arrays]:
    options = dataclasses.replace(options, y_apart=options.save == "output")
    known = {**arrays, **bind(FORWARD, arrays, options)}
    needed = _BACKWARDS[options.save].operands
    return known["y"], {slot.name: known[slot.name] for slot in needed if slot.name in known}


def _backward(options: Options, dtypes: _DTypes, saved: Arrays, dy: Array) -> tuple[Arrays]:
    options = dataclasses.replace(options, by_autodiff=True, gx_dtype=dict(dtypes)["gx"])
    gradients = bind(_BACKWARDS[options.save], {"dy": dy, **saved}, options)
    return ({name: gradients[f"d{name}"].astype(dtype) for name, dtype in dtypes},)


_fused.defvjp(_forward, _backward)
