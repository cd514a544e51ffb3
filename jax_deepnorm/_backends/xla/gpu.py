"""The jnp formulas, arranged so that XLA's GPU compiler makes few passes over memory.

It fuses a whole norm into one kernel only if y is the one result. Otherwise each reduction ends a
kernel, and without the barriers it would store, in float32, whatever two kernels both compute.
Small changes here move whole arrays: check each with `make bench-gpu-bytes`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier
from jax.typing import DTypeLike

from jax_deepnorm._backends.xla import packed_mask
from jax_deepnorm._op import formulas
from jax_deepnorm._op.formulas import Axes, normalised, reciprocal_root, through_the_norm
from jax_deepnorm._op.gradients import dgx_is_dh
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import (
    BACKWARD,
    BACKWARD_FROM_OUTPUT,
    BACKWARD_FROM_SUM,
    FORWARD,
    Arrays,
    Signature,
)

SCOPE = "deep_norm_gpu_formulas"  # Names their kernels in a profile.

_Terms = tuple[Array, ...]


def _widen(array: Array, dtype: DTypeLike) -> Array:
    """For bfloat16, one instruction in place of several. XLA would not fuse a shift by 16."""
    if array.dtype != jnp.bfloat16:
        return formulas.widen(array, dtype)
    bits = jax.lax.bitcast_convert_type(array, np.int16).astype(np.int32) * 2**16
    return jax.lax.bitcast_convert_type(bits, np.float32).astype(dtype)


_residual_sum = functools.partial(formulas.residual_sum, widen=_widen)
_recover = functools.partial(formulas.recover, widen=_widen)


def _with_mask(arrays: Arrays, op: Operation, axes: Axes) -> Arrays:
    if "row_key" not in arrays or len(axes.features) > 1 or not isinstance(axes.width, int):
        return arrays
    packed = packed_mask.draw(arrays["row_key"], axes.width, op.options.threshold)
    return {**arrays, "mask": packed_mask.unpack(optimization_barrier(packed), axes.width)}


def _fold(merge: Callable[[_Terms, _Terms], _Terms], terms: _Terms, axes: Axes) -> _Terms:
    """Reduces the rows of several arrays in one pass. XLA picks the order, and starts from 0."""
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    totals = jax.lax.reduce(terms, zeros, merge, axes.features)
    return tuple(jnp.expand_dims(total, axes.features) for total in totals)


def _merge_moments(a: _Terms, b: _Terms) -> _Terms:
    """Joins two parts of a row by Chan's update, which does not cancel.

    A part is its count, its mean as a sum of two floats, and its sum of squared deviations; then,
    if there is a t, the mean of t and the sum of the products of both deviations.
    """
    (count_a, high_a, low_a, squares_a, *t_a), (count_b, high_b, low_b, squares_b, *t_b) = a, b
    count = count_a + count_b
    # A GPU's division is approximate, and a constant row needs its mean exactly.
    share = jnp.where(count_a == 0, 1, count_b / count)
    gap = (high_b - high_a) + (low_b - low_a)
    step = low_a + gap * share
    high = high_a + step
    weighted = gap * (count_a * share)
    merged = count, high, step - (high - high_a), squares_a + squares_b + weighted * gap
    if not t_a:
        return merged
    t_gap = t_b[0] - t_a[0]
    return *merged, t_a[0] + t_gap * share, t_a[1] + t_b[1] + weighted * t_gap


def _means(terms: Arrays, axes: Axes) -> dict[str, Array]:
    totals = _fold(lambda a, b: tuple(map(jnp.add, a, b)), tuple(terms.values()), axes)
    return dict(zip(terms, map(axes.per_element, totals), strict=True))


def _rms_statistics(h: Array, op: Operation, axes: Axes, t: Array) -> dict[str, Array]:
    """rstd and the backward's mean, in one pass."""
    means = _means({"hh": h * h, "th": t * h}, axes)
    rstd = reciprocal_root(means["hh"] + op.options.epsilon)
    return {"rstd": rstd, "mean_tn": means["th"] * rstd}


def _statistics(h: Array, op: Operation, axes: Axes, t: Array | None = None) -> dict[str, Array]:
    """The layer norm's statistics in one pass; and with a t, the backward's means too."""
    zero = jnp.zeros_like(h)
    terms = (zero + 1, h, zero, zero) + (() if t is None else (t, zero))
    _, high, low, squares, *of_t = _fold(_merge_moments, terms, axes)
    mean = high + low + (high - high)  # NaN for inf, also at width 1, where nothing is merged.
    rstd = reciprocal_root(axes.per_element(squares) + op.options.epsilon)
    means = {"mean_t": of_t[0], "mean_tn": axes.per_element(of_t[1]) * rstd} if of_t else {}
    return {"mean": mean, "rstd": rstd} | means


