"""The ways in which libraries write a norm, and formulas that only look like one."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_deepnorm import fuse
from tests.fuse.support import EPSILON, assert_fused, assert_same, inputs, layer_norm, steps
from tests.fuse.support import rms_norm as rms
from tests.support import harness
from tests.support.implementations import EVERY, on
from tests.support.oracle import BF16, F16, F32, VENDOR_BOUNDS

pytestmark = pytest.mark.quick_compile


def axes_of(scale):
    return tuple(range(-scale.ndim, 0))


def mean(a, scale):
    return a.mean(axes_of(scale), keepdims=True)


def llama(x, w, _):
    wide = x.astype(F32)
    return w * (x / jnp.sqrt(mean(jnp.power(wide, 2), w) + EPSILON)).astype(x.dtype)


def keras_hub(x, w, _):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(mean(jnp.power(wide, 2.0), w) + EPSILON) * w).astype(x.dtype)


def gemma(x, w, _):
    normed = x * jnp.reciprocal(jnp.sqrt(mean(jnp.square(x), w) + EPSILON))
    return normed * (1 + jnp.expand_dims(w, range(x.ndim - w.ndim)))


def statistics_alone_in_float32(x, w, _):
    return x * lax.rsqrt(mean(x.astype(F32) ** 2, w) + EPSILON).astype(x.dtype) * w


def max_text(x, w, _):
    wide, letters = x.astype(F32), "jk"[-w.ndim :]
    y = (wide * lax.rsqrt(mean(lax.square(wide), w) + EPSILON)).astype(x.dtype)
    return jnp.einsum(f"i...{letters},...{letters}->i...{letters}", y, w)


def haiku_rms(x, w, _):
    scale, squares = jnp.broadcast_to(w, x.shape), jnp.broadcast_to(mean(x * x, w), x.shape)
    return x * scale * lax.rsqrt(squares + EPSILON)


def haiku_layer(x, w, b):
    scale, offset = jnp.broadcast_to(w, x.shape), jnp.broadcast_to(b, x.shape)
    variance = jnp.var(x, axes_of(w), keepdims=True)
    return (
        scale * lax.rsqrt(variance + lax.convert_element_type(EPSILON, x.dtype)) * (x - mean(x, w))
        + offset
    )


def fast_variance(x, w, b):
    wide, axes = x.astype(F32), axes_of(w)
    mu, mu2 = wide.mean(axes), lax.square(wide).mean(axes)
    mu, variance = (jnp.expand_dims(a, axes) for a in (mu, jnp.maximum(0, mu2 - mu * mu)))
    return ((x - mu) * (lax.rsqrt(variance + EPSILON) * w) + b).astype(x.dtype)


def unclamped(x, w, b):
    variance = mean(x**2, w) - mean(x, w) ** 2
    return (x - mean(x, w)) * (variance + EPSILON) ** -0.5 * w + b


def sums_and_reshapes(x, w, b):
    shape = x.shape[: -w.ndim] + (1,) * w.ndim
    c = x - (x.sum(axes_of(w)) / w.size).reshape(shape)
    return c / jnp.sqrt(((c * c).sum(axes_of(w)) * (1 / w.size)).reshape(shape) + EPSILON) * w + b


def multiplied_out(x, w, b):
    inverse = lax.rsqrt(jnp.var(x, axes_of(w), keepdims=True) + EPSILON) * w
    return x * inverse + (-mean(x, w) * inverse + b)


def standardize(x, w, b):
    return jax.nn.standardize(x, axes_of(w), epsilon=EPSILON) * w + b


def one_row_under_vmap(x, w, b):
    def one(row):
        return w * ((row - row.mean()) * lax.rsqrt(jnp.maximum(0.0, row.var()) + EPSILON)) + b

    for _ in range(x.ndim - w.ndim):
        one = jax.vmap(one)
    return one(x)


SPELLINGS = [
    *(llama, keras_hub, gemma, statistics_alone_in_float32, max_text, haiku_rms, haiku_layer),
    *(fast_variance, unclamped, sums_and_reshapes, multiplied_out, standardize, one_row_under_vmap),
]


@pytest.mark.parametrize(("dtype", "features"), [(F32, 1), (BF16, 2)], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling(spelling, dtype, features):
    assert_fused(spelling, *inputs(dtype=dtype, features=features))


@pytest.mark.parametrize("features", [1, 2])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_scale_the_shift_and_the_casts_go_with_it(spelling, dtype, features):
    assert steps(spelling, *inputs(dtype=dtype, features=features)) == ["deep_norm_fwd"]


@on(*EVERY)
@pytest.mark.parametrize("spelling", [llama, fast_variance])
def test_on_every_backend(implementation, spelling):
    bound = VENDOR_BOUNDS[F32] if harness.is_ascend(implementation) else None
    assert_fused(spelling, *inputs((3, 5, 32)), implementation=implementation, bound=bound)


@pytest.mark.parametrize("shape", [(6,), (1, 1, 6), (6, 1, 6), (3, 6, 1, 6)], ids=str)
def test_axes_of_size_one(shape):
    assert_fused(fast_variance, *inputs(shape, features=2 if len(shape) == 4 else 1))


def test_a_scale_and_a_shift_for_each_example():
    def ada_ln(x, scale, shift):
        return layer_norm(x) * (1 + scale[:, None]) + shift[:, None]

    x = inputs()[0]
    assert steps(ada_ln, x, x[0], x[1]) == ["deep_norm_fwd"]
    assert_fused(ada_ln, x, x[0], x[1])


def test_a_scale_with_its_axes_in_another_order():
    x, scale, _ = inputs(features=2)
    assert_fused(lambda x, scale: haiku_rms(x, scale.T, None), x, scale)


@pytest.mark.parametrize(
    ("function", "rest"),
    [
        pytest.param(lambda x, w, b: rms(x + b, w), ["add", "deep_norm_fwd"], id="a bias"),
        pytest.param(lambda x, w, b: x + rms(x, w), ["deep_norm_fwd", "add"], id="the stream"),
        pytest.param(
            lambda x, w, b: rms(x) * x[::-1], ["deep_norm_fwd", "rev", "mul"], id="a gate"
        ),
        pytest.param(lambda x, w, b: rms(x, w) * b, ["deep_norm_fwd", "mul"], id="a second scale"),
        pytest.param(lambda x, w, b: rms(x) - b, ["deep_norm_fwd", "sub"], id="a subtraction"),
    ],
)
def test_what_is_not_the_norm_stays_in_the_model(function, rest):
    assert steps(function, *inputs()) == rest
    assert_fused(function, *inputs())


def test_the_backward_keeps_the_narrow_x_and_a_widened_y_stays_narrow():
    def function(x, w, b):
        return keras_hub(x.astype(BF16), w, b).astype(F32)

    assert steps(function, *inputs()) == [
        "convert_element_type",
        "deep_norm_fwd",
        "convert_element_type",
    ]


def test_steps_that_are_also_results():
    def function(x, w, b):
        n = layer_norm(x)
        return n, n * w, n * b, x * x

    assert_fused(function, *inputs())


def test_a_norm_of_a_norm():
    assert_fused(lambda x, w, b: layer_norm(layer_norm(x, w, b), b, w), *inputs(), count=2)


def scaled_by(x, spread):
    return x * lax.rsqrt(spread + EPSILON)


def last(a):
    return a.mean(-1, keepdims=True)


def quantised(a):
    return a.astype(jnp.float8_e4m3fn).astype(a.dtype)


def with_its_mean(x):
    return scaled_by(x - (mu := last(x)), last((x - mu) ** 2)), mu


INEXACT, MASK = "not exactly", np.arange(6) > 0
NEAR_MISSES = {
    "epsilon outside": (lambda x: x / (jnp.sqrt(last(x * x)) + EPSILON), INEXACT),
    "unbiased": (lambda x: scaled_by(x - last(x), x.var(-1, ddof=1, keepdims=True)), INEXACT),
    "L2": (lambda x: scaled_by(x, (x * x).sum(-1, keepdims=True)), INEXACT),
    "only x centred": (lambda x: scaled_by(x - last(x), last(x * x)), INEXACT),
    "only the variance centred": (lambda x: scaled_by(x, x.var(-1, keepdims=True)), INEXACT),
    "another array's statistics": (lambda x: scaled_by(x, last(x[::-1] ** 2)), INEXACT),
    "along the wrong axis": (lambda x: scaled_by(x, (x * x).mean(-1)[:, None]), INEXACT),
    "rows swapped": (lambda x: scaled_by(x, last(x * x).swapaxes(0, 1)), INEXACT),
    "clamped at epsilon": (lambda x: x * lax.rsqrt(jnp.maximum(last(x * x), 1.0)), INEXACT),
    "a negative epsilon": (lambda x: scaled_by(x + 3, last((x + 3) ** 2) - 0.2), INEXACT),
    "quantised": (lambda x: scaled_by(x, quantised(last(x * x))), INEXACT),
    "stop_gradient": (lambda x: scaled_by(x, lax.stop_gradient(last(x * x))), "stop_gradient"),
    "Flax's group norm": (
        lambda x: nn.GroupNorm(2, use_bias=False, use_scale=False).apply({}, x),
        "group norm",
    ),
    "a group norm by hand": (
        lambda x: jax.nn.standardize(x.reshape(6, 6, 2, 3), (1, 3)).reshape(x.shape),
        "group norm, which the kernels lack",
    ),
    "a mask": (lambda x: scaled_by(x, (x * x).mean(-1, keepdims=True, where=MASK)), "mask"),
    "other axes": (lambda x: scaled_by(x, (x * x).mean(1, keepdims=True)), "not the last"),
    "a traced epsilon": (lambda x: layer_norm(x, epsilon=abs(x[0, 0, 0])), "epsilon is traced"),
    "its mean is returned": (with_its_mean, "something else reads its statistics"),
    "already differentiated": (jax.grad(lambda x: jnp.sin(rms(x)).sum()), "grad(fuse(f))"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    (function, reason), (x, *_) = NEAR_MISSES[name], inputs()
    (entry,) = fuse(function).report(x)
    assert not entry.fused and reason in entry.reason
    assert_same(function, x, kernels=(), bound=1e-6)


@pytest.mark.parametrize(
    ("primitive", "parameters"),
    [
        (lax.rsqrt, {"accuracy": lax.AccuracyMode.HIGHEST}),
        (lambda a, **given: lax.mul(lax.rsqrt(a), 1.0, **given), {"out_dtype": BF16}),
    ],
    ids=["accuracy", "out_dtype"],
)
def test_a_parameter_that_its_rule_does_not_know_stops_a_match(primitive, parameters):
    if "out_dtype" in parameters.keys() - inspect.signature(lax.mul).parameters.keys():
        pytest.skip("this JAX lacks that parameter")

    def function(x, **parameters):
        return x * primitive(last(x * x), **parameters)

    assert fuse(function).report(inputs()[0])[0].fused
    assert not fuse(lambda x: function(x, **parameters)).report(inputs()[0])[0].fused


def test_names_inside_the_statistics_are_dropped_and_no_others():
    def function(x, w, b):
        x = checkpoint_name(2 * x, "x")
        mu, square = (checkpoint_name(last(each), "statistic") for each in (x, x * x))
        return checkpoint_name((x - mu) * lax.rsqrt(square - mu**2 + EPSILON), "n") * w + b

    assert_fused(function, *inputs())
    assert steps(function, *inputs())[2] == "deep_norm_fwd"
    assert len(steps(function, *inputs())) == 6  # Both names are there, with the scale and shift.


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda f: f, id="plain"),
        pytest.param(jax.jit, id="jit"),
        pytest.param(jax.checkpoint, id="checkpoint"),
        pytest.param(lambda f: lambda x: lax.map(jax.checkpoint(f), x), id="scan"),
    ],
)
def test_an_epsilon_that_is_a_concrete_array_is_static(wrap):
    epsilon = jnp.float32(EPSILON)
    assert_fused(wrap(lambda x: layer_norm(x, epsilon=epsilon)), inputs()[0])


def test_an_epsilon_that_is_an_argument_or_a_carry_is_not():
    def in_a_loop(x):
        def step(epsilon, row):
            return 2 * epsilon, layer_norm(row, epsilon=epsilon)

        return lax.scan(step, EPSILON, x)[1]

    x = inputs()[0]
    assert "traced" in fuse(layer_norm).report(x, epsilon=jnp.float32(EPSILON))[0].reason
    assert "traced" in fuse(in_a_loop).report(x)[0].reason


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w, b: fast_variance(x, jnp.full(6, 3.0), b), id="a constant scale"),
        pytest.param(lambda x, w, b: -2 * x / jnp.sqrt(last(x * x) + EPSILON) * w, id="and gamma"),
    ],
)
def test_a_number_that_scales_the_norm_before_it_is_whole(function):
    assert steps(function, *inputs()) == ["deep_norm_fwd"]
    assert_fused(function, *inputs())


def test_float64_is_left_alone_and_float32_beside_it_is_not():
    with jax.enable_x64():
        x = inputs()[0]
        assert "only float32" in fuse(layer_norm).report(x.astype(float))[0].reason
        assert_fused(lambda x: standardize(x, jnp.ones(6, F32), jnp.zeros(6, F32)), x)


def test_a_weakly_typed_result_stays_so():
    x = jnp.broadcast_to(2.0, (3, 6))
    with pytest.warns(UserWarning, match="weakly typed"):
        y = fuse(lambda x: x * lax.rsqrt(lax.reduce_sum(x * x, [1])[:, None] / 6))(x)
    assert y.weak_type


def test_an_array_that_cancels_still_passes_on_its_nan():
    x, w, _ = inputs()
    assert np.isnan(
        fuse(lambda x, w: rms(x) + 0 * w)(jnp.asarray(x), jnp.asarray(w) * np.nan)
    ).all()


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: haiku_layer(x[:, None], x[0, 0], x[1, 1]), id="x is a broadcast"),
        pytest.param(lambda x: x * lax.rsqrt(last(x * x + EPSILON)), id="epsilon in the mean"),
        pytest.param(
            lambda x: rms(x) * jnp.full(6, 257.0).astype(jnp.uint8), id="a cast saturates"
        ),
        pytest.param(
            lambda x: jnp.where(jnp.full(6, 1e-30) * 1e-10 > 0, x, rms(x)), id="a subnormal"
        ),
        pytest.param(
            lambda x: rms(x) + 99 * (x - x.astype(BF16).astype(F32)), id="a rounding error"
        ),
        pytest.param(lambda x: rms(x) + (x - x.astype(BF16).astype(F32)), id="that error alone"),
        pytest.param(lambda x: rms(x) + lax.select_n(jnp.int32(5), 1.0, 2.0), id="an odd select"),
    ],
)
def test_unusual_neighbours(function):
    assert_fused(function, inputs()[0])


def test_two_norms_that_meet_each_get_a_kernel():
    def function(a, b):
        return (rms(a) + rms(b)).astype(BF16)

    a, b = inputs((2, 1, 1, 6))[0]
    assert steps(function, a, b).count("deep_norm_fwd") == 2
    assert_fused(function, a, b, count=2)


def test_an_optimizers_clipping_is_not_listed():
    assert not fuse(lambda g: g / jnp.maximum(jnp.sqrt((g * g).sum()), 1)).report(inputs()[0])


def test_ever_higher_powers_of_x_are_not_multiplied_out():
    def function(x):
        power = 0.9 * x
        for _ in range(40):  # Its coefficient would have 2^45 digits.
            power *= power
        return rms(x) + power

    assert fuse(function).report(inputs()[0])[0].fused
