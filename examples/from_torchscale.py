"""torchscale's DeepNet encoder in Flax, and the conversion of its weights."""

from collections.abc import Mapping

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

from jax_deepnorm import deepnet
from jax_deepnorm.linen import DeepNorm

# Each sublayer's last bias belongs to the norm that follows it.
_MOVED = {"out_proj": "self_attn_layer_norm", "fc2": "final_layer_norm"}


class Layer(nn.Module):
    alpha: float
    heads: int
    hidden: int
    dropout_rate: float

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        def residual(name: str, x: Array, gx: Array) -> Array:
            extras = {"use_branch_bias": True, "dropout_rate": self.dropout_rate}
            norm = DeepNorm(alpha=self.alpha, epsilon=1e-5, name=name, **extras)
            return norm(x, gx, deterministic=not training)

        width = x.shape[-1]
        query, key, value = (
            nn.Dense(width, name=name)(x).reshape(*x.shape[:-1], self.heads, -1)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = residual(_MOVED["out_proj"], x, nn.Dense(width, use_bias=False, name="out_proj")(mixed))
        hidden = nn.gelu(nn.Dense(self.hidden, name="fc1")(x), approximate=False)
        return residual(_MOVED["fc2"], x, nn.Dense(width, use_bias=False, name="fc2")(hidden))


class Encoder(nn.Module):
    """The layers of `Encoder(EncoderConfig(deepnorm=True))`, from its embeddings on."""

    layers: int
    heads: int
    hidden: int
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Array, training: bool = False) -> Array:
        fields = deepnet.encoder_only(self.layers).alpha, self.heads, self.hidden, self.dropout_rate
        for index in range(self.layers):
            x = Layer(*fields, name=f"layer_{index}")(x, training)
        return x


def convert(state: Mapping[str, np.ndarray]) -> dict[str, object]:
    """From a `state_dict`, whose keys are like "layers.0.ffn.fc1.weight", to Flax's variables."""
    flat = {}
    for key in filter(lambda key: key.startswith("layers."), state):
        _, index, *_, module, kind = key.split(".")
        if kind == "weight":
            kind = "scale" if module.endswith("norm") else "kernel"
        elif module in _MOVED:
            module, kind = _MOVED[module], "branch_bias"
        flat["params", f"layer_{index}", module, kind] = state[key].T
    return unflatten_dict(flat)
