"""The Equinox layer, beside Equinox's own LayerNorm, RMSNorm and Dropout."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_deepnorm.equinox import DeepNorm
from tests.support import forms, harness, oracle
from tests.support.harness import assert_close
from tests.support.oracle import ALPHA, BF16, F32, RATE

pytestmark = pytest.mark.quick_compile

CASE, DY = jax.device_put(forms.inputs((4, 8, 64), forms.FUSED))
X, GX = CASE["x"], CASE["gx"]
KEY = jax.random.key(1)


def trained(layer):
    """With values that no new layer has."""
    arrays, rest = eqx.partition(layer, eqx.is_inexact_array)
    leaves, structure = jax.tree.flatten(arrays)
    keys = jax.random.split(KEY, len(leaves))
    noisy = [a + jax.random.uniform(key, a.shape) for a, key in zip(leaves, keys, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, noisy), rest)


def per_token(function):
    return jax.vmap(jax.vmap(function))


@pytest.mark.parametrize(
    ("theirs", "fields", "ours"),
    [
        (eqx.nn.LayerNorm, {}, {}),
        (eqx.nn.LayerNorm, {"eps": 0.5, "use_bias": False}, {}),
        (eqx.nn.LayerNorm, {"use_weight": False}, {}),
        (eqx.nn.RMSNorm, {}, {"norm": "rms"}),
    ],
    ids=["LayerNorm", "no bias", "no weight", "RMSNorm"],
)
def test_their_file_loads_and_gives_their_gradients(theirs, fields, ours, tmp_path):
    after = eqx.nn.Linear(64, 64, key=KEY)  # Would load wrongly if the norm had other leaves.
    saved = trained((theirs(64, **fields), after))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", saved)
    template = DeepNorm(64, alpha=ALPHA, **fields, **ours), after
    loaded = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", template)

    def results(apply):
        def loss(model, x, gx):
            return (per_token(lambda *a: model[1](apply(model[0], *a)))(x, gx) * DY).sum()

        return lambda *args: jax.tree.leaves(jax.value_and_grad(loss, range(3))(*args))

    found = harness.run("cpu", results(lambda norm, x, gx: norm(x, gx)), loaded, X, GX)
    assert_close(
        found, harness.jit(results(lambda norm, x, gx: norm(ALPHA * x + gx)))(saved, X, GX)
    )


@pytest.mark.parametrize("parameters", [False, True])
def test_a_shape_of_several_axes(parameters):
    fields = {"use_weight": parameters, "use_bias": parameters}
    layer = DeepNorm((8, 64), alpha=ALPHA, zero_centered_gamma=True, **fields)
    expected = jax.vmap(eqx.nn.LayerNorm((8, 64)))(ALPHA * X + GX)
    assert_close([layer(X, GX), jax.vmap(layer)(X, GX)], [expected] * 2)
    with pytest.raises(ValueError, match=r"end in the layer's, \(8, 64\), got \(64,\)"):
        layer(X[0, 0], GX[0, 0])


def test_dtype_is_the_parameters_and_the_output_has_the_streams():
    layer = DeepNorm(64, dtype=BF16, alpha=ALPHA, use_branch_bias=True)
    assert {leaf.dtype for leaf in jax.tree.leaves(layer)} == {BF16}
    assert layer(X, GX.astype(BF16)).dtype == F32
    assert DeepNorm(64, alpha=ALPHA)(X.astype(BF16), GX).dtype == BF16


def whole(**fields):
    fields = {"use_branch_bias": True, "dropout_rate": RATE, "eps": 1e-6} | fields
    layer = DeepNorm(64, alpha=CASE["alpha"], **fields)
    values = CASE["gamma"], CASE["beta"], CASE["branch_bias"]
    return eqx.tree_at(lambda layer: (layer.weight, layer.bias, layer.branch_bias), layer, values)


@pytest.mark.parametrize(
    ("fields", "backend"),
    [
        ({"norm": "rms", "zero_centered_gamma": True, "return_sum": True}, "cpu"),
        ({"save": "output", "forward_mode": False}, "cpu"),
        ({"implementation": "xla"}, "xla"),
    ],
    ids=["pre-norm", "output", "xla"],
)
def test_every_option_reaches_the_operation(fields, backend):
    arrays, rest = eqx.partition(whole(**fields), eqx.is_array)
    dy = forms.cotangents(np.asarray(DY), **fields)

    def function(arrays):
        def call(arrays):
            key, scale = CASE["dropout_key"], CASE["branch_scale"]
            return eqx.combine(arrays, rest)(X, GX, key, branch_scale=scale)

        outputs, vjp = jax.vjp(call, arrays)
        found = vjp(dy)[0]
        sums = {"dgamma": found.weight, "dbeta": found.bias, "dalpha": found.learned_alpha}
        outputs = dict(zip("yh", jax.tree.leaves(outputs), strict=False))
        return outputs | sums | {"dbranch_bias": found.branch_bias}

    results = harness.run(backend, function, arrays, kernels=harness.kernels_for("cpu", **fields))
    oracle.assert_case_within(jax.device_get(results), jax.device_get(CASE), dy, **fields)
    kept = jax.tree.leaves(jax.vjp(lambda x: DeepNorm(64, alpha=2, **fields)(x, GX), X)[1])
    assert sum(leaf.shape == X.shape for leaf in kept) == (2 if backend == "xla" else 1)


@pytest.mark.parametrize("dtype", [BF16, "bfloat16", jnp.bfloat16], ids=repr)
def test_output_dtype_is_written_by_the_kernel(dtype):
    layer = DeepNorm(64, alpha=1, return_sum=True, output_dtype=dtype)
    compiled = harness.compile_with("cpu", lambda x, gx: layer(x, gx), X, GX, kernels=["fwd"])
    assert re.search(r"= \(bf16\[.* custom-call\(", compiled.as_text())
    y, h = DeepNorm(64, alpha=1, return_sum=True)(X, GX)
    assert_close(compiled(X, GX), (y.astype(BF16), h), 0)
    with pytest.raises(TypeError, match="output_dtype must be a floating-point type"):
        DeepNorm(64, alpha=1, output_dtype=int)


def test_inference_as_in_dropout():
    without = {name: CASE[name] for name in CASE.keys() - {"dropout_key", "branch_scale"}}
    off, on = harness.plain(**without), harness.plain(**without | {"dropout_key": KEY})
    layer, call = whole(), eqx.filter_jit(lambda layer, **given: layer(X, GX, **given))
    frozen = eqx.nn.inference_mode(layer)
    assert_close(
        [call(frozen), call(layer, inference=True), call(whole(inference=True))], [off] * 3
    )
    assert_close([call(layer, key=KEY), call(frozen, key=KEY, inference=False)], [on] * 2)
    assert_close(call(eqx.nn.inference_mode(frozen, False), key=KEY), on)
    assert_close(call(eqx.nn.inference_mode(whole(dropout_rate=0))), off)
    with pytest.raises(ValueError, match="its call needs a key"):
        call(layer)
    assert_close(jax.jit(lambda layer: layer(X, GX, inference=True))(layer), off)
    with pytest.raises(TypeError, match=r"Use eqx\.filter_jit"):
        jax.jit(lambda layer: layer(X, GX, KEY))(layer)


def test_bad_fields():
    with pytest.raises(ValueError, match="dropout_rate must be from 0 to 1"):
        DeepNorm(64, alpha=2, dropout_rate=2)
    with pytest.raises(ValueError, match="norm must be 'layer' or 'rms'"):
        DeepNorm(64, alpha=2, norm="batch")
    with pytest.raises(TypeError, match="alpha must be a"):
        DeepNorm(64, alpha="2")
    with pytest.raises(TypeError, match="alpha must be a"):
        DeepNorm(64, alpha=True)


def test_a_scanned_stack_trains_token_by_token_with_no_copy_of_gamma():
    fields = {"dropout_rate": RATE, "use_branch_bias": True}
    stack = eqx.filter_vmap(lambda alpha: DeepNorm(64, alpha=alpha, **fields))(jnp.full(3, ALPHA))
    (arrays, rest), optimizer = eqx.partition(stack, eqx.is_array), optax.sgd(4.0)

    def loss(arrays):
        def example(x, key):
            def layer(x, own):
                keys = jax.random.split(own[1], len(x))
                return jax.vmap(eqx.combine(own[0], rest))(x, jnp.sin(x), keys), None

            return jax.lax.scan(eqx.filter_checkpoint(layer), x, (arrays, jax.random.split(key, 3)))

        return ((jax.vmap(example)(X, jax.random.split(KEY, len(X)))[0] - DY) ** 2).mean()

    def step(arrays):
        updates, _ = optimizer.update(jax.grad(loss)(arrays), optimizer.init(arrays))
        return loss(arrays), loss(new := eqx.apply_updates(arrays, updates)), new

    compiled = harness.compile_with("cpu", step, arrays)
    before, after, new = compiled(arrays)
    assert after < 0.95 * before and (new.learned_alpha != ALPHA).all()
    (backward,) = [line for line in compiled.as_text().splitlines() if '_cpu_bwd_block",' in line]
    assert "f32[1,32,64]" in backward and "dgamma" in backward  # One group, and its own sums.


def test_save_and_load_in_a_new_process(tmp_path):
    layer = eqx.nn.inference_mode(trained(whole()))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", layer)
    np.savez(tmp_path / "case.npz", x=X, gx=GX, y=layer(X, GX))
    script = """
        import sys, equinox as eqx, numpy as np
        from jax_deepnorm.equinox import DeepNorm
        like = DeepNorm(64, 1e-6, alpha=np.ones(64, "f"), use_branch_bias=True, dropout_rate=0.5)
        layer = eqx.tree_deserialise_leaves(f"{sys.argv[1]}/layer.eqx", like)
        case = np.load(f"{sys.argv[1]}/case.npz")
        print(np.array_equal(layer(case["x"], case["gx"]), case["y"]), layer.dropout.p)
    """
    assert harness.python(script, tmp_path) == f"True {RATE}\n"
