"""A linear model on standardised inputs."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.workflows import cross_validate


def score(x: np.ndarray, y: np.ndarray, classes: bool, seed: int) -> dict[str, Any]:
    model = LogisticRegression(max_iter=2000) if classes else RidgeCV()
    return cross_validate(make_pipeline(StandardScaler(), model), x, y, classes, seed)
