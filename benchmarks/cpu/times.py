"""Times each call of benchmarks/cpu/calls.py beside its peers: python -m benchmarks.cpu.times"""

import argparse
import contextlib
import importlib.metadata
import itertools
import statistics

import jax
import numpy as np

from benchmarks import cases, contenders, printing, timing, torch_peer
from benchmarks.contenders import Norm
from benchmarks.cpu import chart
from benchmarks.cpu.calls import CALLS, Call
from jax_deepnorm import backends
from tests.support import forms, harness, oracle

PASSES = "forward", "backward", "both"
SHARE_TARGET = "1x on large shapes, with memory kept"


def inputs(call: Call, shape: tuple[int, ...], dtype: str) -> tuple[cases.Case, object]:
    case, dy = forms.inputs(shape, call.arrays, cases.DTYPES[dtype])
    case = {name: array for name, array in case.items() if name not in call.without}
    return case, forms.cotangents(dy, **call.options)


def timer(call: Call, peer: Norm | None, case: cases.Case, dy: object, passes: str) -> timing.Timer:
    """Of a peer, or else of our own function, once its results have been checked."""
    norm = peer or call.ours()
    if call.per_token:
        axes = {name: 0 if array.ndim > 1 else None for name, array in case.items()}
        norm = harness.mapped(harness.mapped(norm, axes), axes)
    both, args = harness.with_gradients(norm, call.only), jax.device_put((case, dy))
    results = jax.device_get(jax.jit(both)(*args))
    if peer:
        cases.check_peer(results, case, dy, **call.options)
    else:
        whole = {"beta": np.zeros(1), **case}
        oracle.assert_case_within(results, whole, dy, rate=cases.RATE, **call.options)
    if passes == "both":
        return contenders.jitted_timer("cpu", both, *args)
    if passes == "forward":
        return contenders.jitted_timer("cpu", lambda case: norm(**case), args[0])
    moved = {name: args[0][name] for name in call.only or case.keys() - {"dropout_key"}}
    vjp = jax.vjp(lambda moved: norm(**args[0] | moved), moved)[1]
    return contenders.jitted_timer("cpu", lambda vjp, dy: vjp(dy), vjp, args[1])


def add_timer(x: np.ndarray) -> timing.Timer:
    """A jitted `a + b`, which shows how fast XLA can move arrays like x."""
    return contenders.jitted_timer("cpu", lambda a, b: a + b, *jax.device_put((x, x.copy())))


def share_of_add(call: Call, passes: str, ours: timing.Timing, add: timing.Timing) -> float:
    """The rate at which we move a call's bytes, over that of `a + b`, which moves three arrays."""
    arrays = dict(zip(PASSES, (*call.moves, sum(call.moves)), strict=True))[passes]
    return arrays / 3 * add.over(ours).median


def measure(
    call: Call,
    shape: tuple[int, ...],
    dtype: str,
    torch: torch_peer.TorchPeer | None,
    options: argparse.Namespace,
) -> tuple[dict[str, timing.Timing], dict[str, float], float]:
    """Each contender's time, our lead over each library, and our share of `a + b`."""
    case, dy = inputs(call, shape, dtype)
    libraries = {
        library: {name: timer(call, peer, case, dy, options.passes) for name, peer in ways.items()}
        for library, ways in call.peers.items()
    }
    if torch and call.with_torch:
        torch.load(case, dy, **call.options)
        libraries[torch_peer.LIBRARY] = torch.timers(options.passes)
    if call.beside:
        other = CALLS[call.beside]
        other_timer = timer(other, None, *inputs(other, shape, dtype), options.passes)
        libraries[call.beside] = {call.beside: other_timer}
    timers = {"ours": timer(call, None, case, dy, options.passes), "add": add_timer(case["x"])}
    for ways in libraries.values():
        timers |= ways
    times = timing.interleave(timers, options.rounds)
    leads = {
        library: min(times[name].over(times["ours"]).median for name in ways)
        for library, ways in libraries.items()
    }
    add = times.pop("add")
    return times, leads, share_of_add(call, options.passes, times["ours"], add)


def report(name: str, torch: torch_peer.TorchPeer | None, options: argparse.Namespace) -> str:
    call, rows, all_leads, shares = CALLS[name], [], [], []
    for shape, dtype in itertools.product(options.shapes or call.shapes, options.dtypes):
        times, leads, share = measure(call, shape, dtype, torch, options)
        ratios = (f"{ratio:.2f}x" for ratio in (share, *leads.values()))
        rows.append([f"{shape} {dtype}", *times.values(), *ratios])
        all_leads.append(leads)
        shares.append(share)
    columns = {library: [each[library] for each in all_leads] for library in leads}
    if options.passes == "both" and options.dtypes == chart.DTYPES and torch and not options.shapes:
        chart.save(name, columns)
    blank = [""] * len(times)
    for title, summary in (("Geometric mean", statistics.geometric_mean), ("Least", min)):
        summaries = (f"{summary(each):.2f}x" for each in (shares, *columns.values()))
        rows.append([title, *blank, *summaries])
    if options.passes == "both":
        targets = (call.targets.get(library, "") for library in columns)
        rows.append(["Target", *blank, SHARE_TARGET, *targets])
    header = [name, *times, "Share of a + b", *(f"Lead over {each}" for each in columns)]
    return printing.table(header, rows)


def parser_of_cases(program: str, description: str | None) -> argparse.ArgumentParser:
    def shape(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split("x")))

    parser = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--shapes", nargs="+", type=shape, help="such as 640x192")
    parser.add_argument("--dtypes", nargs="+", choices=cases.DTYPES, default=chart.DTYPES)
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=9)
    return parser


def main() -> None:
    parser = parser_of_cases("benchmarks.cpu.times", __doc__)
    parser.add_argument("--passes", choices=PASSES, default="both")
    parser.add_argument("--no-torch", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    with contextlib.ExitStack() as stack:
        torch, packages = None, ["jax", "flax"]
        if not options.no_torch:
            torch = stack.enter_context(contextlib.closing(torch_peer.TorchPeer("cpu")))
            packages.append("torch")
        facts = [printing.processor(), *(b.details for b in backends() if b.name == "cpu")]
        facts += [f"{package} {importlib.metadata.version(package)}" for package in packages]
        print(*facts, f"passes: {options.passes}", "times in ms", sep="; ")
        for name in options.calls:
            print(f"\n{report(name, torch, options)}", flush=True)


if __name__ == "__main__":
    main()
