import pickle
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_deepnorm import deepnet
from tests.support import harness

pytestmark = pytest.mark.quick_compile

KEY = jax.random.key(0)


def test_constants():
    assert deepnet.encoder_only(8) == deepnet.decoder_only(8) == pytest.approx((2, 0.353553), 1e-5)
    assert deepnet.decoder_only(np.int64(1000)) == pytest.approx((6.687403, 0.105737), 1e-5)
    encoder, decoder = deepnet.encoder_decoder(16, 27)
    assert (encoder.alpha, encoder.init_gain) == pytest.approx((1.990565, 0.354020), 1e-5)
    assert (decoder.alpha, decoder.init_gain) == pytest.approx((3, 0.235702), 1e-5)


@pytest.mark.parametrize(
    ("layers", "error"),
    [
        (0, ValueError),
        (-2, ValueError),
        (2.5, TypeError),
        (True, TypeError),
        pytest.param(10**400, ValueError, id="huge"),
    ],
)
def test_bad_depths(layers, error):
    with pytest.raises(error, match="layers must be"):
        deepnet.decoder_only(layers)
    with pytest.raises(error, match="decoder_layers must be"):
        deepnet.encoder_decoder(6, layers)


@pytest.mark.parametrize(
    "gain",
    [
        *(np.nan, np.inf, "0.5", None, pytest.param(10**400, id="huge")),
        *(deepnet.decoder_only(6), deepnet.encoder_decoder(6, 6)),
        *([1, np.nan], ["1", "2"], np.array([True, False])),
    ],
    ids=str,
)
def test_bad_gains(gain):
    with pytest.raises((TypeError, ValueError), match="gain must be"):
        deepnet.scaled(nn.initializers.ones, gain)
    with pytest.raises((TypeError, ValueError), match="gain must be"):
        deepnet.rescale({"a": np.ones((2, 2))}, gain, "a")


def test_scaled_keeps_dtype_and_metadata():
    ones = nn.initializers.ones
    result = deepnet.scaled(ones, np.float64(0.25))(KEY, (2,), jnp.bfloat16)
    np.testing.assert_array_equal(result, jnp.full(2, 0.25, jnp.bfloat16), strict=True)
    boxed = deepnet.scaled(nn.with_partitioning(ones, ("model",)), 0.25)(KEY, (2,))
    assert boxed.names == ("model",) and boxed.value.tolist() == [0.25, 0.25]


def test_scaled_can_be_pickled_and_refuses_a_name():
    loaded = pickle.loads(pickle.dumps(deepnet.scaled(nn.initializers.ones, 0.25)))
    assert loaded(KEY, shape=(2,)).tolist() == [0.25, 0.25]
    with pytest.raises(TypeError, match="initializer must be callable"):
        deepnet.scaled("glorot_normal", 0.25)


def test_scaled_keeps_nnx_metadata(nnx):
    init = deepnet.scaled(nnx.with_metadata(nn.initializers.ones, tag="kept"), 0.25)
    kernel = nnx.Linear(1, 1, kernel_init=init, rngs=nnx.Rngs(0)).kernel
    assert kernel.tag == "kept" and kernel[...].tolist() == [[0.25]]


def changed(before, after):
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    names = []
    for (path, old), new in pairs:
        if not np.array_equal(old, new):
            np.testing.assert_array_equal(new, old * 0.5, strict=True)
            names.append(re.search(r"'(query|key|value|out)'", jax.tree_util.keystr(path))[1])
    return sorted(names)


@pytest.mark.parametrize(
    "patterns", ["(value|out)/kernel", ["value", "out", "out/kernel"]], ids=str
)
def test_rescale_boxed_and_stacked_linen(patterns):
    init = nn.with_partitioning(nn.initializers.normal(), (None, None))
    attention = nn.MultiHeadAttention(2, kernel_init=init)
    params = jax.vmap(attention.init, (0, None))(jax.random.split(KEY, 3), jnp.ones((2, 4)))
    scaled = deepnet.rescale(params, 0.5, patterns)
    assert jax.tree.structure(scaled) == jax.tree.structure(params)
    assert changed(params, scaled) == ["out", "value"]


def test_rescale_nnx(nnx):
    model = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(model))
    assert changed(before, nnx.state(deepnet.rescale(model, 0.5, "value"))) == ["value"]
    assert changed(before, nnx.state(model)) == []
    nnx.update(model, deepnet.rescale(nnx.state(model, nnx.Param), 0.5, ["value", "out"]))
    assert changed(before, nnx.state(model)) == ["out", "value"]


