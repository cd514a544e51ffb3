"""Each stack that the manual or an example shows needs no more temporary memory than plain jnp."""

import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_deepnorm
from examples import from_torchscale, transformer
from jax_deepnorm._call import steps
from jax_deepnorm._op.dropout import LEVELS
from tests.project.test_models import CALLS
from tests.support import harness
from tests.support.builds import ROOT
from tests.support.forms import PRE_NORM
from tests.support.harness import plain

BATCH, TOKENS, WIDTH, HIDDEN = 8, 512, 64, 256
KEY = jax.random.key(0)


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


STREAM = array(BATCH, TOKENS, WIDTH)


def of_module(module, *args, stream=STREAM):
    """Like every stack here: a function from (parameters, h, key) to h, the parameters, and h."""

    def layer(params, h, key):
        return jax.tree.leaves(module.apply(params, h, *args, rngs={"dropout": key}))[0]

    return layer, jax.eval_shape(lambda h: module.init(KEY, h, *args), stream), stream


def in_the_manual(page, heading):
    section = (ROOT / "docs" / page).read_text("utf-8").split(f"# {heading}\n")[1]
    exec(re.search(r"(?s)```python\n(.*?)```", section)[1], names := {"__name__": "__main__"})
    return names


def with_the_policy_example():
    function = in_the_manual("training.md", "Rematerialisation")["layer"]
    return lambda w, h, _: function(h, *w), [array(WIDTH, HIDDEN), array(HIDDEN, WIDTH)], STREAM


def of_bert():
    from examples import bert

    return of_module(bert.Layer(), stream=array(512, bert.WIDTH))


def of_llama():
    from examples import llama

    shapes = {f".self_attn.{part}_proj.weight": array(WIDTH, WIDTH) for part in "qkvo"}
    shapes |= {f".mlp.{part}_proj.weight": array(HIDDEN, WIDTH) for part in ("gate", "up")}
    shapes |= {f".{part}_layernorm.weight": array(WIDTH) for part in ("input", "post_attention")}
    shapes[".mlp.down_proj.weight"] = array(WIDTH, HIDDEN)
    return lambda weights, h, _: llama.layer(weights, "", h), shapes, array(TOKENS, WIDTH)


def sublayer(y, up, down):
    return nn.gelu(y @ up) @ down


def of_row(row):
    """A layer around that row of the manual's table."""
    call = CALLS[row]
    first_norm = jax_deepnorm.rms_norm if '"rms"' in call else jax_deepnorm.layer_norm

    def layer(params, h, key):
        def run(h, gx):
            fixed = {"alpha": 2.0, "beta_factor": 0.5, "survives": jnp.full((BATCH, 1, 1), 1.1)}
            options = {"branch_bias": params["bias"], "dropout_rate": 0.1, "dropout_key": key}
            known = params | fixed | {"x": h, "h": h, "gx": gx, "extras": options}
            exec(call, vars(jax_deepnorm).copy(), known)
            return known

        if "return_sum" in call:
            known = run(h, sublayer(first_norm(h, params["first_gamma"]), *params["first"]))
            return known["h"] + sublayer(known["y"], *params["second"])
        return run(h, sublayer(h, *params["first"]))["x" if call.startswith("x =") else "h"]

    vectors = "first_gamma", "gamma", "beta", "bias", "branch_gamma", "layer_scale"
    params = dict.fromkeys(vectors, array(WIDTH))
    params |= dict.fromkeys(["scale", "shift", "gate"], array(BATCH, 1, WIDTH))
    params |= {name: [array(WIDTH, HIDDEN), array(HIDDEN, WIDTH)] for name in ("first", "second")}
    return layer, params, STREAM


