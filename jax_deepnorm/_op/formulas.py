"""DeepNorm in jnp: what the "xla" backend is made of, and what higher derivatives differentiate.

Activations have shape groups + rows + features, and gamma and beta groups + features.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_deepnorm._op import dropout
from jax_deepnorm._op.operation import Operation, Typed
from jax_deepnorm._op.signatures import Arrays, Element, Role, compute_dtype, names

Formula = Callable[[Arrays, Operation], Arrays]


class Axes:
    """A call's axes of rows and of features, and the dtype of its arithmetic.

    A backend may subclass this to override `widen` and `over_rows`.
    """

    def __init__(self, arrays: Typed, op: Operation) -> None:
        activations = names(op.signature.operands + op.signature.results, Role.ACTIVATION)
        x = next(arrays[name] for name in activations if name in arrays)
        first_feature = x.ndim - op.feature_ndim(arrays)
        self.dtype, self.y_dtype = compute_dtype(arrays.values()), op.dtype(Element.OUTPUT)
        self.rows = tuple(range(op.form.group_ndim, first_feature))
        self.summed = () if op.form.sums_by_row else self.rows
        self.features = tuple(range(first_feature, x.ndim))
        self.feature_shape = x.shape[first_feature:]
        self.width = jax.core.max_dim(math.prod(self.feature_shape), 1)

    def widen(self, array: Array) -> Array:
        return widen(array, self.dtype)

    def per_element(self, total: Array) -> Array:
        return total / jnp.asarray(self.width, total.dtype)

    def mean(self, a: Array) -> Array:
        return self.per_element(a.sum(self.features, keepdims=True))

    def over_rows(self, terms: Array) -> Array:
        return terms.sum(self.summed)

    def per_row(self, parameter: Array) -> Array:
        return jnp.expand_dims(parameter.astype(self.dtype), self.rows)


def widen(array: Array, dtype: DTypeLike) -> Array:
    """Casts to a wider dtype, and makes sure that a 16-bit array's rounding is kept.

    With a plain `astype`, XLA could cancel this cast against the one that made the 16-bit array,
    and use the unrounded values.
    """
    if array.dtype.itemsize != 2:
        return array.astype(dtype)
    # With float32's 8 bits of exponent, float16's subnormals survive.
    return jax.lax.reduce_precision(array.astype(dtype), 8, jnp.finfo(array.dtype).nmant)


def sealed(array: Array) -> Array:
    """The same values, behind a select that hides from the compiler how they were made."""
    return jnp.where(array == array, array, -array)


def alpha(arrays: Arrays, op: Operation, axes: Axes) -> Array | float:
    return axes.per_row(arrays["alpha"]) if "alpha" in arrays else op.options.alpha


def dropped(array: Array, arrays: Arrays, op: Operation, axes: Axes) -> Array:
    if "row_key" not in arrays:
        return array
    if (keep := arrays.get("mask")) is None:  # A backend may have supplied the mask already.
        keep = dropout.keep(arrays["row_key"], axes.feature_shape, op.options.threshold)
    return jnp.where(keep, array, 0)


def unscaled_branch(gx: Array, arrays: Arrays, op: Operation, axes: Axes) -> Array:
    biased = gx + axes.per_row(arrays["branch_bias"]) if "branch_bias" in arrays else gx
    return dropped(biased, arrays, op, axes)


def scaled(array: Array, arrays: Arrays, op: Operation, axes: Axes) -> Array:
    array = array if op.options.branch_factor == 1 else array * op.options.branch_factor
    return array * axes.per_row(arrays["branch_scale"]) if "branch_scale" in arrays else array


def terms(x: Array, gx: Array, arrays: Arrays, op: Operation, axes: Axes) -> tuple[Array, Array]:
    """The stream and the branch, whose sum is h."""
    branch = scaled(unscaled_branch(gx, arrays, op, axes), arrays, op, axes)
    return alpha(arrays, op, axes) * x, branch


def residual_sum(arrays: Arrays, op: Operation, axes: Axes) -> Array:
    # h must be rounded the same way wherever it is computed, a tangent included. A compiler
    # recomputes h in each pass. If it can see how a term was made, such as that it is zero or a
    # product, it may simplify the sum differently in each pass, and h - mean is then rounding
    # noise. So the terms are hidden from it, by `sealed` or by the widening of a 16-bit array.
    last = arrays.get("gx", arrays["x"])
    term = axes.widen(last) if last.dtype.itemsize == 2 else sealed(axes.widen(last))
    if not op.has_branch:
        return term
    stream, branch = terms(axes.widen(arrays["x"]), term, arrays, op, axes)
    return sealed(stream) + (sealed(branch) if op.has_extras else branch)


def rounded(h: Array, dtype: DTypeLike) -> Array:
    """h rounded to `dtype`, as `return_sum` stores it, and then cast back to its own dtype."""
    return widen(h.astype(dtype), h.dtype)


def reciprocal_root(variance: Array, op: Operation) -> Array:
    spread = variance + op.options.epsilon
    if op.options.is_replacement:
        return jax.lax.rsqrt(spread)
    # An overflowed variance would give rstd = 0 and a finite, wrong y.
    return jnp.where(jnp.isinf(spread), np.array(np.nan, spread.dtype), jax.lax.rsqrt(spread))


def centre_for(mean: Array, op: Operation) -> Array:
    """What to subtract from a row. A replacement must stay finite even if the row's sum is not."""
    return jnp.where(jnp.isfinite(mean), mean, 0) if op.options.is_replacement else mean


