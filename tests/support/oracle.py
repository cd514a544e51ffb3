"""DeepNorm in NumPy float64, sharing no code with the product; and inputs to try it on."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

F32, BF16, F16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)

# The pairs of dtypes for x and gx that our own kernels are compiled for.
KERNEL_DTYPES = [(F32, F32), (BF16, BF16), (F16, F16), (F32, BF16), (F32, F16)]

BOUNDS = {F32: 1e-6, F16: 3e-4, BF16: 2.2e-3}
GPU_GRAD_BOUNDS = BOUNDS | {"dx": 1.5}  # A factor on its 16-bit bounds, for a second rounding.
VENDOR_BOUNDS = {F32: 2**-13, F16: 2**-10, BF16: 2**-7}

# The worst element may be off by this many bounds, of its row's largest value. One rounding of that
# value alone is nearly 2.
WORST = 3


class Inputs(NamedTuple):
    x: np.ndarray
    gx: np.ndarray
    gamma: np.ndarray
    beta: np.ndarray
    dy: np.ndarray


def inputs(shape, dtype=F32, gx_dtype=None, parameter_dtype=F32, features=None, seed=0):
    """No two arrays are alike and dy's mean is not zero, so that a swap or a lost term shows."""
    rng, features = np.random.default_rng(seed), features or shape[-1:]
    x, gx, dy = (rng.standard_normal(shape, np.float32) for _ in range(3))
    return Inputs(
        x.astype(dtype),
        gx.astype(gx_dtype or dtype),
        rng.uniform(0.5, 1.5, features).astype(parameter_dtype),
        rng.uniform(-0.5, 0.5, features).astype(parameter_dtype),
        (dy + 0.5).astype(dtype),
    )


def solve(case, alpha, epsilon=1e-6, norm="layer"):
    x, gx, gamma, beta, dy = (np.asarray(array).astype(np.float64) for array in case)
    rows, features = tuple(range(x.ndim - gamma.ndim)), tuple(range(-gamma.ndim, 0))
    h = alpha * x + gx
    centred = norm == "layer"
    mean = h.mean(features, keepdims=True) * centred
    c = h - mean
    variance = (c * c).mean(features, keepdims=True) + epsilon
    # The chain rule through the variance and the mean, not the product's closed form.
    dn = dy * gamma
    dvariance = (dn * c).sum(features, keepdims=True) * -0.5 * variance**-1.5
    dc = dn / np.sqrt(variance) + dvariance * 2 * c / gamma.size
    dh = dc - dc.mean(features, keepdims=True) * centred
    n = c / np.sqrt(variance)
    return {
        "y": n * gamma + beta,
        "mean": mean,
        "rstd": variance**-0.5,
        "dx": alpha * dh,
        "dgx": dh,
        "dbeta": dy.sum(rows),
        "dgamma": (dy * n).sum(rows),
    }


def error(result, reference):
    assert result.shape == reference.shape
    difference = np.linalg.norm((np.asarray(result).astype(np.float64) - reference).ravel())
    return difference and difference / np.linalg.norm(reference.ravel())


def worst_error(result, reference, by_rows=True):
    """The largest error of an element, over the largest value in its row or else in the array."""
    # A narrow row may be all cancellation.
    axis = -1 if by_rows and reference.ndim and reference.shape[-1] >= 17 else None
    difference = abs(np.asarray(result).astype(np.float64) - reference).max(axis, initial=0)
    largest = abs(reference).max(axis, initial=float(ml_dtypes.finfo(result.dtype).tiny))
    return np.max(difference / largest, initial=0)


def off_centre(references):
    """The float32 bound for rows whose mean is far above their spread."""
    return {F32: 1e-6 + 1e-7 * abs(references["mean"] * references["rstd"]).max()}


def assert_within(results, references, bounds=BOUNDS, names=("y", "dx", "dgx", "dbeta", "dgamma")):
    for name in names:
        result, reference = results[name], references[name]
        factor = bounds.get(name, 1) if result.dtype.itemsize == 2 else 1
        bound = bounds[result.dtype] * factor
        worst = worst_error(result, reference)
        assert worst <= WORST * bound, ("worst element", name, worst, WORST * bound)
        if result.dtype != F32 and result.size < 1000:  # Too few roundings to average out.
            bound = (2 * error(reference.astype(result.dtype), reference) + bounds[F32]) * factor
        assert error(result, reference) <= bound, (name, error(result, reference), bound)


def mapped(axes, size=3, shape=(4, 5, 24)):
    """The case, with a new axis of different values in each array that has one."""
    case, others = inputs(shape), [inputs(shape, seed=seed) for seed in range(size)]
    return [
        array if axis is None else np.stack([other[i] for other in others], axis)
        for i, (array, axis) in enumerate(zip(case, axes, strict=True))
    ]
