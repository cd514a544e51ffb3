"""What a JAX user would write instead of our functions. Each takes `deep_norm`'s arrays."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import timing
from benchmarks.cases import ALPHA, EPSILON, RATE
from tests.support import harness

Norm = Callable[..., Array | tuple[Array, Array]]


def two_passes(h: Array, centres: bool = True) -> Array:
    """The mean and then the variance, in float32, as Keras and Equinox write it."""
    h = h.astype(jnp.float32)
    c = h - h.mean(-1, keepdims=True) if centres else h
    return c * jax.lax.rsqrt(jnp.square(c).mean(-1, keepdims=True) + EPSILON)


def jnp_deep_norm(x: Array, gx: Array, gamma: Array, beta: Array) -> Array:
    h = ALPHA * x.astype(jnp.float32) + gx.astype(jnp.float32)
    return (two_passes(h) * gamma + beta).astype(x.dtype)


def flax_layer_norm(x: Array, gamma: Array, beta: Array) -> Array:
    return nn.LayerNorm(EPSILON, dtype=x.dtype).apply({"params": {"scale": gamma, "bias": beta}}, x)


def flax_rms_norm(x: Array, gamma: Array) -> Array:
    return nn.RMSNorm(EPSILON, dtype=x.dtype).apply({"params": {"scale": gamma}}, x)


def flax_deep_norm(x: Array, gx: Array, gamma: Array, beta: Array) -> Array:
    return flax_layer_norm(ALPHA * x + gx, gamma, beta)


def flax_with_dropout(generator: str) -> Norm:
    def norm(
        x: Array, gx: Array, gamma: Array, beta: Array, branch_bias: Array, dropout_key: Array
    ) -> Array:
        words = jnp.tile(dropout_key, 2) if generator == "rbg" else dropout_key
        key = jax.random.wrap_key_data(words, impl=generator)
        biased = gx + branch_bias.astype(gx.dtype)  # As a Dense adds it.
        dropped = nn.Dropout(RATE, deterministic=False).apply({}, biased, rng=key)
        return flax_deep_norm(x, dropped, gamma, beta)

    return norm


def flax_pre_norm(x: Array, gx: Array, gamma: Array) -> tuple[Array, Array]:
    return flax_rms_norm(x + gx, gamma), x + gx


def flax_ada_ln(
    x: Array, gx: Array, gamma: Array, beta: Array, branch_scale: Array
) -> tuple[Array, Array]:
    h = (x.astype(jnp.float32) + branch_scale * gx.astype(jnp.float32)).astype(x.dtype)
    n = nn.LayerNorm(EPSILON, jnp.float32, use_bias=False, use_scale=False).apply({}, h)
    return (n * (1 + gamma) + beta).astype(h.dtype), h


def bare(device: str) -> dict[str, Norm]:
    """For `LayerNorm(alpha*x + gx)`. A GPU's kernels must beat our own jnp formulas too."""
    found = {"ours": harness.ours(device), "flax": flax_deep_norm, "jnp": jnp_deep_norm}
    if device == "cuda":
        found["xla"] = harness.ours("xla")
    return found


def jitted_timer(device: str, function: Callable[..., object], *args: object) -> timing.Timer:
    jitted = jax.jit(function)
    if device == "cuda":  # Queueing the calls hides the cost of dispatch.
        return timing.timer(lambda: jitted(*args), jax.block_until_ready)
    return timing.timer(lambda: jax.tree.leaves(jitted(*args))[-1].block_until_ready())
