"""The `custom_vjp` that sends `jax.grad` to the fused backward."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from jax_deepnorm import _compat
from jax_deepnorm._rules.guard import guard
from jax_deepnorm._rules.primitives import bind
from jax_deepnorm._rules.signatures import (
    BACKWARD,
    BACKWARD_FROM_OUTPUT,
    FORWARD,
    Arrays,
    DType,
    Options,
    Signature,
)

_BACKWARDS = {"inputs": BACKWARD, "output": BACKWARD_FROM_OUTPUT}

# Static, so that the backward can know each operand's dtype without keeping the array.
_DTypes = tuple[tuple[str, DType], ...]


def output(arrays: Arrays, options: Options) -> Array:
    """y, from the forward's operands."""
    if options.forward_mode:
        return _y_alone(arrays, options)
    dtypes = tuple((name, array.dtype) for name, array in sorted(arrays.items()))
    return _fused(options, dtypes, dict(zip(arrays, guard(list(arrays.values())), strict=True)))


def _y_alone(arrays: Arrays, options: Options) -> Array:
    return bind(FORWARD, arrays, dataclasses.replace(options, y_apart=True))["y"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(options: Options, dtypes: _DTypes, arrays: Arrays) -> Array:
    return _y_alone(arrays, options)


def _reads(backward: Signature, wanted: set[str]) -> set[str]:
    return {slot.name for slot in backward.operands if slot.only_for in (None, *wanted)}


def _forward(
    options: Options, dtypes: _DTypes, primals: Mapping[str, CustomVJPPrimal]
) -> tuple[Array, tuple[Arrays, Array]]:
    """JAX remembers only the last structure of residuals, even where a cached jaxpr is
    differentiated in several ways. So only their shapes may tell what is differentiated.
    """
    arrays = {name: primal.value for name, primal in primals.items()}
    options = dataclasses.replace(options, y_apart=options.save == "output")
    known, backward = {**arrays, **bind(FORWARD, arrays, options)}, _BACKWARDS[options.save]
    read = _reads(backward, {f"d{name}" for name, primal in primals.items() if primal.perturbed})
    flags = jax.lax.full((0, *(int(primals[name].perturbed) for name, _ in dtypes)), 0, np.float32)
    names = [slot.name for slot in backward.operands if slot.name in known]
    return known["y"], ({name: known[name] if name in read else flags for name in names}, flags)


def _backward(
    options: Options, dtypes: _DTypes, residuals: tuple[Arrays, Array], dy: Array | SymbolicZero
) -> tuple[Mapping[str, Array | None]]:
    dy = cast(Array, ad.instantiate_zeros(ad.Zero(dy.aval)) if isinstance(dy, SymbolicZero) else dy)
    (saved, flags), backward = residuals, _BACKWARDS[options.save]
    wanted = {f"d{name}" for (name, _), flag in zip(dtypes, flags.shape[1:], strict=True) if flag}
    arrays = {"dy": dy} | {name: saved[name] for name in saved.keys() & _reads(backward, wanted)}
    options = dataclasses.replace(options, by_autodiff=True, gx_dtype=dict(dtypes)["gx"])
    found = bind(backward, arrays, options, wanted)

    def cotangent(name: str, dtype: DType) -> Array | None:
        if f"d{name}" in wanted:
            return found[f"d{name}"].astype(dtype)
        return _compat.unwanted_cotangent(found.get(f"d{name}", saved["gamma"]), dtype)

    return ({name: cotangent(name, dtype) for name, dtype in dtypes},)


_fused.defvjp(_forward, _backward, symbolic_zeros=True)
