"""How an estimator treats repeated rows and sample weights, which scikit-learn requires to be equivalent.

A copy of a row says nothing new, and must not pass for evidence that there is no noise. So copies merge into
one row with their total weight. But where the inputs take few values, independent observations coincide too,
and their number is evidence. Such a table keeps its repeats.
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._fit.tables import could_coincide

# A table such as a truth table has too few distinct rows for `could_coincide` to judge. It keeps its repeats
# if no column has over `_FEW_VALUES` values, and rows occur `_OFTEN` times on average.
_FEW_VALUES, _OFTEN = 8, 4
# Repeats are expanded into at most about this many rows. Larger counts are scaled down, and become weights.
_MOST_REPEATS = 20_000


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group equal rows. Return the index of each group's first row, and the group of each row.

    The groups are ordered by their values, so the result does not depend on the order of the rows.
    """
    canonical = np.ascontiguousarray(np.where(np.isnan(rows), np.inf, rows + 0.0))
    as_bytes = canonical.view(f"V{canonical[0].nbytes}").ravel()
    return np.unique(as_bytes, return_index=True, return_inverse=True)[1:]


def observations(
    x: np.ndarray, y: np.ndarray, sample_weight: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The x, y and positive weights to train on. They do not depend on the order of the given rows."""
    weight = _checks.weights(1 if sample_weight is None else sample_weight, len(x))
    x, y, weight = (array[weight > 0] for array in (x, y, weight))
    first, group = _distinct(np.column_stack([x, y]))
    counts = np.bincount(group, weight if np.ptp(weight) else None)
    x, y, copies = x[first], y[first], np.ones(len(first), int)
    if (counts % 1 == 0).all() and 1 < counts.max() < 2**53:
        if could_coincide(np.column_stack([x, y])):
            copies = counts = counts // np.gcd.reduce(counts.astype(int))
        elif counts.mean() >= _OFTEN and all(len(np.unique(column)) <= _FEW_VALUES for column in x.T):
            copies = counts
        copies = np.ceil(copies * min(1, max(_MOST_REPEATS, len(group)) / copies.sum())).astype(int)
    index, weight = np.repeat(np.arange(len(x)), copies), counts / copies
    return x[index], y[index], weight[index] / weight.max()
