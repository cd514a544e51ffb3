"""Whole models, for comparing residual connections where their neighbours matter."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from benchmarks import contenders, printing
from benchmarks.cases import ALPHA, RATE
from jax_deepnorm import deep_norm, fuse
from jax_deepnorm.linen import DeepNorm

Variables = Mapping[str, Mapping[str, object]]

FLAX, PLAIN, NONE = "Flax", "jnp", "none"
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
# The layer's fields. Flax's counterpart is its LayerNorm or its RMSNorm.
FORMS = {
    "layer": {"alpha": ALPHA},
    "rms": {"alpha": ALPHA, "norm": "rms", "use_bias": False},
    "pre-rms": {"alpha": 1, "norm": "rms", "use_bias": False, "return_sum": True},
    "pre-layer": {"alpha": 1, "return_sum": True},
}
# Models that keep Flax's norms and are wrapped in `fuse`. It takes in their sums only with dropout.
FUSED = {
    "LayerNorm": {"alpha": 1},
    "RMSNorm": {"alpha": 1, "norm": "rms"},
    "post-LayerNorm": {"alpha": ALPHA},
}
# DiT's, whose scale, shift and gate differ for each example.
ADA_LN = "adaLN"
EVERY_FORM = (*FORMS, *FUSED, ADA_LN)
MODES = "Training", "With bias", "With bias and dropout", "Inference"
TRAINING, BIAS, DROPOUT, INFERENCE = MODES


class PlainNorm(nn.Module):
    centres: bool
    dtype: DTypeLike
    has_parameters: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = contenders.two_passes(x, self.centres)
        if self.has_parameters:
            y *= self.param("scale", nn.initializers.ones, x.shape[-1:])
        if self.has_parameters and self.centres:
            y += self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return y.astype(self.dtype)


class Residual(nn.Module):
    """Returns the next sublayer's input, and the stream.

    In the modes with a bias, the sublayer leaves its last bias to this, and any dropout follows.
    """

    form: str
    norm: str
    mode: str

    @nn.compact
    def __call__(self, x: Array, gx: Array) -> tuple[Array, Array]:
        if self.form == ADA_LN:
            return self.modulated(x, gx)
        fields = (FORMS | FUSED)[self.form]
        pre_norm, biased = fields["alpha"] == 1, self.mode in (BIAS, DROPOUT)
        rate, dtype = RATE if self.mode == DROPOUT else 0.0, gx.dtype if pre_norm else x.dtype
        if self.norm in OURS and self.form in FORMS:
            extras = {"use_branch_bias": biased, "dropout_rate": rate, "dtype": dtype}
            outputs = DeepNorm(**fields, **OURS[self.norm], **extras)(x, gx, deterministic=False)
            return outputs if pre_norm else (outputs, outputs)
        if biased:
            bias = self.param("bias", nn.initializers.zeros, gx.shape[-1:], gx.dtype)
            gx = nn.Dropout(rate, deterministic=False)(gx + bias)
        h = fields["alpha"] * x + gx
        layer = nn.RMSNorm if "norm" in fields else nn.LayerNorm
        if self.norm == PLAIN:
            layer = functools.partial(PlainNorm, centres="norm" not in fields)
        y = h if self.norm == NONE else layer(dtype=dtype)(h)
        return y, h if pre_norm else y

    def modulated(self, x: Array, gx: Array) -> tuple[Array, Array]:
        shape = len(x), 1, x.shape[-1]
        scale, shift, gate = (
            self.param(name, nn.initializers.zeros, shape) for name in ("scale", "shift", "gate")
        )
        if self.norm in OURS:
            options = {"zero_centered_gamma": True, "dtype": gx.dtype, "feature_ndim": 1}
            options |= FORMS["pre-layer"] | OURS[self.norm]
            return deep_norm(x, gx, scale, shift, branch_scale=gate, **options)
        h = (x + gate * gx).astype(x.dtype)
        if self.norm == PLAIN:
            n = PlainNorm(centres=True, dtype=h.dtype, has_parameters=False)(h)
        else:
            n = h if self.norm == NONE else nn.LayerNorm(use_bias=False, use_scale=False)(h)
        return (n * (1 + scale) + shift).astype(gx.dtype), h


class Model(nn.Module):
    kind: str
    form: str
    norm: str
    mode: str
    dtype: DTypeLike
    layers: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, dtypes = x.shape[-1], {"dtype": self.dtype, "param_dtype": self.dtype}
        last = dtypes | {"use_bias": self.mode not in (BIAS, DROPOUT)}
        residual, y = functools.partial(Residual, self.form, self.norm, self.mode), x
        for _ in range(self.layers):
            hidden = y
            if self.kind == "Transformer":
                y, x = residual()(x, nn.MultiHeadAttention(width // 128, **last)(y))
                hidden = nn.gelu(nn.Dense(4 * width, **dtypes)(y))
            y, x = residual()(x, nn.Dense(width, **last)(hidden))
        return y


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    dtypes: str
    form: str
    mode: str
    shape: tuple[int, ...]  # The stream's: batch, sequence and width.
    layers: int
    split: int | None = None  # The axis of the stream that is shared among cards.

    @property
    def stream(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, DTYPES[self.dtypes][0])

    def model(self, norm: str) -> Model:
        return Model(self.kind, self.form, norm, self.mode, DTYPES[self.dtypes][1], self.layers)

    def step(self, norm: str) -> Callable[[Variables, Array, Array], object]:
        """From the parameters, x and a key: the output, or in training the gradients."""

        def output(variables: Variables, x: Array, key: Array) -> object:
            return self.model(norm).apply(variables, x, rngs={"dropout": key})

        if self.form in FUSED and norm in OURS:
            output = fuse(output, **OURS[norm], dropout=self.mode == DROPOUT)

        def loss(variables: Variables, x: Array, key: Array) -> Array:
            return jnp.square(jnp.asarray(output(variables, x, key), jnp.float32)).sum()

        return output if self.mode == INFERENCE else jax.grad(loss)


def parser(description: str | None) -> argparse.ArgumentParser:
    """For the options of `tables`."""
    found, norms = argparse.ArgumentParser(description=description), [PLAIN, *OURS, NONE]
    found.add_argument("--tokens", type=int, default=16384, help="a multiple of 128")
    found.add_argument("--width", type=int, default=1024, help="a multiple of 128")
    found.add_argument("--deeper", type=int, default=1, help="multiplies the layers")
    found.add_argument("--norms", nargs="+", choices=norms, default=norms)
    found.add_argument("--forms", nargs="+", choices=EVERY_FORM, default=EVERY_FORM)
    found.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    found.add_argument("--kinds", nargs="+", choices=LAYERS, default=LAYERS)
    found.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    return found


class Table(NamedTuple):
    title: str
    norms: list[str]  # Flax's is the first.
    cases: list[Case]


def _has_mode(form: str, mode: str) -> bool:
    if mode == BIAS:  # In other forms, it would show nothing new.
        return form == "layer"
    return mode != DROPOUT or form != ADA_LN


def _has_norm(form: str, mode: str, norm: str) -> bool:
    if norm == PLAIN:  # The RMS norm in jnp is Flax's own formula.
        return "rms" not in form.lower()
    return "save" not in norm or (mode != INFERENCE and form in ("layer", "rms"))


def tables(options: argparse.Namespace) -> Iterator[Table]:
    shape = options.tokens // 128, 128, options.width
    for form, mode in itertools.product(options.forms, options.modes):
        if _has_mode(form, mode):
            norms = [FLAX, *(norm for norm in options.norms if _has_norm(form, mode, norm))]
            cases = [
                Case(kind, dtypes, form, mode, shape, LAYERS[kind] * options.deeper)
                for kind, dtypes in itertools.product(options.kinds, options.dtypes)
            ]
            yield Table(f"{mode}, {form}", norms, cases)


def report(options: argparse.Namespace, cells: Callable[[Case, list[str]], list[str]]) -> None:
    """Prints the tables, a row of `cells(case, norms)` at a time."""
    print(f"jax {jax.__version__}; {options.tokens} tokens; width {options.width}")
    for title, norms, cases in tables(options):
        print(f"\n{printing.table([title, 'dtype', *norms], [])}")
        for case in cases:
            print(printing.row([case.kind, case.dtypes, *cells(case, norms)]), flush=True)
