"""Trains a deep byte-level decoder: python -m examples.train [FILE]"""

import argparse
import pathlib
import re
import sys
import time

import jax
import numpy as np
from tqdm import tqdm

from examples import transformer

BATCH, LENGTH = 16, 32
RESIDUALS = {"deepnorm": "deepnorm", "post-norm": "post_ln", "pre-norm": "pre_ln"}


def read(path: pathlib.Path | None) -> bytes:
    try:
        text = path.read_bytes() if path else transformer.python_manual()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if len(text) <= LENGTH:
        sys.exit(f"error: {path} has {len(text)} bytes, and training needs at least {LENGTH + 1}")
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.train", description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="default: Python's help topics")
    parser.add_argument("--layers", type=positive, default=48)
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--dropout", type=rate, default=0.1)
    parser.add_argument("--residual", choices=RESIDUALS, default="deepnorm")
    arguments = parser.parse_args()
    text, rng = read(arguments.file), np.random.default_rng(0)

    residual = RESIDUALS[arguments.residual]
    model = transformer.Decoder(arguments.layers, residual=residual, dropout=arguments.dropout)
    optimizer = transformer.optimizer(*transformer.stack_rates(model))
    keys = jax.random.split(jax.random.key(0), arguments.steps)
    params = transformer.initial_params(model, LENGTH)
    state, batch = optimizer.init(params), transformer.sample(text, rng, BATCH, LENGTH)
    jitted = transformer.training_step(model, optimizer)
    step = jitted.lower(params, state, batch, keys[0]).compile()
    targets = sorted(set(re.findall(r'custom_call_target="(jax_deepnorm_\w+)"', step.as_text())))
    name = targets[0].split("_")[2] if targets else "xla"
    print(f"{model.depth} {arguments.residual} layers, {len(text):,} bytes of text")
    print(f"implementation: {name} ({', '.join(targets) or 'the jnp formulas'})", flush=True)

    losses, start = [], time.perf_counter()
    for key in (progress := tqdm(keys, unit="step")):
        batch = transformer.sample(text, rng, BATCH, LENGTH)
        params, state, loss = step(params, state, batch, key)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    seconds = time.perf_counter() - start

    print(f"loss: {losses[0]:.2f} -> {np.mean(losses[-20:]):.2f} nats per byte", end=" ")
    print(f"(byte frequencies alone give {transformer.unigram_entropy(text):.2f})")
    print(f"speed: {arguments.steps * BATCH * LENGTH / seconds:,.0f} tokens per second")


if __name__ == "__main__":
    main()
