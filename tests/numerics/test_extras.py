"""A bias, dropout and scales: their accuracy, and faults that other kernels have shipped."""

import itertools

import jax
import numpy as np
import pytest

from jax_deepnorm import dropout_mask
from tests.numerics.ramp import DY, GAMMA, RAMP, X, assert_close
from tests.support import forms, harness, oracle
from tests.support.forms import FUSED, GATED, USUAL
from tests.support.harness import check
from tests.support.oracle import BF16, F16, F32, KERNEL_DTYPES, RATE

own_kernels = pytest.mark.own_kernels

RAMP_Y = [-1.341641, -0.447214, 0.447214, 1.341641]
RAMP_DGX = np.array([0.134164, -0.178885, -0.044721, 0.089443])


def describe(options):
    if not isinstance(options, dict):
        return " ".join(map(str, options)) if isinstance(options, tuple) else options
    return " ".join(f"{name}={shape}" for name, shape in options.items())


ALONE = [{name: shape} for name in ("alpha", "branch_scale") for shape in ((), "G")]
ALONE += [{"branch_bias": "G"}, {"dropout_key": ()}, {"branch_scale": (6, 7, 70)}]


@pytest.mark.parametrize(
    ("options", "save"),
    [
        *zip(ALONE, itertools.cycle(["inputs", "output"])),
        (USUAL, "output"),
        (GATED, "inputs"),
        (GATED, "output"),
    ],
    ids=describe,
)
def test_each_option(implementation, options, save):
    check(implementation, *forms.inputs((6, 7, 70), options), save=save)


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        *((FUSED, d) for d in [*KERNEL_DTYPES, (BF16, F16)]),
        (USUAL, (BF16, BF16)),
        (USUAL, (F32, F16)),
    ],
    ids=describe,
)
def test_dtypes(implementation, options, dtypes):
    case, dy = forms.inputs((37, 203), options, *dtypes)
    results = check(implementation, case, dy)
    keep = dropout_mask(case["dropout_key"], RATE, dy.shape)
    np.testing.assert_array_equal(results["dgx"] != 0, keep)


@pytest.mark.handlers
@pytest.mark.own_kernels
@pytest.mark.parametrize(
    ("shape", "dtypes", "kind", "options"),
    [
        ((300, 768), (BF16, BF16), USUAL, {}),
        ((300, 200), (F32, F16), FUSED, {"save": "output"}),
        ((70, 1536), (F32, BF16), FUSED, forms.SUM),
        ((37, 5120), (F16, F16), USUAL, forms.RMS | forms.SUM),
        ((11, 12288), (F32, F32), USUAL, {"save": "output"}),
        ((11, 16384), (BF16, BF16), FUSED, forms.RMS),
    ],
    ids=["768", "200", "1536", "5120", "12288", "16384"],
)
def test_widths_that_fill_whole_vectors(implementation, shape, dtypes, kind, options):
    """CUDA has kernels of their own for these. Run twice, they give the same bits."""
    case, dy = forms.inputs(shape, kind, *dtypes)
    dy = forms.cotangents(dy, **options)
    results = check(implementation, case, dy, **options)
    harness.assert_close(harness.gradients(implementation, case, dy, **options), results, 0)


def test_16_bit_options(implementation):
    case, dy = forms.inputs((16, 1024), FUSED, BF16)
    check(implementation, case | {name: case[name].astype(BF16) for name in oracle.VECTORS}, dy)


def test_bias_added_after_the_statistics_or_twice(implementation):
    results = harness.gradients(implementation, RAMP | {"branch_bias": DY}, DY, alpha=2, epsilon=0)
    assert_close(results["y"], [-1.171700, -0.650945, 0.390567, 1.432078])
    assert_close(results["dbranch_bias"], [0.211833, -0.229486, -0.070611, 0.088264])


@own_kernels
def test_bias_added_in_16_bits(implementation):
    case = RAMP | {"x": 0 * X, "gx": np.full(4, 256, BF16), "branch_bias": (X / 4).astype(BF16)}
    assert_close(harness.gradients(implementation, case, DY, epsilon=0)["y"], RAMP_Y)


@pytest.mark.parametrize("kind", ["static", "scalar", "vector"])
def test_a_scale_missing_from_the_backward(implementation, kind):
    traced = {"scalar": {"branch_scale": np.float32(0.5)}, "vector": {"branch_scale": GAMMA / 2}}
    case, static = RAMP | traced.get(kind, {}), {"alpha": 2, "epsilon": 0, "branch_scale": 0.5}
    results = harness.gradients(implementation, case, DY, **static)
    assert_close(results["dgx"], RAMP_DGX / 2)
    assert_close(results["dx"], RAMP_DGX * 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(FUSED, {}), (FUSED, {"save": "output"}), (GATED, {}), (GATED, {"forward_mode": True})],
    ids=["fused", "output", "gated", "forward_mode"],
)
def test_a_dropped_inf_is_zero(implementation, kind, options):
    case, dy = forms.inputs((5, 40), kind)
    dropped = ~oracle.mask(case["dropout_key"], RATE, dy.shape)
    case["gx"][dropped] = np.resize([np.inf, -np.inf, np.nan], dropped.sum())
    assert not check(implementation, case, dy, **options)["dgx"][dropped].any()


def test_rate_one_drops_all(implementation):
    case, dy = forms.inputs((5, 40))
    case["gx"][0, 0] = np.inf
    results = harness.gradients(implementation, case, dy, rate=1)
    oracle.assert_case_within(results, case, dy, harness.bounds(implementation), rate=1)
    assert not any(results[name].any() for name in ("dgx", "dbranch_bias", "dbranch_scale"))


def test_rate_zero_is_the_program_without_dropout():
    case, dy = forms.inputs((5, 40), USUAL)
    function = jax.jit(harness.with_gradients(harness.ours(None, rate=0)))
    without = {name: array for name, array in case.items() if name != "dropout_key"}
    assert function.lower(case, dy).as_text() == function.lower(without, dy).as_text()


@own_kernels
def test_constant_rows_stay_exact(implementation):
    """h must be rounded alike in every pass, whatever it is made of."""
    case, dy = forms.inputs((4, 203), {name: "G" for name in oracle.VECTORS})
    case |= {
        n: np.broadcast_to(case[n][..., :1], case[n].shape) for n in ("x", "gx", *oracle.VECTORS)
    }
    results = harness.gradients(implementation, case, dy, only=["gamma"])
    np.testing.assert_array_equal(results["y"], np.broadcast_to(case["beta"], dy.shape))
    np.testing.assert_array_equal(results["dgamma"], 0)
