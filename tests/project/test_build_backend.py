"""Which compiler and which jaxlib pip is asked to fetch. test_install.py builds with them."""

import os
import sys

import pytest

from tests.support.builds import ROOT, check, require

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("variables", "settings", "fetches"),
    [
        ({}, None, False),
        ({"CXX": "env c++"}, None, False),  # As in "ccache c++".
        ({"PATH": ""}, None, True),
        ({"CXX": "false"}, None, True),
        ({"CXX": "c++ -nostdinc++"}, None, True),
        ({"JAX_DEEPNORM_ZIG_TARGET": "aarch64-linux-gnu.2.27"}, None, True),
        ({"PATH": ""}, {"wheel.cmake": "false"}, False),
        ({"PATH": ""}, {"cmake.define.CMAKE_CXX_COMPILER": "/opt/c++"}, False),
        ({"PATH": "", "CMAKE_ARGS": "-DCMAKE_TOOLCHAIN_FILE=mine.cmake"}, None, False),
        ({"PATH": "", "CMAKE_TOOLCHAIN_FILE": "mine.cmake"}, None, False),
        ({"PATH": "", "CMAKE_ARGS": "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"}, None, True),
    ],
    ids=str,
)
def test_a_compiler_is_fetched_only_where_none_works(variables, settings, fetches):
    script = f"import build_backend; print(build_backend.get_requires_for_build_wheel({settings}))"
    environment = os.environ | {"PYTHONPATH": "toolchain", "CXX": ""} | variables
    required = check(sys.executable, "-c", script, cwd=ROOT, env=environment).stdout
    assert ("ziglang" in required.splitlines()[-1]) == fetches


def backend(script, **variables):
    environment = os.environ | {"PYTHONPATH": "toolchain", "CXX": ""} | variables
    return check(sys.executable, "-c", script, cwd=ROOT, env=environment).stdout.splitlines()[-1]


def test_on_windows_a_toolchain_file_for_all_projects_is_passed_over():
    script = "import sys, build_backend as b; sys.platform = 'win32'; print(b.choose_compiler({}))"
    assert "ziglang" in backend(script, CMAKE_TOOLCHAIN_FILE="vcpkg.cmake")


@pytest.mark.parametrize(
    ("versions", "requirement"),
    [(["0.12.2", "0.11.1", "0.11.10", "0.7.0"], "jaxlib==0.11.1"), ([], "jaxlib>=0.8.1")],
)
def test_a_newer_python_gets_the_oldest_jaxlib_that_it_has(versions, requirement):
    script = f"""if True:
        import sys, jaxlib_version as v
        sys.version_info, v.installable_versions = (3, 99), lambda: map(v.Version, {versions})
        print(v.oldest_jaxlib())
    """
    assert backend(script) == requirement


def test_visual_studios_compiler_is_refused_with_the_cure(tmp_path):
    (tmp_path / "pose.cmake").write_text("set(MSVC TRUE)")
    with pytest.raises(AssertionError, match=r"Visual Studio's compiler cannot\s+build"):
        pose = f"-DCMAKE_PROJECT_INCLUDE={tmp_path / 'pose.cmake'}"
        check(require("cmake"), "-S", ROOT, "-B", tmp_path / "build", pose)
