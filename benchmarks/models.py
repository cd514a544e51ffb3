"""Whole models, for comparing residual connections where their neighbours matter."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from benchmarks import timing
from benchmarks.cases import ALPHA, RATE
from jax_deepnorm.linen import DeepNorm

Variables = Mapping[str, Mapping[str, object]]

FLAX, NONE = "Flax's LayerNorm", "none"
OURS = {
    "default": {},
    "save=output": {"save": "output"},
    "cuda": {"implementation": "cuda"},
    "cuda,save=output": {"implementation": "cuda", "save": "output"},
}
# Of the stream, and of the sublayers and their weights.
DTYPES = {
    "float32": (jnp.float32, jnp.float32),
    "bfloat16": (jnp.bfloat16, jnp.bfloat16),
    "mixed": (jnp.float32, jnp.bfloat16),
}
LAYERS = {"stack": 4, "Transformer": 2}
TRAINING, BLOCK, INFERENCE = MODES = "Training", "With bias and dropout", "Inference"


class Residual(nn.Module):
    """In the block, the sublayer leaves its last bias to this, and dropout follows that."""

    norm: str
    block: bool

    @nn.compact
    def __call__(self, x: Array, gx: Array) -> Array:
        if self.norm in OURS:
            block = {"use_branch_bias": True, "dropout_rate": RATE} if self.block else {}
            return DeepNorm(alpha=ALPHA, **OURS[self.norm], **block)(x, gx, deterministic=False)
        if self.block:
            bias = self.param("bias", nn.initializers.zeros, gx.shape[-1:], gx.dtype)
            gx = nn.Dropout(RATE, deterministic=False)(gx + bias)
        h = ALPHA * x + gx
        return nn.LayerNorm(dtype=x.dtype)(h) if self.norm == FLAX else h


class Model(nn.Module):
    kind: str
    norm: str
    block: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, dtypes = x.shape[-1], {"dtype": self.dtype, "param_dtype": self.dtype}
        last = dtypes | {"use_bias": not self.block}
        residual = functools.partial(Residual, self.norm, self.block)
        for _ in range(LAYERS[self.kind]):
            hidden = x
            if self.kind == "Transformer":
                x = residual()(x, nn.MultiHeadAttention(width // 128, **last)(x))
                hidden = nn.gelu(nn.Dense(4 * width, **dtypes)(x))
            x = residual()(x, nn.Dense(width, **last)(hidden))
        return x


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    dtypes: str
    mode: str
    tokens: int
    width: int

    @property
    def stream(self) -> jax.ShapeDtypeStruct:
        rows = (self.tokens,) if self.kind == "stack" else (self.tokens // 128, 128)
        return jax.ShapeDtypeStruct((*rows, self.width), DTYPES[self.dtypes][0])

    def model(self, norm: str) -> Model:
        return Model(self.kind, norm, self.mode == BLOCK, DTYPES[self.dtypes][1])

    def step(self, norm: str) -> Callable[[Variables, Array, Array], object]:
        """From the parameters, x and a key: the output, or in training the gradients."""

        def output(variables: Variables, x: Array, key: Array) -> object:
            return self.model(norm).apply(variables, x, rngs={"dropout": key})

        def loss(variables: Variables, x: Array, key: Array) -> Array:
            return jnp.square(jnp.asarray(output(variables, x, key), jnp.float32)).sum()

        return output if self.mode == INFERENCE else jax.grad(loss)


def report(description: str | None, cells: Callable[[Case, list[str]], list[str]]) -> None:
    """Reads the command line, and prints tables of `cells(case, norms)`, with Flax's norm first."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tokens", type=int, default=16384, help="a multiple of 128")
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 128")
    parser.add_argument("--norms", nargs="+", choices=[*OURS, NONE], default=[*OURS, NONE])
    options = parser.parse_args()
    print(f"jax {jax.__version__}; {options.tokens} tokens; width {options.width}")
    for mode in MODES:
        norms = [FLAX, *(n for n in options.norms if mode != INFERENCE or "save" not in n)]
        rows = [
            [kind, dtypes, *cells(Case(kind, dtypes, mode, options.tokens, options.width), norms)]
            for kind in LAYERS
            for dtypes in DTYPES
        ]
        print(f"\n{timing.table([mode, 'dtype', *norms], rows)}", flush=True)
