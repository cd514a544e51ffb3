"""Gives NaN for the rows where Ascend's operators would give finite, wrong numbers.

A sum of squares that overflows gives them an rstd of 0. A card that *saturates* has no inf or NaN
at all: it treats inf as the largest finite number, and NaN as 0.

A call that replaces a model's own norm gives what that would: beta for a row that overflows.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_deepnorm._backends.base import Plan
from jax_deepnorm._op import formulas
from jax_deepnorm._op.formulas import Axes
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import FORWARD, Arrays

_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_ROUNDING = 1.001

# The layer norm's backward operator forms rstd**3, which is in float32's range between these.
_LEAST_RSTD, _MOST_RSTD = _SMALLEST ** (1 / 3), _LARGEST ** (1 / 3) / _ROUNDING


def may_lose_cube(op: Operation) -> bool:
    """Whether epsilon is too small to keep rstd**3 in range."""
    return op.options.norm == "layer" and bool(op.options.epsilon < _MOST_RSTD**-2)


def _nan_where(is_wrong: Array, array: Array) -> Array:
    return jnp.where(is_wrong, np.array(np.nan, array.dtype), array)


def _any_not_finite(*arrays: Array) -> Array:
    return functools.reduce(jnp.logical_or, (~jnp.isfinite(array) for array in arrays))


@dataclasses.dataclass(frozen=True)
class Guarded:
    kernel: Plan
    op: Operation
    may_saturate: bool

    def __call__(self, arrays: Arrays) -> Arrays:
        axes = Axes(arrays, self.op)
        if self.op.signature is not FORWARD:
            return self._backward(arrays, axes)
        if self.may_saturate:
            return self._saturating_forward(arrays, axes)
        results = self.kernel(arrays)
        if self.op.options.is_replacement:
            return results
        return self._with_nan(results, self._overflowed(results["rstd"], axes))

    def _overflowed(self, rstd: Array, axes: Axes) -> Array:
        """An overflowed sum of squares is inf or, if the card saturates, the largest float32."""
        largest_variance = axes.per_element(jnp.float32(_LARGEST)) + self.op.options.epsilon
        return rstd <= _ROUNDING / jnp.sqrt(largest_variance)

    def _with_nan(self, results: Arrays, wrong_rows: Array) -> dict[str, Array]:
        wrong_rows |= ~jnp.isfinite(results["rstd"])
        return {**results, **{n: _nan_where(wrong_rows, results[n]) for n in ("y", "rstd")}}

    def _saturating_forward(self, arrays: Arrays, axes: Axes) -> Arrays:
        x, gamma, beta = arrays["x"], axes.per_row(arrays["gamma"]), axes.per_row(arrays["beta"])
        terms = (arrays[name] for name in ("x", "gx") if self.op.uses(name))
        wrong_rows = _any_not_finite(*terms).any(axes.features, keepdims=True)
        if self.op.options.norm == "rms":
            # The 310P's RMS operator must not be given inf or NaN, so it gets zeros in their place.
            # Its cores may also overwrite each other's rstd, so jnp computes rstd.
            results = dict(self.kernel({**arrays, "x": jnp.where(jnp.isfinite(x), x, 0)}))
            results |= formulas.statistics(axes.widen(x), self.op, axes)
        else:
            results = dict(self.kernel(arrays))
        overflowed = self._overflowed(results["rstd"], axes)
        if self.op.options.is_replacement:
            at_zero = {"y": beta if self.op.uses("beta") else 0, "mean": 0, "rstd": 0}
            for name, result in results.items():
                results[name] = jnp.where(overflowed, at_zero[name], result).astype(result.dtype)
        else:
            wrong_rows |= overflowed
        results = self._with_nan(results, wrong_rows)
        return results | {"y": _nan_where(_any_not_finite(gamma, beta), results["y"])}

    def _backward(self, arrays: Arrays, axes: Axes) -> Arrays:
        rstd = arrays["rstd"]
        # A model's own gradient loses rstd**3 to underflow too.
        if self.op.options.norm == "layer" and not self.op.options.is_replacement:
            rstd = _nan_where(((rstd > 0) & (rstd < _LEAST_RSTD)) | (rstd > _MOST_RSTD), rstd)
        results = dict(self.kernel({**arrays, "rstd": rstd}))
        # On a card that has NaN, it has already spread to every result that depends on it.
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
