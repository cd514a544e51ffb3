"""The rows of the manual's table of models, run as written, beside the same blocks in Flax."""

import re

import flax.linen as nn
import numpy as np
import pytest

import jax_deepnorm
from tests.support import harness
from tests.support.builds import ROOT

pytestmark = pytest.mark.quick_compile

CALLS = dict(
    re.findall(r"(?m)^\| (.*?) \| .* \| `(.*)` \|$", (ROOT / "docs/training.md").read_text("utf-8"))
)
SHAPE = B, T, D = 3, 5, 48
HEADS = 2
SHAPES = {"h": SHAPE, "w": (D, D), "head_gamma": (D // HEADS,)}
SHAPES |= dict.fromkeys(["gamma", "beta", "branch_gamma", "layer_scale"], (D,))
SHAPES |= dict.fromkeys(["scale", "shift", "gate"], (B, 1, D))
SURVIVES = np.float32([1, 0, 1]).reshape(B, 1, 1) / 0.9


def rms(x, scale):
    return nn.RMSNorm().apply({"params": {"scale": scale}}, x)


def gemma(h, gx, gamma, branch_gamma, **_):
    h += rms(gx, 1 + branch_gamma)
    return {"y": rms(h, 1 + gamma), "h": h}


def olmo(h, gx, branch_gamma, **_):
    return dict.fromkeys("yh", h + rms(gx, branch_gamma))


def qk_norm(q, head_gamma, **_):
    return {"q": rms(q, head_gamma)}


def vit(h, gx, gamma, beta, layer_scale, survives, **_):
    h += gx * layer_scale * survives
    return {"y": nn.LayerNorm().apply({"params": {"scale": gamma, "bias": beta}}, h), "h": h}


def dit(h, gx, scale, shift, gate, **_):
    h += gate * gx
    n = nn.LayerNorm(use_bias=False, use_scale=False).apply({}, h)
    return {"y": n * (1 + scale) + shift, "h": h}


def two_sublayers(step, attends):
    def model(**arrays):
        known = arrays | {"y": arrays["h"], "survives": SURVIVES}
        for _ in range(2):
            gx = nn.gelu(known["y"] @ known["w"] / D**0.5)
            heads = gx.reshape(B, T, HEADS, -1)
            if attends:
                q, k = (step(**known | {"q": each})["q"] for each in (heads, heads**2))
                known["y"] = nn.dot_product_attention(q, k, heads).reshape(SHAPE)
            else:
                known |= step(**known | {"gx": gx})
        return known["y"] + known["h"]

    return harness.with_gradients(model)


@pytest.mark.parametrize(
    ("row", "in_flax", "norms"),
    [
        ("Gemma 2, Gemma 3", gemma, 4),
        ("OLMo-2", olmo, 2),
        ("QK-norm", qk_norm, 4),
        ("ViT", vit, 2),
        ("DiT", dit, 2),
    ],
)
def test_a_row_is_the_plain_layer_with_every_norm_in_a_kernel(row, in_flax, norms):
    def as_written(**known):
        exec(CALLS[row], vars(jax_deepnorm).copy(), known)
        return {name: known[name] for name in known.keys() & {"y", "h", "q"}}

    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    ours, theirs = (two_sublayers(step, in_flax is qk_norm) for step in (as_written, in_flax))
    compiled = harness.compile_with("cpu", ours, arrays, dy := arrays["h"][::-1])
    harness.assert_close(compiled(arrays, dy), harness.jit(theirs)(arrays, dy))
    text = compiled.as_text()
    for target in ("fwd", "bwd"):
        assert text.count(f'custom_call_target="jax_deepnorm_cpu_{target}_block"') == norms
    assert "sqrt(" not in text
