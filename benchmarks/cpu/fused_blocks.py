"""What `fuse(loss, dropout=True)` changes in the gradients of models in training: make bench-fuse

Each cell is a ratio to the model as it is. The limit is the model with no norms and no dropout on
its branches at all.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from benchmarks import printing, timing
from benchmarks.cpu import zoo, zoo_in_training
from benchmarks.cpu.zoo_in_training import Model
from jax_deepnorm import fuse
from jax_deepnorm._fuse import emitting

OWN, FUSE, DROPOUT, BY_HAND, LIMIT = "own", "fuse", "dropout=True", "by hand", "limit"
TARGETS = {"Time": "0.90, and the limit + 0.03", "Memory": "0.79", "Compile": "1"}

Ratios = dict[str, dict[str, float]]  # For each of `TARGETS`, each contender's ratio.


def only_the_sum(
    arrays: Mapping[str, Array], *, alpha: float, dtype: DTypeLike, return_sum: bool, **_: object
) -> dict[str, Array]:
    """In the place of each call that `fuse` makes."""
    h = arrays["x"]
    if "gx" in arrays:
        h = (alpha * h + (arrays["gx"] + arrays.get("branch_bias", 0))).astype(h.dtype)
    return {"y": h.astype(dtype)} | ({"h": h} if return_sum else {})


def gradient(model: Model, contender: str) -> Callable[[object, Array, Array], object]:
    def loss(params: object, tokens: Array, key: Array) -> Array:
        return jnp.sin(model.apply(params, tokens, key).astype(jnp.float32)).mean()

    def without_norms(*arguments: object) -> Array:
        with mock.patch.object(emitting, "call_replacement", only_the_sum):
            # Another backend's name keeps it apart from the others in `fuse`'s cache.
            return fuse(loss, implementation="xla", dropout=True)(*arguments)

    wrapped = {FUSE: fuse(loss), DROPOUT: fuse(loss, dropout=True), LIMIT: without_norms}
    return jax.grad(wrapped.get(contender, loss))


def measure(model: Model, tokens: Array, rounds: int) -> Ratios:
    key, models = jax.random.key(0), dict.fromkeys([OWN, FUSE, DROPOUT, LIMIT], model)
    models |= {BY_HAND: model.by_hand} if model.by_hand else {}
    found = fuse(model.apply, dropout=True).report(model.params, tokens, key)
    assert sum("dropout" in entry.parts for entry in found) == 2 * zoo.LAYERS, found

    compiled, seconds = {}, dict.fromkeys(models, np.inf)
    for name in [*models, *reversed(models)]:  # The first to be traced fills JAX's caches.
        start = time.perf_counter()
        lowered = jax.jit(gradient(models[name], name)).lower(models[name].params, tokens, key)
        compiled[name] = lowered.compile()
        seconds[name] = min(seconds[name], time.perf_counter() - start)

    def run(name: str) -> object:
        return jax.block_until_ready(compiled[name](models[name].params, tokens, key))

    times = timing.interleave({n: timing.timer(functools.partial(run, n)) for n in models}, rounds)
    memory = {name: each.memory_analysis().temp_size_in_bytes for name, each in compiled.items()}
    others = list(models)[1:]
    return {
        "Time": {name: times[name].over(times[OWN]).median for name in others},
        "Memory": {name: memory[name] / memory[OWN] for name in others},
        "Compile": {name: seconds[name] / seconds[OWN] for name in others},
    }


def table(measured: str, found: Mapping[tuple[str, str], Ratios]) -> str:
    ratios, everywhere = (
        {key: each[measured] for key, each in found.items()},
        [FUSE, DROPOUT, LIMIT],
    )
    rows = [[*key, *map("{:.2f}".format, each.values())] for key, each in ratios.items()]
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Worst", max)):
        columns = ([each[name] for each in ratios.values()] for name in everywhere)
        rows.append([title, "", *(f"{summary(column):.2f}" for column in columns)])
    rows.append(["Target for the mean", "", "", TARGETS[measured]])
    return printing.table([measured, "dtype", *everywhere, BY_HAND], rows)


def main() -> None:
    models = zoo_in_training.MODELS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{printing.processor()}; jax {jax.__version__}", flush=True)
    shape = options.batch, zoo.LENGTH
    tokens = jnp.asarray(np.random.default_rng(0).integers(zoo.VOCABULARY, size=shape))
    found = {
        (name, dtype): measure(models[name](dtype), tokens, options.rounds)
        for name, dtype in itertools.product(options.models, options.dtypes)
    }
    for measured in TARGETS:
        print(f"\n{table(measured, found)}")


if __name__ == "__main__":
    main()
