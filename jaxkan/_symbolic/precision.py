"""How well the data fix a formula's constants, and how many digits each needs in print."""

import math
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.refit import inverse
from jaxkan._expressions.writing import decimal
from jaxkan._symbolic.forest import Forest

# Significant digits. 17 of them reproduce any float64 exactly.
_LEAST_DIGITS, _ALL_DIGITS = 3, 17
# Printing may move a formula by a tenth of its error, or by this share of the target's spread.
_NEGLIGIBLE = 5e-7
# The most numbers in a Jacobian. A longer formula is measured on fewer of its rows.
_MOST_VALUES = 2_000_000


class Evidence(NamedTuple):
    """What is needed of the training rows to find a formula's standard errors and printed digits."""

    columns: np.ndarray  # (in_features, n)
    # (n, out, out). For each row, `root.T @ root` is the Fisher information about its outputs.
    root: np.ndarray
    slack: np.ndarray  # (out, n): how far printing may move the outputs, in the root mean square


def of_regression(forest: Forest, columns: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Evidence:
    """The `Evidence` of targets y (out, n), whose noise is in proportion to 1 / `weight` (n,).

    The size of the noise is estimated from the residuals.
    """
    residual, (outputs, rows) = forest(columns) - y, y.shape

    def size(values: np.ndarray) -> np.ndarray:
        return np.sqrt((values**2).mean(1, keepdims=True))

    def slack(weight: np.ndarray) -> np.ndarray:
        middle = np.average(y, 1, weight**2, keepdims=True)
        spread = size(weight * (y - middle)) + 1e-9 * size(weight * y)
        return np.maximum(0.1 * size(weight * residual), _NEGLIGIBLE * spread + 1e-150) / weight

    with np.errstate(all="ignore"):
        spare = max(rows - len(forest.constants) / outputs, 0)
        root = (
            weight * math.sqrt(spare / rows) / np.maximum(size(weight * residual), 1e-100 * size(weight * y))
        )
        # The slack protects both the weighted and the unweighted error.
        both = (slack(weight) ** -2 + slack(np.ones(rows)) ** -2) ** -0.5
    return Evidence(columns, np.nan_to_num(root, posinf=0).T[:, :, None] * np.eye(outputs), both)


def of_classifier(columns: np.ndarray, root: np.ndarray) -> Evidence:
    """The `Evidence` of a classifier.

    Printing may move a logit by 0.03, and so a probability by under 0.01.
    """
    return Evidence(columns, root, np.full(root.shape[1::-1], 0.03))


class Precision(NamedTuple):
    """The standard error of each free constant, and the significant digits to print it with."""

    standard_errors: tuple[float, ...]
    digits: tuple[int, ...]


def _rounded(value: float, digits: int) -> float:
    return math.copysign(float(decimal(value, digits)), value)


def _digits(values: list[float], gram: np.ndarray, allowed: float) -> list[int]:
    """The significant digits for each value, such that the rounding errors d have d^T gram d <= `allowed`.

    It adds one digit at a time, to the value whose rounding does most harm.
    """
    # A number under a million loses nothing in length by showing all of its whole part.
    digits = [max(_LEAST_DIGITS, len(f"{abs(v):.0f}") * (abs(v) < 999_999)) for v in values]
    shifts = np.array([_rounded(v, d) - v for v, d in zip(values, digits, strict=True)])
    while not shifts @ gram @ shifts <= allowed and shifts.any():
        harm = np.where(shifts != 0, np.nan_to_num(abs(shifts) * np.sqrt(gram.diagonal())), -1)
        worst = int(harm.argmax())
        digits[worst] += 1
        shifts[worst] = _rounded(values[worst], digits[worst]) - values[worst]
    return digits


@np.errstate(all="ignore")
def measure(forest: Forest, evidence: Evidence) -> Precision:
    """Each constant's standard error, and the digits that keep the printed outputs within the slack.

    The variances are the diagonal of the inverse Fisher information, (J^T root^T root J)^-1, where J is the
    outputs' Jacobian by the constants.
    """
    values, (outputs, rows) = forest.constants, evidence.slack.shape
    if not values:
        return Precision((), ())
    some = slice(None, None, math.ceil(rows / max(_MOST_VALUES // (len(values) * outputs), 4 * len(values))))
    jacobian = forest.jacobian(evidence.columns[:, some])
    whitened = np.einsum("nij,cjn->cin", evidence.root[some], jacobian).reshape(len(values), -1)
    variances = inverse(whitened @ whitened.T * rows / jacobian.shape[2]).diagonal()
    errors = np.where(whitened.any(1) & (variances > 0), np.sqrt(variances), np.inf)

    scaled = (jacobian / evidence.slack[:, some]).reshape(len(values), -1)
    gram, exact = scaled @ scaled.T / jacobian.shape[2], forest(evidence.columns)
    # The quadratic model misses a pole or the edge of a domain, so the rounded formula is tried on the rows.
    for allowed in (0.9, 0.1, 1e-3, 1e-6, 1e-10):
        digits = _digits(values, gram, allowed)
        moved = forest.with_constants(map(_rounded, values, digits))(evidence.columns) - exact
        if ((moved / evidence.slack) ** 2).mean(1).max() <= 1:
            return Precision(tuple(errors.tolist()), tuple(digits))
    return Precision(tuple(errors.tolist()), (_ALL_DIGITS,) * len(values))
