"""Installs as a new user would, into a new environment outside the checkout."""

import os
import platform
import shutil
import sys
import sysconfig

import pytest

from jax_deepnorm._ffi.modules import REBUILD
from tests.project.test_docs import BLOCKS
from tests.support import conda, processor
from tests.support.builds import ROOT, STRICT, check, require

pytestmark = pytest.mark.release

GRADIENT = """
import importlib.metadata, importlib.resources, jax, jax.numpy as jnp, jax_deepnorm
assert importlib.resources.files(jax_deepnorm).joinpath("py.typed").is_file()
assert jax_deepnorm.__version__ == importlib.metadata.version("jax_deepnorm")
first = lambda gx: jax_deepnorm.deep_norm(jnp.arange(4.0), gx, alpha=2, epsilon=0)[0]
compiled = jax.jit(jax.grad(first)).lower(jnp.zeros(4)).compile()
expected = jnp.array([0.134164, -0.178885, -0.044721, 0.089443])
assert jnp.allclose(compiled(jnp.zeros(4)), expected, atol=1e-6)
print("native" if "jax_deepnorm_cpu_bwd" in compiled.as_text() else "jnp", jax_deepnorm.__file__)
"""


class Environment:
    def __init__(self, directory, python=sys.executable):
        check(python, "-m", "venv", directory / "venv")
        self.directory, self.python = directory, directory / "venv/bin/python"

    def pip(self, *arguments, **variables):
        check(self.python, "-m", "pip", *arguments, cwd=self.directory, env=os.environ | variables)

    def install(self, *arguments, **variables):
        self.pip("uninstall", "--yes", "jax_deepnorm")
        self.pip("install", "--no-compile", *arguments, **variables)

    def gradient(self, cwd=None):
        return check(self.python, "-c", GRADIENT, cwd=cwd or self.directory)

    def assert_native(self):
        assert self.gradient().stdout.startswith(f"native {self.directory}/venv/")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("user"))


# The tests' own environment has the kernels as users build them. Here, optimising only takes time.
UNOPTIMISED = ("-C", "cmake.build-type=None", "-C", "cmake.define.TARGETS_X86_64=OFF")
CUDA = ("-C", "cmake.define.JAX_DEEPNORM_CUDA=ON")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdist")
    check(sys.executable, "-m", "build", "--sdist", "--outdir", directory, ROOT)
    return next(directory.glob("*.tar.gz"))