def after_overflow(rows: dict[str, Array], mean_square: Array, op: Operation) -> dict[str, Array]:
    """For a replacement, each of a row's statistics is 0 if its squares have overflowed."""
    if not op.options.is_replacement:
        return rows
    return {name: jnp.where(jnp.isinf(mean_square), 0, each) for name, each in rows.items()}


def scale_and_shift(n: Array, arrays: Arrays, axes: Axes) -> Array:
    y = n * axes.per_row(arrays["gamma"]) + axes.per_row(arrays["beta"])
    return y.astype(axes.y_dtype)


def normalised(h: Array, statistics: Arrays) -> Array:
    centred = h - statistics["mean"].astype(h.dtype) if "mean" in statistics else h
    return centred * statistics["rstd"].astype(h.dtype)


def statistics(h: Array, op: Operation, axes: Axes) -> dict[str, Array]:
    if op.options.norm == "rms":
        return {"rstd": reciprocal_root(axes.mean(h * h), op)}
    # Centring on a first mean avoids cancellation; mean(c) then corrects that mean's rounding.
    centre = centre_for(axes.mean(h), op)
    c = h - centre
    shift, mean_square = axes.mean(c), axes.mean(c * c)
    rstd = reciprocal_root(jnp.maximum(mean_square - shift * shift, 0), op)
    return after_overflow({"mean": centre + shift, "rstd": rstd}, mean_square, op)


def forward(arrays: Arrays, op: Operation) -> Arrays:
    axes, dtype = Axes(arrays, op), arrays["x"].dtype
    h = residual_sum(arrays, op, axes)
    h = rounded(h, dtype) if op.options.return_sum else h
    rows = statistics(h, op, axes)
    results = rows | {"y": scale_and_shift(normalised(h, rows), arrays, axes)}
    return results | {"h": h.astype(dtype)} if op.options.return_sum else results


def weighted(arrays: Arrays, axes: Axes) -> Array:
    """t = dy*gamma, which is the cotangent of n, the normalised h."""
    return arrays["dy"].astype(axes.dtype) * axes.per_row(arrays["gamma"])


def row_terms(t: Array, n: Array, op: Operation) -> dict[str, Array]:
    """The arrays whose mean along each row the backward needs, keyed by the name of that mean."""
    return ({} if op.options.norm == "rms" else {"mean_t": t}) | {"mean_tn": t * n}


