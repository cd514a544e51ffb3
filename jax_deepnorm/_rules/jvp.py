"""The primitives' JVP and transpose rules.

The forward's JVP rule binds one more primitive, `_linear_p`, which is linear in the tangents. In
forward mode, that primitive computes the results' tangents in jnp. In reverse mode JAX transposes
it, and its transpose is the fused backward. So this path reaches that backward with no
`custom_vjp`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_deepnorm._op import formulas, gradients, tangents
from jax_deepnorm._op.operation import Hints, Operation
from jax_deepnorm._op.signatures import COTANGENTS, FORWARD, Arrays, Role, by_name, names
from jax_deepnorm._rules import meshes, reverse
from jax_deepnorm._rules.primitives import PRIMITIVES, checkable

_Tangent = Array | ad.Zero
_Linearised = Array | ad.UndefinedPrimal
_Rule = tuple[Sequence[Array], Sequence[_Tangent]]


def register() -> None:
    for signature, primitive in PRIMITIVES.items():
        if signature is FORWARD:
            ad.primitive_jvps[primitive] = _of_the_forward
        else:
            ad.primitive_jvps[primitive] = _of_a_backward
            ad.primitive_transposes[primitive] = _transpose_backward


def _or_zero(found: Arrays, results: Arrays) -> list[_Tangent]:
    return [
        found[name] if name in found else ad.Zero(jax.typeof(result).to_tangent_aval())
        for name, result in results.items()
    ]


def _nonzero(keys: Iterable[str], dots: Sequence[_Tangent]) -> Arrays:
    """A symbolic zero must stay out of the arithmetic, where an inf would turn it into NaN."""
    return {
        name: dot
        for name, dot in zip(keys, dots, strict=True)
        if not isinstance(dot, ad.Zero) and dot.dtype != jax.dtypes.float0
    }


def _jvp(
    formula: Callable[[Arrays], Arrays], primals: Arrays, dots: Arrays
) -> tuple[Arrays, Arrays]:
    at = {name: primals[name] for name in dots}
    results, found = jax.jvp(lambda moved: formula({**primals, **moved}), [at], [dots])
    return results, found


def _split(
    keys: Iterable[str], operands: Sequence[_Linearised]
) -> tuple[Arrays, Mapping[str, ShapedArray]]:
    """Splits a transpose rule's operands into the known arrays, and the linear ones' types."""
    arrays = dict(zip(keys, operands, strict=True))
    known = {n: a for n, a in arrays.items() if not isinstance(a, ad.UndefinedPrimal)}
    return known, {n: a.aval for n, a in arrays.items() if isinstance(a, ad.UndefinedPrimal)}


def _transposed(
    formula: Callable[[Arrays], Arrays],
    known: Arrays,
    unknown: Mapping[str, ShapedArray],
    cotangents: Arrays,
) -> Arrays:
    def reached(moved: Arrays) -> Arrays:
        results = formula({**known, **moved})
        return {name: results[name] for name in cotangents}

    zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in unknown.items()}
    found: Arrays = jax.vjp(reached, zeros)[1](cotangents)[0]
    return found


def _transpose_backward(
    cotangents: Sequence[_Tangent], *operands: _Linearised, op: Operation
) -> list[Array | None]:
    """Transposes a backward with respect to its cotangents, as iterative solvers do to a vjp."""
    known, unknown = _split(names(op.operands), operands)
    if others := unknown.keys() - COTANGENTS:
        raise TypeError(f"deep_norm's backward is linear in dy, but not in {sorted(others)}.")
    given = _nonzero(names(op.results), cotangents)
    found = _transposed(lambda arrays: formulas.backward(arrays, op), known, unknown, given)
    return list(map(found.get, names(op.operands)))


def _of_a_backward(primals: Sequence[Array], dots: Sequence[_Tangent], *, op: Operation) -> _Rule:
    operands = by_name(op.operands, primals)
    results = by_name(op.results, PRIMITIVES[op.signature].bind(*primals, op=op))
    _, found = _jvp(lambda a: formulas.backward(a, op), operands, _nonzero(operands, dots))
    return list(results.values()), _or_zero(found, results)


@dataclasses.dataclass(frozen=True)
class _Linear:
    """What is static in the linear primitive, whose operands are `kept` and then the tangents."""

    forward: Operation
    differentiated: tuple[str, ...]

    @property
    def kept(self) -> tuple[str, ...]:
        return gradients.kept(self.forward, self.differentiated)

    @property
    def operands(self) -> tuple[str, ...]:
        return self.kept + tuple(f"d{name}" for name in self.differentiated)

    @property
    def results(self) -> tuple[str, ...]:
        return tangents.reached(self.forward, self.differentiated)


def _of_the_forward(primals: Sequence[Array], dots: Sequence[_Tangent], *, op: Operation) -> _Rule:
    operands = by_name(op.operands, primals)
    given, options = _nonzero(operands, dots), op.options
    # Without forward_mode, `deep_norm` gets here only in a higher derivative. That has x and gx at
    # hand, and need not recover n from y.
    if not options.forward_mode:
        options = dataclasses.replace(options, save="inputs")
    op = dataclasses.replace(op, options=options, hints=Hints())
    known = reverse.forward(op, operands)
    results, found = {name: known[name] for name in names(op.results)}, {}
    if given:
        linear = _Linear(op, tuple(given))
        bound = _linear_p.bind(*(known[n] for n in linear.kept), *given.values(), linear=linear)
        found = dict(zip(linear.results, map(checkable, bound), strict=True))
    return list(results.values()), _or_zero(found, results)


def _types(*types: ShapedArray, linear: _Linear) -> list[ShapedArray]:
    kept = dict(zip(linear.kept, types, strict=False))
    stream = kept[gradients.signature_after(linear.forward).stream]
    found = linear.forward.result_types(kept | {FORWARD.stream: stream})
    return [found[name] for name in linear.results]


def _formula(arrays: Arrays, linear: _Linear) -> Arrays:
    kept = {name: arrays[name] for name in linear.kept}
    given = {name: arrays[f"d{name}"] for name in linear.differentiated}
    found = tangents.of_the_forward(kept, given, linear.forward)
    types = _types(*map(jax.typeof, kept.values()), linear=linear)
    return {n: found[n].astype(t.dtype) for n, t in zip(linear.results, types, strict=True)}


def _run(*operands: Array, linear: _Linear) -> list[Array]:
    return list(_formula(dict(zip(linear.operands, operands, strict=True)), linear).values())


def _batch(
    _axis_data: object, operands: Sequence[Array], dims: Sequence[int | None], *, linear: _Linear
) -> tuple[Sequence[Array], Sequence[int | None]]:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*operands, linear=linear), [None] * len(linear.results)
    mapped = jax.vmap(functools.partial(_run, linear=linear), tuple(dims))
    return mapped(*meshes.vary_alike(meshes.share_mesh(operands))), [0] * len(linear.results)


def _of_the_linear(primals: Sequence[Array], dots: Sequence[_Tangent], *, linear: _Linear) -> _Rule:
    operands = dict(zip(linear.operands, primals, strict=True))
    formula = functools.partial(_formula, linear=linear)
    results, found = _jvp(formula, operands, _nonzero(operands, dots))
    return [results[name] for name in linear.results], [found[name] for name in linear.results]


def _transpose(
    cotangents: Sequence[_Tangent], *operands: _Linearised, linear: _Linear
) -> list[Array | None]:
    known, unknown = _split(linear.operands, operands)
    given = _nonzero(linear.results, cotangents)
    # Higher derivatives can have a cotangent for mean or rstd. No kernel takes one, so jnp does it.
    if given.keys() & names(FORWARD.results, Role.STATISTIC):
        found = _transposed(functools.partial(_formula, linear=linear), known, unknown, given)
    elif given:
        wanted = [name.removeprefix("d") for name in unknown]
        every = dict(zip(linear.results, cotangents, strict=True))
        each = reverse.backward(linear.forward, known, every, wanted)
        found = {f"d{name}": each[name].astype(unknown[f"d{name}"].dtype) for name in wanted}
    else:
        found = {}
    return [found.get(name) for name in linear.operands]


_linear_p = Primitive("deep_norm_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))
batching.fancy_primitive_batchers[_linear_p] = _batch
ad.primitive_jvps[_linear_p] = _of_the_linear
ad.primitive_transposes[_linear_p] = _transpose
