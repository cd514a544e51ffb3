"""DeepNorm as a `flax.nnx` module."""

from typing import cast

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm import _api, _checks, _layers

__all__ = ["DeepNorm"]


class DeepNorm(nnx.Module):
    """`LayerNorm(alpha*x + gx)` over the last axis, called as `layer(x, gx)`.

    The arguments are `nnx.LayerNorm`'s and `deep_norm`'s. The parameters are `scale` and `bias`, so
    a LayerNorm's checkpoint loads unchanged. The output has x's dtype unless `dtype` is given.
    To learn alpha, pass an `nnx.Param`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        alpha: ArrayLike | nnx.Variable[Array],
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        scale_init: nnx.Initializer = nnx.initializers.ones,
        implementation: _api.Implementation | None = None,
        save: _api.Save = "inputs",
        forward_mode: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        _checks.save(save, forward_mode)
        if use_scale and save == "output":
            _layers.check_initial_scale(scale_init, num_features, param_dtype)

        def parameter(initializer: nnx.Initializer) -> nnx.Param[Array]:
            return nnx.Param(initializer(rngs.params(), (num_features,), param_dtype))

        self.scale = nnx.data(parameter(scale_init) if use_scale else None)
        self.bias = nnx.data(parameter(bias_init) if use_bias else None)
        self.num_features = num_features
        self.alpha = cast(ArrayLike, alpha)  # A Variable converts itself.
        self.epsilon = epsilon
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.use_bias = use_bias
        self.use_scale = use_scale
        self.implementation = implementation
        self.save = save
        self.forward_mode = forward_mode

    def __call__(self, x: ArrayLike, gx: ArrayLike) -> Array:
        if (shape := _checks.array("x", x).shape)[-1:] != (self.num_features,):
            raise ValueError(
                f"x's last axis must match num_features={self.num_features}, got shape {shape}."
            )
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        return _layers.apply(self, x, gx, scale, bias)
