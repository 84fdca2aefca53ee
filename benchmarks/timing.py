"""Timing in the current process. A timed function must block until its result is ready."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median and the quartiles of `count` calls."""

    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0], 1)
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, len(samples))

    def __str__(self) -> str:
        """The median, with half the interquartile range as a share of it."""
        spread = f" ±{(self.high - self.low) / 2 / self.median:.0%}" if self.count > 1 else ""
        return duration(self.median) + spread


def duration(seconds: float) -> str:
    """Three significant figures, in ms below a second."""
    return f"{1e3 * seconds:.3g} ms" if seconds < 0.9995 else f"{float(f'{seconds:.3g}'):g} s"


def once(function: Callable[[], object]) -> float:
    """Seconds for one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def sample(function: Callable[[], object], seconds: float) -> list[float]:
    """The times of as many calls as fill `seconds`, and of one at least."""
    end = time.perf_counter() + seconds
    samples = [once(function)]
    while time.perf_counter() < end:
        samples.append(once(function))
    return samples


def interleave(
    functions: Mapping[str, Callable[[], object]], *, seconds: float = 1.0, rounds: int = 5
) -> dict[str, Timing]:
    """Warm each function up, then time them in turns, so that a drifting machine treats all alike.

    Args:
        functions: The contestants, by name.
        seconds: The time given to each, over all rounds.
        rounds: The number of turns that each gets.
    """
    for function in functions.values():
        function()
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            samples[name] += sample(function, seconds / rounds)
    return {name: Timing.of(times) for name, times in samples.items()}


def geometric_mean(ratios: Iterable[float]) -> float | None:
    """The geometric mean, or None of nothing. One zero, as from a failed run, makes it zero."""
    values = list(ratios)
    if 0 in values:
        return 0.0
    return statistics.geometric_mean(values) if values else None
