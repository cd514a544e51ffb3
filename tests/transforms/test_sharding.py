"""Many devices: the right values, the custom calls kept, and no needless communication."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import harness, oracle
from tests.support.harness import SAVES, with_gradients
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

ROW_SPECS = [P(BOTH_AXES), P(None, BOTH_AXES), P("a", "b"), P("b")]


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param, request.param)


def check(implementation, transform, arrays, expected, save="inputs"):
    function = transform(harness.ours(implementation, save=save))
    kernels = harness.kernels_for(implementation, save)
    compiled = harness.compile_with(implementation, function, *arrays, kernels=kernels)
    results = compiled(*arrays)
    harness.assert_close(results, expected)
    return compiled, results


@SAVES
@pytest.mark.parametrize("spec", ROW_SPECS, ids=str)
def test_sharded_rows(implementation, mesh, spec, save):
    case = oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, by_rows(spec)), unsharded(case)
    with jax.set_mesh(mesh):
        compiled, results = check(implementation, with_gradients, arrays, expected, save)
    assert_only_parameter_sums(compiled, 24)
    for result in results[:3]:
        assert result.sharding.is_equivalent_to(arrays[0].sharding, 3)


@on(*EVERY)
def test_without_a_mesh_context(implementation, mesh):
    case = oracle.inputs((8, 12, 24))
    arrays = put(mesh, case, by_rows(P("a", "b")))
    compiled, _ = check(implementation, with_gradients, arrays, unsharded(case))
    assert_only_parameter_sums(compiled, 24)
    harness.assert_close(with_gradients(harness.ours(implementation))(*arrays), unsharded(case))


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((1024, 2, 64), P(BOTH_AXES)), ((1024, 4, 64), P("a", "b")), ((64, 8, 8, 64), P("a", "b"))]
    + [(shape, spec) for shape in [(512, 8, 64), (8, 512, 64)] for spec in ROW_SPECS],
    ids=str,
)
def test_extra_memory_is_small(mesh, shape, spec):
    arrays = put(mesh, oracle.inputs(shape), by_rows(spec))
    with jax.set_mesh(mesh):
        compiled = harness.compile_with("cpu", with_gradients(harness.ours("cpu")), *arrays)
    assert_only_parameter_sums(compiled, 64)
    activation = arrays[0].addressable_shards[0].data.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * activation


@pytest.mark.parametrize(
    "specs",
    [
        pytest.param((*[P("a", None, "b")] * 2, P("b"), P("b"), P("a", None, "b")), id="tensor"),
        pytest.param((P("a"), P("a"), P("a"), P(BOTH_AXES), P("a")), id="fsdp"),
        pytest.param((P("a"), P(None, "a", "b"), P(), P("b"), P("a")), id="mixed"),
        pytest.param((P(), P("a", "b"), P(), P(), P()), id="only gx"),
    ],
)
def test_other_shardings_give_the_right_answer(implementation, mesh, specs):
    case = oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, specs), unsharded(case)
    with jax.set_mesh(mesh):
        _, results = check(implementation, with_gradients, arrays, expected)
    if mesh.explicit_axes:
        for result, array in zip(results, [arrays[0], *arrays[:4]], strict=True):
            assert result.sharding.is_equivalent_to(array.sharding, array.ndim)


@on(*EVERY)
def test_the_primitives(implementation, mesh):
    case, spec = oracle.inputs((8, 12, 24)), P("a", None, "b")
    arrays = put(mesh, case, (spec, P("b"), P("b"), P(), P(None, "a")))
    with jax.set_mesh(mesh):
        results = harness.run(implementation, harness.both_primitives(implementation), *arrays)
    references = oracle.solve(case, harness.ALPHA)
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
            function = with_gradients(lambda x, gx, *p: split(norm(split(x), split(gx), *p)))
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

        return lambda *cases: [with_gradients(reshaped)(*case) for case in cases]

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
    oracle.assert_within(results, oracle.solve(case, harness.ALPHA), harness.bounds(implementation))


def test_vmap_of_grad_with_operands_that_are_not_on_the_mesh(implementation):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Explicit), oracle.inputs((4, 12, 24))

    def transform(norm):
        def loss(gamma, x):
            return jnp.sin(norm(x, case.gx[0], gamma, case.beta)).sum()

        return jax.vmap(jax.grad(loss, (0, 1)), (None, 0))

    expected = jax.jit(transform(harness.plain))(case.gamma, case.x)
    arrays = (case.gamma, *put(mesh, [case.x], [P("a")]))
    compiled, _ = check(implementation, transform, arrays, expected)
    assert collectives(compiled) == []


@on("cpu", "cuda", "gpu_jnp")
def test_a_mesh_with_both_kinds_of_axis(implementation):
    mesh, case = make_mesh(AxisType.Explicit, AxisType.Auto), oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, by_rows(P("a", "b"))), unsharded(case)
    with jax.set_mesh(mesh):
        compiled, _ = check(implementation, with_gradients, arrays, expected)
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
        return jax.vmap(with_gradients(norm), axes)

    arrays, expected = put(mesh, case, specs), transform(harness.plain)(*case)
    with jax.set_mesh(mesh):
        compiled, _ = check(implementation, transform, arrays, expected)
    assert {kind for _, kind in collectives(compiled)} == {"all-reduce"}


def test_second_order_on_a_mesh(implementation, mesh):
    def transform(norm):
        def penalty(*arrays):
            return sum((g**2).sum() for g in with_gradients(norm)(*arrays))

        return jax.grad(penalty, range(5))

    case = oracle.inputs((8, 12, 24))
    arrays, expected = put(mesh, case, by_rows(P("a", "b"))), transform(harness.plain)(*case)
    with jax.set_mesh(mesh):
        check(implementation, transform, arrays, expected)


@SAVES
@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_of_shard_map(implementation, mesh, check_vma, save):
    case, spec = oracle.inputs((8, 12, 24)), P("a", "b")

    def transform(norm):
        specs = {"in_specs": by_rows(spec)[:4], "out_specs": spec}
        return with_gradients(jax.shard_map(norm, mesh=mesh, check_vma=check_vma, **specs))

    arrays, expected = put(mesh, case, by_rows(spec)), unsharded(case)
    with jax.set_mesh(mesh):
        compiled, _ = check(implementation, transform, arrays, expected, save)
    assert_only_parameter_sums(compiled, 24)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("manual", [{"a", "b"}, {"a"}], ids=["manual", "partly manual"])
def test_grad_inside_shard_map(implementation, mesh, check_vma, manual):
    case, spec = oracle.inputs((8, 12, 24)), P("a", "b" if "b" in manual else None)

    def transform(norm):
        def local(*case):
            y, dx, dgx, *sums = with_gradients(norm)(*case)
            # With check_vma, the gradient of a shared parameter is already summed.
            return y, dx, dgx, *(sums if check_vma else jax.lax.psum(sums, tuple(manual)))

        specs = {"in_specs": by_rows(spec), "out_specs": (spec, spec, spec, P(), P())}
        return jax.shard_map(local, mesh=mesh, axis_names=manual, check_vma=check_vma, **specs)

    # On an explicit mesh, shard_map would gather along an axis that in_specs leaves out.
    arrays = put(mesh, case, by_rows(spec if mesh.explicit_axes else P("a", "b")))
    expected = unsharded(case)
    with jax.set_mesh(mesh):
        compiled, _ = check(implementation, transform, arrays, expected)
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
        y, dx, dgx, *sums = with_gradients(harness.ours(implementation))(*case)
        return y, dx, dgx, *jax.lax.psum(sums, "i")

    function = jax.pmap(local, "i", in_axes=(0, 0, None, None, 0), out_axes=(0, 0, 0, None, None))
    harness.assert_kernels(implementation, function.lower(*case).as_text())
    harness.assert_close(function(*case), unsharded(case))
