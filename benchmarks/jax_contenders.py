"""Our kernels, what a JAX user would write instead, and the speed of a plain copy."""

import concurrent.futures
import functools
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import cases
from benchmarks.cases import ALPHA, EPSILON
from jax_deepnorm import deep_norm
from jax_deepnorm._trial import timing
from tests.support import oracle


def flax_norm(x: Array, gx: Array, gamma: Array, beta: Array) -> Any:
    params = {"params": {"scale": gamma, "bias": beta}}
    return nn.LayerNorm(EPSILON, dtype=x.dtype).apply(params, ALPHA * x + gx)


def jnp_norm(x: Array, gx: Array, gamma: Array, beta: Array) -> Array:
    h = ALPHA * x.astype(jnp.float32) + gx.astype(jnp.float32)
    c = h - h.mean(-1, keepdims=True)
    y = c * jax.lax.rsqrt((c * c).mean(-1, keepdims=True) + EPSILON) * gamma + beta
    return y.astype(x.dtype)


def norms(device: str) -> dict[str, Any]:
    ours = functools.partial(deep_norm, alpha=ALPHA, epsilon=EPSILON, implementation=device)
    found = {"ours": ours, "flax": flax_norm, "jnp": jnp_norm}
    # On a GPU, the default changes only if the kernels also beat our own jnp lowering.
    return found | (
        {"xla": functools.partial(ours, implementation="xla")} if device == "cuda" else {}
    )


def jitted_timer(device: str, function: Any, *args: Any) -> timing.Timer:
    jitted = jax.jit(function)
    if device == "cuda":  # Queueing the calls hides the cost of dispatch.
        return timing.timer(lambda: jitted(*args), jax.block_until_ready)
    return timing.timer(lambda: jax.tree.leaves(jitted(*args))[-1].block_until_ready())


def timers(name: str, case: oracle.Inputs) -> dict[str, timing.Timer]:
    """A timer for each phase on the CPU, once the results have been checked."""
    norm = norms("cpu")[name]
    *inputs, dy = jax.device_put(case)

    def both(inputs: Any, dy: Array) -> Any:
        y, vjp = jax.vjp(norm, *inputs)
        return y, *vjp(dy)

    results = dict(
        zip(("y", "dx", "dgx", "dgamma", "dbeta"), jax.jit(both)(inputs, dy), strict=True)
    )
    if name == "ours":
        oracle.assert_within(results, oracle.solve(case, ALPHA, EPSILON))
    else:
        cases.check_peer(results["y"], results["dx"], case)
    vjp = jax.jit(functools.partial(jax.vjp, norm))(*inputs)[1]
    return {
        "forward": jitted_timer("cpu", norm, *inputs),
        "backward": jitted_timer("cpu", lambda vjp, dy: vjp(dy), vjp, dy),
        "both": jitted_timer("cpu", both, inputs, dy),
    }


COPY_BYTES = 2**29  # Read, and then as many written.


def copy_timer() -> timing.Timer:
    """On all cores, into memory that has already been touched."""
    source = np.random.default_rng(0).integers(2**32, size=COPY_BYTES // 4, dtype=np.uint32)
    cores = os.cpu_count() or 1
    pool = concurrent.futures.ThreadPoolExecutor(cores)
    # One allocation, so that both lie alike within their pages: otherwise memcpy's speed can halve.
    parts = [np.array_split(half, cores) for half in np.stack([source, source])]
    return timing.timer(lambda: list(pool.map(np.copyto, *parts)))
