"""DeepNorm as an Equinox module, and replacements for Equinox's own norms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm._api import Implementation, Norm, Save
from jax_deepnorm._call import checks
from jax_deepnorm._layers import drop_in, residual

__all__ = ["DeepNorm", "LayerNorm", "RMSNorm"]

_EquinoxLayerNorm, _EquinoxRMSNorm = eqx.nn.LayerNorm, eqx.nn.RMSNorm
_NO_STATE = object()


class DeepNorm(eqx.Module):
    """`deep_norm` in place of a Dropout, the residual sum and a LayerNorm.

    By default the only leaves are `weight` and `bias`, so a file saved from a LayerNorm loads into
    it. So does an RMSNorm's, with `norm="rms"` and the same `use_bias`. Arguments that are not
    listed are as in `deep_norm`, or else as in `eqx.nn.LayerNorm`. With `zero_centered_gamma`, the
    weight starts at 0.

    Args:
        shape: That of x's last axes, which are normalised.
        dtype: That of the parameters.
        alpha: A number is static, and an array becomes the leaf `learned_alpha`.
        use_branch_bias: Adds the leaf `branch_bias`, which starts at zero, in place of the last
            Linear's own.
        dropout_rate: Above 0, the layer holds an `eqx.nn.Dropout` called `dropout`, which adds
            leaves. Its rate must stay a Python number, as `eqx.filter_jit` leaves it.
        inference: True turns dropout off. `eqx.nn.inference_mode` sets it.
        forward_mode: On by default here, because it makes a `vmap` over tokens about as quick as
            one call on the batch.
        output_dtype: y's dtype, which is `deep_norm`'s `dtype`. `None` means x's, which h always
            has.
    """

    weight: Array | None
    bias: Array | None
    branch_bias: Array | None
    learned_alpha: Array | None
    dropout: eqx.nn.Dropout | None  # Holds the rate and the flag that `inference_mode` sets.
    shape: tuple[int, ...] = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    use_weight: bool = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True)
    fixed_alpha: float | None = eqx.field(static=True)
    norm: Norm = eqx.field(static=True)
    zero_centered_gamma: bool = eqx.field(static=True)
    return_sum: bool = eqx.field(static=True)
    implementation: Implementation | None = eqx.field(static=True)
    save: Save = eqx.field(static=True)
    forward_mode: bool = eqx.field(static=True)
    output_dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(
        self,
        shape: int | Sequence[int],
        eps: float = 1e-5,
        use_weight: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        *,
        alpha: ArrayLike,
        use_branch_bias: bool = False,
        dropout_rate: float = 0.0,
        inference: bool = False,
        norm: Norm = "layer",
        zero_centered_gamma: bool = False,
        return_sum: bool = False,
        implementation: Implementation | None = None,
        save: Save = "inputs",
        forward_mode: bool = True,
        output_dtype: DTypeLike | None = None,
    ) -> None:
        checks.modes(norm, return_sum, save)
        self.use_weight = checks.flag("use_weight", use_weight)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.zero_centered_gamma = checks.flag("zero_centered_gamma", zero_centered_gamma)
        self.return_sum = checks.flag("return_sum", return_sum)
        self.forward_mode = checks.flag("forward_mode", forward_mode)
        use_branch_bias = checks.flag("use_branch_bias", use_branch_bias)
        inference = checks.flag("inference", inference)
        self.shape = tuple(map(int, np.ravel(shape)))
        unit = jnp.zeros if zero_centered_gamma else jnp.ones
        self.weight = unit(shape, dtype) if use_weight else None
        self.bias = jnp.zeros(shape, dtype) if use_bias else None
        self.branch_bias = jnp.zeros(shape, dtype) if use_branch_bias else None
        if not getattr(alpha, "shape", ()):
            alpha = checks.scalar_factor("alpha", alpha, np.dtype(np.float64))
        self.fixed_alpha = alpha if isinstance(alpha, float) else None
        self.learned_alpha = None if isinstance(alpha, float) else checks.array("alpha", alpha)
        rate = checks.rate("dropout_rate", dropout_rate)
        self.dropout = eqx.nn.Dropout(rate, inference) if rate else None
        self.eps = eps
        self.norm = norm
        self.implementation = implementation
        self.save = save
        if output_dtype is not None:
            output_dtype = checks.output_dtype("output_dtype", output_dtype)
        self.output_dtype = output_dtype

    def __setstate__(self, state: Mapping[str, object]) -> None:
        """A pickle may be older than `output_dtype`."""
        vars(self).update({"output_dtype": None, **state})

    @checks.needs_gx(2)
    def __call__(
        self,
        x: ArrayLike,
        gx: ArrayLike,
        key: Array | None = None,
        inference: bool | None = None,
        *,
        branch_scale: ArrayLike | None = None,
    ) -> Array | tuple[Array, Array]:
        """y, or `(y, h)` with `return_sum`. `key` and `inference` are as in `eqx.nn.Dropout`.

        x may have leading axes too. One key then gives each of its rows a different mask.
        """
        dropout = self.dropout if self.dropout and not inference else eqx.nn.Dropout(0.0)
        residual.check_switch("inference", inference, dropout.inference)
        if isinstance(dropout.p, jax.core.Tracer):
            raise TypeError(
                "the dropout rate must be known at trace time, and this layer's is traced. "
                "Use eqx.filter_jit in place of jax.jit, and likewise for other transforms."
            )
        alpha = self.fixed_alpha if self.learned_alpha is None else self.learned_alpha
        assert alpha is not None
        rate_and_key = residual.dropout(
            dropout.p,
            lambda: dropout.inference if inference is None else inference,
            lambda: _required(key),
        )
        parameters = residual.Parameters(
            self.shape, alpha, self.weight, self.bias, self.branch_bias
        )
        return residual.apply(
            self, x, gx, parameters, branch_scale, rate_and_key, self.eps, self.output_dtype
        )


def _required(key: Array | None) -> Array:
    if key is None:
        raise ValueError(
            "this layer has dropout, so its call needs a key. To turn dropout off, pass "
            "inference=True, or use eqx.nn.inference_mode."
        )
    return key


@drop_in.follows_patches("__call__")
class LayerNorm(eqx.nn.LayerNorm):
    """`eqx.nn.LayerNorm` on our kernels, with the same arguments, leaves and output dtype."""

    def __call__(  # type: ignore[override]
        self, x: Array, state: object = _NO_STATE, *, key: Array | None = None
    ) -> Array | tuple[Array, object]:
        return _call(self, _EquinoxLayerNorm, "layer", x, state)


@drop_in.follows_patches("__call__")
class RMSNorm(eqx.nn.RMSNorm):
    """`eqx.nn.RMSNorm` on our kernels, with the same arguments, leaves and output dtype."""

    def __call__(  # type: ignore[override]
        self, x: Array, state: object = _NO_STATE, *, key: Array | None = None
    ) -> Array | tuple[Array, object]:
        return _call(self, _EquinoxRMSNorm, "rms", x, state)


def _call(
    layer: LayerNorm | RMSNorm,
    parent: type[eqx.nn.LayerNorm | eqx.nn.RMSNorm],
    norm: Norm,
    x: Array,
    state: object,
) -> Array | tuple[Array, object]:
    parameters = layer.weight if layer.use_weight else None, layer.bias if layer.use_bias else None
    ndim = drop_in.fused_ndim(x, range(len(layer.shape)), layer.eps)
    followed = "shape", "eps", "use_weight", "use_bias", "dtype", "elementwise_affine"
    if ndim and x.shape == layer.shape and drop_in.sets_only(layer, parent, followed):
        cast = [None if each is None else each.astype(jnp.float32) for each in parameters]
        y = drop_in.normalise(norm, x, cast, ndim, layer.eps, x.dtype)
    else:
        y = parent.__call__(layer, x)  # type: ignore[arg-type]
    return y if state is _NO_STATE else (y, state)
