"""Which backward follows a forward: what it keeps, and what it gives."""

import dataclasses
from collections.abc import Collection

from jax_deepnorm._op.operation import Hints, Operation, slots_in_use
from jax_deepnorm._op.signatures import (
    BACKWARD,
    BACKWARD_FROM_OUTPUT,
    BACKWARD_FROM_SUM,
    Arrays,
    Element,
    Signature,
)


def signature_after(forward: Operation) -> Signature:
    if forward.options.return_sum:
        return BACKWARD_FROM_SUM
    return BACKWARD_FROM_OUTPUT if forward.options.save == "output" else BACKWARD


def kept(forward: Operation, differentiated: Collection[str]) -> tuple[str, ...]:
    """The forward's operands and results that the backward reads."""
    wanted = {None, *(f"d{name}" for name in differentiated)}
    slots = signature_after(forward).operands
    return tuple(s.name for s in slots if forward.uses(s.name) and s.only_for in wanted)


def dgx_is_dh(op: Operation) -> bool:
    """Whether dgx equals dh: gx has x's dtype, and the branch has no scale or dropout."""
    return (
        op.has_branch
        and op.is_bare_but_for("alpha", "dalpha", "branch_bias", "dbranch_bias")
        and op.options.branch_factor == 1
        and op.dtype(Element.STREAM) == op.dtype(Element.BRANCH)
    )


def _dx_is_dgx(forward: Operation) -> bool:
    has_unit_alpha = forward.options.alpha == 1 and forward.is_bare_but_for("branch_bias")
    return has_unit_alpha and dgx_is_dh(forward)


def backward(
    forward: Operation, differentiated: Collection[str], cotangents: Collection[str]
) -> Operation:
    """The backward of this forward. `cotangents` names the results that have a cotangent."""
    present = {*kept(forward, differentiated), *(f"d{n}" for n in (*differentiated, *cotangents))}
    if forward.has_branch:
        present.add("dgx")
    if _dx_is_dgx(forward):
        present.discard("dx")  # If the signature allows it, one array then serves for both.
    signature = signature_after(forward)
    slots = slots_in_use(signature, forward.options, present)
    form = dataclasses.replace(forward.form, slots=slots)
    return Operation(signature, forward.options, form, Hints(follows_forward=True))


def by_operand(results: Arrays) -> Arrays:
    """A backward's results, under the names of the operands whose cotangents they are."""
    found = {name.removeprefix("d"): array for name, array in results.items()}
    return found if "x" in found else found | {"x": found["gx"]}
