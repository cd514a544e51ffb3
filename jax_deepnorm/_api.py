"""The public functions: check the arguments, fill in defaults, and bind a primitive."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deepnorm import _backends, _checks, _operands
from jax_deepnorm._backends import Implementation
from jax_deepnorm._op import dropout
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Norm, Options, Save
from jax_deepnorm._op.signatures import BACKWARD, BARE_SUMS, FORWARD, Arrays, compute_dtype
from jax_deepnorm._rules import jvp, meshes, primitives, vjp
from jax_deepnorm._rules.caching import jitted

jvp.register()


class Forward(NamedTuple):
    y: Array
    mean: Array
    rstd: Array


class Gradients(NamedTuple):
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
) -> Array | tuple[Array, Array]:
    """`LayerNorm(alpha*x + gx)`, the residual connection of DeepNet (arXiv 2203.00555).

        h = alpha*x + dropout(gx + branch_bias) * branch_scale
        y = (h - mean(h)) / sqrt(var(h) + epsilon) * gamma + beta

    Args:
        x: The residual stream.
        gx: The sublayer's output, with x's shape.
        gamma: The scale, shaped as the trailing axes of x that are normalised. `None` means ones;
            if beta is `None` too, the last axis is normalised.
        beta: The shift, with gamma's shape. `None` means zeros.
        alpha: The residual's weight; see `jax_deepnorm.deepnet`. A Python or NumPy number is
            static. A JAX scalar, or an array of gamma's shape, may be traced and gets its gradient.
        epsilon: Added to the variance.
        branch_bias: The bias of the sublayer's last Dense, with gamma's shape.
        branch_scale: A number, or an array that broadcasts to x's shape. A scalar and gamma's
            shape are fused; any other is multiplied in jnp.
        dropout_rate: The static share of the branch to drop, from 0 to 1. What is kept is divided
            by `1 - dropout_rate`. Above 0.98, it may have to be a multiple of 1/65536.
        dropout_key: A JAX key, needed if the rate is above 0. `dropout_mask` gives its mask.
        norm: "rms" subtracts no mean: y = h / sqrt(mean(h**2) + epsilon) * gamma + beta.
        zero_centered_gamma: The scale is `1 + gamma`, added in float32.
        return_sum: Returns h too, rounded to x's dtype, and y is the norm of that. A pre-norm step
            is `y, h = deep_norm(h, f(y), gamma, alpha=1, return_sum=True)`. The backward keeps h
            instead of x and gx.
        implementation: The backend, which then runs or raises. `None` takes the best one for
            each platform.
        save: What the backward keeps. "output" keeps y instead of x and gx, and loses accuracy
            as abs(beta/gamma) grows; an element of gamma that is 0, or so small that y's
            rounding hides it, gets no gradient.
        forward_mode: Allows `jax.jvp`. The backward is still fused, and is quicker under a `vmap`
            over single rows.

    Returns:
        y, or `(y, h)` with `return_sum`. Each has x's shape and dtype. The arithmetic is float32,
        or float64 if any array is.
    """
    _checks.modes(norm, return_sum, save)
    arrays = _check_forward(x, gx, gamma, beta) | _checks.given(branch_bias=branch_bias)
    factors = {"alpha": alpha} | ({} if branch_scale is None else {"branch_scale": branch_scale})
    arrays, options = _check_options(arrays, factors, implementation, epsilon, dropout_rate)
    features = _checks.feature_shape(arrays)
    for name in ("branch_bias", "alpha"):
        if name in arrays and (name != "alpha" or arrays[name].ndim):
            _checks.one_for_each_feature(name, arrays[name], features)
    if "branch_scale" in arrays:
        _checks.broadcasts("branch_scale", arrays["branch_scale"], arrays["x"])
    if options.threshold:
        _checks.mask_shape(arrays["x"].shape, len(features))
        arrays["dropout_key"] = _checks.key_words("dropout_key", dropout_key)
    forward_mode = _checks.flag("forward_mode", forward_mode)
    options = dataclasses.replace(
        options, norm=norm, return_sum=bool(return_sum), save=save, forward_mode=forward_mode
    )
    zero_centered = _checks.flag("zero_centered_gamma", zero_centered_gamma)
    function = jitted(_deep_norm, options=options, zero_centered=zero_centered)
    outputs: Arrays = function(arrays)
    return (outputs["y"], outputs["h"]) if return_sum else outputs["y"]


def dropout_mask(
    key: ArrayLike, rate: float, shape: Sequence[int], *, feature_ndim: int = 1
) -> Array:
    """True where `deep_norm` keeps an element, given this `dropout_key` and `dropout_rate`.

    `shape` is x's, and `feature_ndim` counts its normalised axes. The bits are the same for every
    backend, dtype and sharding, and in every release.
    """
    threshold = dropout.threshold(_checks.rate("rate", rate))
    shape = _checks.mask_shape(shape, feature_ndim)
    if not threshold:
        return jnp.ones(shape, bool)
    mask = jitted(_dropout_mask, threshold=threshold, shape=shape, feature_ndim=int(feature_ndim))
    keep: Array = mask(_checks.key_words("key", key))
    return keep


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
    """The forward primitive: `deep_norm`'s y, and each row's mean and 1/standard deviation.

    mean and rstd are float32, with 1 in place of each normalised axis.
    """
    arrays = _check_forward(x, gx, gamma, beta)
    _checks.scalar("alpha", alpha)
    arrays, options = _check_options(arrays, {"alpha": alpha}, implementation, epsilon)
    return Forward(**jitted(_deep_norm_fwd, options=options)(arrays))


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
    """The backward primitive, with mean and rstd used exactly as supplied.

        n = (alpha*x + gx - mean)*rstd      t = dy*gamma
        dgx = rstd*(t - mean(t) - n*mean(t*n))      dx = alpha*dgx
        dbeta = sum(dy)      dgamma = sum(dy*n)

    Means run along a row and sums over rows. dbeta and dgamma are float32. If gamma is `None`,
    mean's shape says which axes were normalised.
    """
    arrays = _checks.arrays(dy=dy, x=x, gx=gx, mean=mean, rstd=rstd) | _checks.given(gamma=gamma)
    _checks.same_shape(arrays, "dy", "gx")
    _checks.statistics_shape(arrays)
    _checks.scalar("alpha", alpha)
    arrays, options = _check_options(arrays, {"alpha": alpha}, implementation)
    return Gradients(**jitted(_deep_norm_grad, options=options)(arrays))


def _check_forward(
    x: ArrayLike, gx: ArrayLike, gamma: ArrayLike | None, beta: ArrayLike | None
) -> dict[str, Array]:
    arrays = _checks.arrays(x=x, gx=gx) | _checks.given(gamma=gamma, beta=beta)
    _checks.same_shape(arrays, "gx")
    _checks.feature_shape(arrays)
    return arrays


def _check_options(
    arrays: Arrays,
    factors: Mapping[str, ArrayLike],
    implementation: str | None,
    epsilon: float = 0.0,
    dropout_rate: float = 0.0,
) -> tuple[dict[str, Array], Options]:
    """A factor that is not static joins the arrays. A scalar one has no say in their dtype."""
    shaped = {name: value for name, value in factors.items() if getattr(value, "shape", ())}
    arrays = dict(_checks.weak_types_yield({**arrays, **_checks.arrays(**shaped)}))
    dtype, static = compute_dtype(arrays.values()), {"alpha": 1.0, "branch_scale": 1.0}
    for name in factors.keys() - shaped.keys():
        if isinstance(factor := _checks.scalar_factor(name, factors[name], dtype), float):
            static[name] = factor
        else:
            arrays[name] = factor
    features = (_checks.normalised_shape if "mean" in arrays else _checks.feature_shape)(arrays)
    split = meshes.splits_rows(jax.typeof(arrays["x"]), len(features))
    rate = _checks.rate("dropout_rate", dropout_rate)
    gain = static["branch_scale"] / _checks.share_kept(rate)
    return arrays, Options(
        static["alpha"],
        _backends.resolve(implementation, dtype, split),
        _checks.epsilon(epsilon, dtype),
        _checks.finite("branch_scale / (1 - dropout_rate)", gain, dtype),
        dropout.threshold(rate),
    )


def _deep_norm(arrays: Arrays, options: Options, zero_centered: bool) -> Arrays:
    operands = _operands.complete(
        FORWARD, arrays, _checks.feature_shape(arrays), options, zero_centered
    )
    outputs = vjp.outputs(Operation.on(operands, FORWARD, options), operands)
    return {name: meshes.like(output, arrays["x"]) for name, output in outputs.items()}


def _deep_norm_fwd(arrays: Arrays, options: Options) -> Arrays:
    operands = _operands.complete(FORWARD, arrays, _checks.feature_shape(arrays), options)
    results = primitives.bind(Operation.on(operands, FORWARD, options), operands)
    return results | {"y": meshes.like(results["y"], arrays["x"])}


def _deep_norm_grad(arrays: Arrays, options: Options) -> Arrays:
    operands = _operands.complete(BACKWARD, arrays, _checks.normalised_shape(arrays), options)
    results = primitives.bind(Operation.on(operands, BACKWARD, options, BARE_SUMS), operands)
    return results | {f"d{n}": meshes.like(results[f"d{n}"], arrays[n]) for n in ("x", "gx")}


def _dropout_mask(
    key_words: Array, threshold: int, shape: tuple[int, ...], feature_ndim: int
) -> Array:
    row_key = dropout.row_keys(key_words, _operands.row_numbers(shape, feature_ndim))
    return dropout.keep(row_key, shape[-feature_ndim:], threshold)