def through_the_norm(n: Array, arrays: Arrays, axes: Axes) -> Array:
    """h's gradient. `arrays` must also hold the row means of `row_terms`, under their names."""
    t = weighted(arrays, axes)
    centred = t - arrays["mean_t"] if "mean_t" in arrays else t
    return arrays["rstd"].astype(axes.dtype) * (centred - n * arrays["mean_tn"])


def parameter_terms(n: Array, arrays: Arrays, axes: Axes) -> dict[str, Array]:
    """The arrays whose sums over rows are dbeta and dgamma."""
    dy = arrays["dy"].astype(axes.dtype)
    return {"dbeta": dy, "dgamma": dy * n}


def through_the_sum(dh: Array, arrays: Arrays, op: Operation, axes: Axes) -> dict[str, Array]:
    """The gradients of x, gx, alpha, `branch_bias` and `branch_scale`.

    `dh` is the gradient that reaches h through the norm. With `return_sum`, `arrays["dh"]` is the
    one that arrives for the returned h, and is added to it.
    """
    if "dh" in arrays:
        dh += axes.widen(arrays["dh"])
    dgx = dropped(scaled(dh, arrays, op, axes), arrays, op, axes)
    found = {
        "dx": (alpha(arrays, op, axes) * dh).astype(op.dtype(Element.STREAM)),
        "dgx": dgx.astype(op.dtype(Element.BRANCH)),
    }
    if op.uses("dalpha"):
        found["dalpha"] = axes.over_rows(dh * axes.widen(arrays["x"]))
    if op.uses("dbranch_bias"):
        found["dbranch_bias"] = axes.over_rows(dgx)
    if op.uses("dbranch_scale"):
        branch = unscaled_branch(axes.widen(arrays["gx"]), arrays, op, axes)
        found["dbranch_scale"] = axes.over_rows(dh * branch) * op.options.branch_factor
    return found


def _erased(y: Array, gamma: Array, beta: Array) -> Array:
    """Where rounding y can move n by more than 1, so that n = 0 is the better guess.

    `Erased` in xla_ffi/common/calls.h is the same rule.
    """
    info = jnp.finfo(y.dtype)
    # XLA flushes subnormals to 0, so the floor is the arithmetic's smallest normal number.
    # float16's subnormals are above that, so for a float16 y the floor is half of the smallest of
    # them.
    least = max(float(info.smallest_subnormal) / 2, float(jnp.finfo(gamma.dtype).tiny))
    return jnp.abs(gamma) < jnp.maximum(float(info.eps) / 2 * jnp.abs(beta), least)


def recover(arrays: Arrays, axes: Axes) -> Array:
    """n = (y - beta)/gamma, or 0 where `_erased` says that y's rounding has destroyed it."""
    y, scale, shift = arrays["y"], axes.per_row(arrays["gamma"]), axes.per_row(arrays["beta"])
    lost = _erased(y, scale, shift)
    # The inner `where` keeps the division's own derivative finite.
    inverse = jnp.where(lost, 0, 1 / jnp.where(lost, 1, scale))
    return (axes.widen(y) - shift) * inverse


def normalised_again(kept: Arrays, op: Operation, axes: Axes) -> Array:
    """n, from whatever a backward keeps."""
    if "y" in kept:
        return recover(kept, axes)
    h = axes.widen(kept["h"]) if "h" in kept else residual_sum(kept, op, axes)
    return normalised(h, kept)


def gradient_of_the_sum(
    arrays: Arrays, op: Operation, axes: Axes
) -> tuple[Array, dict[str, Array]]:
    """h's gradient through the norm, and a dict of dbeta and dgamma, from what a backward keeps."""
    n = normalised_again(arrays, op, axes)
    terms = row_terms(weighted(arrays, axes), n, op)
    means = {name: axes.mean(term) for name, term in terms.items()}
    sums = {name: axes.over_rows(term) for name, term in parameter_terms(n, arrays, axes).items()}
    return through_the_norm(n, {**arrays, **means}, axes), sums


def backward(arrays: Arrays, op: Operation) -> Arrays:
    axes = Axes(arrays, op)
    dh, sums = gradient_of_the_sum(arrays, op, axes)
    return through_the_sum(dh, arrays, op, axes) | sums
