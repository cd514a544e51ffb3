"""DeepNorm as a `flax.linen` module, and replacements for linen's own norms."""

from __future__ import annotations

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._api import Implementation, Norm, Save
from jax_deepnorm._call import checks, shapes
from jax_deepnorm._layers import drop_in, residual, unit_scale

__all__ = ["DeepNorm", "LayerNorm", "RMSNorm"]

_FlaxLayerNorm, _FlaxRMSNorm = nn.LayerNorm, nn.RMSNorm


class DeepNorm(nn.Module):
    """`deep_norm` over the last axis, in place of a Dropout, the residual sum and a LayerNorm.

    The parameters are `scale` and `bias`, so a LayerNorm's checkpoint loads if you give this layer
    the old one's name, such as `name="LayerNorm_0"`. With `zero_centered_gamma`, the default scale
    starts at 0.

    Beside the fields below, it has `nn.LayerNorm`'s `epsilon`, `param_dtype`, `use_bias`,
    `use_scale`, `bias_init` and `scale_init`, and `deep_norm`'s `norm`, `zero_centered_gamma`,
    `return_sum`, `implementation`, `save` and `forward_mode`, all with the same defaults.

    Attributes:
        alpha: Required: a number, or an array, which may be a parameter of your own.
        dtype: y's dtype. `None` means x's, where `nn.LayerNorm` would promote bfloat16 to float32
            and so break a `scan` carry. The inputs are never narrowed, and h has x's dtype.
        use_branch_bias: Adds the parameter `branch_bias`, in place of the last Dense's own.
        branch_bias_init: Its initializer, which is zeros by default. To shard it, wrap one in
            `nn.with_partitioning`.
        dropout_rate: At 0, the default, the layer needs no key.
        deterministic: True turns dropout off. Give it either here or to the call.
        rng_collection: The stream that dropout's keys come from, "dropout" by default.
    """

    alpha: ArrayLike
    epsilon: float = 1e-6
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: nn.initializers.Initializer = nn.initializers.zeros
    scale_init: nn.initializers.Initializer = unit_scale
    implementation: Implementation | None = None
    save: Save = "inputs"
    forward_mode: bool = False
    use_branch_bias: bool = False
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    norm: Norm = "layer"
    zero_centered_gamma: bool = False
    return_sum: bool = False
    branch_bias_init: nn.initializers.Initializer | None = None

    @nn.compact
    @checks.needs_gx(2)
    def __call__(
        self,
        x: ArrayLike,
        gx: ArrayLike,
        deterministic: bool | None = None,
        rng: Array | None = None,
        branch_scale: ArrayLike | None = None,
    ) -> Array | tuple[Array, Array]:
        """y, or `(y, h)` with `return_sum`. `rng` is a key to use in place of the stream's.

        `nn.vmap` maps only positional arguments, and `nn.remat` can mark only those as static. For
        example, with `nn.remat(DeepNorm, static_argnums=3)`, pass `deterministic` by position.
        """
        features = shapes.feature_shape(checks.arrays(x=x))
        residual.check_switch("deterministic", self.deterministic, deterministic)
        scale = bias = branch_bias = None
        if checks.flag("use_scale", self.use_scale):
            centered = checks.flag("zero_centered_gamma", self.zero_centered_gamma)
            scale_init = residual.scale_initializer(self.scale_init, centered)
            if self.save == "output" and self.is_initializing():
                residual.check_initial_scale(
                    lambda: scale_init(jax.random.key(0), features, self.param_dtype),
                    centered,
                    "scale_init",
                )
            scale = self.param("scale", scale_init, features, self.param_dtype)
        if checks.flag("use_bias", self.use_bias):
            bias = self.param("bias", self.bias_init, features, self.param_dtype)
        if checks.flag("use_branch_bias", self.use_branch_bias):
            init = self.branch_bias_init or nn.initializers.zeros
            branch_bias = self.param("branch_bias", init, features, self.param_dtype)
        dropout = residual.dropout(
            self.dropout_rate,
            lambda: nn.merge_param("deterministic", self.deterministic, deterministic),
            lambda: self.make_rng(self.rng_collection) if rng is None else rng,
        )
        parameters = residual.Parameters(features, self.alpha, scale, bias, branch_bias)
        return residual.apply(
            self, x, gx, parameters, branch_scale, dropout, self.epsilon, self.dtype
        )


@drop_in.follows_patches("__call__")
class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` on our kernels, with the same fields, parameters, name and output dtype."""

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _call(self, _FlaxLayerNorm, "layer", x, mask)


@drop_in.follows_patches("__call__")
class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` on our kernels, with the same fields, parameters, name and output dtype."""

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        return _call(self, _FlaxRMSNorm, "rms", x, mask)


def _call(
    layer: LayerNorm | RMSNorm,
    parent: type[nn.LayerNorm | nn.RMSNorm],
    norm: Norm,
    x: Array,
    mask: Array | None,
) -> Array:
    dtypes = layer.dtype, layer.param_dtype
    ndim = drop_in.fused_ndim(x, layer.reduction_axes, layer.epsilon, *dtypes)
    followed = drop_in.FLAX_ARGUMENTS | {"name", "parent"}
    if not ndim or mask is not None or not drop_in.sets_only(layer, parent, followed):
        # Call the parent's method without linen's wrapper. With it, interceptors and
        # `capture_intermediates` would see two calls.
        y: Array = inspect.unwrap(parent.__call__)(layer, x, mask=mask)
        return y
    shape = [x.shape[axis] for axis in drop_in.positive(layer.feature_axes, x.ndim)]

    def parameter(name: str) -> Array | None:
        if not getattr(layer, f"use_{name}"):
            return None
        values = layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        return drop_in.along(layer.feature_axes, x, values)

    parameters = parameter("scale"), parameter("bias") if norm == "layer" else None
    return drop_in.normalise(norm, x, parameters, ndim, layer.epsilon, layer.dtype)
