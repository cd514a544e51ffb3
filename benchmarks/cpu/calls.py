"""The table of calls that benchmarks.cpu.times measures."""

import dataclasses
from collections.abc import Mapping, Sequence

from jax import Array

from benchmarks import contenders, torch_peer
from benchmarks.cases import MAIN_SHAPES, RATE
from benchmarks.contenders import Norm
from tests.support import forms, harness


@dataclasses.dataclass(frozen=True)
class Call:
    arrays: Mapping[str, object]  # Beyond x, gx, gamma and beta, as `forms.inputs` takes them.
    options: Mapping[str, object]  # The static ones.
    # Each library's ways to write it. Our lead is over the quickest of them.
    peers: Mapping[str, Mapping[str, Norm]]
    targets: Mapping[str, str]  # For the mean lead, by its column's name.
    moves: tuple[int, int]  # How many arrays like x the forward must move, and the backward.
    shapes: Sequence[tuple[int, ...]] = tuple(MAIN_SHAPES)
    without: Sequence[str] = ()  # Of gx and beta. As in the models that use it, RMS has no beta.
    with_torch: bool = False
    beside: str | None = None  # Another call of ours, which is timed on the same shapes.
    only: Sequence[str] | None = None  # The arrays to differentiate, if not all.
    per_token: bool = False  # Each contender takes one row, under two vmaps.

    def ours(self) -> Norm:
        return harness.ours("cpu", RATE, **self.options)


def _jnp_per_token(x: Array, gx: Array, gamma: Array, beta: Array) -> Array:
    return harness.plain(x, gx, gamma, beta).astype(x.dtype)


_BARE = Call(
    arrays={},
    options={},
    peers={"Flax": {"Flax": contenders.flax_deep_norm, "jnp": contenders.jnp_deep_norm}},
    targets={"Flax": "8x", torch_peer.LIBRARY: "3x"},
    moves=(3, 5),
    with_torch=True,
)
_LAYER_NORM = dataclasses.replace(
    _BARE,
    peers={"Flax": {"Flax": contenders.flax_layer_norm}},
    targets={"Flax": "10x, or 6x with memory kept", torch_peer.LIBRARY: "2.5x"},
    moves=(2, 3),
    without=["gx"],
)
_RMS_NORM = dataclasses.replace(
    _LAYER_NORM,
    options=forms.RMS,
    peers={"Flax": {"Flax": contenders.flax_rms_norm}},
    without=["gx", "beta"],
)
_NARROW = {
    "shapes": [(65536, 64), (40000, 96), (32768, 128)],
    "targets": {torch_peer.LIBRARY: "2x"},
}
_PER_TOKEN = Call(
    arrays={},
    options={},
    peers={"jnp": {"jnp": _jnp_per_token}},
    targets={},
    moves=(3, 5),
    shapes=[(8, 512, 512)],
    beside="bare",
    per_token=True,
)

CALLS = {
    "bare": _BARE,
    "dropout": dataclasses.replace(
        _BARE,
        arrays=forms.USUAL,
        peers={"Flax": {n: contenders.flax_with_dropout(n) for n in ("threefry2x32", "rbg")}},
        targets=_BARE.targets | {"bare": "0.67x"},
        beside="bare",
    ),
    "layer_norm": _LAYER_NORM,
    "rms_norm": _RMS_NORM,
    "rms": Call({}, forms.RMS, {}, {"bare": "1x"}, (3, 5), without=["beta"], beside="bare"),
    "pre-norm": Call(
        arrays={},
        options=forms.PRE_NORM,
        peers={"Flax": {"Flax": contenders.flax_pre_norm}},
        targets={"Flax": "4x"},
        moves=(4, 4),
        without=["beta"],
        only=["gx", "gamma"],  # dx is dgx. XLA would copy it to return both, which no model does.
    ),
    "adaLN": Call(
        arrays=forms.ADA_LN,
        options={"alpha": 1, "zero_centered_gamma": True, "return_sum": True, "feature_ndim": 1},
        peers={"Flax": {"Flax": contenders.flax_ada_ln}},
        targets={"Flax": "10x, or 7x with memory kept"},
        moves=(4, 6),
        shapes=[(32, 256, 1152)],
    ),
    "narrow-bare": dataclasses.replace(_BARE, **_NARROW),
    "narrow-layer_norm": dataclasses.replace(_LAYER_NORM, **_NARROW),
    "narrow-rms_norm": dataclasses.replace(_RMS_NORM, **_NARROW),
    # At the last two shapes, glibc returns the results' memory after some calls and not others.
    "awkward": dataclasses.replace(
        _BARE,
        shapes=[(1, 8), (1, 768), (2048, 1001), (4, 2**20), (640, 192), (1536, 1024)],
        targets=dict.fromkeys(_BARE.targets, "1x at the worst shape"),
    ),
    "per-token": _PER_TOKEN,
    "per-token-forward_mode": dataclasses.replace(
        _PER_TOKEN, options={"forward_mode": True}, targets={"bare": "0.83x"}
    ),
}
