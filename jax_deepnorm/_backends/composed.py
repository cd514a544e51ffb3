"""Runs any call on kernels that know only `LayerNorm(alpha*x + gx)`, with the rest in jnp."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import BACKWARD, EXTRAS, FORWARD, Arrays, Element, names


def _has_one_term(op: Operation) -> bool:
    """Whether the kernel is to normalise one array: the h of `return_sum`, or an x with no branch.

    That array is passed as both x and gx, with an alpha of 0, which avoids making an array of
    zeros.
    """
    return op.options.return_sum or not op.has_branch


def _bare(call: Call) -> Call:
    """The call that the kernel gets: it has no extras and no h, and a backward has both sums.

    Those sums are dbeta and dgamma, which the kernel returns whether or not they are wanted.
    """
    op = call.op
    types = {n: aval for n, aval in call.operands.items() if n not in ("h", *names(EXTRAS))}
    options = op.options.bare()
    if _has_one_term(op) or op.has_extras:
        # The kernel's dgx is h's gradient, and jnp may derive other gradients from it. Passing the
        # terms in float32 keeps it from being rounded first.
        is_final = _has_one_term(op) and (op.signature is FORWARD or not op.has_branch)
        types["x"] = types["gx"] = call.stream.update(dtype=None if is_final else np.float32)
        options = dataclasses.replace(options, alpha=0.0 if _has_one_term(op) else 1.0)
    signature = FORWARD if op.signature is FORWARD else BACKWARD
    bare = Operation.on(types, signature, options, op.dtype(Element.OUTPUT), op.form.group_ndim)
    return dataclasses.replace(call, operands=types).narrowed(bare)


@dataclasses.dataclass(frozen=True)
class _Composed:
    kernel: Plan
    op: Operation

    def __call__(self, arrays: Arrays) -> Arrays:
        op = self.op
        axes, operands, stored = formulas.Axes(arrays, op), dict(arrays), {}
        if not op.has_branch:
            operands["gx"] = arrays["x"]
        elif "h" in arrays:
            operands["x"] = operands["gx"] = axes.widen(arrays["h"])
        elif op.options.return_sum:
            h, dtype = formulas.residual_sum(arrays, op, axes), arrays["x"].dtype
            operands["x"] = operands["gx"] = stored["h"] = formulas.rounded(h, dtype).astype(dtype)
        elif op.has_extras:
            x, gx = (axes.widen(arrays[name]) for name in ("x", "gx"))
            operands["x"], operands["gx"] = formulas.terms(x, gx, arrays, op, axes)
        results = dict(self.kernel(operands))
        if "y" in results or not (_has_one_term(op) or op.has_extras):
            return results | stored
        return results | formulas.through_the_sum(results["dgx"], arrays, op, axes)


def plan(call: Call, plan_kernel: Callable[[Call], Plan]) -> Plan:
    return _Composed(plan_kernel(_bare(call)), call.op)
