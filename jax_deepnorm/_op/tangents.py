"""The forward's tangents in jnp, from the arrays that a backward keeps."""

import functools
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array

from jax_deepnorm._op import formulas
from jax_deepnorm._op.formulas import Axes
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.signatures import Arrays, names


def _total(terms: list[Array], like: Array) -> Array:
    """The sum of the terms, broadcast to `like`'s shape.

    The terms have no row axes if only a parameter, such as beta, has a tangent.
    """
    total = functools.reduce(jnp.add, terms)
    return total if total.shape == like.shape else jnp.zeros_like(like) + total


def _of_the_sum(n: Array, kept: Arrays, tangents: Arrays, op: Operation, axes: Axes) -> Array:
    terms, branch = [], []
    if "x" in tangents:
        terms.append(formulas.alpha(kept, op, axes) * tangents["x"].astype(axes.dtype))
    if "alpha" in tangents:
        terms.append(axes.per_row(tangents["alpha"]) * axes.widen(kept["x"]))
    if "gx" in tangents:
        branch.append(tangents["gx"].astype(axes.dtype))
    if "branch_bias" in tangents:
        branch.append(axes.per_row(tangents["branch_bias"]))
    if branch:
        dropped = formulas.dropped(_total(branch, n), kept, op, axes)
        terms.append(formulas.scaled(dropped, kept, op, axes))
    if "branch_scale" in tangents:
        gx = axes.widen(kept["gx"])
        unscaled = formulas.unscaled_branch(gx, kept, op, axes)
        terms.append(formulas.scaled(unscaled, tangents, op, axes))
    return _total(terms, n)


def reached(op: Operation, differentiated: Collection[str]) -> tuple[str, ...]:
    """The results that depend on these operands."""
    return names(op.results) if set(differentiated) - {"gamma", "beta"} else ("y",)


def of_the_forward(kept: Arrays, tangents: Arrays, op: Operation) -> dict[str, Array]:
    """The results' tangents, in the arithmetic's dtype. `tangents` has the operands' nonzero ones.

    These are written by hand in terms of n, the normalised h. Autodiff of the forward would form
    rstd**3, which can leave float32's range.
    """
    axes, rstd = Axes(kept, op), kept["rstd"]
    n, found, terms = formulas.normalised_again(kept, op, axes), {}, []
    if "rstd" in reached(op, tangents):
        found["h"] = _of_the_sum(n, kept, tangents, op, axes)
        if op.options.norm == "layer":
            found["mean"] = axes.mean(found["h"])
        scaled = formulas.normalised(found["h"], found | {"rstd": rstd})
        stretch = axes.mean(n * scaled)
        found["rstd"] = -rstd * stretch
        terms.append((scaled - n * stretch) * axes.per_row(kept["gamma"]))
    if "gamma" in tangents:
        terms.append(n * axes.per_row(tangents["gamma"]))
    if "beta" in tangents:
        terms.append(axes.per_row(tangents["beta"]))
    return found | {"y": _total(terms, n)}
