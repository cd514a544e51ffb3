"""Everything that differs between the supported versions of JAX."""

from typing import Any

import jax

# The newest XLA FFI API that the tests have seen load our handlers (jaxlib 0.12.2).
NEWEST_TESTED_FFI = (0, 6)

reshard = jax.reshard if hasattr(jax, "reshard") else jax.sharding.reshard


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """The `shard_map` axes along which `array` differs between devices."""
    aval = jax.typeof(array)
    return frozenset(
        aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    )


def to_varying(array: jax.Array, axes: tuple[Any, ...]) -> Any:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]
