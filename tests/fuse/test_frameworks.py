"""Each framework's own layers, and the state that its models carry."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

from jax_deepnorm import fuse
from tests.fuse.support import assert_fused, inputs, steps
from tests.support import harness
from tests.support.oracle import BF16, F16, F32

pytestmark = pytest.mark.quick_compile

X = inputs()[0]


def of_linen(name, **fields):
    def norm(x, w, b):
        axes = {
            "reduction_axes": tuple(range(-w.ndim, 0)),
            "feature_axes": tuple(range(3 - w.ndim, 3)),
        }
        layer = getattr(nn, name)(dtype=x.dtype, **axes, **fields)
        return layer.apply({"params": {"scale": w, "bias": b}}, x)

    return norm


def of_equinox(name):
    def norm(x, w, b):
        layer = getattr(eqx.nn, name)(w.shape)
        layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, (w, b))
        return (jax.vmap(layer) if w.ndim == 2 else jax.vmap(jax.vmap(layer)))(x)

    return norm


def of_keras(name):
    def norm(x, w, b):
        with jax.ensure_compile_time_eval():
            policy = "float32" if x.dtype == F32 else f"mixed_{x.dtype}"
            layer = getattr(keras.layers, name)(axis=list(range(-w.ndim, 0)), dtype=policy)
            layer.build(x.shape)
        return layer.stateless_call([w, b][: len(layer.weights)], [], x)[0]

    return norm


LAYERS = {
    "linen LayerNorm": of_linen("LayerNorm"),
    "linen LayerNorm, two passes": of_linen("LayerNorm", use_fast_variance=False),
    "linen RMSNorm": of_linen("RMSNorm"),
    "Equinox LayerNorm": of_equinox("LayerNorm"),
    "Equinox RMSNorm": of_equinox("RMSNorm"),
    "Keras LayerNormalization": of_keras("LayerNormalization"),
    "Keras RMSNormalization": of_keras("RMSNormalization"),
}


@pytest.mark.parametrize(("dtype", "features"), [(F32, 2), (BF16, 1), (F16, 1)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name, dtype, features):
    arrays = inputs(dtype=dtype, features=features, parameter_dtype=F32)
    assert steps(LAYERS[name], *arrays) == ["deep_norm_fwd"]
    if dtype != F16:
        assert_fused(LAYERS[name], *arrays)


def test_a_batch_norm_and_a_group_norm_keep_their_results():
    model = nn.Sequential([nn.BatchNorm(False), nn.GroupNorm(2), nn.LayerNorm()])
    variables = model.init(jax.random.key(0), X)
    apply = functools.partial(model.apply, mutable=["batch_stats"])
    assert [entry.fused for entry in fuse(apply).report(variables, X)][-1]
    results = harness.run("cpu", fuse(apply), variables, X, kernels=["fwd"])
    harness.assert_close(results, harness.jit(apply)(variables, X))


@pytest.fixture
def make(nnx):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.layers = nnx.Sequential(
                nnx.Linear(6, 6, rngs=rngs),
                nnx.LayerNorm(6, rngs=rngs),
                nnx.Dropout(0.5, rngs=rngs),
                nnx.RMSNorm(6, rngs=rngs),
            )
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return self.layers(x)

    return Model


def assert_same_state(nnx, *models):
    def arrays(model):
        leaves = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))  # With each one's count.
        return [np.float32(leaf) for leaf in leaves]

    harness.assert_close(*map(arrays, models))


@pytest.mark.parametrize(
    "fused",
    [
        pytest.param(lambda model: fuse(model), id="the module"),
        pytest.param(lambda model: fuse(model.__call__), id="a method"),
        pytest.param(
            lambda model: fuse(functools.partial(type(model).__call__, model)), id="partial"
        ),
        pytest.param(
            lambda model: lambda x: fuse(lambda x, m: m[0](x))(x, m=[model]), id="an argument"
        ),
    ],
)
def test_an_nnx_module_changes_as_it_does_without_fuse(nnx, make, fused):
    ours, theirs = make(), make()
    for _ in range(2):
        harness.assert_close(fused(ours)(X), theirs(X))
    assert ours.calls[...] == 2
    assert_same_state(nnx, ours, theirs)


def test_an_nnx_module_may_change_its_structure_and_be_returned(nnx, make):
    def function(model, x):
        model.sow(nnx.Intermediate, "last", model(x))
        model.eval()
        return model

    ours, theirs = make(), make()
    assert fuse(function)(ours, X) is ours and ours.layers.layers[2].deterministic
    assert_same_state(nnx, ours, function(theirs, X))


def test_the_arguments_beside_an_nnx_module_are_not_copied_or_sorted(nnx):
    def function(norm, log, **parts):
        log.append(list(parts))
        return norm(jnp.concatenate(list(parts.values())))

    norm, log = nnx.RMSNorm(6, rngs=nnx.Rngs(0)), []
    found, expected = (f(norm, log, text=X, image=X + 1) for f in (fuse(function), function))
    harness.assert_close(found, expected)
    assert log == [["text", "image"]] * 2


def test_an_nnx_training_step(nnx, make):
    def loss(model, x):
        return jnp.sin(model(x)).sum()

    ours, theirs = make(), make()
    assert [entry.fused for entry in fuse(loss).report(ours, X)] == [True, True]
    assert len(fuse(loss).report(nnx.eval_shape(make), X)) == 2
    assert_same_state(nnx, ours, theirs)  # A report changes nothing.
    step, plain = (nnx.jit(nnx.value_and_grad(each)) for each in (fuse(loss), loss))
    harness.assert_kernels("cpu", step.lower(ours, X).as_text())
    for _ in range(2):
        harness.assert_close(*map(jax.tree.leaves, (step(ours, X), plain(theirs, X))), 1e-4)
    assert_same_state(nnx, ours, theirs)


def test_an_nnx_module_from_outside_the_gradient_is_only_read(nnx):
    norm = nnx.LayerNorm(6, rngs=nnx.Rngs(0))
    found = jax.jit(jax.grad(lambda x: jnp.sin(fuse(norm)(x)).sum()))(X)
    harness.assert_close(found, jax.grad(lambda x: jnp.sin(norm(x)).sum())(X))


def test_keras_fits_and_evaluates_with_its_mask_and_its_dropout():
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(3, size=(8, 5)), rng.normal(size=(8, 5, 6)) + 3

    def history(wrap):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        embedding = layers.Embedding(3, 6, mask_zero=True)
        model = keras.Sequential([embedding, layers.Dropout(0.5), layers.LayerNormalization()])
        model.build(tokens.shape)
        model.compile("sgd", "mse", weighted_metrics=["mae"])
        model.compute_loss_and_updates = wrap(model.compute_loss_and_updates)
        fitted = model.fit(tokens, targets, epochs=2, verbose=0).history
        return [*fitted["loss"], *fitted["mae"], *model.evaluate(tokens, targets, verbose=0)]

    with pytest.raises(ValueError, match="implementation='cuda' cannot run"):  # It is reached.
        history(functools.partial(fuse, implementation="cuda"))
    np.testing.assert_allclose(history(fuse), history(lambda method: method), rtol=1e-5)
