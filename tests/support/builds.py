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

ROOT = pathlib.Path(__file__).parents[2]

VARIANTS = {
    "plain": {"BUILD_TYPE": "Release"},  # As pip builds it, so ccache already has the kernels.
    # With sanitizers, optimising the kernels takes far longer than running them.
    "address": {"CXX_FLAGS": "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"},
    "thread": {"CXX_FLAGS": "-O0 -g1 -fsanitize=thread"},
    "clang": {"CXX_FLAGS": "-O2", "CXX_COMPILER": "clang++"},
    "aarch64": {
        "CXX_FLAGS": "-O2",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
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
    require(settings.get("CXX_COMPILER", "c++"))
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "lock"):
        check(
            *(require("cmake"), "-S", ROOT / "tests/support/native", "-B", directory),
            *(f"-DCMAKE_{name}={value}" for name, value in settings.items()),
            *["-DCOMPILES_AVX512=OFF"] * (variant == "thread"),  # Threads know no instruction set.
            f"-DXLA_FFI_INCLUDE_DIR={jax.ffi.include_dir()}",
            f"-DJAX_DEEPNORM_WERROR={'ON' if os.environ.get('CI') else 'OFF'}",
        )
        check(require("cmake"), "--build", directory, "-j", os.cpu_count(), "--target", *targets)
    return directory
