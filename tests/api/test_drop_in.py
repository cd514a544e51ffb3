"""The eight layers that replace a framework's own, each beside its parent.

Every argument of a parent is set in some case, and `PARENTS_CODE` marks those that we leave to it.
"""

import inspect
import io
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import serialization

import jax_deepnorm.equinox
import jax_deepnorm.keras
import jax_deepnorm.linen
from jax_deepnorm._layers import drop_in
from tests.numerics.test_replacements import assert_as_without_padding, masked_gradient, padded
from tests.support import harness, oracle
from tests.support.oracle import BF16, F16

pytestmark = pytest.mark.quick_compile

X = oracle.inputs((2, 6, 24)).x + 1
MASK = np.arange(24) % 5 > 0
RANDOM = jax.nn.initializers.normal(1.0)
PARENTS_CODE = {"fused": False}


def moved(tree):
    """Parameters that are neither ones nor zeros."""
    wave = lambda a: np.cos(np.arange(a.size)).reshape(a.shape) / 2  # noqa: E731
    return jax.tree.map(lambda a: a + wave(a).astype(a.dtype), tree)


def assert_alike(ours, theirs, parameters, x=X, fused=True):
    """Two functions of (parameters, x), in their values, tangents and gradients."""

    def everything(function):
        def run(parameters, x):
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return function(parameters, x)
            y, tangent = jax.jvp(function, (parameters, x), (moved(parameters), x[::-1] ** 2))
            dy = (np.sin(np.arange(y.size)).reshape(y.shape) + 0.5).astype(y.dtype)
            return y, tangent, jax.vjp(function, parameters, x)[1](dy)

        return run

    kernels = harness.BOTH if fused else ()
    results = harness.run("cpu", everything(ours), parameters, x, kernels=kernels)
    references = harness.jit(everything(theirs))(parameters, x)
    if not fused:
        return jax.tree.map(
            lambda *a: np.testing.assert_array_equal(*a, strict=True), results, references
        )
    # A parent rounds some of its steps to 16 bits, where we round once.
    narrow = [a.dtype for a in jax.tree.leaves(references) if a.dtype.itemsize == 2]
    return harness.assert_close(
        results, references, max([1e-5, *(2 * oracle.BOUNDS[d] for d in narrow)])
    )


def cases(table, *parents):
    """Each row for each class that has its arguments."""
    return [
        pytest.param(name, arguments, more, id=f"{name}-{'-'.join(map(str, [*arguments, *more]))}")
        for name, accepted in parents
        for arguments, more in table
        if arguments.keys() <= accepted
    ]


def arguments_of(parent):
    return set(inspect.signature(parent.__init__).parameters) - {"self", "kwargs"}


def with_axis(function):
    return lambda parameters, x: jax.vmap(function, (None, 0), axis_name="i")(parameters, x)


FLAX = [
    ({}, {}),
    ({"epsilon": np.float32(0.3), "use_fast_variance": False}, {"x": X.astype(BF16)}),
    ({"dtype": BF16, "scale_init": RANDOM}, {}),
    ({"param_dtype": F16}, {"x": X.astype(F16)}),
    ({"use_scale": False}, {"x": X.astype(BF16)}),
    ({"use_bias": False, "epsilon": 0}, {}),
    ({"bias_init": RANDOM}, {}),
    ({"reduction_axes": [1, 2]}, {}),
    ({"feature_axes": 1}, {"features": 6}),
    ({"reduction_axes": 1}, PARENTS_CODE),
    ({"axis_name": "i"}, PARENTS_CODE),
    ({"axis_index_groups": [[0]]}, PARENTS_CODE),
    ({"epsilon": 1e-40}, PARENTS_CODE),
    ({}, {"mask": MASK} | PARENTS_CODE),
    ({}, {"x": X + 1j * X[::-1]} | PARENTS_CODE),
]
LINEN = [
    *FLAX,
    ({"reduction_axes": (-1, -2), "feature_axes": (2, 1), "name": "n", "parent": None}, {}),
    ({"feature_axes": (0, 2)}, {}),
    ({"force_float32_reductions": False}, {"x": X.astype(BF16)} | PARENTS_CODE),
    ({}, {"x": X.astype(np.int32)} | PARENTS_CODE),
]
NAMES = "LayerNorm", "RMSNorm"


