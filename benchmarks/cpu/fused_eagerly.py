"""What `fuse` costs when it is called as in a notebook, with no jit around it: make bench-fuse"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jax import Array

from benchmarks import printing, timing
from jax_deepnorm import fuse

SHAPES = (1, 8, 64), (8, 128, 256)

Function = Callable[..., object]


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        for _ in range(4):
            x = nn.LayerNorm()(x + nn.MultiHeadAttention(4)(x))
            x = nn.LayerNorm()(x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(x))))
        return x.var()


def as_it_is(function: Function) -> Function:
    return function


# What is put inside `fuse`, and what is put around it.
CALLS = {
    "fuse(f)": (as_it_is, as_it_is),
    "fuse(jit(f))": (jax.jit, as_it_is),
    "grad(fuse(f))": (as_it_is, jax.grad),
    "grad(fuse(jit(f)))": (jax.jit, jax.grad),
}


def ratio(call: str, shape: tuple[int, ...]) -> str:
    (inside, outside), x = CALLS[call], jax.random.normal(jax.random.key(0), shape)
    params, timers = Model().init(jax.random.key(1), x), {}
    for wrap in (as_it_is, fuse):
        run = functools.partial(outside(wrap(inside(Model().apply))), params, x)
        run()
        timers[wrap.__name__] = timing.timer(lambda run=run: jax.block_until_ready(run()))
    own, fused = timing.interleave(timers, 11).values()
    return f"{fused.over(own).median:.2f} of {own} ms"


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print(f"{printing.processor()}; jax {jax.__version__}\n")
    rows = [[call, *(ratio(call, shape) for shape in SHAPES)] for call in CALLS]
    print(printing.table(["Time over the model's own", *map(str, SHAPES)], rows))
