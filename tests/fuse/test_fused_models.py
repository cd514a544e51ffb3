"""`model = fuse(model)` is still that model: it trains, changes mode and is stored as before."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from jax_deepnorm import fuse
from tests.fuse.support import inputs, rms_norm
from tests.support import harness

pytestmark = [pytest.mark.quick_compile, pytest.mark.filterwarnings("error:jax_deepnorm.fuse")]

X = jnp.asarray(inputs()[0])
ROW, KEY = X[0, 0], jax.random.key(1)


class Layers(eqx.nn.Sequential):
    def forward(self, x, key):
        return self(x, key=key)


def of_equinox():
    linear = eqx.nn.Linear(6, 6, key=jax.random.key(0))
    return Layers([linear, eqx.nn.Dropout(0.5), eqx.nn.LayerNorm(6)])


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.forward], ids=["model", "method"])
def test_an_equinox_model_trains(part):
    @eqx.filter_jit
    def step(model):
        gradients = eqx.filter_grad(lambda model: jnp.sin(model(ROW, key=KEY)).sum())(model)
        return eqx.apply_updates(model, gradients)

    model = part(of_equinox())
    harness.assert_kernels("cpu", step.lower(fuse(model)).as_text())
    assert len(arrays(fuse(model))) == 4
    harness.assert_close(arrays(step(step(fuse(model)))), arrays(step(step(model))))


def test_an_equinox_model_keeps_its_paths_its_attributes_and_its_files(tmp_path):
    model = of_equinox()
    fused = fuse(model)
    assert jax.tree.leaves_with_path(fused) == jax.tree.leaves_with_path(model)
    assert fused.layers is model.layers and fused.report(ROW, key=KEY)[0].fused
    harness.assert_close(eqx.nn.inference_mode(fused)(ROW), eqx.nn.inference_mode(model)(ROW))
    zeroed = eqx.tree_at(lambda model: model.layers[2].weight, fused, jnp.zeros(6))
    assert not zeroed(ROW, key=KEY).any()

    eqx.tree_serialise_leaves(tmp_path / "model.eqx", fused)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", model)
    for each in (loaded, pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        harness.assert_close(each(ROW, key=KEY), model(ROW, key=KEY))


def test_a_method_that_another_decorator_has_made_a_pytree():
    class Model(eqx.Module):
        scale: jax.Array

        @fuse
        @eqx.filter_jit
        def __call__(self, x):
            return rms_norm(x, self.scale)

    gradient = eqx.filter_grad(lambda model: model(X).sum())(Model(ROW))
    harness.assert_close(gradient.scale, rms_norm(X).sum((0, 1)))


@pytest.fixture
def of_nnx(nnx):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(6, 6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(*layers, nnx.LayerNorm(6, rngs=rngs))

    return make


def test_an_nnx_model_trains_with_dropout_and_is_evaluated(nnx, of_nnx):
    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.sin(model(X)).sum())(model)
        optimizer.update(model, gradients)
        return loss

    def history(model, kernels):
        optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
        harness.assert_kernels("cpu", step.lower(model, optimizer).as_text(), kernels)
        losses = [step(model, optimizer) for _ in range(3)]
        model.eval()
        return losses, model(X), nnx.to_pure_dict(nnx.state(model, nnx.Param))

    harness.assert_close(history(fuse(of_nnx()), harness.BOTH), history(of_nnx(), ()), 1e-4)


def test_an_nnx_model_shares_its_state_and_stays_fused_in_a_copy(nnx, of_nnx):
    model = of_nnx()
    fused = fuse(model)
    fused.eval()
    assert isinstance(fused, nnx.Sequential) and model.layers[1].deterministic
    norm = fuse(model.layers[2])
    for each in (nnx.clone(norm), copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        harness.assert_close(harness.run("cpu", each, X, kernels=["fwd"]), model.layers[2](X))
