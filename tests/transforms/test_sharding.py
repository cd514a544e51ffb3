"""Many devices: the right values, the custom calls kept, and no needless communication."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import forms, harness, oracle
from tests.support.forms import Form, row
from tests.support.harness import with_gradients, with_vjp
from tests.support.implementations import EVERY, on
from tests.support.meshes import (
    BOTH_AXES,
    assert_only_parameter_sums,
    by_rows,
    collectives,
    make_mesh,
    put,
    unsharded,
)

pytestmark = [on("cpu"), pytest.mark.quick_compile, pytest.mark.usefixtures("four_devices")]

SHAPE = (8, 12, 24)
ROW_SPECS = [P(BOTH_AXES), P(None, BOTH_AXES), P("a", "b"), P("b")]


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param, request.param)


def check(implementation, transform, arrays, expected):
    compiled = harness.compile_with(
        implementation, transform(harness.ours(implementation)), *arrays
    )
    harness.assert_close(compiled(*arrays), expected)
    return compiled


def split_as_x(arrays, spec):
    """Each array's spec: it is split as x is, along the axes that it has in full."""

    def of(array):
        last_first = zip(array.shape[::-1], SHAPE[::-1], (*spec, None, None)[2::-1], strict=False)
        return P(*[axes if size == full else None for size, full, axes in last_first][::-1])

    return jax.tree.map(of, arrays)


def check_form(implementation, mesh, form, specs):
    """`specs(case)` says how each array is split, and dy is split as x is."""
    case, dy = form.inputs(SHAPE)
    dy = forms.cotangents(dy, h_dtype=oracle.F32, **form.options)
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs(case).items()}
    function = with_gradients(harness.ours(implementation, **form.options))
    kernels = harness.kernels_for(implementation, **form.options)
    with jax.set_mesh(mesh):
        args = jax.device_put((case, dy), (shardings, shardings["x"]))
        compiled = harness.compile_with(implementation, function, *args, kernels=kernels)
        results = compiled(*args)
    bounds = harness.bounds(implementation)
    oracle.assert_case_within(jax.device_get(results), case, dy, bounds, **form.options)
    if mesh.explicit_axes:
        for name, result in results.items():
            assert result.sharding.is_equivalent_to(shardings[name[1:] or "x"], result.ndim)
    return compiled, results


@pytest.mark.parametrize(
    ("spec", "form"),
    [
        row(P(BOTH_AXES), "bare"),
        row(P(BOTH_AXES), "gated sum", also="xla"),
        row(P(BOTH_AXES), "alone rms narrow-y"),
        row(P(BOTH_AXES), "adaLN narrow-y", also="gpu_jnp"),
        row(P(None, BOTH_AXES), "bare"),
        row(P(None, BOTH_AXES), "extras output"),
        row(P("a", "b"), "output"),
        row(P("a", "b"), "extras", also="gpu_jnp ascend"),
        row(P("a", "b"), "pre-norm", also="cuda"),
        row(P("a", "b"), "alone narrow-y", also="gpu_jnp"),
        row(P("a", "b"), "adaLN narrow-y", also="cuda"),
        row(P("a", "b"), "by-row narrow-y"),
        row(P("b"), "bare"),
    ],
)
def test_sharded_rows_have_the_same_mask_and_gather_nothing(implementation, mesh, spec, form):
    compiled, results = check_form(implementation, mesh, form, lambda case: split_as_x(case, spec))
    assert {kind for _, kind in collectives(compiled)} <= {"all-reduce"}
    if not form.arrays:
        assert_only_parameter_sums(compiled, SHAPE[-1])
    for name in results.keys() & {"y", "dx", "dgx"}:
        assert results[name].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)


