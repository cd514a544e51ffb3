"""Inside `unfused()`, tools that read a traced program meet nothing of ours."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import pytest
from jax.experimental import jet
from jax.experimental import pallas as pl

import jax_deepnorm
from jax_deepnorm import equinox, fuse, linen, unfused
from jax_deepnorm import keras as our_keras
from tests.fuse.support import inputs, layer_norm
from tests.support import forms, harness, oracle
from tests.support.forms import Form

pytestmark = pytest.mark.quick_compile

X, W, B = inputs((8, 128))
OURS = re.compile("deep_norm|custom_[jv]")


def program(function, *arrays):
    return str(jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays))


@pytest.mark.parametrize(
    "form",
    [
        "bare",
        "alone rms narrow-y",
        "extras output",
        "gated pre-norm",
        "adaLN",
        "by-row forward_mode",
    ],
)
def test_each_form_is_plain_jnp_with_the_same_mask(form):
    form = Form.of(form)
    case, dy = form.inputs((3, 5, 24))
    dy = forms.cotangents(dy, **form.options)
    function = harness.with_gradients(harness.ours("cpu", **form.options))
    assert OURS.search(program(function, case, dy))
    with unfused(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert not OURS.search(program(function, case, dy))
        results = harness.jit(function)(case, dy)
    oracle.assert_case_within(jax.device_get(results), case, dy, **form.options)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("factor", "offset", "epsilon"), [(1e15, 0, 1e-6), (1e-15, 0, 0), (1, 1e5, 1e-6)]
)
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_hard_inputs_keep_their_bounds(norm, factor, offset, epsilon):
    case = oracle.inputs((16, 1024))
    case = case._replace(x=case.x * factor + offset, gx=case.gx * factor)
    with unfused():
        values = jax.jit(harness.with_vjp(harness.ours(None, epsilon=epsilon, norm=norm)))(*case)
    results = dict(zip(("y", "dx", "dgx", "dgamma", "dbeta"), values, strict=True))
    references = oracle.solve(case, oracle.ALPHA, epsilon, norm)
    oracle.assert_within(results, references, oracle.off_centre(references))


@pytest.mark.optimised
@pytest.mark.parametrize("width", [7, 100, 9000])
def test_a_constant_row_gives_zero_and_an_overflow_gives_nan(width):
    x = jnp.float32([0.1, 3.3, -777.7, 3e7, 1e30])[:, None] + jnp.zeros(width)
    x = x.at[-1, 0].set(0)
    with unfused():
        function = functools.partial(jax_deepnorm.deep_norm, alpha=3.1, epsilon=1e-12)
        y = jax.jit(function)(x, x / 3)
    assert not y[:-1].any() and jnp.isnan(y[-1]).all()


def test_the_two_operators():
    case, function = oracle.inputs((3, 5, 24), oracle.BF16), harness.both_primitives("cpu")
    with unfused():
        assert not OURS.search(program(function, *case))
        results = harness.jit(function)(*case)
    expected = harness.solve("cpu", case)
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, expected)
    oracle.assert_within(jax.device_get(results), oracle.solve(case, oracle.ALPHA))


def applied(module):
    return functools.partial(module.apply, module.init(jax.random.key(0), X))


def built(layer):
    layer.build(X.shape)
    return layer


@pytest.mark.parametrize(
    ("ours", "theirs", "make"),
    [
        (linen.LayerNorm, nn.LayerNorm, lambda kind: applied(kind())),
        (equinox.RMSNorm, eqx.nn.RMSNorm, lambda kind: jax.vmap(kind(128))),
        (our_keras.LayerNormalization, keras.layers.LayerNormalization, lambda kind: built(kind())),
    ],
    ids=["linen", "Equinox", "Keras"],
)
def test_a_drop_in_layer_runs_its_parents_code(ours, theirs, make):
    ours, theirs = make(ours), make(theirs)
    assert OURS.search(program(ours, X))
    with unfused():
        assert program(ours, X) == program(theirs, X)


def test_fuse_changes_nothing():
    with unfused():
        assert program(fuse(layer_norm), X) == program(layer_norm, X)
        assert fuse(layer_norm).report(X)[0].reason == "unfused() is in force"


def test_a_fuse_further_out_changes_nothing_either():
    def function(x):
        with unfused():
            y = jax_deepnorm.rms_norm(jax.checkpoint(layer_norm)(x))
        return layer_norm(y)

    assert [entry.fused for entry in fuse(function).report(X)] == [False, True]
    assert program(fuse(function), X).count("deep_norm_fwd") == 1


@pytest.mark.parametrize("function", [jax_deepnorm.layer_norm, fuse(layer_norm)])
def test_jits_cache_knows_of_it(function):
    jitted = jax.jit(function)
    harness.assert_kernels("cpu", jitted.lower(X).as_text(), ["fwd"])
    with unfused():
        harness.assert_kernels("cpu", jitted.lower(X).as_text(), [])
    harness.assert_kernels("cpu", jitted.lower(X).as_text(), ["fwd"])


def test_jet():
    def series(function):
        return jet.jet(function, [X], [[X[::-1], X**2]])

    with unfused():
        found = series(lambda x: jax_deepnorm.deep_norm(x, jnp.sin(x), W, B, alpha=2))
    expected = series(lambda x: layer_norm(2 * x + jnp.sin(x), W, B, epsilon=1e-6))
    harness.assert_close(found, expected)


def test_a_pallas_kernel_lowers_for_a_tpu():
    def call(x, w, interpret=False):
        def kernel(x_ref, w_ref, y_ref):
            x = x_ref[...]
            y_ref[...] = jax_deepnorm.deep_norm(x, x * x, w_ref[...], alpha=2, feature_ndim=1)

        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, out_shape=like, interpret=interpret)(x, w)

    def lowered():
        return jax.jit(call).trace(X, W[None]).lower(lowering_platforms=("tpu",)).as_text()

    with pytest.raises(NotImplementedError, match="deep_norm"):
        lowered()
    with unfused():
        assert "tpu_custom_call" in lowered()
        y = call(X, W[None], interpret=True)
    harness.assert_close(y, layer_norm(2 * X + X * X, W, epsilon=1e-6))
