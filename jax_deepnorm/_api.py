"""The public functions and their documentation. `_call` does their work."""

from __future__ import annotations  # So that help() prints ArrayLike, and not all that it means.

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._backends import Implementation
from jax_deepnorm._call import checks, operands, shapes
from jax_deepnorm._call.norm import call_norm
from jax_deepnorm._call.operator import call_operator
from jax_deepnorm._op import dropout
from jax_deepnorm._op.options import Norm, Save
from jax_deepnorm._op.signatures import BACKWARD, FORWARD
from jax_deepnorm._rules import jvp
from jax_deepnorm._rules.caching import call_jitted

jvp.register()


class Forward(NamedTuple):
    """What `deep_norm_fwd` returns."""

    y: Array
    mean: Array
    rstd: Array


class Gradients(NamedTuple):
    """What `deep_norm_grad` returns."""

    dx: Array
    dgx: Array
    dbeta: Array
    dgamma: Array


class _Keywords(TypedDict, total=False):
    """The keywords of `deep_norm` that do not affect its return type, for the overloads below."""

    epsilon: float
    branch_bias: ArrayLike | None
    branch_scale: ArrayLike | None
    dropout_rate: float
    dropout_key: ArrayLike | None
    norm: Norm
    zero_centered_gamma: bool
    implementation: Implementation | None
    save: Save
    forward_mode: bool
    dtype: DTypeLike | None
    feature_ndim: int | None


@overload
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    return_sum: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> Array: ...


@overload
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    return_sum: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Array, Array]: ...


@overload
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    return_sum: bool,
    **keywords: Unpack[_Keywords],
) -> Array | tuple[Array, Array]: ...


