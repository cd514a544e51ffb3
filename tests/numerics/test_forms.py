"""What every form of the call must get right: awkward shapes, and some of its gradients alone."""

import jax
import numpy as np
import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import Form


def inputs(words, shape, **settings):
    """A case, its cotangents and its options."""
    form = Form.of(words)
    case, dy = form.inputs(shape, **settings)
    return case, forms.cotangents(dy, **form.options), form.options


def check(implementation, words, shape, features=None, **more):
    case, dy, options = inputs(words, shape, features=features)
    harness.check(implementation, case, dy, **options, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "shape"),
    [
        ("extras", (2**16 + 3, 17)),
        ("rms", (2**16 + 3, 17)),
        ("dropout", (641, 2080)),
        ("pre-norm", (1301, 1024)),
        *((form, (3, 2**16 + 5)) for form in ("extras", "rms", "pre-norm")),
    ],
    ids=str,
)
def test_long_sums_shared_work_and_streamed_stores(implementation, form, shape):
    check(implementation, form, shape)


@pytest.mark.parametrize(
    ("form", "ndim"), [("extras", 2), ("extras", 3), ("extras rms sum", 2), ("alone", 2)]
)
def test_several_feature_axes(implementation, form, ndim):
    check(implementation, form, (3, 5, 7), features=(3, 5, 7)[-ndim:], feature_ndim=ndim)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("extras", name) for name in ("gx", "gamma", "branch_bias")),
        *(("extras output", name) for name in ("alpha", "branch_scale")),
        *(("extras sum", name) for name in ("x", "gx", "alpha", "branch_scale")),
    ],
)
def test_the_gradient_of_one_operand(implementation, form, name):
    check(implementation, form, (40, 33), only=[name])


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        *((form, (0, 8)) for form in ("extras output", "extras rms sum", "alone")),
        *((form, (4, 0)) for form in ("extras", "extras forward_mode", "extras rms sum", "alone")),
    ],
    ids=str,
)
def test_empty_arrays(implementation, form, shape):
    case, dy, options = inputs(form, shape)
    function = harness.with_gradients(harness.ours(implementation, **options))
    for name, result in harness.run(implementation, function, case, dy, kernels=()).items():
        np.testing.assert_array_equal(result, 0 * case[name[1:] or "x"], strict=True)


@pytest.mark.parametrize(
    ("form", "dtype"), [("extras", float), ("dropout pre-norm", float), ("dropout pre-norm", "f")]
)
def test_float64(form, dtype):
    """Beside a float64 branch, a float32 h is rounded too."""
    with jax.enable_x64():
        case, dy, options = inputs(form, (16, 64), dtype=np.dtype(dtype), gx_dtype=float)
        case |= {n: case[n].astype(float) / 3 for n in case.keys() - {"x", "gx", "dropout_key"}}
        function = harness.with_gradients(harness.ours(None, **options))
        results = harness.run("xla", function, case, dy)
    bounds = oracle.BOUNDS | {np.dtype(float): 1e-14}
    oracle.assert_case_within(results, case, dy, bounds, **options)
