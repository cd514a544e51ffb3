"""What `fuse` changes in whole models that others wrote: make bench-fuse

Each cell is a ratio to the model as it is. The rival is `jax.checkpoint` around each of its norms.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import printing, timing
from benchmarks.cpu import zoo
from jax_deepnorm import fuse

# The tokens' shape. Decoding has no cache here, so it is the forward on one token.
TASKS = {"gradient": (8, zoo.LENGTH), "inference": (8, zoo.LENGTH), "decoding": (1, 1)}
GRADIENTS_TARGETS = {"fuse time": "0.95", "fuse memory": "0.90", "fuse compile": "1"}


def program(model: zoo.Model, task: str, variant: str) -> Callable[[object, Array], object]:
    wrap = jax.checkpoint if variant == "checkpoint" else zoo.unwrapped

    def output(params: object, tokens: Array) -> Array:
        y = model.apply(params, tokens, wrap)
        return jnp.sin(y.astype(jnp.float32)).mean() if task == "gradient" else y

    function = fuse(output) if variant == "fuse" else output
    return jax.grad(function) if task == "gradient" else function


def measure(model: zoo.Model, task: str, rounds: int) -> dict[str, float]:
    tokens = jnp.asarray(np.random.default_rng(0).integers(zoo.VOCABULARY, size=TASKS[task]))
    variants = ["plain", "fuse", "checkpoint"] if task == "gradient" else ["plain", "fuse"]
    compiled, seconds = {}, dict.fromkeys(variants, np.inf)
    for variant in [*variants, "fuse", "plain"]:  # The first to be traced fills JAX's caches.
        start = time.perf_counter()
        lowered = jax.jit(program(model, task, variant)).lower(model.params, tokens)
        compiled[variant] = lowered.compile()
        seconds[variant] = min(seconds[variant], time.perf_counter() - start)
    calls = compiled["fuse"].as_text().count('target="jax_deepnorm_cpu_fwd')
    assert calls == model.norms, f"{calls} of {model.norms} norms are fused"

    def run(variant: str) -> object:
        return jax.block_until_ready(compiled[variant](model.params, tokens))

    times = timing.interleave(
        {v: timing.timer(functools.partial(run, v)) for v in variants}, rounds
    )
    memory = {v: each.memory_analysis().temp_size_in_bytes for v, each in compiled.items()}
    found = {}
    for variant in variants[1:]:
        found[f"{variant} time"] = times[variant].over(times["plain"]).median
        found[f"{variant} memory"] = memory[variant] / memory["plain"]
    return found | {"fuse compile": seconds["fuse"] / seconds["plain"]}


def table(task: str, models: dict[tuple[str, str], zoo.Model], rounds: int) -> str:
    found = {key: measure(model, task, rounds) for key, model in models.items()}
    rows = [[*key, *map("{:.2f}".format, each.values())] for key, each in found.items()]
    columns = {name: [each[name] for each in found.values()] for name in next(iter(found.values()))}
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        rows.append([title, "", *(f"{summary(column):.2f}" for column in columns.values())])
    if task == "gradient":
        rows.append(["Target for the mean", "", *(GRADIENTS_TARGETS.get(n, "") for n in columns)])
    return printing.table([task, "dtype", *columns], rows)


def own_time() -> str:
    """Of tracing an unrolled stack that has little but its norms, which is the worst case."""

    def stack(layers: int, x: Array, scale: Array) -> Array:
        for _ in range(layers):
            x += jnp.tanh(jax.nn.standardize(x) * scale + scale)
        return x

    rows, arrays = [], (jnp.ones((8, 64)), jnp.ones(64))
    for layers in (10, 100, 1000):
        seconds = []
        for wrap in (zoo.unwrapped, fuse):
            start = time.perf_counter()
            jax.make_jaxpr(wrap(functools.partial(stack, layers)))(*arrays)
            seconds.append(time.perf_counter() - start)
        rows.append([layers, *(f"{1e3 * each / layers:.1f}" for each in seconds)])
    return printing.table(["Layers", "ms to trace a layer", "with fuse"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=zoo.MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{printing.processor()}; jax {jax.__version__}\n\n{own_time()}", flush=True)
    keys = itertools.product(options.models, options.dtypes)
    models = {(name, dtype): zoo.MODELS[name](dtype) for name, dtype in keys}
    for task in options.tasks:
        print(f"\n{table(task, models, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
