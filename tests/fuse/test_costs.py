"""`fuse` makes no program larger, and says when it cannot help."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jax_deepnorm import fuse, linen
from tests.fuse.support import dropout, inputs, layer_norm, rms_norm
from tests.support import harness


def temporary(function, *arrays):
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


def drop_in(x):
    return linen.RMSNorm(use_scale=False).apply({}, x)


@pytest.mark.parametrize("ours", [fuse(rms_norm), drop_in], ids=["fuse", "drop-in"])
def test_a_policy_that_saves_every_name_finds_none_of_ours(ours):
    def gradient(norm):
        def block(x, w):
            return x + checkpoint_name(jnp.tanh(norm(x) @ w), "inner") @ w, None

        policy = jax.checkpoint_policies.save_any_names_but_these("inner")
        return jax.grad(
            lambda ws, x: lax.scan(jax.checkpoint(block, policy=policy), x, ws)[0].var()
        )

    arrays = jnp.ones((24, 128, 128)), jnp.ones((512, 128))
    assert temporary(gradient(ours), *arrays) < 1.05 * temporary(gradient(rms_norm), *arrays)


@pytest.mark.parametrize(
    "token",
    [
        pytest.param(lambda w, h, gx: jnp.sin(h + rms_norm(gx, w)), id="a residual"),
        pytest.param(lambda w, h, gx: jnp.sin(rms_norm(gx) * h) * w, id="a gate"),
    ],
)
def test_on_a_single_row_another_activation_does_not_become_a_parameter(token):
    def gradient(tokens):
        return jax.grad(lambda *arrays: tokens(*arrays).sum(), (0, 1, 2))

    x, w, _ = inputs((512, 256))
    arrays, axes = (w, x[::-1], x), (None, 0, 0)
    inside, outside = jax.vmap(fuse(token), axes), fuse(jax.vmap(token, axes))
    assert temporary(gradient(inside), *arrays) <= 1.05 * temporary(gradient(outside), *arrays)
    found = harness.run("cpu", gradient(inside), *arrays)
    harness.assert_close(found, gradient(jax.vmap(token, axes))(*arrays))


def test_a_block_keeps_one_array_even_where_the_weights_are_frozen():
    def model(x):
        for number in range(4):
            x = layer_norm(x + dropout(x @ jnp.eye(256), jax.random.key(number)))
        return x

    x = jnp.ones((64, 256))
    kept = jax.tree.leaves(jax.vjp(fuse(model, dropout=True), x)[1])
    assert sum(jnp.shape(array) == x.shape for array in kept) == 4


def by_jnp_var(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)


def scanned(norm):
    return lambda x: lax.scan(jax.checkpoint(lambda x, _: (norm(2 * x), None)), x, length=3)[0]


@pytest.mark.parametrize(
    "model",
    [layer_norm, by_jnp_var, jax.jit(layer_norm), scanned(layer_norm), scanned(by_jnp_var)],
    ids=["plain", "jnp.var", "jit", "scan and checkpoint", "all three"],
)
def test_a_whole_training_step_gets_its_warning_even_if_a_teacher_is_fused(model):
    def step(x):
        target = rms_norm(x)
        return jax.grad(lambda x: jnp.sin(model(x) - target).sum())(x)

    fused, x = fuse(step), inputs()[0]
    with pytest.warns(UserWarning, match=r"already differentiated.*grad\(fuse\(loss\)\)") as seen:
        for _ in range(2):
            jax.eval_shape(lambda x: fused(x), x)
    assert len(seen) == 1 and fused.report(x)[0].fused
