"""A byte-level Flax decoder whose residual connection can be swapped, and what trains it."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from examples.attention import Attention
from jax_deepnorm import deepnet
from jax_deepnorm.linen import DeepNorm

# "flax" is DeepNorm too, computed by Flax's LayerNorm. "none" has no normalisation at all.
Residual = Literal["deepnorm", "flax", "post_ln", "pre_ln", "none"]


class Layer(nn.Module):
    depth: int
    ffn: int
    heads: int
    residual: Residual
    save: Literal["inputs", "output"]
    dropout: float

    def connect(self, name: str, x: Array, sublayer: Callable[[Array], Array]) -> Array:
        alpha, deterministic = deepnet.decoder_only(self.depth).alpha, not self.has_rng("dropout")
        if self.residual == "deepnorm":
            block = {"use_branch_bias": True, "dropout_rate": self.dropout, "save": self.save}
            return DeepNorm(alpha, **block, name=name)(x, sublayer(x), deterministic=deterministic)
        drop = nn.Dropout(self.dropout, deterministic=deterministic)
        match self.residual:
            case "flax":
                return nn.LayerNorm(name=name)(alpha * x + drop(sublayer(x)))
            case "post_ln":
                return nn.LayerNorm(name=name)(x + drop(sublayer(x)))
            case "pre_ln":
                return x + drop(sublayer(nn.LayerNorm(name=name)(x)))
            case "none":
                return x + drop(sublayer(x))

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, None]:
        width, xavier = x.shape[-1], nn.initializers.xavier_normal()
        mask = nn.make_causal_mask(x[..., 0])
        own_bias = self.residual != "deepnorm"  # DeepNorm adds each sublayer's last bias for it.
        attention = Attention(self.heads, own_bias, xavier, name="attention")
        up = nn.Dense(self.ffn, kernel_init=xavier, name="up")
        down = nn.Dense(width, own_bias, kernel_init=xavier, name="down")
        x = self.connect("attention_norm", x, lambda x: attention(x, mask))
        return self.connect("ffn_norm", x, lambda x: down(nn.relu(up(x)))), None


class Decoder(nn.Module):
    depth: int = 48
    width: int = 32
    ffn: int = 64
    heads: int = 2
    residual: Residual = "deepnorm"
    save: Literal["inputs", "output"] = "inputs"
    dropout: float = 0.0  # After each sublayer, if `apply` is given a "dropout" key.

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        normal = nn.initializers.normal(1.0)
        x = nn.Embed(256, self.width, embedding_init=normal, name="embedding")(tokens)
        x += self.param("positions", normal, (tokens.shape[-1], self.width))
        split = {"params": True, "dropout": True}
        stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs=split, length=self.depth)
        fields = self.depth, self.ffn, self.heads, self.residual, self.save, self.dropout
        x, _ = stack(*fields, name="layers")(x)
        if self.residual == "pre_ln":
            x = nn.LayerNorm(name="final_norm")(x)
        return nn.Dense(256, name="logits")(x)


def initial_params(model: Decoder, length: int, seed: int = 0) -> Any:
    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, length), jnp.uint8))
    if model.residual in ("post_ln", "pre_ln"):
        return params
    gain = deepnet.decoder_only(model.depth).init_gain
    return deepnet.rescale(params, gain, ["(value|out)/kernel", "(up|down)/kernel"])


def loss(model: Decoder, params: Any, batch: Array, key: Array | None = None) -> Array:
    """In nats for each byte. A row of `batch` is the inputs, and one more byte to predict."""
    batch = batch.astype(jnp.int32)
    logits = model.apply(params, batch[:, :-1], rngs={} if key is None else {"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def training_step(model: Decoder, optimizer: optax.GradientTransformation) -> Any:
    """A jitted (params, optimizer state, batch, dropout key) -> (params, state, loss)."""

    def step(
        params: Any, state: Any, batch: Array, key: Array | None = None
    ) -> tuple[Any, Any, Array]:
        value, gradients = jax.value_and_grad(loss, 1)(model, params, batch, key)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return jax.jit(step, donate_argnums=(0, 1))


def python_manual() -> bytes:
    """The text behind Python's own `help()`."""
    return "\n".join(topics.values()).encode()


def sample(text: bytes, rng: np.random.Generator, size: int, length: int) -> np.ndarray:
    starts = rng.integers(len(text) - length, size=(size, 1))
    return np.frombuffer(text, np.uint8)[starts + np.arange(length + 1)]


def unigram_entropy(text: bytes) -> float:
    """The loss of a model that has learnt only how common each byte is."""
    frequencies = np.unique(np.frombuffer(text, np.uint8), return_counts=True)[1] / len(text)
    return float((frequencies * np.log(1 / frequencies)).sum())