STACKS = {
    "pre-norm": lambda: of_module(in_the_manual("training.md", "Pre-norm")["Layer"]()),
    "recipe": lambda: of_module(in_the_manual("recipe.md", "Flax")["Layer"]()),
    "feed-forward": lambda: of_module(in_the_manual("layers.md", "Flax")["FeedForward"](), True),
    "policy": with_the_policy_example,
    "bert": of_bert,
    "llama": of_llama,
    "torchscale": lambda: of_module(from_torchscale.Layer(2.0, 4, HIDDEN, 0.1), True),
    **{
        f"demo's {kind}": lambda kind=kind: of_module(
            transformer.Layer(48, HIDDEN, 2, kind, "inputs", 0.1)
        )
        for kind in ("deepnorm", "pre_ln")
    },
    **{row: lambda row=row: of_row(row) for row in CALLS.keys() - {"QK-norm"}},
}
IN_CI = {"pre-norm", "recipe"}  # One pre-norm stack and one post-norm stack.
# With both scan and checkpoint, 48 of these layers may need one array more in all, as the manual
# says. They end in a norm with no dropout, where jnp's backward needs the fewest arrays.
ONE_ARRAY_MORE = {"recipe", "policy", "OLMo-2"}
# Other stacks are unrolled twice. The manual says why this one needs more layers to come out ahead.
UNROLLED_LAYERS = {"policy": 8}


def in_plain_jnp(arrays, settings):
    """In place of `steps.run`, which every call of ours goes through."""
    options, case = settings.options, {"gamma": jnp.ones(1), "beta": 0.0} | arrays
    if "dropout_key" in case:  # As users write it.
        kept = 1 - options.threshold / LEVELS
        keep = jax.random.bernoulli(case.pop("dropout_key"), kept, case["x"].shape)
        case["gx"] = jnp.where(keep, (case["gx"] + case.pop("branch_bias", 0)) / kept, 0)
    formula = {"alpha": options.alpha, "norm": options.norm, "return_sum": options.return_sum}
    outputs = plain(
        **case, **formula, zero_centered_gamma=settings.zero_centered_gamma, feature_ndim=1
    )
    return dict(zip("yh", jax.tree.leaves(outputs), strict=False))


def temporary_bytes(layer, params, carry, scan, checkpoint, kernels, unrolled_layers=2):
    depth = 48 if scan else unrolled_layers

    def step(carry, own):
        return layer(own[0], carry, own[1]), None

    def loss(layers, carry):
        each = jax.checkpoint(step, prevent_cse=not scan) if checkpoint else step
        keys = jax.random.split(KEY, depth)
        if scan:
            carry, _ = jax.lax.scan(each, carry, (layers, keys))
        else:
            for own in zip(layers, keys, strict=True):
                carry, _ = each(carry, own)
        return sum(jnp.square(a).sum() for a in jax.tree.leaves(carry))

    stacked = jax.tree.map(lambda a: array(depth, *a.shape), params)
    compiled = jax.jit(jax.grad(loss)).lower(stacked if scan else [params] * depth, carry).compile()
    assert bool(harness.targets(compiled.as_text())) == kernels
    return compiled.memory_analysis().temp_size_in_bytes


def plain_bytes(monkeypatch, *stack_and_modes, **depth):
    with monkeypatch.context() as patch:
        patch.setattr(steps, "run", in_plain_jnp)
        return temporary_bytes(*stack_and_modes, kernels=False, **depth)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.release)
        for name in sorted(STACKS)
    ],
)
def test_no_more_than_plain_jnp(name, monkeypatch):
    stack, layers = STACKS[name](), UNROLLED_LAYERS.get(name, 2)
    for modes in itertools.product([False, True], repeat=2):
        ours = temporary_bytes(*stack, *modes, kernels=True, unrolled_layers=layers)
        theirs = plain_bytes(monkeypatch, *stack, *modes, unrolled_layers=layers)
        room = 4 * STREAM.size if all(modes) and name in ONE_ARRAY_MORE else 0
        assert ours <= theirs + room, f"(scan, checkpoint) = {modes}"


@pytest.mark.release
def test_a_stack_that_carries_y_too_would_need_more(monkeypatch):
    layer, params, stream = of_row("Llama, Mistral, Qwen2, T5")

    def carrying_both(params, carry, _):
        y, h = carry
        for gamma, weights in (("gamma", "first"), ("first_gamma", "second")):
            gx = sublayer(y, *params[weights])
            y, h = jax_deepnorm.deep_norm(h, gx, params[gamma], **PRE_NORM)
        return y, h

    both = temporary_bytes(carrying_both, params, (stream, stream), True, True, kernels=True)
    assert both > 1.3 * plain_bytes(monkeypatch, layer, params, stream, True, True)
