"""The DeepNet recipe (Wang et al., arXiv 2203.00555): alpha, and a smaller initialisation.

A deep stack needs both. `init_gain` scales both feed-forward matrices and the value and output
projections of every attention, cross-attention included; it does not scale query or key.
"""

from __future__ import annotations

import functools
import numbers
import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_deepnorm._call import checks
from jax_deepnorm._recipe import gains, graphs

__all__ = ["Constants", "decoder_only", "encoder_decoder", "encoder_only", "rescale", "scaled"]

_Arguments = ParamSpec("_Arguments")
_Tree = TypeVar("_Tree")
_Array = jax.Array | np.ndarray | np.generic
_Pattern = str | re.Pattern[str]


class Constants(NamedTuple):
    """`alpha` is for `deep_norm`, and `init_gain` for `rescale` or `scaled`."""

    alpha: float
    init_gain: float


def _depth(name: str, layers: int) -> int:
    if isinstance(layers, bool) or not isinstance(layers, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {layers!r}.")
    if checks.finite(name, layers, np.dtype(np.float32)) < 1:
        raise ValueError(f"{name} must be at least 1, got {layers}.")
    return int(layers)


def encoder_only(layers: int) -> Constants:
    """For a stack like BERT's: `alpha = (2N)^(1/4)` and `init_gain = (8N)^(-1/4)`.

    Each of the N layers is one attention and one feed-forward sublayer.
    """
    n = _depth("layers", layers)
    return Constants((2 * n) ** 0.25, (8 * n) ** -0.25)


def decoder_only(layers: int) -> Constants:
    """For a stack like GPT's. The constants are the same as an encoder's."""
    return encoder_only(layers)


def encoder_decoder(encoder_layers: int, decoder_layers: int) -> tuple[Constants, Constants]:
    """The encoder's constants, and then the decoder's.

    With N layers in the encoder and M in the decoder:

        encoder: alpha = 0.81 (N^4 M)^(1/16)    init_gain = 0.87 (N^4 M)^(-1/16)
        decoder: alpha = (3M)^(1/4)             init_gain = (12M)^(-1/4)
    """
    n, m = _depth("encoder_layers", encoder_layers), _depth("decoder_layers", decoder_layers)
    depth = (n**4 * m) ** (1 / 16)
    return Constants(0.81 * depth, 0.87 / depth), Constants((3 * m) ** 0.25, (12 * m) ** -0.25)


def _scaled_values(
    initializer: Callable[..., _Tree], gain: gains.Gain, /, *args: object, **kwargs: object
) -> _Tree:
    return gains.times(initializer(*args, **kwargs), gain)


def scaled(
    initializer: Callable[_Arguments, _Tree], gain: gains.GainLike
) -> Callable[_Arguments, _Tree]:
    """An initializer that gives `gain` times what `initializer` does, partition metadata kept.

    Args:
        initializer: One of JAX's, Flax's or Keras's. The result can be pickled if `initializer`
            can. Given a Keras initializer, the result is one too, and Keras can save it.
        gain: A number, or an array that broadcasts to the parameter's shape.
    """
    gain = gains.checked(gain)
    if not callable(initializer):
        raise TypeError(
            f"initializer must be callable, got {initializer!r}. "
            "For one of Keras's names, pass keras.initializers.get(name)."
        )
    if isinstance(initializer, type):
        raise TypeError(f"initializer must be an instance, such as {initializer.__name__}().")
    keras = sys.modules.get("keras")
    if keras and isinstance(initializer, keras.initializers.Initializer):
        from jax_deepnorm.keras import _Scaled, _ScaledVariance

        by_fans = isinstance(initializer, keras.initializers.VarianceScaling)
        return (_ScaledVariance if by_fans else _Scaled)(initializer, gain)
    return functools.partial(_scaled_values, initializer, gain)


def _is_floating(value: object) -> bool:
    """A module's tree may also hold rates, counters, keys and functions."""
    has_array = isinstance(value, _Array | jax.Ref) or hasattr(type(value), "__jax_array__")
    return has_array and jnp.issubdtype(getattr(value, "dtype", bool), jnp.inexact)


def _matching_whole_keys(pattern: _Pattern) -> re.Pattern[str]:
    if not isinstance(getattr(pattern, "pattern", pattern), str):
        raise TypeError(f"a pattern must be a string, or compiled from one; got {pattern!r}.")
    try:
        regex = re.compile(pattern)
        # The pattern goes inside a group, where leading flags such as "(?i)" are not allowed. So
        # they are removed here, and passed on through `regex.flags`.
        source = re.sub(r"^(\s*\(\?[aiLmsux]+\))+", "", regex.pattern)
        if regex.flags & re.VERBOSE:
            source += "\n"  # So that a comment on the last line does not swallow what we append.
        return re.compile(f"(?:^|/)(?:{source})(?:/|$)", regex.flags)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error.msg}.") from None


def rescale(params: _Tree, gain: gains.GainLike, patterns: _Pattern | Iterable[_Pattern]) -> _Tree:
    """A copy of `params` in which floating-point arrays at matching paths are multiplied by `gain`.

    A path is an array's keys joined by "/", such as "layers/attention/value/kernel". Python numbers
    (such as a dropout rate), integer arrays, random keys, functions and partition metadata stay as
    they are. A Ref or an nnx Variable is copied, and never changed in place. If nnx modules share
    something, such as a tied embedding or an `Rngs`, their copies share it too. It is scaled once,
    if any of the paths to it matches.

    Shared modules inside shared modules can give an array millions of paths. Patterns are then
    matched only against as many paths as can be listed in about a second. The first path to each
    array is always among those, so write your patterns for that one.

    Args:
        params: Any tree, such as parameters, a model of nnx or Equinox, or an optimizer's updates.
        gain: A number, or an array that broadcasts to each match. It may be traced.
        patterns: Regular expressions, compiled or not, that must match whole keys. "value/kernel"
            and "layers" match the path above, and "Dense_1" does not match "Dense_10/kernel".

    Raises:
        ValueError: If a pattern matches no array, with a list of paths. So give each matrix a
            pattern of its own: "(value|out)/kernel" raises nothing if only `out` exists.
    """
    factor = gains.checked(gain)
    patterns = [patterns] if isinstance(patterns, str | bytes | re.Pattern) else list(patterns)
    if not patterns:
        raise ValueError("patterns is empty, so nothing would be scaled.")
    found = [
        (path, place)
        for path, place, leaf in graphs.leaves(params)
        if any(map(_is_floating, graphs.contents(leaf)))
    ]
    chosen: dict[graphs.Place, str] = {}
    for pattern in patterns:
        regex = _matching_whole_keys(pattern)
        if not (matches := {place: path for path, place in found if regex.search(path)}):
            shown = ", ".join(path for path, _ in found[:20])
            if len(found) > 20:
                shown += ", ..."
            raise ValueError(f"{pattern!r} matches no parameter. The paths are: {shown}")
        chosen |= matches

    def change(place: graphs.Place, leaf: object) -> object:
        def scale(value: object) -> object:
            if place not in chosen or not _is_floating(value):
                return value
            if not isinstance(value, _Array):
                raise TypeError(
                    f"rescale cannot copy the {type(value).__name__} at {chosen[place]}. Pass its "
                    "array, which for a weight of Keras is weight.value."
                )
            return gains.times(value, factor, chosen[place])

        return graphs.map_contents(scale, leaf)

    return graphs.copy(params, change)
