"""The default beside Flax and plain jnp, compiled for an H100: python -m benchmarks.gpu.shapes

It prints XLA's estimate of the time outside the matrix products, and the bytes moved, for each
case. Then it prints the manual's tables, which have the range of each.
"""

import argparse
import collections
import itertools
import math
import multiprocessing

import jax

from benchmarks import printing
from benchmarks.gpu import models, traffic
from benchmarks.gpu.models import BIAS, DROPOUT, INFERENCE, TRAINING, Case

jax.config.update("jax_platforms", "cpu")

# The stream's shape, and the axis that eight cards share.
SIZES = [
    ((4, 1024, 1024), None),
    ((2, 1000, 4096), None),
    ((16, 1024, 1024), None),
    ((128, 2048, 4096), 0),
]
# The manual's name for a call, its form, and its mode of training.
CALLS = {
    "Post-norm": ("layer", TRAINING),
    "Post-norm, with a bias": ("layer", BIAS),
    "Post-norm, with a bias and dropout": ("layer", DROPOUT),
    "RMS post-norm": ("rms", TRAINING),
    "RMS pre-norm": ("pre-rms", TRAINING),
    "RMS pre-norm, with a bias and dropout": ("pre-rms", DROPOUT),
    "`LayerNorm`, by one import": ("LayerNorm", TRAINING),
    "`RMSNorm`, by one import": ("RMSNorm", TRAINING),
    "adaLN with its gate": (models.ADA_LN, TRAINING),
}
FEW_ROWS, MORE_ROWS = "Training, up to 4,096 rows on a card", "Training, more rows"
RATIOS = "Estimate over Flax's", "Estimate over jnp's", "Bytes over Flax's", "Bytes over jnp's"


def cases(form: str, training: str) -> list[Case]:
    modes = [training, INFERENCE] if training == TRAINING else [training]
    return [
        Case("stack", dtypes, form, mode, shape, models.LAYERS["stack"], split)
        for mode, (shape, split), dtypes in itertools.product(modes, SIZES, models.DTYPES)
    ]


def column(case: Case) -> str:
    if case.mode == INFERENCE:
        return INFERENCE
    cards = 1 if case.split is None else traffic.CARDS
    return FEW_ROWS if math.prod(case.shape[:-1]) // cards <= 4096 else MORE_ROWS


def ratios(case: Case) -> list[float]:
    norms = "default", models.FLAX, models.PLAIN
    times = [traffic.microseconds(case, norm) for norm in norms]
    moved = [traffic.count(case, norm)[0] for norm in norms]
    return [ours / theirs for ours, *others in (times, moved) for theirs in others]


def span(values: list[float]) -> str:
    ends = dict.fromkeys(f"{end:.1f}" for end in sorted(values)[:1] + sorted(values)[-1:])
    return " to ".join(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=models.EVERY_FORM, default=models.EVERY_FORM)
    forms = parser.parse_args().forms
    calls = {name: cases(form, mode) for name, (form, mode) in CALLS.items() if form in forms}
    found = collections.defaultdict(list)
    print(f"jax {jax.__version__}\n")
    print(printing.table(["Call", "Use", "Shape", "dtype", *RATIOS], []))
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name, each in calls.items():
            for case, values in zip(each, pool.imap(ratios, each), strict=True):
                cells = [name, column(case), list(case.shape), case.dtypes]
                print(printing.row([*cells, *(f"{value:.2f}" for value in values)]), flush=True)
                for ratio, value in zip(RATIOS, values, strict=True):
                    found[ratio, name, column(case)].append(value)
    columns = FEW_ROWS, MORE_ROWS, INFERENCE
    for ratio in RATIOS:
        rows = [[name, *(span(found[ratio, name, use]) for use in columns)] for name in calls]
        print(f"\n{printing.table([ratio, *columns], rows)}")


if __name__ == "__main__":
    main()
