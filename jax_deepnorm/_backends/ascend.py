"""The "ascend" backend: CANN's operators, offloaded from the CPU or resident under a plugin."""

import functools
import math
import os
from types import ModuleType
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_deepnorm._backends import composed_rms, known_answer, overflow
from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._backends.native import FLOAT32, DTypes, NativeBackend, common_dtype
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._ffi import modules
from jax_deepnorm._ffi.grouping import Grouping
from jax_deepnorm._ffi.modules import NATIVE, Handlers, Unavailable
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Norm, Options
from jax_deepnorm._op.signatures import (
    BACKWARD,
    BACKWARD_FROM_OUTPUT,
    BARE_GRADIENTS,
    FORWARD,
    Arrays,
    Element,
    Signature,
)

# Each plugin's JAX platform, and the name under which it takes handlers.
_PLUGINS = {"npu": "npu", "ascend": "ASCEND"}
_310P = "Ascend310P"  # The product with the most limits.


class Ascend(NativeBackend):
    name = "ascend"
    platforms = (*_PLUGINS, "cpu")
    default_on = tuple(_PLUGINS)
    takes_the_sum = True
    handlers: Handlers = Handlers(NATIVE, "ascend_offload", name, "cpu")
    setting = "JAX_DEEPNORM_ASCEND_DEVICE"

    def prepare(self, platform: str) -> str:
        """Succeeds if either norm's operators work. The description says why the other's do not."""
        card, soc = _card(platform)
        libraries, reasons = [], []
        for norm in get_args(Norm):
            try:
                libraries.append(_ready(platform, norm))
            except Unavailable as reason:
                reasons.append(str(reason))
        if not libraries:
            raise Unavailable("\n".join(dict.fromkeys(reasons)))
        route = "offload, used only when named" if platform == "cpu" else f"resident on {platform}"
        return "\nbut ".join([f"{route}: card {card}, {soc}, {libraries[0]}", *reasons])

    def has(self, norm: Norm) -> bool:
        try:
            _binding().ascend_library(norm == "rms")
        except RuntimeError:
            return False
        return True

    def prepare_for(self, call: Call) -> None:
        _ready(call.platform, call.op.options.norm)

    def plan(self, call: Call) -> Plan:
        op = call.op
        if op.signature is BACKWARD_FROM_OUTPUT:  # CANN has no such operator.
            return Xla().plan(call)
        if op.signature is not FORWARD and op.options.is_replacement and overflow.may_lose_cube(op):
            return Xla().plan(call)  # The operator could give NaN where the model's own does not.
        return super().plan(call)

    def fuses(self, call: Call) -> bool:
        """Whether CANN's DeepNorm operator can do the whole call.

        It knows only `LayerNorm(alpha*x + gx)`, and its backward always returns both dbeta and
        dgamma, so the call must have both.
        """
        op = call.op
        whole = op.signature is FORWARD or all(map(op.uses, BARE_GRADIENTS))
        is_bare = op.has_branch and not (op.has_extras or op.options.return_sum)
        return whole and is_bare and op.options.norm == "layer"

    def compose(self, call: Call) -> Plan:
        if call.op.options.norm == "rms":
            return composed_rms.plan(call, self.custom_call)
        return super().compose(call)

    def custom_call(self, call: Call) -> Plan:
        kernel = super().custom_call(call)
        # An export, or a call with no card at hand, may run on any card.
        is_unknown = call.for_export or not _soc(call)
        may_saturate = is_unknown or _saturates(call.platform, call.op.options.norm)
        return overflow.Guarded(kernel, call.op, may_saturate)

    def dtypes(self, call: Call) -> DTypes:
        """One dtype for all, except that the RMS norm's gamma may be float32 on most products."""
        activations = (Element.STREAM, Element.BRANCH, Element.OUTPUT)
        dtype = gamma = common_dtype(call, *activations, Element.WEIGHT)
        if call.op.options.norm == "rms":
            dtype = common_dtype(call, *activations)
            soc = _strictest_soc(call, dtype)
            width = math.prod(call.operands["gamma"].shape[call.op.form.group_ndim :])
            shape = known_answer.SHAPE if jax.export.is_symbolic_dim(width) else (1, width)
            if NATIVE.load().ascend_refusal(soc, True, dtype.name, gamma.name, *shape):
                dtype = gamma = FLOAT32
        return dict.fromkeys(activations, dtype) | {Element.WEIGHT: gamma, Element.WIDE: FLOAT32}

    def refusal(self, call: Call, grouping: Grouping) -> str:
        sizes = (grouping.rows, grouping.width)
        if any(map(jax.export.is_symbolic_dim, sizes)):
            return ""  # The handler checks again.
        dtypes = (self.dtypes(call)[each].name for each in (Element.STREAM, Element.WEIGHT))
        rms = call.op.options.norm == "rms"
        return str(NATIVE.load().ascend_refusal(_soc(call), rms, *dtypes, *sizes))


