"""The share of a copy's bandwidth that each norm reaches on a card.

python -m benchmarks.gpu.bandwidth
"""

import argparse
import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import cases, contenders, printing, timing, torch_peer
from benchmarks.gpu import rehearsal
from tests.support import oracle

ELEMENTS = 2**26  # One array is then several times any GPU's L2 cache.
WIDTHS = (128, 512, 768, 1024, 2048, 4096, 8192)
NAMES = {"ours": '"cuda"', "xla": '"xla"', "flax": "Flax", "jnp": "jnp"}

# The arrays that a pass must move: x, gx and y; then dy, x, gx and dgx. dx is left out, because it
# is alpha*dgx, which in a model XLA folds into the sum that follows.
FORWARD_ARRAYS, BACKWARD_ARRAYS = 3, 4

LEGEND = """\
A cell is the share of a copy's bandwidth that the forward reaches, and then the backward.
The forward is charged x, gx and y, and the backward dy, x, gx and dgx. The backward's time is that
of both together, less the forward's.
"""


def inputs(shape: tuple[int, int], dtype: str) -> oracle.Inputs:
    """Made on the card, since NumPy would take longer than all the timing."""
    x, gx, dy = jax.random.normal(jax.random.key(0), (3, *shape), dtype)
    gamma, beta = jax.random.uniform(jax.random.key(1), (2, shape[1]), minval=0.5, maxval=1.5)
    return oracle.Inputs(x, gx, gamma, beta, dy + 0.5)


def timers(name: str, case: oracle.Inputs) -> dict[str, timing.Timer]:
    """For the forward and for both passes, once the first rows' results have been checked."""
    norm = contenders.bare("cuda")[name]

    def both(x: Array, gx: Array, gamma: Array, beta: Array, dy: Array) -> tuple[Array, ...]:
        y, vjp = jax.vjp(lambda *moved: norm(x, *moved), gx, gamma, beta)
        y, dy = jax.lax.optimization_barrier((y, dy))  # As in a model, dy comes after y.
        return y, *vjp(dy)

    y, dgx, *_ = jax.jit(both)(*case)
    head = {name: np.asarray(a[:64] if a.ndim == 2 else a) for name, a in case._asdict().items()}
    dy = head.pop("dy")
    cases.check_peer({"y": y[:64], "dgx": dgx[:64]}, head, dy)
    return {
        "forward": contenders.jitted_timer("cuda", norm, *case[:4]),
        "both": contenders.jitted_timer("cuda", both, *case),
    }


def row(shape: tuple[int, int], dtype: str, torch: torch_peer.TorchPeer | None) -> list[object]:
    case = inputs(shape, dtype)
    found = {(name, phase): t for name in NAMES for phase, t in timers(name, case).items()}
    if torch:
        arrays = jax.device_get(case._asdict())
        dy = arrays.pop("dy")
        torch.load(arrays, dy)
        found |= {(n, p): t for p in ("forward", "both") for n, t in torch.timers(p).items()}
    names = dict.fromkeys(name for name, _ in found)
    found["copy", "both"] = contenders.jitted_timer("cuda", jnp.copy, jnp.stack(case[:2]))
    seconds = {key: each.median for key, each in timing.interleave(found, 9).items()}
    for_one_array = seconds["copy", "both"] / 4  # It reads two, and writes two.

    def cell(name: str) -> str:
        forward = seconds[name, "forward"]
        backward = seconds[name, "both"] - forward
        forward_share = FORWARD_ARRAYS * for_one_array / forward
        backward_share = BACKWARD_ARRAYS * for_one_array / backward
        return f"{forward_share:.0%} / {backward_share:.0%}"

    return [shape, dtype, f"{case.x.nbytes / for_one_array / 1e9:.0f}", *map(cell, names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--dtypes", nargs="+", choices=cases.DTYPES, default=cases.DTYPES)
    parser.add_argument("--torch", action="store_true", help="time PyTorch too, which stores dx")
    options = rehearsal.parse(parser)
    with contextlib.ExitStack() as stack:
        torch, names = None, [*NAMES.values()]
        if options.torch:
            peer = torch_peer.TorchPeer("cpu" if options.rehearse else "cuda")
            torch = stack.enter_context(contextlib.closing(peer))
            names += torch_peer.NAMES
        print(LEGEND, printing.table(["Shape", "dtype", "Copy, GB/s", *names], []), sep="\n")
        for width, dtype in itertools.product(options.widths, options.dtypes):
            rows = 16 if options.rehearse else ELEMENTS // width
            print(printing.row(row((rows, width), dtype, torch)), flush=True)


if __name__ == "__main__":
    main()
