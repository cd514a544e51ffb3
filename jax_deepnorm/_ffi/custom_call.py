"""Runs an operation as an XLA FFI call: widen, regroup, call, and undo both."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_deepnorm._ffi.grouping import Grouping, Shape
from jax_deepnorm._ffi.modules import target_name
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, Arrays, Element, names
from jax_deepnorm._rules import meshes

# A target's full name is "jax_deepnorm_<backend>_" followed by one of these. Their operands,
# results and attributes are defined in xla_ffi/common/buffers.h.
TARGETS = FORWARD_TARGET, BACKWARD_TARGET = "fwd_block", "bwd_block"

_EXPORT_ADVICE = "export with disabled_checks=jax_deepnorm.export_checks()"


@dataclasses.dataclass(frozen=True)
class CustomCall:
    backend: str
    op: Operation
    # The dtype in which the handler takes each kind of array.
    dtypes: Mapping[Element, np.dtype[np.number]] = dataclasses.field(hash=False)
    grouping: Grouping
    # The shape of the handler's scratch space, which is an extra float32 result after the others.
    workspace: Shape | None = None
    for_export: bool = False

    def __call__(self, arrays: Arrays) -> Arrays:
        """Runs the call. Any array that is not one of `op`'s operands is ignored."""
        arrays = {name: arrays[name] for name in names(self.op.operands)}
        operands = {name: jax.typeof(array) for name, array in arrays.items()}
        types = self.op.result_types(operands)

        def call(arrays: Arrays) -> Arrays:
            return self._call(arrays, types)

        if (mesh := meshes.explicit_mesh(operands.values())) is not None:
            # Regrouping is beyond what explicit sharding can infer, so leave it to the partitioner.
            shardings = {name: aval.sharding.update(mesh=mesh) for name, aval in types.items()}
            call = jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=shardings)
        # When jax.export refuses a custom call, the only text of ours in its error is the call's
        # location. So the advice goes into the call's name, which is part of that location.
        return (jax.named_call(call, name=_EXPORT_ADVICE) if self.for_export else call)(arrays)

    def _call(self, arrays: Arrays, types: Mapping[str, ShapedArray]) -> Arrays:
        operands = [
            self.grouping.to_kernel(slot.role, arrays[slot.name].astype(self.dtypes[slot.element]))
            for slot in self.op.operands
        ]
        results = _custom_call_p.bind(*operands, call=self)
        return {
            slot.name: self.grouping.from_kernel(slot.role, result, aval.shape).astype(aval.dtype)
            for slot, result, aval in zip(self.op.results, results, types.values(), strict=False)
        }


def _result_types(x: ShapedArray, *_: ShapedArray, call: CustomCall) -> list[ShapedArray]:
    results = [(call.grouping.shape(s.role), call.dtypes[s.element]) for s in call.op.results]
    results += [] if call.workspace is None else [(call.workspace, np.dtype(np.float32))]
    unsharded = x.sharding.update(spec=jax.sharding.PartitionSpec())
    return [x.update(shape=s, dtype=d, sharding=unsharded, weak_type=False) for s, d in results]


def _factor(index: int) -> str:
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def _sharding_rule(ctx: mlir.LoweringRuleContext, shared: Shape) -> str:
    """The rule that tells Shardy, XLA's sharding propagation, how the call may be split.

    A rule labels each axis with factors, as an einsum does with letters, and axes with the same
    factor are split alike. All arrays' leading axes share factors of the sizes in `shared`. Every
    other axis has a factor of its own.
    """
    factors: dict[tuple[object, int, int], str] = {}

    def axis(own: object, index: int, size: int) -> str:
        keys: list[tuple[object, int, int]] = [(own, index, size)]
        if index < len(shared):
            rest = size // shared[index]
            keys = [("shared", index, shared[index])]
            if rest > 1:
                keys.append(("rest", index, rest))
        return "".join(factors.setdefault(key, _factor(len(factors))) for key in keys)

    def mapping(aval: object) -> str:
        own, shape = object(), cast(ShapedArray, aval).shape
        return "[" + ", ".join(axis(own, *entry) for entry in enumerate(shape)) + "]"

    operands, results = (", ".join(map(mapping, side)) for side in (ctx.avals_in, ctx.avals_out))
    sizes = ", ".join(f"{factor}={size}" for (_, _, size), factor in factors.items())
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{sizes}}}, custom>"


def _attributes(op: Operation) -> dict[str, np.generic | str]:
    buffers = " -> ".join(" ".join(names(side)) for side in (op.operands, op.results))
    rstd = "rrms" if op.options.norm == "rms" else "rstd"
    if op.signature is FORWARD and op.options.is_replacement:
        rstd += "_or_0"
    attributes: dict[str, np.generic | str] = {
        "buffers": buffers.replace("rstd", rstd),
        "alpha": np.float32(op.options.alpha),
        # This attribute holds `branch_factor`. Stored exports use its name, so it cannot change.
        "gain": np.float32(op.options.branch_factor),
        "threshold": np.int32(op.options.threshold),
    }
    if op.signature is FORWARD:
        attributes["epsilon"] = np.float32(op.options.epsilon)
    return attributes


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value[ir.Type], call: CustomCall
) -> Sequence[ir.Value[ir.Type] | Sequence[ir.Value[ir.Type]]]:
    partitioning = None
    if call.grouping.group_ndim is not None:  # Without either attribute, XLA gathers the operands.
        shared = call.grouping.parameter[:-1]
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(shared))}),
            "sdy.sharding_rule": ir.Attribute.parse(_sharding_rule(ctx, shared)),
        }
    target = FORWARD_TARGET if call.op.signature is FORWARD else BACKWARD_TARGET
    lowering = jax.ffi.ffi_lowering(
        target_name(call.backend, target), extra_attributes=partitioning
    )
    return lowering(ctx, *operands, **_attributes(call.op))


# `jax.ffi.ffi_call` cannot attach a sharding rule. This stands in for it, during lowering only.
_custom_call_p = Primitive("deep_norm_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(_custom_call_p, _lower)
