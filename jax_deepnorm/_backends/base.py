"""The one question that a backend answers: how to lower this call, or why not."""

import abc
import dataclasses
from collections.abc import Callable, Mapping

from jax.core import ShapedArray

from jax_deepnorm._ffi.modules import Handlers
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Norm
from jax_deepnorm._op.signatures import Arrays, names

# A plan is a function from a call's operands to its results. Two plans that lower to the same code
# compare equal.
Plan = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Call:
    op: Operation
    operands: Mapping[str, ShapedArray]
    platform: str
    devices: int = 1  # How many XLA's partitioner may spread one array over.
    for_export: bool = False

    @property
    def stream(self) -> ShapedArray:
        return self.operands[self.op.signature.stream]

    def narrowed(self, op: Operation) -> "Call":
        """The call of another operation, on some of these operands."""
        operands = {name: self.operands[name] for name in names(op.operands)}
        return dataclasses.replace(self, op=op, operands=operands)


class Refused(ValueError):
    """The backend works, but not for this call."""


class Backend(abc.ABC):
    name: str
    # The platforms on which `implementation` may name it. None means all of them, with no set-up.
    platforms: tuple[str, ...] | None
    default_on: tuple[str, ...] = ()  # Where implementation=None tries it before "xla".
    takes_float64 = False
    takes_split_rows = False  # Otherwise a row that is spread over devices is gathered first.
    # Its operator is the layer norm of `alpha*x + gx`, so `fuse` hands it a model's residual sum.
    takes_the_sum = False
    checked_in_depth = False  # `python -m jax_deepnorm` checks its options too, at many shapes.
    handlers: Handlers | None = None  # Those that can be registered at import.
    # An environment variable of this backend. If that is set and the backend is unavailable,
    # `python -m jax_deepnorm` reports a failure.
    setting: str | None = None

    @abc.abstractmethod
    def prepare(self, platform: str) -> str:
        """Readies it on a live platform and describes it, or raises Unavailable."""

    def has(self, norm: Norm) -> bool:
        """After `prepare`: whether kernels for that norm exist, even if they failed a check."""
        return True

    def prepare_for(self, call: Call) -> None:
        """Like `prepare`, but a backend may ready only the part that this call needs."""
        self.prepare(call.platform)

    @abc.abstractmethod
    def plan(self, call: Call) -> Plan:
        """Raises Refused if it cannot run the call."""
