"""jax.export, lowering for other platforms, and the persistent compilation cache."""

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_deepnorm import export_checks
from tests.support import forms, harness, oracle
from tests.support.forms import row
from tests.support.harness import kernels_for, with_vjp

pytestmark = pytest.mark.quick_compile

CASE = oracle.inputs((3, 5, 24))


def exported(function, shapes=("b, t, d",) * 2 + ("d",) * 2, platforms=None):
    specs = export.symbolic_args_specs(CASE[:4], shapes)
    return export.export(jax.jit(function), platforms=platforms, disabled_checks=export_checks())(
        *specs
    )


@pytest.mark.parametrize(
    "form",
    [
        row("bare", also="xla"),
        row("output", also="cuda"),
        row("extras", also="gpu_jnp ascend"),
        row("extras pre-norm", also="xla cuda"),
        row("alone", also="xla ascend"),
        row("alone rms output"),
        row("adaLN", also="cuda gpu_jnp"),
        row("by-row"),
    ],
)
def test_symbolic_shapes(implementation, form):
    case, symbols = form.inputs((8, 12, 24))[0], {8: "b", 12: "t", 24: "d"}
    shapes = {n: ",".join(str(symbols.get(s, s)) for s in a.shape) for n, a in case.items()}
    (specs,) = export.symbolic_args_specs([case], [shapes])
    function = jax.jit(harness.ours(implementation, **form.options))
    blob = export.export(function, disabled_checks=export_checks())(**specs).serialize(1)

    case, dy = form.inputs((7, 3, 33))
    dy, kernels = forms.cotangents(dy, **form.options), kernels_for(implementation, **form.options)
    loaded = harness.with_gradients(export.deserialize(blob).call)
    results = harness.run(implementation, loaded, case, dy, kernels=kernels)
    oracle.assert_case_within(results, case, dy, harness.bounds(implementation), **form.options)


def test_export_needs_our_checks():
    with pytest.raises(ValueError, match=r"cpu_fwd.*disabled_checks=jax_deepnorm\.export_checks"):
        export.export(jax.jit(harness.ours(None)))(*CASE[:4])


@pytest.mark.parametrize("platform", ["tpu", "rocm", "cuda", "npu", "ascend"])
def test_other_platforms_default_to_the_formulas(platform):
    traced = jax.jit(with_vjp(harness.ours(None))).trace(*CASE)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "custom_call" not in text and "stablehlo.rsqrt" in text


def test_a_named_backend_refuses_other_platforms():
    with pytest.raises(ValueError, match="needs the platform cpu, not tpu"):
        exported(harness.ours("cpu"), platforms=["cpu", "tpu"])


def test_symbolic_and_sharded_needs_the_formulas():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    shape, sharding = export.symbolic_shape("4*b, 24"), NamedSharding(mesh, P("data"))
    x = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)
    with pytest.raises(ValueError, match="cannot partition a custom call with a symbolic shape"):
        export.export(jax.jit(harness.ours("cpu")), disabled_checks=export_checks())(x, x)
    artifact = export.export(jax.jit(harness.ours(None)))(x, x)
    case = oracle.inputs((8, 24))
    y = artifact.call(*jax.device_put(case[:2], sharding))
    harness.assert_close(y, harness.plain(case.x, case.gx, np.ones(24, "f"), 0))


def test_a_sharded_export_keeps_the_kernels():
    mesh, case = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), oracle.inputs((8, 4, 24))
    specs = (P("data"), P("data"), P(), P(), P("data"))
    arrays = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(case, specs, strict=True)]
    function = jax.jit(with_vjp(harness.ours(None)))
    blob = export.export(function, disabled_checks=export_checks())(*arrays).serialize()
    compiled = harness.compile_with("cpu", export.deserialize(blob).call, *arrays)
    assert "all-gather" not in compiled.as_text()
    harness.assert_close(compiled(*arrays), with_vjp(harness.plain)(*case))


@pytest.mark.slow
def test_several_platforms_with_a_vjp_in_a_new_process(tmp_path):
    artifact = exported(harness.ours(None), platforms=["tpu", "cpu", "cuda", "rocm"])
    (tmp_path / "artifact").write_bytes(artifact.serialize(vjp_order=1))
    script = """
        import pathlib, sys, jax
        import jax_deepnorm  # This alone must register the handlers.
        from tests.support import harness, oracle
        artifact = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        case = oracle.inputs((2, 7, 40))
        results = harness.run("cpu", harness.with_vjp(artifact.call), *case)
        harness.assert_close(results, harness.with_vjp(harness.plain)(*case))
    """
    harness.python(script, tmp_path / "artifact")


@pytest.mark.slow
def test_a_second_process_hits_the_compilation_cache(tmp_path):
    script = """
        import jax
        from jax.sharding import NamedSharding, PartitionSpec
        from tests.support import harness, oracle
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
        case = oracle.inputs((8, 24))
        arrays = jax.device_put(case, NamedSharding(mesh, PartitionSpec("data")))
        events.clear()
        results = harness.run("cpu", harness.both_primitives("cpu"), *arrays)
        print([event.split("/")[-1] for event in events if "/cache_" in event])
        oracle.assert_within(results, oracle.solve(case, oracle.ALPHA))
    """
    environment = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_NUM_CPU_DEVICES": 2,
    }
    assert "['cache_misses']" in harness.python(script, **environment)
    assert "['cache_hits']" in harness.python(script, **environment)