def assert_covers(table, parent):
    assert arguments_of(parent) <= {name for arguments, _ in table for name in arguments}


@pytest.mark.parametrize(
    ("name", "fields", "more"), cases(LINEN, *((n, arguments_of(getattr(nn, n))) for n in NAMES))
)
def test_linen(name, fields, more):
    assert_covers(LINEN, getattr(nn, name))
    x, layers = more.get("x", X), [getattr(m, name)(**fields) for m in (jax_deepnorm.linen, nn)]
    ours, theirs = (
        jax.vmap(m.init, (None, 0), axis_name="i")(jax.random.key(0), x[None]) for m in layers
    )
    assert serialization.to_bytes(ours) == serialization.to_bytes(theirs)
    calls = [lambda p, x, m=m: m.apply(p, x, mask=more.get("mask")) for m in layers]
    calls = map(with_axis, calls) if "axis_name" in fields else calls
    assert_alike(*calls, moved(jax.tree.map(lambda a: a[0], ours)), x, more.get("fused", True))


@pytest.mark.parametrize("mask", [None, MASK], ids=["fused", "the parent's code"])
def test_a_linen_model_keeps_its_names_partitioning_and_intermediates(mask):
    class Model(nn.Module):
        library: object

        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(RANDOM, ("model",))
            x = self.library.LayerNorm(scale_init=init)(x, mask=mask)
            return self.library.RMSNorm()(nn.LayerNorm()(x), mask=mask)

    ours, theirs = (
        Model(library).init(jax.random.key(0), X, capture_intermediates=True, mutable=True)
        for library in (jax_deepnorm.linen, nn)
    )
    assert ours["params"].keys() == {"LayerNorm_0", "LayerNorm_1", "RMSNorm_0"}
    harness.assert_close(ours, theirs)


def halved(arrays, dtype):
    return [None if array is None else array / 2 for array in arrays]


NNX = [
    *FLAX,
    ({"promote_dtype": halved, "epsilon": 0.5}, {}),
    ({"scale_metadata": {"note": 1}}, {}),
    ({"bias_metadata": {"note": 2}}, {}),
]
BIAS = {"use_bias", "bias_init", "bias_metadata"}
EVERY = {name for arguments, _ in NNX for name in arguments}


@pytest.mark.parametrize(
    ("name", "arguments", "more"), cases(NNX, ("LayerNorm", EVERY), ("RMSNorm", EVERY - BIAS))
)
def test_nnx(nnx, name, arguments, more):
    import jax_deepnorm.nnx

    assert arguments_of(getattr(nnx, name)) <= EVERY | {"num_features", "rngs"}
    layers = [
        getattr(library, name)(more.get("features", 24), **arguments, rngs=nnx.Rngs(0))
        for library in (jax_deepnorm.nnx, nnx)
    ]
    graphs, states = zip(*map(nnx.split, layers), strict=True)
    harness.assert_close(*states, 0)
    calls = [lambda p, x, g=g: nnx.merge(g, p)(x, mask=more.get("mask")) for g in graphs]
    calls = map(with_axis, calls) if "axis_name" in arguments else calls
    assert_alike(*calls, moved(states[1]), more.get("x", X), more.get("fused", True))


EQUINOX = [
    ({"shape": 24}, {}),
    ({"shape": (6, 24), "eps": 0.3}, {"x": X.astype(BF16)}),
    ({"shape": [24], "use_weight": False, "dtype": F16}, {}),
    ({"shape": 24, "use_bias": False}, {"x": X.astype(F16)}),
    ({"shape": 24, "elementwise_affine": False}, {}),
    ({"shape": 24}, {"x": X.astype(np.int32)} | PARENTS_CODE),
]


