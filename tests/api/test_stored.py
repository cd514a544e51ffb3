"""What users stored with a release still opens. Never regenerate a fixture: add new ones."""

import dataclasses
import pickle

import equinox as eqx
import flax.serialization
import jax
import keras
import numpy as np
import pytest

import jax_deepnorm
from jax_deepnorm.equinox import DeepNorm as EquinoxDeepNorm
from jax_deepnorm.keras import DeepNorm as KerasDeepNorm
from tests.fuse.support import dropout, layer_norm, rms_norm, with_our_masks
from tests.support import forms, harness, oracle, stand_ins
from tests.support.fixtures import FIXTURES, fixture
from tests.support.harness import SAVES, with_vjp
from tests.support.oracle import ALPHA

BOTH_SAVES = ("fwd", "bwd", "bwd_from_output")
NAMES = ("y", "dx", "dgx", "dgamma", "dbeta")


@SAVES
def test_exports_for_the_cpu(stored, save):
    case, kernels = oracle.inputs((3, 5, 24)), harness.kernels_for("cpu", save)
    values = harness.run("cpu", with_vjp(stored(f"cpu_{save}").call), *case, kernels=kernels)
    oracle.assert_within(dict(zip(NAMES, values, strict=True)), oracle.solve(case, ALPHA))


def test_an_export_with_extras(stored):
    """It holds the gradient with both kinds of `save`, for a symbolic batch."""
    case, dy = forms.inputs((3, 5, 24))
    for results in harness.run("cpu", stored("cpu_block").call, case, dy, kernels=BOTH_SAVES):
        assert len(results) == len(case)
        oracle.assert_case_within(results, case, dy)


def test_an_export_of_rms_and_the_returned_sum(stored):
    """It holds the gradient of a pre-norm step, and of a call with extras, for a symbolic batch."""
    case, dy = forms.inputs((3, 5, 24))
    dy, bare = forms.cotangents(dy, **forms.SUM), {n: case[n] for n in ("x", "gx", "gamma", "beta")}
    step, whole = harness.run("cpu", stored("cpu_pre_norm").call, case, dy)
    assert (len(step), len(whole)) == (len(bare) + 2, len(case) + 1)
    oracle.assert_case_within(step, bare, dy, **forms.PRE_NORM)
    oracle.assert_case_within(whole, case, dy)


@pytest.mark.parametrize("name", ["ascend", "cuda"])
def test_exports_for_other_platforms_run_on_their_stand_ins(stored, name, cann, monkeypatch):
    """Each holds the gradient with both kinds of `save`, and CUDA's a workspace of its own size."""
    if name == "cuda":
        stand_ins.pose_on_cpu(name, monkeypatch)
    artifact = dataclasses.replace(stored(name), platforms=("cpu",))
    case, bounds = oracle.inputs((100, 24), oracle.BF16), harness.bounds(name)
    kernels = {*harness.BOTH, *harness.kernels_for(name, "output")}
    from_inputs, from_output = harness.run(name, artifact.call, *case, kernels=kernels)
    references = oracle.solve(case, ALPHA)
    oracle.assert_within(dict(zip(NAMES, from_inputs, strict=True)), references, bounds)
    harness.assert_close(from_output, from_inputs, 2 * bounds[oracle.BF16])


def test_an_export_of_the_rms_norm_for_ascend(stored, cann):
    """bfloat16 beside a float32 gamma, and a call with extras; for any batch."""
    artifact = dataclasses.replace(stored("ascend_rms"), platforms=("cpu",))
    (case, dy), bounds = forms.inputs((7, 5, 24)), oracle.VENDOR_BOUNDS
    alone, whole = harness.run("ascend", artifact.call, case, dy)
    narrow = {"x": case["x"].astype(oracle.BF16), "gamma": case["gamma"], "beta": np.zeros(24)}
    assert (len(alone), len(whole)) == (3, 8)
    oracle.assert_case_within(alone, narrow, dy.astype(oracle.BF16), bounds, **forms.RMS)
    oracle.assert_case_within(whole, case, dy, bounds, **forms.RMS)


