"""What `deep_norm_fwd` and `deep_norm_grad` share: each is one primitive, with no `custom_vjp`."""

import jax
from jax.typing import ArrayLike

from jax_deepnorm import _backends
from jax_deepnorm._call import checks, operands, promotion, unfused
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import FORWARD, Arrays, DType, Signature
from jax_deepnorm._rules import meshes, primitives
from jax_deepnorm._rules.caching import call_jitted

# These results have the dtype and the sharding of these arguments.
_LIKE = {"y": "x", "dx": "x", "dgx": "gx"}


def call_operator(
    signature: Signature,
    arrays: Arrays,
    *,
    feature_ndim: int,
    alpha: ArrayLike,
    implementation: _backends.Implementation | None,
    epsilon: float = 0.0,
) -> Arrays:
    checks.scalar("alpha", alpha)
    arrays, static, wide = promotion.promote(arrays, {"alpha": alpha})
    split_rows = meshes.splits_rows(jax.typeof(arrays["x"]), feature_ndim)
    options = Options(
        alpha=static.get("alpha", 1.0),
        implementation=_backends.resolve(implementation, wide, split_rows),
        epsilon=checks.epsilon(epsilon, wide),
    )
    if unfused.is_unfused():
        formula = unfused.forward if signature is FORWARD else unfused.backward
        results = formula(arrays, options, feature_ndim, wide)
        results.pop("h", None)
        return _like_the_arguments(results, arrays)
    return call_jitted(
        _bind, arrays, signature=signature, options=options, feature_ndim=feature_ndim, wide=wide
    )


def _bind(
    arrays: Arrays, signature: Signature, options: Options, feature_ndim: int, wide: DType
) -> Arrays:
    layout = operands.layout(arrays["x"], feature_ndim, options)
    complete = operands.complete(signature, arrays, layout, wide)
    results = primitives.bind(Operation.on(complete, signature, options), complete)
    return _like_the_arguments(results, arrays)


def _like_the_arguments(results: Arrays, arrays: Arrays) -> Arrays:
    return {
        name: meshes.like(result, arrays[_LIKE[name]]) if name in _LIKE else result
        for name, result in results.items()
    }
