"""The "cpu" backend: our SIMD kernels, on XLA's thread pool."""

from jax_deepnorm._backends.native import NativeBackend
from jax_deepnorm._ffi import modules


class Cpu(NativeBackend):
    name = "cpu"
    platforms = default_on = ("cpu",)
    handlers: modules.Handlers = modules.Handlers(modules.NATIVE, "cpu", name, "cpu")
    setting = "JAX_DEEPNORM_CPU_ISA"

    def prepare(self, platform: str) -> str:
        try:
            return f"{modules.register(self.handlers).cpu_instruction_set()} kernels"
        except ValueError as error:
            raise modules.Unavailable(str(error)) from None
