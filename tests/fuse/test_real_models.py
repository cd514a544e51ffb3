"""Models that others wrote, with published weights where there are any. Every norm is fused."""

import gc
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import dropout_mask, fuse, unfused
from tests.support import harness, oracle

pytestmark = pytest.mark.models

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
TOKENS = np.random.default_rng(0).integers(300, 500, size=(2, 8), dtype=np.int32)


@pytest.fixture(autouse=True)
def compilation_cache():
    """Overrides the suite's, since some of these programs hold their weights."""
    yield
    jax.clear_caches()
    gc.collect()


def assert_all_fused(found, norms):
    assert [entry.fused for entry in found] == [True] * norms, found


def assert_same_step(output, params, norms, bound):
    """`output(params)`, and the gradient of a function of it."""

    def loss(params):
        y = output(params)
        return jnp.sin(y.astype(jnp.float32)).mean(), y

    assert_all_fused(fuse(loss).report(params), norms)
    ours = harness.run("cpu", jax.grad(fuse(loss), has_aux=True), params)
    theirs = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    for found, expected in zip(ours, theirs, strict=True):
        assert_same_as_one_vector(found, expected, bound)


def assert_same_as_one_vector(found, expected, bound):
    """Some gradients, such as that of a key's bias, are only rounding."""
    pairs = list(zip(*map(jax.tree.leaves, (found, expected)), strict=True))
    off = np.linalg.norm([np.linalg.norm(np.float32(a) - np.float32(b)) for a, b in pairs])
    assert off < bound * np.linalg.norm([np.linalg.norm(np.float32(b)) for _, b in pairs])


@pytest.mark.parametrize(
    ("kind", "name", "norms"), [("FlaxBertModel", BERT, 25), ("FlaxLlamaModel", SMOLLM2, 61)]
)
def test_transformers(kind, name, norms):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name)
    params = model.to_fp32(model.params)
    assert_same_step(lambda p: model(TOKENS, params=p).last_hidden_state, params, norms, 1e-3)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("name", ["Haiku", "Equinox", "keras-hub's Gemma"])
def test_a_model_with_random_weights(name, dtype, bound):
    from benchmarks.cpu import zoo

    params, apply, norms = zoo.MODELS[name](dtype)
    assert_same_step(lambda p: apply(p, jnp.asarray(TOKENS), zoo.unwrapped), params, norms, bound)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("name", ["gpt2", "opt", "roberta", "haiku", "equinox", "of_nnx"])
def test_each_librarys_blocks_change_in_nothing_but_their_masks(name, dtype, bound):
    from benchmarks.cpu import zoo_in_training as zoo

    (params, apply, _), bernoulli = getattr(zoo, name)(dtype), jax.random.bernoulli
    draws = itertools.count()

    def loss(params):
        return jnp.sin(
            apply(params, jnp.asarray(TOKENS), jax.random.key(0)).astype(jnp.float32)
        ).mean()

    def draw(key, p, shape, **_):
        """Those of the embedding and of the attention's weights keep their masks."""
        is_of_a_branch = shape[-1] == zoo.WIDTH and (next(draws) or name not in ("gpt2", "roberta"))
        return dropout_mask(key, zoo.RATE, shape) if is_of_a_branch else bernoulli(key, p, shape)

    fused = fuse(loss, dropout=True)
    assert sum("dropout" in entry.parts for entry in fused.report(params)) == 2 * zoo.LAYERS
    ours = harness.run("cpu", jax.grad(fused), params)
    with mock.patch.object(jax.random, "bernoulli", draw):
        assert_same_as_one_vector(ours, jax.jit(jax.grad(loss))(params), bound)


def test_nnx_trains_with_the_same_dropout(nnx):
    import optax

    from benchmarks.cpu import zoo

    def loss(model, tokens):
        return jnp.sin(model(tokens)).mean()

    def trained(loss):
        model = zoo.NnxModel("float32")
        optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            value, gradients = nnx.value_and_grad(loss)(model, TOKENS)
            optimizer.update(model, gradients)
            return value

        return [step(model, optimizer) for _ in range(3)], model(TOKENS)

    assert_all_fused(fuse(loss).report(zoo.NnxModel("float32"), TOKENS), 2 * zoo.LAYERS)
    harness.assert_close(trained(fuse(loss)), trained(loss), 1e-4)


KERAS_HUB = pytest.mark.parametrize(
    ("kind", "name", "norms"), [("GPT2CausalLM", GPT2, 25), ("Llama3CausalLM", SMOLLM2, 61)]
)


def from_keras_hub(kind, name):
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    model = getattr(keras_hub.models, kind).from_preset(f"hf://{name}", preprocessor=None)
    return model, {"token_ids": TOKENS, "padding_mask": np.ones_like(TOKENS, bool)}


def watched(method, reports):
    """The fused method, which also adds its report to a list whenever it is traced."""

    def call(*args, **kwargs):
        reports.append(fuse(method).report(*args, **kwargs))
        return fuse(method)(*args, **kwargs)

    return call


@KERAS_HUB
def test_keras_hub_fits_with_lora(kind, name, norms):
    import keras

    def fitted(wrap):
        model, inputs = from_keras_hub(kind, name)
        model.backbone.enable_lora(4)
        before = [np.array(each) for each in model.trainable_weights]
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss)
        model.compute_loss_and_updates = wrap(model.compute_loss_and_updates)
        history = model.fit(inputs, np.roll(TOKENS, -1, 1), epochs=3, verbose=0).history
        moved = [
            (np.array(a) - b).ravel() for a, b in zip(model.trainable_weights, before, strict=True)
        ]
        return np.array(history["loss"]), np.concatenate(moved)

    reports = []
    losses, moved = fitted(lambda method: watched(method, reports))
    their_losses, their_moved = fitted(lambda method: method)
    assert_all_fused(reports[0], norms)
    np.testing.assert_allclose(losses, their_losses, rtol=1e-4)
    assert their_moved.any() and oracle.error(moved, their_moved) < 1e-2


@KERAS_HUB
def test_keras_hub_generates_the_same_tokens(kind, name, norms):
    (model, inputs), reports = from_keras_hub(kind, name), []
    inputs["padding_mask"][:, 3:] = False

    def generated():
        model.compile(sampler="greedy")  # This also drops the program that `generate` had.
        return model.generate(inputs, stop_token_ids=None)["token_ids"]

    expected = generated()
    model.call_with_cache = watched(model.call_with_cache, reports)
    np.testing.assert_array_equal(generated(), expected)
    assert (expected != TOKENS).any() and len(reports) == 2  # The prompt, and then each token.
    for found in reports:
        assert_all_fused(found, norms)


def test_onnx_runtime_runs_an_export_that_was_made_unfused(tmp_path):
    import keras
    import onnxruntime

    from jax_deepnorm.keras import DeepNorm, LayerNormalization, RMSNormalization

    x = keras.Input((5, 16))
    y = DeepNorm(alpha=2, use_branch_bias=True, dropout_rate=0.1)(x, keras.layers.Dense(16)(x))
    model = keras.Model(x, RMSNormalization()(keras.layers.Dense(16)(LayerNormalization()(y))))
    data, path = oracle.inputs((3, 5, 16)).x, tmp_path / "model.onnx"
    expected = harness.run("cpu", lambda x: model(x), data, kernels=["fwd"])
    with pytest.raises(NotImplementedError, match="deep_norm"):
        model.export(path, format="onnx", verbose=False)
    with unfused():
        model.export(path, format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: data})
    harness.assert_close(found, np.asarray(expected))
