"""The "xla" backend: the jnp formulas, which run every call on every platform."""

import dataclasses

from jax_deepnorm._backends.base import Backend, Call, Plan
from jax_deepnorm._backends.xla import gpu, portable
from jax_deepnorm._op.formulas import Formula
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import Arrays
from jax_deepnorm._rules import meshes

GPU_PLATFORMS = ("cuda", "rocm")


@dataclasses.dataclass(frozen=True)
class _Inline:
    formula: Formula
    op: Operation

    def __call__(self, arrays: Arrays) -> Arrays:
        return self.formula(arrays, self.op)


def portable_plan(call: Call) -> Plan:
    return _Inline(portable.FORMULAS[call.op.signature], call.op)


class Xla(Backend):
    name = "xla"
    platforms = None
    takes_float64 = takes_split_rows = True

    def prepare(self, platform: str) -> str:
        return "jnp formulas, on every platform"

    def plan(self, call: Call) -> Plan:
        # The GPU's formulas take several sums in one reduction. If a row is split among devices,
        # XLA would gather every device's part for that, so such a call uses the portable formulas.
        split = meshes.splits_rows(call.stream, call.op.feature_ndim(call.operands))
        if call.platform in GPU_PLATFORMS and not split:
            return gpu.plan(call)
        return portable_plan(call)
