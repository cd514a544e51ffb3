"""Where `fuse` looks, what it keeps, and what its functions take and give."""

import functools
import gc
import re
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_deepnorm
from jax_deepnorm import fuse
from jax_deepnorm._compat import primitive_of
from jax_deepnorm._fuse.fuser import Fuser
from tests.fuse.support import assert_fused, inputs, layer_norm, rms_norm, with_gradients
from tests.support import harness, meshes

pytestmark = [pytest.mark.quick_compile, pytest.mark.filterwarnings("error:jax_deepnorm.fuse")]

X, W, B = ARRAYS = inputs((4, 4, 4))


def layer(x, w=W, b=B):
    return jnp.tanh(layer_norm(x, w, b)) + x


def scanned(function):
    return lambda x, w, b: lax.scan(lambda h, w: (function(h, w, b), h), x, jnp.stack([w, b]))[0]


def in_cond(x, w, b):
    return lax.cond(x.sum() > 0, layer, lambda x, w, _: rms_norm(x, w), x, w, b)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        pytest.param(jax.jit(layer), 1, id="jit"),
        pytest.param(jax.jit(layer_norm), 1, id="a jitted norm"),
        pytest.param(lambda *a: jax.jit(layer)(jax.jit(layer)(*a)), 2, id="one jit twice"),
        pytest.param(scanned(layer), 1, id="scan"),
        pytest.param(in_cond, 2, id="cond"),
        pytest.param(jax.checkpoint(layer), 1, id="checkpoint"),
        pytest.param(jax.jit(scanned(jax.checkpoint(jax.jit(in_cond)))), 2, id="all of them"),
        pytest.param(jax.vmap(layer, (0, None, None)), 1, id="vmap"),
        pytest.param(fuse(layer), 1, id="fuse"),
    ],
)
def test_it_looks_inside(function, count):
    assert_fused(function, *ARRAYS, count=count)


def test_inside_both_halves_of_a_while_loop():
    def function(x):
        return lax.while_loop(lambda x: (rms_norm(x) * x).sum() < 200, layer, x)

    assert [entry.fused for entry in fuse(function).report(X)] == [True, True]
    both = functools.partial(jax.jvp, primals=[X], tangents=[X[::-1]])
    results = harness.run("cpu", lambda: both(fuse(function)), kernels=["fwd"])
    harness.assert_close(results, harness.jit(lambda: both(function))())


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_and_outside_shard_map(check_vma):
    mesh, specs = meshes.make_mesh(AxisType.Auto, AxisType.Auto), (P("a", "b"), P(), P())
    sharded = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma)
    assert_fused(sharded(scanned(layer)), *ARRAYS)
    inside = harness.run("cpu", with_gradients(sharded(fuse(layer))), *ARRAYS)
    harness.assert_close(inside, harness.jit(with_gradients(layer))(*ARRAYS))


@pytest.mark.usefixtures("four_devices")
def test_a_mean_across_devices_is_left_alone():
    mesh, spec = meshes.make_mesh(AxisType.Auto, AxisType.Auto), P(None, None, "a")

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def function(x):
        return x * lax.rsqrt(lax.pmean((x * x).mean(-1, keepdims=True), "a"))

    assert "across devices" in fuse(function).report(X)[0].reason


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize(("spec", "backend"), [(P("a", "b"), "cpu"), (P("a", None, "b"), "xla")])
def test_an_explicit_mesh(spec, backend):
    with jax.set_mesh(mesh := meshes.make_mesh(AxisType.Explicit, AxisType.Explicit)):
        arrays, function = meshes.put(mesh, ARRAYS, (spec, P(), P())), jax.jit(scanned(layer))
        assert fuse(function).report(*arrays)[0].fused
        results = harness.run(backend, with_gradients(fuse(function)), *arrays)
        references = harness.jit(with_gradients(function))(*arrays)
    harness.assert_close(results, references)
    assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, references)


