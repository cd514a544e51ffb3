"""DeepNorm as a `flax.linen` module."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm import _api, _checks, _layers

__all__ = ["DeepNorm"]


class DeepNorm(nn.Module):
    """`LayerNorm(alpha*x + gx)` over the last axis, called as `DeepNorm(alpha=...)(x, gx)`.

    The fields are `nn.LayerNorm`'s and `deep_norm`'s. The parameters are `scale` and `bias`, so a
    LayerNorm's checkpoint loads unchanged. The output has x's dtype unless `dtype` is given.

    `use_branch_bias` adds the parameter `branch_bias`, in place of the last Dense's own. It starts
    at zero, or from `branch_bias_init`, which can also give it partitioning names. With a
    `dropout_rate`, `deterministic`, `rng_collection` and `rng` are as in `nn.Dropout`.

    With `norm="rms"` and `use_bias=False`, an RMSNorm's checkpoint loads. With
    `zero_centered_gamma`, the default scale starts at 0. With `return_sum`, the call returns
    `(y, h)`, and h has x's dtype whatever `dtype` is.
    """

    alpha: ArrayLike
    epsilon: float = 1e-6
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: nn.initializers.Initializer = nn.initializers.zeros
    scale_init: nn.initializers.Initializer = _layers.unit_scale
    implementation: _api.Implementation | None = None
    save: _api.Save = "inputs"
    forward_mode: bool = False
    use_branch_bias: bool = False
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    norm: _api.Norm = "layer"
    zero_centered_gamma: bool = False
    return_sum: bool = False
    branch_bias_init: nn.initializers.Initializer | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        gx: ArrayLike,
        deterministic: bool | None = None,
        rng: Array | None = None,
        branch_scale: ArrayLike | None = None,
    ) -> Array | tuple[Array, Array]:
        features = _checks.feature_shape(_checks.arrays(x=x))
        _layers.check_switch("deterministic", self.deterministic, deterministic)
        scale = bias = branch_bias = None
        if _checks.flag("use_scale", self.use_scale):
            centered = _checks.flag("zero_centered_gamma", self.zero_centered_gamma)
            scale_init = _layers.scale_initializer(self.scale_init, centered)
            if self.save == "output" and self.is_initializing():
                _layers.check_initial_scale(
                    lambda: scale_init(jax.random.key(0), features, self.param_dtype),
                    centered,
                    "scale_init",
                )
            scale = self.param("scale", scale_init, features, self.param_dtype)
        if _checks.flag("use_bias", self.use_bias):
            bias = self.param("bias", self.bias_init, features, self.param_dtype)
        if _checks.flag("use_branch_bias", self.use_branch_bias):
            init = self.branch_bias_init or nn.initializers.zeros
            branch_bias = self.param("branch_bias", init, features, self.param_dtype)
        dropout = _layers.dropout(
            self.dropout_rate,
            lambda: nn.merge_param("deterministic", self.deterministic, deterministic),
            lambda: self.make_rng(self.rng_collection) if rng is None else rng,
        )
        parameters = _layers.Parameters(features, self.alpha, scale, bias, branch_bias)
        return _layers.apply(
            self, x, gx, parameters, branch_scale, dropout, self.epsilon, self.dtype
        )
