"""What the formulas need to know of each row, found in one pass over it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_deepnorm._op import formulas
from jax_deepnorm._op.formulas import Axes, reciprocal_root
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import Arrays

_Terms = tuple[Array, ...]

# Rows narrower than this use the usual formulas. A single thread would merge all of such a row's
# elements one after another, not in a tree, and the mean's rounding errors would pile up.
NARROWEST_TREE = 32

# The backward needs the sum of t*h before it knows rstd, and that product can underflow or overflow
# where t*n would not. So it is summed twice, with h scaled up and scaled down. Either scale is safe
# for any h whose square is a float32.
_SCALE = 2.0**63


def _fold(merge: Callable[[_Terms, _Terms], _Terms], terms: _Terms, axes: Axes) -> _Terms:
    """Reduces the rows of several arrays in one pass. XLA picks the order, and starts from 0."""
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    totals = jax.lax.reduce(terms, zeros, merge, axes.features)
    return tuple(jnp.expand_dims(total, axes.features) for total in totals)


def _merge(a: _Terms, b: _Terms) -> _Terms:
    """Merges the statistics of two parts of a row by Chan's update, which avoids cancellation.

    A part is a tuple: its count, its mean of h, and its sum of squared deviations from that mean.
    In a backward, three more follow: its mean of t, and its sum of (h's deviation)*(t's deviation),
    once multiplied by `_SCALE` and once divided by it.
    """
    (count_a, mean_a, squares_a, *t_a), (count_b, mean_b, squares_b, *t_b) = a, b
    count = count_a + count_b
    # A GPU's division is approximate, and a constant row needs its mean exactly.
    share = jnp.where(count_a == 0, 1, count_b / count)
    gap = mean_b - mean_a
    step = gap * share
    weighted = step * count_a
    merged = count, mean_a + step, squares_a + squares_b + weighted * gap
    if not t_a:
        return merged
    (mean_t_a, up_a, down_a), (mean_t_b, up_b, down_b) = t_a, t_b
    t_gap = mean_t_b - mean_t_a
    up = up_a + up_b + weighted * _SCALE * t_gap
    down = down_a + down_b + weighted / _SCALE * t_gap
    return *merged, mean_t_a + t_gap * share, up, down


def _mean_tn(up: Array, down: Array, rstd: Array) -> Array:
    """mean(t*n), from the mean of t*h scaled up and scaled down.

    The one that was scaled up is used unless it has overflowed.
    """
    from_up, from_down = up * rstd / _SCALE, down * rstd * _SCALE
    return jnp.where(jnp.isfinite(from_up), from_up, from_down)


def means(terms: Arrays, axes: Axes) -> dict[str, Array]:
    totals = _fold(lambda a, b: tuple(map(jnp.add, a, b)), tuple(terms.values()), axes)
    return dict(zip(terms, map(axes.per_element, totals), strict=True))


def _rms_statistics(h: Array, t: Array | None, op: Operation, axes: Axes) -> dict[str, Array]:
    products = {} if t is None else {"up": h * _SCALE * t, "down": h / _SCALE * t}
    found = means({"squares": h * h} | products, axes)
    rows = {"rstd": reciprocal_root(found["squares"], op)}
    if t is not None:
        rows["mean_tn"] = _mean_tn(found["up"], found["down"], rows["rstd"])
    return formulas.after_overflow(rows, found["squares"], op)


def _layer_statistics(h: Array, t: Array | None, op: Operation, axes: Axes) -> dict[str, Array]:
    # A replacement must stay finite for any finite row. No gap between two halved means overflows.
    unit = 2 if op.options.is_replacement else 1
    zero = jnp.zeros_like(h)
    terms = (zero + 1, h / unit, zero) + (() if t is None else (t, zero, zero))
    _, mean, squares, *of_t = _fold(_merge, terms, axes)
    variance = axes.per_element(squares) * unit**2
    rows = {"mean": mean * unit, "rstd": reciprocal_root(variance, op)}
    if t is not None:
        rows["mean_t"], up, down = of_t
        rows["mean_tn"] = _mean_tn(
            axes.per_element(up), axes.per_element(down), rows["rstd"] * unit
        )
    return formulas.after_overflow(rows, variance, op)


def statistics(h: Array, op: Operation, axes: Axes, t: Array | None = None) -> dict[str, Array]:
    """The mean and rstd; and with `t = dy*gamma`, the backward's means too."""
    if isinstance(axes.width, int) and axes.width < NARROWEST_TREE:
        rows = formulas.statistics(h, op, axes)
        n = formulas.normalised(h, rows)
        return rows if t is None else rows | means(formulas.row_terms(t, n, op), axes)
    in_one_pass = _rms_statistics if op.options.norm == "rms" else _layer_statistics
    return in_one_pass(h, t, op, axes)
