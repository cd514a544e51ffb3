"""A byte-level Flax decoder whose residual connection can be swapped, and what trains it."""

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

    @property
    def deterministic(self) -> bool:
        return not self.has_rng("dropout")

    def fused_norm(self, name: str, alpha: float, return_sum: bool = False) -> DeepNorm:
        """It adds the sublayer's last bias, and applies the dropout."""
        dropout = {"dropout_rate": self.dropout, "deterministic": self.deterministic}
        options = {"use_branch_bias": True, "save": self.save, "return_sum": return_sum}
        return DeepNorm(alpha, **dropout, **options, name=name)

    def post_norm(self, name: str, x: Array, gx: Array) -> Array:
        deep = self.residual in ("deepnorm", "flax")
        alpha = deepnet.decoder_only(self.depth).alpha if deep else 1
        if self.fused:
            return self.fused_norm(name, alpha)(x, gx)
        h = alpha * x + nn.Dropout(self.dropout, deterministic=self.deterministic)(gx)
        return nn.LayerNorm(name=name)(h) if self.residual == "flax" else h

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, None]:
        width, xavier = x.shape[-1], nn.initializers.xavier_normal()
        mask, pre_norm = nn.make_causal_mask(x[..., 0]), self.residual == "pre_ln"
        # Where a fused norm follows a sublayer, the norm adds the last bias in the sublayer's
        # place.
        attention = Attention(self.heads, not self.fused, xavier, name="attention")
        up = nn.Dense(self.ffn, kernel_init=xavier, name="up")
        down = nn.Dense(width, pre_norm or not self.fused, kernel_init=xavier, name="down")
        if pre_norm:
            gx = attention(LayerNorm(name="attention_norm")(x), mask)
            y, h = self.fused_norm("ffn_norm", alpha=1, return_sum=True)(x, gx)
            # This sum is not fused, so that one array goes from layer to layer, and not two.
            dropout = nn.Dropout(self.dropout, deterministic=self.deterministic)
            return h + dropout(down(nn.relu(up(y)))), None
        x = self.post_norm("attention_norm", x, attention(x, mask))
        return self.post_norm("ffn_norm", x, down(nn.relu(up(x)))), None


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
            x = LayerNorm(name="last_norm")(x)
        return nn.Dense(256, name="logits")(x)


def initial_params(model: Decoder, length: int, seed: int = 0) -> Any:
    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros((1, length), jnp.uint8))
    if model.residual == "post_ln":
        return params
    # As in GPT-2. Otherwise the branches of a deep stack would swamp the embeddings.
    if model.residual == "pre_ln":
        return deepnet.rescale(params, (2 * model.depth) ** -0.5, ["out/kernel", "down/kernel"])
    gain = deepnet.decoder_only(model.depth).init_gain
    return deepnet.rescale(params, gain, ["value/kernel", "out/kernel", "up/kernel", "down/kernel"])


def stack_rates(model: Decoder) -> tuple[float, float]:
    """The two factors that `optimizer` takes, by the learning-rate rule in docs/recipe.md."""
    rate = min(1, 12 / model.depth)
    return rate, rate if model.residual == "pre_ln" else rate**0.5


def optimizer(vectors: ArrayLike, matrices: ArrayLike) -> optax.GradientTransformation:
    """Adam with no warm-up, and with its own rates for the parameters inside the layers.

    `vectors` multiplies the rate of their norms and biases, and `matrices` that of their kernels.
    """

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
