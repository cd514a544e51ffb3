"""The operation in NumPy float64, and a quick check of a device against it."""

import concurrent.futures
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jax_deepnorm._op.options import Norm
from jax_deepnorm._op.signatures import Arrays

ALPHA, EPSILON, SHAPE = 1.5, 1e-5, (8, 64)

# Loose enough for the vendor's kernels, and far below what a wrong or unwritten result gives.
_TOLERANCE = 1e-3

Exact = Mapping[str, np.typing.NDArray[np.float64]]
Operation = Callable[[Exact], Arrays]


def solve(given: Exact, norm: Norm = "layer") -> Exact:
    """Every result, for a matrix of rows. "mask" holds dropout's factor for each element."""
    defaults = {"alpha": ALPHA, "branch_bias": 0, "branch_scale": 1, "mask": 1, "dh": 0}
    a = {name: np.asarray(value, np.float64) for name, value in {**defaults, **given}.items()}
    branch, centres = (a["gx"] + a["branch_bias"]) * a["mask"], norm == "layer"
    h, t = a["alpha"] * a["x"] + branch * a["branch_scale"], a["dy"] * a["gamma"]
    mean = centres * h.mean(1, keepdims=True)
    rstd = (np.square(h - mean).mean(1, keepdims=True) + EPSILON) ** -0.5
    n = (h - mean) * rstd
    dh = rstd * (t - centres * t.mean(1, keepdims=True) - n * (t * n).mean(1, keepdims=True))
    dh += a["dh"]
    dgx = dh * a["branch_scale"] * a["mask"]
    terms = {"dbeta": a["dy"], "dgamma": a["dy"] * n, "dalpha": dh * a["x"]}
    terms |= {"dbranch_bias": dgx, "dbranch_scale": dh * branch}
    # In the order in which they are computed, so that `compare` names the first that goes wrong.
    found = {"h": h, "mean": mean, "rstd": rstd, "y": n * a["gamma"] + a["beta"]}
    found |= {"dx": a["alpha"] * dh, "dgx": dgx}
    return found | {name: term.sum(0) for name, term in terms.items()}


def compare(results: Arrays, expected: Exact, tolerance: float, where: str = "") -> None:
    for name, reference in expected.items():
        if name not in results:
            continue
        difference = np.asarray(results[name], np.float64) - reference
        error = np.linalg.norm(difference) / np.linalg.norm(reference)
        if not error <= tolerance:
            raise RuntimeError(f"{name} has a relative error of {error:.1e}{where}")


def on_device(function: Callable[[Arrays], Arrays], device: jax.Device | None) -> Operation:
    """Runs it there in float32, even while the caller's program is being traced or lowered."""

    def run(arrays: Exact) -> Arrays:
        operands = {n: jax.device_put(a.astype(np.float32), device) for n, a in arrays.items()}
        with jax.disable_jit(False):  # A bare custom call has no eager form.
            return dict(jax.device_get(jax.jit(function)(operands)))

    def in_a_new_thread(arrays: Exact) -> Arrays:  # Which has no trace or mesh context.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(run, arrays).result()

    return in_a_new_thread


def check(norm: Norm, forward: Operation, backward: Operation) -> None:
    """Raises RuntimeError for a wrong result. The inputs are fresh, so stale memory cannot pass."""
    rng = np.random.default_rng()
    x, gx, dy = rng.standard_normal((3, *SHAPE)) + 0.5
    gamma, beta = rng.standard_normal((2, SHAPE[1]))
    expected = solve({"x": x, "gx": gx, "gamma": gamma, "beta": beta, "dy": dy}, norm)
    names = ("mean", "rstd") if norm == "layer" else ("rstd",)
    statistics = {name: expected[name] for name in names}
    results = {
        **forward({"x": x, "gx": gx, "gamma": gamma, "beta": beta}),
        **backward({"dy": dy, "x": x, "gx": gx, "gamma": gamma, **statistics}),
    }
    compare(results, expected, _TOLERANCE)
