"""Lowers each primitive by the plan of the backend that is chosen for it."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import cast

from jax import Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_deepnorm._backends import choice, xla
from jax_deepnorm._backends.base import Call
from jax_deepnorm._ffi import modules
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import by_name, names
from jax_deepnorm._rules.primitives import PRIMITIVES


def register() -> None:
    # In a multi-platform export, JAX lowers separately for each platform that has a rule of its own
    # here. It refuses to register a rule under a plugin's name, so plugins use the default rule,
    # None.
    for primitive in PRIMITIVES.values():
        for platform in (None, "cpu", *xla.GPU_PLATFORMS):
            mlir.register_lowering(primitive, _lower, platform)
    modules.register_where_safe(row.handlers for row in choice.TABLE.values() if row.handlers)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value[ir.Type], op: Operation
) -> Sequence[ir.Value[ir.Type]]:
    module = ctx.module_context
    calls = [
        Call(
            op,
            by_name(op.operands, cast(Sequence[ShapedArray], ctx.avals_in)),
            platform,
            _partitioned_devices(module),
            module.lowering_parameters.for_export,
        )
        for platform in ctx.platforms or module.platforms
    ]
    plan, *others = map(xla.Xla().plan if _for_tensorflow(module) else choice.plan, calls)
    if any(other != plan for other in others):
        plan = xla.portable_plan(calls[0])

    def function(*arrays: Array) -> list[Array]:
        results = plan(by_name(op.operands, arrays))
        return [results[name] for name in names(op.results)]

    lowered: Sequence[ir.Value[ir.Type]] = mlir.lower_fun(function)(ctx, *operands)
    return lowered


def _for_tensorflow(module: mlir.ModuleContext) -> bool:
    """Whether jax2tf is exporting inside a `tf.function`.

    TensorFlow's runtime has none of our handlers, so such a program must use the jnp formulas.
    """
    tensorflow = sys.modules.get("tensorflow")
    return bool(
        module.lowering_parameters.for_export and tensorflow and tensorflow.inside_function()
    )


def _partitioned_devices(module: mlir.ModuleContext) -> int:
    context = module.axis_context
    if hasattr(context, "mesh") and hasattr(context, "manual_axes"):  # Inside shard_map.
        sizes = context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)
