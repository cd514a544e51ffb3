"""Times the norms with no branch, narrow rows and adaLN: python -m benchmarks.norms

Each is forward plus backward, and a lead is over the better of a library's contenders.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import cases, chart, jax_contenders, printing, torch_peer
from benchmarks.cases import ALPHA, EPSILON
from jax_deepnorm import deep_norm, layer_norm, rms_norm
from jax_deepnorm._trial import timing
from tests.support import block, oracle

Arrays = Mapping[str, Array]
Timers = dict[str, timing.Timer]

DTYPES = "float32", "bfloat16"
NARROW_SHAPES = [(65536, 64), (40000, 96), (32768, 128)]
# Results that glibc returns to the system after some calls, and not after others.
SMALL_SHAPES = [(640, 192), (1536, 1024)]
ADA_LN_SHAPE = 32, 256, 1152

OURS = {
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "deep_norm": functools.partial(deep_norm, alpha=ALPHA),
}
ARGUMENTS = {
    "layer_norm": ("x", "gamma", "beta"),
    "rms_norm": ("x", "gamma"),
    "deep_norm": ("x", "gx", "gamma", "beta"),
}
# The functions, their shapes, and the targets over Flax and over PyTorch.
TABLES = {
    "layer_norm": (["layer_norm"], cases.MAIN_SHAPES.values(), ("10x, 6x kept", "2.5x")),
    "rms_norm": (["rms_norm"], cases.MAIN_SHAPES.values(), ("10x, 6x kept", "2.5x")),
    "narrow": (OURS, NARROW_SHAPES, ("", "2x")),
    "small": (["deep_norm"], SMALL_SHAPES, ("", "1x")),
}


def flax_norm(arrays: Arrays, form: str) -> object:
    if form == "deep_norm":
        return jax_contenders.flax_norm(**arrays)
    layer = (nn.RMSNorm if form == "rms_norm" else nn.LayerNorm)(EPSILON, dtype=arrays["x"].dtype)
    params = {"scale": arrays["gamma"], "bias": arrays.get("beta")}
    return layer.apply({"params": params}, arrays["x"])


def jax_timers(form: str, case: oracle.Inputs) -> Timers:
    """Once their results have been checked."""
    args = jax.device_put(({name: getattr(case, name) for name in ARGUMENTS[form]}, case.dy))
    ours = block.with_gradients(lambda arrays: OURS[form](**arrays, implementation="cpu"))
    flax = block.with_gradients(functools.partial(flax_norm, form=form))
    results, theirs = jax.jit(ours)(*args), jax.jit(flax)(*args)
    oracle.assert_within(results, cases.solve(case, form), names=results)
    cases.check_peer(theirs["y"], theirs["dx"], case, form)
    contenders = {"ours": ours, "Flax": flax}
    return {name: jax_contenders.jitted_timer("cpu", f, *args) for name, f in contenders.items()}


def jnp_ada_ln(arrays: Arrays) -> tuple[Array, Array]:
    x, gx, gate, scale, shift = (
        arrays[name].astype(jnp.float32) for name in ("x", "gx", "branch_scale", "gamma", "beta")
    )
    h = (x + gate * gx).astype(arrays["x"].dtype)
    n = nn.LayerNorm(EPSILON, jnp.float32, use_bias=False, use_scale=False).apply({}, h)
    return (n * (1 + scale) + shift).astype(h.dtype), h


def ada_ln_timers(dtype: str) -> Timers:
    options = {"alpha": 1, "zero_centered_gamma": True, "return_sum": True, "feature_ndim": 1}
    case, dy = block.inputs(ADA_LN_SHAPE, block.ADA_LN, cases.DTYPES[dtype])
    dy, found = block.cotangents(dy, **options), {}
    steps: dict[str, Callable[[Arrays], object]] = {
        "ours": block.ours("cpu", **options),
        "jnp": jnp_ada_ln,
    }
    for name, step in steps.items():
        function, args = block.with_gradients(step), jax.device_put((case, dy))
        # jnp rounds h's gradient to x's dtype on the way.
        loose = dict.fromkeys(oracle.BOUNDS, 4 * oracle.BOUNDS[case["x"].dtype])
        bounds = oracle.BOUNDS if name == "ours" else loose
        block.assert_within(jax.jit(function)(*args), case, dy, bounds, **options)
        found[name] = jax_contenders.jitted_timer("cpu", function, *args)
    return found


def report(
    title: str,
    timers: Iterable[tuple[str, Timers]],
    peers: Mapping[str, Iterable[str]],
    targets: Iterable[str],
    rounds: int,
) -> None:
    rows, leads = [], []
    for label, each in timers:
        row = timing.interleave(each, rounds)
        leads.append([min(row[n].over(row["ours"]).median for n in p) for p in peers.values()])
        rows.append([label, *row.values(), *map("{:.1f}x".format, leads[-1])])
    if title in chart.CALLS:
        chart.save(title, leads)
    blank, columns = [""] * len(row), list(zip(*leads, strict=True))
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Least", min)):
        rows.append([name, *blank, *(f"{summary(column):.1f}x" for column in columns)])
    rows.append(["Target for the mean", *blank, *targets])
    print(
        f"\n{printing.table([title, *row, *(f'Over {name}' for name in peers)], rows)}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.norms", description=__doc__)
    every = [*TABLES, "adaLN"]
    parser.add_argument("--tables", nargs="+", choices=every, default=every)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=9)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"{printing.processor()}; jax {jax.__version__}; times in ms")
    with contextlib.closing(torch_peer.TorchPeer("cpu")) as torch:

        def load(form: str, shape: tuple[int, int], dtype: str) -> tuple[str, Timers]:
            torch.load(shape, dtype, form)
            timers = jax_timers(form, oracle.inputs(shape, cases.DTYPES[dtype]))
            return f"{form} {shape} {dtype}", timers | torch.timers("both")

        for name in (name for name in TABLES if name in options.tables):
            forms, shapes, targets = TABLES[name]
            timers = itertools.starmap(load, itertools.product(forms, shapes, DTYPES))
            peers = {"Flax": ["Flax"], "PyTorch": torch_peer.NAMES}
            report(name, timers, peers, targets, options.rounds)
    if "adaLN" in options.tables:
        of_ada_ln = ((f"{ADA_LN_SHAPE} {dtype}", ada_ln_timers(dtype)) for dtype in DTYPES)
        report("adaLN", of_ada_ln, {"jnp": ["jnp"]}, ["10x, 7x kept"], options.rounds)


if __name__ == "__main__":
    main()
