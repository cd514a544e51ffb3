"""`dropout=True` takes in the whole block, and changes nothing but the mask."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_deepnorm import fuse
from tests.fuse.block_parts import ARRAYS, KEEP, B, W, X, key_of, mapped, mask, post_norm
from tests.fuse.support import (
    RATE,
    assert_block,
    dropout,
    inputs,
    layer_norm,
    rms_norm,
    with_our_masks,
)
from tests.support import harness, meshes
from tests.support.implementations import EVERY, on
from tests.support.oracle import BF16, F16, F32, VENDOR_BOUNDS

pytestmark = pytest.mark.quick_compile

WHOLE, NO_BIAS = "sum bias dropout", "sum dropout"


def pre_norm(x, w, b, key, drop=dropout):
    h = drop(jnp.sin(x) + b, key) + x
    return h + jnp.tanh(rms_norm(h, w))


def of_linen(x, key):
    return nn.Dropout(RATE, deterministic=False).apply({}, x, rngs={"dropout": key})


def of_keras(x, key):
    return keras.random.dropout(x, RATE, seed=jax.random.key_data(key))


def of_equinox(x, key):
    return jax.vmap(lambda x, key: eqx.nn.Dropout(RATE)(x, key=key))(x, jax.random.split(key, 4))


DROPOUTS = {
    "linen": of_linen,
    "Keras": of_keras,
    "Equinox": of_equinox,
    "Haiku": lambda x, key: mask(x, key) * x / KEEP,
    "a product": lambda x, key: lax.select(mask(x, key), x * (1 / KEEP), jnp.zeros_like(x)),
    "divided last": lambda x, key: jnp.where(mask(x, key), x, 0) / KEEP,
    "a scaled mask": lambda x, key: x * (mask(x, key).astype(x.dtype) / KEEP),
    "a raw key": lambda x, key: dropout(x, jax.random.key_data(key)),
    "jitted": lambda x, key: jax.jit(lambda x, k: dropout(x, jax.random.fold_in(k, 1)))(x, key),
}


@pytest.mark.parametrize(
    ("layer", "dtype"), [(post_norm, F32), (pre_norm, BF16)], ids=["post-norm", "pre-norm"]
)
@pytest.mark.parametrize("name", DROPOUTS)
def test_each_spelling(name, layer, dtype):
    def make():
        return functools.partial(layer, key=key_of(), drop=DROPOUTS[name])

    assert_block(make, *inputs((4, 4, 4), dtype), parts=[WHOLE])


@on(*EVERY)
@pytest.mark.parametrize("layer", [post_norm, pre_norm])
def test_on_every_backend(implementation, layer):
    def make():
        return functools.partial(layer, key=key_of(), drop=of_equinox)

    bound = VENDOR_BOUNDS[F32] if harness.is_ascend(implementation) else None
    arrays = inputs((4, 5, 32))
    assert_block(make, *arrays, parts=[WHOLE], implementation=implementation, bound=bound)


def test_the_divisor_is_the_models_own_in_16_bits():
    """0.7 is 0.69921875 in bfloat16. A float32 stream shows that difference."""

    def function(x, gx):
        h = x + of_linen(gx, key_of())
        return h, rms_norm(h)

    h, _ = fuse(function, dropout=True)(jnp.zeros((4, 64)), jnp.ones((4, 64), BF16))
    np.testing.assert_allclose(np.unique(h), [0, 1 / 0.69921875], rtol=1e-6)


class Layer(nn.Module):
    is_post_norm: bool
    dtype: np.dtype

    @nn.compact
    def __call__(self, x, _=None):
        for kind in (nn.LayerNorm, nn.RMSNorm):
            norm = kind(dtype=self.dtype if not self.is_post_norm else None)
            dense = nn.Dense(4, dtype=self.dtype, bias_init=nn.initializers.normal(1))
            gx = nn.Dropout(RATE, deterministic=False)(dense(x if self.is_post_norm else norm(x)))
            x = norm(1.75 * x + gx) if self.is_post_norm else x + gx
        return x, None


@pytest.mark.parametrize(
    ("is_post_norm", "stream", "dtype", "parts"),
    [
        (True, F32, BF16, [WHOLE, WHOLE]),
        (True, F16, F16, [WHOLE, WHOLE]),
        (False, F32, BF16, ["", WHOLE]),
    ],
    ids=str,
)
def test_a_scanned_and_checkpointed_linen_model(is_post_norm, stream, dtype, parts):
    """In pre-norm, a layer's last sum meets its norm only in the next turn of the loop."""
    rngs = {"params": True, "dropout": True}
    stack = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs=rngs, length=2)
    model = stack(is_post_norm, dtype)
    params = model.init(key_of(), X, None)
    params = jax.tree.map(lambda array: array.astype(stream), params)

    def apply(params, x):
        return model.apply(params, x, None, rngs={"dropout": key_of(1)})[0]

    found = fuse(apply, dropout=True).report(params, X.astype(stream))
    assert [" ".join(entry.parts) for entry in found] == parts
    assert [entry.name.rpartition("/")[2] for entry in found] == ["LayerNorm_0", "RMSNorm_0"]
    if is_post_norm:
        assert_block(lambda: apply, params, X.astype(stream), parts=parts, bound=4e-2)


