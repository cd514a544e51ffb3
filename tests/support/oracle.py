"""DeepNorm in NumPy float64, sharing no code with the product; and inputs to try it on."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

F32, BF16, F16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)

ALPHA, RATE = 1.75, 0.25  # The tests' alpha and rate of dropout, unless they give their own.
VECTORS = ("alpha", "branch_bias", "branch_scale")
# The static options that change results.
FORMULA = {"alpha", "norm", "zero_centered_gamma", "return_sum", "feature_ndim"}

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


def threefry(key, first, second):
    """Threefry-2x32-13, written from the paper's figure: a key goes in before each four rounds."""
    keys = [int(key[0]), int(key[1]), int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA]
    a, b = np.broadcast_arrays(np.uint64(first), np.uint64(second))
    for index, turn in enumerate([13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17]):
        if index % 4 == 0:
            step = index // 4
            a, b = a + keys[step % 3], (b + keys[(step + 1) % 3] + step) % 2**32
        a = (a + b) % 2**32
        b = (b * 2**turn % 2**32 + b // 2 ** (32 - turn)) ^ a
    return a, b


def mask(key, rate, shape, feature_ndim=1):
    rows, width = math.prod(shape[:-feature_ndim]), math.prod(shape[-feature_ndim:])
    words = threefry(key, np.arange(-(-width // 4)), np.arange(rows)[:, None])
    halves = np.stack(words, -1).astype("<u4").view("<u2").reshape(rows, -1)
    return (halves[:, :width] >= rate * 2**16).reshape(shape)


def solve_case(
    case,
    dy,
    rate=RATE,
    h=None,
    alpha=ALPHA,
    norm="layer",
    zero_centered_gamma=False,
    feature_ndim=None,
):
    """Each result and, for the parameters' gradients, the terms that they are sums of.

    Given the h that was returned, the norm is of that, and dy is the pair (dy, dh).
    """
    rate, key = rate if "dropout_key" in case else 0, case.get("dropout_key", (0, 0))
    defaults = {"alpha": alpha if "gx" in case else 1, "gx": 0, "branch_bias": 0, "branch_scale": 1}
    wide = {name: np.asarray(a).astype(np.float64) for name, a in (defaults | case).items()}
    x, gx, gamma, beta = (wide[name] for name in ("x", "gx", "gamma", "beta"))
    alpha, bias, scale = (wide[name] for name in VECTORS)
    feature_ndim = feature_ndim or gamma.ndim
    factor = mask(key, rate, x.shape, feature_ndim) / (1 - rate or 1)
    branch = np.where(factor, gx + bias, 0) * factor
    exact = alpha * x + branch * scale
    h, dy, dh = (exact, dy, 0) if h is None else (h, *dy)
    dy, gamma = np.asarray(dy).astype(np.float64), gamma + zero_centered_gamma
    ones = np.ones(x.shape[-feature_ndim:])
    found = solve((h, 0, ones, 0, dy * gamma), 1, norm=norm)
    n = found["y"]
    dh = found["dgx"] + np.asarray(dh).astype(np.float64)
    found |= {"y": n * gamma + beta, "h": exact, "dx": alpha * dh, "dgx": dh * scale * factor}
    terms = {"dalpha": dh * x, "dbranch_bias": found["dgx"], "dbranch_scale": dh * branch}
    terms |= {"dgamma": dy * n, "dbeta": dy}
    for name, each in terms.items():
        shape = wide[name[1:]].shape
        padded = (1,) * (x.ndim - len(shape)) + shape
        found[name] = each.sum(tuple(np.flatnonzero(np.equal(padded, 1)))).reshape(shape)
    return found, terms


def assert_case_within(results, case, dy, bounds=BOUNDS, rate=RATE, **options):
    """A scalar's gradient, or a gate's, cancels: its error is measured against its terms."""
    formula = {name: options[name] for name in options.keys() & FORMULA - {"return_sum"}}
    references, terms = solve_case(case, dy, rate, results.get("h"), **formula)
    for name, result in results.items():
        if name in terms and result.shape[-1:] != case["x"].shape[-1:]:
            size = abs(terms[name]).sum() / result.size
            assert abs(result - references[name]).max() <= bounds[F32] * size, name
        else:
            assert_within(results, references, bounds, [name])
