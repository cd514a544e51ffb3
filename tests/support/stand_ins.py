"""Lets the CPU stand in for other platforms, mostly by loading what tests/support/native builds."""

import copy
import ctypes
import dataclasses
import functools
import tempfile
import types
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_deepnorm._backends.choice import TABLE
from jax_deepnorm._backends.xla import Xla, gpu
from jax_deepnorm._ffi.modules import NATIVE
from tests.support.builds import build

CURRENT_LIBRARIES = {"acl_rt": "runtime", "nnopbase": "runtime", "opapi_nn": "operators"}


def install_cann(home, libraries=CURRENT_LIBRARIES, variant="plain"):
    """Lays the stand-in out under `home` with CANN's library names."""
    built = build(variant, "fake_operators", "fake_forward_only")
    (home / "lib64").mkdir(parents=True)
    for name, part in libraries.items():
        (home / "lib64" / f"lib{name}.so").symlink_to(built / f"libfake_{part}.so")
    return home


class FakeCann:
    def __init__(self, home):
        self.home = Path(home)
        self.library = ctypes.CDLL(str(self.home / "lib64" / "libacl_rt.so"))
        self.library.fake_cann_count.restype = ctypes.c_int64
        self.library.fake_cann_violations.restype = ctypes.c_char_p

    def count(self, name):
        """Calls of a function, or "live " and tensors, executors, streams, allocations or bytes."""
        return self.library.fake_cann_count(name.encode())

    def fail(self, name, skip=0, times=1):
        self.library.fake_cann_fail(name.encode(), ctypes.c_int64(skip), ctypes.c_int64(times))

    def violations(self):
        return self.library.fake_cann_violations().decode()


@functools.cache
def fake_cann():
    directory = tempfile.TemporaryDirectory()
    fake = FakeCann(install_cann(Path(directory.name)))
    fake.directory = directory  # Removed when `fake` is.
    return fake


@functools.cache
def platforms_path():
    return build("plain", "platforms") / "libplatforms.so"


@functools.cache
def platforms():
    return ctypes.CDLL(str(platforms_path()))


@functools.cache
def _posing_backend(name):
    backend = copy.copy(TABLE["ascend" if name == "resident" else name])
    for operation in NATIVE.load().cpu:  # Every backend has the same targets.
        target = f"jax_deepnorm_{name}_{operation}"
        handler = getattr(platforms(), f"{name}_{operation}")
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    backend.name, backend.platforms, backend.default_on = name, ("cpu",), ()
    if name != "resident":
        backend.prepare = lambda platform: "stand-in"
    return backend


def pose_on_cpu(name, monkeypatch):
    """Makes implementation=name reach another platform's real handlers from the CPU platform."""
    monkeypatch.setitem(TABLE, name, _posing_backend(name))


LONGEST_RUN = 1024


def _fold_in_stages(merge, terms, axes, fold=gpu._fold):
    """XLA's CPU backend folds several arrays in one run, however long, where a GPU uses a tree.

    Runs of LONGEST_RUN are still longer, and so less accurate, than those of a GPU's threads.
    """
    if not isinstance(axes.width, int) or axes.width <= LONGEST_RUN:
        return fold(merge, terms, axes)
    rows = terms[0].shape[: axes.features[0]]
    within_runs = types.SimpleNamespace(features=(len(rows) + 1,))
    terms = [term.reshape(*rows, -1) for term in terms]
    while (width := terms[0].shape[-1]) > 1:
        padding = [(0, 0)] * len(rows) + [(0, -width % LONGEST_RUN)]
        runs = tuple(jnp.pad(term, padding).reshape(*rows, -1, LONGEST_RUN) for term in terms)
        terms = [total[..., 0] for total in fold(merge, runs, within_runs)]
    return tuple(term.reshape(*rows, *[1] * len(axes.features)) for term in terms)


class _GpuFormulas(Xla):
    def plan(self, call):
        return super().plan(dataclasses.replace(call, platform="cuda"))


def pose_as_gpu(name, monkeypatch):
    """Makes implementation=name give the formulas that "xla" gives on a GPU.

    A name of its own keeps them out of JAX's caches for "xla".
    """
    monkeypatch.setitem(TABLE, name, _GpuFormulas())
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(gpu, "_fold", _fold_in_stages)
