"""Lowering for a plugin's platform, and the probe that decides whether to trust the plugin."""

import jax
import pytest

from tests.support import harness, oracle, stand_ins


@pytest.mark.parametrize("platform", ["npu", "ascend"])
def test_without_a_live_plugin_the_named_call_is_emitted_unprobed(platform):
    traced = jax.jit(harness.with_vjp(harness.ours("ascend"))).trace(*oracle.inputs((4, 8)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert harness.targets(text) == {"ascend_fwd_block", "ascend_bwd_block"}


# A CPU device poses as the plugin's, and the plugin treats our handlers in one of three ways.
LIVE_PLUGIN = """
    import ctypes, sys, warnings, jax
    behaviour, library = sys.argv[1], ctypes.CDLL(sys.argv[2])
    real_register = jax.ffi.register_ffi_target

    def register(name, capsule, platform):
        if platform == "npu" and behaviour == "refuses":
            raise NotImplementedError("no custom calls here")
        if platform == "npu":
            symbol = name.replace("jax_deepnorm_ascend", "resident")
            symbol = "dropped" if behaviour == "drops" else symbol
            real_register(name, jax.ffi.pycapsule(getattr(library, symbol)), platform="cpu")

    real_devices = jax.local_devices
    jax.ffi.register_ffi_target = register
    jax.local_devices = lambda backend: real_devices(backend=backend.replace("npu", "cpu"))

    import os
    from tests.support import harness, oracle, stand_ins
    cann = stand_ins.FakeCann(os.environ["ASCEND_HOME_PATH"])
    warnings.simplefilter("always")
    calls = [(None, 4, "layer"), (None, 5, "layer"), (None, 2**28, "layer"), (None, 6, "rms")]
    for name, rows, norm in [*calls, ("ascend", 4, "layer")]:
        x = jax.ShapeDtypeStruct((rows, 8), "float32")
        traced = jax.jit(harness.ours(name, norm=norm)).trace(x, x)
        try:
            print(name, rows, harness.targets(traced.lower(lowering_platforms=("npu",)).as_text()))
        except RuntimeError as error:
            print(name, "raised", error)
    probes = map(cann.count, ["aclnnDeepNormGrad", "aclnnRmsNormGrad"])
    print("probes", *probes, repr(cann.violations()))
"""


@pytest.mark.slow
def test_a_working_plugin_is_probed_once_and_becomes_the_default(cann):
    assert harness.python(LIVE_PLUGIN, "works", stand_ins.platforms_path()).splitlines() == [
        "None 4 {'ascend_fwd_block'}",
        "None 5 {'ascend_fwd_block'}",
        f"None {2**28} set()",  # Beyond the operator's limits.
        "None 6 {'ascend_fwd_block'}",
        "ascend 4 {'ascend_fwd_block'}",
        "probes 1 1 ''",
    ]


@pytest.mark.parametrize(
    ("behaviour", "cause"), [("drops", "mean has a relative error"), ("refuses", "no custom calls")]
)
@pytest.mark.slow
def test_a_broken_plugin_gets_the_formulas_and_one_warning_for_each_norm(cann, behaviour, cause):
    output = harness.python(LIVE_PLUGIN, behaviour, stand_ins.platforms_path())
    assert output.count("RuntimeWarning: jax_deepnorm is using its slower jnp lowering") == 2
    assert "None 4 set()" in output and "None 5 set()" in output
    assert cause in output.split("ascend raised")[1]


@pytest.mark.slow
def test_a_pair_that_fails_its_probe_leaves_the_other_the_default(cann):
    path = stand_ins.platforms_path()
    output = harness.python(LIVE_PLUGIN, "works", path, FAKE_CANN_UNWRITTEN="rrms")
    assert output.count("RuntimeWarning") == 1 and "the rms norm's custom calls" in output
    assert "None 6 set()" in output and "ascend 4 {'ascend_fwd_block'}" in output
    assert "None 5 {'ascend_fwd_block'}" in output


@pytest.mark.slow
def test_a_plugin_from_the_environment_is_said_to_get_no_handlers(cann):
    script = """
        import os, jax, jax_deepnorm
        jax.devices()  # Before JAX can try to load the plugins below.
        real_devices = jax.local_devices
        jax.local_devices = lambda backend: real_devices(backend=backend.replace("npu", "cpu"))
        from jax_deepnorm._backends.ascend import probe
        probe._failure = lambda backend, platform, norm: "not found" * (platform == "npu")
        os.environ["PJRT_NAMES_AND_LIBRARY_PATHS"] = "other:/a.so,npu:/b.so"
        print(jax_deepnorm.backends()[3].details)
    """
    assert "only listed in PJRT_NAMES_AND_LIBRARY_PATHS" in harness.python(script)
