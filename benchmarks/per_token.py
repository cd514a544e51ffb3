"""Times a gradient through a `vmap` over tokens: python -m benchmarks.per_token"""

import argparse
from collections.abc import Callable, Mapping

import jax
from jax import Array

from benchmarks import cases, jax_contenders, printing
from jax_deepnorm._trial import timing
from tests.support import block

SHAPE = (8, 512, 512)
BATCHED = "one call on the batch"

Norm = Callable[[Mapping[str, Array]], Array]


def per_token(norm: Norm) -> Norm:
    def mapped(case: Mapping[str, Array]) -> Array:
        axes = ({name: 0 if array.ndim > 1 else None for name, array in case.items()},)
        return jax.vmap(jax.vmap(norm, axes), axes)(case)

    return mapped


def contenders() -> dict[str, Norm]:
    return {
        BATCHED: block.ours("cpu"),
        "per token, `forward_mode=True`": per_token(block.ours("cpu", forward_mode=True)),
        "per token, by default": per_token(block.ours("cpu")),
        "per token, plain jnp": per_token(block.plain),
    }


def measure(options: Mapping[str, object], dtype: str, rounds: int) -> list[str]:
    (case, dy), timers, temporaries = block.inputs(SHAPE, options, cases.DTYPES[dtype]), {}, {}
    for name, norm in contenders().items():
        arrays = dict(case)
        if name != BATCHED and "dropout_key" in case:
            arrays["dropout_key"] = jax.random.split(case["dropout_key"], SHAPE[:2])
        function = block.with_gradients(lambda case, norm=norm: norm(case).astype(dy.dtype))
        args = jax.device_put((arrays, dy))
        memory = jax.jit(function).lower(*args).compile().memory_analysis()
        temporaries[name] = memory.temp_size_in_bytes / 2**20
        backend = "xla" if "jnp" in name else "cpu"
        timers[name] = jax_contenders.jitted_timer(backend, function, *args)
    row = timing.interleave(timers, rounds)
    return [
        f"{row[name].over(row[BATCHED]).median:.2f}x, {temporaries[name]:.2f} MiB" for name in row
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.per_token", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=21)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_platforms", "cpu")
    rows = [
        [name, dtype, *measure(options, dtype, rounds)]
        for name, options in (("the norm", {}), ("bias and dropout", block.USUAL))
        for dtype in ("float32", "bfloat16")
    ]
    print(f"{printing.processor()}; jax {jax.__version__}; shape {SHAPE}")
    print("Time over the batched call's (target for forward_mode: 1.2x), and temporary memory\n")
    print(printing.table(["form", "dtype", *contenders()], rows))


if __name__ == "__main__":
    main()
