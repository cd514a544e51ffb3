"""Times the operation beside its peers on the CPU, with a plot: python -m benchmarks.kernels"""

import argparse
import contextlib
import importlib.metadata
import pathlib
import statistics
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks import cases, chart, jax_contenders, printing, torch_peer
from jax_deepnorm import backends
from jax_deepnorm._trial import timing
from jax_deepnorm._trial.timing import Timing
from tests.support import oracle

# (shape's name, dtype, phase) -> contender -> timing
Results = dict[tuple[str, str, str], dict[str, Timing]]
Shapes = dict[str, tuple[int, int]]


def measure(shapes: Shapes, options: argparse.Namespace) -> Results:
    results, copy = {}, jax_contenders.copy_timer()
    with contextlib.ExitStack() as stack:
        if not options.no_torch:
            torch = stack.enter_context(contextlib.closing(torch_peer.TorchPeer("cpu")))
        for name, dtype in ((name, dtype) for name in shapes for dtype in options.dtypes):
            case = oracle.inputs(shapes[name], cases.DTYPES[dtype])
            each = {norm: jax_contenders.timers(norm, case) for norm in jax_contenders.norms("cpu")}
            if not options.no_torch:
                torch.load(shapes[name], dtype)
            for phase in cases.ARRAYS:
                timers = {norm: phases[phase] for norm, phases in each.items()} | {"copy": copy}
                timers |= {} if options.no_torch else torch.timers(phase)
                results[name, dtype, phase] = timing.interleave(timers, options.rounds)
            print(f"{name}, {dtype}: {results[name, dtype, 'both']['ours']} ms", flush=True)
    return results


def speedup(row: dict[str, Timing], *peers: str) -> float:
    """Over the best of `peers`."""
    return min(row[peer].median for peer in peers) / row["ours"].median


def bandwidths(results: Results, key: tuple[str, str, str], shapes: Shapes) -> tuple[float, float]:
    """Ours and the copy's, in GB/s."""
    name, dtype, phase = key
    moved = cases.ARRAYS[phase] * int(np.prod(shapes[name])) * cases.DTYPES[dtype].itemsize
    copied, row = 2 * jax_contenders.COPY_BYTES, results[key]
    return moved / row["ours"].median / 1e9, copied / row["copy"].median / 1e9


def contenders(results: Results) -> list[str]:
    return [name for name in next(iter(results.values())) if name != "copy"]


def phase_table(results: Results, shapes: Shapes, phase: str) -> str:
    names, rows = contenders(results), []
    for key, row in results.items():
        if key[2] == phase:
            ours, copy = bandwidths(results, key, shapes)
            ratios = [f"{speedup(row, *names[1:]):.1f}x", f"{ours:.0f}", f"{ours / copy:.0%}"]
            rows.append([f"{key[0]} {shapes[key[0]]}", key[1], *(row[n] for n in names), *ratios])
    header = ["shape", "dtype", *names, "over the best", "GB/s", "of copy"]
    return f"### {phase.capitalize()}, in ms\n\n{printing.table(header, rows)}"


def cpu_summary(results: Results, rounds: int) -> str:
    both = {key[:2]: row for key, row in results.items() if key[2] == "both"}
    main = [r for (n, d), r in both.items() if n in cases.MAIN_SHAPES and d != "float16"]
    libraries = ("Flax and jnp", ("flax", "jnp"), "8x"), ("PyTorch's two", torch_peer.NAMES, "3x")
    if len(main) == 2 * len(cases.MAIN_SHAPES) and torch_peer.NAMES[0] in main[0]:
        chart.save("bare", [[speedup(row, *peers) for _, peers, _ in libraries] for row in main])
    rows = []
    for title, peers, target in libraries:
        if main and peers[0] in main[0]:
            mean = statistics.geometric_mean(speedup(row, *peers) for row in main)
            worst = min(speedup(row, *peers) for row in both.values())
            rows.append([f"Over the better of {title}", f"{mean:.1f}x", target])
            rows.append(["The same, at the worst of all shapes", f"{worst:.2f}x", "1x"])
    for key in results:
        if key[0] == "large" and key[2] == "both":
            ours, copy = bandwidths(results, key, cases.CPU_SHAPES)
            rows.append(
                [
                    f"Of copy bandwidth ({copy:.0f} GB/s), large {key[1]}",
                    f"{ours / copy:.0%}",
                    "70%",
                ]
            )
    worst = min(speedup(row, "flax") for key, row in results.items() if key[2] == "forward")
    rows.append(["Forward alone over Flax, at the worst of all shapes", f"{worst:.2f}x", "1x"])

    def both_timer(name: str, shape: tuple[int, int]) -> timing.Timer:
        return jax_contenders.timers(name, oracle.inputs(shape))["both"]

    sizes = timing.interleave(
        {str(n): both_timer("ours", (n, 1024)) for n in (8192, 81920)}, rounds
    )
    growth = sizes["81920"].median / 10 / sizes["8192"].median
    rows.append(
        ["Time for each element, (81920, 1024) over (8192, 1024)", f"{growth:.2f}x", "at most 1.3x"]
    )
    tiny = timing.interleave(
        {name: both_timer(name, (1, 8)) for name in ("ours", "jnp")}, 10 * rounds
    )
    rows.append(["Over jnp on a tiny call, (1, 8)", f"{speedup(tiny, 'jnp'):.2f}x", "1x"])
    return printing.table(["Forward plus backward", "Measured", "Target"], rows)


def plot(results: Results, dtypes: list[str], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 2.6 * len(dtypes)), layout="constrained")
    peers = contenders(results)[1:]
    for axes, dtype in zip(figure.subplots(len(dtypes), squeeze=False)[:, 0], dtypes, strict=True):
        rows = {key[0]: row for key, row in results.items() if key[1:] == (dtype, "both")}
        positions, width = np.arange(len(rows)), 0.8 / len(peers)
        for index, peer in enumerate(peers):
            heights = [speedup(row, peer) for row in rows.values()]
            bars = axes.bar(positions + index * width, heights, width, label=peer)
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(positions + 0.4 - width / 2, list(rows))
        axes.set(ylabel=f"{dtype}: its time / ours", ymargin=0.12)
    figure.axes[0].set_title("Forward plus backward; the line is jax_deepnorm")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=cases.CPU_SHAPES)
    parser.add_argument("--dtypes", nargs="+", choices=cases.DTYPES, default=list(cases.DTYPES))
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=9)
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--out", type=pathlib.Path, default="build/benchmarks")
    options: Any = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    shapes = {name: cases.CPU_SHAPES[name] for name in options.shapes or cases.CPU_SHAPES}

    results = measure(shapes, options)
    packages = ["jax", "flax"] + ["torch"] * (not options.no_torch)
    facts = [printing.processor()]
    facts += [b.details for b in backends() if b.name == "cpu"]
    facts += [f"{package} {importlib.metadata.version(package)}" for package in packages]
    summary = cpu_summary(results, options.rounds)
    tables = [phase_table(results, shapes, phase) for phase in ("both", "forward", "backward")]
    report = "\n\n".join(["; ".join(facts), summary, *tables]) + "\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "cpu.md").write_text(report, "utf-8")
    plot(results, options.dtypes, options.out / "cpu.png")
    print(f"\n{report}\nThe table and the plot are in {options.out}")


if __name__ == "__main__":
    main()
