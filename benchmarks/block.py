"""Times the block, with a bias and dropout, forward plus backward: python -m benchmarks.block"""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
from jax import Array

from benchmarks import cases, chart, jax_contenders, printing, torch_peer
from benchmarks.cases import ALPHA, RATE
from benchmarks.kernels import speedup
from jax_deepnorm._trial import timing
from tests.support import block, oracle

Arrays = Mapping[str, Array]
Row = dict[str, timing.Timing]

FLAX = {"flax": "threefry2x32", "flax, rbg key": "rbg"}  # Each one's kind of key.


def flax_block(arrays: Arrays) -> Array:
    gx = arrays["gx"] + arrays["branch_bias"].astype(arrays["gx"].dtype)  # As a Dense adds it.
    gx = nn.Dropout(RATE, deterministic=False).apply({}, gx, rng=arrays["dropout_key"])
    return jax_contenders.flax_norm(arrays["x"], gx, arrays["gamma"], arrays["beta"])


def jax_timers(case: oracle.Inputs) -> dict[str, timing.Timer]:
    """Once their results have been checked."""
    arrays = case._asdict() | {"branch_bias": cases.bias(case)}
    dy = arrays.pop("dy")

    def prepare(norm: Callable[[Arrays], Array], key: Array) -> tuple[Arrays, timing.Timer]:
        function = block.with_gradients(norm)
        args = jax.device_put((arrays | {"dropout_key": key}, dy))
        return jax.jit(function)(*args), jax_contenders.jitted_timer("cpu", function, *args)

    timers, key = {}, jax.random.key(0)
    results, timers["ours"] = prepare(block.ours("cpu", RATE, alpha=ALPHA), key)
    words = jax.random.key_data(key).tolist()
    block.assert_within(results, arrays | {"dropout_key": words}, dy, rate=RATE)
    timers["ours, bare"] = jax_contenders.timers("ours", case)["both"]
    for name, kind in FLAX.items():
        results, timers[name] = prepare(flax_block, jax.random.key(0, impl=kind))
        cases.check_block_peer(results["y"], results["dx"], results["dgx"], case)
    return timers


RATIOS: dict[str, Callable[[Row], float]] = {
    "lead over Flax": lambda row: speedup(row, *FLAX),
    "lead over PyTorch": lambda row: speedup(row, *torch_peer.NAMES),
    "cost over bare": lambda row: 1 / speedup(row, "ours, bare"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.block", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=9)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_platforms", "cpu")
    results: dict[tuple[str, str], Row] = {}
    with contextlib.closing(torch_peer.TorchPeer("cpu")) as torch:
        for name, shape in cases.MAIN_SHAPES.items():
            for dtype in ("float32", "bfloat16"):
                timers = jax_timers(oracle.inputs(shape, cases.DTYPES[dtype]))
                torch.load(shape, dtype, "block")
                row = timing.interleave(timers | torch.timers("both"), rounds)
                results[f"{name} {shape}", dtype] = row
                print(f"{name}, {dtype}: {row['ours']} ms", flush=True)
    leads = [RATIOS[f"lead over {peer}"] for peer in chart.PEERS]
    chart.save("block", [[lead(row) for lead in leads] for row in results.values()])
    rows = [
        [*key, *row.values(), *(f"{ratio(row):.2f}x" for ratio in RATIOS.values())]
        for key, row in results.items()
    ]
    means = (statistics.geometric_mean(map(r, results.values())) for r in RATIOS.values())
    rows.append(["geometric mean", "", *[""] * len(row), *(f"{mean:.2f}x" for mean in means)])
    rows.append(["target", "", *[""] * len(row), "8x", "3x", "at most 1.5x"])
    print(f"\n{printing.processor()}; jax {jax.__version__}; times in ms\n")
    print(printing.table(["shape", "dtype", *row, *RATIOS], rows))


if __name__ == "__main__":
    main()
