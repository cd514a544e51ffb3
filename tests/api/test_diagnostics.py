"""`python -m jax_deepnorm`, and extensions that are missing or do not match jaxlib."""

import os
import re
import signal
import subprocess
import sys

import jax
import pytest

from jax_deepnorm._ffi import modules
from tests.support import harness, stand_ins
from tests.support.builds import ROOT


@pytest.mark.slow
def test_the_report(cann):
    output = harness.python("-m", "jax_deepnorm")
    assert f"jax {jax.__version__}, jaxlib" in output
    verdicts = dict(re.findall(r"^(\w+) +(ok|unavailable) ", output, re.MULTILINE))
    assert verdicts == {"xla": "ok", "cpu": "ok", "cuda": "unavailable", "ascend": "ok"}


@pytest.mark.parametrize(
    ("variable", "value", "line"),
    [
        ("IMPLEMENTATION", "cpu", "default ok"),
        ("IMPLEMENTATION", "fast", "default FAILED +JAX_DEEPNORM_IMPLEMENTATION must be one of"),
        ("IMPLEMENTATION", "cuda", "default FAILED .* needs the platform cuda"),
        ("CPU_ISA", "avx9", "cpu +FAILED +JAX_DEEPNORM_CPU_ISA must be .* got 'avx9'"),
        ("ASCEND_DEVICE", "one", "ascend +FAILED +JAX_DEEPNORM_ASCEND_DEVICE must be"),
    ],
)
@pytest.mark.slow
def test_the_report_fails_on_a_bad_setting(variable, value, line):
    setting = {f"JAX_DEEPNORM_{variable}": value}
    output = harness.python("-m", "jax_deepnorm", returncode="FAILED" in line, **setting)
    assert re.search(line, output)


def with_extension(tmp_path, source):
    (tmp_path / "_jax_deepnorm_native.py").write_text(source)
    return {"PYTHONPATH": tmp_path}


def posing(handler, ffi_version):
    return (
        f"import ctypes, jax; library = ctypes.CDLL('{stand_ins.platforms_path()}')\n"
        f"cpu = dict.fromkeys(['fwd_block', 'bwd_block'], jax.ffi.pycapsule(library.{handler}))\n"
        f"ffi_version, ascend_offload, cpu_instruction_set = {ffi_version}, {{}}, lambda: 'bad'\n"
        "def ascend_offload_device(): raise RuntimeError('no card')\n"
    )


@pytest.mark.slow
def test_the_report_fails_if_a_backend_is_wrong(tmp_path):
    environment = with_extension(tmp_path, posing("dropped", (0, 2)))
    output = harness.python("-m", "jax_deepnorm", returncode=1, **environment)
    assert re.search("cpu +FAILED +mean has a relative error", output)


@pytest.mark.parametrize("fault", ["missing", "mismatched"])
@pytest.mark.slow
def test_a_bad_extension_gives_one_warning_and_the_formulas(tmp_path, fault):
    source = (
        "raise ImportError('gone')" if fault == "missing" else posing("from_the_future", (0, 999))
    )
    script = """
        import warnings
        warnings.simplefilter("always")
        from tests.support import harness, oracle
        for shape in [(3, 32), (4, 32)]:
            case = oracle.inputs(shape)
            results = harness.run("xla", harness.both_primitives(None), *case)
            oracle.assert_within(results, oracle.solve(case, oracle.ALPHA))
        try:
            harness.solve("cpu", case)
        except RuntimeError as error:
            print("raised", error)
    """
    warning, error = harness.python(script, **with_extension(tmp_path, source)).split("raised")
    assert warning.count("RuntimeWarning: jax_deepnorm") == 1
    cure = "reinstall jax_deepnorm" if fault == "missing" else modules.REBUILD
    assert cure in warning and cure in error


@pytest.mark.slow
def test_an_untested_jaxlib_gets_the_kernels_at_first_use(tmp_path):
    script = """
        import pathlib, sys, jax
        header = pathlib.Path(sys.argv[1], "xla/ffi/api/c_api.h")
        header.parent.mkdir(parents=True)
        header.write_text("#define XLA_FFI_API_MAJOR 0\\n#define XLA_FFI_API_MINOR 99")
        jax.ffi.include_dir = lambda: sys.argv[1]
        from jax_deepnorm._ffi import modules
        from tests.support import harness, oracle
        assert modules.register.cache_info().currsize == 0
        case = oracle.inputs((3, 32))
        results = harness.run("cpu", harness.both_primitives(None), *case)
        oracle.assert_within(results, oracle.solve(case, oracle.ALPHA))
    """
    harness.python(script, tmp_path)


@pytest.mark.slow
def test_the_report_names_a_platform_that_is_missing():
    output = harness.python("-m", "jax_deepnorm", returncode=1, JAX_PLATFORMS="cuda")
    assert "JAX cannot start with JAX_PLATFORMS=cuda" in output and "Traceback" not in output


@pytest.mark.slow
def test_the_report_ends_quietly_when_nobody_reads_it():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jax_deepnorm"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, text=True)
    os.close(writer)
    assert done.returncode == -signal.SIGPIPE and "BrokenPipe" not in done.stderr
