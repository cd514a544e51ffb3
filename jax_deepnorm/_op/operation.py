"""All that is static in one call of a primitive, and the types of that call's results."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Self

from jax import Array
from jax.core import ShapedArray

from jax_deepnorm import _compat
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import (
    BARE_GRADIENTS,
    BARE_SLOTS,
    DType,
    Element,
    Role,
    Signature,
    Slot,
    compute_dtype,
)

Typed = Mapping[str, Array | ShapedArray]  # By their slots' names.
DTypes = tuple[tuple[Element, DType], ...]


@dataclasses.dataclass(frozen=True)
class Form:
    """What a primitive's call looks like."""

    slots: tuple[str, ...]  # The names of the signature's operands and results that this call has.
    # The dtypes of x, gx and y. A backward needs them for dx and dgx, even if it has no x or gx.
    dtypes: DTypes
    # How many leading axes number groups, which are sets of rows with parameters of their own.
    group_ndim: int = 0
    # If set, a backward returns each row's term of the parameters' gradients, and not their sums.
    sums_by_row: bool = False


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the derivative rules know about a call, from which a backend may pick a cheaper way.

    That choice may change how a result is rounded, but nothing else.
    """

    statistics_unread: bool = False  # Nothing reads this forward's mean or rstd.
    # This backward's mean and rstd came from the matching forward, and not from the caller as in
    # `deep_norm_grad`.
    follows_forward: bool = False


def slots_in_use(
    signature: Signature, options: Options, present: Collection[str]
) -> tuple[str, ...]:
    """An optional slot is used if it is `present`. The RMS norm has no mean."""
    return tuple(
        slot.name
        for slot in signature.operands + signature.results
        if (slot.name in present or not slot.optional)
        and not (slot.name == "mean" and options.norm == "rms")
    )


@dataclasses.dataclass(frozen=True)
class Operation:
    signature: Signature
    options: Options
    form: Form
    hints: Hints = dataclasses.field(default_factory=Hints)

    @classmethod
    def on(
        cls,
        operands: Typed,
        signature: Signature,
        options: Options,
        y_dtype: DType | None = None,
        group_ndim: int = 0,
    ) -> Self:
        """Describes a call on these operands: a forward, or the backward of `deep_norm_grad`."""
        x, present = operands["x"], {*operands, *BARE_GRADIENTS}
        if options.return_sum:
            present.add("h")
        dtypes = (
            (Element.STREAM, x.dtype),
            (Element.BRANCH, operands.get("gx", x).dtype),
            (Element.OUTPUT, x.dtype if y_dtype is None else y_dtype),
        )
        form = Form(slots_in_use(signature, options, present), dtypes, group_ndim)
        return cls(signature, options, form)

    def with_form(self, form: Form) -> Self:
        return dataclasses.replace(self, form=form)

    def without(self, unwanted: Collection[str]) -> Self:
        slots = tuple(name for name in self.form.slots if name not in unwanted)
        return self.with_form(dataclasses.replace(self.form, slots=slots))

    def uses(self, *slots: str) -> bool:
        """Whether the call has any of these slots."""
        return any(name in self.form.slots for name in slots)

    def is_bare_but_for(self, *allowed: str) -> bool:
        """Whether it uses no slots but `BARE_SLOTS` and these."""
        return BARE_SLOTS.union(allowed).issuperset(self.form.slots)

    @property
    def operands(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.signature.operands if self.uses(slot.name))

    @property
    def results(self) -> tuple[Slot, ...]:
        used = tuple(slot for slot in self.signature.results if self.uses(slot.name))
        if self.form.sums_by_row:
            return tuple(dataclasses.replace(slot, role=Role.ACTIVATION) for slot in used)
        return used

    @property
    def has_branch(self) -> bool:
        return self.uses("gx", "dgx")

    @property
    def has_extras(self) -> bool:
        """Whether h is more than a static alpha times x, plus gx."""
        return self.options.branch_factor != 1 or not self.is_bare_but_for()

    def dtype(self, element: Element) -> DType:
        return dict(self.form.dtypes)[element]

    def feature_ndim(self, operands: Typed) -> int:
        return operands["gamma"].ndim - self.form.group_ndim

    def result_types(self, operands: Mapping[str, ShapedArray]) -> dict[str, ShapedArray]:
        """Built with `update`, which keeps explicit shardings and varying manual axes."""
        if len(set(map(_compat.manual_axes, operands.values()))) > 1:
            raise TypeError(
                f"the operands of deep_norm_{self.signature.name} must vary over the same "
                f"shard_map axes, or its gradients would be wrong; got {operands}. "
                "Cast them with jax.lax.pcast."
            )
        x, ones = operands[self.signature.stream], (1,) * self.feature_ndim(operands)
        rows = x.sharding.spec.update(
            partitions=(*x.sharding.spec[: -len(ones)], *[None] * len(ones))
        )
        shaped = {
            Role.ACTIVATION: x,
            Role.PARAMETER: operands["gamma"],
            Role.STATISTIC: x.update(
                shape=x.shape[: -len(ones)] + ones, sharding=x.sharding.update(spec=rows)
            ),
        }
        dtypes = dict(self.form.dtypes) | {Element.WIDE: compute_dtype(operands.values())}
        return {
            slot.name: shaped[slot.role].update(dtype=dtypes[slot.element], weak_type=False)
            for slot in self.results
        }
