"""What users can ask about the table of backends."""

import contextlib
from typing import NamedTuple

import jax

from jax_deepnorm._backends.base import Backend
from jax_deepnorm._backends.choice import TABLE
from jax_deepnorm._ffi.custom_call import TARGETS
from jax_deepnorm._ffi.modules import NATIVE, Unavailable, local_device, target_name


class BackendStatus(NamedTuple):
    name: str
    available: bool
    details: str  # What it runs on, or why it cannot run.


def find_device(backend: Backend) -> tuple[jax.Device | None, str]:
    """A device that the backend can run on, if any, and its details or why there is none."""
    notes: list[str] = []
    platforms = backend.platforms or (jax.default_backend(),)
    for platform in platforms:
        if device := local_device(platform):
            try:
                return device, "; ".join([backend.prepare(platform), *notes])
            except Unavailable as reason:
                notes.append(str(reason))
    return None, "; ".join(dict.fromkeys(notes)) or f"JAX has no {platforms[0]} device"


def backends() -> tuple[BackendStatus, ...]:
    """Each backend's name, whether it can run here, and its details or why not."""
    found = {name: find_device(backend) for name, backend in TABLE.items()}
    return tuple(
        BackendStatus(name, device is not None, details)
        for name, (device, details) in found.items()
    )


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls."""
    targets = set(TARGETS)
    with contextlib.suppress(Unavailable):  # A program may call an export that has older ones.
        targets.update(NATIVE.load().cpu)
    return [
        jax.export.DisabledSafetyCheck.custom_call(target_name(backend.name, target))
        for backend in TABLE.values()
        if backend.handlers
        for target in sorted(targets)
    ]
