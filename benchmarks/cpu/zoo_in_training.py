"""Small Transformers with dropout on their branches, as `zoo.py` has them without."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.cpu import zoo  # isort: skip. It chooses Keras's backend.

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras_hub
import transformers
from flax import nnx
from jax import Array

from benchmarks.cpu.zoo import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH
from jax_deepnorm.nnx import DeepNorm

RATE = 0.1

Apply = Callable[[object, Array, Array], Array]  # From the parameters, the tokens and a key.


class Model(NamedTuple):
    params: object
    apply: Apply
    by_hand: "Model | None" = None  # The same, rewritten for `deep_norm`.


def _of_transformers(kind: type, config: object, dtype: str) -> Model:
    model = kind(config, dtype=jnp.dtype(dtype))

    def apply(params: object, tokens: Array, key: Array) -> Array:
        mode = {"train": True} if "OPT" not in kind.__name__ else {"deterministic": False}
        return model(tokens, params=params, dropout_rng=key, **mode).last_hidden_state

    return Model(model.params, apply)


def bert(dtype: str) -> Model:
    config = transformers.BertConfig(**zoo.SIZES, intermediate_size=4 * WIDTH)
    return _of_transformers(transformers.FlaxBertModel, config, dtype)


def gpt2(dtype: str) -> Model:
    config = transformers.GPT2Config(VOCABULARY, LENGTH, WIDTH, LAYERS, HEADS)
    return _of_transformers(transformers.FlaxGPT2Model, config, dtype)


def opt(dtype: str) -> Model:
    config = transformers.OPTConfig(**zoo.SIZES, ffn_dim=4 * WIDTH)
    return _of_transformers(transformers.FlaxOPTModel, config, dtype)


def roberta(dtype: str) -> Model:
    model = keras_hub.models.RobertaBackbone(
        VOCABULARY, LAYERS, HEADS, WIDTH, 4 * WIDTH, RATE, LENGTH, dtype=dtype
    )

    def apply(params: object, tokens: Array, key: Array) -> Array:
        seeds = jax.random.key_data(jax.random.split(key, len(model.non_trainable_variables)))
        inputs = {"token_ids": tokens, "padding_mask": jnp.ones_like(tokens)}
        return model.stateless_call(params, list(seeds), inputs, training=True)[0]

    return Model([variable.value for variable in model.trainable_variables], apply)


def haiku(dtype: str) -> Model:
    def drop(y: Array) -> Array:
        return hk.dropout(hk.next_rng_key(), RATE, y)

    model = hk.transform(functools.partial(zoo.haiku_network, dtype=dtype, drop=drop))
    params = model.init(jax.random.key(0), jnp.zeros((1, 1), int))
    return Model(params, lambda params, tokens, key: model.apply(params, key, tokens))


def equinox(dtype: str) -> Model:
    params, static = eqx.partition(zoo.equinox_layers(dtype), eqx.is_array)
    dropout = eqx.nn.Dropout(RATE)

    def apply(params: object, tokens: Array, key: Array) -> Array:
        embedding, layers = eqx.combine(params, static)

        def one_example(h: Array, key: Array) -> Array:
            keys = iter(jax.random.split(key, 2 * LAYERS))
            for first, attention, second, mlp in layers:
                h = jax.vmap(first)(h + dropout(attention(h, h, h), key=next(keys)))
                h = jax.vmap(second)(h + dropout(jax.vmap(mlp)(h), key=next(keys)))
            return h

        return jax.vmap(one_example)(embedding[tokens], jax.random.split(key, len(tokens)))

    return Model(params, apply)


class _LayerByHand(nnx.Module):
    """`zoo.NnxLayer`, with each sublayer's last bias and its dropout moved into `DeepNorm`."""

    def __init__(self, dtype: str, rngs: nnx.Rngs) -> None:
        settings = {"dtype": dtype, "rngs": rngs}
        block = {"alpha": 1, "use_branch_bias": True, "dropout_rate": RATE}
        self.first, self.second = (DeepNorm(WIDTH, **block, **settings) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **settings)
        self.attention.out.bias = None
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **settings)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, **settings)

    def __call__(self, h: Array, _: zoo.Wrap) -> Array:
        h = self.first(h, self.attention(h))
        return self.second(h, self.down(nnx.gelu(self.up(h))))


def of_nnx(dtype: str) -> Model:
    def made_of(layer: type[nnx.Module]) -> Model:
        structure, params, rest = nnx.split(zoo.NnxModel(dtype, layer), nnx.Param, ...)

        def apply(params: object, tokens: Array, key: Array) -> Array:
            model = nnx.merge(structure, params, rest, copy=True)
            nnx.reseed(model, default=key)
            return model(tokens)

        return Model(params, apply)

    return made_of(zoo.NnxLayer)._replace(by_hand=made_of(_LayerByHand))


MODELS = {
    "transformers' BERT, post-norm": bert,
    "transformers' GPT-2, pre-norm": gpt2,
    "transformers' OPT, pre-norm": opt,
    "keras-hub's RoBERTa, post-norm": roberta,
    "Haiku, pre-norm": haiku,
    "Equinox, post-norm": equinox,
    "nnx, post-norm": of_nnx,
}
