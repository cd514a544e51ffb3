"""`dtype`: y is rounded once, dy arrives in y's dtype, and h keeps x's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import deep_norm, layer_norm
from tests.support import forms, harness, oracle
from tests.support.forms import FUSED, PRE_NORM, SUM, USUAL
from tests.support.oracle import BF16, F16, F32


def inputs(dtypes, kind=()):
    """The dtypes are x's, gx's or None for no branch, and y's."""
    x, gx, y = dtypes
    return forms.inputs((37, 200), dict(kind), x, gx, y_dtype=y, has_branch=gx is not None)


@pytest.mark.parametrize(
    ("dtypes", "kind", "options"),
    [
        ((F32, None, BF16), {}, {}),
        ((F32, F32, F16), FUSED, {"forward_mode": True}),
        ((F32, F16, F16), USUAL, SUM),
        ((F32, BF16, BF16), {}, PRE_NORM),
        # No kernel takes the rest as they are.
        ((F32, F16, BF16), {}, {}),
        ((BF16, None, F32), {}, {"save": "output"}),
        ((BF16, BF16, F32), USUAL, SUM),
        ((F16, F16, BF16), {}, SUM),
    ],
    ids=str,
)
def test_each_mix(implementation, dtypes, kind, options):
    case, dy = inputs(dtypes, kind)
    dy = forms.cotangents(dy, h_dtype=dtypes[0], **options)
    harness.check(implementation, case, dy, dtype=dtypes[2], **options)


@pytest.mark.parametrize("gx_dtype", [None, F32, BF16], ids=str)
def test_a_backward_from_a_narrow_y_knows_its_rounding(implementation, gx_dtype):
    case, dy = inputs((F32, gx_dtype, BF16))
    case["gamma"][3], case["beta"][3] = 1e-4, 1  # Lost in bfloat16, though not in float32.
    results = harness.gradients(implementation, case, dy, dtype=BF16, save="output")
    references = oracle.solve_case(case, dy)[0]
    assert results["dgamma"][3] == 0
    for name in ("dx", "dgamma"):  # The damage stays in that column.
        others = (np.delete(each[name], 3, -1) for each in (results, references))
        assert oracle.error(*others) <= 2 * oracle.BOUNDS[BF16]


@pytest.mark.handlers
@pytest.mark.own_kernels
@pytest.mark.parametrize(
    ("gx_dtype", "casts"),
    [(None, False), (F32, False), (BF16, False), (F16, True)],  # No kernel takes both 16-bit types.
    ids=str,
)
def test_a_narrow_y_is_inside_the_kernels(implementation, gx_dtype, casts):
    options = {} if gx_dtype is None else SUM
    case, dy = inputs((F32, gx_dtype, BF16))
    function = harness.with_gradients(harness.ours(implementation, dtype=BF16, **options))
    text = jax.jit(function).lower(case, forms.cotangents(dy, h_dtype=F32, **options)).as_text()
    harness.assert_kernels(implementation, text)
    assert bool(re.search(r"convert.*37x200x", text)) == casts


@pytest.mark.parametrize("dtype", ["bfloat16", jnp.bfloat16, BF16])
def test_any_name_of_a_dtype(dtype):
    assert layer_norm(np.ones((2, 8), F32), dtype=dtype).dtype == BF16


def test_a_dtype_that_no_kernel_has_is_rounded_once_from_float32():
    x, small = oracle.inputs((64, 64), BF16).x, jnp.float8_e4m3fn
    np.testing.assert_array_equal(
        layer_norm(x, dtype=small), layer_norm(x, dtype=F32).astype(small)
    )


def test_float64_makes_the_arithmetic_float64_and_h_keeps_its_dtype():
    x, gx, *_ = oracle.inputs((4, 64))
    assert layer_norm(x, dtype=float).dtype == F32  # As everywhere in JAX.
    with jax.enable_x64():
        y, h = deep_norm(x, gx, alpha=2, return_sum=True, dtype=float)
    assert (y.dtype, h.dtype) == (np.float64, F32)
    assert oracle.error(y, oracle.solve((h, 0, np.ones(64), 0, x), 1)["y"]) < 1e-14


@pytest.mark.parametrize("dtype", [jnp.int32, bool, jnp.complex64, "bf16", 16], ids=str)
def test_a_bad_dtype(dtype):
    with pytest.raises(TypeError, match=r"dtype must be a (floating-point type|type such as)"):
        layer_norm(np.ones((2, 8), F32), dtype=dtype)