def test_exports_of_the_block_for_cuda_run_on_their_stand_ins(stored, monkeypatch):
    """A call with extras with each `save`, a backward with no dx, and pre-norm; for any batch."""
    stand_ins.pose_on_cpu("cuda", monkeypatch)
    artifact = dataclasses.replace(stored("cuda_block"), platforms=("cpu",))
    case, dy = forms.inputs((7, 5, 24))
    dy, bare = forms.cotangents(dy, **forms.SUM), {n: case[n] for n in ("x", "gx", "gamma", "beta")}
    *whole, plain, step = results = harness.run("cuda", artifact.call, case, dy, kernels=BOTH_SAVES)
    assert list(map(len, results)) == [8, 8, 5, 6]
    for found in whole:
        oracle.assert_case_within(found, case, dy[0])
    oracle.assert_case_within(plain, bare, dy[0])
    oracle.assert_case_within(step, bare, dy, **forms.PRE_NORM)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_exports_with_no_branch_and_a_narrow_y(stored, name, monkeypatch):
    """`layer_norm`, `rms_norm` from y, and extras with a bfloat16 y; for any batch."""
    if name == "cuda":
        stand_ins.pose_on_cpu(name, monkeypatch)
    artifact = dataclasses.replace(stored(f"{name}_no_branch"), platforms=("cpu",))
    case, dy = forms.inputs((7, 5, 24))
    alone, narrow = {n: case[n] for n in ("x", "gamma", "beta")}, dy.astype(oracle.BF16)
    layer, rms, whole = harness.run(name, artifact.call, case, dy, kernels=BOTH_SAVES)
    assert (len(layer), len(rms), len(whole), whole["y"].dtype) == (4, 4, 8, oracle.BF16)
    oracle.assert_case_within(layer, alone, dy)
    oracle.assert_case_within(rms, alone, dy, **forms.RMS)
    oracle.assert_case_within(whole, case, narrow)


def test_an_export_of_a_fused_gradient(stored):
    """It has a layer norm and a pre-norm block, whose rows may overflow; for any batch."""

    def loss(x, gamma, beta, key):
        h = x + dropout(jax.numpy.sin(x) + beta, key)
        y = layer_norm(x, gamma, beta) + rms_norm(h, gamma)
        return (y * y).sum(), y

    case = oracle.inputs((5, 24))
    case.x[-1] = np.resize([1e30, -1e30], 24)
    arrays = case.x, case.gamma, case.beta, np.uint32([1, 2])
    expected = jax.grad(with_our_masks(loss), (0, 1, 2), has_aux=True)(*map(jax.device_put, arrays))
    (dx, *rest), y = harness.run("cpu", stored("cpu_fused").call, *arrays)
    harness.assert_close((dx[:-1], rest, y), (expected[0][0][:-1], [*expected[0][1:]], expected[1]))
    assert not dx[-1].any()


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_pickled_layers(framework, request):
    case = oracle.inputs((3, 64))._replace(gamma=np.full(64, 2, "f"), beta=np.full(64, 0.5, "f"))
    if framework == "nnx":
        nnx = request.getfixturevalue("nnx")
    layer = pickle.loads(fixture(f"{framework}_layer.pickle"))
    if framework == "linen":
        layer = layer.bind({"params": {"scale": case.gamma, "bias": case.beta}})
    assert layer.save == "output"
    references = oracle.solve(case, ALPHA, epsilon=1e-5)
    oracle.assert_within({"y": layer(case.x, case.gx)}, references, names=["y"])
    if framework == "nnx":
        layer.eval()
        y = nnx.jit(lambda layer: layer(case.x, case.gx))(layer)
        oracle.assert_within({"y": y}, references, names=["y"])


def test_a_pickled_linen_layer_with_a_bias_and_dropout():
    case, _ = forms.inputs((3, 8), forms.USUAL)
    layer, key = pickle.loads(fixture("linen_block.pickle")), case["dropout_key"]
    y, _ = layer.init_with_output(key, case["x"], case["gx"], deterministic=False, rng=key)
    initial = {"gamma": np.ones(8, "f"), "beta": 0, "branch_bias": 0}
    harness.assert_close(y, harness.plain(**case | initial))


