"""What `python -m jax_deepnorm` checks of a backend, against NumPy."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_deepnorm._api import deep_norm, deep_norm_fwd, deep_norm_grad, dropout_mask, layer_norm
from jax_deepnorm._backends import Implementation, known_answer
from jax_deepnorm._backends.base import Backend
from jax_deepnorm._backends.known_answer import ALPHA, EPSILON, compare, solve
from jax_deepnorm._backends.status import find_device
from jax_deepnorm._op.options import Norm, Save
from jax_deepnorm._op.signatures import Arrays

_RATE = 0.25
_VECTORS = ("gamma", "beta", "alpha", "branch_bias", "branch_scale")


class Case(NamedTuple):
    shape: tuple[int, int]
    x_dtype: DTypeLike
    gx_dtype: DTypeLike | None  # None is `layer_norm`.
    norm: Norm = "layer"
    save: Save = "inputs"
    return_sum: bool = False
    y_dtype: DTypeLike | None = None


# For a backend that is checked in depth. Their shapes reach each CUDA kernel.
CASES = (
    Case((2500, 768), "float32", "float32"),
    Case((1100, 2048), "float32", "bfloat16"),
    Case((300, 5120), "bfloat16", "bfloat16", save="output"),
    Case((67, 128), "float32", "bfloat16", "rms", return_sum=True),
    Case((9, 20000), "float16", "float16"),
    Case((33, 1001), "float32", "float32", return_sum=True),
    Case((67, 1024), "float32", "bfloat16", return_sum=True, y_dtype="bfloat16"),
    Case((500, 96), "float32", None, y_dtype="float16"),
)


def check(backend: Backend | None) -> None:
    """Raises if the backend gives a wrong answer. `None` checks what `implementation=None` runs."""
    name = cast(Implementation | None, backend and backend.name)

    def forward(arrays: Arrays) -> Arrays:
        return deep_norm_fwd(**arrays, alpha=ALPHA, epsilon=EPSILON, implementation=name)._asdict()

    def backward(arrays: Arrays) -> Arrays:
        return deep_norm_grad(**arrays, alpha=ALPHA, implementation=name)._asdict()

    def rms(arrays: Arrays) -> Arrays:
        x, gx, gamma, beta = arrays["x"], arrays["gx"], arrays["gamma"], arrays.get("beta")
        y = deep_norm(
            x, gx, gamma, beta, alpha=ALPHA, epsilon=EPSILON, norm="rms", implementation=name
        )
        return {"y": y}

    def rms_backward(arrays: Arrays) -> Arrays:
        _, vjp = jax.vjp(rms, {operand: arrays[operand] for operand in ("x", "gx", "gamma")})
        return {f"d{operand}": each for operand, each in vjp({"y": arrays["dy"]})[0].items()}

    device = find_device(backend)[0] if backend else jax.local_devices()[0]
    there = functools.partial(known_answer.on_device, device=device)
    if not backend or backend.has("layer"):
        known_answer.check("layer", there(forward), there(backward))
    if not backend or backend.has("rms"):
        known_answer.check("rms", there(rms), there(rms_backward))
    if backend and backend.checked_in_depth:
        with jax.default_device(device):
            _check_cases(name)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _found(implementation: Implementation | None, case: Case, given: Arrays, key: Array) -> Arrays:
    def ours(arrays: Arrays) -> Arrays:
        if case.gx_dtype is None:
            x, gamma, beta = (arrays[name] for name in ("x", "gamma", "beta"))
            y = layer_norm(
                x, gamma, beta, epsilon=EPSILON, dtype=case.y_dtype, implementation=implementation
            )
            return {"y": y}
        outputs = deep_norm(
            *(arrays[name] for name in ("x", "gx", "gamma", "beta")),
            alpha=arrays["alpha"],
            epsilon=EPSILON,
            branch_bias=arrays["branch_bias"],
            branch_scale=arrays["branch_scale"],
            dropout_rate=_RATE,
            dropout_key=key,
            norm=case.norm,
            return_sum=case.return_sum,
            implementation=implementation,
            save=case.save,
            dtype=case.y_dtype,
        )
        return dict(zip("yh", jax.tree.leaves(outputs), strict=False))

    outputs, vjp = jax.vjp(ours, {n: a for n, a in given.items() if n not in ("dy", "dh")})
    (gradients,) = vjp({name: given[f"d{name}"] for name in outputs})
    return {**outputs, **{f"d{name}": gradient for name, gradient in gradients.items()}}


def _check_cases(implementation: Implementation | None) -> None:
    """`deep_norm` with its options. The inputs are fresh, so stale memory cannot pass."""
    rng = np.random.default_rng()
    for case in CASES:
        dtypes = {"x": case.x_dtype, "gx": case.gx_dtype, "dy": case.y_dtype or case.x_dtype}
        dtypes["dh"] = case.x_dtype if case.return_sum else None
        given = {n: jnp.asarray(rng.normal(0.5, 1, case.shape), d) for n, d in dtypes.items() if d}
        tolerance = max(1e-5, *(float(jnp.finfo(array.dtype).eps) for array in given.values()))
        vectors = _VECTORS if case.gx_dtype else _VECTORS[:2]
        given |= {n: jnp.asarray(rng.uniform(0.5, 2, case.shape[1]), "float32") for n in vectors}
        key = jax.random.key(int(rng.integers(2**31)))
        found = _found(implementation, case, given, key)
        exact = {name: np.asarray(array, np.float64) for name, array in given.items()}
        exact["mask"] = np.asarray(dropout_mask(key, _RATE, case.shape)) / (1 - _RATE)
        if case.gx_dtype is None:
            exact |= {"gx": 0 * exact["x"], "alpha": np.ones(())}
        compare(found, solve(exact, case.norm), tolerance, f" in {case}")
