"""Side-by-side timing on a noisy machine."""

import dataclasses
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

_T = TypeVar("_T")

# Runs something a number of times, and returns the seconds that one run took.
Timer = Callable[[int], float]


@dataclasses.dataclass(frozen=True)
class Ratio:
    samples: list[float]  # For each round, the ratio of two times that were taken side by side.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def interval(self) -> tuple[float, float]:
        """The sign test's 95% confidence interval for the median. It takes at least six rounds."""
        ordered, count = sorted(self.samples), len(self.samples)
        tails = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
        rank = sum(tail <= 0.025 for tail in tails)
        return (ordered[rank - 1], ordered[-rank]) if rank else (0, math.inf)


@dataclasses.dataclass(frozen=True)
class Timing:
    samples: list[float]  # One for each round.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / self.median

    def over(self, other: "Timing") -> Ratio:
        return Ratio([a / b for a, b in zip(self.samples, other.samples, strict=True)])

    def __str__(self) -> str:
        return f"{float(f'{self.median * 1e3:.3g}'):g} ±{self.spread:.0%}"


def timer(run: Callable[[], _T], wait: Callable[[_T], object] = lambda _: None) -> Timer:
    """`wait` gets the last run's result, for devices that work asynchronously."""

    def measure(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        wait(run())
        return (time.perf_counter() - start) / calls

    return measure


def interleave(
    timers: Mapping[str, Timer], rounds: int, seconds: float = 0.04
) -> dict[str, Timing]:
    """Each round samples every timer once, in a new order, so that drift affects all alike."""
    calls = {name: max(1, round(seconds / min(t(1), t(1)))) for name, t in timers.items()}
    samples: dict[str, list[float]] = {name: [] for name in timers}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(timers), len(timers)):
            # One untimed run first, so that the caches and the heap are as this timer leaves them,
            # and not as the previous one did.
            timers[name](1)
            samples[name].append(timers[name](calls[name]))
    return {name: Timing(values) for name, values in samples.items()}