def _fits_one_kernel(x: Array, axes: Axes) -> bool:
    """XLA fuses a norm over one axis, of several rows, if a row fits in a block's registers."""
    width = x.shape[-1]
    return len(axes.features) == 1 and isinstance(width, int) and width <= 2**14 and x.size != width


def _recomputes_statistics(x: Array, axes: Axes) -> bool:
    """That spares the forward a pass. In float32, it is cheaper still to store h in that pass."""
    return x.dtype.itemsize == 2 and _fits_one_kernel(x, axes)


def _normalised_in_one_kernel(h: Array, op: Operation, axes: Axes) -> Array:
    """XLA fuses a chain of row sums only if each goes straight back to the array it came from."""
    c = h - axes.mean(h)
    c -= axes.mean(c)
    c = h - (h - c)  # Rounds the mean as h is rounded, so that a constant row gives exactly 0.
    return c * reciprocal_root(axes.mean(c * c) + op.options.epsilon)


def _output_in_one_product(centred: Array, rstd: Array, arrays: Arrays, axes: Axes) -> Array:
    """If gamma came last, the next matrix product would take that step, and XLA would store n."""
    y = centred * (rstd * axes.per_row(arrays["gamma"])) + axes.per_row(arrays["beta"])
    return y.astype(arrays["x"].dtype)


def _layer_norm(h: Array, arrays: Arrays, op: Operation, axes: Axes, one_kernel: bool) -> Arrays:
    rows = _statistics(h, op, axes)
    if op.options.return_sum and not (one_kernel and arrays["x"].dtype == arrays["gx"].dtype):
        return rows | {"y": _output_in_one_product(h - rows["mean"], rows["rstd"], arrays, axes)}
    n = _normalised_in_one_kernel(h, op, axes) if one_kernel else normalised(h, rows)
    y = formulas.scale_and_shift(n, arrays, axes)
    # Otherwise the next matrix product takes the last steps out of that one kernel.
    return rows | {"y": optimization_barrier(y) if one_kernel else y}


def _rms_norm(h: Array, arrays: Arrays, op: Operation, axes: Axes, one_kernel: bool) -> Arrays:
    """One formula serves: XLA makes it one kernel wherever nothing reads rstd."""
    # The remainder turns an overflow into NaN, where a select would prevent that kernel.
    spread = jax.lax.rem(axes.mean(h * h) + op.options.epsilon, np.finfo(h.dtype).max)
    rstd = jax.lax.rsqrt(spread)
    y = _output_in_one_product(h, rstd, arrays, axes)
    return {"rstd": rstd, "y": optimization_barrier(y) if one_kernel and y.itemsize == 2 else y}


def _sum_to_return(arrays: Arrays, op: Operation, axes: Axes) -> Array:
    x, gx = arrays["x"], arrays["gx"]
    if op.options.norm == "layer":
        return _residual_sum(arrays, op, axes).astype(x.dtype)
    # No mean cancels against h, so XLA may see its terms, and fuse a chain of such sums.
    if op.options.alpha == 1 and not op.has_extras and x.dtype == gx.dtype:
        return x + gx
    stream, branch = formulas.terms(arrays, op, axes, jax.lax.convert_element_type)
    return (stream + branch).astype(x.dtype)


@jax.named_scope(SCOPE)
def _forward(arrays: Arrays, op: Operation) -> Arrays:
    x, axes = arrays["x"], Axes(arrays, op)
    # Whether one kernel makes y, with no other result.
    one_kernel = (op.hints.statistics_unread or op.options.save == "output") and _fits_one_kernel(
        x, axes
    )
    one_kernel |= _recomputes_statistics(x, axes) and not op.options.return_sum
    if not one_kernel:  # The one kernel cannot unpack a mask.
        arrays = _with_mask(arrays, op, axes)
    stored = {"h": _sum_to_return(arrays, op, axes)} if op.options.return_sum else {}
    h = _widen(stored["h"], axes.dtype) if stored else _residual_sum(arrays, op, axes)
    norm = _rms_norm if op.options.norm == "rms" else _layer_norm
    return {**stored, **norm(h, arrays, op, axes, one_kernel)}


