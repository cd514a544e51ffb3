"""What each primitive takes and gives. Every transform rule and custom call follows from this."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np
from jax import Array
from jax.core import ShapedArray

Arrays = Mapping[str, Array]  # By their slots' names.
DType = np.dtype[np.floating]

_T = TypeVar("_T")


class Role(enum.Enum):
    """An array's axes."""

    ACTIVATION = enum.auto()  # groups + rows + features
    PARAMETER = enum.auto()  # groups + features
    STATISTIC = enum.auto()  # groups + rows + (1, ..., 1)
    ROW_KEY = enum.auto()  # groups + rows + (1, ..., 1, 3)


class Element(enum.Enum):
    """Which dtype an array has.

    A result gets the dtype that is noted here. A kernel takes all the arrays of one Element in the
    same dtype.
    """

    STREAM = enum.auto()  # x's
    BRANCH = enum.auto()  # gx's
    OUTPUT = enum.auto()  # y's
    WEIGHT = enum.auto()  # gamma's
    WIDE = enum.auto()  # The arithmetic's.
    BITS = enum.auto()  # uint32


@dataclasses.dataclass(frozen=True)
class Slot:
    """An operand or a result. The cotangent of "name" is called "dname"."""

    name: str
    role: Role
    element: Element
    optional: bool = False
    # For an optional operand of a backward: the one result that it is needed for.
    only_for: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    name: str
    stream: str = dataclasses.field(repr=False)  # The operand whose axes the activations have.
    operands: tuple[Slot, ...] = dataclasses.field(repr=False)
    results: tuple[Slot, ...] = dataclasses.field(repr=False)


def compute_dtype(arrays: Iterable[Array | ShapedArray]) -> DType:
    """float32, or float64 if any array is."""
    return np.dtype(np.float64 if any(a.dtype == np.float64 for a in arrays) else np.float32)


def names(slots: Iterable[Slot], role: Role | None = None) -> tuple[str, ...]:
    return tuple(slot.name for slot in slots if role in (None, slot.role))


def by_name(slots: Iterable[Slot], values: Iterable[_T]) -> dict[str, _T]:
    return dict(zip(names(slots), values, strict=True))


def _optional(slot: Slot, only_for: str | None = None) -> Slot:
    return dataclasses.replace(slot, optional=True, only_for=only_for)


# The optional results that `deep_norm_grad` always has.
BARE_GRADIENTS = frozenset({"dgx", "dbeta", "dgamma"})
_VECTORS = ("alpha", "branch_bias", "branch_scale")

_X, _H, _DX, _DH = (Slot(n, Role.ACTIVATION, Element.STREAM) for n in ("x", "h", "dx", "dh"))
_Y, _DY = (Slot(n, Role.ACTIVATION, Element.OUTPUT) for n in ("y", "dy"))
# A call without gx and dgx is the norm of x alone: it has no extras and no h, and its alpha is 1.
_GX, _DGX = (Slot(n, Role.ACTIVATION, Element.BRANCH, optional=True) for n in ("gx", "dgx"))
_GAMMA, _BETA = (Slot(n, Role.PARAMETER, Element.WEIGHT) for n in ("gamma", "beta"))
_MEAN, _RSTD = (Slot(n, Role.STATISTIC, Element.WIDE) for n in ("mean", "rstd"))
# The extras: the operands that make h more than a static alpha times x, plus gx.
EXTRAS = (
    *(Slot(name, Role.PARAMETER, Element.WIDE, optional=True) for name in _VECTORS),
    Slot("row_key", Role.ROW_KEY, Element.BITS, optional=True),
)
_SUMS = tuple(
    Slot(f"d{n}", Role.PARAMETER, Element.WIDE, optional=True) for n in ("beta", "gamma", *_VECTORS)
)
_GRADIENTS = (_DX, _DGX, *_SUMS)
_INPUTS_IF_NEEDED = (_optional(_X, "dalpha"), _optional(_GX, "dbranch_scale"))

FORWARD = Signature(
    "fwd", "x", (_X, _GX, _GAMMA, _BETA, *EXTRAS), (_Y, _optional(_H), _MEAN, _RSTD)
)
BACKWARD = Signature("bwd", "x", (_DY, _X, _GX, _GAMMA, _MEAN, _RSTD, *EXTRAS), _GRADIENTS)
BACKWARD_FROM_OUTPUT = Signature(
    "bwd_from_output", "y", (_DY, _Y, _GAMMA, _BETA, _RSTD, *EXTRAS, *_INPUTS_IF_NEEDED), _GRADIENTS
)
BACKWARD_FROM_SUM = Signature(
    "bwd_from_sum",
    "h",
    (_DY, _optional(_DH), _H, _GAMMA, _MEAN, _RSTD, *EXTRAS, *_INPUTS_IF_NEEDED),
    # dx is left out when it would equal dgx, as it does in a plain pre-norm step.
    (_optional(_DX), _DGX, *_SUMS),
)
SIGNATURES = (FORWARD, BACKWARD, BACKWARD_FROM_OUTPUT, BACKWARD_FROM_SUM)

# The slots of `norm(alpha*x + gx)` with a static alpha. Code for a special case lists the slots
# that it allows beyond these (see `Operation.is_bare_but_for`), and not those that it forbids. So a
# call with a newly added operand cannot take that path by mistake.
BARE_SLOTS = frozenset(
    {"x", "gx", "gamma", "beta", "y", "h", "mean", "rstd"}
    | {"dx", "dgx", "dgamma", "dbeta", "dy", "dh"}
)
PARAMETERS = names(FORWARD.operands, Role.PARAMETER)
# The operands in which a backward is linear.
COTANGENTS = frozenset(f"d{name}" for name in names(FORWARD.results, Role.ACTIVATION))
