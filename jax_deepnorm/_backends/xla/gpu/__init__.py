"""The jnp formulas, arranged so that XLA's GPU compiler makes few passes over memory.

A *chain* is a series of sums along rows in which each sum feeds the next step, as in a mean and
then a variance. XLA fuses a chain into one kernel only if it has one result, and if each sum is
combined again with the array that was summed, as in `h - mean(h)`. Otherwise each sum ends a
kernel.

When two kernels need the same intermediate value, XLA stores it in float32, where recomputing it
would move fewer bytes. The optimization barriers in these files are there to prevent that.

A small change here can add a whole pass, so check each with `make bench-gpu-bytes`.
"""

import dataclasses

import jax

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._backends.xla.gpu import backward, forward, packed_mask, runs
from jax_deepnorm._backends.xla.gpu.axes import GpuAxes, Strategy
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, Arrays

SCOPE = "deep_norm_gpu_formulas"  # Names their kernels in a profile.


@dataclasses.dataclass(frozen=True)
class _Formulas:
    op: Operation
    strategy: Strategy
    runs: runs.Runs | None

    @jax.named_scope(SCOPE)
    def __call__(self, arrays: Arrays) -> Arrays:
        axes = GpuAxes(arrays, self.op, self.runs)
        return self.strategy(packed_mask.added_to(arrays, self.op, axes), self.op, axes)


def plan(call: Call) -> Plan:
    op, is_sharded = call.op, call.devices > 1
    axes = GpuAxes(call.operands, op)
    if op.signature is FORWARD:
        return _Formulas(op, forward.choose(op, axes), runs=None)
    chosen_runs = runs.choose(call.stream, axes.summed, call.devices)
    axes = GpuAxes(call.operands, op, chosen_runs)
    return _Formulas(op, backward.choose(op, axes, is_sharded), chosen_runs)
