"""The Keras layer, beside Keras's own LayerNormalization, RMSNormalization and Dropout."""

import copy
import inspect
import json
import platform
import shutil

import jax
import keras
import numpy as np
import pytest
from keras import layers

from jax_deepnorm import deepnet
from jax_deepnorm.keras import DeepNorm
from tests.support import forms, harness, oracle
from tests.support.harness import assert_close
from tests.support.oracle import ALPHA, BF16, F32, RATE

CASE, DY = forms.inputs((4, 8, 64), forms.FUSED)
X, GX = CASE["x"], CASE["gx"]


def built(layer, shape=X.shape):
    layer.build(shape)
    return layer


def trained(layer):
    rng = np.random.default_rng(0)
    layer.set_weights([w + rng.random(w.shape, F32) for w in layer.get_weights()])
    return layer


def with_gradients(layer, call, dy=DY):
    """(x, gx) -> the outputs, and the gradients of the weights, x and gx."""
    state = [variable.value for variable in layer.non_trainable_variables]

    def apply(weights, x, gx):
        return call(lambda *a, **k: layer.stateless_call(weights, state, *a, **k)[0], x, gx)

    def function(x, gx):
        outputs, vjp = jax.vjp(apply, [w.value for w in layer.trainable_variables], x, gx)
        return outputs, *vjp(dy)

    return function


@pytest.mark.parametrize(
    ("theirs", "fields", "ours"),
    [
        (layers.LayerNormalization, {}, {}),
        (layers.LayerNormalization, {"epsilon": 0.5, "center": False}, {}),
        (layers.LayerNormalization, {"axis": [1, 2], "scale": False}, {}),
        (layers.LayerNormalization, {"axis": (-1, -2), "scale": False, "center": False}, {}),
        (layers.RMSNormalization, {"epsilon": 1e-6}, {"norm": "rms", "center": False}),
    ],
    ids=["LayerNormalization", "no beta", "two axes", "no weights", "RMSNormalization"],
)
def test_their_weights_load_and_give_their_gradients(theirs, fields, ours):
    reference, layer = built(theirs(**fields)), built(DeepNorm(alpha=ALPHA, **fields, **ours))
    layer.set_weights(trained(reference).get_weights())
    found = harness.run("cpu", with_gradients(layer, lambda norm, x, gx: norm(x, gx)), X, GX)
    expected = with_gradients(reference, lambda norm, x, gx: norm(ALPHA * x + gx))
    assert_close(found, jax.jit(expected)(X, GX))


def whole(**fields):
    alpha = {"alpha": CASE["alpha"], "trainable_alpha": True}
    fields = {"use_branch_bias": True, "dropout_rate": RATE, "epsilon": 1e-6, "seed": 7} | fields
    layer = built(DeepNorm(**alpha | fields))
    for weight in layer.weights[:3]:
        weight.assign(CASE[weight.name])
    return layer


@pytest.mark.parametrize(
    ("fields", "backend"),
    [
        ({"norm": "rms", "zero_centered_gamma": True, "return_sum": True}, "cpu"),
        ({"save": "output", "forward_mode": True}, "cpu"),
        ({"implementation": "xla"}, "xla"),
    ],
    ids=["pre-norm", "output", "xla"],
)
def test_every_option_reaches_the_operation(fields, backend):
    layer, dy = whole(**fields), forms.cotangents(DY, **fields)
    case = CASE | {"dropout_key": np.asarray(keras.random.SeedGenerator(7).next())}

    def call(norm, x, gx):
        return norm(x, gx, training=True, branch_scale=CASE["branch_scale"])

    function, kernels = with_gradients(layer, call, dy), harness.kernels_for("cpu", **fields)
    outputs, sums, dx, dgx = jax.device_get(harness.run(backend, function, X, GX, kernels=kernels))
    results = dict(zip("yh", jax.tree.leaves(outputs), strict=False)) | {"dx": dx, "dgx": dgx}
    results |= {f"d{w.name}": found for w, found in zip(layer.weights, sums, strict=True)}
    assert {"dalpha", "dbranch_bias"} < results.keys()
    oracle.assert_case_within(results, case, dy, **fields)
    if "forward_mode" in fields:
        assert jax.jvp(lambda x: layer(x, GX), [X], [GX])[1].any()


