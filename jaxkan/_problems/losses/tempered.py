"""A mean squared error that down-weights a few outlying targets. It is the default for a regression."""

import dataclasses

import numpy as np

from jaxkan._arrays import Array, namespace
from jaxkan._problems.losses.base import Rows, Scales
from jaxkan._problems.losses.squared import Squared

# Loggers and surveys write such numbers for a missing value.
_SENTINELS = 10.0 ** np.arange(2, 8) - 1


def _bulk(values: np.ndarray) -> np.ndarray:
    """The bulk of each column: its range (2, columns) without the five lowest and the five highest values.

    At most 5% of the rows are dropped at each end. More than five far values may be a real pattern, so they
    stay, unless they are sentinels such as -9999.
    """
    nines = np.isin(abs(values), _SENTINELS)
    values = np.where(nines & (nines.mean(0) < 0.5), np.median(values, 0), values) if nines.any() else values
    few = min(len(values) // 20, 5)
    return np.partition(values, [few, -1 - few], axis=0)[[few, -1 - few]]


def _distances(values: np.ndarray) -> np.ndarray:
    """Each value's distance from the middle of its column's bulk, in widths of the bulk; 0 if it has none."""
    low, high = _bulk(values)
    return abs(values - (low + high) / 2) / np.where(high > low, high - low, np.inf)


@dataclasses.dataclass(frozen=True)
class Tempered(Squared):
    """The squared error, except that a target far from the bulk counts by its relative error.

    One wrong target would otherwise outweigh all the rest, and the network would grow a spike to reach it. A
    far target that follows the trend of the other rows is still fitted. `low` and `high` bound each output's
    bulk.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "Tempered":
        """The loss for this table. The bulk is widened to hold the far targets that a far input explains.

        An input explains a target if it lies outside its own bulk, and at least half as far out as the
        target. A linear dependence on that input would then give such a target.
        """
        inputs, targets = _distances(x).max(1, initial=0), _bulk(y)
        explained = y[(inputs > 1) & (2 * inputs >= _distances(y).max(1))]
        targets = np.concatenate([targets, explained])
        return cls(tuple(targets.min(0).tolist()), tuple(targets.max(0).tolist()))

    def shares(self, y: Array) -> Array:
        """The factor on each target's error. It is 1 within a bulk's width of the bulk.

        Further out it is width / (4 * distance from the middle). So missing a far target altogether costs as
        much as an error of a quarter of the width.
        """
        xp, (low, high) = namespace(y), np.array([self.low, self.high], y.dtype)
        distance = abs(y - (low + high) / 2)
        far = (distance > 1.5 * (high - low)) & (high > low)
        return xp.where(far, (high - low) / 4 / xp.where(far, distance, 1), 1)

    def errors(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return self.shares(y) ** 2 * (outputs - y) / unit

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return ((self.shares(y) * (outputs - y) / unit) ** 2).mean(1)

    def reported(self, outputs: Array, y: Array, unit: Array) -> Array:
        return Squared().per_row(outputs, y)

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        return super().gauss_newton(outputs, y, unit / self.shares(y))

    def scales(self, sample: Rows, outputs: int) -> Scales:
        return super().scales(sample._replace(y=self.winsorized(sample.y)), outputs)

    def winsorized(self, y: np.ndarray) -> np.ndarray:
        """The targets, with the far ones moved to the nearest end of the bulk."""
        return np.where(self.shares(y) < 1, np.clip(y, self.low, self.high), y)
