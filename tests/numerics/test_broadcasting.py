"""`feature_ndim`: parameters of any shape that broadcasts, fused as groups where they can be."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_deepnorm import deep_norm, deep_norm_fwd, deep_norm_grad, layer_norm, rms_norm
from tests.support import forms, harness, oracle
from tests.support.forms import ADA_LN, ALONE, SUM
from tests.support.oracle import BF16, F16, F32, VECTORS

SHAPE = B, T, D = 3, 10, 72
PARAMETERS = ("gamma", "beta", *VECTORS)
LAST = {"feature_ndim": 1}
KEY = {"dropout_key": ()}


def check(implementation, shapes, dtype=F32, has_branch=True, shape=SHAPE, **options):
    case, dy = forms.inputs(shape, shapes, dtype, has_branch=has_branch)
    harness.check(implementation, case, forms.cotangents(dy, **options), **LAST | options)


FOR_EACH_EXAMPLE = [
    (ADA_LN, BF16, SUM | {"alpha": 1, "zero_centered_gamma": True}),
    (dict.fromkeys(PARAMETERS, "BG") | KEY, F32, {"save": "output"}),
    ({"branch_scale": "B", "alpha": "B", "gamma": (), "beta": (1, 1, D)}, F16, {}),
    ({"gamma": "BG", "beta": "B"}, F32, ALONE | {"forward_mode": True}),
]


@pytest.mark.parametrize(("shapes", "dtype", "options"), FOR_EACH_EXAMPLE)
def test_parameters_for_each_example(implementation, shapes, dtype, options):
    check(implementation, shapes, dtype, **options)


def activations_made_by_jnp(shapes, dtype, has_branch=True, **options):
    case, dy = forms.inputs(SHAPE, shapes, dtype, has_branch=has_branch)
    function = harness.with_gradients(harness.ours("cpu", **LAST, **options))
    compiled = jax.jit(function).lower(case, forms.cotangents(dy, **options)).compile()
    entry = compiled.as_text().partition("\nENTRY")[2].splitlines()
    results = [line.partition(" fusion(")[0] for line in entry if " fusion(" in line]
    return [result for result in results if f"{T},{D}]" in result]


@pytest.mark.parametrize(("shapes", "dtype", "options"), FOR_EACH_EXAMPLE)
def test_those_leave_no_activation_to_jnp(shapes, dtype, options):
    assert not activations_made_by_jnp(shapes, dtype, **options)


def test_a_parameter_for_each_row_does_leave_one():
    assert activations_made_by_jnp({"gamma": (T, D)}, F32)


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ({"gamma": (T, D)}, BF16, ALONE),  # One for each head.
        ({"gamma": "BG", "beta": SHAPE}, F16, SUM),
        ({"branch_bias": (T, D), "branch_scale": "BG"} | KEY, F32, {}),
        ({"branch_bias": "BG", "branch_scale": (B, T, 1)} | KEY, BF16, {}),
        ({"alpha": (T, 1), "branch_bias": "G"} | KEY, BF16, SUM),
        ({"alpha": SHAPE, "gamma": (T, D)}, F32, {"save": "output"}),
    ],
)
def test_parameters_that_vary_from_row_to_row(implementation, shapes, dtype, options):
    check(implementation, shapes, dtype, **options)


@settings(max_examples=12)
@given(st.data(), st.sampled_from([1, 2]), st.booleans())
@pytest.mark.quick_compile
@pytest.mark.slow
def test_any_shapes_that_broadcast(data, feature_ndim, return_sum):
    shape = (2, 3, 4, 18)
    sizes = st.tuples(*(st.sampled_from([1, size]) for size in shape))
    shapes = {name: data.draw(sizes)[data.draw(st.integers(0, 4)) :] for name in PARAMETERS}
    case, dy = forms.inputs(shape, shapes | KEY)
    options = {"feature_ndim": feature_ndim, "return_sum": return_sum}
    harness.matches_plain("cpu", harness.with_gradients, case, dy, **options)


def test_one_token_for_each_example_is_not_normalised_across_the_batch(implementation):
    check(implementation, ADA_LN, shape=(B, 1, D))


def test_with_one_token_a_scale_alone_makes_no_copies_of_gamma():
    case, dy = forms.inputs((B, 1, D), {"branch_scale": "B"})
    harness.check("cpu", case, dy)
    assert (
        f"tensor<1x{D}xf32>"
        in jax.jit(harness.ours("cpu")).lower(**case).as_text().split("custom_call")[1]
    )


X = oracle.inputs(SHAPE).x


@pytest.mark.parametrize("name", ["gamma", "beta"])
@pytest.mark.parametrize(
    "norm", [layer_norm, rms_norm, lambda x, **p: deep_norm(x, x, alpha=1, **p)]
)
def test_a_parameter_that_does_not_tell_the_axes_asks_for_them(norm, name):
    with pytest.raises(ValueError, match=rf"{name} has .* shape \(3, 1, 72\).*ndim=1.*=3"):
        norm(X[:, :1], **{name: X[:, :1]})
    with pytest.raises(ValueError, match=rf"got \(3, 1, 72\).*broadcast {name}, pass feature_ndim"):
        norm(X, **{name: X[:, :1]})


@pytest.mark.parametrize("name", ["gamma", "beta"])
@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_a_parameter_for_each_head_is_not_taken_for_one_norm_of_all_heads(norm, name):
    q, parameter = oracle.inputs((2, 5, 4, 16)).x, oracle.inputs((4, 16)).gx
    with pytest.raises(ValueError, match=rf"{name} has the shape \(4, 16\).*ndim=1.*ndim=2"):
        norm(q, **{name: parameter})
    heads = [norm(q[:, :, head], **{name: parameter[head]}) for head in range(4)]
    harness.assert_close(norm(q, **{name: parameter}, feature_ndim=1), np.stack(heads, 2))
    together = norm(q.reshape(2, 5, 64), **{name: parameter.ravel()}).reshape(q.shape)
    harness.assert_close(norm(q, **{name: parameter}, feature_ndim=2), together)


def test_all_of_x_can_still_be_one_row():
    gamma = X[::-1]
    expected = oracle.solve((X, 0, gamma, 0, X), 1)
    forward = deep_norm_fwd(X, 0 * X, gamma, alpha=1)  # The two operators have no feature_ndim.
    dx = deep_norm_grad(X, X, 0 * X, gamma, forward.mean, forward.rstd, alpha=1).dx
    results = layer_norm(X, gamma, feature_ndim=np.int64(3)), forward.y, dx
    harness.assert_close(results, tuple(np.float32(expected[n]) for n in ("y", "y", "dx")))


@pytest.mark.parametrize("feature_ndim", [0, 4, -1, True, 1.0, "1", (1,)], ids=repr)
def test_a_bad_feature_ndim(feature_ndim):
    with pytest.raises(ValueError, match=r"feature_ndim must count .* from 1 to 3; got"):
        layer_norm(X, feature_ndim=feature_ndim)


def test_a_traced_feature_ndim():
    with pytest.raises(TypeError, match="feature_ndim must be known at trace time"):
        jax.jit(layer_norm)(X, feature_ndim=1)


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("shape", [(B, D), (1, *SHAPE)], ids=str)
def test_a_shape_that_does_not_broadcast(name, shape):
    with pytest.raises(ValueError, match=rf"{name} must broadcast to x's shape .* \(3, 1, 72\)"):
        deep_norm(X, X, **{"alpha": 1, name: np.ones(shape, F32)}, **LAST)
