"""Runs any RMS norm on kernels that know only `h * rrms * gamma`, with the rest in jnp."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax import Array

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import BACKWARD, FORWARD, Arrays, Element


def _stays_narrow(op: Operation) -> bool:
    """Whether the kernel may work in x's dtype, which rounds its input and its result to that."""
    if op.dtype(Element.OUTPUT) != op.dtype(Element.STREAM):
        return False
    if op.signature is FORWARD:
        return not op.options.has_beta and (op.options.return_sum or not op.has_branch)
    # A plain pre-norm step only adds the returned h's cotangent to the kernel's dx, so a rounded dx
    # will do. Multiplying dx by a factor, or summing it over rows, needs it unrounded.
    is_plain_step = op.uses("h") and op.options.alpha == 1 and not op.has_extras
    is_alike = op.dtype(Element.BRANCH) == op.dtype(Element.STREAM)
    return not op.has_branch or (is_plain_step and is_alike)


def _bare(call: Call) -> Call:
    """The norm of h alone, with no beta."""
    op = call.op
    h = call.stream.update(dtype=None if _stays_narrow(op) else np.float32)
    types = {**call.operands, "x": h, "dy": h}
    options = dataclasses.replace(op.options.bare(), alpha=1.0)
    signature = FORWARD if op.signature is FORWARD else BACKWARD
    bare = Operation.on({"x": h}, signature, options, group_ndim=op.form.group_ndim)
    return dataclasses.replace(call, operands=types).narrowed(
        bare.without(["beta", "dbeta", "dgx"])
    )


@dataclasses.dataclass(frozen=True)
class _Composed:
    kernel: Plan
    op: Operation

    def __call__(self, arrays: Arrays) -> Arrays:
        op, axes = self.op, formulas.Axes(arrays, self.op)
        h = self._sum(arrays, axes)
        operands = {**arrays, "x": h if _stays_narrow(op) else axes.widen(h)}
        results = self.kernel(operands)
        if op.signature is FORWARD:
            y = results["y"] + axes.per_row(arrays["beta"]) if op.options.has_beta else results["y"]
            return {"y": y.astype(axes.y_dtype), "h": h, "rstd": results["rstd"]}
        found = formulas.through_the_sum(results["dx"].astype(axes.dtype), arrays, op, axes)
        dbeta = axes.over_rows(axes.widen(arrays["dy"]))
        return found | {"dgamma": results["dgamma"], "dbeta": dbeta}

    def _sum(self, arrays: Arrays, axes: formulas.Axes) -> Array:
        if "h" in arrays:
            return arrays["h"]
        if not self.op.has_branch:
            return arrays["x"]
        h, dtype = formulas.residual_sum(arrays, self.op, axes), arrays["x"].dtype
        return formulas.rounded(h, dtype).astype(dtype) if self.op.options.return_sum else h


def plan(call: Call, plan_kernel: Callable[[Call], Plan]) -> Plan:
    return _Composed(plan_kernel(_bare(call)), call.op)