@checks.needs_gx(1)
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    epsilon: float = 1e-6,
    branch_bias: ArrayLike | None = None,
    branch_scale: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    norm: Norm = "layer",
    zero_centered_gamma: bool = False,
    return_sum: bool = False,
    implementation: Implementation | None = None,
    save: Save = "inputs",
    forward_mode: bool = False,
    dtype: DTypeLike | None = None,
    feature_ndim: int | None = None,
) -> Array | tuple[Array, Array]:
    """The end of a sublayer in one step: its bias, dropout, the residual sum and the norm.

        h = alpha*x + dropout(gx + branch_bias) * branch_scale
        y = (h - mean(h)) / sqrt(var(h) + epsilon) * gamma + beta

    Arrays may be any mix of float32, bfloat16 and float16. The arithmetic is float32, nothing is
    narrowed before it, and each gradient has its argument's dtype. If any array or `dtype` is
    float64, so is the arithmetic, but a weakly typed float64 array does not count beside narrower,
    strongly typed ones, as in jnp. Empty arrays give empty results, and zero gradients for the
    parameters.

    Args:
        x: The residual stream, of any rank from 1.
        gx: The sublayer's output, with exactly x's shape. For a norm with no gx, use `layer_norm`
            or `rms_norm`.
        gamma: The scale, shaped as x's last axis or axes, which are the ones normalised. `None`
            means ones. If x has two or more axes and gamma has x's whole shape, pass `feature_ndim`
            too.
        beta: The shift, with gamma's shape. `None` means zeros. If both are `None`, the last axis
            is normalised.
        alpha: The stream's weight: 1 for an ordinary residual, or DeepNet's from `deepnet`. A JAX
            scalar, or an array of gamma's shape, may be traced and gets its gradient. A Python or
            NumPy number is static, so each new one compiles a new program: pass a schedule's value
            as `jnp.float32(alpha)`, which costs no extra pass over memory. It must be finite, which
            is checked only for a number or a concrete scalar.
        epsilon: A static number that is added to the variance: 0, or at least 1.2e-38.
        branch_bias: The bias of the sublayer's last Dense, with gamma's shape. Leave it out of
            that Dense.
        branch_scale: A number, which is static as alpha is, or an array that broadcasts to x's
            shape and gets its gradient.
        dropout_rate: The static share of the branch to drop, from 0 to 1. A kept element is divided
            by `1 - dropout_rate`. A dropped one is 0 even if it was inf or NaN, and so is its
            gradient. The share dropped is the rate rounded up to a multiple of 1/65536. If that
            would move the branch's mean by more than 0.1%, which can happen only above 0.98, the
            call raises.
        dropout_key: One JAX key, typed or raw, of any generator. It is needed if the rate is above
            0, and ignored otherwise. See `dropout_mask`.
        norm: `"rms"` subtracts no mean: `y = h / sqrt(mean(h**2) + epsilon) * gamma + beta`.
        zero_centered_gamma: Makes the scale `1 + gamma`, added in float32. `gamma=None` is still a
            scale of 1.
        return_sum: Returns h too, for pre-norm. h has x's dtype, y is the norm of that rounded h,
            and both take gradients. The backward keeps h in place of x and gx.
        implementation: The backend: `"xla"`, `"cpu"`, `"cuda"` or `"ascend"`. If the one named
            cannot run the call, it raises. `None` chooses one for the platform.
        save: What the backward keeps: x and gx for `"inputs"`, or y alone for `"output"`.
            `"output"` loses accuracy as `abs(beta/gamma)` grows, gives no gradient to an element of
            gamma whose scale is 0, and cannot go with `return_sum`. With either, x is kept if alpha
            is differentiated, and gx is kept if `branch_scale` is.
        forward_mode: Allows `jax.jvp`. The backward is still fused, and is quicker under a `vmap`
            over single rows.
        dtype: y's dtype, to which it is rounded once. `None` means x's.
        feature_ndim: How many of x's last axes are normalised. With it, gamma, beta, alpha and
            `branch_bias` may have any shape that broadcasts to x's, such as `[B, 1, D]`, and
            their gradients have that shape.

    Returns:
        y, or `(y, h)` with `return_sum`. Each has x's shape.

    Raises:
        TypeError: At trace time, for an argument of the wrong kind. A flag, here and in the layers,
            is a Python or NumPy boolean, or 0 or 1, and never a string.
        ValueError: For a wrong shape or value, or a call that a named backend cannot take.
        RuntimeError: If a named backend is not available.
    """
    arrays = checks.arrays(x=x, gx=gx)
    shapes.check_same_as_x(arrays, "gx")
    arrays |= checks.given(gamma=gamma, beta=beta, branch_bias=branch_bias)
    outputs = call_norm(
        arrays,
        norm=norm,
        epsilon=epsilon,
        zero_centered_gamma=zero_centered_gamma,
        dtype=dtype,
        feature_ndim=feature_ndim,
        implementation=implementation,
        save=save,
        forward_mode=forward_mode,
        alpha=alpha,
        branch_scale=branch_scale,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        return_sum=return_sum,
    )
    return (outputs["y"], outputs["h"]) if return_sum else outputs["y"]


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    zero_centered_gamma: bool = False,
    dtype: DTypeLike | None = None,
    feature_ndim: int | None = None,
    implementation: Implementation | None = None,
    save: Save = "inputs",
    forward_mode: bool = False,
) -> Array:
    """The layer norm of x alone: `(x - mean(x)) / sqrt(var(x) + epsilon) * gamma + beta`.

    The arguments are as in `deep_norm`, except that a gamma or beta with several axes needs
    `feature_ndim`. The backward keeps x, or y with `save="output"`.

    ```python
    import jax
    import jax.numpy as jnp

    from jax_deepnorm import layer_norm

    x = jax.random.normal(jax.random.key(0), (2, 10, 64))
    y = layer_norm(x, jnp.ones(64), jnp.zeros(64), dtype=jnp.bfloat16)
    ```
    """
    arrays = checks.arrays(x=x) | checks.given(gamma=gamma, beta=beta)
    shapes.check_one_axis_unless_stated(arrays, feature_ndim)
    outputs = call_norm(
        arrays,
        norm="layer",
        epsilon=epsilon,
        zero_centered_gamma=zero_centered_gamma,
        dtype=dtype,
        feature_ndim=feature_ndim,
        implementation=implementation,
        save=save,
        forward_mode=forward_mode,
    )
    return outputs["y"]


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    zero_centered_gamma: bool = False,
    dtype: DTypeLike | None = None,
    feature_ndim: int | None = None,
    implementation: Implementation | None = None,
    save: Save = "inputs",
    forward_mode: bool = False,
) -> Array:
    """The RMS norm of x alone: `x / sqrt(mean(x**2) + epsilon) * gamma + beta`.

    The arguments are as in `deep_norm`, except that a gamma or beta with several axes needs
    `feature_ndim`. The backward keeps x, or y with `save="output"`.

    ```python
    import jax
    import jax.numpy as jnp

    from jax_deepnorm import rms_norm

    q = jax.random.normal(jax.random.key(0), (2, 10, 4, 16))
    shared = rms_norm(q, jnp.ones(16))  # Each of four heads is normalised alone.
    own = rms_norm(q, jnp.ones((4, 16)), feature_ndim=1)  # The same, with a scale for each head.
    ```
    """
    arrays = checks.arrays(x=x) | checks.given(gamma=gamma, beta=beta)
    shapes.check_one_axis_unless_stated(arrays, feature_ndim)
    outputs = call_norm(
        arrays,
        norm="rms",
        epsilon=epsilon,
        zero_centered_gamma=zero_centered_gamma,
        dtype=dtype,
        feature_ndim=feature_ndim,
        implementation=implementation,
        save=save,
        forward_mode=forward_mode,
    )
    return outputs["y"]


