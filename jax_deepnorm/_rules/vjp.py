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
    BACKWARD_FROM_SUM,
    FORWARD,
    Arrays,
    DType,
    Options,
    Signature,
)

# Static, so that the backward can know each operand's dtype without keeping the array.
_DTypes = tuple[tuple[str, DType], ...]


def outputs(arrays: Arrays, options: Options) -> Arrays:
    """y, and h if it is asked for, from the forward's operands."""
    if options.forward_mode:
        return _outputs_alone(arrays, options)
    dtypes = tuple((name, array.dtype) for name, array in sorted(arrays.items()))
    return _fused(options, dtypes, dict(zip(arrays, guard(list(arrays.values())), strict=True)))


def _bind_forward(arrays: Arrays, options: Options, y_apart: bool) -> tuple[Arrays, Arrays]:
    """The outputs, and all results."""
    names = ("y", "h") if options.return_sum else ("y",)
    results = bind(FORWARD, arrays, dataclasses.replace(options, y_apart=y_apart), names)
    return {name: results[name] for name in names}, results


def _outputs_alone(arrays: Arrays, options: Options) -> Arrays:
    return _bind_forward(arrays, options, y_apart=True)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(options: Options, dtypes: _DTypes, arrays: Arrays) -> Arrays:
    return _outputs_alone(arrays, options)


def _backward_for(options: Options) -> Signature:
    if options.return_sum:
        return BACKWARD_FROM_SUM
    return BACKWARD_FROM_OUTPUT if options.save == "output" else BACKWARD


def _reads(backward: Signature, wanted: set[str]) -> set[str]:
    return {slot.name for slot in backward.operands if slot.only_for in (None, *wanted)}


def _forward(
    options: Options, dtypes: _DTypes, primals: Mapping[str, CustomVJPPrimal]
) -> tuple[Arrays, tuple[Arrays, Array]]:
    """JAX remembers only the last structure of residuals, even where a cached jaxpr is
    differentiated in several ways. So only their shapes may tell what is differentiated.
    """
    arrays = {name: primal.value for name, primal in primals.items()}
    backward = _backward_for(options)
    returned, results = _bind_forward(arrays, options, y_apart=backward is BACKWARD_FROM_OUTPUT)
    known = {**arrays, **results}
    read = _reads(backward, {f"d{name}" for name, primal in primals.items() if primal.perturbed})
    flags = jax.lax.full((0, *(int(primals[name].perturbed) for name, _ in dtypes)), 0, np.float32)
    names = [slot.name for slot in backward.operands if slot.name in known]
    return returned, ({name: known[name] if name in read else flags for name in names}, flags)


def _dx_is_dgx(options: Options, dtypes: Mapping[str, DType]) -> bool:
    """Then a pre-norm step stores one array for both."""
    scaled = options.alpha != 1 or options.gain != 1
    scaled |= bool(dtypes.keys() & {"alpha", "branch_scale", "row_key"})
    return options.return_sum and not scaled and dtypes["x"] == dtypes["gx"]


def _backward(
    options: Options,
    dtypes: _DTypes,
    residuals: tuple[Arrays, Array],
    cotangents: Mapping[str, Array | SymbolicZero],
) -> tuple[Mapping[str, Array | None]]:
    (saved, flags), backward = residuals, _backward_for(options)
    wanted = {f"d{name}" for (name, _), flag in zip(dtypes, flags.shape[1:], strict=True) if flag}
    arrays = {name: saved[name] for name in saved.keys() & _reads(backward, wanted)}
    for name, given in cotangents.items():
        if not isinstance(given, SymbolicZero):
            arrays[f"d{name}"] = given
        elif name == "y":
            arrays["dy"] = cast(Array, ad.instantiate_zeros(ad.Zero(given.aval)))
    options = dataclasses.replace(options, by_autodiff=True, gx_dtype=dict(dtypes)["gx"])
    shared = {"dx"} if _dx_is_dgx(options, dict(dtypes)) else set()
    found = bind(backward, arrays, options, wanted - shared)
    found.setdefault("dx", found["dgx"])

    def cotangent(name: str, dtype: DType) -> Array | None:
        if f"d{name}" in wanted:
            return found[f"d{name}"].astype(dtype)
        return _compat.unwanted_cotangent(found.get(f"d{name}", saved["gamma"]), dtype)

    return ({name: cotangent(name, dtype) for name, dtype in dtypes},)


_fused.defvjp(_forward, _backward, symbolic_zeros=True)
