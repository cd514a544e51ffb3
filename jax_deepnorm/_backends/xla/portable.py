"""The jnp formulas for all platforms but GPUs, arranged for XLA's CPU compiler.

Using them on a TPU is a guess. The GPU's formulas have optimization barriers that work around the
GPU compiler's choices, and those would only keep another compiler from fusing the norm with the
operations around it.
"""

import jax.numpy as jnp

from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, SIGNATURES, Arrays, Signature


def _backward(arrays: Arrays, op: Operation) -> Arrays:
    axes = formulas.Axes(arrays, op)
    dh, sums = formulas.gradient_of_the_sum(arrays, op, axes)
    # XLA's CPU compiler recomputes a cheap value in each kernel that reads it. So each layer's
    # kernels would recompute the dh of all later layers. It never duplicates a division, so dh is
    # divided by 1, written in a way that it cannot simplify.
    dh /= jnp.where(jnp.isnan(dh), dh, 1)
    return formulas.through_the_sum(dh, arrays, op, axes) | sums


FORMULAS: dict[Signature, formulas.Formula] = dict.fromkeys(SIGNATURES, _backward)
FORMULAS[FORWARD] = formulas.forward
