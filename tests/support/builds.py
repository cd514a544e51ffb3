"""Builds tests/support/native on demand, once for each compiler and set of flags."""

import functools
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig

import filelock
import jax
import pytest

from tests.support import processor

ROOT = pathlib.Path(__file__).parents[2]

WERROR = f"JAX_DEEPNORM_WERROR={'ON' if os.environ.get('CI') else 'OFF'}"
STRICT = "-C", f"cmake.define.{WERROR}"  # For pip.

VARIANTS = {
    # The stand-ins need none of the CPU's faster kernels, which take longest to build.
    "plain": {"CMAKE_BUILD_TYPE": "Release", "TARGETS_X86_64": "OFF"},
    "release": {"CMAKE_BUILD_TYPE": "Release"},  # As pip builds it, so ccache has the kernels.
    "16_lanes": {
        "CMAKE_CXX_FLAGS": "-O1 -DDEEPNORM_GENERIC_LANES=16 -Wno-psabi",
        "TARGETS_X86_64": "OFF",
    },
    # With sanitizers, optimising the kernels takes far longer than running them.
    "address": {
        "CMAKE_CXX_FLAGS": "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "COMPILES_AVX512": "avx512" in processor.runnable(),
    },
    "thread": {"CMAKE_CXX_FLAGS": "-O0 -g1 -fsanitize=thread", "TARGETS_X86_64": "OFF"},
    "aarch64": {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_TOOLCHAIN_FILE": ROOT / "toolchain/zig.cmake",
    },
}


def require(program):
    path = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    if path is None:
        pytest.skip(f"{program} is not installed")
    return path


def check(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


@functools.cache
def build(variant, *targets):
    """Returns the directory that holds the targets."""
    if sys.platform != "linux":
        pytest.skip("the stand-ins need Linux")
    settings, directory = VARIANTS[variant], ROOT / "build" / "tests" / variant
    environment = dict(os.environ)
    if variant == "aarch64":
        environment["JAX_DEEPNORM_ZIG_DIRECTORY"] = pytest.importorskip("ziglang").__path__[0]
        environment["JAX_DEEPNORM_ZIG_TARGET"] = "aarch64-linux-gnu.2.27"
    else:
        require("c++")
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "lock"):
        check(
            *(require("cmake"), "-S", ROOT / "tests/support/native", "-B", directory),
            *(f"-D{name}={value}" for name, value in settings.items()),
            *(f"-DXLA_FFI_INCLUDE_DIR={jax.ffi.include_dir()}", f"-D{WERROR}"),
            env=environment,
        )
        targets = "-j", os.cpu_count(), "--target", *targets
        check(require("cmake"), "--build", directory, *targets, env=environment)
    return directory
