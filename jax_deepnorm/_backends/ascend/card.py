"""Which card a platform uses, and which of CANN's libraries has a norm's operators."""

from types import ModuleType
from typing import NamedTuple

import jax

from jax_deepnorm._ffi.modules import NATIVE, Unavailable
from jax_deepnorm._op.options import Norm

# Each plugin's JAX platform, and the name under which it takes handlers.
PLUGINS = {"npu": "npu", "ascend": "ASCEND"}


class Card(NamedTuple):
    number: int
    soc: str  # The product's name in CANN, such as "Ascend910B3".


def find(platform: str) -> Card:
    """The card of a live platform. The CPU's is the one that calls are offloaded to."""
    native = _binding()
    try:
        if platform == "cpu":
            number = native.ascend_offload_device()
        else:
            number = jax.local_devices(backend=platform)[0].local_hardware_id or 0
        return Card(number, native.ascend_soc(number))
    except (RuntimeError, ValueError) as error:
        raise Unavailable(str(error)) from None


def library(norm: Norm) -> str:
    try:
        return str(_binding().ascend_library(norm == "rms"))
    except RuntimeError as error:
        raise Unavailable(str(error)) from None


def _binding() -> ModuleType:
    native = NATIVE.load()
    if not hasattr(native, "ascend_offload"):
        raise Unavailable("Huawei's toolkit, CANN, exists only for Linux")
    return native
