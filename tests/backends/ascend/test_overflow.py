"""Rows that the vendor's operators get wrong are NaN, on chips that overflow or that saturate."""

import jax
import numpy as np
import pytest

from jax_deepnorm import export_checks
from jax_deepnorm._backends.ascend import backend, overflow, probe
from tests.support import forms, harness, oracle
from tests.support.oracle import BF16, F16, F32

NORMS = "layer", "rms"
WIDTH = 64


def saturates(norm):
    return probe.saturates(backend._Unguarded, "cpu", norm)


def spoilt(dtype):
    """A case whose even rows are ordinary, and whose odd ones overflow or hold an inf or a NaN."""
    case, dy = forms.inputs((12, WIDTH), {}, dtype)
    case["x"][1, 3], case["gx"][3, 0], case["x"][5, -1] = np.inf, np.nan, -np.inf
    # No finite float16 row can overflow.
    case["x"][7::2, 5] = np.inf if dtype == F16 else np.float32([3e19, -1e30, 1e38]).astype(dtype)
    return case, dy


def assert_only_odd_rows_are_nan(results, case, dy, norm):
    ordinary = {name: a[::2] if a.ndim == 2 else a for name, a in case.items()}
    references = oracle.solve_case(ordinary, dy[::2], norm=norm)[0]
    for name in ("y", "dx", "dgx"):
        result = np.asarray(results[name])
        assert np.isnan(result[1::2].astype(F32)).all(), name
        assert oracle.error(result[::2], references[name]) < oracle.VENDOR_BOUNDS[result.dtype]
    assert np.isnan(results["dgamma"]).all()
    assert oracle.error(results["dbeta"], dy.astype(float).sum(0)) < oracle.VENDOR_BOUNDS[dy.dtype]


def check_bad_rows(route, norm, dtype):
    case, dy = spoilt(dtype)
    assert_only_odd_rows_are_nan(harness.gradients(route, case, dy, norm=norm), case, dy, norm)


def check_every_scale(route, norm):
    """Values from 1e10 to 1e37. DeepNorm's backward loses rstd**3 well before the sum overflows."""
    case, dy = forms.inputs((55, WIDTH), {})
    scales = np.logspace(10, 37, 55, dtype=F32)[:, None]
    case |= {"x": case["x"] * scales, "gx": case["gx"] * scales}
    results, references = (
        harness.gradients(route, case, dy, norm=norm),
        oracle.solve_case(case, dy, norm=norm)[0],
    )
    for name, finite_up_to in {"y": 1e17, "dx": 1e17 if norm == "rms" else 1e12}.items():
        for scale, row, reference in zip(scales, results[name], references[name], strict=True):
            if scale <= finite_up_to or not np.isnan(row).all():
                assert oracle.error(row, reference) < oracle.VENDOR_BOUNDS[F32], (name, scale)


def check_tiny_rows(route):
    """With no epsilon, values from 1e-10 to 1e-15. DeepNorm's backward overflows in rstd**3."""
    case, scales = oracle.inputs((21, WIDTH)), np.logspace(-10, -15, 21, dtype=F32)[:, None]
    case = case._replace(x=case.x * scales, gx=case.gx * scales)
    found, exact = harness.solve(route, case, epsilon=0), oracle.solve(case, oracle.ALPHA, 0)
    for scale, row, reference in zip(scales, found["dx"], exact["dx"], strict=True):
        if scale > 1e-12 or not np.isnan(row).all():
            assert oracle.error(row, reference) < oracle.VENDOR_BOUNDS[F32], scale
    assert np.isnan(found["dx"][-1]).all()


def check_nan_in_dy(route, norm):
    """Loss scaling finds its overflows by this."""
    case, dy = forms.inputs((4, WIDTH), {}, F16)
    dy[2, 7] = np.nan
    results = harness.gradients(route, case, dy, norm=norm)
    assert np.isnan(results["dx"]).sum(1).tolist() == [0, 0, WIDTH, 0]
    for name in ("dgamma", "dbeta"):
        assert np.flatnonzero(np.isnan(results[name])).tolist() == [7]


def check_nan_in_parameters(route, norm):
    """A run that has diverged must not look healthy."""
    case, dy = forms.inputs((4, WIDTH), {}, F16)
    case["gamma"][3] = case["beta"][9] = np.nan
    results = harness.gradients(route, case, dy, norm=norm)
    assert np.flatnonzero(np.isnan(results["y"]).all(0)).tolist() == [3, 9]
    assert np.isnan(results["y"]).sum() == 2 * 4 and np.isnan(results["dx"]).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_bad_rows_are_nan_and_no_others(route, norm, dtype):
    check_bad_rows(route, norm, dtype)


@pytest.mark.parametrize("norm", NORMS)
def test_each_scale_is_right_or_nan(route, norm):
    check_every_scale(route, norm)


def test_tiny_rows_are_right_or_nan(route):
    check_tiny_rows(route)
    assert not saturates("layer")  # So this card is spared the checks for inf.


@pytest.mark.parametrize("norm", NORMS)
def test_without_the_guard_the_stand_in_is_finite_and_wrong(cann, monkeypatch, norm):
    monkeypatch.setattr(overflow, "Guarded", lambda kernel, *_: kernel)
    case, _ = forms.inputs((3, 37), {})  # A shape of its own, so that no other test meets this.
    case["x"] *= 1e20
    y = harness.run("ascend", harness.ours("ascend", norm=norm), *case.values(), kernels=["fwd"])
    np.testing.assert_array_equal(y, np.broadcast_to(case["beta"], y.shape))


@pytest.mark.slow
@pytest.mark.parametrize("soc", ["Ascend310P3", "Ascend910B3"])
def test_a_card_that_saturates(cann, tmp_path, soc):
    """The 310P always does, and an A2 can be set to. It also runs an export from another card."""
    case, dy = spoilt(F32)
    function = jax.jit(harness.with_gradients(harness.ours("ascend", norm="rms")))
    exported = jax.export.export(function, disabled_checks=export_checks())(case, dy)
    (tmp_path / "export").write_bytes(exported.serialize())
    script = """
        import os, pathlib, sys, jax, pytest
        from tests.backends.ascend.test_overflow import *
        from tests.numerics import test_replacements as replacements
        from tests.support import stand_ins
        cann = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"])
        cann.set_to_saturate()
        stand_ins.pose_on_cpu("resident", pytest.MonkeyPatch())
        for route, dtype in [("ascend", F32), ("resident", F16)]:
            for norm in NORMS:
                check_bad_rows(route, norm, dtype)
                check_every_scale(route, norm)
                check_nan_in_dy(route, norm)
                check_nan_in_parameters(route, norm)
                replacements.check_padding(route, norm, 40, F32)
                assert saturates(norm)
            check_tiny_rows(route)
        loaded = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        assert_only_odd_rows_are_nan(loaded.call(*spoilt(F32)), *spoilt(F32), "rms")
        assert cann.violations() == ""
    """
    harness.python(script, tmp_path / "export", FAKE_CANN_SOC=soc)
