"""What the backends with compiled handlers share: planning a custom call."""

from collections.abc import Mapping

import jax
import numpy as np

from jax_deepnorm._backends import by_row, composed
from jax_deepnorm._backends.base import Backend, Call, Plan, Refused
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._ffi.custom_call import CustomCall
from jax_deepnorm._ffi.grouping import Grouping, Shape
from jax_deepnorm._op.signatures import FORWARD, DType, Element

FLOAT32: DType = np.dtype(np.float32)

DTypes = Mapping[Element, np.dtype[np.number]]


def common_dtype(call: Call, *elements: Element) -> DType:
    """The one dtype of all the call's arrays of these kinds, or else float32."""
    types = {**call.operands, **call.op.result_types(call.operands)}
    found = {
        types[s.name].dtype for s in call.op.operands + call.op.results if s.element in elements
    }
    return found.pop() if len(found) == 1 else FLOAT32


class NativeBackend(Backend):
    def fuses(self, call: Call) -> bool:
        """Whether one kernel does it all. Otherwise jnp surrounds a kernel of the bare formula."""
        # The returned h must be rounded to x's dtype before the norm. A kernel cannot do that if x
        # was widened on the way in.
        stores_h = call.op.signature is FORWARD and call.op.options.return_sum
        return not stores_h or self.dtypes(call)[Element.STREAM] == call.stream.dtype

    def compose(self, call: Call) -> Plan:
        return composed.plan(call, self.custom_call)

    def dtypes(self, call: Call) -> DTypes:
        """The dtype in which the kernel takes each kind of array.

        Our own kernels take one dtype for x, gx and y, or a float32 x with one 16-bit dtype for gx,
        y or both. Any other mix is widened until it fits.
        """
        branch, output = (common_dtype(call, each) for each in (Element.BRANCH, Element.OUTPUT))
        return dict.fromkeys(Element, FLOAT32) | {
            Element.STREAM: common_dtype(call, Element.STREAM, Element.BRANCH, Element.OUTPUT),
            Element.BRANCH: branch if output in (branch, FLOAT32) else FLOAT32,
            Element.OUTPUT: output,
            Element.BITS: np.dtype(np.uint32),
        }

    def refusal(self, call: Call, grouping: Grouping) -> str:
        """Why the kernel cannot run this call, or ""."""
        return ""

    def workspace(self, call: Call, grouping: Grouping) -> Shape | None:
        """The shape of a scratch buffer that XLA should provide."""
        return None

    def plan(self, call: Call) -> Plan:
        if 0 in call.stream.shape:
            return Xla().plan(call)
        if call.op.form.sums_by_row:
            return by_row.plan(call, lambda unsummed: NativeBackend.plan(self, unsummed))
        return self.custom_call(call) if self.fuses(call) else self.compose(call)

    def custom_call(self, call: Call) -> Plan:
        op, x = call.op, call.stream
        if call.devices > 1 and any(map(jax.export.is_symbolic_dim, x.shape)):
            raise Refused(
                f"XLA cannot partition a custom call with a symbolic shape, got {x.shape}"
            )
        grouping = Grouping.of(x, op.form.group_ndim, op.feature_ndim(call.operands), call.devices)
        if reason := self.refusal(call, grouping):
            raise Refused(reason)
        dtypes, workspace = self.dtypes(call), self.workspace(call, grouping)
        return CustomCall(self.name, op, dtypes, grouping, workspace, call.for_export)