def test_rescale_equinox_scales_floating_point_arrays_alone():
    mlp = eqx.nn.MLP(2, 2, 2, 1, activation=lambda x: x, key=KEY)
    block = {"mlp": mlp, "dropout": eqx.nn.Dropout(0.1), "key": KEY, "step": jnp.int32(7)}
    scaled = deepnet.rescale({"block": block}, 0.5, "block")["block"]
    np.testing.assert_array_equal(scaled["mlp"].layers[1].weight, mlp.layers[1].weight / 2)
    assert scaled["dropout"].p == 0.1 and scaled["dropout"].inference is False
    assert scaled["mlp"].activation is mlp.activation
    assert scaled["key"] == KEY and scaled["step"] == 7
    with pytest.raises(ValueError, match="'dropout' matches no parameter"):
        deepnet.rescale(block, 0.5, "dropout")


def test_rescale_leaves_an_nnx_modules_random_state(nnx):
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1)))
    scaled, x = deepnet.rescale(model, 0.5, "layers"), jnp.ones((99, 1))
    np.testing.assert_array_equal(scaled(x), model(x) / 2)


@pytest.mark.parametrize("kind", [list, np.array, jnp.array])
def test_a_gain_may_scale_the_value_in_a_fused_qkv(kind):
    gain, ones = kind([1, 1, 0.5]), jnp.ones((2, 3), jnp.bfloat16)
    expected = ones.at[:, 2].set(0.5)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        scaled = deepnet.rescale({"qkv": ones}, gain, "qkv")["qkv"]
    drawn = deepnet.scaled(nn.initializers.ones, gain)(KEY, ones.shape, ones.dtype)
    traced = jax.jit(lambda gain: deepnet.rescale([ones], gain, "0")[0])(jnp.array(gain))
    for result in (scaled, drawn, traced):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("shape", [(2,), (3, 1), ()], ids=str)
def test_a_gain_never_changes_an_arrays_shape(shape):
    with pytest.raises(ValueError, match=r"must broadcast to the shape .* of a/b, got \(3,\)"):
        deepnet.rescale({"a": {"b": np.ones(shape)}}, [1, 1, 0.5], "b")


@pytest.fixture
def tied(nnx):
    """Two modules that share a Variable, a submodule and an Rngs, and know their parent."""

    class Part(nnx.Module):
        def __init__(self, **attributes):
            for name, value in attributes.items():
                setattr(self, name, nnx.data(value))

    shared = {"table": nnx.Param(jnp.ones(2)), "sub": Part(raw=jnp.ones(2)), "rngs": nnx.Rngs(0)}
    model = Part(embed=Part(**shared), head=Part(**shared))
    model.head.parent = nnx.data(model)
    return model


@pytest.mark.parametrize(
    "patterns",
    [["table", "raw"], ["embed/table", "head/sub"], ["head/table", "embed/sub"]],
    ids=str,
)
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_rescale_keeps_an_nnx_graph_and_scales_what_it_shares_once(nnx, tied, patterns, in_a_dict):
    model = {"embed": tied.embed, "head": tied.head} if in_a_dict else tied
    scaled = deepnet.rescale(model, 0.5, patterns)
    embed, head = scaled.values() if in_a_dict else (scaled.embed, scaled.head)
    assert embed.table is head.table and embed.sub is head.sub and head.parent.embed is embed
    assert embed.table[...].tolist() == embed.sub.raw.tolist() == [0.5, 0.5]
    assert embed.rngs() != head.rngs()
    assert nnx.graphdef(scaled) == nnx.graphdef(model)
    assert tied.embed.table[...].tolist() == tied.embed.sub.raw.tolist() == [1, 1]
    assert tied.embed.rngs.default.count[...] == 0


def test_outside_nnx_one_object_under_two_keys_is_two_parameters():
    dense = {"kernel": np.ones(1)}
    scaled = deepnet.rescale({"query": dense, "value": dense}, 2, "value")
    assert scaled == {"query": {"kernel": 1}, "value": {"kernel": 2}}


def test_rescale_does_not_pass_over_a_module_that_is_no_pytree(nnx):
    class Opaque(nnx.Module, pytree=False):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones(1))

    with pytest.raises(TypeError, match=r"Opaque is not a pytree.*nnx\.state"):
        deepnet.rescale([Opaque(), {"kernel": np.ones(1)}], 2, "kernel")


def test_patterns_match_whole_keys_or_raise():
    params = {"Dense_1": [np.ones(1)], "Dense_10": [np.ones(1)]}
    assert deepnet.rescale(params, 2, "Dense_1/0") == {"Dense_1": [2], "Dense_10": [1]}
    with pytest.raises(ValueError, match=r"'Dense' matches no parameter.*Dense_1/0, Dense_10/0"):
        deepnet.rescale(params, 2, ["Dense_1", "Dense"])
    with pytest.raises(ValueError, match="not a regular expression"):
        deepnet.rescale(params, 2, "*/kernel")
    with pytest.raises(ValueError, match="patterns is empty"):
        deepnet.rescale(params, 2, [])