def test_an_nnx_checkpoint_that_holds_dropouts_random_state(nnx):
    from jax_deepnorm.nnx import DeepNorm

    fields = {"use_branch_bias": True, "dropout_rate": oracle.RATE}
    layer = DeepNorm(8, alpha=ALPHA, **fields, rngs=nnx.Rngs(0))
    saved, state = (
        flax.serialization.msgpack_restore(fixture("nnx_dropout.msgpack")),
        nnx.state(layer),
    )
    assert jax.tree.structure(saved) == jax.tree.structure(nnx.to_pure_dict(state))
    key = saved["rngs"]["key"] = jax.random.wrap_key_data(saved["rngs"]["key"])
    nnx.replace_by_pure_dict(state, jax.device_put(saved))
    nnx.update(layer, state)
    case = forms.inputs((3, 8), {})[0] | {"gamma": np.ones(8, "f"), "beta": 0}
    case |= {"branch_bias": np.arange(8, dtype="f"), "dropout_key": jax.random.fold_in(key, 1)}
    harness.assert_close(layer(case["x"], case["gx"]), harness.plain(**case))


def test_the_paths_by_which_pickles_name_our_functions_and_results():
    def load(path):
        return pickle.loads(b"cjax_deepnorm.%s\n%s\n." % tuple(path.encode().split()))

    for path in (
        "_api deep_norm",
        "_api deep_norm_fwd",
        "_api deep_norm_grad",
        "_backends backends",
    ):
        assert load(path) is getattr(jax_deepnorm, path.split()[1])
    assert load("_layers unit_scale")(jax.random.key(0), (2,)).tolist() == [1, 1]
    assert load("deepnet _scaled_values")(np.ones, 2, 1).tolist() == [2]
    assert load("_api Forward")._fields == ("y", "mean", "rstd")
    assert load("_api Gradients")._fields == ("dx", "dgx", "dbeta", "dgamma")
    assert load("_backends BackendStatus") is type(jax_deepnorm.backends()[0])


def test_an_equinox_pickle_and_its_file_of_leaves():
    case, _ = forms.inputs((3, 8), {"alpha": (), "branch_bias": "G", "dropout_key": ()})
    like = EquinoxDeepNorm(
        8, 1e-6, alpha=jax.numpy.ones(()), use_branch_bias=True, dropout_rate=0.5
    )
    layers = [pickle.loads(fixture("equinox_layer.pickle"))]
    layers.append(eqx.tree_deserialise_leaves(FIXTURES / "equinox_layer.eqx", like))
    for layer in layers:
        for call in (layer, eqx.filter_jit(layer)):
            y = call(case["x"], case["gx"], case["dropout_key"])
            harness.assert_close(y, harness.plain(**case))
    assert layers[0].output_dtype is None
    assert jax.tree.structure(layers[0]) == jax.tree.structure(layers[1])


def test_a_keras_model():
    case, _ = forms.inputs((3, 8), {"alpha": (), "branch_bias": "G"})
    model = keras.saving.load_model(FIXTURES / "model.keras")
    harness.assert_close(model([case["x"], case["gx"]]), harness.plain(**case))
    norm = model.layers[-1]
    assert isinstance(norm, KerasDeepNorm) and norm.dropout_rate == oracle.RATE
    assert norm.gamma_initializer((2,)).tolist() == [0.5, 0.5]


def test_the_configuration_of_a_scaled_variance_initializer():
    base = keras.initializers.GlorotNormal(3)
    stored = {
        "class_name": "_ScaledVariance",
        "registered_name": "jax_deepnorm>ScaledVariance",
        "module": "jax_deepnorm.keras",
        "config": {"initializer": keras.initializers.serialize(base), "gain": 0.5},
    }
    harness.assert_close(keras.initializers.deserialize(stored)((4, 4)), base((4, 4)) / 2)


def test_a_stored_export_can_be_exported_again(stored):
    case, checks = oracle.inputs((3, 5, 24)), jax_deepnorm.export_checks()
    function = jax.jit(with_vjp(stored("cpu_output").call))
    again = jax.export.export(function, disabled_checks=checks)(*case)
    assert harness.targets(again.mlir_module()) == {"cpu_fwd", "cpu_bwd_from_output"}
    harness.assert_close(again.call(*case), with_vjp(harness.plain)(*case))
