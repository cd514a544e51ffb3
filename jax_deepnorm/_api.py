"""The public functions: check the arguments, fill in defaults, and bind a primitive."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_deepnorm import _backends, _checks
from jax_deepnorm._backends import Implementation
from jax_deepnorm._rules import meshes, primitives, vjp
from jax_deepnorm._rules.signatures import BACKWARD, FORWARD, Arrays, Options, Save, compute_dtype


class Forward(NamedTuple):
    y: Array
    mean: Array
    rstd: Array


class Gradients(NamedTuple):
    dx: Array
    dgx: Array
    dbeta: Array
    dgamma: Array


def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    alpha: ArrayLike,
    epsilon: float = 1e-6,
    implementation: Implementation | None = None,
    save: Save = "inputs",
    forward_mode: bool = False,
) -> Array:
    """`LayerNorm(alpha*x + gx)`, the residual connection of DeepNet (arXiv 2203.00555).

        h = alpha*x + gx
        y = (h - mean(h)) / sqrt(var(h) + epsilon) * gamma + beta

    Args:
        x: The residual stream.
        gx: The sublayer's output, with x's shape.
        gamma: The scale, shaped as the trailing axes of x that are normalised. `None` means ones;
            if beta is `None` too, the last axis is normalised.
        beta: The shift, with gamma's shape. `None` means zeros.
        alpha: The residual's weight; see `jax_deepnorm.deepnet`. A Python or NumPy number is
            static. A JAX scalar may be traced, and gets its gradient.
        epsilon: Added to the variance.
        implementation: The backend, which then runs or raises. `None` takes the best one for
            each platform.
        save: What the backward keeps. "output" keeps y instead of x and gx, and loses accuracy
            as abs(beta/gamma) grows; an element of gamma that is 0, or so small that y's
            rounding hides it, gets no gradient.
        forward_mode: Allows `jax.jvp`, at the price of an unfused backward.

    Returns:
        y, with x's shape and dtype. The arithmetic is float32, or float64 if any array is.
    """
    _checks.save(save, forward_mode)
    arrays, options = _check_options(
        _check_forward(x, gx, gamma, beta), alpha, implementation, epsilon
    )
    y: Array = _deep_norm(
        arrays, dataclasses.replace(options, save=save, forward_mode=bool(forward_mode))
    )
    return y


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
    return Forward(**_deep_norm_fwd(*_check_options(arrays, alpha, implementation, epsilon)))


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
    return Gradients(**_deep_norm_grad(*_check_options(arrays, alpha, implementation)))


def _check_forward(
    x: ArrayLike, gx: ArrayLike, gamma: ArrayLike | None, beta: ArrayLike | None
) -> Arrays:
    arrays = _checks.arrays(x=x, gx=gx) | _checks.given(gamma=gamma, beta=beta)
    _checks.same_shape(arrays, "gx")
    _checks.feature_shape(arrays)
    return arrays


def _check_options(
    arrays: Arrays, alpha: ArrayLike, implementation: str | None, epsilon: float = 0.0
) -> tuple[Arrays, Options]:
    """A JAX alpha cannot be static, so it joins the arrays and is later multiplied into x."""
    arrays = _checks.weak_types_yield(arrays)
    dtype = compute_dtype(arrays.values())
    if not isinstance(checked := _checks.alpha(alpha, dtype), float):
        arrays, checked = {**arrays, "alpha": checked}, 1.0
    implementation = _backends.resolve(implementation, dtype)
    return arrays, Options(checked, implementation, _checks.epsilon(epsilon, dtype))


def _scaled(array: Array, arrays: Arrays) -> Array:
    if "alpha" not in arrays:
        return array
    dtype = compute_dtype(other for name, other in arrays.items() if name != "alpha")
    return arrays["alpha"].astype(dtype) * array.astype(dtype)


def _operands(arrays: Arrays) -> Arrays:
    others = {name: array for name, array in arrays.items() if name != "alpha"}
    return others | {"x": _scaled(arrays["x"], arrays)}


def _forward_operands(arrays: Arrays) -> Arrays:
    features, dtype = _checks.feature_shape(arrays), arrays["x"].dtype
    defaults = {"gamma": jnp.ones, "beta": jnp.zeros}
    missing = {name: fill(features, dtype) for name, fill in defaults.items() if name not in arrays}
    return meshes.align(FORWARD, {**_operands(arrays), **missing})


# These are jitted so that an eager call is one dispatch; inside a trace they leave no mark.
@functools.partial(jax.jit, static_argnums=1, inline=True)
def _deep_norm(arrays: Arrays, options: Options) -> Array:
    return meshes.like(vjp.output(_forward_operands(arrays), options), arrays["x"])


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _deep_norm_fwd(arrays: Arrays, options: Options) -> Arrays:
    results = primitives.bind(FORWARD, _forward_operands(arrays), options)
    return results | {"y": meshes.like(results["y"], arrays["x"])}


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _deep_norm_grad(arrays: Arrays, options: Options) -> Arrays:
    if "gamma" not in arrays:
        arrays = {**arrays, "gamma": jnp.ones(_checks.normalised_shape(arrays), arrays["x"].dtype)}
    results = primitives.bind(BACKWARD, meshes.align(BACKWARD, _operands(arrays)), options)
    return results | {
        "dx": meshes.like(_scaled(results["dx"], arrays), arrays["x"]),
        "dgx": meshes.like(results["dgx"], arrays["gx"]),
    }
