"""Makes the equation that takes a norm's place."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_deepnorm._backends import Implementation
from jax_deepnorm._call.norm import call_replacement
from jax_deepnorm._fuse import algebra
from jax_deepnorm._fuse.atoms import type_of
from jax_deepnorm._fuse.graph import calling
from jax_deepnorm._fuse.matching import Match


def replacement(match: Match, root: JaxprEqn, implementation: Implementation | None) -> JaxprEqn:
    run = functools.partial(_run, match, implementation)
    return calling(run, match.inputs, [match.result], like=root)


def _run(
    match: Match, implementation: Implementation | None, x: Array, *parameters: Array
) -> list[Array]:
    placed = {
        name: _along(getattr(match.norm, name).axes, jnp.asarray(array), x.ndim)
        for name, array in zip(match.parameters, parameters, strict=True)
    }
    y = call_replacement(
        x,
        placed,
        norm="layer" if match.norm.rstd.is_centred else "rms",
        epsilon=float(match.norm.rstd.epsilon),
        dtype=type_of(match.result).dtype,
        feature_ndim=match.feature_ndim,
        implementation=implementation,
    )
    return [y]


def _along(axes: algebra.Axes, parameter: Array, ndim: int) -> Array:
    """The parameter, in a shape that broadcasts to x with its axes in those places."""
    places = [axis for axis in axes if axis is not None]
    unit_axes = tuple(i for i, axis in enumerate(axes) if axis is None)
    ordered = parameter.squeeze(unit_axes).transpose(np.argsort(places).tolist())
    first = min(places, default=ndim)
    return jnp.expand_dims(ordered, [a - first for a in range(first, ndim) if a not in places])
