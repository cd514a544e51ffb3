"""Gives NaN for the rows where Ascend's operators would give finite, wrong numbers.

A sum of squares that overflows gives them an rstd of 0. A chip that *saturates*, as the 310P does,
has no inf or NaN at all: it treats inf as the largest finite number, and NaN as 0.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_deepnorm._backends.base import Plan
from jax_deepnorm._op import formulas
from jax_deepnorm._op.formulas import Axes
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, Arrays

_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


def _nan_where(is_wrong: Array, array: Array) -> Array:
    return jnp.where(is_wrong, np.array(np.nan, array.dtype), array)


@dataclasses.dataclass(frozen=True)
class Guarded:
    kernel: Plan
    op: Operation
    may_saturate: bool

    def __call__(self, arrays: Arrays) -> Arrays:
        guarded = self._forward if self.op.signature is FORWARD else self._backward
        return guarded(arrays, Axes(arrays, self.op))

    def _forward(self, arrays: Arrays, axes: Axes) -> Arrays:
        if self.may_saturate and self.op.options.norm == "rms":
            # The 310P's RMS operator must not be given inf or NaN, so it gets zeros in their place.
            # Its cores may also overwrite each other's rstd, so jnp computes rstd.
            x = arrays["x"]
            rstd = formulas.statistics(axes.widen(x), self.op, axes)["rstd"]
            results = self.kernel({**arrays, "x": jnp.where(jnp.isfinite(x), x, 0)})
        else:  # Here rstd shows any NaN. For the 310P's layer norm, our CPU kernel computes it.
            results = self.kernel(arrays)
            rstd = results["rstd"]
        # An overflowed sum of squares is inf or, if the chip saturates, the largest float32. So any
        # rstd up to the one that this number gives counts as an overflow. 1.001 allows for
        # rounding.
        largest_variance = axes.per_element(jnp.float32(_LARGEST)) + self.op.options.epsilon
        is_wrong = ~(rstd > 1.001 / jnp.sqrt(largest_variance)) | jnp.isinf(rstd)
        y = _nan_where(is_wrong, results["y"])
        if self.may_saturate:
            gamma, beta = axes.per_row(arrays["gamma"]), axes.per_row(arrays["beta"])
            y = _nan_where(~(jnp.isfinite(gamma) & jnp.isfinite(beta)), y)
        return {**results, "y": y, "rstd": _nan_where(is_wrong, rstd)}

    def _backward(self, arrays: Arrays, axes: Axes) -> Arrays:
        rstd = arrays["rstd"]
        if self.op.options.norm == "layer":  # That operator forms rstd**3, which may underflow.
            rstd = _nan_where((rstd > 0) & (rstd < _SMALLEST ** (1 / 3)), rstd)
        results = dict(self.kernel({**arrays, "rstd": rstd}))
        # On a chip that has NaN, it has already spread to every result that depends on it.
        if not self.may_saturate:
            return results
        wrong_dy = ~jnp.isfinite(arrays["dy"])
        wrong_terms = wrong_dy | ~jnp.isfinite(axes.per_row(arrays["gamma"]))
        wrong_rows = jnp.isnan(rstd) | wrong_terms.any(axes.features, keepdims=True)
        is_wrong = {
            "dx": wrong_rows,
            "dgx": wrong_rows,
            "dgamma": (jnp.isnan(rstd) | wrong_dy).any(axes.rows),
            "dbeta": wrong_dy.any(axes.rows),
        }
        return {name: _nan_where(is_wrong[name], result) for name, result in results.items()}
