"""Builds with scikit-build-core, and tells pip which jaxlib and which compiler to fetch for that.

A machine with no compiler that works gets Zig's, which is clang with each system's headers and
libraries, from PyPI.
"""

import contextlib
import importlib.resources
import os
import pathlib
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator

from jaxlib_version import oldest_jaxlib
from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str] | None

ZIG = "ziglang==0.17.*"

# Setting this chooses Zig even where there is a compiler. The tests cross-compile with it.
TARGET = "JAX_DEEPNORM_ZIG_TARGET"

# It needs a linker, C++17's library and the vector extensions that the kernels are written in.
PROBE = """
#include <variant>
using Floats = float __attribute__((vector_size(16)));
using Ints = int __attribute__((vector_size(16)));
int main() { return std::variant<int>(__builtin_convertvector(Floats{}, Ints)[0]).index(); }
"""


def succeeds(*command: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        pathlib.Path(directory, "probe.cc").write_text(PROBE)
        try:
            return subprocess.run(command, cwd=directory, capture_output=True).returncode == 0
        except OSError:
            return False


def works(compiler: str) -> bool:
    """As in CMake, it is a path, or a command such as "ccache g++"."""
    command = [compiler] if os.path.exists(compiler) else shlex.split(compiler)
    return succeeds(*command, "-std=c++17", "probe.cc")


def own_compiler() -> str | None:
    # MSVC lacks the vector extensions, and MinGW's GCC misaligns AVX's vectors on the stack.
    if sys.platform == "win32" or os.environ.get(TARGET):
        return None
    if named := os.environ.get("CXX"):
        return named if works(named) else None
    if sys.platform == "darwin" and not succeeds("xcode-select", "--print-path"):
        return None  # Its compilers are then stubs, which would open a dialog.
    return next(filter(works, ["c++", "g++", "clang++"]), None)


def compiles(settings: Settings) -> bool:
    return str((settings or {}).get("wheel.cmake")).lower() != "false"


def is_left_to_user(settings: Settings) -> bool:
    """Whether the user has told CMake what to compile with, or wants nothing compiled."""
    # On Windows this variable is mostly vcpkg's, is set for all projects, and leads to MSVC.
    has_toolchain = os.environ.get("CMAKE_TOOLCHAIN_FILE") and sys.platform != "win32"
    if has_toolchain or not compiles(settings):
        return True
    arguments = f"{settings} {os.environ.get('CMAKE_ARGS')}"
    return bool(re.search(r"CMAKE_CXX_COMPILER\b|(?i:toolchain[-_]file|--toolchain)", arguments))


def own_target() -> str:
    """With the oldest system that jaxlib runs on, and no instruction that a processor may lack."""
    if sys.platform == "win32":
        return "x86_64-windows-gnu"
    if sys.platform == "darwin":
        return "aarch64-macos.11.0"
    return f"{sysconfig.get_platform().removeprefix('linux-')}-linux-gnu.2.27"


def choose_compiler(settings: Settings) -> list[str]:
    """Tells CMake the choice, through the environment. Returns the packages that it needs."""
    if is_left_to_user(settings):
        return []
    if compiler := own_compiler():
        os.environ["CXX"] = compiler
        return []
    print(f"Building with {ZIG}, in the place of a compiler of this machine's.")
    os.environ["CMAKE_GENERATOR"] = "Ninja"
    for only_for_visual_studio in ("CMAKE_GENERATOR_PLATFORM", "CMAKE_GENERATOR_TOOLSET"):
        os.environ.pop(only_for_visual_studio, None)
    return [ZIG]


@contextlib.contextmanager
def compiler_for(settings: Settings) -> Iterator[None]:
    # Zig could not use its cache again, since pip installs it in a new place each time.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        if choose_compiler(settings):
            os.environ[TARGET] = os.environ.get(TARGET) or own_target()
            os.environ["JAX_DEEPNORM_ZIG_DIRECTORY"] = str(importlib.resources.files("ziglang"))
            os.environ["CMAKE_TOOLCHAIN_FILE"] = str(pathlib.Path(__file__).with_name("zig.cmake"))
            os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", cache)
        yield


def own_requirements(settings: Settings) -> list[str]:
    return [oldest_jaxlib(), *choose_compiler(settings)] if compiles(settings) else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return own_requirements(config_settings) + build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    own = own_requirements(config_settings)
    return own + build.get_requires_for_build_editable(config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with compiler_for(config_settings):
        return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with compiler_for(config_settings):
        return build.build_editable(wheel_directory, config_settings, metadata_directory)
