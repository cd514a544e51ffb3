"""The one question that a backend answers: how to lower this call, or why not."""

import abc
import dataclasses
from collections.abc import Callable, Mapping

from jax.core import ShapedArray

from jax_deepnorm._ffi.modules import Handlers
from jax_deepnorm._rules.signatures import Arrays, Options, Signature

# From a call's operands to its results. Plans that lower alike compare equal.
Plan = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Call:
    signature: Signature  # Only the slots in use.
    options: Options
    operands: Mapping[str, ShapedArray]
    platform: str
    devices: int = 1  # How many XLA's partitioner may spread one array over.
    for_export: bool = False


class Refused(ValueError):
    """The backend works, but not for this call."""


class Backend(abc.ABC):
    name: str
    platforms: tuple[str, ...] | None  # Where it can be named. None is anywhere, with no set-up.
    default_on: tuple[str, ...] = ()  # Where implementation=None tries it before "xla".
    takes_float64 = False
    targets: tuple[str, ...] = ()  # Its FFI targets' names after "jax_deepnorm_<name>_".
    handlers: Handlers | None = None  # Those that can be registered at import.
    setting: str | None = None  # Whoever sets this environment variable expects it to run.

    @abc.abstractmethod
    def prepare(self, platform: str) -> str:
        """Readies it on a live platform and describes it, or raises Unavailable."""

    @abc.abstractmethod
    def plan(self, call: Call) -> Plan:
        """Raises Refused if it cannot run the call."""
