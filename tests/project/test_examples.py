import re

import jax
import numpy as np
import pytest

from tests.support import harness, oracle


@pytest.mark.slow
def test_the_demo_learns_through_the_native_kernels():
    output = harness.python("-m", "examples.train", "--layers", 6, "--steps", 120)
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


def test_two_processes_match_one():
    output = harness.python("-m", "examples.two_hosts", JAX_DISABLE_MOST_OPTIMIZATIONS=1)
    errors = re.findall(r"within (\S+) .* ran \['jax_deepnorm_cpu_bwd', 'all-reduce'\]", output)
    assert len(errors) == 2 and all(float(error) < 1e-5 for error in errors)


@pytest.mark.slow
def test_bert_fills_in_the_word():
    assert "Paris is the capital of France." in harness.python("-m", "examples.bert")


@pytest.mark.slow
def test_bert_matches_pytorch():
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
