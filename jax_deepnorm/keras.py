"""DeepNorm as a Keras 3 layer, and replacements for Keras's own norms.

Importing this lets Keras load a model that has any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from keras import constraints, initializers, regularizers

from jax_deepnorm._api import Implementation, Norm, Save
from jax_deepnorm._call import checks
from jax_deepnorm._layers import drop_in, residual
from jax_deepnorm._op.signatures import compute_dtype
from jax_deepnorm._recipe import gains

__all__ = ["DeepNorm", "LayerNormalization", "RMSNormalization"]

# A name, a configuration or the object itself, as everywhere in Keras.
_Identifier = str | Mapping[str, object] | Callable[..., object]
_Shape = Sequence[int | None]

_KerasLayerNorm, _KerasRMSNorm = keras.layers.LayerNormalization, keras.layers.RMSNormalization
_NUMBERS_AND_FLAGS = (
    *("axis", "epsilon", "center", "scale", "alpha", "trainable_alpha", "use_branch_bias"),
    *("dropout_rate", "seed", "norm", "zero_centered_gamma", "return_sum", "implementation"),
    *("save", "forward_mode"),
)
_OBJECTS = {"initializer": initializers, "regularizer": regularizers, "constraint": constraints}
_WEIGHT_ARGUMENTS = tuple(f"{name}_{kind}" for name in ("beta", "gamma") for kind in _OBJECTS)


@keras.saving.register_keras_serializable("jax_deepnorm")
class DeepNorm(keras.layers.Layer):
    """`deep_norm` in place of a Dropout, the residual sum and a LayerNormalization.

    Call it as `layer(x, gx)`, on Keras's JAX backend. The weights are `gamma` and `beta`. Arguments
    that are not listed are as in `deep_norm`, or else as in `LayerNormalization`. With
    `zero_centered_gamma`, the default gamma starts at 0.

    Args:
        alpha: A number, or one for each channel.
        axis: The normalised axes, which must be x's last.
        epsilon: The default is `LayerNormalization`'s. That of `RMSNormalization` is 1e-6.
        trainable_alpha: Makes alpha a weight.
        use_branch_bias: Adds the weight `branch_bias`, which starts at zero, in place of the last
            Dense's own.
        seed: As in `Dropout`.

    Raises:
        RuntimeError: On any other backend of Keras.
    """

    def __init__(
        self,
        *,
        alpha: ArrayLike | Sequence[float],
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: _Identifier = "zeros",
        gamma_initializer: _Identifier | None = None,
        beta_regularizer: _Identifier | None = None,
        gamma_regularizer: _Identifier | None = None,
        beta_constraint: _Identifier | None = None,
        gamma_constraint: _Identifier | None = None,
        trainable_alpha: bool = False,
        use_branch_bias: bool = False,
        dropout_rate: float = 0.0,
        seed: int | None = None,
        norm: Norm = "layer",
        zero_centered_gamma: bool = False,
        return_sum: bool = False,
        implementation: Implementation | None = None,
        save: Save = "inputs",
        forward_mode: bool = False,
        **kwargs: object,
    ) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise RuntimeError(
                f"DeepNorm needs Keras's JAX backend, and this one is {backend!r}. "
                "Set KERAS_BACKEND=jax before Keras is imported."
            )
        if isinstance(alpha, keras.Variable):
            raise TypeError("alpha must be numbers, got a Variable. Use trainable_alpha=True.")
        checks.modes(norm, return_sum, save)
        super().__init__(**kwargs)
        self.autocast = False  # A float32 stream must not be narrowed before the sum.
        self.supports_masking = True
        self.alpha = np.asarray(alpha).tolist()
        self.axis = axis
        self.epsilon = epsilon
        self.center = checks.flag("center", center)
        self.scale = checks.flag("scale", scale)
        unit = "zeros" if zero_centered_gamma else "ones"
        self.beta_initializer = initializers.get(beta_initializer)
        self.gamma_initializer = initializers.get(gamma_initializer or unit)
        self.beta_regularizer = regularizers.get(beta_regularizer)
        self.gamma_regularizer = regularizers.get(gamma_regularizer)
        self.beta_constraint = constraints.get(beta_constraint)
        self.gamma_constraint = constraints.get(gamma_constraint)
        self.trainable_alpha = checks.flag("trainable_alpha", trainable_alpha)
        self.use_branch_bias = checks.flag("use_branch_bias", use_branch_bias)
        self.dropout_rate = checks.rate("dropout_rate", dropout_rate)
        self.seed = seed
        if self.dropout_rate:
            self.seed_generator = keras.random.SeedGenerator(seed)
        self.norm = norm
        self.zero_centered_gamma = checks.flag("zero_centered_gamma", zero_centered_gamma)
        self.return_sum = checks.flag("return_sum", return_sum)
        self.implementation = implementation
        self.save = save
        self.forward_mode = checks.flag("forward_mode", forward_mode)

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = super().__call__
        is_ours = type(self).call is DeepNorm.call  # A subclass may take other arguments.
        return (checks.needs_gx(1)(call) if is_ours else call)(*args, **kwargs)

    def build(self, x_shape: _Shape, gx_shape: _Shape | None = None) -> None:
        _check_same_shape(x_shape, gx_shape)
        self._features = _normalised_shape(self.axis, tuple(x_shape))
        if self.scale and self.save == "output":
            residual.check_initial_scale(
                lambda: self.gamma_initializer(self._features, dtype=self.variable_dtype),
                self.zero_centered_gamma,
                "gamma_initializer",
            )

        def weight(name: str, shape: tuple[int, ...], **given: object) -> keras.Variable:
            given = given or {kind: getattr(self, f"{name}_{kind}") for kind in _OBJECTS}
            return self.add_weight(name=name, shape=shape, autocast=False, **given)

        self.gamma = weight("gamma", self._features) if self.scale else None
        self.beta = weight("beta", self._features) if self.center else None
        self.branch_bias = self.learned_alpha = None
        if self.use_branch_bias:
            self.branch_bias = weight("branch_bias", self._features, initializer="zeros")
        if self.trainable_alpha:
            start = initializers.Constant(np.array(self.alpha))
            self.learned_alpha = weight("alpha", np.shape(self.alpha), initializer=start)

    def call(
        self,
        x: Array,
        gx: Array,
        training: bool | None = False,
        branch_scale: ArrayLike | None = None,
    ) -> Array | tuple[Array, Array]:
        """y in the layer's compute dtype, or `(y, h)` with `return_sum`. Both have x's mask.

        The inputs are never narrowed, and h has x's dtype. Dropout is off unless `training`.
        """
        residual.check_switch("training", training)
        alpha = self.alpha if self.learned_alpha is None else self.learned_alpha.value
        alpha = np.array(alpha, compute_dtype([x])) if isinstance(alpha, list) else alpha
        values = (None if w is None else w.value for w in (self.gamma, self.beta, self.branch_bias))
        parameters = residual.Parameters(self._features, alpha, *values)
        dropout = residual.dropout(
            self.dropout_rate, lambda: not training, lambda: self.seed_generator.next()
        )
        return residual.apply(
            self, x, gx, parameters, branch_scale, dropout, self.epsilon, self.compute_dtype
        )

    def compute_output_spec(
        self, x: keras.KerasTensor, gx: keras.KerasTensor, *_: object, **__: object
    ) -> keras.KerasTensor | tuple[keras.KerasTensor, keras.KerasTensor]:
        _check_same_shape(x.shape, gx.shape)
        y = keras.KerasTensor(x.shape, self.compute_dtype)
        return (y, keras.KerasTensor(x.shape, x.dtype)) if self.return_sum else y

    def compute_output_shape(
        self, x_shape: _Shape, gx_shape: _Shape | None = None
    ) -> _Shape | tuple[_Shape, _Shape]:
        _check_same_shape(x_shape, gx_shape)
        return (x_shape, x_shape) if self.return_sum else x_shape

    def compute_mask(self, inputs: Array, previous_mask: Array | None) -> object:
        return (previous_mask, previous_mask) if self.return_sum else previous_mask

    def get_config(self) -> dict[str, object]:
        objects = {
            f"{name}_{kind}": module.serialize(getattr(self, f"{name}_{kind}"))
            for name in ("beta", "gamma")
            for kind, module in _OBJECTS.items()
        }
        # Keras wraps each list attribute in a tracked list, which refers to the whole layer and
        # cannot be copied. Going through NumPy gives plain lists again.
        plain = {name: np.asarray(getattr(self, name)).tolist() for name in _NUMBERS_AND_FLAGS}
        return {**super().get_config(), **plain, **objects}


def _check_same_shape(x: _Shape, gx: _Shape | None) -> None:
    if gx is not None and (
        len(x) != len(gx) or any(None not in (a, b) and a != b for a, b in zip(x, gx, strict=True))
    ):
        raise ValueError(f"gx must have x's shape {tuple(x)}, got {tuple(gx)}.")


def _normalised_shape(axis: int | Sequence[int], shape: tuple[int | None, ...]) -> tuple[int, ...]:
    axes = sorted(int(a) - len(shape) if a >= 0 else int(a) for a in np.ravel(axis))
    sizes = tuple(size for size in shape[-len(axes) :] if size is not None)
    if axes != list(range(-len(axes), 0)) or not 0 < len(axes) == len(sizes):
        raise ValueError(
            f"axis must name x's last axes, and their sizes must be known; got axis={axis} for "
            f"the shape {shape}. To normalise other axes, move them to the end first."
        )
    return sizes


@keras.saving.register_keras_serializable("jax_deepnorm")
@drop_in.follows_patches("call")
class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's layer on our kernels, with the same arguments, weights, name and output dtype."""

    def call(self, inputs: Array) -> Array:
        followed = {*_WEIGHT_ARGUMENTS, "axis", "epsilon", "center", "scale"}
        y = None
        if not self.rms_scaling and drop_in.sets_only(self, _KerasLayerNorm, followed):
            y = _fused(self, "layer", inputs, self.compute_dtype, self.gamma, self.beta)
        return super().call(inputs) if y is None else y


