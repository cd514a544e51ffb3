"""Times whole models on a real card, beside Flax: python -m benchmarks.gpu.times

A step of training is the gradient and Adam's update.
"""

import argparse
import concurrent.futures
import functools
from collections.abc import Mapping

import jax
import numpy as np
import optax
from jax import Array
from jax.stages import Compiled, Lowered
from jax.typing import DTypeLike

from benchmarks import timing
from benchmarks.gpu import models, rehearsal, traffic

LEGEND = """\
Flax's cell is its time in ms, and its temporary memory in MiB. The others are multiples of those.
"""
# Autotuning would choose between cuBLAS and Triton for each program anew, and chance in that choice
# moves a step's time by as much as its norms do.
ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}

Programs = Mapping[tuple[models.Case, str], Compiled]


def lower(case: models.Case, norm: str) -> Lowered:
    model_step, (variables, x, key), _ = traffic.program(case, norm)
    optimizer = optax.adam(1e-4)

    @jax.jit
    def step(variables: models.Variables, state: optax.OptState, x: Array, key: Array) -> object:
        found = model_step(variables, x, key)
        if case.mode == models.INFERENCE:
            return found
        updates, state = optimizer.update(found, state)
        return optax.apply_updates(variables, updates), state

    return step.lower(variables, jax.eval_shape(optimizer.init, variables), x, key)


def compile_all(options: argparse.Namespace) -> Programs:
    """On all cores, and before any timing, because autotuning uses the card."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = {
            (case, norm): pool.submit(lower(case, norm).compile, ONLY_CUBLAS)
            for table in models.tables(options)
            for case in table.cases
            for norm in table.norms
        }
    return {name: future.result() for name, future in compiling.items()}


@functools.cache
def noise(shape: tuple[int, ...], dtype: DTypeLike, deviation: float) -> Array:
    values = np.random.default_rng(0).standard_normal(shape, np.float32) * deviation
    return jax.device_put(np.asarray(values, dtype))


def timer(program: Compiled) -> timing.Timer:
    """On random arrays, since a card runs faster on zeros."""
    (variables, state, x, _), _ = program.args_info
    arguments = (
        jax.tree.map(lambda a: noise(a.shape, a.dtype, x.shape[-1] ** -0.5), variables),
        jax.tree.map(lambda a: noise(a.shape, a.dtype, 0), state),
        noise(x.shape, x.dtype, 1),
        jax.random.key(0),
    )
    return timing.timer(lambda: program(*arguments), jax.block_until_ready)


def cells(programs: Programs, case: models.Case, norms: list[str]) -> list[str]:
    times = timing.interleave({norm: timer(programs[case, norm]) for norm in norms}, 9)
    memory = {norm: programs[case, norm].memory_analysis().temp_size_in_bytes for norm in norms}
    flax_time, flax_memory = times[models.FLAX], memory[models.FLAX]
    return [
        f"{flax_time} / {flax_memory / 2**20:.0f}",
        *(
            f"{times[norm].over(flax_time).median:.2f}x / {memory[norm] / flax_memory:.2f}x"
            for norm in norms[1:]
        ),
    ]


if __name__ == "__main__":
    options = rehearsal.parse(models.parser(__doc__))
    print(LEGEND)
    models.report(options, functools.partial(cells, compile_all(options)))
