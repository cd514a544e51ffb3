"""The GPU formulas' sums over rows, at sizes where they are taken in runs."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_deepnorm._backends.xla.gpu import runs
from tests.support import forms, harness, meshes, oracle
from tests.support.harness import with_vjp
from tests.support.implementations import on
from tests.support.oracle import BF16, F32

pytestmark = [pytest.mark.gpu_formulas, on("gpu_jnp")]


@pytest.fixture
def used(monkeypatch):
    """The runs that sums are taken in, while the test lowers its function."""
    seen, total = set(), runs.Runs.total
    monkeypatch.setattr(runs.Runs, "total", lambda self, *a: seen.add(self) or total(self, *a))
    return seen


@pytest.mark.parametrize(
    ("rows", "devices", "expected"),
    [
        ((4, 1024), 1, ((64, 64), 1)),
        ((8, 197), 1, ((8, 197), 1)),
        ((4093,), 1, ((65, 63), 1, 2)),
        ((32, 577), 1, ((577, 32), 1)),  # XLA would pad these.
        ((16, 1024), 1, None),
        ((63,), 1, None),
        ((32, 1024), 8, ((32, 16, 64), 2)),
        ((256, 128), 8, ((8, 32, 128), 1)),
        ((64, 128), 8, ((64, 1, 128), 2)),
        ((4, 512, 16), 8, ((4, 8, 64, 16), 2)),  # Heads may be split, so no run crosses them.
        ((128, 1024), 8, None),
    ],
    ids=str,
)
def test_the_choice(rows, devices, expected):
    stream = jax.core.ShapedArray((*rows, 8), F32)
    chosen = runs.choose(stream, tuple(range(len(rows))), devices)
    assert chosen == (expected and runs.Runs(*expected))


@pytest.mark.parametrize(
    ("rows", "dtypes", "arrays", "options"),
    [
        ((4, 48), (F32, F32), {}, {}),
        ((131,), (BF16, BF16), {}, {}),
        ((131,), (F32, F32), {"branch_bias": "G"}, forms.RMS),
        ((2, 67), (BF16, BF16), {}, forms.PRE_NORM),
        ((2, 64), (F32, BF16), {}, forms.SUM),
        ((2, 64), (BF16, BF16), forms.FUSED, {}),
        ((3, 64), (F32, F32), forms.GATED, {"save": "output"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_accuracy(implementation, used, rows, dtypes, arrays, options):
    case, dy = forms.inputs((*rows, 40), arrays, *dtypes)
    harness.check(implementation, case, forms.cotangents(dy, **options), **options)
    assert used


@pytest.mark.parametrize("rows", [96, 67])
def test_each_example_keeps_its_own_sums(implementation, used, rows):
    def transform(norm):
        return jax.vmap(with_vjp(norm), (0, 0, None, None, 0))

    harness.matches_plain(implementation, transform, *oracle.inputs((3, rows, 40)))
    assert used


def test_a_symbolic_batch(implementation):
    case, function = oracle.inputs((3, 64, 40)), with_vjp(harness.ours(implementation))
    batch = jax.export.symbolic_shape("b")
    shapes = [jax.ShapeDtypeStruct(batch + a.shape[1:], a.dtype) if a.ndim > 1 else a for a in case]
    exported = jax.export.export(jax.jit(function))(*shapes)
    harness.assert_close(exported.call(*case), meshes.unsharded(case))


@pytest.mark.usefixtures("four_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        ((4, 256), P(meshes.BOTH_AXES)),
        ((4, 256), P(None, meshes.BOTH_AXES)),
        ((256, 4), P("a", "b")),
        ((8, 40), P(meshes.BOTH_AXES)),
        ((8, 67), P("a")),
    ],
    ids=str,
)
@pytest.mark.quick_compile
@pytest.mark.slow
def test_runs_stay_on_their_devices(implementation, used, kind, rows, spec):
    case, mesh = oracle.inputs((*rows, 40)), meshes.make_mesh(kind, kind)
    arrays = meshes.put(mesh, case, meshes.by_rows(spec))
    function = with_vjp(harness.ours(implementation))
    with jax.set_mesh(mesh):
        compiled = harness.compile_with(implementation, function, *arrays)
    assert used
    meshes.assert_only_parameter_sums(compiled, 40)
    harness.assert_close(compiled(*arrays), meshes.unsharded(case))


def test_an_explicit_mesh_of_one_device(implementation, used):
    case = oracle.inputs((3, 64, 40))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("a",), axis_types=(AxisType.Explicit,))
    arrays = meshes.put(mesh, case, meshes.by_rows(P(None, "a")))
    with jax.set_mesh(mesh):
        results = harness.run(implementation, with_vjp(harness.ours(implementation)), *arrays)
    assert used
    harness.assert_close(results, meshes.unsharded(case))
