"""The table of backends, and which of them runs a call."""

import contextlib
import functools
import os
import warnings
from typing import Literal

import numpy as np

from jax_deepnorm._backends.ascend import Ascend
from jax_deepnorm._backends.base import Backend, Call, Plan, Refused
from jax_deepnorm._backends.cpu import Cpu
from jax_deepnorm._backends.cuda import Cuda
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._ffi.modules import Unavailable, local_device
from jax_deepnorm._op.signatures import DType

Implementation = Literal["xla", "cpu", "cuda", "ascend"]
TABLE: dict[str, Backend] = {row.name: row for row in (Xla(), Cpu(), Cuda(), Ascend())}

VARIABLE = "JAX_DEEPNORM_IMPLEMENTATION"
_FROM_ENVIRONMENT = os.environ.get(VARIABLE) or None


def resolve(implementation: str | None, dtype: DType, split_rows: bool) -> str | None:
    """The backend's name for the primitive, or None to choose by platform when it is lowered.

    `dtype` is that of the arithmetic. If rows are split among devices, the default is "xla": a
    kernel would have to gather them, while the jnp formulas exchange only each row's sums.
    """
    name = _FROM_ENVIRONMENT if implementation is None else implementation
    if name is None:
        return Xla.name if dtype == np.float64 or split_rows else None
    if name not in (names := tuple(TABLE)):
        source = VARIABLE if implementation is None else "implementation"
        raise ValueError(f"{source} must be one of {names} or left out, got {name!r}.")
    if dtype == np.float64 and not TABLE[name].takes_float64:
        raise ValueError(_cannot_run(name, "it has no float64 kernel; cast the arrays to float32"))
    return str(name)


def takes_split_rows(name: str | None) -> bool:
    """Whether a backend, as `resolve` names it, can work on rows that are split among devices."""
    return name is not None and TABLE[name].takes_split_rows


def plan(call: Call) -> Plan:
    name = call.op.options.implementation
    return _plan_default(call) if name is None else _plan_named(TABLE[name], call)


def _plan_named(backend: Backend, call: Call) -> Plan:
    if backend.platforms is not None:
        if call.platform not in backend.platforms:
            reason = f"it needs the platform {' or '.join(backend.platforms)}, not {call.platform}"
            raise ValueError(_cannot_run(backend.name, reason))
        # With no such device here, as in an export for another machine, there is nothing to
        # prepare.
        if local_device(call.platform):
            try:
                backend.prepare_for(call)
            except Unavailable as reason:
                raise RuntimeError(_cannot_run(backend.name, reason)) from None
    try:
        return backend.plan(call)
    except Refused as reason:
        raise ValueError(_cannot_run(backend.name, reason)) from None


def _plan_default(call: Call) -> Plan:
    for backend in TABLE.values():
        if call.platform in backend.default_on and local_device(call.platform):
            try:
                backend.prepare_for(call)
            except Unavailable as reason:
                _warn_once(backend.name, str(reason))
                continue
            with contextlib.suppress(Refused, Unavailable):
                return backend.plan(call)
    return TABLE[Xla.name].plan(call)


def _cannot_run(name: str, reason: object) -> str:
    origin = f" (set by {VARIABLE})" if name == _FROM_ENVIRONMENT else ""
    return f"implementation={name!r}{origin} cannot run: {reason}\nimplementation='xla' always can."


@functools.cache
def _warn_once(name: str, reason: str) -> None:
    warnings.warn(
        f"jax_deepnorm is using its slower jnp lowering, because {name!r} cannot run: {reason}. "
        f"Set {VARIABLE}=xla to accept that without this warning.",
        RuntimeWarning,
        stacklevel=1,
    )
