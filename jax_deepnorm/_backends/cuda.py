"""The "cuda" backend: our own kernels for NVIDIA GPUs."""

import dataclasses
import functools

import jax

from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._backends.native import NativeBackend
from jax_deepnorm._backends.xla.gpu.backward import dx_from_dgx, stores_dgx_alone
from jax_deepnorm._ffi import modules
from jax_deepnorm._ffi.grouping import Grouping, Shape
from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, Arrays, Role, names

_MODULE = modules.Module(
    "_jax_deepnorm_cuda",
    "JAX_DEEPNORM_CUDA=ON pip install .",
    " -C cmake.define.JAX_DEEPNORM_CUDA=ON",
)

# A slab is the consecutive rows of a group that one thread block takes in the backward. The
# backward starts a block on each multiprocessor, and no card has more multiprocessors than this.
_MOST_SLABS = 256
# In a slab, so that the slabs' partial sums take little memory beside the activations.
_FEWEST_ROWS = 8


@functools.cache
def _probe(handlers: modules.Handlers, ordinal: int) -> str:
    module = modules.register(handlers)
    try:
        return str(module.probe(ordinal))
    except RuntimeError as mismatch:
        raise modules.Unavailable(str(mismatch)) from None


@dataclasses.dataclass(frozen=True)
class _DxFromDgx:
    kernel: Plan
    op: Operation

    def __call__(self, arrays: Arrays) -> Arrays:
        results, axes = self.kernel(arrays), formulas.Axes(arrays, self.op)
        dx = dx_from_dgx(results["dgx"], arrays, self.op, axes)
        return {**results, "dx": dx}


class Cuda(NativeBackend):
    name = "cuda"
    platforms = ("cuda",)
    default_on = ()  # XLA cannot fuse its neighbours into it, so on some calls "xla" is quicker.
    checked_in_depth = True
    # XLA never finds a target that is registered for a lower-case "cuda".
    handlers: modules.Handlers = modules.Handlers(_MODULE, "cuda", name, "CUDA")

    def prepare(self, platform: str) -> str:
        ordinal = jax.local_devices(backend=platform)[0].local_hardware_id
        return f"{_probe(self.handlers, ordinal)}; used only when named"

    def plan(self, call: Call) -> Plan:
        if call.op.uses("dx") and stores_dgx_alone(call.op):
            return _DxFromDgx(super().plan(call.narrowed(call.op.without(["dx"]))), call.op)
        return super().plan(call)

    def workspace(self, call: Call, grouping: Grouping) -> Shape | None:
        """Scratch space for the backward: each slab's partial sums of the parameters' gradients."""
        if call.op.signature is FORWARD:
            return None
        sums = len(names(call.op.results, Role.PARAMETER))
        slabs = jax.core.min_dim(
            (_MOST_SLABS * call.devices - 1) // grouping.groups + 1,
            (grouping.rows - 1) // _FEWEST_ROWS + 1,
        )
        # If a group is a single slab, its block writes the results directly, and needs no space.
        return (*grouping.parameter[:-1], 0 if slabs == 1 else slabs, sums, grouping.width)
