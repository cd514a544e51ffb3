"""Small Transformers from several libraries, each with the norm that its library wrote.

They need the packages of `make models-environment`. Their weights are random.
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

os.environ.setdefault("KERAS_BACKEND", "jax")

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras_hub
import transformers
from flax import nnx
from jax import Array

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 3, 256, 4, 512, 128

Norm = Callable[[Array], Array]
Wrap = Callable[[Norm], Norm]  # Is put around each call of a norm, as `jax.checkpoint` may be.


class Model(NamedTuple):
    params: object
    apply: Callable[[object, Array, Wrap], Array]  # From the tokens to the last hidden state.
    norms: int


def unwrapped(norm: Norm) -> Norm:
    return norm


def _interceptor(wrap: Wrap) -> Callable[..., object]:
    """For linen and for Haiku, whose interceptors are alike."""

    def intercept(
        method: Callable[..., Array], args: tuple, kwargs: dict, context: object
    ) -> object:
        if type(context.module).__name__.endswith("Norm") and context.method_name == "__call__":
            return wrap(lambda x: method(x, **kwargs))(*args)
        return method(*args, **kwargs)

    return intercept


def _of_transformers(model: object, norms: int) -> Model:
    def apply(params: object, tokens: Array, wrap: Wrap) -> Array:
        with nn.intercept_methods(_interceptor(wrap)):
            return model(tokens, params=params).last_hidden_state

    return Model(model.params, apply, norms)


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": LENGTH,
}


def bert(dtype: str) -> Model:
    config = transformers.BertConfig(**SIZES, intermediate_size=4 * WIDTH)
    return _of_transformers(
        transformers.FlaxBertModel(config, dtype=jnp.dtype(dtype)), 2 * LAYERS + 1
    )


def llama(dtype: str) -> Model:
    config = transformers.LlamaConfig(**SIZES, intermediate_size=3 * WIDTH)
    return _of_transformers(
        transformers.FlaxLlamaModel(config, dtype=jnp.dtype(dtype)), 2 * LAYERS + 1
    )


def gemma(dtype: str) -> Model:
    sizes = VOCABULARY, LAYERS, HEADS, HEADS, WIDTH, 6 * WIDTH, WIDTH // HEADS
    more_norms = {"use_post_ffw_norm": True, "use_post_attention_norm": True}
    model = keras_hub.models.GemmaBackbone(*sizes, **more_norms, dtype=dtype)
    norms = [each for each in model._flatten_layers() if "Normalization" in type(each).__name__]
    state = [variable.value for variable in model.non_trainable_variables]

    def apply(params: object, tokens: Array, wrap: Wrap) -> Array:
        for norm in norms:
            norm.call = lambda x, norm=norm: wrap(lambda x: type(norm).call(norm, x))(x)
        inputs = {"token_ids": tokens, "padding_mask": jnp.ones_like(tokens)}
        return model.stateless_call(params, state, inputs)[0]

    return Model([variable.value for variable in model.trainable_variables], apply, len(norms))


def haiku_network(tokens: Array, dtype: str, drop: Callable[[Array], Array] = lambda y: y) -> Array:
    norm = functools.partial(hk.LayerNorm, -1, create_scale=True, create_offset=True)
    initial = hk.initializers.VarianceScaling()
    h = hk.Embed(VOCABULARY, WIDTH)(tokens).astype(dtype)
    for _ in range(LAYERS):
        y = norm()(h)
        h += drop(hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=initial)(y, y, y))
        h += drop(hk.Linear(WIDTH)(jax.nn.gelu(hk.Linear(4 * WIDTH)(norm()(h)))))
    return norm()(h)


def haiku(dtype: str) -> Model:
    model = hk.without_apply_rng(hk.transform(functools.partial(haiku_network, dtype=dtype)))

    def apply(params: object, tokens: Array, wrap: Wrap) -> Array:
        with hk.intercept_methods(_interceptor(wrap)):
            return model.apply(params, tokens)

    return Model(model.init(jax.random.key(0), jnp.zeros((1, 1), int)), apply, 2 * LAYERS + 1)


class NnxLayer(nnx.Module):
    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        settings = {"dtype": dtype, "rngs": rngs}
        self.first, self.second = (nnx.LayerNorm(WIDTH, **settings) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **settings)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **settings)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **settings)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, h: Array, wrap: Wrap) -> Array:
        h = wrap(lambda x: self.first(x))(h + self.dropout(self.attention(h)))
        return wrap(lambda x: self.second(x))(h + self.dropout(self.down(nnx.gelu(self.up(h)))))


class NnxModel(nnx.Module):
    """Post-norm, with dropout."""

    def __init__(self, dtype: str, layer: type[nnx.Module] = NnxLayer) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.layers = nnx.List(layer(dtype, rngs) for _ in range(LAYERS))

    def __call__(self, tokens: Array, wrap: Wrap = unwrapped) -> Array:
        return functools.reduce(lambda h, layer: layer(h, wrap), self.layers, self.embed(tokens))


def of_nnx(dtype: str) -> Model:
    structure, params, rest = nnx.split(NnxModel(dtype), nnx.Param, ...)

    def apply(params: object, tokens: Array, wrap: Wrap) -> Array:
        return nnx.merge(structure, params, rest, copy=True)(tokens, wrap)

    return Model(params, apply, 2 * LAYERS)


def equinox_layers(dtype: str) -> tuple[Array, list[tuple[eqx.Module, ...]]]:
    """The embedding, and each layer's parts."""
    keys = iter(jax.random.split(jax.random.key(0), 2 * LAYERS + 1))
    layers = [
        (
            eqx.nn.LayerNorm(WIDTH, dtype=dtype),
            eqx.nn.MultiheadAttention(HEADS, WIDTH, dtype=dtype, key=next(keys)),
            eqx.nn.RMSNorm(WIDTH, use_bias=False, dtype=dtype),
            eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, dtype=dtype, key=next(keys)),
        )
        for _ in range(LAYERS)
    ]
    return jax.random.normal(next(keys), (VOCABULARY, WIDTH), dtype), layers


def equinox(dtype: str) -> Model:
    params, static = eqx.partition(equinox_layers(dtype), eqx.is_array)

    def apply(params: object, tokens: Array, wrap: Wrap) -> Array:
        embedding, layers = eqx.combine(params, static)

        def one_example(h: Array) -> Array:
            for first, attention, second, mlp in layers:
                y = wrap(jax.vmap(first))(h)
                h += attention(y, y, y)
                h += jax.vmap(mlp)(wrap(jax.vmap(second))(h))
            return h

        return jax.vmap(one_example)(embedding[tokens])

    return Model(params, apply, 2 * LAYERS)


MODELS = {
    "transformers' BERT": bert,
    "transformers' Llama": llama,
    "keras-hub's Gemma": gemma,
    "Haiku": haiku,
    "nnx": of_nnx,
    "Equinox": equinox,
}
