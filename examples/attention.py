"""Self-attention that can leave its last bias to the residual connection."""

import flax.linen as nn
from jax import Array


class Attention(nn.Module):
    """`nn.MultiHeadAttention`, with a switch for the output projection's bias alone.

    Flax's own `use_bias=False` would also drop the biases of query, key and value.
    """

    heads: int
    use_out_bias: bool
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        width, init = x.shape[-1], {"kernel_init": self.kernel_init}
        query, key, value = (
            nn.DenseGeneral((self.heads, width // self.heads), **init, name=name)(x)
            for name in ("query", "key", "value")
        )
        out = nn.DenseGeneral(width, (-2, -1), use_bias=self.use_out_bias, **init, name="out")
        return out(nn.dot_product_attention(query, key, value, mask=mask))
