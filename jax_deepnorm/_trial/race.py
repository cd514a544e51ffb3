"""Times training steps with "cuda" and with "xla", and says which to use."""

import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_deepnorm._api import deep_norm
from jax_deepnorm._backends import Implementation
from jax_deepnorm._backends.choice import VARIABLE
from jax_deepnorm._op.signatures import Arrays
from jax_deepnorm._trial import timing

RIVALS: tuple[Implementation, ...] = ("xla", "cuda")
_LAYERS, _HIDDEN = 2, 128
_ROUNDS = 9
_NOISE = 1.03  # Times that are closer than this count as the same.


class Case(NamedTuple):
    rows: int
    width: int
    dtype: str  # "mixed" is a float32 stream, with bfloat16 sublayers.
    dropout_rate: float


# "xla" sums over rows in another way above 4,096 rows, so there are cases on both sides of that.
CASES = (
    Case(2048, 768, "float32", 0.0),
    Case(2048, 768, "bfloat16", 0.1),
    Case(4096, 2048, "mixed", 0.0),
    Case(16384, 1024, "float32", 0.1),
    Case(16384, 1024, "mixed", 0.1),
    Case(16384, 1024, "bfloat16", 0.0),
    Case(8192, 4096, "float32", 0.0),
    Case(8192, 4096, "bfloat16", 0.1),
)


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.grad, argnums=(2, 3))
def _step(
    implementation: Implementation, rate: float, layers: Sequence[Arrays], x: Array, keys: Array
) -> Array:
    """The gradients of a small stack of layers.

    Each norm follows a thin sublayer, because in a real model XLA can fuse the jnp formulas with
    the operations around them, and timing the norm alone would miss that.
    """
    for layer, key in zip(layers, keys, strict=True):
        x = deep_norm(
            x,
            jax.nn.relu(x.astype(layer["down"].dtype) @ layer["down"]) @ layer["up"],
            layer["gamma"],
            layer["beta"],
            alpha=1.5,
            branch_bias=layer["bias"],
            dropout_rate=rate,
            dropout_key=key,
            implementation=implementation,
        )
    return jnp.square(x.astype(jnp.float32)).sum()


def times(case: Case) -> dict[str, timing.Timing]:
    stream, branch = ("float32", "bfloat16") if case.dtype == "mixed" else (case.dtype,) * 2
    x = jax.random.normal(jax.random.key(0), (case.rows, case.width), stream)
    down = jax.random.normal(jax.random.key(1), (case.width, _HIDDEN), branch) / 32
    vectors = dict.fromkeys(("gamma", "beta", "bias"), jnp.ones(case.width, jnp.float32))
    layers = [{"down": down, "up": down.T, **vectors}] * _LAYERS
    keys = jax.random.split(jax.random.key(2), _LAYERS)

    steps = {n: functools.partial(_step, n, case.dropout_rate, layers, x, keys) for n in RIVALS}
    timers: dict[str, timing.Timer] = {
        name: timing.timer(step, jax.block_until_ready) for name, step in steps.items()
    }
    return timing.interleave(timers, _ROUNDS)


def advice(speedups: Sequence[float]) -> str:
    mean = statistics.geometric_mean(speedups)
    summary = f'On average, "cuda" runs these at {mean:.2f}x the speed of "xla".'
    if mean < _NOISE:
        return f"{summary}\nKeep the default: leave {VARIABLE} unset."
    if min(speedups) < 1 / _NOISE:
        return (
            f"{summary}\nIt loses at some shapes, so leave {VARIABLE} unset unless your own model "
            "gains from setting it to cuda."
        )
    return f"{summary}\nTo use it: export {VARIABLE}=cuda"


def report() -> None:
    print(f"\nA training step of {_LAYERS} thin layers, each ending in a bias, in microseconds:")
    line = "{:>6} {:>6}  {:9}{:>8} {:>9} {:>9} {:>9}".format
    print(line("rows", "width", "dtype", "dropout", *RIVALS, "speed-up"))
    speedups = []
    for case in CASES:
        default, rival = times(case).values()
        speedups.append(default.over(rival).median)
        cells = (f"{each.median * 1e6:.0f}" for each in (default, rival))
        print(line(*case, *cells, f"{speedups[-1]:.2f}x"), flush=True)
    print(advice(speedups))
