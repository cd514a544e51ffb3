"""Compile time of deep unrolled stacks, beside Flax: python -m benchmarks.compile_time"""

import argparse
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import printing
from benchmarks.cases import ALPHA
from benchmarks.contenders import flax_deep_norm
from benchmarks.gpu import h100
from jax_deepnorm import deep_norm

Norm = Callable[[Array, Array, Array, Array], Array]

NORMS: dict[str, Norm] = {
    "Flax's LayerNorm": flax_deep_norm,
    '"xla"': functools.partial(deep_norm, alpha=ALPHA, implementation="xla"),
}


def compile_stack(norm: Norm, layers: int, dtype: str, target: str) -> jax.stages.Compiled:
    """The gradient of `x = norm(x, x @ w)`, traced and compiled afresh."""

    def loss(parameters: list[tuple[Array, Array, Array]], x: Array) -> Array:
        for w, gamma, beta in parameters:
            x = norm(x, x @ w, gamma, beta)
        return jnp.square(x.astype(jnp.float32)).sum()

    vector, matrix = jax.ShapeDtypeStruct((64,), "float32"), jax.ShapeDtypeStruct((64, 64), dtype)
    arguments = [(matrix, vector, vector)] * layers, jax.ShapeDtypeStruct((2, 16, 64), dtype)
    if target == "h100":
        return h100.compile_for(jax.grad(loss), *arguments)
    return jax.jit(jax.grad(loss)).lower(*arguments).compile()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--target", choices=["cpu", "h100"], default="cpu")
    target, rows = parser.parse_args().target, []
    jax.config.update("jax_platforms", "cpu")
    for dtype in ("float32", "bfloat16"):
        for layers in (12, 48):
            seconds: dict[str, list[float]] = {name: [] for name in NORMS}
            lines = {}
            for name in [*NORMS] * 5:
                start = time.perf_counter()
                compiled = compile_stack(NORMS[name], layers, dtype, target)
                seconds[name].append(time.perf_counter() - start)
                lines[name] = str(compiled.as_text()).count("\n")
            flax, ours = best = [min(times) for times in seconds.values()]
            cells = [f"{s:.1f} s, {n:,} lines" for s, n in zip(best, lines.values(), strict=True)]
            rows.append([dtype, layers, *cells, f"{ours / flax:.2f}x"])
    print(printing.table([f"For the {target}", "Layers", *NORMS, "Time over Flax's"], rows))


if __name__ == "__main__":
    main()
