"""What `deep_norm`, `layer_norm` and `rms_norm` share: from their arguments to `steps.run`."""

import functools

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_deepnorm import _backends
from jax_deepnorm._call import checks, promotion, shapes, steps, unfused
from jax_deepnorm._op import dropout
from jax_deepnorm._op.options import Norm, Options, Save
from jax_deepnorm._op.signatures import Arrays
from jax_deepnorm._rules import meshes
from jax_deepnorm._rules.caching import call_jitted


def call_norm(
    arrays: Arrays,
    *,
    norm: Norm,
    epsilon: float,
    zero_centered_gamma: bool,
    dtype: DTypeLike | None,
    feature_ndim: int | None,
    implementation: _backends.Implementation | None,
    save: Save,
    forward_mode: bool,
    alpha: ArrayLike = 1.0,
    branch_scale: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    return_sum: bool = False,
    is_replacement: bool = False,
) -> Arrays:
    """Returns y, and h too with `return_sum`. It checks the keywords, which are `deep_norm`'s."""
    checks.modes(norm, return_sum, save)
    y_dtype = None if dtype is None else checks.output_dtype("dtype", dtype)
    factors = {"alpha": alpha, "branch_scale": 1.0 if branch_scale is None else branch_scale}
    arrays, static, wide = promotion.promote(arrays, factors, y_dtype)
    x, feature_ndim = arrays["x"], shapes.feature_ndim(arrays, feature_ndim)
    rate = checks.rate("dropout_rate", dropout_rate)
    branch_factor = static.get("branch_scale", 1.0) / checks.share_kept(rate)
    split_rows = meshes.splits_rows(jax.typeof(x), feature_ndim)
    options = Options(
        alpha=static.get("alpha", 1.0),
        implementation=_backends.resolve(implementation, wide, split_rows),
        epsilon=checks.epsilon(epsilon, wide),
        branch_factor=checks.finite("branch_scale / (1 - dropout_rate)", branch_factor, wide),
        threshold=dropout.threshold(rate),
        norm=norm,
        return_sum=bool(return_sum),
        save=save,
        forward_mode=checks.flag("forward_mode", forward_mode),
        is_replacement=is_replacement,
    )
    if options.threshold:
        shapes.mask_shape(x.shape, feature_ndim)
        # `fuse` may have a key for each example, from a `vmap` that has already been traced.
        arrays["dropout_key"] = checks.key_words("dropout_key", dropout_key, many=is_replacement)
    settings = steps.Settings(
        options=options,
        feature_ndim=feature_ndim,
        wide=wide,
        y_dtype=x.dtype if y_dtype is None else y_dtype,
        zero_centered_gamma=checks.flag("zero_centered_gamma", zero_centered_gamma),
    )
    if unfused.is_unfused():
        return _in_plain_jnp(arrays, settings)
    return call_jitted(steps.run, arrays, settings=settings)


# In the place of a norm that someone else wrote.
call_replacement = functools.partial(
    call_norm, zero_centered_gamma=False, save="inputs", forward_mode=True, is_replacement=True
)


def _in_plain_jnp(arrays: Arrays, settings: steps.Settings) -> Arrays:
    x, arrays = arrays["x"], steps.with_plain_gamma(arrays, settings)
    found = unfused.forward(arrays, settings.options, settings.feature_ndim, settings.wide)
    y = meshes.split_like(found["y"].astype(settings.y_dtype), x)
    return {"y": y, "h": meshes.like(found["h"], x)} if settings.options.return_sum else {"y": y}
