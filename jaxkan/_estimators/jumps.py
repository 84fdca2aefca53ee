"""Thresholds at which a target jumps, found in the residuals of a smooth model."""

from typing import NamedTuple

import numpy as np

# The threshold of the test, in standard errors. Noise alone reaches it in about one column of a thousand.
_SIGNIFICANT = 4.5
# The gap of each jump takes knots from the rest of its column, so a column gets only a few.
_MOST_IN_A_COLUMN = 3
# A window has a twentieth of the rows, and so is well inside one interval of the default grid.
_WINDOW_SHARE, _SMALLEST_WINDOW = 0.05, 20


class Jump(NamedTuple):
    """The target jumps between these neighbouring values of this column."""

    column: int
    below: float
    above: float


def _contrasts(residuals: np.ndarray, window: int) -> np.ndarray:
    """Welch's t statistic between the `window` rows before each gap and those after it: (rows - 1,).

        t = |mean after - mean before| / sqrt((variance after + variance before) / window)

    With several outputs it is the largest. It is 0 near the ends, where a window does not fit.
    """
    sums, squares = (np.pad(part.cumsum(0), ((1, 0), (0, 0))) for part in (residuals, residuals**2))
    means, spreads = ((total[window:] - total[:-window]) / window for total in (sums, squares))
    variances = np.maximum(spreads - means**2, 0) / window + 1e-300
    found = abs(means[window:] - means[:-window]) / np.sqrt(variances[window:] + variances[:-window])
    return np.pad(found.max(1), window - 1)


def find_jumps(x: np.ndarray, residuals: np.ndarray) -> tuple[Jump, ...]:
    """The jumps in the columns of `x`, given the residuals (rows, outputs).

    A smooth curve passes through the middle of a jump, so its residuals change sign there. This is the
    moving sum test for change points (Eichinger and Kirch 2018).
    """
    window, jumps = max(int(_WINDOW_SHARE * len(x)), _SMALLEST_WINDOW), []
    residuals = np.clip(residuals, *np.quantile(residuals, [0.01, 0.99], axis=0))
    for number, column in enumerate(x.T if len(x) >= 4 * window else ()):
        values = column[order := np.argsort(column, kind="stable")]
        gaps = np.diff(values) > 0
        # A column with five values or fewer is skipped, since a spline can take any values at so few points.
        contrasts = _contrasts(residuals[order], window) * gaps * (gaps.sum() > 4)
        for _ in range(_MOST_IN_A_COLUMN):
            if contrasts[at := int(contrasts.argmax())] > _SIGNIFICANT:
                jumps.append(Jump(number, float(values[at]), float(values[at + 1])))
                contrasts[max(at - 2 * window, 0) : at + 2 * window] = 0
    return tuple(jumps)