@pytest.mark.parametrize(
    "patterns",
    [
        "(?i)VALUE/KERNEL|other",
        re.compile("VALUE", re.IGNORECASE),
        [re.compile("(?i)Value")],
        "(?x) value / kernel  # A comment.",
        "(?x) (?i) VALUE",
        r"^(v)alue(?!/bias)",
    ],
    ids=str,
)
def test_a_pattern_is_any_regular_expression(patterns):
    params = {name: {"kernel": np.ones(1)} for name in ("value", "values")}
    scaled = deepnet.rescale(params, 2, patterns)
    assert scaled == {"value": {"kernel": 2}, "values": {"kernel": 1}}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [([0], "must be a string"), (b"a", "must be a string"), ("a)(?:", "not a regular expression")],
    ids=str,
)
def test_bad_patterns(patterns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        deepnet.rescale({"a": [np.ones(1)]}, 2, patterns)


def test_rescale_copies_refs_and_scales_a_shared_one_once():
    shared, other = jax.new_ref(jnp.ones(2)), jax.new_ref(jnp.ones(2))
    scaled = deepnet.rescale({"a": shared, "b": shared, "c": other}, 0.5, "b")
    assert scaled["a"] is scaled["b"] and scaled["a"][...].tolist() == [0.5, 0.5]
    scaled["c"][...] += 1
    assert shared[...].tolist() == other[...].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [{"ref": True}, {"hijax": True}], ids=str)
def test_rescale_reaches_each_kind_of_variable(nnx, kind):
    if "hijax" in kind and jax.__version_info__ < (0, 9):
        pytest.skip("Flax's hijax Variables need a newer JAX")
    model = nnx.Dict(up=nnx.Param(jnp.ones(2), **kind, note=1), down=nnx.Param(jnp.ones(2), **kind))
    scaled = deepnet.rescale(model, 0.5, "up")
    assert scaled.up[...].tolist() == [0.5, 0.5] and scaled.down[...].tolist() == [1, 1]
    assert type(scaled.up) is type(model.up) and scaled.up.get_metadata() == model.up.get_metadata()
    scaled.down[...] += 1
    assert model.up[...].tolist() == model.down[...].tolist() == [1, 1]


@pytest.mark.parametrize("gain", [0.5, [0.5, 0.5]], ids=str)
def test_rescale_leaves_all_else_in_a_variable(nnx, gain):
    others = {"count": jnp.full(2, 3), "rate": 0.1, "key": KEY}
    variable = nnx.Variable({"w": jnp.ones(2), **others})
    scaled = deepnet.rescale({"v": variable}, gain, "v")["v"].get_value()
    assert scaled["w"].tolist() == [0.5, 0.5]
    assert all(scaled[name] is value for name, value in others.items())


def test_rescale_does_not_pass_over_a_weight_that_it_cannot_copy():
    import keras

    tree = {"up": {"kernel": np.ones(1)}, "down": {"kernel": keras.Variable(np.ones(1))}}
    assert deepnet.rescale(tree, 2, "up")["down"]["kernel"] is tree["down"]["kernel"]
    with pytest.raises(TypeError, match=r"cannot copy the Variable at down/kernel.*weight\.value"):
        deepnet.rescale(tree, 2, "kernel")


@pytest.mark.parametrize(
    ("depth", "pattern"), [(6, "^b/a/b/b/a/b/w"), (60, "w"), (60, "^(a/){30}b/(a/){29}w")]
)
def test_modules_that_share_their_children(nnx, watchdog, depth, pattern):
    """There are 2**depth paths to each parameter."""
    model = nnx.Dict(w=nnx.Param(jnp.ones(())), bias=nnx.Param(jnp.ones(())))
    for _ in range(depth):
        model = nnx.Dict(a=model, b=model)
    scaled = deepnet.rescale(model, 0.5, pattern)
    for _ in range(depth):
        is_shared, scaled = scaled.a is scaled.b, scaled.a
        assert is_shared
    assert (scaled.w[...], scaled.bias[...]) == (0.5, 1)


def test_importing_needs_no_framework_and_starts_no_platform():
    script = """
        import sys, jax, jax_deepnorm
        jax_deepnorm.deepnet.decoder_only(6)
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a platform has started.
        print(bool(sys.modules.keys() & {"flax", "equinox", "keras"}), jax.device_count())
    """
    assert harness.python(script) == "False 3\n"


def test_a_leaf_that_only_converts_to_an_array_is_passed_over():
    class Lazy:
        def __jax_array__(self):
            raise AssertionError("nothing needs its values")

    params = {"kernel": np.ones(1), "other": Lazy()}
    assert deepnet.rescale(params, 2, "kernel") == {"kernel": 2, "other": params["other"]}