@on(*EVERY)
def test_without_a_mesh_context(implementation, mesh):
    case = oracle.inputs((8, 12, 24))
    arrays = put(mesh, case, by_rows(P("a", "b")))
    compiled = check(implementation, with_vjp, arrays, unsharded(case))
    assert_only_parameter_sums(compiled, 24)
    harness.assert_close(with_vjp(harness.ours(implementation))(*arrays), unsharded(case))


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((1024, 2, 64), P(BOTH_AXES)), ((1024, 4, 64), P("a", "b")), ((64, 8, 8, 64), P("a", "b"))]
    + [(shape, spec) for shape in [(512, 8, 64), (8, 512, 64)] for spec in ROW_SPECS],
    ids=str,
)
def test_extra_memory_is_small(mesh, shape, spec):
    arrays = put(mesh, oracle.inputs(shape), by_rows(spec))
    with jax.set_mesh(mesh):
        compiled = harness.compile_with("cpu", with_vjp(harness.ours("cpu")), *arrays)
    assert_only_parameter_sums(compiled, 64)
    activation = arrays[0].addressable_shards[0].data.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * activation


BY_FEATURES, PARAMETERS = P("a", None, "b"), ("gamma", "beta", *oracle.VECTORS)
# An array that is not named is on every device.
OTHER_SPECS = {
    "tensor": {"x": BY_FEATURES, "gx": BY_FEATURES} | dict.fromkeys(PARAMETERS, P("b")),
    "only x": {"x": BY_FEATURES},
    "only gx": {"gx": P("a", "b")},
    "only the gate": {"branch_scale": P("a")},
    "FSDP": dict.fromkeys(["x", "gx", "gamma", "branch_bias", "branch_scale"], P("a"))
    | {"beta": P(BOTH_AXES)},
    "mixed": {"x": P("a"), "gx": P(None, "a", "b"), "beta": P("b"), "branch_scale": P("b")},
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        row("tensor", "bare"),
        row("tensor", "extras sum", also="xla"),
        row("only x", "alone", also="xla"),
        row("only x", "alone rms output"),
        row("only x", "adaLN", also="xla"),
        row("only x", "by-row", also="xla"),
        row("only gx", "bare"),
        row("only the gate", "gated"),
        row("FSDP", "gated"),
        row("mixed", "gated"),
    ],
)
def test_other_shardings_give_the_right_answer(implementation, mesh, name, form):
    def specs(case):
        return {each: OTHER_SPECS[name].get(each, P()) for each in case}

    check_form(implementation, mesh, form, specs)


@on(*EVERY)
def test_the_primitives(implementation, mesh):
    case, spec = oracle.inputs((8, 12, 24)), P("a", None, "b")
    arrays = put(mesh, case, (spec, P("b"), P("b"), P(), P(None, "a")))
    with jax.set_mesh(mesh):
        results = harness.run(implementation, harness.both_primitives(implementation), *arrays)
    references = oracle.solve(case, oracle.ALPHA)
    oracle.assert_within(results, references, harness.bounds(implementation))


@pytest.mark.parametrize(
    "shape", [(6, 4, 24), (7, 6, 24), (8, 7, 24), (2, 6, 6, 24), (7, 24)], ids=str
)
def test_padding_of_uneven_shards_stays_out_of_the_sums(implementation, shape):
    mesh, case = make_mesh(AxisType.Auto, AxisType.Auto), oracle.inputs(shape)

    def transform(norm):
        def under(spec, x, gx, gamma, beta, dy):
            def split(array):
                return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

            # exp turns zero padding into something that would show.
            dy = jnp.exp(split(jnp.log(abs(dy))))
            function = with_vjp(lambda x, gx, *p: split(norm(split(x), split(gx), *p)))
            return function(x, gx, gamma, beta, dy)

        return lambda *case: [under(spec, *case) for spec in ROW_SPECS[:3]]

    check(implementation, transform, case, [unsharded(case._replace(dy=abs(case.dy)))] * 3)


@pytest.mark.parametrize("shape", [(16, 8, 24), (4, 32, 24), (128, 24), (8, 2, 8, 24)], ids=str)
def test_rows_that_come_from_a_reshape(implementation, shape):
    """XLA merges the caller's reshape with ours, and then shards axes that no caller could."""
    mesh, case = make_mesh(AxisType.Auto, AxisType.Auto), oracle.inputs((4, 4, 8, 24))

    def transform(norm):
        def reshaped(x, gx, *parameters):
            return norm(x.reshape(shape), gx.reshape(shape), *parameters).reshape(x.shape)

        return lambda *cases: [with_vjp(reshaped)(*case) for case in cases]

    specs = [P(None, BOTH_AXES), P("a", "b"), P(None, "a", "b")]
    cases = [put(mesh, case, by_rows(spec)) for spec in specs]
    check(implementation, transform, cases, [unsharded(case)] * len(specs))