@pytest.mark.filterwarnings("ignore:LayerNorm.elementwise_affine")
@pytest.mark.parametrize(
    ("name", "arguments", "more"),
    cases(EQUINOX, *((n, arguments_of(getattr(eqx.nn, n))) for n in NAMES)),
)
def test_equinox(name, arguments, more):
    assert_covers(EQUINOX, getattr(eqx.nn, name))
    layers = [getattr(library, name)(**arguments) for library in (jax_deepnorm.equinox, eqx.nn)]
    for saved, like in (layers, layers[::-1]):
        eqx.tree_serialise_leaves(file := io.BytesIO(), moved(saved))
        file.seek(0)
        loaded = eqx.tree_deserialise_leaves(file, like)
        harness.assert_close(*map(jax.tree.leaves, (loaded, moved(saved))), 0)

    def call(layer):
        def function(leaves, x):
            mapped = jax.vmap(jax.tree.unflatten(jax.tree.structure(layer), leaves))
            return (jax.vmap(mapped) if len(layer.shape) == 1 else mapped)(x)

        return function

    assert_alike(
        *map(call, layers), jax.tree.leaves(loaded), more.get("x", X), more.get("fused", True)
    )


@pytest.mark.parametrize("name", NAMES)
def test_equinox_passes_state_on_and_insists_on_its_shape(name):
    layer, row = pickle.loads(pickle.dumps(getattr(jax_deepnorm.equinox, name)(24))), X[0, 0]
    y, state = layer(row, None, key=jax.random.key(0))
    assert state is None
    np.testing.assert_array_equal(eqx.nn.Sequential([layer])(row), y)
    with pytest.raises(ValueError, match="must satisfy the invariant"):
        layer(X)


KERAS = [
    ({}, {}),
    ({"epsilon": 0.3, "dtype": "mixed_bfloat16"}, {}),
    ({"dtype": "mixed_float16"}, {"x": X.astype(F16)}),
    ({"axis": [1, 2]}, {}),
    ({"center": False, "gamma_initializer": "zeros", "dtype": "bfloat16"}, {"x": X.astype(BF16)}),
    ({"scale": False, "beta_initializer": "ones"}, {}),
    ({"beta_regularizer": "l2", "gamma_regularizer": "l1"}, {}),
    ({"beta_constraint": "non_neg", "gamma_constraint": "max_norm"}, {}),
    ({"rms_scaling": True}, PARENTS_CODE),
    ({"axis": 1}, {"x": X[..., :6]} | PARENTS_CODE),
]
KERAS_NAMES = "LayerNormalization", "RMSNormalization"


@pytest.mark.filterwarnings("ignore:You passed `rms_scaling=True`")
@pytest.mark.parametrize(
    ("name", "arguments", "more"),
    cases(
        KERAS,
        ("LayerNormalization", {name for arguments, _ in KERAS for name in arguments}),
        ("RMSNormalization", {"axis", "epsilon", "dtype"}),
    ),
)
def test_keras(name, arguments, more):
    assert_covers(KERAS, getattr(keras.layers, name))
    x = more.get("x", X)
    layers = [getattr(m, name)(**arguments, name="n") for m in (jax_deepnorm.keras, keras.layers)]
    specs = [layer(keras.Input(x.shape[1:], dtype=x.dtype.name)) for layer in layers]
    assert (specs[0].shape, specs[0].dtype) == (specs[1].shape, specs[1].dtype)
    assert layers[0].get_config() == layers[1].get_config()
    harness.assert_close(*([*layer.get_weights(), *layer.losses] for layer in layers), 0)
    calls = [lambda p, x, m=m: m.stateless_call(p, [], x)[0] for m in layers]
    assert_alike(*calls, moved(layers[1].get_weights()), x, more.get("fused", True))


@pytest.mark.parametrize("name", KERAS_NAMES)
def test_keras_files_load_both_ways(name, tmp_path):
    def model(library):
        keras.backend.clear_session(free_memory=False)
        return keras.Sequential([keras.Input(X.shape[1:]), getattr(library, name)()])

    ours, theirs = model(jax_deepnorm.keras), model(keras.layers)
    assert ours.layers[0].name == theirs.layers[0].name
    for saved, into in ((theirs, ours), (ours, theirs)):
        saved.set_weights(moved(saved.get_weights()))
        saved.save(tmp_path / "model.keras")
        into.load_weights(tmp_path / "model.keras")
        harness.assert_close(into(X), saved(X))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[0]) is getattr(jax_deepnorm.keras, name)
    harness.assert_close(loaded(X), ours(X), 0)


