"""Finds the axes that a call normalises, and checks that all its arrays' shapes agree with them."""

import math
import numbers
from collections.abc import Sequence
from typing import cast

import jax
from jax import Array

from jax_deepnorm._call import checks
from jax_deepnorm._op.signatures import PARAMETERS, Arrays

_BY_VMAP = "Use jax.vmap to give each example its own {}."
_BY_FEATURE_NDIM = "To broadcast {}, pass feature_ndim, which is 1 to normalise the last axis."


def can_broadcast(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def check_same_as_x(arrays: Arrays, *names: str) -> None:
    for name in names:
        if (shape := arrays[name].shape) != arrays["x"].shape:
            message = (
                f"{name} must have x's shape {arrays['x'].shape}, got {shape}. Nothing is "
                f"broadcast; if that is what you mean, pass jnp.broadcast_to({name}, x.shape)."
            )
            raise ValueError(f"{message} {checks.WITHOUT_GX}" if name == "gx" else message)


def feature_shape(arrays: Arrays, cure: str = _BY_VMAP) -> tuple[int, ...]:
    """The trailing axes of x that are normalised: those of gamma and beta, or else the last."""
    if (x := arrays["x"]).ndim == 0:
        raise ValueError("x must have at least one axis to normalise, got a scalar.")
    shapes = {name: arrays[name].shape for name in ("gamma", "beta") if name in arrays}
    for name, shape in shapes.items():
        if not shape or x.shape[-len(shape) :] != shape:
            message = (
                f"{name} must have the shape of x's last axes, such as {x.shape[-1:]}; got {shape} "
                f"for x of shape {x.shape}."
            )
            if can_broadcast(shape, x.shape):
                message += f" {cure.format(name)}"
            raise ValueError(message)
    if len(set(shapes.values())) > 1:
        raise ValueError(f"gamma and beta must have the same shape, got {shapes}.")
    return next(iter(shapes.values()), x.shape[-1:])


def feature_shape_of_backward(arrays: Arrays) -> tuple[int, ...]:
    """gamma's shape, or else the fewest trailing axes of x that can have given this mean."""
    x, features = arrays["x"], feature_shape(arrays)
    if "gamma" not in arrays:
        for ndim in range(1, x.ndim + 1):
            if arrays["mean"].shape == _statistic_shape(x, ndim):
                features = x.shape[-ndim:]
                break
    expected = _statistic_shape(x, len(features))
    for name in ("mean", "rstd"):
        if arrays[name].shape != expected:
            raise ValueError(
                f"{name} must have shape {expected} for x of shape {x.shape} normalised over "
                f"{features}, got {arrays[name].shape}. Pass it as deep_norm_fwd returned it, with "
                "the same gamma."
            )
    return features


def _statistic_shape(x: Array, feature_ndim: int) -> tuple[int, ...]:
    return x.shape[:-feature_ndim] + (1,) * feature_ndim


def check_one_axis_unless_stated(arrays: Arrays, stated: int | None) -> None:
    """Raises if gamma or beta has several axes and the caller gave no `feature_ndim`.

    A gamma of shape [H, D] would mean one norm over both axes, but far more often the caller wants
    each head normalised alone, with a scale of its own.
    """
    if stated is None and (ndim := len(feature_shape(arrays, _BY_FEATURE_NDIM))) > 1:
        name = "gamma" if "gamma" in arrays else "beta"
        raise ValueError(
            f"{name} has the shape {arrays[name].shape}, whose {ndim} axes do not say what to "
            "normalise. Pass feature_ndim=1 for the last axis alone, as with one scale for each "
            f"head, or feature_ndim={ndim} for the last {ndim} axes together."
        )


def feature_ndim(arrays: Arrays, stated: int | None) -> int:
    """How many of x's last axes are normalised. Every parameter must broadcast to x."""
    x = arrays["x"]
    if stated is None or x.ndim == 0:
        count = _inferred_feature_ndim(arrays)
    else:
        count = _count_of_axes(stated, x.shape)
    for name in PARAMETERS:
        if name in arrays and not can_broadcast(arrays[name].shape, x.shape):
            row = x.shape[-count:]
            message = (
                f"{name} must broadcast to x's shape {x.shape}, got {arrays[name].shape}. For one "
                f"value in each feature, the shape is {row}."
            )
            if count < x.ndim:
                each = x.shape[:1] + (1,) * (x.ndim - 1)
                message += (
                    f" For one value in each example, give it the shape {each}, and for a row in "
                    f"each, {each[:-count] + row}."
                )
            raise ValueError(message)
    return count


def _inferred_feature_ndim(arrays: Arrays) -> int:
    x, features = arrays["x"], feature_shape(arrays, _BY_FEATURE_NDIM)
    if features == x.shape and x.ndim > 1:
        name = "gamma" if "gamma" in arrays else "beta"
        raise ValueError(
            f"{name} has x's whole shape {x.shape}, which does not say what to normalise. Pass "
            f"feature_ndim=1 for the last axis, or feature_ndim={x.ndim} for all of x together."
        )
    for name, allowed in (("branch_bias", [features]), ("alpha", [features, ()])):
        if name in arrays and (shape := arrays[name].shape) not in allowed:
            message = f"{name} must have the shape {features} of the normalised axes, got {shape}."
            if can_broadcast(shape, x.shape):
                message += f" {_BY_FEATURE_NDIM.format(name)}"
            raise ValueError(message)
    return len(features)


def _count_of_axes(value: object, shape: Sequence[int]) -> int:
    count = checks.python_value("feature_ndim", value)
    if type(count) is not int or not 1 <= count <= len(shape):
        raise ValueError(
            f"feature_ndim must count the normalised axes of the shape {shape}, from 1 to "
            f"{len(shape)}; got {value!r}."
        )
    return count


def mask_shape(shape: Sequence[int], feature_ndim: int) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(
        jax.export.is_symbolic_dim(size) or (isinstance(size, numbers.Integral) and size >= 0)
        for size in shape
    ):
        raise TypeError(f"shape must be a sequence of sizes, such as x.shape, got {shape!r}.")
    _count_of_axes(feature_ndim, shape)
    sizes = (size if jax.export.is_symbolic_dim(size) else int(size) for size in shape)
    shape = cast(tuple[int, ...], tuple(sizes))
    for count in (math.prod(shape[:-feature_ndim]), math.prod(shape[-feature_ndim:])):
        if isinstance(count, int) and count >= 2**32:
            raise ValueError(
                f"dropout needs fewer than 2^32 rows and columns, got the shape {shape}. "
                "Split the call, and its key."
            )
    return shape
