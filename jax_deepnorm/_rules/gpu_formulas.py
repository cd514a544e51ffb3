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

from jax_deepnorm._rules import dropout, formulas
from jax_deepnorm._rules.formulas import Axes, reciprocal_root, through_the_norm
from jax_deepnorm._rules.signatures import BACKWARD, BACKWARD_FROM_OUTPUT, FORWARD, Arrays, Options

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


def _with_mask(arrays: Arrays, options: Options, axes: Axes) -> Arrays:
    """Left alone, XLA runs the generator for each element, and stores a byte for each."""
    if "row_key" not in arrays or len(axes.features) > 1 or not isinstance(axes.width, int):
        return arrays
    fours = dropout.keep_in_fours(arrays["row_key"], axes.width, options.threshold)
    return {**arrays, "fours": optimization_barrier(fours)}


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


def _statistics(h: Array, epsilon: float, axes: Axes, t: Array | None = None) -> _Terms:
    """mean and rstd in one pass; and with a t, mean(t) and mean(t*n) too."""
    zero = jnp.zeros_like(h)
    terms = (zero + 1, h, zero, zero) + (() if t is None else (t, zero))
    _, high, low, squares, *of_t = _fold(_merge_moments, terms, axes)
    mean = high + low + (high - high)  # NaN for inf, also at width 1, where nothing is merged.
    rstd = reciprocal_root(axes.per_element(squares) + epsilon)
    return (mean, rstd, of_t[0], axes.per_element(of_t[1]) * rstd) if of_t else (mean, rstd)


def _fits_one_kernel(x: Array, axes: Axes) -> bool:
    """XLA fuses a norm over one axis, of several rows, if a row fits in a block's registers."""
    width = x.shape[-1]
    return len(axes.features) == 1 and isinstance(width, int) and width <= 2**14 and x.size != width


def _recomputes_statistics(x: Array, axes: Axes) -> bool:
    """That spares the forward a pass. In float32, it is cheaper still to store h in that pass."""
    return x.dtype.itemsize == 2 and _fits_one_kernel(x, axes)


def _normalised_in_one_kernel(h: Array, epsilon: float, axes: Axes) -> Array:
    """XLA fuses a chain of row sums only if each goes straight back to the array it came from."""
    c = h - axes.mean(h)
    c -= axes.mean(c)
    c = h - (h - c)  # Rounds the mean as h is rounded, so that a constant row gives exactly 0.
    return c * reciprocal_root(axes.mean(c * c) + epsilon)


@jax.named_scope(SCOPE)
def _forward(arrays: Arrays, options: Options) -> Arrays:
    x, axes = arrays["x"], Axes(arrays, options)
    apart = (options.y_apart and _fits_one_kernel(x, axes)) or _recomputes_statistics(x, axes)
    if not apart:  # The one kernel cannot unpack a mask.
        arrays = _with_mask(arrays, options, axes)
    h = _residual_sum(arrays, options, axes)
    mean, rstd = _statistics(h, options.epsilon, axes)
    n = _normalised_in_one_kernel(h, options.epsilon, axes) if apart else (h - mean) * rstd
    y = formulas.scale_and_shift(n, arrays, axes)
    # Otherwise the next matrix product takes the last steps out of that one kernel.
    return {"y": optimization_barrier(y) if apart else y, "mean": mean, "rstd": rstd}


def _row_means(t: Array, n: Array, axes: Axes) -> _Terms:
    totals = _fold(lambda a, b: tuple(map(jnp.add, a, b)), (t, t * n), axes)
    return tuple(map(axes.per_element, totals))


def _split(dh: Array, arrays: Arrays, options: Options, axes: Axes) -> dict[str, Array]:
    x_dtype, gx_dtype = formulas.activation_dtypes(arrays, options)
    found = formulas.through_the_sum(dh, arrays, options, axes, _widen)
    dgx_is_dh = options.gain == 1 and not options.present & {"row_key", "branch_scale"}
    if options.by_autodiff and x_dtype == gx_dtype and dgx_is_dh:
        # Only dgx is stored: dx folds into the sum of x's cotangents. So it is rounded twice.
        found["dgx"] = optimization_barrier(found["dgx"])
        found["dx"] = formulas.through_the_sum(
            found["dgx"].astype(dh.dtype), arrays, options, axes
        )["dx"]
    elif options.has_block and found["dx"].itemsize == 2:  # Or XLA stores it in float32.
        found["dx"] = optimization_barrier(found["dx"])
    return found


def _barrier(arrays: Arrays, names: tuple[str, ...], rows: _Terms = ()) -> tuple[Arrays, _Terms]:
    """Ends a pass: XLA takes the named arrays for new ones, and so reads them again."""
    *again, rows = optimization_barrier((*(arrays[name] for name in names), rows))
    return {**arrays, **dict(zip(names, again, strict=True))}, rows


@jax.named_scope(SCOPE)
def _backward(arrays: Arrays, options: Options) -> Arrays:
    axes = Axes(arrays, options)
    arrays = _with_mask(arrays, options, axes)
    dy, mean, rstd = (arrays[name].astype(axes.dtype) for name in ("dy", "mean", "rstd"))

    def h_past_a_barrier(arrays: Arrays) -> Array:  # There, a plain cast is safe.
        return _residual_sum({**arrays, "x": arrays["x"].astype(axes.dtype)}, options, axes)

    if options.by_autodiff and _recomputes_statistics(arrays["x"], axes):
        arrays, _ = _barrier(arrays, ("x", "gamma"))
        h, t = h_past_a_barrier(arrays), dy * axes.per_row(arrays["gamma"])
        arrays, rows = _barrier(arrays, ("x", "gamma"), _statistics(h, options.epsilon, axes, t))
        h = h_past_a_barrier(arrays)
    else:
        h = _residual_sum(arrays, options, axes)
        means = _row_means(dy * axes.per_row(arrays["gamma"]), (h - mean) * rstd, axes)
        arrays, rows = _barrier(arrays, ("gamma",), (mean, rstd, *means))
    mean, rstd = rows[:2]
    dh, sums = through_the_norm(dy, (h - mean) * rstd, arrays["gamma"], rows[1:], axes)
    return _split(dh, arrays, options, axes) | sums


@jax.named_scope(SCOPE)
def _backward_from_output(arrays: Arrays, options: Options) -> Arrays:
    axes = Axes(arrays, options)
    arrays = _with_mask(arrays, options, axes)
    dy, rstd = arrays["dy"].astype(axes.dtype), arrays["rstd"].astype(axes.dtype)
    means = _row_means(dy * axes.per_row(arrays["gamma"]), _recover(arrays, axes), axes)
    arrays, rows = _barrier(arrays, ("y", "gamma", "beta"), (rstd, *means))
    dh, sums = through_the_norm(dy, _recover(arrays, axes), arrays["gamma"], rows, axes)
    return _split(dh, arrays, options, axes) | sums


FORMULAS: dict[str, formulas.Formula] = {
    FORWARD.name: _forward,
    BACKWARD.name: _backward,
    BACKWARD_FROM_OUTPUT.name: _backward_from_output,
}
