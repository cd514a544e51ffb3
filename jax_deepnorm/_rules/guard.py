"""An identity primitive that the operands pass through just before the `custom_vjp`.

JAX does not let a `custom_vjp` have its own rules for batching or forward mode, so they go here.

Batching: `vmap(..., spmd_axis_name=)` over a `shard_map` makes only the mapped operands vary over
that mesh axis. The others must be cast to varying outside the `custom_vjp`, or their gradients are
not summed over the axis.

Forward mode: each tangent passes through a second identity, which can be transposed but raises if
it is run. So `jax.grad` works, while `jax.jvp` gets our error, which says to pass
`forward_mode=True`, before it can get JAX's own.
"""

from collections.abc import Sequence
from typing import NoReturn

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_deepnorm._rules import meshes


def guard(operands: Sequence[Array]) -> Sequence[Array]:
    guarded: Sequence[Array] = _guard_p.bind(*operands)
    return guarded


def _batch(
    _axis_data: object, operands: Sequence[Array], dims: Sequence[int | None]
) -> tuple[Sequence[Array], Sequence[int | None]]:
    return guard(meshes.vary_alike(operands)), dims


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | ad.Zero]
) -> tuple[Sequence[Array], list[Array | ad.Zero]]:
    # The primals are returned unguarded. Differentiation replaces the custom_vjp with our
    # primitives, and those do allow forward mode, as `jax.hessian` needs.
    return primals, [t if isinstance(t, ad.Zero) else _reverse_only_p.bind(t) for t in tangents]


def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "can't apply forward-mode autodiff (jvp) to a custom_vjp function, which our norms are by "
        "default. Pass forward_mode=True to deep_norm, layer_norm or rms_norm, or to DeepNorm."
    )


_guard_p = Primitive("deep_norm_guard")
_guard_p.multiple_results = True
_guard_p.def_impl(lambda *operands: operands)
_guard_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_guard_p, lambda ctx, *operands: operands)
batching.fancy_primitive_batchers[_guard_p] = _batch
ad.primitive_jvps[_guard_p] = _jvp

_reverse_only_p = Primitive("deep_norm_reverse_only")
_reverse_only_p.def_impl(_refuse)
_reverse_only_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_reverse_only_p, _refuse)
batching.fancy_primitive_batchers[_reverse_only_p] = _refuse
ad.deflinear2(_reverse_only_p, lambda cotangent, _: [cotangent])