@pytest.mark.usefixtures("four_devices")
def test_a_split_argument_keeps_its_sharding_outside_jit():
    def function(state):
        state["zeros"] = jnp.zeros_like(x := state["x"])
        return rms_norm(lax.select(x > 0, x, state["zeros"]))

    with jax.set_mesh(mesh := meshes.make_mesh(AxisType.Explicit, AxisType.Explicit)):
        (x,) = meshes.put(mesh, [X], [P("a")])
        ours, theirs = {"x": x}, {"x": x}
        assert fuse(function).report(ours)[0].fused
        harness.assert_close(fuse(function)(ours), function(theirs))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@pytest.mark.usefixtures("four_devices")
def test_names_scopes_policies_and_shardings_stay():
    sharding = NamedSharding(meshes.make_mesh(AxisType.Auto, AxisType.Auto), P("a"))

    policy = jax.checkpoint_policies.save_only_these_names("kept")

    @functools.partial(jax.jit, out_shardings=sharding)
    @functools.partial(jax.checkpoint, policy=policy)
    def my_layer(x):
        with jax.named_scope("my_norm"):
            y = checkpoint_name(lax.with_sharding_constraint(rms_norm(x, W), sharding), "kept")
        with jax.named_scope("my_activation"):
            return jnp.sin(y)

    text = jax.make_jaxpr(fuse(my_layer))(X).pretty_print(name_stack=True, use_color=False)
    assert re.search(r"(?s)deep_norm_fwd.*my_norm.*sharding_constraint.*kept.*my_activation", text)
    (call,) = jax.make_jaxpr(fuse(my_layer))(X).eqns
    (remat,) = call.params["jaxpr"].eqns
    assert call.params["name"] == "my_layer" and primitive_of(remat)[1]["policy"] is policy
    assert fuse(my_layer)(X).sharding == sharding


def test_effects_keep_their_order():
    seen = []

    def note(label):
        jax.debug.callback(lambda: seen.append(label), ordered=True)

    def function(x):
        note("before")
        y = lax.scan(lambda h, _: (note("inside") or layer(h), None), x, length=2)[0]
        note("after")
        return y

    harness.run("cpu", fuse(function), X, kernels=["fwd"]).block_until_ready()
    jax.effects_barrier()
    assert seen == ["before", "inside", "inside", "after"]


