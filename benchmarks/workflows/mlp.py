"""scikit-learn's default MLP, trained to convergence on standardised inputs and targets."""

from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.workflows import cross_validate


def score(x: np.ndarray, y: np.ndarray, classes: bool, seed: int) -> dict[str, Any]:
    model = (MLPClassifier if classes else MLPRegressor)(max_iter=2000, random_state=seed)
    if not classes:
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return cross_validate(make_pipeline(StandardScaler(), model), x, y, classes, seed)
