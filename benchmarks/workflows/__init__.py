"""How each library does each suite's job. One module per library, with the same function names.

Every clock starts after the imports and before the model is built, so compilation counts.
"""

import runpy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

# The functions that both libraries may put on an edge: our name, and pykan's.
LIBRARY = {
    "linear": "x",
    "x^2": "x^2",
    "x^3": "x^3",
    "exp": "exp",
    "log": "log",
    "sqrt": "sqrt",
    "sin": "sin",
    "tanh": "tanh",
    "abs": "abs",
}


def rmse(predicted: Any, y: np.ndarray) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted).reshape(y.shape) - y) ** 2)))


def adapted(
    file: Path, function: str, x_test: np.ndarray, y_test: np.ndarray, **problem: Any
) -> dict[str, Any]:
    """Time and score a user's `regress` or `classify`, which trains and returns a function that predicts."""
    train = runpy.run_path(str(file)).get(function)
    if train is None:
        raise ValueError(f"{file} has no function {function}, which this suite calls.")
    start = time.perf_counter()
    predict = train(**problem)
    # Training that runs in the background ends no later than this.
    np.asarray(predict(problem["x"]))
    seconds = time.perf_counter() - start
    outputs = np.asarray(predict(x_test)).reshape(y_test.shape)
    if function == "classify":
        return {"seconds": seconds, "accuracy": float(np.mean((outputs > 0) == y_test))}
    return {"seconds": seconds, "rmse": rmse(outputs, y_test)}


def formula_rmse(expression: Any, symbols: Sequence[Any], x: np.ndarray, y: np.ndarray) -> float:
    """The error of the written formula, evaluated by SymPy and not by the library that found it."""
    import sympy

    with np.errstate(all="ignore"):
        return rmse(np.broadcast_to(sympy.lambdify(list(symbols), expression, "numpy")(*x.T), len(x)), y)


def cross_validate(estimator: Any, x: np.ndarray, y: np.ndarray, classes: bool, seed: int) -> dict[str, Any]:
    """Mean accuracy or R2 over five shuffled folds, and the time for all five."""
    from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score

    folds = (StratifiedKFold if classes else KFold)(5, shuffle=True, random_state=seed)
    start = time.perf_counter()
    scores = cross_val_score(estimator, x, y, cv=folds, error_score="raise")
    return {"score": float(scores.mean()), "seconds": time.perf_counter() - start, "folds": scores.tolist()}
