"""`layer_norm` and `rms_norm`: their accuracy, on ordinary and on hard inputs."""

import jax
import numpy as np
import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import ALONE, RMS
from tests.support.oracle import BF16, F16, F32

own_kernels = pytest.mark.own_kernels
NORMS = pytest.mark.parametrize("norm", ["layer", "rms"])


def inputs(shape=(16, 1024), dtype=F32, factor=1.0, offset=0.0, **more):
    case, dy = forms.inputs(shape, {}, dtype, **ALONE, **more)
    return case | {"x": (case["x"].astype(F32) * factor + offset).astype(dtype)}, dy


def check(implementation, case, dy, bounds=None, **options):
    """With no dgx to form it from, dx is rounded once on a GPU too."""
    results = harness.gradients(implementation, case, dy, **options)
    assert {name: a.dtype for name, a in results.items()} == {"y": dy.dtype} | {
        f"d{name}": a.dtype for name, a in case.items()
    }
    vendors = oracle.VENDOR_BOUNDS if harness.is_ascend(implementation) else oracle.BOUNDS
    oracle.assert_case_within(results, case, dy, bounds or vendors, **options)


@pytest.mark.both_routes
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 1001), F32, {"save": "output"}),
        ((700, 96), F32, {}),
        ((5, 40, 64), BF16, {"zero_centered_gamma": True}),
        ((16, 1024), F16, {"forward_mode": True}),
        ((700, 128), F32, RMS | {"zero_centered_gamma": True}),
        ((37, 203), BF16, RMS),
        ((2, 2**14 + 19), F16, RMS),
    ],
    ids=str,
)
def test_ordinary_inputs(implementation, shape, dtype, options):
    check(implementation, *inputs(shape, dtype), **options)


@own_kernels
@pytest.mark.parametrize(("dtype", "offset"), [(F32, 1e3), (F32, 1e5), (BF16, 1e2)], ids=str)
def test_mean_far_above_the_spread(implementation, dtype, offset):
    bounds = oracle.BOUNDS | {F32: 1e-6 + 1e-7 * offset}
    check(implementation, *inputs(dtype=dtype, offset=offset), bounds)


@own_kernels
@NORMS
def test_an_outlier_in_the_first_column(implementation, norm):
    case, dy = inputs()
    case["x"][:, 0] = 1e4
    results = harness.gradients(implementation, case, dy, norm=norm)
    for name in ("y", "dbeta"):
        assert oracle.error(results[name], oracle.solve_case(case, dy, norm=norm)[0][name]) <= 1e-6
    oracle.assert_case_within({"dx": results["dx"]}, case, dy, norm=norm)


@own_kernels
@NORMS
def test_float16_whose_squares_overflow(implementation, norm):
    case, dy = inputs(dtype=F16, factor=12000)
    check(implementation, case, dy * F16.type(1000), norm=norm)


@own_kernels
@pytest.mark.parametrize("width", [7, 96, 1000])
def test_constant_rows_are_exact_when_they_are_products(implementation, width):
    """A compiler that fused the product into `x - mean` would leave its rounding there."""
    case, dy = inputs((6, width))
    case["x"] = np.float32([[0], [0.1], [1e3 + 0.1], [-777.7], [3e7], [1e-3]]) + 0 * case["x"]
    norm = harness.ours(implementation)
    function = harness.with_gradients(lambda x, **rest: norm(3.1 * x, **rest))
    results = harness.run(implementation, function, case, dy)
    np.testing.assert_array_equal(results["y"], np.broadcast_to(case["beta"], dy.shape))
    np.testing.assert_array_equal(results["dgamma"], 0)


@own_kernels
@NORMS
def test_a_bad_row_is_nan_and_stays_in_its_row(implementation, norm):
    case, dy = inputs((19, 64))
    case["x"][[1, 8, 17], 5] = np.inf, np.nan, 1e30
    results = harness.gradients(implementation, case, dy, norm=norm)
    for name in ("y", "dx"):
        assert np.isnan(results[name][[1, 8, 17]]).all()
        assert np.isfinite(np.delete(results[name], [1, 8, 17], 0)).all()


@pytest.mark.handlers
@own_kernels
def test_the_kernels_read_no_gx_and_write_no_dgx(implementation):
    text = jax.jit(harness.with_gradients(harness.ours(implementation))).lower(*inputs()).as_text()
    assert '"x gamma beta -> y mean rstd"' in text
    assert '"dy x gamma mean rstd -> dx dbeta dgamma"' in text


@pytest.mark.parametrize(("save", "expected"), [("inputs", "x"), ("output", "y")])
def test_the_backward_keeps_one_activation(save, expected):
    assert harness.kept(["x", "gamma", "beta"], save=save, **ALONE) == {expected}


@own_kernels
def test_no_row_meets_another_rows_statistics(implementation):
    """The CPU takes narrow rows in fours, and repeats the last one to fill those."""
    case, dy = inputs((17, 8))
    case["x"][1], case["x"][16] = 1, 2.0**120
    assert np.isfinite(harness.gradients(implementation, case, dy)["dgamma"]).all()
