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
    # Without runs, `row_means_then_dh` saves a pass: its second kernel also sums dgx over rows, for
    # the gradient of the sublayer's own bias.
    if axes.runs and _dh_fits_one_kernel(op, axes):
        return dh_in_one_kernel_on_several_cards if is_sharded else dh_in_one_kernel
    return row_means_then_dh


def row_means_then_dh(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The first pass finds the means of t and t*n. The second makes dh, and sums over rows."""
    n = formulas.normalised_again(arrays, op, axes)
    means = moments.means(formulas.row_terms(formulas.weighted(arrays, axes), n, op), axes)
    dh = formulas.through_the_norm(n, {**arrays, **means}, axes)
    return _gradients(dh, n, arrays, op, axes)


def statistics_again_then_dh(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """Like `row_means_then_dh`, but the first pass also recomputes the mean and rstd.

    The forward then need not store them. With dropout, storing them is a little quicker, but XLA
    then keeps h in float32, and holds more memory than Flax.
    """

    def h(x: Array) -> Array:  # A plain cast is safe, since a barrier hides how x was rounded.
        return formulas.residual_sum({**arrays, "x": x.astype(axes.dtype)}, op, axes)

    x = optimization_barrier(arrays["x"])
    statistics = moments.statistics(h(x), op, axes, formulas.weighted(arrays, axes))
    # After this barrier, XLA cannot tell that x is the same array. So the second pass recomputes h
    # from x, where XLA would otherwise store the first pass's h in float32.
    x, statistics = optimization_barrier((x, statistics))
    n = formulas.normalised(h(x), statistics)
    dh = formulas.through_the_norm(n, {**arrays, **statistics}, axes)
    return _gradients(dh, n, arrays, op, axes)


def dh_in_one_kernel(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """The first pass makes dh, in a chain of sums that XLA fuses. The second sums over rows."""
    n = formulas.normalised_again(arrays, op, axes)
    found = _gradients(_dh_by_a_chain(n, arrays, op, axes), n, arrays, op, axes)
    if stores_dgx_alone(op) and op.uses("dbeta"):
        # dx goes into the previous layer's dy, whose sum over rows is that layer's dbeta. Without
        # the barrier, XLA would put that sum in one kernel with the sum of dgx that is the gradient
        # of this sublayer's own bias.
        return {**found, "dx": dx_from_dgx(optimization_barrier(found["dgx"]), arrays, op, axes)}
    return found


def dh_in_one_kernel_on_several_cards(arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    """Like `dh_in_one_kernel`, but each card sums over its rows before the next layer's backward.

    A barrier forces that order. Without it, XLA would put off the sums of all layers until the one
    all-reduce that they share, and so hold every layer's dy until then.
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


def _dh_fits_one_kernel(op: Operation, axes: GpuAxes) -> bool:
    """Whether XLA can make dh in one fused kernel.

    Such a kernel can have only one result, so dx, dgx and `branch_bias`'s gradient must all follow
    from that one array.
    """
    if not axes.fits_one_kernel:
        return False
    if not op.is_bare_but_for("alpha", "branch_bias", "dbranch_bias"):
        return False
    if op.uses("dbranch_bias") and op.dtype(Element.BRANCH).itemsize == 2:
        return False  # That gradient would be the sum of a dgx that is already rounded to 16 bits.
    return op.options.return_sum or stores_dgx_alone(op) or not op.has_branch


def stores_dgx_alone(op: Operation) -> bool:
    """Whether to store only dgx, and leave dx to be computed from it as `alpha*dgx`.

    That works where dgx equals h's gradient. XLA fuses the product into the kernel that adds up x's
    cotangents, which saves an array but rounds dx twice.
    """
    return op.hints.follows_forward and dgx_is_dh(op)


def dx_from_dgx(dgx: Array, arrays: Arrays, op: Operation, axes: formulas.Axes) -> Array:
    # With a plain cast, XLA would compute dx from the unrounded dh, and store it beside dgx.
    return (formulas.alpha(arrays, op, axes) * axes.widen(dgx)).astype(dgx.dtype)


def _recomputes_statistics(op: Operation, axes: GpuAxes) -> bool:
    return op.signature is BACKWARD and op.hints.follows_forward and axes.recomputes_statistics


def _dh_by_a_chain(n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> Array:
    t = formulas.weighted(arrays, axes)
    centred = t if op.options.norm == "rms" else t - axes.mean(t)
    tn = t * n
    # XLA fuses a sum only if its result is combined with the array that was summed, hence `0 * tn`.
    mean_tn = 0 * tn + axes.mean(tn)
    return arrays["rstd"].astype(axes.dtype) * (centred - n * mean_tn)


def _parameter_terms(n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> dict[str, Array]:
    terms = formulas.parameter_terms(n, arrays, axes)
    return {name: term for name, term in terms.items() if op.uses(name)}


def _gradients(dh: Array, n: Array, arrays: Arrays, op: Operation, axes: GpuAxes) -> Arrays:
    found = formulas.through_the_sum(dh, arrays, op, axes)
    terms = _parameter_terms(n, arrays, op, axes)
    # One variadic reduction is no quicker in a Transformer, and with a bias XLA stores its terms.
    sums = {name: axes.over_rows(term) for name, term in terms.items()}
    return _with_dx_and_dgx_stored(found, arrays, op, axes) | sums


def _with_dx_and_dgx_stored(
    found: dict[str, Array], arrays: Arrays, op: Operation, axes: GpuAxes
) -> dict[str, Array]:
    """Puts barriers on dx and dgx where XLA would otherwise store them badly, or not at all.

    A barrier makes our kernel store the array, so that the kernels that read it do not recompute
    it.
    """
    dx, dgx = found["dx"], found["dgx"]
    # Without runs, a barrier would keep the sublayer's bias gradient out of our kernel.
    if op.has_branch and axes.runs:
        dgx = optimization_barrier(dgx)
    if stores_dgx_alone(op):
        # Without this barrier, XLA 0.10 stores dx in the kernel that sums the sublayer's bias
        # gradient. With few rows, that kernel uses only a small part of the card.
        dx = dx_from_dgx(optimization_barrier(dgx) if axes.runs else dgx, arrays, op, axes)
    elif op.has_extras and dx.itemsize == 2:  # Otherwise XLA would store dx in float32.
        dx = optimization_barrier(dx)
    return found | {"dx": dx, "dgx": dgx}
