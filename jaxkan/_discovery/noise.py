"""How large the noise is on each row, judged from a fit's residuals."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.length import length
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import Sum
from jaxkan._expressions.values import evaluate

# A residual of more than this many standard deviations marks an outlier. Gaussian noise never gets there.
_OUTLIER = 7.0
# One of more than this many is suspect: an outlier's neighbour that lies so far off shares its cause.
_SUSPECT = 3.0
# The kind of noise is chosen on this many rows.
_ROWS = 4000


class Weights(NamedTuple):
    values: np.ndarray  # one over each row's standard deviation, up to a common factor
    outliers: np.ndarray  # for each row, whether it is one
    together: np.ndarray  # for each row, whether it is an outlier among others, as on a narrow peak
    trusting: np.ndarray  # the values, with those rows at full weight


class Fit(NamedTuple):
    values: np.ndarray
    length: float = 0.0  # of its formula, which on few rows could otherwise buy any weights that suit it


def fits_of(trees: Sequence[Sum], sample: Sample) -> list[Fit]:
    return [Fit(evaluate(tree, sample.x), length(tree)) for tree in trees]


def _misfit(weight: np.ndarray, residual: np.ndarray) -> float:
    """The negative log-likelihood for noise of Laplace's distribution, with wild rows cut short."""
    z = weight * residual
    z = np.minimum(z, _OUTLIER * np.quantile(z, 0.9))
    return float(len(z) * math.log(z.mean() + 1e-300) - np.log(weight).sum())


def resolution(y: np.ndarray) -> float:
    """The step of counts or rounded readings, which show by a value that comes three times. Otherwise 0."""
    values, counts = np.unique(y, return_counts=True)
    return float(np.diff(values).min()) if len(values) > 1 and counts.max() > 2 else 0.0


def _spread(z: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Each row's standard deviation of z, whose sizes are given, unmoved by a tenth of wild rows.

    It is raised where the rows of like value scatter more, lest a wrong model of the noise make outliers.
    """
    spread = np.full(len(z), np.quantile(z, 0.9) / 1.645)
    for rows in np.array_split(np.argsort(abs(fitted), kind="stable"), np.clip(len(z) // 20, 1, 5)):
        spread[rows] = np.maximum(spread[rows], np.quantile(z[rows], 0.75) / 1.15)
    return spread


def _together(x: np.ndarray, suspect: np.ndarray) -> np.ndarray:
    """The suspect rows that adjoin another along some column, if chance would seldom make so many pairs."""
    from scipy.special import pdtrc

    found, count = np.zeros_like(suspect), int(suspect.sum())
    for column in x:
        order = np.argsort(column, kind="stable")
        pairs = np.flatnonzero(suspect[order[1:]] & suspect[order[:-1]])
        if len(pairs) and pdtrc(len(pairs) - 1, count * (count - 1) / len(order)) < 0.003 / len(x):
            found[order[np.r_[pairs, pairs + 1]]] = True
    return found


@np.errstate(all="ignore")
def weights(sample: Sample, fits: Iterable[Fit], given: bool) -> Weights:
    """The weights that best suit any of these fitted values. If `given`, the sample's own, but for outliers.

    Otherwise the variance is a fixed amount, plus a multiple of the value as for counts, or of its square
    as for a relative error. A fixed amount alone is preferred by 3 nats, the price of a rough constant.
    """

    def mixed(fitted: np.ndarray, knee: float, power: int) -> np.ndarray:
        return (1 + abs(fitted / knee) ** power) ** -0.5 if power else sample.weight[: len(fitted)]

    step, options = resolution(sample.y), []
    for values, price in fits:
        fitted = np.where(np.isfinite(values), values, np.median(sample.y))
        # No reading is known more closely than its rounding. Zeros would otherwise pass for noiseless.
        some, residual = fitted[:_ROWS], np.hypot((sample.y - fitted)[:_ROWS], step / math.sqrt(12))
        typical = max(float(np.median(abs(some))), step)
        # The knee is the value at which the two parts of the variance are equal.
        knees = typical * np.geomspace(1e-3, 30, 14) if typical > 0 and not given else ()
        for knee, power in (math.inf, 0), *itertools.product(knees, (1, 2)):
            cost = _misfit(mixed(some, knee, power), residual) + price + 3 * (power > 0)
            options.append((cost, knee, power, fitted))
    _, knee, power, fitted = min(options, key=lambda option: np.nan_to_num(option[0], nan=np.inf))
    weight, residual = mixed(fitted, knee, power), abs(sample.y - fitted)
    spread = _spread(weight * np.hypot(residual, step / math.sqrt(12)), fitted)
    spread = np.maximum(spread, 1e-9 * np.median(weight * abs(fitted)))
    z = np.nan_to_num(weight * (residual - step) / spread, posinf=0).clip(max=1e30)
    outliers = z > _OUTLIER
    together = outliers & _together(sample.x, z > _SUSPECT) if outliers.any() else outliers
    # An outlier keeps a little weight, so that it can come back if it was the fit that was wrong.
    lowered = weight / np.maximum(z / _OUTLIER, 1) ** 1.5
    size = np.linalg.norm(lowered * sample.y) / math.sqrt(len(weight)) or 1
    return Weights(lowered / size, outliers, together, np.where(together, weight, lowered) / size)


def floor(sample: Sample, rounding: float) -> float:
    """The loss that a relative error of `rounding` in y would leave."""
    return rounding**2 * float(np.mean((sample.weight * sample.y) ** 2)) + 1e-300