@keras.saving.register_keras_serializable("jax_deepnorm")
@drop_in.follows_patches("call")
class RMSNormalization(keras.layers.RMSNormalization):
    """Keras's layer on our kernels, with the same arguments, weights, name and output dtype."""

    def call(self, x: Array) -> Array:
        y = None
        if drop_in.sets_only(self, _KerasRMSNorm, ("axis", "epsilon")):
            y = _fused(self, "rms", x, x.dtype, self.scale)
        return super().call(x) if y is None else y


def _fused(
    layer: LayerNormalization | RMSNormalization,
    norm: Norm,
    x: Array,
    dtype: DTypeLike,
    *weights: keras.Variable | None,
) -> Array | None:
    """y from our kernels, or None if the parent must run, as on Keras's other backends."""
    if keras.config.backend() != "jax":
        return None
    values = [None if weight is None else weight.value for weight in weights]
    ndim = drop_in.fused_ndim(x, layer.axis, layer.epsilon, dtype, *values)
    return drop_in.normalise(norm, x, values, ndim, layer.epsilon, dtype) if ndim else None


@keras.saving.register_keras_serializable("jax_deepnorm", "Scaled")
class _Scaled(initializers.Initializer):
    """What `deepnet.scaled` makes of a Keras initializer."""

    def __init__(self, initializer: _Identifier, gain: gains.GainLike) -> None:
        self.initializer, self.gain = initializers.get(initializer), gains.checked(gain)

    def __call__(self, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
        values: Array = self.initializer(shape, dtype=dtype)
        return gains.times(values, self.gain)

    def get_config(self) -> dict[str, object]:
        gain = np.asarray(self.gain).tolist()
        return {"initializer": initializers.serialize(self.initializer), "gain": gain}


@keras.saving.register_keras_serializable("jax_deepnorm", "ScaledVariance")
class _ScaledVariance(_Scaled, initializers.VarianceScaling):
    """`_Scaled` for a `VarianceScaling`, which must still be an instance of that class.

    `EinsumDense` tells an initializer which of the kernel's axes are inputs only if it is a
    `VarianceScaling`. It does so by making a copy from a changed configuration. Those changes
    arrive here as `changes`, and are passed on to the wrapped initializer.
    """

    def __init__(self, initializer: _Identifier, gain: gains.GainLike, **changes: object) -> None:
        super().__init__(initializer, gain)
        if changes:
            self.initializer = self.initializer.from_config(self.initializer.get_config() | changes)
        for name in ("seed", "input_axes", "output_axes"):
            setattr(self, name, getattr(self.initializer, name, None))
