"""`unfused()`, and the plain jnp that our functions trace inside it.

Tools that read a traced program know only the commonest primitives. So these formulas keep to those
that ONNX has, and JAX's own rules differentiate them.
"""

import contextlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jax_deepnorm._call import operands
from jax_deepnorm._op import dropout
from jax_deepnorm._op.formulas import sealed
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import Arrays, DType

_UNFUSED = jax.make_user_context(default_value=False)  # jit's caches know of its value.
SCOPE = "jax_deepnorm.unfused"  # By this name, a `fuse` further out knows what to leave alone.


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Inside this context, nothing of ours is in what JAX traces.

    It is for tools that read a traced program and do not know our primitives: ONNX export, K-FAC,
    folx, `jax.experimental.jet`, Pallas, eager `jax2tf` and counts of flops.

    ```python
    import jax
    import jax.numpy as jnp

    import jax_deepnorm

    with jax_deepnorm.unfused():
        program = jax.make_jaxpr(jax_deepnorm.rms_norm)(jnp.ones((2, 8)))
    assert "deep_norm" not in str(program)
    ```

    Our functions and `DeepNorm` then trace plain jnp, with no custom derivative and the same
    dropout mask. The drop-in layers run their parents' code, and `fuse` changes nothing. A jitted
    function is traced again for this context, which holds only in the thread that entered it.
    """
    with _UNFUSED(True), jax.named_scope(SCOPE):
        yield


def is_unfused() -> bool:
    return bool(_UNFUSED.value)


def forward(arrays: Arrays, options: Options, feature_ndim: int, wide: DType) -> dict[str, Array]:
    """y, h, mean and rstd, in the dtype `wide`."""
    x, features = arrays["x"], tuple(range(-feature_ndim, 0))
    given = _widened(arrays, wide)
    h = given["x"]
    if "gx" in given:
        branch = given["gx"] + given["branch_bias"] if "branch_bias" in given else given["gx"]
        if options.threshold:
            rows = operands.row_numbers(x.shape, feature_ndim)
            row_key = dropout.row_keys(arrays["dropout_key"], rows)
            keep = dropout.keep(row_key, x.shape[-feature_ndim:], options.threshold)
            branch = jnp.where(keep, branch, 0)
        if "branch_scale" in given:
            branch *= given["branch_scale"]
        h = _sum(given.get("alpha", options.alpha) * h, options.branch_factor * branch)
    if options.return_sum:
        h = h.astype(x.dtype).astype(wide)
    y, mean, rstd = _normalised(sealed(h), options, features)
    if "gamma" in given:
        y *= given["gamma"]
    if "beta" in given:
        y += given["beta"]
    return {"y": y, "h": h, "mean": mean, "rstd": rstd}


def _sum(stream: Array, branch: Array) -> Array:
    """Rounded the same way wherever a compiler computes it again, as in `formulas.residual_sum`."""
    return sealed(stream) + sealed(branch)


def _normalised(h: Array, options: Options, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """n, the mean and rstd."""

    def mean_of(array: Array) -> Array:
        return array.mean(axes, keepdims=True)

    def rstd_of(centred: Array, epsilon: Array | float) -> Array:
        return jax.lax.rsqrt(mean_of(centred * centred) + epsilon)

    # The mean of the deviations corrects the first mean's rounding, so a constant row gives 0.
    first = jax.lax.stop_gradient(mean_of(h))
    mean = first + mean_of(h - first)
    centred = h - mean if options.norm == "layer" else h
    # The derivative of rsqrt forms rstd**3, which may leave float32's range. So the row is first
    # scaled to about 1 by a constant, which the norm cancels. After an overflow, that gives NaN.
    scale = jax.lax.stop_gradient(rstd_of(centred, options.epsilon))
    scaled = centred * scale
    rest = rstd_of(scaled, jnp.square(math.sqrt(options.epsilon) * scale))
    return scaled * rest, mean, scale * rest


def backward(arrays: Arrays, options: Options, feature_ndim: int, wide: DType) -> dict[str, Array]:
    """The results of `deep_norm_grad`, in the dtype `wide`."""
    given, features = _widened(arrays, wide), tuple(range(-feature_ndim, 0))
    dy, rstd, alpha = given["dy"], given["rstd"], given.get("alpha", options.alpha)
    n = (_sum(alpha * given["x"], given["gx"]) - given["mean"]) * rstd
    t = dy * given.get("gamma", 1.0)
    dgx = rstd * (t - t.mean(features, keepdims=True) - n * (t * n).mean(features, keepdims=True))
    rows = tuple(range(dy.ndim - feature_ndim))
    return {"dx": alpha * dgx, "dgx": dgx, "dbeta": dy.sum(rows), "dgamma": (dy * n).sum(rows)}


def _widened(arrays: Arrays, wide: DType) -> Arrays:
    return {
        name: jax.lax.broadcast_to_rank(array.astype(wide), arrays["x"].ndim)
        for name, array in arrays.items()
        if name != "dropout_key"
    }
