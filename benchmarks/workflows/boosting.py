"""scikit-learn's default HistGradientBoosting, which takes gaps and categories as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from benchmarks.workflows import cross_validate


def score(
    x: np.ndarray, y: np.ndarray, classes: bool, seed: int, categories: Sequence[int] = ()
) -> dict[str, Any]:
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    return cross_validate(
        kind(categorical_features=categories or None, random_state=seed), x, y, classes, seed
    )
