"""The public functions: check the arguments, fill in defaults, and bind a primitive."""

from __future__ import annotations  # So that help() prints ArrayLike, and not all that it means.

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm import _backends, _block, _checks, _operands
from jax_deepnorm._backends import Implementation
from jax_deepnorm._op import dropout
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Norm, Options, Save
from jax_deepnorm._op.signatures import BACKWARD, FORWARD, Arrays, DType, Signature, compute_dtype
from jax_deepnorm._rules import jvp, meshes, primitives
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
    """`deep_norm`'s that have no say in the type of its result."""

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


@_checks.needs_gx(1)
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
    float64, so is the arithmetic, but a weakly typed array yields to narrower ones, as in jnp.
    Empty arrays give empty results, and zero gradients for the parameters.

    Args:
        x: The residual stream, of any rank from 1.
        gx: The sublayer's output, with exactly x's shape. For a norm with no gx, use `layer_norm`
            or `rms_norm`.
        gamma: The scale, shaped as x's last axis or axes, which are the ones normalised. `None`
            means ones. From rank 2, one with x's whole shape needs `feature_ndim`.
        beta: The shift, with gamma's shape. `None` means zeros. If both are `None`, the last axis
            is normalised.
        alpha: The stream's weight: 1 for an ordinary residual, or DeepNet's from `deepnet`. A JAX
            scalar, or an array of gamma's shape, may be traced and gets its gradient. A Python or
            NumPy number is static, so each new one compiles a new program: pass a schedule's value
            as `jnp.float32(alpha)`, which costs no pass over memory. It must be finite, which is
            checked only for a number or a concrete scalar.
        epsilon: A static number that is added to the variance: 0, or at least 1.2e-38.
        branch_bias: The bias of the sublayer's last Dense, with gamma's shape. Leave it out of
            that Dense.
        branch_scale: A number, which is static as alpha is, or an array that broadcasts to x's
            shape and gets its gradient.
        dropout_rate: The static share of the branch to drop, from 0 to 1. A kept element is divided
            by `1 - dropout_rate`. A dropped one is 0 even if it was inf or NaN, and so is its
            gradient. Above 0.98, a rate raises if rounding it to a multiple of 1/65536 would move
            the branch's mean by more than 0.1%.
        dropout_key: One JAX key, typed or raw, of any generator. It is needed if the rate is above
            0, and ignored otherwise. See `dropout_mask`.
        norm: `"rms"` subtracts no mean: `y = h / sqrt(mean(h**2) + epsilon) * gamma + beta`.
        zero_centered_gamma: Makes the scale `1 + gamma`, added in float32. `gamma=None` is still a
            scale of 1.
        return_sum: Returns h too, for pre-norm. h has x's dtype, y is the norm of that rounded h,
            and both take gradients. The backward keeps h in place of x and gx.
        implementation: The backend: `"xla"`, `"cpu"`, `"cuda"` or `"ascend"`, which then runs or
            raises. `None` chooses one for the platform.
        save: What the backward keeps: x and gx for `"inputs"`, or y alone for `"output"`. That
            loses accuracy as `abs(beta/gamma)` grows, gives a scale of 0 no gradient, and cannot
            go with `return_sum`. In every case, a differentiated alpha keeps x, and a
            differentiated `branch_scale` gx.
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
    arrays = _checks.arrays(x=x, gx=gx)
    _checks.same_shape(arrays, "gx")
    arrays |= _checks.given(gamma=gamma, beta=beta, branch_bias=branch_bias)
    factors = {"alpha": alpha} | ({} if branch_scale is None else {"branch_scale": branch_scale})
    shared = epsilon, zero_centered_gamma, dtype, feature_ndim, implementation, save, forward_mode
    outputs = _run(norm, arrays, *shared, factors, dropout_rate, dropout_key, return_sum)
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
    arrays = _checks.arrays(x=x) | _checks.given(gamma=gamma, beta=beta)
    _checks.one_axis_unless_stated(arrays, feature_ndim)
    shared = epsilon, zero_centered_gamma, dtype, feature_ndim, implementation, save, forward_mode
    return _run("layer", arrays, *shared, factors={})["y"]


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
    arrays = _checks.arrays(x=x) | _checks.given(gamma=gamma, beta=beta)
    _checks.one_axis_unless_stated(arrays, feature_ndim)
    shared = epsilon, zero_centered_gamma, dtype, feature_ndim, implementation, save, forward_mode
    return _run("rms", arrays, *shared, factors={})["y"]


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

    The same key gives the same mask, so give each layer and each step its own, which
    `jax_debug_key_reuse` checks. Under `vmap`, map over split keys, and under `shard_map`, fold in
    `jax.lax.axis_index`, or every example or shard repeats one mask.
    """
    threshold = dropout.threshold(_checks.rate("rate", rate))
    shape = _checks.mask_shape(shape, feature_ndim)
    if not threshold:
        return jnp.ones(shape, bool)
    static = {"threshold": threshold, "shape": shape, "feature_ndim": int(feature_ndim)}
    return call_jitted(_dropout_mask, _checks.key_words("key", key), **static)


@_checks.needs_gx(1)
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
    """The forward alone, for code that keeps the statistics itself or comes from Ascend.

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
    arrays = _checks.arrays(x=x, gx=gx) | _checks.given(gamma=gamma, beta=beta)
    _checks.same_shape(arrays, "gx")
    features = _checks.feature_shape(arrays)
    return Forward(**_run_operator(FORWARD, arrays, features, alpha, implementation, epsilon))


