"""`unfused()`, and the plain jnp that our functions trace inside it.

Tools that read a traced program know only the commonest primitives, so these formulas use none of
the devices by which `_op/formulas.py` controls XLA's rounding.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jax_deepnorm._call import operands
from jax_deepnorm._op import dropout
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
        h = given.get("alpha", options.alpha) * h + options.branch_factor * branch
    if options.return_sum:
        h = h.astype(x.dtype).astype(wide)
    mean = h.mean(features, keepdims=True)
    centred = h - mean if options.norm == "layer" else h
    rstd = jax.lax.rsqrt((centred * centred).mean(features, keepdims=True) + options.epsilon)
    y = centred * rstd
    if "gamma" in given:
        y *= given["gamma"]
    if "beta" in given:
        y += given["beta"]
    return {"y": y, "h": h, "mean": mean, "rstd": rstd}


def backward(arrays: Arrays, options: Options, feature_ndim: int, wide: DType) -> dict[str, Array]:
    """The results of `deep_norm_grad`, in the dtype `wide`."""
    given, features = _widened(arrays, wide), tuple(range(-feature_ndim, 0))
    dy, rstd, alpha = given["dy"], given["rstd"], given.get("alpha", options.alpha)
    n = (alpha * given["x"] + given["gx"] - given["mean"]) * rstd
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