@pytest.mark.parametrize("on_mesh", ["x", "gx", "gamma", "dy"])
def test_operands_that_are_not_on_the_mesh(implementation, on_mesh):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Explicit), oracle.inputs((8, 12, 24))
    array = jax.device_put(getattr(case, on_mesh), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        arrays = case._replace(**{on_mesh: array})
        results = harness.run(implementation, harness.both_primitives(implementation), *arrays)
    oracle.assert_within(results, oracle.solve(case, oracle.ALPHA), harness.bounds(implementation))


def test_vmap_of_grad_with_operands_that_are_not_on_the_mesh(implementation):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Explicit), oracle.inputs((4, 12, 24))

    def transform(norm):
        def loss(gamma, x):
            return jnp.sin(norm(x, case.gx[0], gamma, case.beta)).sum()

        return jax.vmap(jax.grad(loss, (0, 1)), (None, 0))

    expected = harness.jit(transform(harness.plain))(case.gamma, case.x)
    arrays = (case.gamma, *put(mesh, [case.x], [P("a")]))
    compiled = check(implementation, transform, arrays, expected)
    assert collectives(compiled) == []


@on("cpu", "cuda", "gpu_jnp")
def test_a_mesh_with_both_kinds_of_axis(implementation):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Auto), oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, by_rows(P("a", "b"))), unsharded(case)
    with jax.set_mesh(mesh):
        compiled = check(implementation, with_vjp, arrays, expected)
    assert_only_parameter_sums(compiled, 24)


@pytest.mark.parametrize("ensemble", [False, True])
@on("cpu", "cuda")
def test_vmap_over_a_sharded_axis(implementation, mesh, ensemble):
    case = oracle.inputs((4, 12, 24))
    axes, specs = (0, 0, None, None, 0), by_rows(P("a", "b"))
    if ensemble:
        case = case._replace(x=case.x[0], gamma=case.gamma * np.float32([[1], [2], [3], [4]]))
        axes, specs = (None, 0, 0, None, 0), (P("b"), specs[1], P("a"), P(), specs[4])

    def transform(norm):
        return jax.vmap(with_vjp(norm), axes)

    arrays, expected = put(mesh, case, specs), transform(harness.plain)(*case)
    with jax.set_mesh(mesh):
        compiled = check(implementation, transform, arrays, expected)
    assert {kind for _, kind in collectives(compiled)} == {"all-reduce"}


@pytest.mark.slow
def test_second_order_on_a_mesh(implementation, mesh):
    def transform(norm):
        def penalty(*arrays):
            return sum((g**2).sum() for g in with_vjp(norm)(*arrays))

        return jax.grad(penalty, range(5))

    case = oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, by_rows(P("a", "b"))), transform(harness.plain)(*case)
    with jax.set_mesh(mesh):
        check(implementation, transform, arrays, expected)


@pytest.mark.parametrize(
    ("check_vma", "form"),
    [
        row(True, "bare"),
        row(False, "output"),
        row(True, "extras", also="cuda"),
        row(False, "gated pre-norm"),
        row(True, "alone rms output"),
        row(True, "adaLN"),
        row(True, "by-row"),
    ],
)
def test_grad_of_shard_map(implementation, mesh, check_vma, form):
    (case, dy), spec = form.inputs(SHAPE), P("a", "b")
    specs = split_as_x(case, spec)

    def transform(norm):
        settings = {"mesh": mesh, "in_specs": (specs,), "out_specs": spec, "check_vma": check_vma}
        sharded = jax.shard_map(lambda case: norm(**case), **settings)
        return with_gradients(lambda **case: sharded(case))

    args = jax.device_put((case, dy), jax.tree.map(lambda s: NamedSharding(mesh, s), (specs, spec)))
    with jax.set_mesh(mesh):
        compiled = harness.matches_plain(implementation, transform, *args, **form.options)
    if not form.arrays:
        assert_only_parameter_sums(compiled, SHAPE[-1])