def test_an_equation_keeps_its_context_in_a_jit_that_is_opened():
    @jax.jit
    def function(x):
        y = rms_norm(x)
        with set_xla_metadata(group="first"):
            return y * x

    text = jax.jit(fuse(function)).lower(X).as_text()
    assert re.search(r'multiply.*group = "first"', text) and "jax_deepnorm_cpu_fwd" in text


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"])
@pytest.mark.parametrize(
    ("check", "spoil", "name"),
    [
        (jax.debug_nans, lambda y: jnp.log(-(y**2)), "log"),
        (jax.debug_infs, lambda y: abs(y) / 0, "div"),
    ],
    ids=["NaN", "inf"],
)
def test_debug_nans_raises_as_it_does_without_fuse(wrap, check, spoil, name):
    def standardised(x):  # `jnp.var` makes a NaN of its own, which must not count.
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True))

    with check(True):
        wrap(fuse(lambda x: standardised(x).sum()))(jnp.asarray(X))
        with pytest.raises(FloatingPointError, match=name):
            wrap(fuse(lambda x: spoil(standardised(x)).sum()))(jnp.asarray(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_under_disable_jit_it_runs_as_it_is_written(wrap):
    fused = fuse(wrap(lambda x: float(rms_norm(x)[0, 0, 0])))
    with jax.disable_jit():
        assert fused(jnp.asarray(X)) == rms_norm(jnp.asarray(X))[0, 0, 0]
        assert "disable_jit" in fuse(layer).report(X)[0].reason


def test_a_ref():
    def function(ref, x):
        def body(h, _):
            ref[...] += layer(h)
            return h + 1, None

        lax.scan(body, x, length=2)

    ref = jax.new_ref(jnp.zeros_like(X))
    fuse(function)(ref, jnp.asarray(X))
    harness.assert_close(ref[...], layer(X) + layer(X + 1))


def with_custom_vjp(x):
    function = jax.custom_vjp(layer_norm_of := lambda x: layer_norm(x))
    function.defvjp(lambda x: (layer_norm_of(x), None), lambda _, dy: (dy,))
    return function(x)


def with_custom_jvp(x):
    function = jax.custom_jvp(lambda x: layer_norm(x))
    function.defjvps(lambda tangent, *_: tangent)
    return function(x)


def in_pallas(x):
    def kernel(x_ref, y_ref):
        y_ref[...] = layer_norm(x_ref[...])

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize("function", [with_custom_vjp, with_custom_jvp, in_pallas])
def test_what_has_rules_of_its_own_is_left_alone(function):
    (entry,) = fuse(function).report(X)
    assert entry.reason == "it is inside a " + function.__name__.partition("_")[2]


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: jax.vmap(jax.grad(lambda x: (f(x) ** 2).sum())), id="vmap of grad"),
        pytest.param(lambda f: lambda x: jax.jvp(f, [x], [x[::-1]]), id="jvp"),
        pytest.param(
            lambda f: lambda x: jax.hessian(lambda r: f(r)[0] ** 3)(x[0, 0]), id="hessian"
        ),
        pytest.param(lambda f: with_gradients(jax.checkpoint(f)), id="checkpoint"),
        pytest.param(lambda f: lambda x: lax.map(f, x), id="scan"),
    ],
)
def test_under_a_transform(transform):
    compiled = harness.jit(transform(fuse(jax.jit(layer)))).lower(X).compile()
    assert "cpu_fwd_block" in harness.targets(compiled.as_text())
    harness.assert_close(compiled(X), harness.jit(transform(layer))(X))


def test_an_export_with_a_symbolic_batch():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4"), X.dtype)
    function = lambda x: layer(x, x[:, :1])  # noqa: E731
    export = jax.export.export(
        jax.jit(fuse(function)), disabled_checks=jax_deepnorm.export_checks()
    )
    harness.assert_close(harness.run("cpu", export(spec).call, X, kernels=["fwd"]), function(X))


def test_python_values_go_in_and_come_out():
    token = object()

    @fuse
    def function(x, mode, *, depth, extra=None):
        """Its own words."""
        for _ in range(depth):
            x = layer(x) if mode == "layer" else rms_norm(x)
        return {"y": x, "mode": mode, "depth": depth, "extra": extra, "host": np.arange(2)}

    found = function(jnp.asarray(X), "layer", depth=2, extra=token)
    harness.assert_close(found["y"], layer(layer(X)))
    assert (found["mode"], found["extra"], type(found["depth"])) == ("layer", token, int)
    assert type(found["host"]) is np.ndarray and function.__doc__ == "Its own words."
    jitted = jax.jit(lambda x, mode: function(x, mode, depth=1)["y"], static_argnames="mode")
    harness.assert_close(jitted(X, "rms"), rms_norm(X))


def test_dicts_keep_their_order_and_constants_stay_arrays():
    def function(x):
        return {"z": layer(x), 1: jnp.array(True), "a": jnp.array([1, 2]), "b": jnp.zeros(())}

    with jax.checking_leaks():
        found, expected = fuse(function)(jnp.asarray(X)), function(X)
    assert list(found) == list(expected) and not ~found[1]
    for name, array in found.items():
        assert isinstance(array, jax.Array) and jax.typeof(array) == jax.typeof(expected[name])


def test_a_donated_input_is_not_read_later():
    def function(x):
        n = rms_norm(h := 2 * x)
        return jax.jit(jnp.sin, donate_argnums=0)(h), n * W

    with pytest.warns(UserWarning, match="donated"):
        harness.assert_close(fuse(function)(jnp.asarray(X)), function(jnp.asarray(X)))


