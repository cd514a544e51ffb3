"""What more threads gain on this machine: python -m benchmarks.threads"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os

from benchmarks import cases, jax_contenders, printing
from jax_deepnorm._trial import timing
from tests.support import oracle


@functools.lru_cache(maxsize=1)
def timer(name: str, dtype: str) -> timing.Timer:
    case = oracle.inputs(cases.MAIN_SHAPES[name], cases.DTYPES[dtype])
    return jax_contenders.timers("ours", case)["both"]


def sample(name: str, dtype: str, calls: int) -> float:
    return timer(name, dtype)(calls)


def sweep(dtype: str, rounds: int) -> str:
    """XLA sizes its pool by the cores that a process may use, so each count has its own process."""
    cores, rows = sorted(os.sched_getaffinity(0)), []
    counts = sorted({len(cores), *(2**power for power in range(len(cores).bit_length()))})
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {
            str(count): stack.enter_context(
                concurrent.futures.ProcessPoolExecutor(
                    1, spawn, os.sched_setaffinity, (0, cores[:count])
                )
            )
            for count in counts
        }

        def ask(count: str, name: str, calls: int) -> float:
            return processes[count].submit(sample, name, dtype, calls).result()

        for name, shape in cases.MAIN_SHAPES.items():
            timers = {count: functools.partial(ask, count, name) for count in processes}
            one, *more = timing.interleave(timers, rounds).values()
            rows.append([f"{name} {shape}", one, *(f"{one.over(t).median:.2f}x" for t in more)])
    return printing.table([dtype, "ms on 1 thread", *(f"on {count}" for count in counts[1:])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--dtype", choices=cases.DTYPES, default="float32")
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=15)
    arguments = parser.parse_args()
    print(f"The measured speed-up; {printing.processor()}\n")
    print(sweep(arguments.dtype, arguments.rounds))


if __name__ == "__main__":
    main()
