"""What a type says of a mesh: axes that vary under `shard_map`, and reduced axes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_deepnorm import deep_norm_fwd
from jax_deepnorm._op.operation import Operation
from jax_deepnorm._op.options import Options
from jax_deepnorm._op.signatures import FORWARD
from jax_deepnorm._rules import primitives
from tests.support import forms, harness, oracle
from tests.support.harness import MODES, with_vjp
from tests.support.implementations import on
from tests.support.meshes import by_rows, make_mesh, put, unsharded

pytestmark = [on("cpu"), pytest.mark.quick_compile, pytest.mark.usefixtures("four_devices")]

CASE = oracle.inputs((4, 24))


def pipelined(function, axes, in_specs, out_specs, **options):
    """The mapped axis is the stage, along mesh axis "a"; each stage splits its rows along "b"."""
    mesh = make_mesh(AxisType.Auto, AxisType.Auto)
    local = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    return jax.vmap(local, axes, spmd_axis_name="a")


def stages(norm, axes, **options):
    return pipelined(norm, axes, by_rows(P("b"))[:4], P("b"), **options)


def test_a_shared_beta_is_summed_over_the_stages(implementation):
    def norm(x, beta):
        return harness.ours(implementation)(x, x, None, beta)

    function = pipelined(norm, (0, None), (P("b"), P()), P("b"))
    gradient = jax.grad(lambda *arrays: function(*arrays).sum(), 1)
    dbeta = harness.run(implementation, gradient, oracle.inputs((2, 4, 8)).x, np.zeros(8, "f"))
    np.testing.assert_array_equal(dbeta, 8)


@MODES
@pytest.mark.slow
def test_every_choice_of_operands_mapped_over_stages(implementation, options):
    choices = [axes for axes in itertools.product([None, 0], repeat=4) if 0 in axes]

    def each(over_stages, norm):
        return lambda cases: [
            with_vjp(over_stages(norm, axes))(*case)
            for axes, case in zip(choices, cases, strict=True)
        ]

    cases = [forms.along_new_axes((*axes, 0), 2, CASE.x.shape) for axes in choices]
    kernels = harness.kernels_for(implementation, options.get("save", "inputs"))
    results = harness.run(
        implementation,
        each(stages, harness.ours(implementation, **options)),
        cases,
        kernels=kernels,
    )
    harness.assert_close(results, harness.jit(each(jax.vmap, harness.plain))(cases))


def scanned(norm):
    return lambda x, *rest: jax.lax.scan(lambda h, _: (norm(h, *rest), None), x, length=2)[0]


def learned_alpha(norm):
    return lambda x, gx, gamma, beta: norm(x, gx, gamma, beta, alpha=gamma[0])


def with_penalty(norm):
    def function(*arrays):
        y, dx, *_ = with_vjp(norm)(*arrays, jnp.cos(arrays[0]))
        return y + dx

    return function


@pytest.mark.parametrize(
    "inside",
    [jax.jit, jax.checkpoint, scanned, learned_alpha, lambda f: jax.vmap(f, (0, 0, None, None))],
    ids=["jit", "checkpoint", "scan", "learned alpha", "vmap"],
)
def test_other_transforms_inside_a_stage(implementation, inside):
    """JAX refuses some of these even for plain jnp. There we may raise too, but never be wrong."""
    axes = (0, None, None, None)
    arrays = forms.along_new_axes((*axes, 0), 2, CASE.x.shape)

    def pipeline(norm):
        return with_vjp(stages(inside(norm), axes))

    try:
        results = harness.run(implementation, pipeline(harness.ours(implementation)), *arrays)
    except (TypeError, ValueError):
        with pytest.raises((TypeError, ValueError), match=r"vary|V:"):
            jax.eval_shape(pipeline(harness.plain), *arrays)
    else:
        expected = harness.jit(with_vjp(jax.vmap(inside(harness.plain), axes)))(*arrays)
        harness.assert_close(results, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_second_derivatives_across_stages(implementation, check_vma):
    if check_vma and jax.__version_info__ < (0, 9):
        pytest.skip("JAX cannot batch the sum of a shared parameter's gradient")
    axes = (0, None, None, None)
    arrays = forms.along_new_axes((*axes, 0), 2, CASE.x.shape)
    function = with_vjp(
        stages(with_penalty(harness.ours(implementation)), axes, check_vma=check_vma)
    )
    expected = harness.jit(with_vjp(jax.vmap(with_penalty(harness.plain), axes)))(*arrays)
    harness.assert_close(harness.run(implementation, function, *arrays), expected)


@on("cpu", "xla")
def test_the_primitives_across_stages(implementation):
    def y(*arrays):
        return deep_norm_fwd(*arrays, alpha=oracle.ALPHA, implementation=implementation).y

    axes = (None, 0, None, None)
    arrays = forms.along_new_axes((*axes, 0), 2, CASE.x.shape)
    results = harness.run(implementation, with_vjp(stages(y, axes)), *arrays)
    harness.assert_close(results, harness.jit(with_vjp(jax.vmap(harness.plain, axes)))(*arrays))


def test_abstract_evaluation_refuses_operands_that_vary_differently():
    def unaligned(*arrays):
        operands = dict(zip(CASE._fields, arrays, strict=False))
        return primitives.bind(Operation.on(operands, FORWARD, Options(1.0)), operands)["y"]

    with pytest.raises(TypeError, match="must vary over the same shard_map axes"):
        jax.eval_shape(
            stages(jax.jit(unaligned), 0), *forms.along_new_axes((0,) * 5, 2, CASE.x.shape)[:4]
        )


REDUCED = {
    "activations": (*[P("a", None, reduced={"b"})] * 2, P(), P()),
    "everything": (*[P("a", None, reduced={"b"})] * 2, *[P(None, reduced={"b"})] * 2),
    "parameters": (P("a", None), P("a", None), *[P(None, reduced={"a"})] * 2),
}
gradients_of_reduced_arrays = pytest.mark.skipif(
    jax.__version_info__ < (0, 9), reason="JAX's own gradients of reduced arrays are wrong"
)


@pytest.fixture
def explicit():
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, AxisType.Explicit)):
        yield mesh


def replicated(array):
    return (jax.reshard if hasattr(jax, "reshard") else jax.sharding.reshard)(array, P())


@pytest.mark.parametrize("which", REDUCED)
@on("cpu", "xla")
def test_y_keeps_reduced_axes(implementation, explicit, which):
    arrays = put(explicit, CASE[:4], REDUCED[which])
    y = harness.run(implementation, harness.ours(implementation), *arrays, kernels=["fwd"])
    assert jax.typeof(y) == jax.typeof(arrays[0])
    harness.assert_close(y, harness.plain(*CASE[:4]))


@gradients_of_reduced_arrays
@pytest.mark.parametrize("which", REDUCED)
def test_gradients_of_reduced_arrays_are_unreduced(implementation, explicit, which):
    def gradients(*arrays):
        norm = harness.ours(implementation)
        y, *cotangents = with_vjp(lambda *a: replicated(norm(*a)))(*arrays, CASE.dy)
        for cotangent, spec in zip(cotangents, REDUCED[which], strict=True):
            assert jax.typeof(cotangent).sharding.spec.unreduced == spec.reduced
        return y, *map(replicated, cotangents)

    results = harness.run(implementation, gradients, *put(explicit, CASE[:4], REDUCED[which]))
    harness.assert_close(results, unsharded(CASE))


@gradients_of_reduced_arrays
@on("cpu", "xla")
def test_reduced_parameters_inside_shard_map(implementation, explicit):
    specs = (P("a"), P("a"), P(reduced={"a"}), P())
    local = jax.shard_map(harness.ours(implementation), in_specs=specs, out_specs=P("a"))
    arrays = put(explicit, CASE, (*specs, P("a")))
    results = harness.run(
        implementation, lambda *a: tuple(map(replicated, with_vjp(local)(*a))), *arrays
    )
    harness.assert_close(results, unsharded(CASE))


@pytest.mark.skipif(jax.__version_info__ >= (0, 9), reason="newer versions give the gradient")
def test_old_jax_refuses_gradients_of_reduced_arrays(explicit):
    x = put(explicit, [CASE.x], REDUCED["activations"][:1])[0]
    with pytest.raises(TypeError, match=r"Upgrade to jax 0\.9"):
        jax.vjp(lambda x: harness.ours(None)(x, x), x)


@pytest.mark.parametrize(
    ("shape", "spec", "arrays"),
    [
        ((1, 8, 16), P("one", "four"), {"alpha": ()}),
        ((1, 8, 16), P("one", "four"), forms.ADA_LN),
        ((8, 1, 16), P("four", "one"), forms.ADA_LN),
        ((8, 1, 16), P("four", "one"), forms.GATED),
        ((4, 1, 8, 16), P("four", "one"), forms.ADA_LN),
        pytest.param((1, 1, 16), P("one", None, "four"), forms.USUAL, marks=on("xla")),
        pytest.param((1, 16), P("one", "four"), forms.USUAL, marks=on("cpu", "xla", "gpu_jnp")),
    ],
    ids=str,
)
def test_an_explicit_mesh_may_split_an_axis_of_size_one(implementation, shape, spec, arrays):
    case, dy = forms.inputs(shape, arrays)
    kinds = (AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((1, 4), ("one", "four"), kinds, devices=jax.devices()[:4])):

        def split(array):  # Along each axis that it has in full.
            axes = zip(spec, array.shape, shape, strict=False) if array.ndim == len(shape) else ()
            return jax.device_put(array, P(*(a if n == full else None for a, n, full in axes)))

        results = harness.gradients(
            implementation, *jax.tree.map(split, (case, dy)), feature_ndim=1
        )
    oracle.assert_case_within(results, case, dy, feature_ndim=1)
