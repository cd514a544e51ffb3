"""What more threads can gain, and what they gain here: python -m benchmarks.threads"""

import argparse
import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os

import _jax_deepnorm_native as native

from benchmarks import cases, jax_contenders, printing
from jax_deepnorm._trial import timing
from tests.support import oracle

THREADS = (16, 32, 48, 64, 96, 128)
SUM_BYTES = 2 * 4  # For each column of dgamma and dbeta.


def longest_path(shape: tuple[int, int], itemsize: int, threads: int) -> float:
    """The bytes that the busiest thread moves, for each column, forward plus backward."""
    rows = shape[0]
    forward_tasks, row_tasks, backward_tasks = native.cpu_split(*shape)

    def share(tasks: int) -> float:
        return math.ceil(tasks / threads) / tasks if tasks else 0

    path = cases.ARRAYS["forward"] * rows * itemsize * share(forward_tasks)
    path += cases.ARRAYS["backward"] * rows * itemsize * share(backward_tasks)
    if row_tasks:  # Shared by columns, after a pass that reads dy, x and gx.
        return path + 3 * rows * itemsize * share(row_tasks) + SUM_BYTES * share(backward_tasks)
    # Each task writes its sums, and adds one pair of them. At worst, the last to finish then adds a
    # pair at each level of the tree, and copies the result, while all other threads idle.
    path += (1 + 3) * SUM_BYTES * backward_tasks * share(backward_tasks)
    return path + (3 * math.ceil(math.log2(backward_tasks)) + 2) * SUM_BYTES


def best_possible() -> str:
    rows = []
    for name, shape in cases.CPU_SHAPES.items():
        forward_tasks, _, backward_tasks = native.cpu_split(*shape)
        for dtype in ("float32", "bfloat16"):
            path = functools.partial(longest_path, shape, cases.DTYPES[dtype].itemsize)
            gains = (f"{path(1) / path(threads):.1f}x" for threads in THREADS)
            rows.append([f"{name} {shape}", dtype, f"{forward_tasks}, {backward_tasks}", *gains])
    return printing.table(["shape", "dtype", "tasks", *map(str, THREADS)], rows)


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
    print("The best speed-up that the split allows, by threads. A count, not a time.\n")
    print(best_possible(), end="\n\n", flush=True)
    print(f"The measured speed-up; {printing.processor()}\n")
    print(sweep(arguments.dtype, arguments.rounds))


if __name__ == "__main__":
    main()
