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
from jax.typing import ArrayLike

from examples.attention import Attention
from jax_deepnorm import deepnet
from jax_deepnorm.linen import DeepNorm, LayerNorm

# The first three run on our kernels. "flax" is DeepNorm too, computed by Flax's LayerNorm, and
# "none" has no normalisation at all.
Residual = Literal["deepnorm", "post_ln", "pre_ln", "flax", "none"]

# The next sublayer's input and then, only in a pre-norm model, the stream beside it.
State = tuple[Array, ...]


class Layer(nn.Module):
    depth: int
    ffn: int
    heads: int
    residual: Residual
    save: Literal["inputs", "output"]
    dropout: float

    @property
    def fused(self) -> bool:
        return self.residual not in ("flax", "none")

    def connect(self, name: str, state: State, sublayer: Callable[[Array], Array]) -> State:
        x, gx, deterministic = state[-1], sublayer(state[0]), not self.has_rng("dropout")
        deep, pre_norm = self.residual in ("deepnorm", "flax"), self.residual == "pre_ln"
        alpha = deepnet.decoder_only(self.depth).alpha if deep else 1
        if self.fused:
            block = {"use_branch_bias": True, "dropout_rate": self.dropout, "save": self.save}
            norm = DeepNorm(alpha, **block, return_sum=pre_norm, name=name)
            outputs = norm(x, gx, deterministic=deterministic)
            return outputs if pre_norm else (outputs,)
        h = alpha * x + nn.Dropout(self.dropout, deterministic=deterministic)(gx)
        return (nn.LayerNorm(name=name)(h) if self.residual == "flax" else h,)

    @nn.compact
    def __call__(self, state: State) -> tuple[State, None]:
        width, xavier = state[0].shape[-1], nn.initializers.xavier_normal()
        mask = nn.make_causal_mask(state[0][..., 0])
        own_bias = not self.fused  # DeepNorm adds each sublayer's last bias for it.
        attention = Attention(self.heads, own_bias, xavier, name="attention")
        up = nn.Dense(self.ffn, kernel_init=xavier, name="up")
        down = nn.Dense(width, own_bias, kernel_init=xavier, name="down")
        state = self.connect("attention_norm", state, lambda x: attention(x, mask))
        return self.connect("ffn_norm", state, lambda x: down(nn.relu(up(x)))), None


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
        # In a pre-norm model, each call normalises for the next sublayer, so the first has its own.
        state = (LayerNorm(name="first_norm")(x), x) if self.residual == "pre_ln" else (x,)
        state, _ = stack(*fields, name="layers")(state)
        return nn.Dense(256, name="logits")(state[0])


def initial_params(model: Decoder, length: int, seed: int = 0) -> Any:
    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, length), jnp.uint8))
    if model.residual == "post_ln":
        return params
    if model.residual == "pre_ln":  # As in GPT-2, or a deep stack would drown the embeddings.
        return deepnet.rescale(params, (2 * model.depth) ** -0.5, ["out/kernel", "down/kernel"])
    gain = deepnet.decoder_only(model.depth).init_gain
    return deepnet.rescale(params, gain, ["value/kernel", "out/kernel", "up/kernel", "down/kernel"])


def stack_rates(model: Decoder) -> tuple[float, float]:
    """For `optimizer`, by the rule of docs/recipe.md."""
    rate = min(1, 12 / model.depth)
    return rate, rate if model.residual == "pre_ln" else rate**0.5


def optimizer(vectors: ArrayLike, matrices: ArrayLike) -> optax.GradientTransformation:
    """Adam with no warm-up. Its rate is multiplied by these for the layers' own parameters."""

    def slower(updates: optax.Updates, _: optax.Params | None) -> optax.Updates:
        updates = deepnet.rescale(updates, vectors, "layers/.*(scale|bias)")
        return deepnet.rescale(updates, matrices, "layers/.*kernel")

    return optax.chain(optax.adam(3e-3, b2=0.98), optax.stateless(slower))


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
