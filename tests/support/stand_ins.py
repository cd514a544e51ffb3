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
from jax_deepnorm._backends.xla import Xla
from jax_deepnorm._backends.xla.gpu import moments
from jax_deepnorm._ffi.modules import NATIVE
from tests.support.builds import build

CURRENT_LIBRARIES = {"acl_rt": "runtime", "nnopbase": "runtime", "opapi_nn": "operators"}


def install_cann(home, libraries=CURRENT_LIBRARIES, variant="plain"):
    """Lays the stand-in out under `home` with CANN's library names."""
    built = build(variant, *sorted({f"fake_{part}" for part in libraries.values()}))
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

    def set_to_saturate(self):
        """As another library in the process might, before our first call."""
        library = self.library
        assert library.aclInit(None) == library.aclrtSetDevice(0) == 0
        assert library.aclrtSetDeviceSatMode(0) == 0

    def received(self, operator, argument):
        """The numbers that one of DeepNorm's operators got when it last ran."""
        read = functools.partial(
            self.library.fake_cann_received, operator.encode(), argument.encode()
        )
        values = (ctypes.c_double * read(None))()
        read(values)
        return list(values)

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


WARP, MOST_FOR_A_THREAD = 32, 16  # test_h100.py holds XLA's GPU compiler to this.


def _fold_as_a_gpu(merge, terms, axes, fold=moments._fold):
    """XLA's CPU backend folds a row in one run, however long.

    On a GPU, each thread folds a few elements, and the threads then merge in a tree.
    """
    if not isinstance(axes.width, int) or axes.width < WARP:
        return fold(merge, terms, axes)
    levels = (max(WARP, -(-axes.width // MOST_FOR_A_THREAD)) - 1).bit_length()
    rows, threads = terms[0].shape[: axes.features[0]], 2**levels
    padding = [(0, 0)] * len(rows) + [(0, -axes.width % threads)]
    dealt = (jnp.pad(t.reshape(*rows, axes.width), padding) for t in terms)
    dealt = tuple(t.reshape(*rows, t.shape[-1] // threads, threads) for t in dealt)
    parts = fold(merge, dealt, types.SimpleNamespace(features=(len(rows),)))

    def halve(level, parts):
        return merge(parts, tuple(jnp.roll(part, -(threads // 2 >> level), -1) for part in parts))

    parts = jax.lax.fori_loop(0, levels, halve, parts)
    return tuple(part[..., 0].reshape(*rows, *[1] * len(axes.features)) for part in parts)


class _GpuFormulas(Xla):
    def plan(self, call):
        return super().plan(dataclasses.replace(call, platform="cuda"))


def pose_as_gpu(name, monkeypatch):
    """Makes implementation=name give the formulas that "xla" gives on a GPU.

    A name of its own keeps them out of JAX's caches for "xla".
    """
    monkeypatch.setitem(TABLE, name, _GpuFormulas())
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(moments, "_fold", _fold_as_a_gpu)
