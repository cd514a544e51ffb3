"""Runs the whole block on kernels that know only the bare formula, with the rest in jnp."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._rules import formulas
from jax_deepnorm._rules.signatures import BARE_SUMS, SIGNATURES, Arrays, Options


def _bare(call: Call) -> Call:
    """The same call with no option of the block, and with both of the norm's own sums."""
    options = dataclasses.replace(call.options, present=BARE_SUMS, gain=1.0, threshold=0)
    signature = next(s for s in SIGNATURES if s.name == call.signature.name).used_by(options)
    operands = {slot.name: call.operands[slot.name] for slot in signature.operands}
    if call.options.has_block:
        # The kernel adds two float32 terms, and its dgx is then dh, unrounded.
        options = dataclasses.replace(options, alpha=1.0, gx_dtype=np.dtype(np.float32))
        operands |= {n: t.update(dtype=np.float32) for n, t in operands.items() if n in ("x", "gx")}
    return dataclasses.replace(call, signature=signature, options=options, operands=operands)


@dataclasses.dataclass(frozen=True)
class _Composed:
    kernel: Plan
    operands: tuple[str, ...]  # The kernel's.
    options: Options

    def __call__(self, arrays: Arrays) -> Arrays:
        if not self.options.has_block:
            return self.kernel(arrays)
        axes, operands = formulas.Axes(arrays, self.options), dict(arrays)
        if "x" in self.operands:
            operands["x"], operands["gx"] = formulas.terms(arrays, self.options, axes)
        results = dict(self.kernel({name: operands[name] for name in self.operands}))
        if "y" in results:
            return results | {"y": results["y"].astype(arrays["x"].dtype)}
        return results | formulas.through_the_sum(results["dgx"], arrays, self.options, axes)


def plan(call: Call, plan_kernel: Callable[[Call], Plan]) -> Plan:
    bare = _bare(call)
    return _Composed(plan_kernel(bare), tuple(bare.operands), call.options)
