"""How large the noise is on each row, judged from a fit's residuals."""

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
# The kind of noise is chosen on this many rows.
_ROWS = 4000


class Weights(NamedTuple):
    values: np.ndarray  # one over each row's standard deviation, up to a common factor
    outliers: np.ndarray  # for each row, whether it is one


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


@np.errstate(all="ignore")
def weights(sample: Sample, fits: Iterable[Fit], given: bool) -> Weights:
    """The weights that best suit any of these fitted values. If `given`, the sample's own, but for outliers.

    Otherwise the variance is `a + b * fitted**2`: noise is a fixed amount, a share of the value, or the
    most likely mixture. A fixed amount is preferred by 3 nats, the price of one more rough constant.
    """

    def mixed(fitted: np.ndarray, knee: float) -> np.ndarray:
        return sample.weight[: len(fitted)] if knee == math.inf else 1 / np.hypot(1, fitted / knee)

    options = []
    for values, price in fits:
        fitted = np.where(np.isfinite(values), values, np.median(sample.y))
        some, residual = fitted[:_ROWS], abs(sample.y - fitted)[:_ROWS]
        typical = np.median(abs(some))
        # The knee is the value at which the two kinds of noise are equal.
        for knee in math.inf, *(typical * np.geomspace(1e-3, 30, 14) if typical > 0 and not given else ()):
            options.append(
                (_misfit(mixed(some, knee), residual) + price + 3 * (knee < math.inf), knee, fitted)
            )
    _, knee, fitted = min(options, key=lambda option: np.nan_to_num(option[0], nan=np.inf))
    weight, residual = mixed(fitted, knee), abs(sample.y - fitted)
    # The standard deviation comes from the smallest nine tenths, and is never less than rounding.
    spread = max(np.quantile(weight * residual, 0.9) / 1.645, 1e-9 * np.median(weight * abs(fitted)))
    far = np.nan_to_num(weight * residual / (_OUTLIER * spread), posinf=0).clip(max=1e30)
    # An outlier keeps a little weight, so that it can come back if it was the fit that was wrong.
    weight = weight / np.maximum(far, 1) ** 1.5
    return Weights(weight / (np.linalg.norm(weight * sample.y) / math.sqrt(len(weight)) or 1), far > 1)


def floor(sample: Sample, rounding: float) -> float:
    """The loss that a relative error of `rounding` in y would leave."""
    return rounding**2 * float(np.mean((sample.weight * sample.y) ** 2)) + 1e-300
