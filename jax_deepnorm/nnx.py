"""DeepNorm as a `flax.nnx` module, and replacements for nnx's own norms."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._api import Implementation, Norm, Save
from jax_deepnorm._call import checks
from jax_deepnorm._layers import drop_in, residual, unit_scale

__all__ = ["DeepNorm", "LayerNorm", "RMSNorm"]

_FlaxLayerNorm, _FlaxRMSNorm = nnx.LayerNorm, nnx.RMSNorm
_OWN_ARGUMENTS = {"num_features", "promote_dtype", "rngs", "scale_metadata", "bias_metadata"}


class DeepNorm(nnx.Module):
    """`deep_norm` over the last axis, in place of a Dropout, the residual sum and a LayerNorm.

    The parameters are `scale` and `bias`, so a LayerNorm's checkpoint loads (with dropout, see
    `keep_rngs`). Arguments that are not listed are as in `deep_norm`, or else as in
    `nnx.LayerNorm`. With `zero_centered_gamma`, the default scale starts at 0.

    Args:
        alpha: A number or an array. To learn it, pass an `nnx.Param`.
        dtype: y's dtype. `None` means x's. The inputs are never narrowed, and h has x's dtype.
        use_branch_bias: Adds the parameter `branch_bias`, in place of the last Linear's own. It
            takes `bias_metadata` too.
        branch_bias_init: Its initializer, which is zeros by default. To shard it, wrap one in
            `nnx.with_partitioning`.
        dropout_rate: At 0, the layer holds no random state.
        deterministic: True turns dropout off, and `None` means training. `eval()`, `train()` and
            `nnx.view` set it.
        rng_collection: The stream that dropout's keys come from.
        keep_rngs: Whether a layer with dropout keeps a fork of that stream, or else of the default
            one. If this is False, or `rngs` has neither stream, the layer holds no random state. A
            LayerNorm's checkpoint then restores into it, and you pass `rngs` to each call.
    """

    # Defaults for a layer that was pickled without these attributes.
    branch_bias: nnx.Param[Array] | None = None
    use_branch_bias = False
    dropout_rate = 0.0
    deterministic: bool | None = None
    rng_collection = "dropout"
    rngs: nnx.RngStream | None = None
    norm: Norm = "layer"
    zero_centered_gamma = False
    return_sum = False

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
        scale_init: nnx.Initializer = unit_scale,
        implementation: Implementation | None = None,
        save: Save = "inputs",
        forward_mode: bool = False,
        use_branch_bias: bool = False,
        branch_bias_init: nnx.Initializer | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        rng_collection: str = "dropout",
        norm: Norm = "layer",
        zero_centered_gamma: bool = False,
        return_sum: bool = False,
        rngs: nnx.Rngs,
        keep_rngs: bool = True,
        bias_metadata: Mapping[str, object] = MappingProxyType({}),
        scale_metadata: Mapping[str, object] = MappingProxyType({}),
    ) -> None:
        checks.modes(norm, return_sum, save)
        residual.check_switch("deterministic", deterministic)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.use_scale = checks.flag("use_scale", use_scale)
        self.use_branch_bias = checks.flag("use_branch_bias", use_branch_bias)
        self.zero_centered_gamma = checks.flag("zero_centered_gamma", zero_centered_gamma)
        self.return_sum = checks.flag("return_sum", return_sum)
        self.forward_mode = checks.flag("forward_mode", forward_mode)
        scale_init = residual.scale_initializer(scale_init, zero_centered_gamma)
        if use_scale and save == "output":
            residual.check_initial_scale(
                lambda: scale_init(jax.random.key(0), (num_features,), param_dtype),
                zero_centered_gamma,
                "scale_init",
            )

        def parameter(values: Array, metadata: Mapping[str, object]) -> nnx.Param[Array]:
            return nnx.Param(values, **metadata)  # type: ignore[arg-type]

        def drawn(init: nnx.Initializer, metadata: Mapping[str, object]) -> nnx.Param[Array]:
            return parameter(init(rngs.params(), (num_features,), param_dtype), metadata)

        self.scale = nnx.data(drawn(scale_init, scale_metadata) if use_scale else None)
        self.bias = nnx.data(drawn(bias_init, bias_metadata) if use_bias else None)
        if use_branch_bias and branch_bias_init:
            self.branch_bias = drawn(branch_bias_init, bias_metadata)
        elif use_branch_bias:
            # Draws no key, so that later layers get the same keys as they would after a LayerNorm.
            self.branch_bias = parameter(jnp.zeros(num_features, param_dtype), bias_metadata)
        rate, keep = (
            checks.rate("dropout_rate", dropout_rate),
            checks.flag("keep_rngs", keep_rngs),
        )
        if rate and keep and (rng_collection in rngs or "default" in rngs):
            self.rngs = rngs[rng_collection].fork()
        self.num_features = num_features
        self.alpha = cast(ArrayLike, alpha)  # A Variable converts itself.
        self.epsilon = epsilon
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.implementation = implementation
        self.save = save
        self.dropout_rate = dropout_rate
        self.deterministic = None if deterministic is None else bool(deterministic)
        self.rng_collection = rng_collection
        self.norm = norm

    @checks.needs_gx(2)
    def __call__(
        self,
        x: ArrayLike,
        gx: ArrayLike,
        *,
        branch_scale: ArrayLike | nnx.Variable[Array] | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array | tuple[Array, Array]:
        """y, or `(y, h)` with `return_sum`. `deterministic` and `rngs` override the layer's."""
        residual.check_switch("deterministic", self.deterministic, deterministic)
        values = (None if p is None else p[...] for p in (self.scale, self.bias, self.branch_bias))
        dropout = residual.dropout(
            self.dropout_rate,
            lambda: bool(self.deterministic if deterministic is None else deterministic),
            lambda: self._draw_key(self.rngs if rngs is None else rngs),
        )
        scaled_by = cast(ArrayLike | None, branch_scale)
        parameters = residual.Parameters((self.num_features,), self.alpha, *values)
        return residual.apply(self, x, gx, parameters, scaled_by, dropout, self.epsilon, self.dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`. Flax parses the Args section below, and needs its indent of two spaces.

        Args:
          deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _draw_key(self, rngs: nnx.Rngs | nnx.RngStream | Array | None) -> Array:
        if rngs is None:
            raise ValueError(
                "this layer has dropout but no random state, so pass rngs to its call. To turn "
                "dropout off, pass deterministic=True."
            )
        stream = rngs[self.rng_collection] if isinstance(rngs, nnx.Rngs) else rngs
        return stream() if isinstance(stream, nnx.RngStream) else stream


@drop_in.follows_patches("__call__")
class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` on our kernels, with the same arguments, state and output dtype.

    Like its parent, it rounds x and the parameters to `dtype` first. So does `RMSNorm`.
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        y = _fused(self, _FlaxLayerNorm, "layer", x, mask, self.scale, self.bias)
        return super().__call__(x, mask=mask) if y is None else y


@drop_in.follows_patches("__call__")
class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` on our kernels, with the same arguments, state and output dtype."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        y = _fused(self, _FlaxRMSNorm, "rms", x, mask, self.scale)
        return super().__call__(x, mask=mask) if y is None else y


def _fused(
    layer: LayerNorm | RMSNorm,
    parent: type[nnx.Module],
    norm: Norm,
    x: Array,
    mask: Array | None,
    *variables: nnx.Param[Array] | None,
) -> Array | None:
    followed = drop_in.FLAX_ARGUMENTS | _OWN_ARGUMENTS
    if mask is not None or not drop_in.sets_only(layer, parent, followed):
        return None
    arrays = (x, *(None if variable is None else variable[...] for variable in variables))
    x, *values = cast(tuple[Array, ...], layer.promote_dtype(arrays, dtype=layer.dtype))
    ndim = drop_in.fused_ndim(x, layer.reduction_axes, layer.epsilon, layer.dtype, *values)
    if not ndim:
        return None
    parameters = [drop_in.along(layer.feature_axes, x, each) for each in values]
    return drop_in.normalise(norm, x, parameters, ndim, layer.epsilon, layer.dtype)
