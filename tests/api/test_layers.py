"""The linen and nnx layers, beside Flax's own LayerNorm and RMSNorm."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_deepnorm.linen import DeepNorm as LinenDeepNorm
from tests.support import harness, oracle
from tests.support.harness import SAVES
from tests.support.oracle import ALPHA, BF16, F16, F32

pytestmark = pytest.mark.quick_compile

KEY = jax.random.key(0)
CASE = oracle.inputs((4, 8, 64))
X, GX, ONES = *CASE[:2], np.ones(64, F32)
RANDOM = {"scale_init": nn.initializers.uniform(2), "bias_init": nn.initializers.normal(0.01)}
RMS = {"norm": "rms", "use_bias": False}


def linen(**fields):
    """Returns the parameters, and (parameters, x, gx) -> y."""
    layer = LinenDeepNorm(alpha=ALPHA, **fields)
    return jax.jit(layer.init)(KEY, X, GX)["params"], lambda p, *a: layer.apply({"params": p}, *a)


def nnx_layer(*args, **fields):
    from jax_deepnorm.nnx import DeepNorm  # Only once the nnx fixture has found that it imports.

    return DeepNorm(*args, **fields)


def from_nnx(nnx, **fields):
    graph, state = nnx.split(nnx_layer(64, alpha=ALPHA, rngs=nnx.Rngs(0), **fields))

    def apply(params, *arrays):
        loaded = jax.tree.map(lambda leaf: leaf, state)
        nnx.replace_by_pure_dict(loaded, params)
        return nnx.merge(graph, loaded)(*arrays)

    return nnx.to_pure_dict(state), apply


@pytest.fixture(params=["linen", "nnx"])
def make(request):
    if request.param == "linen":
        return linen
    return functools.partial(from_nnx, request.getfixturevalue("nnx"))


def flax_layer(norm="layer", **fields):
    if norm == "layer":
        return nn.LayerNorm(**fields)
    return nn.RMSNorm(**{name: fields[name] for name in fields.keys() - {"use_bias", "bias_init"}})


@pytest.mark.parametrize(
    "fields",
    [
        {},
        RANDOM,
        {"epsilon": 0.5},
        {"use_bias": False},
        {"use_scale": False},
        {"param_dtype": BF16},
        RMS | RANDOM,
    ],
    ids=lambda fields: " ".join(fields),
)
def test_matches_flax(make, fields):
    params, apply = make(**fields)
    reference = flax_layer(**fields)
    assert jax.tree.map(jax.typeof, params) == jax.tree.map(
        jax.typeof, reference.init(KEY, X)["params"]
    )

    def expected(params, x, gx):
        return reference.apply({"params": params}, ALPHA * x + gx)

    def gradients(function):
        return lambda *a: jax.value_and_grad(lambda *a: (function(*a) * CASE.dy).sum(), (0, 1, 2))(
            *a
        )

    results = harness.run("cpu", gradients(apply), params, X, GX)
    harness.assert_close(results, gradients(expected)(params, X, GX))


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [(BF16, None, BF16), (BF16, F32, F32), (F32, BF16, BF16), (BF16, F16, F16)],
    ids=str,
)
def test_only_the_output_is_narrowed(make, given, dtype, expected):
    params, apply = make(dtype=dtype)
    x = (X if expected == F32 else X + 3).astype(given)
    y = apply(params, x, GX)
    assert y.dtype == expected
    references = oracle.solve((x, GX, params["scale"], params["bias"], x), ALPHA)
    oracle.assert_within({"y": y}, references, names=["y"])


@pytest.mark.parametrize(
    ("given", "dtype"), [(BF16, None), (BF16, F32), (F32, BF16), (BF16, F16)], ids=str
)
def test_the_sum_keeps_the_streams_dtype_and_y_is_its_norm(make, given, dtype):
    params, apply = make(dtype=dtype, return_sum=True, **RMS)
    x = X.astype(given)
    y, h = apply(params, x, GX)
    assert (y.dtype, h.dtype) == (dtype or given, given)
    oracle.assert_within({"h": h}, {"h": ALPHA * x.astype(float) + GX}, names=["h"])
    references = oracle.solve((h, 0, params["scale"], 0, x), 1, norm="rms")
    oracle.assert_within({"y": y}, references, names=["y"])


def test_a_zero_centred_scale_starts_at_0_unless_it_is_given(make):
    params, apply = make(zero_centered_gamma=True, save="output")
    assert not params["scale"].any()
    harness.assert_close(apply(params, X, GX), harness.plain(X, GX, ONES, 0))
    params, apply = make(zero_centered_gamma=True, scale_init=nn.initializers.ones)
    harness.assert_close(apply(params, X, GX), harness.plain(X, GX, np.full(64, 2, F32), 0))


def test_our_own_fields_reach_the_operation(make):
    for fields, name, kernels in [
        ({"implementation": "xla"}, "xla", ()),
        ({"save": "output"}, "cpu", ["fwd", "bwd_from_output"]),
    ]:
        params, apply = make(**fields)
        function = jax.grad(lambda p, apply=apply: apply(p, X, GX).sum())
        harness.compile_with(name, function, params, kernels=kernels)
    params, apply = make(forward_mode=True)
    found, expected = (
        jax.jvp(function, [X], [GX])
        for function in (lambda x: apply(params, x, GX), lambda x: harness.plain(x, GX, ONES, 0))
    )
    harness.assert_close(found, expected)


def test_flops_are_counted_with_the_formulas():
    def flops(layer, *inputs):
        return (
            jax.jit(layer.apply).lower(layer.init(KEY, *inputs), *inputs).cost_analysis()["flops"]
        )

    assert flops(LinenDeepNorm(alpha=2, implementation="xla"), X, GX) > flops(nn.LayerNorm(), X)


def test_bad_fields(make):
    with pytest.raises(ValueError, match="scale_init returns zeros"):
        make(save="output", scale_init=nn.initializers.zeros)
    with pytest.raises(ValueError, match="scale_init returns zeros"):
        make(save="output", scale_init=lambda key, shape, dtype: jnp.arange(*shape, dtype=dtype))
    with pytest.raises(ValueError, match="scale_init returns -1"):
        make(save="output", zero_centered_gamma=True, scale_init=nn.initializers.constant(-1))
    with pytest.raises(ValueError, match="norm must be 'layer' or 'rms'"):
        make(norm="batch")
    with pytest.raises(TypeError, match="dtype must be a floating-point type"):
        params, apply = make(dtype=jnp.int32)
        apply(params, X, GX)
    assert not make(scale_init=nn.initializers.zeros)[0]["scale"].any()


def test_nnx_checks_the_width_even_without_parameters(nnx):
    layer = nnx_layer(32, alpha=1, use_scale=False, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"end in the layer's, \(32,\), got \(4, 8, 64\)"):
        layer(X, GX)


@pytest.mark.parametrize("fields", [{}, RMS], ids=["LayerNorm", "RMSNorm"])
def test_flaxs_checkpoint_loads_and_ours_round_trips(make, fields, tmp_path):
    reference, make = flax_layer(**fields, **RANDOM), functools.partial(make, **fields)
    saved, (template, apply) = reference.init(KEY, X)["params"], make()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", saved)
        checkpointer.wait_until_finished()
        params = checkpointer.restore(tmp_path / "theirs", template)
        harness.assert_close(
            apply(params, X, GX), reference.apply({"params": saved}, ALPHA * X + GX)
        )

        ours, _ = make(**RANDOM)
        checkpointer.save(tmp_path / "ours", ours)
        checkpointer.wait_until_finished()
        harness.assert_close(checkpointer.restore(tmp_path / "ours", template), ours, 0)


@SAVES
def test_linen_scan_remat_partitioning_and_an_optax_step(save):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_partitioning(nn.initializers.ones, ("model",))
            norm = LinenDeepNorm(alpha=ALPHA, scale_init=init, save=save, name="norm")
            return norm(x, jnp.sin(x)), None

    stacked = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    model = nn.scan(nn.remat(Block), split_rngs={"params": True}, length=3, **stacked)()
    x = X.astype(BF16)  # The carry must keep its dtype.
    params, optimizer = model.init(KEY, x), optax.sgd(4.0)
    assert nn.get_partition_spec(params)["params"]["norm"]["scale"] == P("layers", "model")

    def step(params):
        loss = lambda p: ((model.apply(p, x)[0] - CASE.dy) ** 2).mean()  # noqa: E731
        updates, _ = optimizer.update(jax.grad(loss)(params), optimizer.init(params))
        return loss(params), loss(optax.apply_updates(params, updates))

    before, after = harness.run("cpu", step, params, kernels=harness.kernels_for("cpu", save))
    assert after < 0.95 * before


@SAVES
def test_nnx_scan_remat_a_learned_alpha_and_an_optax_step(nnx, save):
    @nnx.split_rngs(splits=3)
    @nnx.vmap
    def create(rngs):
        return nnx_layer(64, alpha=nnx.Param(jnp.float32(ALPHA)), save=save, rngs=rngs)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def apply(x, layer):
        return layer(x, jnp.sin(x))

    def loss(model):
        return ((apply(jnp.asarray(X, BF16), model) - CASE.dy) ** 2).mean()

    model = create(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(4.0), wrt=nnx.Param)
    before, gradients = nnx.jit(nnx.value_and_grad(loss))(model)
    optimizer.update(model, gradients)
    assert loss(model) < 0.95 * before
    assert model.scale.shape == (3, 64) and (model.alpha[...] != ALPHA).all()


def test_nnx_partition_metadata(nnx):
    init = nnx.with_partitioning(nnx.initializers.ones, ("model",))
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Auto,))):
        layer = nnx_layer(64, alpha=ALPHA, scale_init=init, save="output", rngs=nnx.Rngs(0))
        assert nnx.get_partition_spec(nnx.state(layer))["scale"].get_value() == P("model")
        y = nnx.jit(lambda layer: layer(X, GX))(layer)
    harness.assert_close(y, harness.plain(X, GX, ONES, 0))


def test_nnx_metadata_as_in_layer_norm(nnx):
    given = {"scale_metadata": {"decay": False}, "bias_metadata": {"group": "biases"}}
    ours = nnx_layer(64, alpha=ALPHA, use_branch_bias=True, rngs=nnx.Rngs(0), **given)
    theirs = nnx.LayerNorm(64, rngs=nnx.Rngs(0), **given)
    assert ours.scale.get_metadata() == theirs.scale.get_metadata()
    assert ours.bias.get_metadata() == ours.branch_bias.get_metadata() == theirs.bias.get_metadata()
    assert (ours.scale.decay, ours.bias.group) == (False, "biases")


def test_linen_branch_bias_is_partitioned_as_a_denses_bias_is():
    init = nn.with_partitioning(nn.initializers.ones, ("model",))
    params, apply = linen(use_branch_bias=True, use_bias=False, branch_bias_init=init)
    assert nn.get_partition_spec(params) == {"scale": P(), "branch_bias": P("model")}
    harness.assert_close(apply(params, X, GX), harness.plain(X, GX + 1, ONES, 0))
    # A stored checkpoint has no box there, whatever the bias has.
    assert isinstance(linen(use_branch_bias=True, bias_init=init)[0]["branch_bias"], jax.Array)


def test_nnx_branch_bias_is_partitioned_as_a_linears_bias_is(nnx):
    init = nnx.with_partitioning(nnx.initializers.ones, ("model",))
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Auto,))):
        ours = nnx_layer(64, alpha=2, use_branch_bias=True, branch_bias_init=init, rngs=nnx.Rngs(0))
        theirs = nnx.Linear(64, 64, bias_init=init, rngs=nnx.Rngs(0))
    assert ours.branch_bias.get_metadata() == theirs.bias.get_metadata()
    assert ours.branch_bias[...].sharding.spec == P("model") and ours.branch_bias[...].all()