def test_an_nnx_model_advances_its_random_state(nnx):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(RATE, rngs=rngs)

        def __call__(self, x):
            return self.norm(x + self.dropout(self.linear(x)))

    def twice(model, x):
        return model(x), model(x)

    assert_block(lambda: lambda x: twice(Model(), x), X, parts=[WHOLE] * 2)
    model = fuse(Model(), dropout=True)
    assert model.report(X)[0].parts == ("sum", "bias", "dropout")
    first, second = twice(model, X)
    assert not np.allclose(first, second)
    model.eval()
    assert model.report(X)[0].parts == ()


def test_keras_layers_in_mixed_precision():
    x, layers, policy = keras.Input((4, 4)), keras.layers, {"dtype": "mixed_bfloat16"}
    gx = layers.Dropout(RATE, **policy)(layers.Dense(4, **policy)(x))
    model = keras.Model(x, layers.LayerNormalization(**policy)(layers.Add(**policy)([x, gx])))
    state = [variable.value for variable in model.non_trainable_variables]

    def apply(params, x):
        return model.stateless_call(params, state, x, training=True)[0]

    params = [variable.value for variable in model.trainable_variables]
    assert_block(lambda: apply, params, X, parts=[WHOLE], bound=4e-2)


def keys(*shape):
    return jax.random.split(key_of(), shape)


def scanned(x, w, b):
    return lax.scan(lambda h, key: (post_norm(h, w, b, key), None), x, keys(2))[0]


def reshaped_before_the_norm(x, w, b):
    h = (x + dropout(jnp.sin(x) + b, key_of())).reshape(16, 4)
    return h + layer_norm(h, w, b)


def read_before_the_norm(x, w, b):
    h = x + dropout(jnp.sin(x), key_of())
    return 2 * h + rms_norm(h, 1 + w[::1].astype(F32))


def two_norms_of_one_sum(x, w, b):
    h = x + dropout(jnp.sin(x), key_of())
    return layer_norm(h, w, b) * rms_norm(h, b)


def ignored_by_a_helper(x, w, b):
    h = x + dropout(jnp.sin(x), key_of())
    scale, _ = jax.jit(lambda w, h: (2 * w, h.sum()))(w, h * h)
    return rms_norm(h) + scale.sum()


def one_jit_with_two_keys(x, w, b):
    layer = jax.jit(lambda x, key: jnp.tanh(post_norm(x, w, b, jax.random.fold_in(key, 1))))
    return layer(x, key_of(1)), layer(x, key_of(2))


def with_ada_ln(x, w, b):
    return layer_norm(x + dropout(jnp.sin(x), key_of())) * (1 + x[:, :1]) + x[:, 1:2]


def two_blocks(x, w, b):
    return pre_norm(post_norm(x, w, b, key_of(1)), w, b, key_of(2))


