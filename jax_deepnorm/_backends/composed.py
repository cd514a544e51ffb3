"""Runs the whole block on kernels that know only the bare formula, with the rest in jnp."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._rules import formulas
from jax_deepnorm._rules.signatures import (
    BACKWARD,
    BACKWARD_FROM_SUM,
    BARE_SUMS,
    FORWARD,
    SIGNATURES,
    Arrays,
    Options,
)

_FLOAT32 = np.dtype(np.float32)
_KERNELS = {signature.name: signature for signature in SIGNATURES}
_KERNELS[BACKWARD_FROM_SUM.name] = BACKWARD


def _bare(call: Call) -> Call:
    """The same call with no option of the block, and with both of the norm's own sums."""
    given, types = call.options, dict(call.operands)
    options = dataclasses.replace(given, present=BARE_SUMS, gain=1.0, threshold=0, return_sum=False)
    if given.return_sum:
        # The kernel takes h as both of its terms, which spares it an array of zeros.
        h = types[call.signature.stream]
        h = h if call.signature.name == FORWARD.name else h.update(dtype=_FLOAT32)
        options, types = dataclasses.replace(options, alpha=0.0), types | {"x": h, "gx": h}
    elif given.has_block:
        # The kernel adds two float32 terms, and its dgx is then dh, unrounded.
        options = dataclasses.replace(options, alpha=1.0, gx_dtype=_FLOAT32)
        types |= {n: t.update(dtype=_FLOAT32) for n, t in types.items() if n in ("x", "gx")}
    signature = _KERNELS[call.signature.name].used_by(options)
    operands = {slot.name: types[slot.name] for slot in signature.operands}
    return dataclasses.replace(call, signature=signature, options=options, operands=operands)


@dataclasses.dataclass(frozen=True)
class _Composed:
    kernel: Plan
    operands: tuple[str, ...]  # The kernel's.
    options: Options

    def __call__(self, arrays: Arrays) -> Arrays:
        options = self.options
        if not (options.has_block or options.return_sum):
            return self.kernel(arrays)
        axes, operands, stored = formulas.Axes(arrays, options), dict(arrays), {}
        if "h" in arrays:
            operands["x"] = operands["gx"] = formulas.widen(arrays["h"], axes.dtype)
        elif options.return_sum:
            h, dtype = formulas.residual_sum(arrays, options, axes), arrays["x"].dtype
            operands["x"] = operands["gx"] = stored["h"] = formulas.rounded(h, dtype).astype(dtype)
        elif "x" in self.operands:
            operands["x"], operands["gx"] = formulas.terms(arrays, options, axes)
        results = dict(self.kernel({name: operands[name] for name in self.operands}))
        if "y" in results:
            return results | stored | {"y": results["y"].astype(arrays["x"].dtype)}
        return results | formulas.through_the_sum(results["dgx"], arrays, options, axes)


def plan(call: Call, plan_kernel: Callable[[Call], Plan]) -> Plan:
    bare = _bare(call)
    return _Composed(plan_kernel(bare), tuple(bare.operands), call.options)
