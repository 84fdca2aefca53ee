"""scikit-learn's default MLP on standardised inputs and targets, stopped early on held-out rows."""

from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.workflows import cross_validate

# Epochs. A small table's epoch is a step or two, so the default of 10 stops before the network has learnt.
_PATIENCE = 100


def score(x: np.ndarray, y: np.ndarray, classes: bool, seed: int) -> dict[str, Any]:
    model = (MLPClassifier if classes else MLPRegressor)(
        max_iter=2000, early_stopping=True, n_iter_no_change=_PATIENCE, random_state=seed
    )
    if not classes:
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return cross_validate(make_pipeline(StandardScaler(), model), x, y, classes, seed)