def stores_dgx_alone(op: Operation) -> bool:
    """Where dgx is h's gradient, XLA folds `alpha*dgx` into the sum of x's cotangents.

    That saves an array, and rounds dx twice.
    """
    return op.hints.follows_forward and dgx_is_dh(op)


def dx_from_dgx(dgx: Array, arrays: Arrays, op: Operation, axes: Axes) -> Array:
    return (formulas.alpha(arrays, op, axes) * dgx.astype(axes.dtype)).astype(dgx.dtype)


def _split(dh: Array, arrays: Arrays, op: Operation, axes: Axes) -> dict[str, Array]:
    found = formulas.through_the_sum(dh, arrays, op, axes, _widen)
    if stores_dgx_alone(op):
        # The barrier costs the sublayer's bias a pass, so it stands only where it saves an array.
        if not op.options.return_sum and (op.options.norm == "layer" or found["dgx"].itemsize == 2):
            found["dgx"] = optimization_barrier(found["dgx"])
        found["dx"] = dx_from_dgx(found["dgx"], arrays, op, axes)
    elif op.has_extras and found["dx"].itemsize == 2:  # Or XLA stores it in float32.
        found["dx"] = optimization_barrier(found["dx"])
    return found


def _barrier(arrays: Arrays, names: tuple[str, ...], rows: Arrays) -> Arrays:
    """Ends a pass that found `rows`. XLA takes the named arrays for new, and reads them again."""
    return {**arrays, **optimization_barrier({name: arrays[name] for name in names} | dict(rows))}


def _row_means(n: Array, arrays: Arrays, op: Operation, axes: Axes) -> Arrays:
    """All that the backward's second pass needs to know of each row."""
    known = {name: arrays[name].astype(axes.dtype) for name in ("mean", "rstd") if name in arrays}
    return known | _means(formulas.row_terms(n, arrays, op, axes), axes)


def _gradients(n: Array, arrays: Arrays, op: Operation, axes: Axes) -> Arrays:
    dh, sums = through_the_norm(n, arrays, axes)
    return _split(dh, arrays, op, axes) | sums


@jax.named_scope(SCOPE)
def _backward(arrays: Arrays, op: Operation) -> Arrays:
    axes = Axes(arrays, op)
    arrays = _with_mask(arrays, op, axes)

    def h_past_a_barrier(arrays: Arrays) -> Array:  # There, a plain cast is safe.
        return _residual_sum({**arrays, "x": arrays["x"].astype(axes.dtype)}, op, axes)

    if op.hints.follows_forward and _recomputes_statistics(arrays["x"], axes):
        arrays = _barrier(arrays, ("x", "gamma"), {})
        t = arrays["dy"].astype(axes.dtype) * axes.per_row(arrays["gamma"])
        statistics = _rms_statistics if op.options.norm == "rms" else _statistics
        again = statistics(h_past_a_barrier(arrays), op, axes, t)
        arrays = _barrier(arrays, ("x", "gamma"), again)
        h = h_past_a_barrier(arrays)
    else:
        h = _residual_sum(arrays, op, axes)
        rows = _row_means(normalised(h, arrays), arrays, op, axes)
        arrays = _barrier(arrays, ("gamma",), rows)
    return _gradients(normalised(h, arrays), arrays, op, axes)


@jax.named_scope(SCOPE)
def _backward_from_output(arrays: Arrays, op: Operation) -> Arrays:
    axes = Axes(arrays, op)
    arrays = _with_mask(arrays, op, axes)
    rows = _row_means(_recover(arrays, axes), arrays, op, axes)
    arrays = _barrier(arrays, ("y", "gamma", "beta"), rows)
    return _gradients(_recover(arrays, axes), arrays, op, axes)


@jax.named_scope(SCOPE)
def _backward_from_sum(arrays: Arrays, op: Operation) -> Arrays:
    axes = Axes(arrays, op)
    arrays = _with_mask(arrays, op, axes)
    n = normalised(_widen(arrays["h"], axes.dtype), arrays)
    arrays = _barrier(arrays, ("gamma",), _row_means(n, arrays, op, axes))
    return _gradients(n, arrays, op, axes)


FORMULAS: dict[Signature, formulas.Formula] = {
    FORWARD: _forward,
    BACKWARD: _backward,
    BACKWARD_FROM_OUTPUT: _backward_from_output,
    BACKWARD_FROM_SUM: _backward_from_sum,
}
