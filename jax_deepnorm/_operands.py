"""Turns checked arguments into a primitive's operands. All of this is differentiated by JAX."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_deepnorm import _backends
from jax_deepnorm._op import dropout
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import Arrays, Signature, compute_dtype, names
from jax_deepnorm._rules import meshes, reverse


def complete(
    signature: Signature,
    arrays: Arrays,
    features: tuple[int, ...],
    options: Options,
    zero_centered: bool = False,
) -> Arrays:
    x, operands = arrays["x"], dict(arrays)
    split = meshes.splits_rows(jax.typeof(x), len(features))
    split &= _backends.takes_split_rows(options.implementation)
    layout = meshes.Layout(x, len(features), whole_rows=not split)
    dtype = compute_dtype(array for array in arrays.values() if array.ndim)
    if zero_centered and "gamma" in arrays:
        operands["gamma"] = 1 + arrays["gamma"].astype(dtype)
    for name, fill in (("gamma", jnp.ones), ("beta", jnp.zeros)):
        if name in names(signature.operands) and name not in arrays:
            operands[name] = fill(features, x.dtype)
    for name in ("alpha", "branch_scale"):
        if name in arrays and arrays[name].ndim == 0:
            operands[name] = jnp.broadcast_to(arrays[name].astype(dtype), features)
    if "branch_scale" in operands and operands["branch_scale"].shape != features:
        operands["gx"] = reverse.named("gx", operands["gx"])  # The gate's gradient reads it.
        terms = [operands.pop(n) for n in ("branch_scale", "gx", "branch_bias") if n in operands]
        terms = [jax.lax.broadcast_to_rank(term.astype(dtype), x.ndim) for term in terms]
        gate, gx, *bias = meshes.vary_alike(list(map(layout.broadcastable, terms)))
        operands["gx"] = _gated(sum(bias, gx), gate)
    if "dropout_key" in operands:
        rows = layout.broadcastable(row_numbers(x.shape, len(features)))
        operands["row_key"] = dropout.row_keys(operands.pop("dropout_key"), rows)
    return layout.align(signature, operands)


def row_numbers(shape: tuple[int, ...], feature_ndim: int) -> Array:
    rows = shape[:-feature_ndim]
    return dropout.numbered(rows + (1,) * feature_ndim, range(len(rows)))


@jax.custom_jvp
def _gated(branch: Array, gate: Array) -> Array:
    return branch * gate


def _gated_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Dropout comes later, and an inf that it drops must not reach the gate's gradient."""
    branch, gate = primals
    factors = gate, jnp.where(jnp.isfinite(branch), branch, 0)
    first, *others = (
        t * f for t, f in zip(tangents, factors, strict=True) if not isinstance(t, SymbolicZero)
    )
    return _gated(branch, gate), sum(others, first)


_gated.defjvp(_gated_tangent, symbolic_zeros=True)