PROGRAMS = {
    "scan": (scanned, [WHOLE]),
    "checkpoint": (lambda *a: jax.checkpoint(lambda *a: pre_norm(*a))(*a, key_of()), [WHOLE]),
    "cond": (
        lambda *a: lax.cond(True, lambda *a: pre_norm(*a), lambda x, *_: x, *a, key_of()),
        [WHOLE],
    ),
    "vmap": (lambda *a: mapped(pre_norm, (1, 0))(*a, keys(4)), [WHOLE]),
    "a key for each row": (lambda *a: mapped(post_norm, (0, 0), (0, 0))(*a, keys(4, 4)), [WHOLE]),
    "keys in another order": (lambda *a: mapped(pre_norm, (0, 1), (0, 0))(*a, keys(4, 4)), [WHOLE]),
    "one row": (lambda x, w, b: post_norm(x[0, 0], w, b, key_of()), [WHOLE]),
    "reshaped": (reshaped_before_the_norm, [WHOLE]),
    "an early reader": (read_before_the_norm, [NO_BIAS]),
    "a helper ignores the sum": (ignored_by_a_helper, [NO_BIAS]),
    "one jit with two keys": (one_jit_with_two_keys, [WHOLE, WHOLE]),
    "two norms": (two_norms_of_one_sum, [NO_BIAS, ""]),
    "adaLN": (with_ada_ln, [NO_BIAS]),
    "two blocks": (two_blocks, [WHOLE, WHOLE]),
    "an rbg key": (lambda *a: post_norm(*a, jax.random.key(0, impl="rbg")), [WHOLE]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_program(name):
    function, parts = PROGRAMS[name]
    assert_block(lambda: function, *ARRAYS, parts=parts)


@pytest.mark.parametrize("order", ["outside", "inside"])
def test_per_example_gradients(order):
    def gradients(wrap):
        def loss(x, w, b, key):
            return jnp.sin(post_norm(x, w, b, key)).sum()

        if order == "inside":
            return mapped(jax.grad(wrap(loss), (0, 1, 2)), (0, 0))
        return jax.grad(lambda *a: mapped(wrap(loss), (0, 0))(*a).sum(), (0, 1, 2))

    found = harness.run("cpu", gradients(functools.partial(fuse, dropout=True)), *ARRAYS, keys(4))
    harness.assert_close(found, harness.jit(gradients(with_our_masks))(*ARRAYS, keys(4)))


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("layer", [post_norm, pre_norm])
@pytest.mark.parametrize("has_own_keys", [True, False])
def test_inside_shard_map(layer, has_own_keys):
    mesh, specs = meshes.make_mesh(AxisType.Auto, AxisType.Auto), (P("a"), P(), P())

    def on_one_device(*arrays):
        return layer(*arrays, jax.random.fold_in(key_of(), lax.axis_index("a") * has_own_keys))

    def make():
        return jax.shard_map(
            lambda *a: on_one_device(*a), mesh=mesh, in_specs=specs, out_specs=P("a")
        )

    assert_block(make, *ARRAYS, parts=[WHOLE])


@pytest.mark.usefixtures("four_devices")
def test_on_an_explicit_mesh():
    with jax.set_mesh(mesh := meshes.make_mesh(AxisType.Explicit, AxisType.Explicit)):
        *arrays, split = meshes.put(mesh, (*ARRAYS, keys(4)), (P("a"), P(), P(), P("a")))

        def make():
            return lambda *arrays: mapped(pre_norm, (0, 0))(*arrays, split)

        assert_block(make, *arrays, parts=[WHOLE])


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("library", ["nnx", "jnp"])
def test_with_one_key_on_a_mesh(request, kind, library):
    def drop(x, key):
        if library == "jnp":
            return dropout(x, key)
        return request.getfixturevalue("nnx").Dropout(RATE, deterministic=False)(x, rngs=key)

    with jax.set_mesh(mesh := meshes.make_mesh(kind, kind)):
        arrays = meshes.put(mesh, ARRAYS, (P("a"), P(), P()))
        assert_block(lambda: lambda *a: post_norm(*a, key_of(), drop), *arrays, parts=[WHOLE])


def test_a_key_counts_as_used_for_debug_key_reuse():
    fused = fuse(mapped(post_norm, (0, 0)), dropout=True)
    with jax.debug_key_reuse(True):
        jax.jit(fused)(*ARRAYS, keys(4))
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda split: [fused(*ARRAYS, split) for _ in range(2)])(keys(4))


def test_each_call_of_one_jit_is_judged_by_its_own_key():
    layer = jax.jit(lambda x, key: jnp.tanh(post_norm(x, W, B, jax.random.fold_in(key, 1))))
    found = fuse(lambda x: [layer(x, key_of(n)) for n in (0, 1, 0)], dropout=True).report(X)
    assert [bool(entry.parts) for entry in found] == [False, True, False]


def test_without_the_option_or_without_a_dropout_the_sum_stays():
    function = functools.partial(post_norm, key=key_of())
    assert fuse(function).report(*ARRAYS)[0].parts == ()
    assert_block(lambda: functools.partial(function, drop=lambda x, _: x), *ARRAYS, parts=[""])
    with pytest.raises(TypeError, match="dropout must be True or False"):
        fuse(function, dropout=0.1)
