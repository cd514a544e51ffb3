"""A whole norm in three steps: jnp before the primitive, the primitive, and jnp after it.

The primitive takes parameters that a group of rows shares. One that varies from row to row is left
to jnp: before the primitive if it is part of the sum h, and after it if it is gamma or beta.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_deepnorm._call import checks, operands
from jax_deepnorm._op import dropout, formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import FORWARD, PARAMETERS, Arrays, DType
from jax_deepnorm._rules import meshes, reverse, vjp


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is static in a call of `deep_norm`, `layer_norm` or `rms_norm`."""

    options: Options
    feature_ndim: int
    wide: DType  # The dtype of the arithmetic.
    y_dtype: DType
    zero_centered_gamma: bool


def run(arrays: Arrays, settings: Settings) -> Arrays:
    """Returns y, and h too with `return_sum`."""
    x = arrays["x"]
    layout = operands.layout(x, settings.feature_ndim, settings.options)
    arrays = _with_row_keys(with_plain_gamma(arrays, settings), layout)
    in_jnp = {name: arrays[name] for name in _left_to_jnp(arrays, layout)}
    fused: Arrays = {name: array for name, array in arrays.items() if name not in in_jnp}
    after: Arrays = {name: in_jnp[name] for name in ("gamma", "beta") if name in in_jnp}

    fused, options = _before(fused, in_jnp, settings, layout)
    y_is_final = not after and settings.y_dtype in checks.DTYPES
    y_dtype = settings.y_dtype if y_is_final else settings.wide
    outputs = _primitive(fused, options, y_dtype, settings.wide, layout)
    y = _after(outputs["y"], after, settings, layout)
    if not settings.options.return_sum:
        return {"y": y}
    h = outputs["h"] if options.return_sum else fused["x"]
    return {"y": y, "h": meshes.like(h, x)}


def with_plain_gamma(arrays: Arrays, settings: Settings) -> Arrays:
    """Adds 1 to a zero-centred gamma."""
    if settings.zero_centered_gamma and "gamma" in arrays:
        return {**arrays, "gamma": 1 + arrays["gamma"].astype(settings.wide)}
    return arrays


def _with_row_keys(arrays: Arrays, layout: meshes.Layout) -> Arrays:
    """Turns dropout's key into a key for each row."""
    found = dict(arrays)
    if "dropout_key" in found:
        found["row_key"] = operands.row_keys(found.pop("dropout_key"), layout)
    return found


# If jnp applies the parameter that is a key here, it must also apply those listed for it, so that
# the steps keep their order. branch_bias comes before branch_scale, both come before the sum with
# alpha*x, and beta comes after gamma.
_ALSO_IN_JNP = {
    "alpha": ("branch_bias", "branch_scale"),
    "branch_scale": ("branch_bias",),
    "gamma": ("beta",),
}


def _left_to_jnp(arrays: Arrays, layout: meshes.Layout) -> list[str]:
    """The parameters that jnp must apply: those that vary from row to row, and `_ALSO_IN_JNP`."""
    rows = layout.x.shape[: -layout.feature_ndim]
    group_ndims = {n: operands.group_ndim(arrays[n], layout) for n in PARAMETERS if n in arrays}
    # Each group gets a copy of gamma and beta. For a group of one row that costs more than it
    # saves, unless gamma or beta already differs from group to group.
    has_copies = group_ndims.get("gamma") or group_ndims.get("beta")
    found = set()
    for name, ndim in group_ndims.items():
        if ndim and (ndim == len(rows) or (math.prod(rows[ndim:]) == 1 and not has_copies)):
            found |= {name, *_ALSO_IN_JNP.get(name, ())}
    return [name for name in group_ndims if name in found]


