"""What users can ask about the table of backends."""

import contextlib
from typing import NamedTuple

import jax

from jax_deepnorm._backends.base import Backend
from jax_deepnorm._backends.choice import TABLE
from jax_deepnorm._backends.xla import Xla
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


def here(name: str | None) -> Backend:
    """The backend with the name that `resolve` gave, or else the default platform's own."""
    if name is not None:
        return TABLE[name]
    own = (each for each in TABLE.values() if jax.default_backend() in each.default_on)
    return next((each for each in own if find_device(each)[0]), TABLE[Xla.name])


def backends() -> tuple[BackendStatus, ...]:
    """A named tuple `(name, available, details)` for each backend.

    `details` says what the backend runs on here, or why it cannot run.
    """
    found = {name: find_device(backend) for name, backend in TABLE.items()}
    return tuple(
        BackendStatus(name, device is not None, details)
        for name, (device, details) in found.items()
    )


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls.

    Without them it raises `Cannot serialize code with custom calls whose targets have no
    compatibility guarantees`.

    ```python
    import jax
    import jax.numpy as jnp

    from jax_deepnorm import deep_norm, export_checks

    function = jax.jit(lambda x, gx: deep_norm(x, gx, alpha=2))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    exported = jax.export.export(function, disabled_checks=export_checks())(rows, rows)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    x, gx = jax.random.normal(jax.random.key(0), (2, 5, 8))
    assert jnp.allclose(loaded.call(x, gx), function(x, gx))
    ```

    Import `jax_deepnorm` before running a loaded artifact. It keeps working in later releases of
    this package, but JAX may refuse one that is more than six months old, unless
    `jax_export_deserialize_expired_versions` is set.
    """
    targets = set(TARGETS)
    # A program may call a loaded export that uses older targets, so allow every one with a handler.
    with contextlib.suppress(Unavailable):
        targets.update(NATIVE.load().cpu)
    return [
        jax.export.DisabledSafetyCheck.custom_call(target_name(backend.name, target))
        for backend in TABLE.values()
        if backend.handlers
        for target in sorted(targets)
    ]
