"""Makes the equations that take the place of a norm, or of its block."""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jax_deepnorm._backends import Implementation
from jax_deepnorm._call.norm import call_replacement
from jax_deepnorm._fuse import algebra, blocks, equations
from jax_deepnorm._fuse.atoms import Atom, type_of
from jax_deepnorm._fuse.blocks import Block
from jax_deepnorm._fuse.graph import Graph
from jax_deepnorm._fuse.matching import Match


def replacements(
    graph: Graph,
    root: JaxprEqn,
    match: Match,
    block: Block | None,
    implementation: Implementation | None,
) -> dict[JaxprEqn, Sequence[JaxprEqn]]:
    """The new equations for each old one that must go. The rest go when nothing reads them.

    The call must come after all that it reads, and before every other reader of the sum.
    """
    last, parameters = graph.equations[graph.position[match.result]], match.parameters
    copies: list[JaxprEqn] = []
    if block and block.comes_early:
        names: dict[Var, Atom] = {}
        copies += equations.duplicates(blocks.making_parameters(graph, match) or (), names)
        parameters = {name: equations.renamed(atom, names) for name, atom in parameters.items()}
    inputs = (block.inputs if block else {"x": match.x}) | parameters
    outputs = [match.result, block.total] if block and block.returns_sum else [match.result]
    run = functools.partial(_run, match, block, implementation, list(inputs))
    call = equations.calling(run, list(inputs.values()), outputs, like=root)
    if block and block.comes_early:
        return {block.add: [*copies, call], last: []}
    return {block.add: [], last: [call]} if block else {last: [call]}


def _run(
    match: Match,
    block: Block | None,
    implementation: Implementation | None,
    names: Sequence[str],
    *values: Array,
) -> list[Array]:
    arrays = dict(zip(names, map(jnp.asarray, values), strict=True))
    dropout = block.dropout if block else None
    keys = arrays.pop("key").transpose(dropout.key_axes) if dropout else None
    result = type_of(match.result)
    outputs = call_replacement(
        arrays | _parameters(match, arrays),
        norm="layer" if match.norm.rstd.is_centred else "rms",
        epsilon=float(match.norm.rstd.epsilon),
        dtype=result.dtype,
        feature_ndim=match.feature_ndim,
        implementation=implementation,
        alpha=block.alpha if block else 1.0,
        return_sum=bool(block and block.returns_sum),
        dropout_rate=dropout.rate if dropout else 0.0,
        dropout_key=keys,
        branch_scale=dropout.factor * (1 - dropout.rate) if dropout else None,
    )
    y = outputs["y"].reshape(result.shape)  # A block runs in its sum's shape.
    return [y, outputs["h"]] if "h" in outputs else [y]


def _parameters(match: Match, arrays: Mapping[str, Array]) -> dict[str, Array]:
    ndim = type_of(match.x).ndim
    placed = {
        name: _along(getattr(match.norm, name).axes, arrays[name], ndim)
        for name in match.parameters
    }
    if match.norm.factor != 1:
        gamma = placed.get("gamma", jnp.ones(())).astype(np.float32)
        placed["gamma"] = gamma * float(match.norm.factor)
    return placed


def _along(axes: algebra.Axes, parameter: Array, ndim: int) -> Array:
    """The parameter, in a shape that broadcasts to x with its axes in those places."""
    places = [axis for axis in axes if axis is not None]
    unit_axes = tuple(i for i, axis in enumerate(axes) if axis is None)
    ordered = parameter.squeeze(unit_axes).transpose(np.argsort(places).tolist())
    first = min(places, default=ndim)
    return jnp.expand_dims(ordered, [a - first for a in range(first, ndim) if a not in places])
