"""The GPU's backward. `choose` picks one of the four strategies that follow it.

Each has two passes: one for the sums along each row, which dh needs, and one for the sums over
rows, which are the parameters' gradients. n is the normalised h, and t is dy*gamma.
"""

from jax import Array
from jax.lax import optimization_barrier

from jax_deepnorm._backends.xla.gpu import moments
from jax_deepnorm._backends.xla.gpu.axes import GpuAxes, Strategy
from jax_deepnorm._op import formulas
from jax_deepnorm._op.gradients import dgx_is_dh
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import BACKWARD, Arrays, Element


def choose(op: Operation, axes: GpuAxes, is_sharded: bool) -> Strategy:
    if _recomputes_statistics(op, axes):
        return statistics_again_then_dh
    if dh_fits_one_kernel(op, axes) and not is_sharded:
        return dh_in_one_kernel
    if dh_fits_one_kernel(op, axes) and axes.runs:
        return dh_in_one_kernel_on_several_cards
    return row_means_then_dh


def row_means_then_dh(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The first pass finds the means of t and t*n. The second makes dh, and sums over rows."""
    n = formulas.normalised_again(arrays, op, axes)
    means = moments.means(formulas.row_terms(formulas.weighted(arrays, axes), n, op), axes)
    dh = formulas.through_the_norm(n, {**arrays, **means}, axes)
    return _gradients(dh, n, arrays, op, axes)


def statistics_again_then_dh(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The same, but the first pass also finds the mean and rstd, which the forward left out."""

    def h(x: Array) -> Array:  # A plain cast is safe, since a barrier hides how x was rounded.
        return formulas.residual_sum({**arrays, "x": x.astype(axes.dtype)}, op, axes)

    x = optimization_barrier(arrays["x"])
    statistics = moments.statistics(h(x), op, axes, formulas.weighted(arrays, axes))
    # To XLA, x is now another array. So the second pass reads it again, and h is not stored.
    x, statistics = optimization_barrier((x, statistics))
    n = formulas.normalised(h(x), statistics)
    dh = formulas.through_the_norm(n, {**arrays, **statistics}, axes)
    return _gradients(dh, n, arrays, op, axes)


def dh_in_one_kernel(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The first pass makes dh, in a chain of sums that XLA fuses. The second sums over rows."""
    n = formulas.normalised_again(arrays, op, axes)
    found = _gradients(_dh_by_a_chain(n, arrays, op, axes), n, arrays, op, axes)
    if stores_dgx_alone(op) and op.uses("dbeta"):
        # dx is part of the layer below's dy. This keeps XLA from joining that layer's dbeta to the
        # sublayer's own sum of dgx.
        return {**found, "dx": dx_from_dgx(optimization_barrier(found["dgx"]), arrays, op, axes)}
    return found


def dh_in_one_kernel_on_several_cards(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The same, but each card must take its own sums over rows before the next layer starts.

    XLA would put off the sums of all layers until their one all-reduce, and so hold every dy.
    """
    assert axes.runs
    n = formulas.normalised_again(arrays, op, axes)
    found = formulas.through_the_sum(_dh_by_a_chain(n, arrays, op, axes), arrays, op, axes)
    terms = _parameter_terms(n, arrays, op, axes)
    partial = {name: axes.runs.sums(term, axes.summed) for name, term in terms.items()}
    stored = "dgx" if op.has_branch else "dx"
    found[stored], partial = optimization_barrier((found[stored], partial))
    sums = {name: axes.runs.total(each, axes.summed) for name, each in partial.items()}
    return _with_dx_and_dgx_stored(found, arrays, op, axes) | sums


def dh_fits_one_kernel(op: Operation, axes: GpuAxes) -> bool:
    """That kernel has one result, so every other gradient must follow from that one array."""
    if not axes.fits_one_kernel or _recomputes_statistics(op, axes):
        return False
    if not op.is_bare_but_for("alpha", "branch_bias", "dbranch_bias"):
        return False
    if op.uses("dbranch_bias") and op.dtype(Element.BRANCH).itemsize == 2:
        return False  # Its terms would have been rounded.
    one_result = op.options.return_sum or stores_dgx_alone(op) or not op.has_branch
    return one_result and not _sublayer_shares_the_second_pass(op, axes)


def stores_dgx_alone(op: Operation) -> bool:
    """Where dgx is h's gradient, XLA folds `alpha*dgx` into the sum of x's cotangents.

    That saves an array, and rounds dx twice.
    """
    return op.hints.follows_forward and dgx_is_dh(op)


def dx_from_dgx(dgx: Array, arrays: Arrays, op: Operation, axes: formulas.Axes) -> Array:
    return (formulas.alpha(arrays, op, axes) * dgx.astype(axes.dtype)).astype(dgx.dtype)


def _recomputes_statistics(op: Operation, axes: GpuAxes) -> bool:
    return op.signature is BACKWARD and op.hints.follows_forward and axes.recomputes_statistics


def _sublayer_shares_the_second_pass(op: Operation, axes: GpuAxes) -> bool:
    """Whether to let XLA join the sublayer's bias gradient, a sum of dgx, to our sums over rows.

    That saves a pass. XLA cannot join them when ours are taken in runs. In a post-norm that stores
    only dgx, the joined kernel would store dx too, which costs the pass again.
    """
    return not axes.runs and (op.options.return_sum or not stores_dgx_alone(op))


def _dh_by_a_chain(n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> Array:
    t = formulas.weighted(arrays, axes)
    centred = t if op.options.norm == "rms" else t - axes.mean(t)
    tn = t * n
    mean_tn = 0 * tn + axes.mean(tn)  # XLA fuses a sum only if it meets its own terms again.
    return arrays["rstd"].astype(axes.dtype) * (centred - n * mean_tn)


def _parameter_terms(n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> dict[str, Array]:
    terms = formulas.parameter_terms(n, arrays, axes)
    return {name: term for name, term in terms.items() if op.uses(name)}


def _gradients(dh: Array, n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    found = formulas.through_the_sum(dh, arrays, op, axes)
    terms = _parameter_terms(n, arrays, op, axes)
    sums = {name: axes.over_rows(term) for name, term in terms.items()}
    return _with_dx_and_dgx_stored(found, arrays, op, axes) | sums


def _with_dx_and_dgx_stored(
    found: dict[str, Array], arrays: Arrays, op: Operation, axes: GpuAxes
) -> dict[str, Array]:
    """A barrier makes our kernel store the array, so that those who read it do not remake it."""
    dx, dgx = found["dx"], found["dgx"]
    if op.has_branch and not _sublayer_shares_the_second_pass(op, axes):
        dgx = optimization_barrier(dgx)
    if stores_dgx_alone(op):
        # Without this barrier, XLA 0.10 stores dx in the kernel that sums the sublayer's bias
        # gradient. With few rows, that kernel uses only a small part of the card.
        dx = dx_from_dgx(optimization_barrier(dgx) if axes.runs else dgx, arrays, op, axes)
    elif op.has_extras and dx.itemsize == 2:  # Otherwise XLA would store dx in float32.
        dx = optimization_barrier(dx)
    return found | {"dx": dx, "dgx": dgx}