@pytest.fixture
def no_compiler(tmp_path):
    """Variables that hide every compiler, linker and build tool."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(require("git"))
    return {"PATH": str(tmp_path / "bin"), "CXX": "", "CMAKE_CXX_COMPILER_LAUNCHER": ""}


def test_from_an_sdist(environment, sdist):
    environment.install(sdist, *UNOPTIMISED)
    environment.assert_native()
    # In the repository's root the checkout shadows the package, and must still find the kernels.
    assert environment.gradient(cwd=ROOT).stdout.startswith(f"native {ROOT}/jax_deepnorm/")


def test_from_git_with_no_compiler(environment, no_compiler):
    environment.install(f"git+file://{ROOT}", *UNOPTIMISED, **no_compiler)
    environment.assert_native()


def test_a_manylinux_wheel_from_an_sdist_with_no_compiler(
    environment, sdist, no_compiler, tmp_path
):
    environment.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, sdist, *STRICT, **no_compiler)
    repair = "repair", "--only-plat", "--plat", f"manylinux_2_28_{platform.machine()}"
    with_patchelf = os.environ | {"PATH": sysconfig.get_path("scripts")}
    wheel = next(tmp_path.glob("*.whl"))
    check(require("auditwheel"), *repair, wheel, cwd=tmp_path, env=with_patchelf)
    wheel = next(tmp_path.glob("wheelhouse/*manylinux_2_28*.whl"))
    environment.install(wheel, "flax", "pytest", "hypothesis", "filelock")
    environment.assert_native()
    on_the_kernels = os.environ | {"JAX_DEEPNORM_IMPLEMENTATION": "cpu"}
    check(environment.python, "-c", BLOCKS["README.md 0"], cwd=tmp_path, env=on_the_kernels)

    report = check(environment.python, "-m", "jax_deepnorm", cwd=tmp_path).stdout
    assert f" {processor.runnable()[0]} kernels" in report
    tests = "--implementation=cpu", "tests/numerics", "tests/backends/test_sweeps.py"
    for name in processor.runnable():
        forced = os.environ | {"JAX_DEEPNORM_CPU_ISA": name}
        check(environment.python, "-m", "pytest", *tests, cwd=ROOT, env=forced)


@pytest.mark.parametrize("flags", ["-ffast-math", "-Ofast -funsafe-math-optimizations"])
def test_flags_for_fast_math_are_undone(environment, flags):
    unoptimised = "-C", "cmake.define.CMAKE_CXX_FLAGS_RELEASE=", *UNOPTIMISED[2:]
    environment.install(ROOT, *unoptimised, CXXFLAGS=flags, LDFLAGS=flags)
    script = """if True:
        import numpy as np, jax_deepnorm
        y = jax_deepnorm.rms_norm(np.float32([1e30, 0]), implementation="cpu")
        assert np.isnan(y).all() and np.float32(1e-30) * np.float32(1e-10) > 0
    """
    check(environment.python, "-c", script, cwd=environment.directory)


def test_a_python_for_which_the_oldest_jaxlib_has_no_wheel(tmp_path):
    python = conda.create(tmp_path / "python", "python=3.15") / "bin/python"
    environment = Environment(tmp_path, python)
    environment.install(ROOT, *UNOPTIMISED)
    environment.assert_native()


def test_a_free_threaded_python_stays_so(tmp_path):
    python = conda.create(tmp_path / "python", "python-freethreading=3.14") / "bin/python"
    environment = Environment(tmp_path, python)
    environment.install(ROOT, *UNOPTIMISED)
    environment.assert_native()
    script = """if True:
        import concurrent.futures, sys, numpy as np
        from jax_deepnorm import backends, layer_norm

        def norm(seed):
            assert any(each.available for each in backends() if each.name == "cpu")
            x = np.random.default_rng(seed % 8).normal(size=(300, 512)).astype(np.float32)
            return np.asarray(layer_norm(x, implementation="cpu")).tobytes()

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(norm, range(200))) == list(map(norm, range(8))) * 25
        assert not sys._is_gil_enabled()
    """
    check(environment.python, "-c", script, cwd=tmp_path)


def test_the_cure_for_refused_handlers_builds_against_the_installed_jaxlib(environment):
    script = """if True:
        from jax_deepnorm._ffi import modules as e
        print(e.NATIVE.load().ffi_version == e._jaxlib_ffi_version())
    """
    if not list(environment.directory.glob("venv/lib/*/site-packages/_jax_deepnorm_native*")):
        environment.install(ROOT, *UNOPTIMISED)
    assert check(environment.python, "-c", script, cwd=ROOT).stdout == "False\n"
    path = f"{environment.python.parent}:{os.environ['PATH']}"
    command = f"{REBUILD} {' '.join(UNOPTIMISED)}"
    check("sh", "-c", command, cwd=ROOT, env=os.environ | {"PATH": path})
    assert check(environment.python, "-c", script, cwd=ROOT).stdout == "True\n"
    environment.assert_native()


def test_the_jnp_formulas_alone(environment):
    environment.install(ROOT, "-C", "wheel.cmake=false", CC="false", CXX="false")
    done = environment.gradient()
    assert done.stdout.startswith("jnp ")
    assert done.stderr.count("RuntimeWarning") == 1 and "reinstall jax_deepnorm" in done.stderr


def test_from_a_wheel_with_cuda_built_by_pip_alone(environment, tmp_path):
    """Whatever nvcc is on PATH would fail. One architecture shows as much as all of them."""
    (tmp_path / "nvcc").symlink_to(shutil.which("false"))
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDAARCHS": "120-real"}
    arguments = "--no-deps", "--wheel-dir", tmp_path, ROOT, *UNOPTIMISED
    environment.pip("wheel", *arguments, JAX_DEEPNORM_CUDA="ON", **variables)
    environment.install(*tmp_path.glob("*.whl"))
    environment.assert_native()
    script = "import _jax_deepnorm_cuda as module; print(module.architectures, *module.cuda)"
    assert check(environment.python, "-c", script).stdout.startswith("120-real fwd_block ")


def test_the_default_cuda_build_has_every_card_and_no_spill(environment):
    require("nvcc")
    environment.install(ROOT, *CUDA, *UNOPTIMISED, "-C", "cmake.define.JAX_DEEPNORM_WERROR=ON")
    script = "import _jax_deepnorm_cuda as module; print(module.architectures)"
    built = check(environment.python, "-c", script).stdout
    assert built == "sm_75 sm_80 sm_90 sm_100 sm_120 and PTX\n"


def test_cuda_without_nvcc_fails_clearly(environment):
    with pytest.raises(AssertionError, match="no working nvcc was found"):
        environment.install(ROOT, *CUDA, CUDACXX=shutil.which("false"))
