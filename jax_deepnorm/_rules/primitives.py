"""The JAX primitives, and their rules for eager calls and batching.

Their derivatives are in jvp.py, and their lowering in _backends/lowering.py.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, SIGNATURES, Arrays, Role, Signature, by_name, names
from jax_deepnorm._rules import meshes
from jax_deepnorm._rules.caching import call_jitted


def bind(op: Operation, arrays: Arrays) -> dict[str, Array]:
    results = PRIMITIVES[op.signature].bind(*(arrays[n] for n in names(op.operands)), op=op)
    return by_name(op.results, map(checkable, results))


def checkable(result: Array) -> Array:
    """An identity that lets checkify see the result.

    checkify looks for NaN only after JAX's own primitives. A sum over no axes is one of those, and
    XLA removes it.
    """
    return jax.lax.reduce_sum(result, axes=())


def _result_types(*types: ShapedArray, op: Operation) -> list[ShapedArray]:
    return list(op.result_types(by_name(op.operands, types)).values())


def _eager(primitive: Primitive, *operands: Array, op: Operation) -> Sequence[Array]:
    checks = [
        (kind, test)
        for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf))
        if getattr(jax.config, f"jax_debug_{kind}s")
    ]
    # With jit disabled, or when debug_nans or debug_infs finds something, JAX runs a jitted
    # function eagerly, which would call this again without end. So all three are off, and we check
    # the results ourselves. jnp.isinf must run inside too, since it has an inf that would trigger
    # debug_infs.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results: Sequence[Array] = call_jitted(primitive.bind, *operands, op=op)
        for kind, test in checks:
            if any(test(result).any() for result in results):
                raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive.name}")
    return results


def _batch(
    _axis_data: object, operands: Sequence[Array], dims: Sequence[int | None], *, op: Operation
) -> tuple[Sequence[Array], Sequence[int | None]]:
    primitive, form = PRIMITIVES[op.signature], op.form
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, op=op), [None] * len(op.results)
    if late := _as_large_as_x(operands, dims, op):
        apart = jax.vmap(functools.partial(_with_applied_afterwards, late, op), tuple(dims))
        return apart(*meshes.vary_alike(meshes.share_mesh(operands))), [0] * len(op.results)
    is_parameter = [slot.role is Role.PARAMETER for slot in op.operands]
    shared = not any(d is not None and p for d, p in zip(dims, is_parameter, strict=True))
    # The mapped axis can be treated as more rows, unless each example needs its own parameters or
    # its own parameter gradients. Then it becomes an axis of groups.
    has_sums = bool(names(op.results, Role.PARAMETER))
    ndim = {
        slot.role: array.ndim if dim is None else array.ndim - 1
        for slot, array, dim in zip(op.operands, operands, dims, strict=True)
    }
    # If each example is one row, its parameter gradients are just that row's terms, with no sum.
    if shared and has_sums and ndim[Role.ACTIVATION] == ndim[Role.PARAMETER]:
        form, has_sums = dataclasses.replace(form, sums_by_row=True), False
    as_rows = shared and not has_sums
    axis = form.group_ndim if as_rows else 0
    mapped, mapped_dim = next((a, d) for a, d in zip(operands, dims, strict=True) if d is not None)

    def with_axis(array: Array, dim: int | None, is_parameter: bool) -> Array:
        if dim is not None:
            return jnp.moveaxis(array, dim, axis)
        return array if as_rows and is_parameter else meshes.repeat(array, axis, mapped, mapped_dim)

    operands = list(map(with_axis, meshes.share_mesh(operands), dims, is_parameter))
    if not as_rows:
        form = dataclasses.replace(form, group_ndim=form.group_ndim + 1)
    op = op.with_form(form)
    # With spmd_axis_name, only the mapped operands have come to vary over that mesh axis.
    return primitive.bind(*meshes.vary_alike(operands), op=op), [axis] * len(op.results)


def _as_large_as_x(
    operands: Sequence[Array], dims: Sequence[int | None], op: Operation
) -> tuple[str, ...]:
    """Of a replacement's gamma and beta, those that a `vmap` over single rows should leave to jnp.

    On one row, `fuse` cannot tell a gate from gamma, or a residual from beta. As a group for each
    row, they would cost a copy of every parameter, and of its gradient, for each row.
    """
    if op.signature is not FORWARD or not op.options.is_replacement:
        return ()
    arrays, axes = by_name(op.operands, operands), by_name(op.operands, dims)

    def size(name: str) -> int:
        return math.prod(n for axis, n in enumerate(arrays[name].shape) if axis != axes[name])

    if size("x") != size("gamma"):
        return ()
    if axes["gamma"] is not None:
        return "gamma", "beta"
    return () if axes["beta"] is None else ("beta",)


def _with_applied_afterwards(late: Sequence[str], op: Operation, *operands: Array) -> list[Array]:
    arrays = by_name(op.operands, operands)
    gamma, beta = arrays["gamma"], arrays["beta"]
    neutral = {
        "gamma": jnp.ones(gamma.shape, gamma.dtype),
        "beta": jnp.zeros(beta.shape, beta.dtype),
    }
    early = arrays | {name: neutral[name] for name in late}
    alike = meshes.vary_alike(meshes.share_mesh(list(early.values())))
    results, axes = bind(op, by_name(op.operands, alike)), formulas.Axes(arrays, op)
    rest = neutral | {name: arrays[name] for name in late}
    results["y"] = formulas.scale_and_shift(results["y"].astype(axes.dtype), rest, axes)
    return list(results.values())


def _define(signature: Signature) -> Primitive:
    primitive = Primitive(f"deep_norm_{signature.name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    primitive.def_impl(functools.partial(_eager, primitive))
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive


PRIMITIVES = {signature: _define(signature) for signature in SIGNATURES}