def test_training_and_seed_as_in_dropout():
    without = {name: CASE[name] for name in CASE.keys() - {"dropout_key"}} | {"branch_scale": 0.5}
    layer, seeds = whole(trainable_alpha=False), layers.Dropout(RATE, seed=7).seed_generator
    assert_close(layer(X, GX, branch_scale=0.5), harness.plain(**without))
    for _ in range(2):  # Only training draws a seed.
        expected = harness.plain(**without | {"dropout_key": seeds.next()})
        assert_close(layer(X, GX, training=True, branch_scale=0.5), expected)
    assert [len(each.non_trainable_variables) for each in (layer, whole(dropout_rate=0))] == [1, 0]


def test_mixed_precision_narrows_y_alone():
    layer = DeepNorm(alpha=ALPHA, epsilon=1e-6, return_sum=True, dtype="mixed_bfloat16")
    x, gx = X + 30, GX.astype(BF16)  # Rounding this x would lose most of the row.
    y, h = layer(x, gx)
    assert (y.dtype, h.dtype, layer.gamma.dtype) == (BF16, F32, "float32")
    references = oracle.solve((x, gx, np.ones(64), 0, x), ALPHA)
    oracle.assert_within({"y": y}, references, names=["y"])
    symbolic = layer(keras.Input((8, 64)), keras.Input((8, 64), dtype="bfloat16"))
    assert [(s.shape, s.dtype) for s in symbolic] == [((None, 8, 64), str(d)) for d in (BF16, F32)]


def classifier(**fields):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 16, mask_zero=True)(tokens)
    small = deepnet.scaled(keras.initializers.GlorotNormal(3), 0.5)
    gx = layers.Dense(16, use_bias=False, kernel_initializer=small, name="out")(x)
    outputs = DeepNorm(alpha=ALPHA, use_branch_bias=True, name="norm", **fields)(x, gx)
    pooled = [layers.GlobalAveragePooling1D()(each) for each in keras.tree.flatten(outputs)]
    return keras.Model(tokens, layers.Dense(2, dtype="float32")(sum(pooled[1:], pooled[0])))


TOKENS = np.random.default_rng(0).integers(1, 9, (32, 4))
LABELS = (TOKENS < 5).sum(1) > 2


@pytest.fixture(params=["float32", "mixed_bfloat16"])
def policy(request):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


