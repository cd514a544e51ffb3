"""When pip is asked to fetch a compiler. test_install.py builds with it."""

import os
import sys

import pytest

from tests.support.builds import ROOT, check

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
