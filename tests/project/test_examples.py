import re

import jax
import numpy as np
import pytest

from tests.support import harness, oracle
from tests.support.builds import ROOT


@pytest.mark.release
@pytest.mark.parametrize(
    ("residual", "layers"), [("deepnorm", 6), ("post-norm", 1), ("pre-norm", 2)]
)
def test_the_demo_learns_through_the_native_kernels(residual, layers):
    flags = "--residual", residual, "--layers", layers, "--steps", 120
    output = harness.python("-m", "examples.train", *flags)
    assert f"{layers} {residual} layers" in output
    assert "implementation: cpu (jax_deepnorm_cpu_bwd_block, jax_deepnorm_cpu_fwd_block)" in output
    final, unigram = re.search(r"-> ([\d.]+) nats.*give ([\d.]+)", output).groups()
    assert float(final) < float(unigram) - 0.3
    assert "120/120" in output and "tokens per second" in output


def test_the_demo_reads_the_users_file(tmp_path):
    from examples import train

    path = tmp_path / "text"
    with pytest.raises(SystemExit, match=r"^error: cannot read \S+: No such file or directory$"):
        train.read(path)
    path.write_bytes(b"\xff" * 32)
    with pytest.raises(SystemExit, match=r"^error: \S+ has 32 bytes, .* at least 33$"):
        train.read(path)
    path.write_bytes(b"\xff" * 33)
    batch = train.transformer.sample(train.read(path), np.random.default_rng(0), 2, train.LENGTH)
    np.testing.assert_array_equal(batch, np.full((2, 33), 255))


def recipes_optimizer():
    section = (ROOT / "docs/recipe.md").read_text("utf-8").split("## The learning rate")[1]
    exec(re.search(r"(?s)```python\n(.*?)```", section)[1], names := {})
    return names["optimizer"]


@pytest.mark.quick_compile
@pytest.mark.parametrize(
    ("source", "residual", "layers", "vectors", "matrices"),
    [
        ("recipe", "deepnorm", 192, 1 / 16, 1 / 4),
        ("demo", "deepnorm", 192, 1 / 16, 1 / 4),
        ("demo", "deepnorm", 6, 1, 1),
        ("demo", "pre_ln", 48, 1 / 4, 1 / 4),
    ],
)
def test_adams_first_step_follows_the_rule_for_depth(source, residual, layers, vectors, matrices):
    from examples import transformer

    model = transformer.Decoder(layers, width=4, ffn=4, residual=residual)
    demos = transformer.optimizer(*transformer.stack_rates(model))
    optimizer = demos if source == "demo" else recipes_optimizer()
    shapes = jax.eval_shape(lambda: transformer.initial_params(model, 2))
    gradients = jax.tree.map(lambda leaf: np.full(leaf.shape, 7, np.float32), shapes)
    updates, _ = jax.jit(lambda g: optimizer.update(g, optimizer.init(g)))(gradients)
    for path, update in jax.tree.leaves_with_path(updates["params"]):
        rate = 1 if path[0].key != "layers" else matrices if path[-1].key == "kernel" else vectors
        np.testing.assert_allclose(update, -3e-3 * rate, rtol=1e-4, err_msg=str(path))


@pytest.mark.quick_compile
def test_the_demos_pre_norm_is_the_usual_one():
    import flax.linen as nn

    from examples import transformer

    layer, x = transformer.Layer(1, 16, 2, "pre_ln", "inputs", 0), oracle.inputs((2, 5, 8)).x
    norm = nn.LayerNorm(use_bias=False, use_scale=False).bind({})
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    h, _ = harness.run("cpu", layer.apply, variables, x, kernels=["fwd"])

    params, mask = variables["params"], nn.make_causal_mask(x[..., 0])
    x = x + transformer.Attention(2, False).apply({"params": params["attention"]}, norm(x), mask)
    x += nn.relu(norm(x) @ params["up"]["kernel"]) @ params["down"]["kernel"]
    harness.assert_close(h, x)


@pytest.mark.slow
@pytest.mark.versioned
@pytest.mark.release
def test_two_processes_match_one():
    output = harness.python("-m", "examples.two_hosts", JAX_DISABLE_MOST_OPTIMIZATIONS=1)
    errors = re.findall(r"within (\S+) .* ran \['jax_deepnorm_cpu_bwd', 'all-reduce'\]", output)
    assert len(errors) == 2 and all(float(error) < 1e-5 for error in errors)


@pytest.mark.release
def test_bert_matches_pytorch(capsys, monkeypatch):
    import torch
    import transformers

    from examples import bert

    tokens = np.array(bert.load_tokenizer().encode("The cat [MASK] on the warm mat.").ids)
    theirs = transformers.BertForMaskedLM.from_pretrained(bert.MODEL).eval()
    output = theirs(torch.tensor(tokens)[None], output_hidden_states=True)
    output.logits[0, 3].log_softmax(0)[2938].backward()
    first = theirs.bert.encoder.layer[0].attention.output

    def function(params):
        def score(params):
            logits, states = bert.Bert().apply(params, tokens)
            return jax.nn.log_softmax(logits[3])[2938], states

        gradients, states = jax.grad(score, has_aux=True)(params)
        return gradients["params"]["layer_0"]["attention_norm"], states

    ours, states = harness.run("cpu", function, params := bert.load_params())
    for state, expected in zip(states, output.hidden_states, strict=True):
        assert oracle.error(state, expected[0].detach().numpy()) < 1e-5
    assert oracle.error(ours["scale"], first.LayerNorm.weight.grad.numpy()) < 1e-4
    assert oracle.error(ours["branch_bias"], first.dense.bias.grad.numpy()) < 1e-4
    training = jax.jit(bert.Bert().apply).lower(params, tokens, rngs={"dropout": jax.random.key(0)})
    assert "branch_bias row_key -> y" in training.as_text()

    monkeypatch.setattr("sys.argv", ["bert"])
    bert.main()
    assert "Paris is the capital of France." in capsys.readouterr().out


@pytest.mark.release
def test_smollm2_matches_pytorch(capsys, monkeypatch):
    import torch
    import transformers

    from examples import llama

    tokens = np.array(llama.load_tokenizer().encode("The cat sat on the warm mat, and slept.").ids)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float64)
    their_logits = theirs(torch.tensor(tokens)[None]).logits[0]
    # The model's own loss would narrow to float32.
    torch.nn.functional.cross_entropy(their_logits[:-1], torch.tensor(tokens[1:])).backward()
    expected = {name: p.grad.numpy() for name, p in theirs.named_parameters() if "norm" in name}

    def function(norms, weights):
        def loss(norms):
            logits = llama.logits(weights | norms, tokens)
            scores = jax.nn.log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
            return -scores.mean(), logits

        return jax.grad(loss, has_aux=True)(norms)

    weights = llama.load_weights()
    norms = {name: weights[name] for name in expected}
    compiled = harness.compile_with("cpu", function, norms, weights)
    assert compiled.as_text().count("-> y h rrms") == llama.LAYERS
    assert compiled.as_text().count('"x gamma beta -> y rrms"') == llama.LAYERS + 1
    gradients, logits = compiled(norms, weights)
    assert oracle.error(logits, their_logits.detach().numpy()) < 1e-5
    # Thirty layers in float32 cost this much: PyTorch's own float32 run is off by up to 5e-4.
    assert max(oracle.error(gradients[name], expected[name]) for name in norms) < 3e-4

    monkeypatch.setattr("sys.argv", ["llama"])
    llama.main()
    assert "The capital of France is Paris" in capsys.readouterr().out
