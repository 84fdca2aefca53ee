"""Additive cubic splines with a cross-validated ridge penalty: a KAN of one layer, by other means."""

from typing import Any

import numpy as np
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from benchmarks.workflows import cross_validate


def score(x: np.ndarray, y: np.ndarray, classes: bool, seed: int) -> dict[str, Any]:
    model = (RidgeClassifierCV if classes else RidgeCV)(np.logspace(-4, 3, 15))
    return cross_validate(make_pipeline(SplineTransformer(), model), x, y, classes, seed)