def test_the_gradient_of_an_integer_beside_a_norm():
    def function(x):
        gradient = jax.grad(lambda i, row: (row * i).sum(), allow_int=True)
        return layer(x), jax.vmap(gradient)(jnp.arange(4), x)

    y, nothing = fuse(function)(jnp.asarray(X))
    assert nothing.dtype == jax.dtypes.float0
    harness.assert_close(y, layer(X))


def test_it_never_keeps_a_stale_program():
    class Model:
        scale = 1.0

        @fuse
        def __call__(self, x):
            return rms_norm(x) * self.scale

    model, x = Model(), jnp.asarray(X)
    first, model.scale = model(x), 3.0
    harness.assert_close(model(x), 3 * first)


def test_an_eager_call_compiles_nothing_the_second_time(caplog):
    def step(h, _):
        return layer(h), None

    jitted = jax.jit(layer)
    fused = fuse(lambda x: jitted(rms_norm(x, W)).sum())
    with_a_loop = fuse(lambda x: lax.scan(step, x, length=2)[0])
    x = jnp.asarray(inputs((7, 4))[0])

    def compiles():
        caplog.clear()
        with jax.log_compiles():
            fused(x), jax.grad(fused)(x), with_a_loop(x)
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    assert compiles() > 0
    assert compiles() == 0


def test_a_jitted_function_is_rewritten_once_unless_it_has_settings(monkeypatch):
    programs, rewrite, x = [], Fuser._rewrite, jnp.asarray(X)
    monkeypatch.setattr(Fuser, "_rewrite", lambda *given: programs.append(0) or rewrite(*given))
    fused = fuse(jax.jit(layer))
    harness.assert_close([fused(x), fused(2 * x)], [layer(x), layer(2 * x)])
    assert len(programs) == 1

    static = fuse(jax.jit(lambda x, power: layer(x) ** int(power), static_argnums=1))
    harness.assert_close([static(x, 1), static(x, 2)], [layer(x), layer(x) ** 2])
    fuse(jax.jit(layer, donate_argnums=0))(given := x + 1)
    assert given.is_deleted()


def test_it_keeps_no_array_alive():
    x = jnp.asarray(X) + 1
    reference, fused = weakref.ref(x), fuse(scanned(layer))
    fused(x, W, B)
    del x
    gc.collect()
    assert reference() is None


def test_the_report():
    def model(x):
        for number in range(3):
            with jax.named_scope(f"layer_{number}"):
                x = jax.vmap(jax.jit(jax.named_scope("norm_0")(rms_norm)))(x)
        y = jax_deepnorm.deep_norm(x, x, alpha=2, implementation="xla")
        return y, layer_norm(x, epsilon=x[0, 0, 0])

    with jax.transfer_guard("disallow"):  # Nothing is run.
        found = fuse(model).report(jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert [entry.fused for entry in found] == [True] * 4 + [False]
    assert (found[1].name, found[1].reason, found[1].parts) == ("layer_1/norm_0", "", ())
    assert re.search(r"test_programs\.py:\d+.*model", found[0].source)
    count, _, rms, ours, traced = str(found).splitlines()
    assert count == "Norms fused: 4 of 5"
    assert re.fullmatch(
        r"3 +layer_\*/norm_0 +RMS norm +float32\[4,4,4\] +\w+\.py:.* cpu +fused", rms
    )
    assert re.search("xla +already ours, with sum$", ours)
    assert "left alone: its epsilon is traced" in traced


def test_one_warning_if_nothing_is_fused():
    fused = fuse(jnp.sin)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        fused(X), fused(X[0]), fuse(layer)(jnp.asarray(X)), fuse(jax_deepnorm.rms_norm)(X)
    (warning,) = seen
    assert warning.filename == __file__
    assert re.search(r"(?s)changed nothing in sin.*No layer norm", str(warning.message))


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse needs a function"):
        fuse({"params": W})
    with pytest.raises(ValueError, match="implementation must be one of"):
        fuse(layer, implementation="fast")
