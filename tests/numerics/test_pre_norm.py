"""The RMS norm, 1 + gamma and `return_sum`: their accuracy, and known faults."""

import numpy as np
import pytest

from jax_deepnorm import deep_norm
from tests.numerics.ramp import DY, GAMMA, GX, RAMP, X, assert_close
from tests.support import forms, harness
from tests.support.forms import FUSED, GATED, PRE_NORM, RMS, SUM, USUAL
from tests.support.harness import MODES, SAVES, check
from tests.support.oracle import BF16, F16, F32, KERNEL_DTYPES

EXACT = {"alpha": 2, "epsilon": 0}


def with_dh(case, dy):
    return case, forms.cotangents(dy, **SUM)


@pytest.mark.parametrize(
    ("dtypes", "kind", "options"),
    [
        ((F32, F32), {}, {}),
        ((BF16, BF16), {}, {"zero_centered_gamma": True}),
        ((F16, F16), USUAL, {}),
        ((F32, BF16), FUSED, {"save": "output"}),
        ((F32, F16), GATED, {"forward_mode": True}),
    ],
    ids=["bare", "1 + gamma", "usual", "all, save=output", "gated, forward_mode"],
)
@pytest.mark.both_routes
def test_rms(implementation, dtypes, kind, options):
    check(implementation, *forms.inputs((37, 203), kind, *dtypes), **RMS, **options)


@pytest.mark.parametrize(
    ("dtypes", "kind", "options"),
    [
        ((F32, F32), FUSED, {}),
        ((BF16, BF16), USUAL, {}),
        ((F16, F16), {}, {"alpha": 1.75, "zero_centered_gamma": True}),
        ((F32, BF16), GATED, {}),
        ((BF16, F32), {}, {}),  # No kernel takes these two as they are.
        ((BF16, F16), FUSED, {"forward_mode": True}),
    ],
    ids=["all", "usual", "1 + gamma", "gated", "a wider branch", "forward_mode"],
)
def test_return_sum(implementation, dtypes, kind, options):
    """The oracle normalises the h that was returned, so this fails if y is of the unrounded one."""
    check(implementation, *with_dh(*forms.inputs((37, 203), kind, *dtypes)), **SUM, **options)


@pytest.mark.parametrize("dtypes", [*KERNEL_DTYPES[:2], (F32, BF16), (BF16, F32)], ids=str)
@pytest.mark.both_routes
def test_a_pre_norm_step(implementation, dtypes):
    case, dy = forms.inputs((37, 203), {"branch_bias": "G"}, *dtypes)
    check(implementation, *with_dh(case, dy), **PRE_NORM)


@pytest.mark.parametrize("used", [0, 1], ids=["y", "h"])
def test_only_one_output_is_used(implementation, used):
    def transform(norm):
        return harness.with_gradients(lambda **case: norm(**case)[used])

    case, dy = forms.inputs((5, 40), USUAL)
    results = harness.run(implementation, transform(harness.ours(implementation, **SUM)), case, dy)
    references = transform(lambda **case: harness.plain(**case, **SUM))(case, dy)
    harness.assert_close(results, references, max(harness.bounds(implementation)[F32], 1e-5))


@MODES
def test_rms_subtracts_a_mean_somewhere(implementation, options):
    results = harness.gradients(implementation, RAMP, DY, **EXACT, **RMS, **options)
    assert_close(results["y"], [0, 0.534522, 1.069045, 1.603567])
    assert_close(results["dgx"], [0.267261, 0, 0, 0])


def test_epsilon_outside_the_root(implementation):
    case = RAMP | {"x": 0 * X, "gx": np.full(4, 1e-3, F32)}
    assert_close(harness.gradients(implementation, case, DY, **RMS)["y"], 0.707107)


@pytest.mark.own_kernels
def test_a_bad_row_is_nan_and_spoils_no_other(implementation):
    """A mean square that overflows would otherwise give a finite, wrong y = beta."""
    case, dy = forms.inputs((4, 40), {})
    case["x"][:3, 7] = np.inf, np.nan, 1e25
    results = harness.gradients(implementation, case, dy, **RMS)
    for name in ("y", "dgx"):
        np.testing.assert_array_equal(np.isnan(results[name]).T, [[True] * 3 + [False]] * 40)


@pytest.mark.own_kernels
@SAVES
def test_1_plus_gamma_added_in_16_bits(implementation, save):
    case = RAMP | {"gamma": np.full(4, 2**-9, BF16)}
    results = harness.gradients(
        implementation, case, DY, **EXACT, zero_centered_gamma=True, save=save
    )
    assert_close(results["y"][3], 1.344261)


def test_no_gamma_is_a_scale_of_1_even_if_zero_centred():
    assert_close(deep_norm(X, GX, **EXACT, zero_centered_gamma=True)[3], 1.341641)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_the_sums_cotangent_lost_or_scaled(implementation, forward_mode):
    results = harness.gradients(
        implementation, RAMP, (DY, GAMMA), **EXACT, **SUM, forward_mode=forward_mode
    )
    assert_close(results["dgx"], [1.134164, 0.821115, 0.955279, 1.089443])
    assert_close(results["dx"], 2 * results["dgx"])


def test_statistics_from_the_unrounded_sum(implementation):
    """Rounded to bfloat16, each row is constant. Unrounded, it is a ramp."""
    case = RAMP | {"x": np.full((2, 4), 256, BF16), "gx": np.stack([X / 4] * 2).astype(BF16)}
    results = harness.gradients(implementation, case, (case["gx"],) * 2, alpha=1, **SUM)
    np.testing.assert_array_equal(results["h"], 256)
    np.testing.assert_array_equal(results["y"], 0)
    np.testing.assert_array_equal(results["dgamma"], 0)
