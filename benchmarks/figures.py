"""A measured figure with its spread, and arithmetic that carries the spread along."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Figure:
    """A value, and the range within which repeated measurements of it fell."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, runs: Sequence[float]) -> Self:
        """The median and the whole range of a few runs."""
        return cls(float(statistics.median(runs)), float(min(runs)), float(max(runs)))

    def scaled(self, factor: float) -> "Figure":
        return Figure(self.value * factor, self.low * factor, self.high * factor)


def quotient(top: Figure | None, bottom: Figure | None) -> Figure | None:
    """top / bottom, or None if either is unknown. An infinite top is a peer's failure and earns nothing."""
    if top is None or bottom is None or math.isinf(top.value):
        return None
    pairs = (top.value, bottom.value), (top.low, bottom.high), (top.high, bottom.low)
    return Figure(*(a / b if b else math.inf for a, b in pairs))


def combined(how: Callable[[list[float]], float | None], figures: Iterable[Figure | None]) -> Figure | None:
    """`how`, such as `min`, of the known figures' values, of their lows and of their highs.

    The errors are not averaged away, since a drifting machine moves the figures of one run together.
    """
    rows = [(figure.value, figure.low, figure.high) for figure in figures if figure is not None]
    return Figure(*(how(list(column)) or 0.0 for column in zip(*rows, strict=True))) if rows else None
