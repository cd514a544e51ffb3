"""Draws the README's chart from the leads that the benchmarks last saved: make chart"""

import json
import pathlib
import statistics
import sys
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from benchmarks import printing

SAVED, CHART = pathlib.Path("build/benchmarks/leads"), pathlib.Path("docs/speed.png")
CALLS = {
    "dropout": "deep_norm with a\nbias and dropout",
    "bare": "deep_norm, bare",
    "layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
}
PEERS, DTYPES = ("Flax", "PyTorch"), ["float32", "bfloat16"]
COLOURS = dict(zip(printing.ALLOCATORS, ("#4051b5", "#9fa8da"), strict=True))


def save(call: str, leads: Mapping[str, Sequence[float]]) -> None:
    """Our leads over each library, for each of the call's shapes in each of DTYPES."""
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{call}, {printing.allocator()}.json").write_text(json.dumps(leads))


def load(call: str, allocator: str) -> Mapping[str, Sequence[float]]:
    path = SAVED / f"{call}, {allocator}.json"
    if not path.exists():
        sys.exit(f"error: there is no {path}. Run `make bench bench-memory-kept` first.")
    return json.loads(path.read_text())


def main() -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, peer in zip(figure.subplots(1, 2, sharex=True, sharey=True), PEERS, strict=True):
        for offset, (allocator, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            leads = [load(call, allocator)[peer] for call in CALLS]
            means = [statistics.geometric_mean(each) for each in leads]
            bars = axes.barh(np.arange(len(CALLS)) + offset, means, 0.38, color=colour)
            labels = [
                f"{mean:.1f}x  (at worst {min(each):.1f}x)"
                for mean, each in zip(means, leads, strict=True)
            ]
            axes.bar_label(bars, labels, padding=4, fontsize=9)
            bars.set_label(allocator)
            print(f"Over {peer}, {allocator}:", *map("{}: {}".format, CALLS, labels), sep="\n  ")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"Times faster than {peer}", xticks=[1, 5, 10], xmargin=0.62)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_yticks(range(len(CALLS)), CALLS.values())
    figure.axes[0].invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(CHART, dpi=130)


if __name__ == "__main__":
    main()