def test_an_argument_from_a_newer_framework_is_not_ignored():
    class Parent:
        def __init__(self, epsilon=1e-6, offset=0.0):
            self.epsilon, self.offset = epsilon, offset

    assert drop_in.sets_only(Parent(epsilon=1), Parent, ["epsilon"])
    assert not drop_in.sets_only(Parent(offset=1.0), Parent, ["epsilon"])


def test_a_deep_norm_without_its_branch_names_these_layers(nnx):
    from jax_deepnorm import deep_norm
    from jax_deepnorm.nnx import DeepNorm

    for slip in [
        lambda: deep_norm(X),
        lambda: deep_norm(X, None, alpha=2),
        lambda: deep_norm(X, X[0, 0], X[0, 0], alpha=2),
        lambda: jax_deepnorm.linen.DeepNorm(2).init(jax.random.key(0), X),
        lambda: DeepNorm(24, alpha=2, rngs=nnx.Rngs(0))(X),
        lambda: jax_deepnorm.equinox.DeepNorm(24, alpha=2)(X),
        lambda: jax_deepnorm.keras.DeepNorm(alpha=2)(X),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"gx.* use layer_norm or rms_norm"):
            slip()


def test_a_subclass_may_have_a_bias_of_its_own():
    def with_bias(parent):
        class Biased(parent):
            use_bias: bool = True

            @nn.compact
            def __call__(self, x):
                return super().__call__(x) + self.param("bias", RANDOM, x.shape[-1:])

        return Biased()

    ours, theirs = with_bias(jax_deepnorm.linen.RMSNorm), with_bias(nn.RMSNorm)
    assert_alike(ours.apply, theirs.apply, theirs.init(jax.random.key(0), X))


def test_a_subclass_of_deep_norm_in_keras_may_take_one_argument():
    class Squared(jax_deepnorm.keras.DeepNorm):
        def build(self, shape):
            super().build(shape)

        def call(self, x):
            return super().call(x, x * x)

    harness.assert_close(Squared(alpha=2)(X), jax_deepnorm.keras.DeepNorm(alpha=2)(X, X * X))


def test_an_nnx_subclass_that_keeps_its_rngs_keeps_the_kernels(nnx):
    from jax_deepnorm.nnx import LayerNorm

    layer = LayerNorm(24, rngs=nnx.Rngs(0))
    layer.rngs = nnx.Rngs(1)
    harness.compile_with("cpu", lambda x: layer(x), X, kernels=["fwd"])


def test_under_x64_only_a_float64_x_leaves_the_kernels():
    with jax.enable_x64():
        layer = jax_deepnorm.equinox.LayerNorm(24)
        assert layer.weight.dtype == np.float64
        harness.compile_with("cpu", lambda x: layer(x), X[0, 0], kernels=["fwd"])
        wide = X[0, 0].astype(np.float64)
        np.testing.assert_array_equal(layer(wide), eqx.nn.LayerNorm(24)(wide))


@pytest.mark.parametrize("dtype", [np.int32, np.complex64, np.float64])
@pytest.mark.parametrize("name", NAMES)
def test_linen_takes_whatever_parameters_its_parent_does(name, dtype):
    values = np.arange(24) * (1 + 2j if dtype is np.complex64 else 1)
    variables = {"params": {"scale": values.astype(dtype), "bias": values[::-1].astype(dtype)}}
    with jax.enable_x64(dtype is np.float64):
        ours, theirs = (getattr(library, name)().apply for library in (jax_deepnorm.linen, nn))
        y = harness.run("cpu", ours, variables, X, kernels=["fwd"])
        np.testing.assert_allclose(y, theirs(variables, X), atol=2e-4, strict=True)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_huge_padding_that_is_masked_later_changes_no_gradient(name):
    x, variables = padded(40, jnp.float32)
    ours, parent = (getattr(module, name)() for module in (jax_deepnorm.linen, nn))
    found = harness.run("cpu", masked_gradient(ours.apply), variables, x)
    assert_as_without_padding(found, parent.apply, variables, x, 1e-5)
