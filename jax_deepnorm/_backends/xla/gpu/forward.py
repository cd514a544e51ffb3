"""The GPU's forward. `choose` picks one of the three strategies that follow it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from jax_deepnorm._backends.xla.gpu import moments
from jax_deepnorm._backends.xla.gpu.axes import GpuAxes, Strategy
from jax_deepnorm._op import formulas
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import Arrays


def choose(op: Operation, axes: GpuAxes) -> Strategy:
    """XLA makes y in one kernel only if that kernel need not store the mean and rstd too.

    So the one-kernel strategies compute those two separately from y, and XLA removes that code if
    nothing reads them. For a layer norm in inference, two kernels would hold less memory, but are
    slower than Flax.
    """
    statistics_unread = op.hints.statistics_unread or (
        axes.recomputes_statistics and not op.options.return_sum
    )
    # With save="output", the backward needs only rstd, which is worth a kernel of its own.
    if axes.fits_one_kernel and (statistics_unread or op.options.save == "output"):
        return layer_norm_in_one_kernel if op.options.norm == "layer" else rms_norm_in_one_kernel
    return statistics_then_y


def statistics_then_y(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """One kernel finds the statistics and may store h, and a second one makes y."""
    h = _sum(arrays, op, axes)
    statistics = _statistics(h, op, axes)
    # The barrier makes XLA store h. Otherwise each layer would recompute it, by adding up the
    # branches of all earlier layers.
    if h.itemsize == 2:
        h = optimization_barrier(h)
    return {**statistics, "h": h, "y": _y(h, statistics, arrays, axes)}


def layer_norm_in_one_kernel(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """y comes from a chain of three sums along the row, which XLA fuses."""
    h = _sum(_with_mask_stored(arrays), op, axes)
    statistics = _statistics(h, op, axes)
    wide = axes.widen(h)
    # Nothing reads `wide` after this. A second copy of the row would take so many registers that a
    # multiprocessor could hold only one block.
    centred = wide - _short_mean(wide, op, axes)
    centred -= _short_mean(centred, op, axes)
    rstd = formulas.reciprocal_root(axes.mean(centred * centred), op)
    y = formulas.scale_and_shift(centred * rstd, arrays, axes)
    # Without the barrier, XLA would move the last steps of y into the next matrix product's kernel.
    return {**statistics, "h": h, "y": optimization_barrier(y)}


def rms_norm_in_one_kernel(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """There is one sum along the row, and XLA fuses it with y."""
    h = _sum(_with_mask_stored(arrays), op, axes)
    statistics = _statistics(h, op, axes)
    y = _y(h, statistics, arrays, axes)
    # The barrier keeps y's last steps out of the next matrix product's kernel. A float32 y gets
    # none, so that XLA can fuse a later cast of it into this kernel.
    if y.itemsize == 2:
        y = optimization_barrier(y)
    return {**statistics, "h": h, "y": y}


def _short_mean(array: Array, op: Operation, axes: GpuAxes) -> Array:
    """The mean, rounded to 8 bits fewer than its dtype has.

    Subtracting it twice makes a constant row exactly 0. The first subtraction leaves a number of
    about 8 bits. The mean of that errs only in its last bits, which the rounding removes.
    """
    info = jnp.finfo(array.dtype)
    short = jax.lax.reduce_precision(axes.mean(array), info.nexp, info.nmant - 8)
    return formulas.centre_for(short, op)


def _with_mask_stored(arrays: Arrays) -> Arrays:
    """XLA does not fuse a chain of sums if it must also unpack dropout's mask."""
    return {**arrays, "mask": optimization_barrier(arrays["mask"])} if "mask" in arrays else arrays


def _sum(arrays: Arrays, op: Operation, axes: GpuAxes) -> Array:
    """h. If it is to be returned, it is rounded to x's dtype."""
    if not op.options.return_sum:
        return formulas.residual_sum(arrays, op, axes)
    x, gx = arrays["x"], arrays["gx"]
    if op.options.norm == "layer":
        return formulas.residual_sum(arrays, op, axes).astype(x.dtype)
    # `residual_sum` hides h's terms from XLA, because h - mean magnifies a change in h's rounding.
    # The RMS norm has no mean, so XLA may see the terms, and fuse the sums of several layers.
    if op.options.alpha == 1 and not op.has_extras and x.dtype == gx.dtype:
        return x + gx
    stream, branch = formulas.terms(x.astype(axes.dtype), gx.astype(axes.dtype), arrays, op, axes)
    return (stream + branch).astype(x.dtype)


def _statistics(h: Array, op: Operation, axes: GpuAxes) -> Arrays:
    h = axes.widen(h)
    if op.options.norm == "layer":
        return moments.statistics(h, op, axes)
    if op.options.is_replacement:
        return formulas.statistics(h, op, axes)
    # An overflow must give NaN. The `where` in `formulas.reciprocal_root` would keep XLA from
    # fusing this with y. A remainder by the largest float does the same job: it turns inf into NaN,
    # and leaves smaller numbers as they are.
    spread = jax.lax.rem(axes.mean(h * h) + op.options.epsilon, np.finfo(h.dtype).max)
    return {"rstd": jax.lax.rsqrt(spread)}


def _y(h: Array, statistics: Arrays, arrays: Arrays, axes: GpuAxes) -> Array:
    return formulas.scale_and_shift(formulas.normalised(axes.widen(h), statistics), arrays, axes)
