"""Imports the compiled modules and registers their handlers with XLA."""

import contextlib
import dataclasses
import functools
import importlib
import pathlib
import re
from collections.abc import Iterable
from types import ModuleType

import jax
import jaxlib

from jax_deepnorm import _compat


class Unavailable(RuntimeError):
    """A backend cannot run here. The message says why, and what to do."""


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    install: str = "pip install ."
    rebuild_options: str = ""

    def load(self) -> ModuleType:
        try:
            return importlib.import_module(self.name)
        except ImportError as error:
            raise Unavailable(
                f"its compiled module did not load ({error}); reinstall jax_deepnorm with "
                f"`{self.install}`"
            ) from None


NATIVE = Module("_jax_deepnorm_native")

# Without --no-build-isolation, pip would build against the oldest supported jaxlib's headers again.
REBUILD = (
    "pip install scikit-build-core pybind11 cmake ninja ziglang==0.17.1 && "
    "pip install --no-build-isolation ."
)


@dataclasses.dataclass(frozen=True)
class Handlers:
    """One backend's handlers for one platform."""

    module: Module
    attribute: str  # The name of the module's dict from target names to capsules.
    backend: str
    xla_platform: str


def target_name(backend: str, target: str) -> str:
    """Saved `jax.export` artifacts hold these names, so they never change."""
    return f"jax_deepnorm_{backend}_{target}"


@functools.cache
def register(handlers: Handlers) -> ModuleType:
    """Registers the handlers with XLA, and returns their module.

    Call this only after the platform has started. Before that, JAX puts the registration off until
    start-up, where a mismatch of FFI versions would stop all of JAX, and not only this backend.
    """
    module = handlers.module.load()
    try:
        for name, capsule in getattr(module, handlers.attribute).items():
            target = target_name(handlers.backend, name)
            jax.ffi.register_ffi_target(target, capsule, platform=handlers.xla_platform)
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
    except Exception as error:  # Plugins raise types of their own.
        raise Unavailable(
            f"XLA refused its handlers under jaxlib {jaxlib.__version__} ({error}); rebuild "
            f"jax_deepnorm against this jaxlib with `{REBUILD}{handlers.module.rebuild_options}`"
        ) from None
    return module


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def register_where_safe(every: Iterable[Handlers]) -> None:
    """Registers handlers at import, so that a loaded export finds them, if XLA is sure to accept.

    That is so if jaxlib's FFI version is the one that they were built for, or a later one that we
    have tested. Otherwise registration waits for first use. We cannot start a platform here to find
    out, because `jax.distributed.initialize` must come before any platform starts.
    """
    with contextlib.suppress(OSError):
        version = _jaxlib_ffi_version()
        for handlers in every:
            with contextlib.suppress(Unavailable):
                built = handlers.module.load().ffi_version
                if built <= version <= max(built, _compat.NEWEST_TESTED_FFI):
                    register(handlers)


def local_device(platform: str) -> jax.Device | None:
    """The platform's first local device. Asking for it starts JAX's platforms.

    None means that this process has no such device, and is only lowering for it, as in an export.
    """
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None
