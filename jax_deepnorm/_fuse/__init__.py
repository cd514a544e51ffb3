"""`fuse`: finds the norms that a traced program writes out in jnp, and calls ours instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar, cast

import numpy as np

from jax_deepnorm import _backends
from jax_deepnorm._backends import Implementation
from jax_deepnorm._call import checks
from jax_deepnorm._fuse import jitted, models, trees
from jax_deepnorm._fuse.fuser import Fuser
from jax_deepnorm._fuse.report import Report
from jax_deepnorm._fuse.tracing import Call

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Result_co = TypeVar("_Result_co", covariant=True)


class Fused(Protocol[_P, _Result_co]):
    """What `fuse` returns."""

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _Result_co: ...

    def report(self, *args: _P.args, **kwargs: _P.kwargs) -> Report: ...


def fuse(
    fn: Callable[_P, _R], *, implementation: Implementation | None = None, dropout: bool = False
) -> Fused[_P, _R]:
    """Runs `fn` with its layer norms and RMS norms on our kernels, however they are written.

    ```python
    import jax
    import jax.numpy as jnp

    import jax_deepnorm


    @jax_deepnorm.fuse
    def loss(scale, x):
        y = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale
        return jnp.sin(y).sum()


    scale, x = jnp.ones(64), jax.random.normal(jax.random.key(0), (8, 64))
    gradient = jax.jit(jax.grad(loss))(scale, x)

    found = loss.report(scale, x)
    print(found)
    assert found[0].fused, found[0].reason
    ```

    Each call traces `fn`, and replaces each norm that is written out in jnp with `layer_norm` or
    `rms_norm`, together with its scale, its shift and its last cast. A formula is replaced only if
    it is that norm in exact arithmetic, so results and gradients differ by rounding alone. They
    keep their dtypes and shardings. On Ascend, whose operator is `LayerNorm(alpha*x + gx)`, a
    layer norm's residual sum is taken in too.

    It looks inside `jit`, `scan`, `while_loop`, `cond`, `checkpoint` and `shard_map`, and the
    result works under every transform. Apply it before you differentiate: `jax.grad(fuse(loss))`.

    It warns once if `fn` has no norm that is ours or that became ours, and once if a norm was left
    alone because it is already differentiated. Under `jax.disable_jit()`, `fn` runs as it is
    written.

    Args:
        fn: Any function or model that JAX can trace. Its arguments and results may hold Python
            values and nnx modules, and it may update its arguments. As under `jax.jit`, it may not
            branch on an array's value, or store an array in a global or a closure, and the arrays
            that it returns must be in pytrees.
        implementation: The backend for the norms that it replaces, as in `deep_norm`.
        dropout: Whether `norm(alpha*x + dropout(gx + bias))` becomes one `deep_norm`, with or
            without alpha and the bias. It gets the model's own key and rate, but draws
            `dropout_mask(key, rate, shape)`, so other elements are dropped. A dropout keeps its own
            mask unless its rate is static, it has a draw for each element, and nothing else reads
            its key, its mask or its result.

    Returns:
        A function with `fn`'s arguments and results. If `fn` is a pytree, such as an Equinox or an
            nnx model, so is this, with the same leaves. Its method `report` takes the same
            arguments, or `jax.ShapeDtypeStruct`s for the arrays, and only traces. As `jit` does, it
            traces NumPy's floating-point arrays too. It returns a sequence with an entry for each
            norm, in the program's order, which prints as a short table. An entry has `fused`, a
            boolean; `reason`, which says why not and is otherwise empty; `name`, its name scope;
            `source`, its line of code; and `parts`, which has any of "sum", "bias" and "dropout".
    """
    if not callable(fn):
        raise TypeError(f"fuse needs a function, such as a model's apply or a loss, got {fn!r}.")
    _backends.resolve(implementation, np.dtype(np.float32), split_rows=False)  # Checks the name.
    fuser = Fuser(implementation, checks.flag("dropout", dropout))
    if trees.is_nnx(fn):
        return cast(Fused[_P, _R], models.fused_nnx(fn, fuser))
    if not trees.is_leaf(fn):
        return cast(Fused[_P, _R], models.FusedPytree(fn, fuser))

    run = jitted.runner(fn, fuser)

    @functools.wraps(fn, updated=())  # A callable model's attributes are not to be copied.
    def fused(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return cast(_R, run(Call(fn, args, kwargs)))

    def report(*args: _P.args, **kwargs: _P.kwargs) -> Report:
        return fuser.report(Call(fn, args, kwargs))

    fused.report = report  # type: ignore[attr-defined]
    return cast(Fused[_P, _R], fused)