def dropout_mask(
    key: ArrayLike, rate: float, shape: Sequence[int], *, feature_ndim: int = 1
) -> Array:
    """True where `deep_norm` keeps an element, given this `dropout_key` and `dropout_rate`.

    You need it only to inspect the mask or to reproduce a result. `shape` is x's, and
    `feature_ndim` counts its normalised axes. Rows and columns must each number fewer than 2^32.

    ```python
    import jax
    import jax.numpy as jnp

    from jax_deepnorm import deep_norm, dropout_mask

    key, (x, gx) = jax.random.key(0), jax.random.normal(jax.random.key(1), (2, 4, 64))
    dropped = jnp.where(dropout_mask(key, 0.1, x.shape), gx / 0.9, 0)
    fused = deep_norm(x, gx, alpha=2, dropout_rate=0.1, dropout_key=key)
    assert jnp.allclose(fused, deep_norm(x, dropped, alpha=2), atol=1e-5)
    ```

    The bits are the same for every backend, dtype, thread count and sharding, and in every release.
    They are not `jax.random.bernoulli`'s, so Flax's Dropout drops other elements. The generator is
    Threefry-2x32 with 13 rounds, and passes Random123's known answers. Each element gets 16 bits,
    so the share dropped is the rate rounded up to a multiple of 1/65536.

    The same key gives the same mask, so give each layer and each step its own key. JAX's
    `jax_debug_key_reuse` reports a key that is used twice. Under `vmap`, map over split keys, and
    under `shard_map`, fold in `jax.lax.axis_index`, or every example or shard repeats one mask.
    """
    threshold = dropout.threshold(checks.rate("rate", rate))
    shape = shapes.mask_shape(shape, feature_ndim)
    if not threshold:
        return jnp.ones(shape, bool)
    static = {"threshold": threshold, "shape": shape, "feature_ndim": int(feature_ndim)}
    return call_jitted(_dropout_mask, checks.key_words("key", key), **static)


@checks.needs_gx(1)
def deep_norm_fwd(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    epsilon: float = 1e-6,
    implementation: Implementation | None = None,
) -> Forward:
    """The forward alone, for code that keeps mean and rstd itself, or is ported from torch_npu.

    This is the layer norm with a scalar alpha. The arguments are as in `deep_norm`, but a gamma
    with x's whole shape normalises all of x. Both this and `deep_norm_grad` work under `vmap`, and
    can be differentiated in forward and in reverse mode.

    ```python
    import jax.numpy as jnp

    from jax_deepnorm import deep_norm_fwd, deep_norm_grad

    x, gx, dy = jnp.arange(96.0).reshape(3, 4, 8)
    gamma, beta = jnp.ones(8), jnp.zeros(8)

    y, mean, rstd = deep_norm_fwd(x, gx, gamma, beta, alpha=2)
    dx, dgx, dbeta, dgamma = deep_norm_grad(dy, x, gx, gamma, mean, rstd, alpha=2)
    ```

    Returns:
        The named tuple `(y, mean, rstd)`, where `rstd = 1/sqrt(var(h) + epsilon)`. The last two
            have the arithmetic's dtype, and x's shape with 1 for each normalised axis.
    """
    arrays = checks.arrays(x=x, gx=gx) | checks.given(gamma=gamma, beta=beta)
    shapes.check_same_as_x(arrays, "gx")
    feature_ndim = len(shapes.feature_shape(arrays))
    results = call_operator(
        FORWARD,
        arrays,
        feature_ndim=feature_ndim,
        alpha=alpha,
        implementation=implementation,
        epsilon=epsilon,
    )
    return Forward(**results)


@checks.needs_gx(2)
def deep_norm_grad(
    dy: ArrayLike,
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None,
    mean: ArrayLike,
    rstd: ArrayLike,
    *,
    alpha: ArrayLike,
    implementation: Implementation | None = None,
) -> Gradients:
    """The backward of `deep_norm_fwd`, with mean and rstd used exactly as supplied.

        n = (alpha*x + gx - mean)*rstd              t = dy*gamma
        dgx = rstd*(t - mean(t) - n*mean(t*n))      dx = alpha*dgx
        dbeta = sum(dy)                             dgamma = sum(dy*n)

    Means run along a row, and sums over rows. If gamma is `None`, mean's shape tells which axes
    are normalised: the fewest last axes of x that would give a mean of that shape.

    Returns:
        The named tuple `(dx, dgx, dbeta, dgamma)`. The last two have the arithmetic's dtype.
    """
    arrays = checks.arrays(dy=dy, x=x, gx=gx, mean=mean, rstd=rstd) | checks.given(gamma=gamma)
    shapes.check_same_as_x(arrays, "dy", "gx")
    feature_ndim = len(shapes.feature_shape_of_backward(arrays))
    results = call_operator(
        BACKWARD, arrays, feature_ndim=feature_ndim, alpha=alpha, implementation=implementation
    )
    return Gradients(**results)


def _dropout_mask(
    key_words: Array, threshold: int, shape: tuple[int, ...], feature_ndim: int
) -> Array:
    row_key = dropout.row_keys(key_words, operands.row_numbers(shape, feature_ndim))
    return dropout.keep(row_key, shape[-feature_ndim:], threshold)
