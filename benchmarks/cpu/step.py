"""Time and temporary memory of a whole Transformer's training: python -m benchmarks.cpu.step"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax

from benchmarks import printing, timing
from benchmarks.cases import RATE
from examples import transformer
from examples.transformer import Decoder

VARIANTS: dict[str, dict[str, Any]] = {
    "Flax's LayerNorm": {"residual": "flax"},
    "ours": {},
    'ours, save="output"': {"save": "output"},
    "no norm": {"residual": "none"},
}
BASELINE = next(iter(VARIANTS))


def temporary_mib(model: Decoder, batch: np.ndarray) -> float:
    """Of the gradient, by XLA's own account. Nothing is run."""
    params = jax.eval_shape(lambda: transformer.initial_params(model, batch.shape[1] - 1))
    gradient = jax.jit(jax.grad(functools.partial(transformer.loss, model)))
    compiled = gradient.lower(params, batch, jax.random.key(0)).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def step_timer(model: Decoder, batch: np.ndarray) -> timing.Timer:
    optimizer = optax.adam(1e-5)
    params = transformer.initial_params(model, batch.shape[1] - 1)
    step, carried = transformer.training_step(model, optimizer), [params, optimizer.init(params)]
    key = jax.random.key(0)

    def run() -> None:
        *carried[:], loss = step(*carried, batch, key)
        assert np.isfinite(loss)

    return timing.timer(run)


def report(size: dict[str, float], tokens: tuple[int, int], rounds: int) -> str:
    batch = transformer.sample(transformer.python_manual(), np.random.default_rng(0), *tokens)
    models = {name: Decoder(**size, **fields) for name, fields in VARIANTS.items()}
    memory = {name: temporary_mib(model, batch) for name, model in models.items()}
    header = [f"{size}, {tokens[0]} x {tokens[1]} tokens", "MiB", "against Flax"]
    rows = [
        [name, f"{mib:.0f}", f"{mib / memory[BASELINE] - 1:+.1%}"] for name, mib in memory.items()
    ]
    if rounds:
        times = timing.interleave({n: step_timer(m, batch) for n, m in models.items()}, rounds)
        header += ["ms a step", "against Flax (95% interval)"]
        for row, time in zip(rows, times.values(), strict=True):
            ratio = time.over(times[BASELINE])
            low, high = ratio.interval
            row += [str(time), f"{ratio.median - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})"]
    return printing.table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="0 measures memory only")
    rounds, wide = parser.parse_args().rounds, {"width": 512, "ffn": 2048, "heads": 8}
    print(f"{printing.processor()}; jax {jax.__version__}\n")
    for dropout in (RATE, 0.0):
        for size, tokens, timed in [
            ({"depth": 48, **wide}, (16, 128), False),
            ({"depth": 4, **wide}, (16, 128), True),
            ({"depth": 48, "width": 32, "ffn": 64, "heads": 2}, (16, 32), True),
        ]:
            print(
                report(size | {"dropout": dropout}, tokens, rounds * timed), end="\n\n", flush=True
            )


if __name__ == "__main__":
    main()
