"""What the backends with compiled handlers share: planning a custom call."""

from collections.abc import Mapping

import jax
import numpy as np

from jax_deepnorm._backends.base import Backend, Call, Plan, Refused
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._ffi.custom_call import CustomCall
from jax_deepnorm._ffi.grouping import Grouping, Shape
from jax_deepnorm._ffi.modules import target_name
from jax_deepnorm._rules.signatures import FORWARD, SIGNATURES, DType, Element

FLOAT32: DType = np.dtype(np.float32)

DTypes = Mapping[Element, DType]


def common_dtype(call: Call, *elements: Element) -> DType:
    """The one dtype of all the call's arrays of these kinds, or else float32."""
    types = {**call.operands, **call.signature.result_types(call.operands, call.options)}
    found = {types[slot.name].dtype for slot in call.signature.slots if slot.element in elements}
    return found.pop() if len(found) == 1 else FLOAT32


class NativeBackend(Backend):
    targets = tuple(signature.name for signature in SIGNATURES)  # Any other runs in jnp.

    def dtypes(self, call: Call) -> DTypes:
        """Ours take one dtype for the activations, or a float32 stream with any branch."""
        return dict.fromkeys(Element, FLOAT32) | {
            Element.STREAM: common_dtype(call, Element.STREAM, Element.BRANCH),
            Element.BRANCH: common_dtype(call, Element.BRANCH),
        }

    def refusal(self, call: Call, grouping: Grouping) -> str:
        """Why the kernel cannot run this call, or ""."""
        return ""

    def workspace(self, call: Call, grouping: Grouping) -> Shape | None:
        """The shape of a scratch buffer that XLA should provide."""
        return None

    def plan(self, call: Call) -> Plan:
        empty = 0 in call.operands[call.signature.stream].shape
        if empty or call.signature.name not in self.targets:
            return Xla().plan(call)
        return self.custom_call(call)

    def custom_call(self, call: Call) -> CustomCall:
        signature, options = call.signature, call.options
        x, group_ndim = call.operands[signature.stream], options.group_ndim
        if call.devices > 1 and any(map(jax.export.is_symbolic_dim, x.shape)):
            raise Refused(
                f"XLA cannot partition a custom call with a symbolic shape, got {x.shape}"
            )
        feature_ndim = call.operands["gamma"].ndim - group_ndim
        grouping = Grouping.of(x, group_ndim, feature_ndim, call.devices)
        if reason := self.refusal(call, grouping):
            raise Refused(reason)
        attributes = {"alpha": np.float32(options.alpha)}
        if signature.name == FORWARD.name:
            attributes["epsilon"] = np.float32(options.epsilon)
        return CustomCall(
            target_name(self.name, signature.name),
            signature,
            options,
            attributes,
            self.dtypes(call),
            grouping,
            self.workspace(call, grouping),
            call.for_export,
        )
