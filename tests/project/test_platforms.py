"""The other platforms that jaxlib ships for, as far as Linux on x86-64 can show them."""

import os
import platform
import struct
import sys
import zipfile

import pytest

from tests.backends.test_native_builds import check_cpu
from tests.support import conda, processor
from tests.support.builds import ROOT, STRICT, build, check, require

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build"),
]

TEST_PACKAGES = "jax", "pytest", "hypothesis", "filelock", "colorama"
PYTEST = "-m", "pytest", "--implementation=cpu", "-o", "cache_dir=build/tests/foreign_cache"


def pip(*arguments, python=sys.executable, **variables):
    check(python, "-m", "pip", *arguments, env=os.environ | variables)


def cross_compiled(target, directory, python=sys.executable, **settings):
    """The module, from pip's own build with no tool on PATH. Its name is still that of Linux's."""
    options = (f"-Ccmake.define.{name}={value}" for name, value in settings.items())
    arguments = "wheel", "--no-deps", "--wheel-dir", directory, ROOT, *STRICT, *options
    hidden = {"PATH": str(directory), "CMAKE_CXX_COMPILER_LAUNCHER": ""}
    pip(*arguments, python=python, JAX_DEEPNORM_ZIG_TARGET=target, **hidden)
    with zipfile.ZipFile(*directory.glob("*.whl")) as wheel:
        (name,) = (name for name in wheel.namelist() if name.startswith("_jax_deepnorm_native"))
        return wheel.read(name)


def install_for(version, platforms, packages):
    foreign = *(f"--platform={name}" for name in platforms), f"--python-version={version}"
    options = "--no-compile", "--only-binary=:all:"
    pip("install", *foreign, *options, "--target", packages, *TEST_PACKAGES)


def test_macos_compiles_and_links(tmp_path):
    settings = {"CMAKE_SYSTEM_NAME": "Darwin", "CMAKE_INSTALL_NAME_TOOL": "unused"}
    settings["CMAKE_OSX_ARCHITECTURES"] = "arm64"  # CMake adds this on a Mac.
    module = cross_compiled("aarch64-macos.11.0", tmp_path, **settings)
    mach_o, arm64 = 0xFEEDFACF, 0x0100000C
    assert struct.unpack_from("<II", module) == (mach_o, arm64)
    assert b"PyInit__jax_deepnorm_native" in module and b"ascend_offload" not in module


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """A directory with aarch64's Python and libraries, and the command that runs its programs."""
    packages = "python=3.13", "libstdcxx", "sysroot_linux-aarch64"
    prefix = conda.create(
        tmp_path_factory.mktemp("arm") / "env", *packages, platform="linux-aarch64"
    )
    sysroot = prefix / "aarch64-conda-linux-gnu/sysroot"
    return prefix, (require("qemu-aarch64"), "-L", sysroot, "-E", f"LD_LIBRARY_PATH={prefix}/lib")


def test_aarch64_kernels_under_qemu(arm):
    check_cpu(*arm[1], build("aarch64", "driver") / "driver", isa="baseline")


def test_aarch64_jaxlib_under_qemu(arm, tmp_path):
    prefix, qemu = arm
    packages = prefix / "lib/python3.13/site-packages"
    platforms = [f"manylinux{name}_aarch64" for name in ("2014", "_2_27", "_2_28")]
    install_for("3.13", platforms, packages)
    host = conda.create(tmp_path / "host", "python=3.13", "pip") / "bin/python"
    module = cross_compiled("aarch64-linux-gnu.2.27", tmp_path, python=host)
    (packages / "_jax_deepnorm_native.so").write_bytes(module)

    python = *qemu, prefix / "bin/python3.13"
    report = check(*python, "-m", "jax_deepnorm", cwd=ROOT).stdout
    assert "Linux aarch64" in report and "cpu     ok           baseline kernels" in report
    cases = "tests/numerics/test_accuracy.py", "-k", "ordinary or rounds_once or every_float16"
    assert " passed" in check(*python, *PYTEST, *cases, cwd=ROOT).stdout


def test_windows_jaxlib_under_wine(tmp_path):
    """Zig's Windows build needs file locks that Wine lacks, so Linux's compiles the module.

    Wine 8 also lacks functions that Python calls from 3.12 on.
    """
    prefix = conda.create(tmp_path / "windows", "python=3.11", platform="win-64")
    packages = prefix / "Lib/site-packages"
    install_for("3.11", ["win_amd64"], packages)
    host = conda.create(tmp_path / "host", "python=3.11", "pip") / "bin/python"
    settings = {"CMAKE_SYSTEM_NAME": "Windows", "Python_INCLUDE_DIR": prefix / "include"}
    settings["Python_LIBRARY"] = prefix / "libs/python311.lib"
    module = cross_compiled("x86_64-windows-gnu", tmp_path, host, **settings)
    (packages / "_jax_deepnorm_native.pyd").write_bytes(module)

    microsofts_runtime = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"
    no_dialogs = "winedbg.exe,explorer.exe=d"  # After a crash, they would wait for ever.
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "WINEDEBUG": "-all"}
    environment["WINEDLLOVERRIDES"] = f"{microsofts_runtime};{no_dialogs}"

    def wine(*arguments, **variables):
        options = {"cwd": ROOT, "env": environment | variables, "input": ""}
        return check(require("wine"), *arguments, **options).stdout

    wine("winecfg", "-v", "win10")
    python = prefix / "python.exe"
    report = wine(python, "-m", "jax_deepnorm")
    assert "Windows AMD64" in report
    assert f"cpu     ok           {processor.runnable()[0]} kernels" in report
    assert "ascend  unavailable  Huawei's toolkit, CANN, exists only for Linux" in report
    assert " passed" in wine(python, *PYTEST, "tests/numerics", "tests/backends/test_sweeps.py")
    # A C++ exception must reach Python.
    status = "import jax_deepnorm; print(jax_deepnorm.backends())"
    assert "JAX_DEEPNORM_CPU_ISA must be" in wine(python, "-c", status, JAX_DEEPNORM_CPU_ISA="none")


def test_the_workflows_are_valid(tmp_path):
    actionlint = conda.create(tmp_path / "env", "actionlint") / "bin/actionlint"
    check(actionlint, *(ROOT / ".github/workflows").iterdir())


@pytest.mark.parametrize(
    ("system", "architecture", "tag"),
    [
        ("linux", "x86_64", "manylinux_x86_64"),
        ("linux", "aarch64", "manylinux_aarch64"),
        ("macos", "arm64", "macosx_arm64"),
        ("windows", "AMD64", "win_amd64"),
    ],
)
def test_cibuildwheel_has_each_platform(system, architecture, tag):
    options = "--print-build-identifiers", "--platform", system, "--archs", architecture
    found = check(sys.executable, "-m", "cibuildwheel", *options, cwd=ROOT).stdout.split()
    pythons = ["cp311", "cp312", "cp313", "cp314", "cp314t", "cp315", "cp315t"]
    pythons = [each for each in pythons if not (system == "windows" and each.endswith("t"))]
    assert found == [f"{python}-{tag}" for python in pythons]
