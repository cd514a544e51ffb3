"""The bias and dropout in the linen and nnx layers, beside Flax's own Dropout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import errors

from jax_deepnorm.linen import DeepNorm
from tests.support import forms, harness, oracle
from tests.support.harness import assert_close
from tests.support.oracle import ALPHA, RATE

pytestmark = pytest.mark.quick_compile

CASE, DY = forms.inputs((4, 8, 64), {"branch_bias": "G", "branch_scale": "G"})
X, GX, SCALE = CASE["x"], CASE["gx"], CASE["branch_scale"]
PARAMS = {"scale": CASE["gamma"], "bias": CASE["beta"], "branch_bias": CASE["branch_bias"]}
FIELDS = {"alpha": ALPHA, "use_branch_bias": True, "dropout_rate": RATE}
KEY = jax.random.key(1)


def expected(key=None):
    return harness.plain(**CASE, dropout_key=key)


def linen(rngs=None, fields=(), **arguments):
    layer = DeepNorm(**FIELDS | dict(fields))
    return layer.apply({"params": PARAMS}, X, GX, branch_scale=SCALE, rngs=rngs, **arguments)


def first_key(collection):
    """The one that any linen module draws, such as a Dropout."""
    return nn.Dropout(RATE).apply({}, collection, rngs={collection: KEY}, method="make_rng")


def test_linen_branch_bias_starts_at_zero_and_gets_its_gradient():
    layer = DeepNorm(**FIELDS, deterministic=False, param_dtype=jnp.bfloat16)
    bias = layer.init(KEY, X, GX)["params"]["branch_bias"]
    assert (bias.shape, bias.dtype, bias.any()) == ((64,), jnp.bfloat16, False)

    def loss(params):
        return (layer.apply({"params": params}, X, GX, branch_scale=SCALE, rng=KEY) * DY).sum()

    gradient = harness.run("cpu", jax.grad(loss), PARAMS)["branch_bias"]
    case = CASE | {"dropout_key": jax.random.key_data(KEY).tolist()}
    oracle.assert_case_within({"dbranch_bias": gradient}, case, DY)


@pytest.mark.parametrize("collection", ["dropout", "noise"])
def test_linen_draws_from_its_collection(collection):
    y = linen({collection: KEY}, {"rng_collection": collection}, deterministic=False)
    assert_close(y, expected(first_key(collection)))


def test_linen_needs_a_key_only_if_it_matters():
    assert_close(linen(deterministic=True), expected())
    assert_close(linen(fields={"deterministic": True}), expected())
    assert_close(linen(fields={"dropout_rate": 0.0}), expected())
    all_dropped = harness.plain(**CASE | {"branch_scale": 0})
    assert_close(linen(fields={"dropout_rate": 1.0}, deterministic=False), all_dropped)
    with pytest.raises(errors.InvalidRngError):
        linen(deterministic=False)


def test_linen_bad_fields():
    with pytest.raises(ValueError, match='"deterministic" must be passed'):
        linen()
    with pytest.raises(ValueError, match='"deterministic" was passed to the constructor and'):
        linen(fields={"deterministic": True}, deterministic=True)
    with pytest.raises(ValueError, match="dropout_rate must be from 0 to 1"):
        linen(fields={"dropout_rate": 2}, deterministic=True)


def test_linen_remat_and_vmap_reach_every_argument_by_position():
    remat = nn.remat(DeepNorm, static_argnums=3)(**FIELDS)
    assert_close(remat.apply({"params": PARAMS}, X, GX, True, None, SCALE), expected())
    shared = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
    mapped = nn.vmap(DeepNorm, in_axes=(None, None, None, 0, 0), **shared)(**FIELDS)
    keys, scales = jax.random.split(KEY), jnp.stack([SCALE] * 2)
    y = mapped.apply({"params": PARAMS}, X, GX, False, keys, scales)
    assert_close(list(y), [expected(key) for key in keys])


def test_each_scanned_linen_layer_has_its_own_mask():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, carry, gx):
            return carry, DeepNorm(**FIELDS, deterministic=False)(X, gx)

    split = {"params": True, "dropout": True}
    stack = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs=split)()
    params = stack.init(KEY, (), branches := jnp.stack([GX] * 3))

    def loss(gx):
        return (stack.apply(params, (), gx, rngs={"dropout": KEY})[1] * DY).sum()

    dropped = jax.grad(loss)(branches) == 0
    assert abs(dropped.mean() - RATE) < 0.03 and len({mask.tobytes() for mask in dropped}) == 3


@pytest.fixture
def make(nnx):
    from jax_deepnorm.nnx import DeepNorm

    def make(**fields):
        layer = DeepNorm(64, **FIELDS | fields, rngs=nnx.Rngs(0, dropout=1, noise=2))
        assert not layer.branch_bias[...].any()
        nnx.update(layer, jax.device_put(PARAMS))
        return layer

    return make


def call(layer, **arguments):
    return layer(X, GX, branch_scale=SCALE, **arguments)


@pytest.mark.parametrize("collection", ["dropout", "noise"])
def test_nnx_draws_the_keys_that_dropout_would(nnx, make, collection):
    layer, jitted = make(rng_collection=collection), nnx.jit(call)
    theirs = nnx.Dropout(RATE, rng_collection=collection, rngs=nnx.Rngs(0, dropout=1, noise=2))
    for _ in range(2):
        assert_close(jitted(layer), expected(theirs.rngs()))
    for module in (layer, theirs):
        nnx.reseed(module, **{collection: 5})
    assert_close(call(layer), expected(theirs.rngs()))


def test_nnx_takes_randomness_in_the_call(nnx, make):
    layer, rngs = make(), lambda: nnx.Rngs(dropout=3)
    assert_close(call(layer, rngs=KEY), expected(KEY))
    for given in (rngs(), rngs().dropout):
        assert_close(call(layer, rngs=given), expected(rngs().dropout()))


def test_nnx_eval_train_and_view(nnx, make):
    model, twin = nnx.List([make()]), make()
    model.eval()
    assert_close(call(model[0]), expected())
    assert_close(call(model[0], deterministic=False), call(twin), 0)
    model.train()
    assert_close(call(model[0], deterministic=True), expected())
    if hasattr(nnx, "view"):  # Older versions of Flax lack it.
        assert_close(call(nnx.view(model, deterministic=True)[0]), expected())
        assert "True turns dropout off" in nnx.view_info(model)
    assert_close(call(model[0]), call(twin), 0)  # Those drew no key.


def test_nnx_without_dropout_has_no_random_state(nnx, make):
    layer = make(dropout_rate=0.0)
    assert set(nnx.state(layer)) == set(PARAMS)
    layer.dropout_rate = RATE
    with pytest.raises(ValueError, match="no random state, so pass rngs"):
        call(layer)
    with pytest.raises(ValueError, match="dropout_rate must be from 0 to 1"):
        make(dropout_rate=-1)


@pytest.mark.parametrize("stream", ["params", "default"])
def test_nnx_dropout_with_the_state_and_the_checkpoint_of_a_layer_norm(nnx, stream, tmp_path):
    from jax_deepnorm.nnx import DeepNorm

    theirs = nnx.LayerNorm(64, rngs=nnx.Rngs(0))
    nnx.update(theirs, jax.device_put({name: PARAMS[name] for name in ("scale", "bias")}))
    given = {"rngs": nnx.Rngs(**{stream: 0}), "keep_rngs": stream != "default"}
    layer = DeepNorm(64, alpha=ALPHA, dropout_rate=RATE, **given)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", nnx.state(theirs))
        checkpointer.wait_until_finished()
        nnx.update(layer, checkpointer.restore(tmp_path / "theirs", nnx.state(layer)))
    rngs, twin = nnx.Rngs(dropout=3), nnx.Rngs(dropout=3)
    for _ in range(2):
        case = CASE | {"branch_bias": 0, "dropout_key": twin.dropout()}
        assert_close(call(layer, rngs=rngs), harness.plain(**case))
