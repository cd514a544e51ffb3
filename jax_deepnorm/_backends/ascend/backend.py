"""Plans a call: which of CANN's operators it gets, in which dtypes, and with what jnp around."""

import math
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np

from jax_deepnorm._backends import known_answer
from jax_deepnorm._backends.ascend import card, composed_rms, overflow, probe
from jax_deepnorm._backends.base import Call, Plan
from jax_deepnorm._backends.native import FLOAT32, DTypes, NativeBackend, common_dtype
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._ffi import modules
from jax_deepnorm._ffi.grouping import Grouping
from jax_deepnorm._ffi.modules import NATIVE, Handlers, Unavailable
from jax_deepnorm._op.options import Norm
from jax_deepnorm._op.signatures import BACKWARD_FROM_OUTPUT, BARE_GRADIENTS, FORWARD, Element

_310P = "Ascend310P"  # The product with the most limits.


class Ascend(NativeBackend):
    name = "ascend"
    platforms = (*card.PLUGINS, "cpu")
    default_on = tuple(card.PLUGINS)
    takes_the_sum = True
    handlers: Handlers = Handlers(NATIVE, "ascend_offload", name, "cpu")
    setting = "JAX_DEEPNORM_ASCEND_DEVICE"

    def prepare(self, platform: str) -> str:
        """Succeeds if either norm's operators work. The description says why the other's do not."""
        number, soc = card.find(platform)
        libraries, reasons = [], []
        for norm in get_args(Norm):
            try:
                libraries.append(_ready(platform, norm))
            except Unavailable as reason:
                reasons.append(str(reason))
        if not libraries:
            raise Unavailable("\n".join(dict.fromkeys(reasons)))
        route = "offload, used only when named" if platform == "cpu" else f"resident on {platform}"
        return "\nbut ".join([f"{route}: card {number}, {soc}, {libraries[0]}", *reasons])

    def has(self, norm: Norm) -> bool:
        try:
            card.library(norm)
        except Unavailable:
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
        may_saturate = is_unknown or probe.saturates(
            _Unguarded, call.platform, call.op.options.norm
        )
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
    """The operators as they are, so that the probe can see what an overflow gives."""

    custom_call = NativeBackend.custom_call


def _soc(call: Call) -> str:
    """The SoC name of the call's card, or "" if this process has no device on that platform."""
    return card.find(call.platform).soc if modules.local_device(call.platform) else ""


def _strictest_soc(call: Call, dtype: np.dtype[np.number]) -> str:
    """The product whose limits the call must respect.

    An export, or a call with no card at hand, may run on any product, so it gets the 310P's limits.
    The exception is bfloat16, which the 310P does not have at all.
    """
    soc = _soc(call)
    return _310P if (call.for_export or not soc) and dtype != jnp.bfloat16 else soc


def _ready(platform: str, norm: Norm) -> str:
    """The library that has this norm's operators, once they have passed their probe."""
    native, soc, rms = NATIVE.load(), card.find(platform).soc, norm == "rms"
    if reason := native.ascend_refusal(soc, rms, "float32", "float32", *known_answer.SHAPE):
        raise Unavailable(reason)
    library = card.library(norm)
    probe.require(Ascend, platform, norm)
    return library
