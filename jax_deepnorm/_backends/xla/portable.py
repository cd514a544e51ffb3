"""The jnp formulas for all platforms but GPUs, arranged for XLA's CPU compiler.

For a TPU they are a guess: the GPU's barriers answer one compiler's habits, and would only keep
another from fusing the norm into its neighbours.
"""

import jax.numpy as jnp

from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, SIGNATURES, Arrays, Signature


def _backward(arrays: Arrays, op: Operation) -> Arrays:
    axes = formulas.Axes(arrays, op)
    dh, sums = formulas.gradient_of_the_sum(arrays, op, axes)
    # That compiler copies cheap work into each consumer, so each layer's kernels would repeat the
    # dh of all later layers. It never copies a division: this one is by a 1 that it cannot see.
    dh /= jnp.where(jnp.isnan(dh), dh, 1)
    return formulas.through_the_sum(dh, arrays, op, axes) | sums


FORMULAS: dict[Signature, formulas.Formula] = dict.fromkeys(SIGNATURES, _backward)
FORMULAS[FORWARD] = formulas.forward
