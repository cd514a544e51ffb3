"""Runs a backward whose rows each want their own parameter gradients.

A kernel would need a copy of every parameter for each row. So it makes dx and dgx alone, and jnp
makes the rest, which XLA can fuse into whatever adds them up.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_deepnorm._backends import xla
from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._op.signatures import Arrays, Element


@dataclasses.dataclass(frozen=True)
class _ByRow:
    kernel: Plan
    operands: tuple[str, ...]  # The kernel's.
    formula: Plan

    def __call__(self, arrays: Arrays) -> Arrays:
        results = self.kernel({name: arrays[name] for name in self.operands})
        found = {name: results[name] for name in ("dx", "dgx") if name in results}
        # A row's dbranch_bias is its dgx. In float32, dgx has not been rounded, so it serves as
        # both.
        if "dgx" in found and found["dgx"].dtype == np.float32:
            found["dbranch_bias"] = found["dgx"]
        return {**self.formula(arrays), **found}


def plan(call: Call, plan_kernel: Callable[[Call], Plan]) -> Plan:
    sums = [slot.name for slot in call.op.results if slot.element is Element.WIDE]
    op = call.op.without(sums + [slot.name for slot in call.op.operands if slot.only_for])
    unsummed = call.narrowed(op.with_form(dataclasses.replace(op.form, sums_by_row=False)))
    return _ByRow(plan_kernel(unsummed), tuple(unsummed.operands), xla.portable_plan(call))
