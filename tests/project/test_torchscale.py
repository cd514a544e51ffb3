"""Beside torchscale, the DeepNet authors' package: its numbers, and what the docs say differs."""

import importlib
import json
import re
import sys
import types
from unittest import mock

import jax
import pytest

from jax_deepnorm import deepnet
from tests.support import harness, oracle
from tests.support.builds import ROOT

pytestmark = pytest.mark.release

SIZES = {"embed_dim": 32, "attention_heads": 4, "ffn_embed_dim": 48}
# torchscale imports these for options that stay off. timm would bring a build of PyTorch for CUDA.
UNUSED = ("fairscale", "fairscale.nn", "timm", "timm.models", "timm.models.layers")


@pytest.fixture(scope="module")
def torchscale(tmp_path_factory):
    target = tmp_path_factory.mktemp("torchscale")
    harness.python("-m", "pip", "install", "--no-deps", "--target", target, "torchscale==0.3.0")
    unused = mock.Mock()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        for name in UNUSED:
            patch.setitem(sys.modules, name, unused)
        modules = {
            name: importlib.import_module(f"torchscale.architecture.{name}")
            for name in ("config", "encoder", "decoder", "encoder_decoder")
        }
    yield types.SimpleNamespace(**modules)
    assert unused.mock_calls == []


def build(torchscale, deepnorm=True, **layers):
    import torch

    fields = {
        f"{side}_{n}": v for side in layers for n, v in (SIZES | {"layers": layers[side]}).items()
    }
    fields |= {f"{side}_normalize_before": False for side in layers}
    name = "".join(side.title() for side in layers)
    config = getattr(torchscale.config, f"{name}Config")(deepnorm=deepnorm, subln=False, **fields)
    torch.manual_seed(0)
    return getattr(getattr(torchscale, "_".join(layers)), name)(config)


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def test_an_encoder_matches_in_its_output_and_every_gradient(torchscale):
    import torch

    from examples import from_torchscale

    theirs, case = build(torchscale, encoder=3), oracle.inputs((2, 7, 32))
    for parameter in theirs.parameters():  # So that no norm is a new one.
        parameter.data += 0.1 * torch.randn_like(parameter)
    variables = from_torchscale.convert(arrays(theirs))
    x = torch.tensor(case.x, dtype=torch.float64, requires_grad=True)
    y = theirs.double()(None, token_embeddings=x)["encoder_out"]
    y.backward(torch.tensor(case.dy))
    gradients = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    expected = y.detach().numpy(), from_torchscale.convert(gradients), x.grad.numpy()

    def function(*arguments):
        y, vjp = jax.vjp(from_torchscale.Encoder(3, 4, 48).apply, *arguments)
        return y, *vjp(case.dy)

    found = harness.run("cpu", function, variables, case.x)
    assert len(jax.tree.leaves(found[1])) == len(gradients)
    for (path, ours), reference in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        if jax.tree_util.keystr(path).endswith("['k_proj']['bias']"):  # Softmax cancels it.
            assert max(abs(ours).max(), abs(reference).max()) < 1e-5
        else:
            assert oracle.error(ours, reference) < 1e-5, path
    assert {layer.final_layer_norm.eps for layer in theirs.layers} == {1e-5}


def assert_recipe(scaled, unscaled, alpha, gain):
    page = (ROOT / "docs/recipe.md").read_text("utf-8")
    names = json.loads(re.search(r"(?m)^names = (.*)", page)[1])
    patterns = [re.search(r'rf"(.*?)"', page)[1].format(name=name) for name in names]
    harness.assert_close(deepnet.rescale(arrays(unscaled), gain, patterns), arrays(scaled), 1e-6)
    assert [layer.alpha for layer in scaled.layers] == pytest.approx([alpha] * len(scaled.layers))


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_the_documented_pattern_gives_their_initial_weights(torchscale, side):
    models = [build(torchscale, deepnorm, **{side: 3}) for deepnorm in (True, False)]
    assert_recipe(*models, *getattr(deepnet, f"{side}_only")(3))


def test_only_the_encoders_gain_differs_in_an_encoder_decoder(torchscale):
    scaled, unscaled = (build(torchscale, on, encoder=2, decoder=2) for on in (True, False))
    encoder, decoder = deepnet.encoder_decoder(2, 2)
    theirs = encoder.init_gain * 1.15 / 0.87
    assert (round(encoder.init_gain, 3), round(theirs, 3)) == (0.701, 0.926)
    assert_recipe(scaled.encoder, unscaled.encoder, encoder.alpha, theirs)
    assert_recipe(scaled.decoder, unscaled.decoder, *decoder)