class _Unguarded(Ascend):
    custom_call = NativeBackend.custom_call


def _binding() -> ModuleType:
    native = NATIVE.load()
    if not hasattr(native, "ascend_offload"):
        raise Unavailable("Huawei's toolkit, CANN, exists only for Linux")
    return native


def _soc(call: Call) -> str:
    """The SoC name of the call's card, or "" if this process has no device on that platform."""
    return _card(call.platform)[1] if modules.local_device(call.platform) else ""


def _strictest_soc(call: Call, dtype: np.dtype[np.number]) -> str:
    """The product whose limits the call must respect.

    An export, or a call with no card at hand, may run on any product, so it gets the 310P's limits.
    The exception is bfloat16, which the 310P does not have at all.
    """
    soc = _soc(call)
    return _310P if (call.for_export or not soc) and dtype != jnp.bfloat16 else soc


def _ready(platform: str, norm: Norm) -> str:
    """The library that has this norm's operators, once they have passed their probe."""
    native, soc, rms = NATIVE.load(), _card(platform)[1], norm == "rms"
    if reason := native.ascend_refusal(soc, rms, "float32", "float32", *known_answer.SHAPE):
        raise Unavailable(reason)
    try:
        library = str(native.ascend_library(rms))
    except RuntimeError as error:
        raise Unavailable(str(error)) from None
    if platform == "cpu":
        _check_offload(norm)
    elif failure := _plugin_failure(platform, norm):
        raise Unavailable(
            f"the {platform} plugin did not run the {norm} norm's custom calls ({failure})"
            f"{_why_not(platform)}; to offload instead, put the arrays on jax.devices('cpu')"
        )
    return library


def _card(platform: str) -> tuple[int, str]:
    """The number and the SoC name of the card that a live platform uses."""
    native = _binding()
    try:
        if platform == "cpu":
            card = native.ascend_offload_device()
        else:
            card = jax.local_devices(backend=platform)[0].local_hardware_id or 0
        return card, native.ascend_soc(card)
    except (RuntimeError, ValueError) as error:
        raise Unavailable(str(error)) from None


def _operator(
    backend: Ascend, signature: Signature, platform: str, norm: Norm
) -> known_answer.Operation:
    options = Options(known_answer.ALPHA, epsilon=known_answer.EPSILON, norm=norm)

    def run(arrays: Arrays) -> Arrays:
        types = {name: jax.typeof(array) for name, array in arrays.items()}
        call = Call(Operation.on(types, signature, options), types, platform)
        return backend.plan(call)(arrays)

    return known_answer.on_device(run, modules.local_device(platform))


def _probe(platform: str, norm: Norm) -> str:
    """What went wrong when a norm's two operators ran on a known problem, or ""."""
    forward, backward = (_operator(Ascend(), each, platform, norm) for each in (FORWARD, BACKWARD))
    try:
        known_answer.check(norm, forward, backward)
    except Exception as error:  # Plugins raise types of their own.
        return f"{type(error).__name__}: {error}"
    return ""


@functools.cache
def _saturates(platform: str, norm: Norm) -> bool:
    """The 310P always does, and an A2 or A3 can be set to.

    That setting binds each stream as it is created, and a plugin's stream is not ours. So CANN's
    present setting proves nothing, and we try an overflow. It gives y = 0 unless it saturates.
    """
    x, ones = np.resize([1e30, -1e30], known_answer.SHAPE), np.ones(known_answer.SHAPE[-1])
    forward = _operator(_Unguarded(), FORWARD, platform, norm)
    return bool(forward({"x": x, "gx": x, "gamma": ones, "beta": 0 * ones})["y"].any())


@functools.cache
def _check_offload(norm: Norm) -> None:
    """Only success is remembered: a card that was out of memory may work later."""
    modules.register(Ascend.handlers)
    if failure := _probe("cpu", norm):
        raise Unavailable(f"the {norm} norm's operators failed a known-answer check ({failure})")


@functools.cache
def _plugin_failure(platform: str, norm: Norm) -> str:
    """Some plugins accept a custom call and then silently drop it."""
    try:
        modules.register(Handlers(NATIVE, "ascend_resident", Ascend.name, _PLUGINS[platform]))
    except Unavailable as reason:
        return str(reason)
    return _probe(platform, norm)


def _why_not(platform: str) -> str:
    variable = "PJRT_NAMES_AND_LIBRARY_PATHS"
    if not any(entry.startswith(f"{platform}:") for entry in os.getenv(variable, "").split(",")):
        return ""
    return (
        f"; JAX hands no custom call to a plugin that is only listed in {variable}, "
        "so it needs a Python package that registers a custom call handler"
    )
