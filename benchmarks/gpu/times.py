"""Times the models whose bytes traffic.py counts, on a real card: python -m benchmarks.gpu.times

A step of training is the gradient and Adam's update.
"""

import jax
import optax
from jax import Array

from benchmarks.gpu import models, rehearsal
from jax_deepnorm._trial import timing


def timer(case: models.Case, norm: str) -> timing.Timer:
    x = jax.random.normal(jax.random.key(1), case.stream.shape, case.stream.dtype)
    key, optimizer = jax.random.key(0), optax.adam(1e-4)
    variables = jax.jit(case.model(norm).init)(key, x[:1, :1])
    state = optimizer.init(variables)

    @jax.jit
    def step(variables: models.Variables, state: optax.OptState, x: Array, key: Array) -> object:
        found = case.step(norm)(variables, x, key)
        if case.mode == models.INFERENCE:
            return found
        updates, state = optimizer.update(found, state)
        return optax.apply_updates(variables, updates), state

    return timing.timer(lambda: step(variables, state, x, key), jax.block_until_ready)


def cells(case: models.Case, norms: list[str]) -> list[str]:
    flax, *others = timing.interleave({norm: timer(case, norm) for norm in norms}, 9).values()
    ratios = (other.over(flax).median for other in others)
    return [str(flax), *(f"{ratio:.2f}x" for ratio in ratios)]


if __name__ == "__main__":
    options = rehearsal.parse(models.parser(__doc__))
    print("A cell is Flax's time in ms, or a time as a multiple of Flax's.\n")
    models.report(options, cells)