def test_fit(policy):
    model = classifier(dropout_rate=RATE, trainable_alpha=True)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.03), loss)
    norm = model.get_layer("norm")
    before = norm.get_weights()
    losses = model.fit(TOKENS, LABELS, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert all((old != new).all() for old, new in zip(before, norm.get_weights(), strict=True))
    assert norm.seed_generator.state.numpy()[1] == 20
    assert norm.output.dtype == policy.removeprefix("mixed_")
    np.testing.assert_array_equal(*(model.predict(TOKENS, verbose=0) for _ in range(2)))


@pytest.mark.parametrize("return_sum", [False, True])
def test_masks_pass_through(return_sum):
    model = classifier(return_sum=return_sum)
    trained(model.get_layer("norm"))
    assert_close(model(np.pad(TOKENS, [(0, 0), (0, 3)])), model(TOKENS))


def test_regularizers_constraints_and_initializers():
    fields = {"gamma_regularizer": "l2", "beta_constraint": "non_neg", "beta_initializer": "ones"}
    ours, theirs = built(DeepNorm(alpha=2, **fields)), built(layers.LayerNormalization(**fields))
    assert_close([ours.losses, ours.get_weights()], [theirs.losses, theirs.get_weights()])
    assert isinstance(ours.beta.constraint, keras.constraints.NonNeg)
    assert not built(DeepNorm(alpha=2, zero_centered_gamma=True)).gamma.numpy().any()


def test_the_configuration_has_every_argument():
    config = whole(axis=[2], gamma_regularizer="l2", dtype="mixed_bfloat16").get_config()
    assert inspect.signature(DeepNorm).parameters.keys() - config.keys() == {"kwargs"}
    assert DeepNorm.from_config(json.loads(json.dumps(config))).get_config() == config


def test_lists_and_numpy_values_survive_a_copy_and_an_h5_file(tmp_path):
    fields = {"alpha": [2.0] * 64, "axis": [np.int64(-1)], "center": np.True_, "dropout_rate": RATE}
    small = deepnet.scaled(keras.initializers.Ones(), np.linspace(1, 2, 64))
    layer, x = DeepNorm(**fields, gamma_initializer=small), keras.Input(X.shape[1:])
    model = trained(keras.Model(x, layer(x, layers.Dense(64)(x))))
    assert copy.deepcopy(layer.get_config()) == json.loads(json.dumps(layer.get_config()))
    model.save(tmp_path / "model.h5")
    for loaded in (keras.saving.load_model(tmp_path / "model.h5"), copy.deepcopy(model)):
        assert_close(loaded(X), model(X), 0)
        assert_close(loaded.layers[-1].gamma_initializer((64,)), np.linspace(1, 2, 64, dtype=F32))


@pytest.mark.release
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")
def test_tensorflow_serves_an_exported_model_alone_and_runs_an_unfused_call(tmp_path):
    export = """
        import sys, numpy as np
        from tests.api.test_keras import RATE, TOKENS, classifier, harness, trained
        for name in (None, "cpu"):
            model = trained(classifier(dropout_rate=RATE, return_sum=True, implementation=name))
            model.export(f"{sys.argv[1]}/{name}", verbose=False)
            y = harness.run("cpu", lambda x: model(x), TOKENS, kernels=["fwd"])
            np.savez(f"{sys.argv[1]}/{name}.npz", x=TOKENS.astype("int32"), y=y)
    """
    eager = """
        import jax_deepnorm, numpy as np
        from jax.experimental import jax2tf
        x = np.arange(16, dtype="float32").reshape(2, 8)
        with jax_deepnorm.unfused():
            y = jax2tf.convert(jax_deepnorm.rms_norm)(x)
        np.testing.assert_allclose(y, jax_deepnorm.rms_norm(x), rtol=1e-5)
    """
    serve = """
        import sys, numpy as np
        sys.modules["jax"] = sys.modules["jax_deepnorm"] = None
        import tensorflow as tf
        for name in (None, "cpu"):
            case = np.load(f"{sys.argv[1]}/{name}.npz")
            model = tf.saved_model.load(f"{sys.argv[1]}/{name}")
            np.testing.assert_allclose(model.serve(case["x"]), case["y"], rtol=1e-5)
    """
    # Apart, because Keras imports TensorFlow wherever it finds it.
    packages = tmp_path / "packages"
    harness.python("-m", "pip", "install", "--no-compile", "--target", packages, "tensorflow-cpu")
    harness.python(export, tmp_path, PYTHONPATH=packages)
    harness.python(serve, tmp_path, PYTHONPATH=packages)
    harness.python(eager, PYTHONPATH=packages)
    shutil.rmtree(packages)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_layer_around_the_layer_narrows_the_stream_unless_told_not_to(autocast):
    class Block(layers.Layer):
        def call(self, x):
            return norm(x, 0 * x)[1]

    norm = built(DeepNorm(alpha=1, return_sum=True, dtype="float32"))
    assert Block(dtype="mixed_bfloat16", autocast=autocast)(X).dtype == (BF16 if autocast else F32)


@pytest.mark.slow
def test_save_and_load_in_a_new_process(tmp_path):
    model = trained(classifier(dropout_rate=RATE, trainable_alpha=True, norm="rms"))
    model.save(tmp_path / "model.keras")
    initial = keras.initializers.GlorotNormal(3)((16, 16)) * 0.5
    np.savez(tmp_path / "case.npz", x=TOKENS, y=model(TOKENS), initial=initial)
    script = """
        import sys, keras, numpy as np
        import jax_deepnorm.keras
        model = keras.saving.load_model(f"{sys.argv[1]}/model.keras")
        case = np.load(f"{sys.argv[1]}/case.npz")
        assert np.array_equal(model(case["x"]), case["y"])
        assert np.array_equal(model.get_layer("out").kernel_initializer((16, 16)), case["initial"])
    """
    harness.python(script, tmp_path)


@pytest.mark.parametrize("base", [keras.initializers.GlorotNormal, keras.initializers.RandomNormal])
def test_a_scaled_initializer_in_attention_gives_the_same_weights_scaled(base):
    def kernels(initializer):
        attention = layers.MultiHeadAttention(4, 16, use_bias=False, kernel_initializer=initializer)
        attention.build(X.shape, X.shape)
        return attention.get_weights()

    twice = deepnet.scaled(deepnet.scaled(base(seed=1), 0.5), -0.5)
    assert_close(kernels(twice), [-0.25 * kernel for kernel in kernels(base(seed=1))])
    query, key, *_ = kernels(deepnet.scaled(base(), 0.5))
    assert not np.array_equal(query, key)
    with pytest.raises(TypeError, match=rf"must be an instance, such as {base.__name__}\(\)"):
        deepnet.scaled(base, 0.5)


def test_a_fixed_alpha_is_not_rounded_to_the_weights_dtype():
    alpha = np.linspace(1, 2, 64, dtype=F32)
    _, h = DeepNorm(alpha=alpha, return_sum=True, dtype="bfloat16")(X, GX)
    assert_close(h, alpha * X + GX)


def test_shapes_are_known_and_checked_while_a_model_is_built():
    x = keras.Input((8, 64))
    assert DeepNorm(alpha=2).compute_output_shape(x.shape) == x.shape
    assert DeepNorm(alpha=2, return_sum=True).compute_output_shape(x.shape) == (x.shape,) * 2
    assert DeepNorm(alpha=2)(x, keras.Input((None, 64))).shape == x.shape
    for shape in [(8, 32), (64,)]:
        with pytest.raises(ValueError, match="gx must have x's shape"):
            DeepNorm(alpha=2)(x, keras.Input(shape))
        for method in (DeepNorm(alpha=2).build, DeepNorm(alpha=2).compute_output_shape):
            with pytest.raises(ValueError, match="gx must have x's shape"):
                method(x.shape, (None, *shape))
    layer = DeepNorm(alpha=2)
    layer.build(x.shape, x.shape)
    assert layer.gamma.shape == (64,) and layer.compute_output_shape(x.shape, x.shape) == x.shape


def test_a_variable_is_not_taken_for_a_fixed_alpha():
    with pytest.raises(TypeError, match="Use trainable_alpha=True"):
        DeepNorm(alpha=keras.Variable("ones", ()))


@pytest.mark.slow
def test_another_backend_is_refused():
    script = "from jax_deepnorm.keras import DeepNorm\nDeepNorm(alpha=2)"
    output = harness.python(script, returncode=1, KERAS_BACKEND="numpy")
    assert "needs Keras's JAX backend, and this one is 'numpy'. Set KERAS_BACKEND=jax" in output


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"axis": axis}, "axis must name x's last axes") for axis in (0, 1, 3, [], [2, -1])),
        ({"axis": [0, 1, 2]}, "their sizes must be known"),
        ({"dropout_rate": 2}, "dropout_rate must be from 0 to 1"),
        ({"save": "output", "gamma_initializer": "zeros"}, "gamma_initializer returns zeros"),
        ({"alpha": "2"}, "alpha must be"),
        ({"alpha": [1, 2], "trainable_alpha": True}, "alpha must broadcast to x's shape"),
    ],
    ids=str,
)
def test_bad_fields(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        built(DeepNorm(**{"alpha": 2} | fields), (None, 8, 64))(X, GX)
