"""Fine-tunes BERT with its own dropout masks and with ours, to see that it learns the same.

It needs `make models-environment`, and downloads the published weights. The task is to fill in
masked words of Python's manual. Every run sees the same batches, so a seed changes only the masks.
"""

import argparse
import pydoc_data.topics
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
import transformers
from jax import Array

from benchmarks import printing
from jax_deepnorm import fuse

MODEL = "google-bert/bert-base-uncased"
BATCH, LENGTH, MASKED, HELD_OUT = 8, 32, 5, 8  # The last is a count of batches.


class Batch(NamedTuple):
    tokens: np.ndarray
    places: np.ndarray  # Of the masked words.
    words: np.ndarray


Loss = Callable[[object, Batch, Array | None], Array]  # With no key, there is no dropout.


def batches(count: int) -> list[Batch]:
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(MODEL), np.random.default_rng(0)
    text = " ".join(dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")))
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    passages = np.reshape(ids[: len(ids) // LENGTH * LENGTH], (-1, LENGTH))
    found = []
    for tokens in rng.permutation(passages)[: count * BATCH].reshape(count, BATCH, LENGTH):
        tokens[:, 0], tokens[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
        places = rng.permuted(np.tile(np.arange(1, LENGTH - 1), (BATCH, 1)), axis=1)[:, :MASKED]
        words = np.take_along_axis(tokens, places, 1)
        np.put_along_axis(tokens, places, tokenizer.mask_token_id, 1)
        found.append(Batch(tokens, places, words))
    return found


def trainer(loss: Loss) -> Callable[[object, list[Batch], int | None], tuple[object, float]]:
    adam = optax.adam(3e-5)

    @jax.jit(donate_argnums=(0, 1))
    def step(params: object, state: object, batch: Batch, key: Array | None) -> tuple[object, ...]:
        value, gradients = jax.value_and_grad(loss)(params, batch, key)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    def train(params: object, data: list[Batch], seed: int | None) -> tuple[object, float]:
        """The new parameters, and the mean loss on the way."""
        params, state, losses = jax.tree.map(jax.numpy.copy, params), adam.init(params), []
        for number, batch in enumerate(data):
            key = None if seed is None else jax.random.fold_in(jax.random.key(seed), number)
            params, state, value = step(params, state, batch, key)
            losses.append(float(value))
        return params, statistics.mean(losses)

    return train


def summary(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.3f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    model = transformers.FlaxBertForMaskedLM.from_pretrained(MODEL)
    data = batches(HELD_OUT + options.steps)

    def loss(params: object, batch: Batch, key: Array | None) -> Array:
        logits = model(batch.tokens, params=params, dropout_rng=key, train=key is not None).logits
        masked = jax.numpy.take_along_axis(logits, batch.places[..., None], 1)
        return optax.softmax_cross_entropy_with_integer_labels(masked, batch.words).mean()

    evaluate = jax.jit(loss)

    def held_out(params: object) -> float:
        return statistics.mean(float(evaluate(params, batch, None)) for batch in data[:HELD_OUT])

    fused, seeds = fuse(loss, dropout=True), range(options.seeds)
    print(fused.report(model.params, data[0], jax.random.key(0)))
    print(f"\nHeld-out loss before training: {held_out(model.params):.3f}\n")
    print(printing.table(["Dropout", "Mean training loss", "Held-out loss"], []))
    runs = {"BERT's own": (loss, seeds), "dropout=True": (fused, seeds), "None": (loss, [None])}
    for name, (function, its_seeds) in runs.items():
        train, training, testing = trainer(function), [], []
        for seed in its_seeds:
            params, mean = train(model.params, data[HELD_OUT:], seed)
            training.append(mean)
            testing.append(held_out(params))
        print(printing.row([name, summary(training), summary(testing)]), flush=True)


if __name__ == "__main__":
    main()
