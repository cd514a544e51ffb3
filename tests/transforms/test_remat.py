"""What the backward keeps, and the names by which a remat policy saves it."""

import jax
import numpy as np
import pytest

from tests.support import forms, harness, oracle
from tests.support.forms import SUM, USUAL
from tests.support.harness import with_gradients
from tests.support.implementations import on

pytestmark = [on("cpu"), pytest.mark.autodiff, pytest.mark.quick_compile]

NAMES = ("deep_norm_y", "deep_norm_h", "deep_norm_gx", "deep_norm_statistics")
SHARED, DY = forms.inputs((6, 24), USUAL)
LAYERS = 3
CASE = {"x": SHARED["x"], "w": np.random.default_rng(0).random((LAYERS, 2, 24, 24), "f") / 8}

BOTH_MODES = pytest.mark.parametrize("forward_mode", [False, True])
MODES_WITH_NAMES = pytest.mark.parametrize(
    "forward_mode",
    [
        False,
        pytest.param(
            True,
            marks=pytest.mark.skipif(
                jax.config.values.get("jax_remat3", False),
                reason="JAX_REMAT3 does not see the names in a JVP rule",
            ),
        ),
    ],
)


def stack(norm, names):
    """In a scan, where XLA cannot merge what is computed again with the forward's own."""

    def two_sublayers(x, weights):
        y = x
        for w in weights:
            outputs = jax.tree.leaves(norm(**SHARED | {"x": x, "gx": y @ w}))
            y, x = outputs[0], outputs[-1]
        return y, None

    policy = jax.checkpoint_policies.save_only_these_names(*names)
    layer = jax.checkpoint(two_sublayers, policy=policy)
    return lambda x, w: jax.lax.scan(layer, x, w)[0]


def work(norm, names):
    """How many forward kernels, and how many matrix products."""
    text = harness.jit(with_gradients(stack(norm, names))).lower(CASE, DY).compile().as_text()
    return text.count('target="jax_deepnorm_cpu_fwd'), text.count(" dot(")


@MODES_WITH_NAMES
@pytest.mark.parametrize(
    ("options", "needed", "arrays"),
    [
        ({}, "y gx statistics", 4),
        ({"save": "output"}, "y statistics", 3),
        (SUM, "y h statistics", 4),
    ],
    ids=["inputs", "output", "sum"],
)
def test_the_names_are_enough_and_each_is_needed(options, needed, arrays, forward_mode):
    norm = harness.ours("cpu", forward_mode=forward_mode, **options)
    needed = {f"deep_norm_{name}" for name in needed.split()}
    assert work(norm, needed) == (2, 6)  # Each product has two more in its backward.
    assert all(sum(work(norm, needed - {name})) > 8 for name in needed)
    kept = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(stack(norm, NAMES), *CASE.values())[1]))
    assert sum(leaf.shape == (LAYERS, *DY.shape) for leaf in kept) == arrays  # With the carry.


@BOTH_MODES
def test_the_saved_results_give_the_right_gradients(implementation, forward_mode):
    norm = harness.ours(implementation, forward_mode=forward_mode)
    found = harness.run(implementation, with_gradients(stack(norm, NAMES)), CASE, DY)
    bound = max(1e-5, harness.bounds(implementation)[DY.dtype])
    harness.assert_close(
        found, harness.jit(with_gradients(stack(harness.plain, ())))(CASE, DY), bound
    )


@MODES_WITH_NAMES
@harness.SAVES
def test_a_learned_gate_finds_gx_saved(save, forward_mode):
    ours = harness.ours("cpu", forward_mode=forward_mode, save=save)
    assert work(lambda x, **rest: ours(x, branch_scale=x[:, :1], **rest), NAMES) == (2, 6)


@pytest.mark.parametrize(
    ("options", "differentiated", "kept"),
    [
        ({}, ["gx", *oracle.VECTORS], {"x", "gx"}),
        ({"save": "output"}, ["x", "gx", "gamma", "branch_bias"], {"y"}),
        ({"save": "output"}, ["alpha"], {"y", "x"}),
        ({"save": "output"}, ["branch_scale"], {"y", "gx"}),
        (SUM, ["x", "gx", "gamma", "beta", "branch_bias"], {"h"}),
        (SUM, ["alpha"], {"h", "x"}),
        (SUM, ["branch_scale"], {"h", "gx"}),
    ],
)
def test_what_the_backward_keeps(options, differentiated, kept):
    assert harness.kept(differentiated, **options) == kept
