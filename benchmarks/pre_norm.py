"""Times the RMS norm and a pre-norm step, forward plus backward: python -m benchmarks.pre_norm"""

import argparse
import statistics
from collections.abc import Mapping

import flax.linen as nn
import jax
from jax import Array

from benchmarks import cases, jax_contenders, printing
from benchmarks.cases import ALPHA, EPSILON
from jax_deepnorm._trial import timing
from tests.support import block, oracle

Row = Mapping[str, timing.Timing]

FORMS = {"layer": {"alpha": ALPHA}, "rms": {"alpha": ALPHA} | block.RMS, "pre-norm": block.PRE_NORM}
FLAX = "Flax's pre-norm"

# The two contenders whose times are divided, and the target.
RATIOS = {
    "rms over layer": ("rms", "layer", "at most 1x"),
    "lead over Flax": (FLAX, "pre-norm", "4x"),
}


def flax_step(arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    h = arrays["x"] + arrays["gx"]
    return nn.RMSNorm(EPSILON, dtype=h.dtype).apply({"params": {"scale": arrays["gamma"]}}, h), h


def timers(case: oracle.Inputs, twice: bool) -> dict[str, timing.Timer]:
    """Once their results have been checked. As in the models that use it, RMS has no beta."""
    found = {}
    for name, options in (FORMS | {FLAX: block.PRE_NORM}).items():
        arrays, dy = case._asdict(), block.cotangents(case.dy, **options)
        del arrays["dy"]
        beta = {} if name == "layer" else {"beta": 0 * arrays.pop("beta")}
        # In pre-norm dx is dgx, and XLA would copy it to return it twice, which no model does.
        only = ["gx", "gamma"] if "return_sum" in options and not twice else None
        step = flax_step if name == FLAX else block.ours("cpu", **options)
        function = block.with_gradients(step, only)
        args = jax.device_put((arrays, dy))
        bounds = oracle.BOUNDS
        if name == FLAX:  # It rounds its gradients twice, and XLA may skip its rounding of h.
            bounds = dict.fromkeys(bounds, 2 * bounds[case.x.dtype])
        block.assert_within(jax.jit(function)(*args), arrays | beta, dy, bounds, **options)
        found[name] = jax_contenders.jitted_timer("cpu", function, *args)
    return found


def ratios(row: Row) -> list[float]:
    return [row[over].over(row[under]).median for over, under, _ in RATIOS.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pre_norm", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=21)
    parser.add_argument("--twice", action="store_true", help="pre-norm returns both dx and dgx")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    rows, found = [], []
    for name, shape in cases.MAIN_SHAPES.items():
        for dtype in ("float32", "bfloat16"):
            case = oracle.inputs(shape, cases.DTYPES[dtype])
            row = timing.interleave(timers(case, arguments.twice), arguments.rounds)
            found.append(ratios(row))
            rows.append(
                [f"{name} {shape}", dtype, *row.values(), *map("{:.2f}x".format, found[-1])]
            )
            print(f"{name}, {dtype}: {row['pre-norm']} ms", flush=True)
    means = map(statistics.geometric_mean, zip(*found, strict=True))
    rows.append(["geometric mean", "", *[""] * len(row), *map("{:.2f}x".format, means)])
    rows.append(["target", "", *[""] * len(row), *(target for *_, target in RATIOS.values())])
    print(f"\n{printing.processor()}; jax {jax.__version__}; times in ms\n")
    print(printing.table(["shape", "dtype", *row, *RATIOS], rows))


if __name__ == "__main__":
    main()
