"""What more threads gain on this machine: python -m benchmarks.cpu.threads"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import os

from benchmarks import cases, printing, timing
from benchmarks.cpu import times
from benchmarks.cpu.calls import CALLS


@functools.lru_cache(maxsize=1)
def timer(shape: tuple[int, int], dtype: str) -> timing.Timer:
    return times.timer(CALLS["bare"], None, *times.inputs(CALLS["bare"], shape, dtype), "both")


def sample(shape: tuple[int, int], dtype: str, calls: int) -> float:
    return timer(shape, dtype)(calls)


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

        def ask(count: str, shape: tuple[int, int], calls: int) -> float:
            return processes[count].submit(sample, shape, dtype, calls).result()

        for shape in cases.MAIN_SHAPES:
            timers = {count: functools.partial(ask, count, shape) for count in processes}
            one, *more = timing.interleave(timers, rounds).values()
            rows.append([shape, one, *(f"{one.over(t).median:.2f}x" for t in more)])
    return printing.table([dtype, "ms on 1 thread", *(f"on {count}" for count in counts[1:])], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu.threads", description=__doc__)
    parser.add_argument("--dtype", choices=cases.DTYPES, default="float32")
    parser.add_argument("--rounds", type=int, choices=range(2, 1000), metavar="N", default=15)
    arguments = parser.parse_args()
    print(f"The measured speed-up; {printing.processor()}\n")
    print(sweep(arguments.dtype, arguments.rounds))


if __name__ == "__main__":
    main()