@_checks.needs_gx(2)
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

    Means run along a row, and sums over rows. If gamma is `None`, the normalised axes are the
    fewest that fit mean's shape.

    Returns:
        The named tuple `(dx, dgx, dbeta, dgamma)`. The last two have the arithmetic's dtype.
    """
    arrays = _checks.arrays(dy=dy, x=x, gx=gx, mean=mean, rstd=rstd) | _checks.given(gamma=gamma)
    _checks.same_shape(arrays, "dy", "gx")
    _checks.statistics_shape(arrays)
    features = _checks.normalised_shape(arrays)
    return Gradients(**_run_operator(BACKWARD, arrays, features, alpha, implementation))


def _run(
    norm: Norm,
    arrays: Arrays,
    epsilon: float,
    zero_centered_gamma: bool,
    dtype: DTypeLike | None,
    feature_ndim: int | None,
    implementation: Implementation | None,
    save: Save,
    forward_mode: bool,
    factors: Mapping[str, ArrayLike],
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_sum: bool = False,
) -> Arrays:
    _checks.modes(norm, return_sum, save)
    y_dtype = None if dtype is None else _checks.output_dtype("dtype", dtype)
    arrays, static, wide = _sort_factors(arrays, factors, y_dtype)
    x, feature_ndim = arrays["x"], _checks.feature_ndim(arrays, feature_ndim)
    rate = _checks.rate("dropout_rate", dropout_rate)
    gain = static["branch_scale"] / _checks.share_kept(rate)
    options = Options(
        static["alpha"],
        _backends.resolve(implementation, wide, meshes.splits_rows(jax.typeof(x), feature_ndim)),
        _checks.epsilon(epsilon, wide),
        _checks.finite("branch_scale / (1 - dropout_rate)", gain, wide),
        dropout.threshold(rate),
        norm,
        bool(return_sum),
        save,
        _checks.flag("forward_mode", forward_mode),
    )
    if options.threshold:
        _checks.mask_shape(x.shape, feature_ndim)
        arrays["dropout_key"] = _checks.key_words("dropout_key", dropout_key)
    zero_centered = _checks.flag("zero_centered_gamma", zero_centered_gamma)
    y_dtype = x.dtype if y_dtype is None else y_dtype
    block = _block.Block(options, feature_ndim, wide, y_dtype, zero_centered)
    return call_jitted(_block.run, arrays, block=block)


def _sort_factors(
    arrays: Arrays, factors: Mapping[str, ArrayLike], y_dtype: DType | None = None
) -> tuple[dict[str, Array], dict[str, float], DType]:
    """The arrays with the factors that are not static, the others, and the arithmetic's dtype.

    A scalar factor has no say in that dtype.
    """
    shaped = {name: value for name, value in factors.items() if getattr(value, "shape", ())}
    arrays = {**arrays, **_checks.arrays(**shaped)}
    if y_dtype is not None and y_dtype == np.float64:
        wide: DType = np.dtype(np.float64)
    else:
        arrays = dict(_checks.weak_types_yield(arrays))
        wide = compute_dtype(arrays.values())
    static = {"alpha": 1.0, "branch_scale": 1.0}
    for name in factors.keys() - shaped.keys():
        if isinstance(factor := _checks.scalar_factor(name, factors[name], wide), float):
            static[name] = factor
        else:
            arrays[name] = factor
    return arrays, static, wide


def _run_operator(
    signature: Signature,
    arrays: Arrays,
    features: tuple[int, ...],
    alpha: ArrayLike,
    implementation: Implementation | None,
    epsilon: float = 0.0,
) -> Arrays:
    _checks.scalar("alpha", alpha)
    arrays, static, wide = _sort_factors(arrays, {"alpha": alpha})
    split = meshes.splits_rows(jax.typeof(arrays["x"]), len(features))
    backend = _backends.resolve(implementation, wide, split)
    options = Options(static["alpha"], backend, _checks.epsilon(epsilon, wide))
    return call_jitted(
        _operator,
        arrays,
        signature=signature,
        options=options,
        feature_ndim=len(features),
        wide=wide,
    )


def _operator(
    arrays: Arrays, signature: Signature, options: Options, feature_ndim: int, wide: DType
) -> Arrays:
    layout = _operands.layout(arrays["x"], feature_ndim, options)
    operands = _operands.complete(signature, arrays, layout, wide)
    results = primitives.bind(Operation.on(operands, signature, options), operands)
    like = {"y": "x", "dx": "x", "dgx": "gx"}
    return results | {n: meshes.like(results[n], arrays[like[n]]) for n in like if n in results}


def _dropout_mask(
    key_words: Array, threshold: int, shape: tuple[int, ...], feature_ndim: int
) -> Array:
    row_key = dropout.row_keys(key_words, _operands.row_numbers(shape, feature_ndim))
    return dropout.keep(row_key, shape[-feature_ndim:], threshold)
