"""`Axes` for the GPU's formulas, with their own ways to widen and to sum over rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_deepnorm._backends.xla.gpu.runs import Runs
from jax_deepnorm._op.formulas import Axes
from jax_deepnorm._op.operation import Operation, Typed
from jax_deepnorm._op.signatures import Arrays


class GpuAxes(Axes):
    def __init__(self, arrays: Typed, op: Operation, runs: Runs | None = None) -> None:
        super().__init__(arrays, op)
        self.runs, stream = runs, arrays[op.signature.stream]
        self.has_plain_rows = len(self.features) == 1 and isinstance(self.width, int)
        # XLA fuses a chain of row sums if there are several rows, and one fits in registers.
        self.fits_one_kernel = (
            self.has_plain_rows and self.width <= 2**14 and stream.size != self.width
        )
        # If the backward recomputes the mean and rstd, the forward need not store them, and is one
        # kernel instead of two. That is worth it for a 16-bit x with a branch. With no branch, XLA
        # finds the statistics in the kernel that makes x, so there is no pass to save.
        pays = stream.dtype.itemsize == 2 and op.has_branch
        self.recomputes_statistics = pays and self.fits_one_kernel

    def widen(self, array: Array) -> Array:
        """Widens bfloat16 by moving its bits to the top of a float32.

        That is one instruction, where `formulas.widen` takes several. It is written as a product
        with 2**16, because XLA would not fuse a shift by 16.
        """
        if array.dtype != jnp.bfloat16:
            return super().widen(array)
        bits = jax.lax.bitcast_convert_type(array, np.int16).astype(np.int32) * 2**16
        return jax.lax.bitcast_convert_type(bits, np.float32).astype(self.dtype)

    def over_rows(self, terms: Array) -> Array:
        if not self.runs:
            return super().over_rows(terms)
        sums = jax.lax.optimization_barrier(self.runs.sums(terms, self.summed))
        return self.runs.total(sums, self.summed)


Strategy = Callable[[Arrays, Operation, GpuAxes], Arrays]  # From a call's operands to its results.