def _before(
    fused: Arrays, in_jnp: Arrays, settings: Settings, layout: meshes.Layout
) -> tuple[Arrays, Options]:
    """Makes the part of h that is left to jnp. Returns the primitive's arrays and its options."""
    if of_branch := {n: in_jnp[n] for n in ("branch_bias", "branch_scale") if n in in_jnp}:
        gx = reverse.named("gx", fused["gx"], settings.options)  # branch_scale's gradient reads it.
        fused = {**fused, "gx": _branch(**_widened({"gx": gx, **of_branch}, settings, layout))}
    if "alpha" not in in_jnp:
        return fused, settings.options
    # jnp makes all of h, and the primitive is the norm of that array alone.
    terms = {"x": fused["x"], "gx": fused["gx"], "alpha": in_jnp["alpha"]}
    h = _sum(_widened(terms, settings, layout), fused.get("row_key"), settings, fused["x"].dtype)
    parameters = {name: fused[name] for name in ("gamma", "beta") if name in fused}
    return {"x": h, **parameters}, settings.options.bare()


def _primitive(
    arrays: Arrays, options: Options, y_dtype: DType, wide: DType, layout: meshes.Layout
) -> Arrays:
    if wide == np.float64:  # A primitive computes in float64 only if an operand has that dtype.
        arrays = {**arrays, "gamma": arrays.get("gamma", jnp.ones(())).astype(wide)}
    complete = operands.complete(FORWARD, arrays, layout, wide)
    options = dataclasses.replace(options, has_beta="beta" in arrays)
    group_ndim = complete["gamma"].ndim - layout.feature_ndim
    return vjp.outputs(Operation.on(complete, FORWARD, options, y_dtype, group_ndim), complete)


def _after(y: Array, parameters: Arrays, settings: Settings, layout: meshes.Layout) -> Array:
    """Applies the gamma and beta that are left to jnp, and gives y its dtype and sharding."""
    if parameters:
        y = _scaled_and_shifted(**_widened({"y": y, **parameters}, settings, layout))
    return meshes.split_like(y.astype(settings.y_dtype), layout.x)


def _widened(terms: Arrays, settings: Settings, layout: meshes.Layout) -> dict[str, Array]:
    """The terms in the arithmetic's dtype, with ranks and shardings that let jnp combine them."""
    wide = (term.astype(settings.wide) for term in terms.values())
    alike = [layout.broadcastable(jax.lax.broadcast_to_rank(t, layout.x.ndim)) for t in wide]
    return dict(zip(terms, meshes.vary_alike(alike), strict=True))


def _branch(
    gx: Array, branch_bias: Array | None = None, branch_scale: Array | None = None
) -> Array:
    biased = gx if branch_bias is None else gx + branch_bias
    return biased if branch_scale is None else _gated(biased, branch_scale)


def _sum(terms: Arrays, row_key: Array | None, settings: Settings, x_dtype: DType) -> Array:
    branch, options = terms["gx"], settings.options
    if row_key is not None:
        keep = dropout.keep(row_key, branch.shape[-settings.feature_ndim :], options.threshold)
        branch = jnp.where(keep, branch, 0)
    h = terms["alpha"] * terms["x"] + branch * options.branch_factor
    return _rounded(h, x_dtype) if options.return_sum else h


def _scaled_and_shifted(y: Array, gamma: Array | None = None, beta: Array | None = None) -> Array:
    scaled = y if gamma is None else y * gamma
    return scaled if beta is None else scaled + beta


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(h: Array, dtype: DType) -> Array:
    return formulas.rounded(h, dtype)


@_rounded.defjvp
def _unrounded_tangent(
    dtype: DType, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return _rounded(*primals, dtype), tangents[0]


@jax.custom_jvp
def _gated(branch: Array, gate: Array) -> Array:
    return branch * gate


def _gated_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The product rule, with the branch's inf and NaN taken as 0 in the gate's term.

    Dropout is applied after the gate. An inf that it drops has a cotangent of 0, and 0*inf would
    make the gate's gradient NaN.
    """
    branch, gate = primals
    factors = gate, jnp.where(jnp.isfinite(branch), branch, 0)
    first, *others = (
        t * f for t, f in zip(tangents, factors, strict=True) if not isinstance(t, SymbolicZero)
    )
    return _gated(branch, gate), sum(others, first)


_gated.defjvp(_gated_tangent, symbolic_zeros=True)
