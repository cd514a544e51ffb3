"""Reverse mode's forward and backward, which the rules in vjp.py and in jvp.py share."""

from collections.abc import Collection, Mapping
from typing import cast

from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_deepnorm._op import gradients
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import Arrays
from jax_deepnorm._rules.primitives import bind

# The names by which a `jax.checkpoint` policy can save these arrays. x has none, because it is the
# y or the h of the previous call, and a second name would have it saved twice.
_CHECKPOINT_NAMES = {
    "y": "deep_norm_y",
    "h": "deep_norm_h",
    "gx": "deep_norm_gx",
    "mean": "deep_norm_statistics",
    "rstd": "deep_norm_statistics",
}


def named(slot: str, array: Array, options: Options) -> Array:
    if options.is_replacement or slot not in _CHECKPOINT_NAMES:
        return array
    return cast(Array, checkpoint_name(array, _CHECKPOINT_NAMES[slot]))


def forward(op: Operation, operands: Arrays) -> Arrays:
    """The operands and results of a forward that is being differentiated."""
    arrays = {**operands, **bind(op, operands)}
    return {name: named(name, array, op.options) for name, array in arrays.items()}


def backward(
    forward: Operation,
    kept: Arrays,
    cotangents: Mapping[str, Array | ad.Zero],
    differentiated: Collection[str],
) -> Arrays:
    """The operands' cotangents, by the operands' names, from those of the forward's results."""
    given = [name for name, each in cotangents.items() if not isinstance(each, ad.Zero)]
    op = gradients.backward(forward, differentiated, given)
    arrays = {
        f"d{name}": cast(Array, ad.instantiate_zeros(each))
        for name, each in cotangents.items()
        if op.uses(f"d{name}")
    }
    return gradients.by_operand(bind(op, {**kept, **arrays}))