@pytest.mark.parametrize(
    ("own_keys", "form"),
    [row(False, "extras"), row(True, "gated"), row(True, "extras sum", also="gpu_jnp")],
)
def test_shards_repeat_a_mask_unless_each_has_its_own_key(implementation, own_keys, form):
    mesh, spec = make_mesh(AxisType.Auto, AxisType.Auto), P(BOTH_AXES)
    case, dy = form.inputs(SHAPE)

    def transform(norm):
        @jax.shard_map(mesh=mesh, in_specs=(split_as_x(case, spec),), out_specs=spec)
        def local(case):
            key = case["dropout_key"]
            own = jax.random.fold_in(key, jax.lax.axis_index(BOTH_AXES)) if own_keys else key
            return norm(**case | {"dropout_key": own})

        return with_gradients(lambda **case: local(case))

    compiled = harness.matches_plain(implementation, transform, case, dy, **form.options)
    first, *others = np.split(np.asarray(compiled(case, dy)["dgx"]) == 0, 4)
    assert [np.array_equal(first, other) for other in others] == [not own_keys] * 3


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["manual", "partly manual"])
def test_grad_inside_shard_map(implementation, mesh, check_vma, manual):
    case, spec = oracle.inputs((8, 12, 24)), P("a", "b" if "b" in manual else None)

    def transform(norm):
        def local(*case):
            y, dx, dgx, *sums = with_vjp(norm)(*case)
            # With check_vma, the gradient of a shared parameter is already summed.
            return y, dx, dgx, *(sums if check_vma else jax.lax.psum(sums, tuple(manual)))

        specs = {"in_specs": by_rows(spec), "out_specs": (spec, spec, spec, P(), P())}
        return jax.shard_map(local, mesh=mesh, axis_names=manual, check_vma=check_vma, **specs)

    # On an explicit mesh, shard_map would gather along an axis that in_specs leaves out.
    arrays = put(mesh, case, by_rows(spec if mesh.explicit_axes else P("a", "b")))
    expected = unsharded(case)
    with jax.set_mesh(mesh):
        compiled = check(implementation, transform, arrays, expected)
    assert_only_parameter_sums(compiled, 24)


@on(*EVERY)
def test_operands_that_vary_differently(implementation):
    """x is shared, gamma differs along one mesh axis, and alpha along the other."""
    mesh, case = make_mesh(AxisType.Auto, AxisType.Auto), oracle.inputs((5, 24))

    def transform(norm):
        @jax.shard_map(mesh=mesh, in_specs=(P(), P("a"), P("b")), out_specs=P(BOTH_AXES))
        def local(x, gamma, alpha):
            return norm(x, jnp.cos(x), gamma[0], case.beta, alpha=alpha[0])

        return jax.grad(lambda *arrays: jnp.cos(local(*arrays)).sum(), range(3))

    arrays = (case.x, np.stack([case.gamma, case.beta]), np.float32([1, 2]))
    harness.matches_plain(implementation, transform, *arrays)


def test_pmap(implementation):
    case = oracle.inputs((4, 12, 24))

    def local(*case):
        y, dx, dgx, *sums = with_vjp(harness.ours(implementation))(*case)
        return y, dx, dgx, *jax.lax.psum(sums, "i")

    function = jax.pmap(local, "i", in_axes=(0, 0, None, None, 0), out_axes=(0, 0, 0, None, None))
    harness.assert_kernels(implementation, function.lower(*case).as_text())
    harness.assert_close(function(*case), unsharded(case))


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # No result has the key's type.
def test_pmap_of_cond_with_donated_buffers(implementation):
    each = [Form.of("extras").inputs(SHAPE, seed=seed) for seed in (0, 1)]
    case, dy = jax.tree.map(lambda *arrays: np.stack(arrays), *each)

    def transform(norm):
        def either(x, gx, **rest):
            first, second = lambda: norm(x, gx, **rest), lambda: norm(gx, x, **rest)
            return jax.lax.cond(jax.lax.axis_index("i"), first, second)

        return jax.pmap(with_gradients(either), "i", donate_argnums=(0, 1))

    function = transform(harness.ours(implementation))
    harness.assert_kernels(implementation, function.lower(case, dy).as_text())
    bound = max(harness.bounds(implementation)[oracle.F32], 1e-5)
    harness.assert_close(function(case, dy), transform(harness.plain)(case, dy), bound)
