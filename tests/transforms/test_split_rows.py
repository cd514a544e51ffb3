"""Tensor parallelism: where a type says that the features are sharded, no row is gathered."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import forms, harness, oracle
from tests.support.forms import FUSED, GATED, PRE_NORM, SUM, USUAL
from tests.support.harness import mapped, with_gradients
from tests.support.meshes import collectives, make_mesh

pytestmark = [pytest.mark.quick_compile, pytest.mark.usefixtures("four_devices")]

SHAPE, SPEC = (4, 6, 512), P("a", None, "b")
ROWS = 12  # On each device.


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit, AxisType.Explicit)):
        yield mesh


def placed(mesh, arrays, spec=SPEC, shape=SHAPE):
    """Activations and vectors are split with x; the rest is on every device."""
    specs = {shape: spec, shape[-1:]: P(spec[-1])}
    return jax.tree.map(
        lambda a: jax.device_put(a, NamedSharding(mesh, specs.get(a.shape, P()))), arrays
    )


def most_moved(compiled):
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(types for types, _ in collectives(compiled)))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({}, {}),
        (USUAL, {"save": "output"}),
        (FUSED, SUM | {"forward_mode": True}),
        ({}, PRE_NORM | {"zero_centered_gamma": True}),
    ],
    ids=["bare", "usual", "fused", "pre-norm"],
)
def test_the_default_communicates_as_little_as_jnp(mesh, kind, options):
    (case, dy), spec = forms.inputs(SHAPE, kind), P(None, None, ("a", "b"))
    dy, formula = forms.cotangents(dy, **options), options.keys() & oracle.FORMULA
    args = placed(mesh, (case, dy), spec)
    compiled = harness.compile_with("xla", with_gradients(harness.ours(None, **options)), *args)
    plain = with_gradients(functools.partial(harness.plain, **{n: options[n] for n in formula}))
    assert {kind for _, kind in collectives(compiled)} == {"all-reduce"}
    assert len(collectives(compiled)) <= len(collectives(jax.jit(plain).lower(*args).compile()))
    assert most_moved(compiled) == 2 * ROWS
    results = compiled(*args)
    for name, result in results.items():
        assert jax.typeof(result) == jax.typeof(args[0][name[1:] or "x"])
    oracle.assert_case_within(jax.device_get(results), case, dy, **options)


def test_a_gate_a_scalar_alpha_and_operands_that_are_split_otherwise(mesh):
    case, dy = forms.inputs(SHAPE, GATED)
    sharded, dy = placed(mesh, (case, dy))
    arrays = case | {"x": sharded["x"], "gx": jax.device_put(case["gx"], P("a"))}
    results = harness.run("xla", with_gradients(harness.ours(None)), arrays, dy)
    oracle.assert_case_within(jax.device_get(results), case, np.asarray(dy))


def test_both_primitives_over_two_feature_axes(mesh):
    case = oracle.inputs(SHAPE, features=SHAPE[1:])
    arrays = placed(mesh, case, P(None, "a", "b"))
    compiled = harness.compile_with("xla", harness.both_primitives(None), *arrays)
    oracle.assert_within(compiled(*arrays), oracle.solve(case, oracle.ALPHA))
    assert most_moved(compiled) <= math.prod(SHAPE[1:])  # dgamma is returned in parts.


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.slow
def test_per_token_and_second_derivatives(mesh, forward_mode):
    case, dy = forms.inputs(SHAPE, USUAL)
    axes = {name: 0 if array.ndim > 1 else None for name, array in case.items()}

    def transform(norm):
        def penalty(case, dy):
            found = with_gradients(mapped(mapped(norm, axes), axes))(case, dy)
            return sum((array**2).sum() for array in found.values())

        return lambda case, dy: with_gradients(lambda **case: penalty(case, dy))(case, 1.0)

    args = placed(mesh, (case, dy))
    function = transform(harness.ours(None, forward_mode=forward_mode))
    compiled = harness.compile_with("xla", function, *args)
    harness.assert_close(compiled(*args), harness.jit(transform(harness.plain))(case, dy))
    assert most_moved(compiled) <= SHAPE[-1]


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("spec", [P("a", None, "b"), P("a", "b")], ids=str)
def test_per_example_gradients_of_parameters_that_are_on_no_mesh(spec, forward_mode):
    case, dy = forms.inputs(SHAPE, USUAL)
    axes = {name: 0 if array.ndim > 1 else None for name, array in case.items()}
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    x, gx, sharded_dy = placed(mesh, (case["x"], case["gx"], dy), spec)

    def transform(norm):
        return jax.jit(jax.vmap(with_gradients(mapped(norm, axes)), (axes, 0)))

    ours = transform(harness.ours(None, forward_mode=forward_mode))
    results = ours(case | {"x": x, "gx": gx}, sharded_dy)
    harness.assert_close(results, transform(harness.plain)(case, dy))


def test_jvp(mesh):
    case, _ = forms.inputs(SHAPE)
    key = {"dropout_key": case.pop("dropout_key")}

    def transform(norm):
        return lambda case: jax.jvp(lambda moved: norm(**moved, **key), [case], [case])

    function, arrays = transform(harness.ours(None, forward_mode=True)), placed(mesh, case)
    compiled = harness.compile_with("xla", function, arrays)
    harness.assert_close(compiled(arrays), harness.jit(transform(harness.plain))(case))
    assert most_moved(compiled) == ROWS


def test_a_mesh_axis_of_one_device_keeps_the_kernels():
    mesh = jax.make_mesh((4, 1), ("a", "b"), (AxisType.Explicit,) * 2)
    case, dy = forms.inputs(SHAPE, USUAL)
    with jax.set_mesh(mesh):
        results = harness.run("cpu", with_gradients(harness.ours(None)), *placed(mesh, (case, dy)))
    oracle.assert_case_within(jax.device_get(results), case, dy)


def test_on_an_auto_mesh_naming_xla_is_the_cure():
    case, dy = forms.inputs(SHAPE, USUAL)
    args = placed(make_mesh(AxisType.Auto, AxisType.Auto), (case, dy))
    kernels, cured = (
        most_moved(harness.compile_with(ran, with_gradients(harness.ours(name)), *args))
        for name, ran in [(None, "cpu"), ("xla", "xla")]
    )
    assert cured <= SHAPE[-1] < kernels
