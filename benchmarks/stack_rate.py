"""Which learning rates a stack of layers should have under Adam: python -m benchmarks.stack_rate

Each run trains the demo's decoder. With r = 12/layers, a column multiplies the rates of the layers'
vectors and matrices by powers of r. A cell is the loss on fixed text for each seed.
"""

import argparse
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from benchmarks import printing
from examples import transformer

BATCH, LENGTH, SCORED_BATCHES = 8, 32, 32
Rates = tuple[float, float]


def trainer(model: transformer.Decoder, text: bytes, steps: int) -> Callable[[Rates, int], float]:
    """A function from the rates and a seed to the final loss, which compiles only once."""

    @functools.partial(jax.jit, donate_argnums=1)
    def step(rates: Rates, carry: tuple[object, object], batch: Array, key: Array) -> object:
        optimizer = transformer.optimizer(*rates)
        return transformer.training_step(model, optimizer)(*carry, batch, key)[:2]

    score = jax.jit(functools.partial(transformer.loss, model))
    scored = transformer.sample(text, np.random.default_rng(1000), SCORED_BATCHES * BATCH, LENGTH)

    def train(rates: Rates, seed: int) -> float:
        params, rng = transformer.initial_params(model, LENGTH, seed), np.random.default_rng(seed)
        carry = params, transformer.optimizer(*rates).init(params)
        for key in jax.random.split(jax.random.key(seed), steps):
            carry = step(rates, carry, transformer.sample(text, rng, BATCH, LENGTH), key)
        return float(np.mean([score(carry[0], b) for b in np.split(scored, SCORED_BATCHES)]))

    return train


def powers(text: str) -> tuple[float, float]:
    vectors, matrices = map(float, text.split(","))
    return vectors, matrices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds, columns = ["deepnorm", "pre_ln", "post_ln"], [(0, 0), (0.5, 0.5), (1, 1), (1, 0.5)]
    parser.add_argument("--layers", type=int, nargs="+", default=[12, 48, 192, 1000])
    parser.add_argument("--residuals", nargs="+", choices=kinds, default=kinds[:2])
    parser.add_argument(
        "--powers", type=powers, nargs="+", default=columns, help="as 1,0.5; inf,inf freezes"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=32)
    arguments = parser.parse_args()
    text, width = transformer.python_manual(), arguments.width
    print(f"Byte frequencies alone give {transformer.unigram_entropy(text):.2f} nats.\n")
    titles = (f"r^{vectors:g}, r^{matrices:g}" for vectors, matrices in arguments.powers)
    print(printing.table(["Residual", "Layers", *titles], []))
    for residual in arguments.residuals:
        for depth in arguments.layers:
            model = transformer.Decoder(depth, width, 2 * width, residual=residual, dropout=0.1)
            train, r = functools.cache(trainer(model, text, arguments.steps)), 12 / depth
            print(f"| {residual} | {depth} |", end="")
            for vectors, matrices in arguments.powers:
                losses = (train((r**vectors, r**matrices), seed) for seed in arguments.seeds)
                print("", ", ".join(f"{loss:.3f}" for loss in losses), end=" |", flush=True)
            print()


if __name__ == "__main__":
    main()
