"""The "cuda" backend: our own kernels for NVIDIA GPUs."""

import jax

from jax_deepnorm._backends.base import Call
from jax_deepnorm._backends.native import NativeBackend
from jax_deepnorm._ffi import modules
from jax_deepnorm._ffi.grouping import Grouping, Shape
from jax_deepnorm._rules.signatures import FORWARD

_MODULE = modules.Module("_jax_deepnorm_cuda", "nvcc", " -C cmake.define.JAX_DEEPNORM_CUDA=ON")


class Cuda(NativeBackend):
    name = "cuda"
    platforms = ("cuda",)
    default_on = ()  # Not until it has passed the tests, and beaten "xla", on a real GPU.
    # XLA never finds a target that is registered for a lower-case "cuda".
    handlers: modules.Handlers = modules.Handlers(_MODULE, "cuda", name, "CUDA")

    def prepare(self, platform: str) -> str:
        return f"built for {modules.register(self.handlers).architectures}; used only when named"

    def workspace(self, call: Call, grouping: Grouping) -> Shape | None:
        """Partial sums of dbeta and dgamma: a pair for each block that may share a group's rows."""
        if call.signature.name == FORWARD.name:
            return None
        groups, rows = grouping.groups, grouping.rows
        # 1024 blocks fill a GPU, and 16 rows a block keep the sums small beside the activations.
        blocks = jax.core.min_dim((1024 * call.devices + groups - 1) // groups, (rows + 15) // 16)
        # A block that has a group to itself writes the results directly.
        return (*grouping.parameter[:-1], 0 if blocks == 1 else blocks, 2, grouping.width)
