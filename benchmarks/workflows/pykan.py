"""pykan's side of the suites, through its own `fit`, with no checkpoints written."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kan import KAN

from benchmarks.workflows import LIBRARY, formula_rmse, rmse

# PyTorch imports its compiler with the first optimiser, and imports are on no one's clock.
torch.optim.SGD([torch.zeros(1)])


def _new(widths: Sequence[int], grid: int, seed: int, dtype: Any = torch.float64) -> Any:
    torch.set_default_dtype(dtype)
    return KAN(list(widths), grid=grid, k=3, seed=seed, auto_save=False)


def _dataset(x: np.ndarray, y: np.ndarray, test_rows: int = 2) -> dict[str, Any]:
    """`fit` evaluates its test set at every step, so it gets only a token one."""
    inputs, labels = torch.as_tensor(x), torch.as_tensor(y)
    test = {"test_input": inputs[:test_rows], "test_label": labels[:test_rows]}
    return {"train_input": inputs, "train_label": labels, **test}


def _look_at(model: Any, data: dict[str, Any]) -> Any:
    """Fill the hidden cache, which `refine`, `prune` and `auto_symbolic` read, with the training rows."""
    model.save_act = True
    model(data["train_input"])
    return model


def _predict(model: Any, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return model(torch.as_tensor(x)).numpy()


def regress(
    widths: Sequence[int],
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    seed: int,
    grids: Sequence[int],
    steps: int,
    restarts: int,
    restart_steps: int,
) -> dict[str, Any]:
    """L-BFGS for `steps` on each grid in turn, from the start with the least training error.

    The curve has the seconds and the test error after every step. Testing is not on the clock.
    """
    data, curve, start = _dataset(x, y), [], time.perf_counter()

    def train(model: Any, steps: int) -> Any:
        def watch() -> Any:
            nonlocal start
            seconds = time.perf_counter() - start
            curve.append((seconds, rmse(_predict(model, x_test), y_test)))
            start = time.perf_counter() - seconds
            return torch.zeros(())

        # A run that diverges can end in a failed least-squares solve. What it reached before still counts.
        with contextlib.suppress(torch.linalg.LinAlgError, UnboundLocalError):
            model.speed().fit(data, opt="LBFGS", steps=steps, metrics=[watch])
        return model

    starts = [train(_new(widths, grids[0], seed * restarts + n), restart_steps) for n in range(restarts)]
    model = train(min(starts, key=lambda one: np.nan_to_num(rmse(_predict(one, x), y), nan=np.inf)), steps)
    for grid in grids[1:]:
        if not np.isfinite(curve[-1][1]):
            break
        model = train(_look_at(model, data).refine(grid), steps)
    seconds, best = min(curve, key=lambda point: np.nan_to_num(point[1], nan=np.inf))
    return {"rmse": best, "seconds": seconds, "total_seconds": curve[-1][0], "curve": curve}


def snap(
    widths: Sequence[int],
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    seed: int,
) -> dict[str, Any]:
    """Train a model, time `auto_symbolic` on it, and return it too, so that jaxkan gets the very same one."""
    data = _dataset(x, y)
    model = _new(widths, 5, seed)
    model.fit(data, opt="LBFGS", steps=30)
    model.saveckpt("model")
    checkpoint = {path.name: path.read_bytes().hex() for path in Path().glob("model_*")}
    spline_rmse = rmse(_predict(model, x_test), y_test)

    start = time.perf_counter()
    _look_at(model, data).auto_symbolic(lib=list(LIBRARY.values()))
    seconds = time.perf_counter() - start

    def error() -> float:
        expressions, symbols = model.symbolic_formula()
        return formula_rmse(expressions[0], symbols, x_test, y_test)

    # to_formula also tunes the constants, so pykan gets to do that, off the clock.
    errors = [error()]
    model.fit(data, opt="LBFGS", steps=30, update_grid=False)
    errors.append(error())
    best = min((error for error in errors if np.isfinite(error)), default=np.inf)
    return {
        "seconds": seconds,
        "rmse": best,
        "untuned_rmse": errors[0],
        "spline_rmse": spline_rmse,
        "checkpoint": checkpoint,
    }


def classify(
    widths: Sequence[int],
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    seed: int,
    target: float,
    patience: float,
    check_every: int,
    **options: Any,
) -> dict[str, Any]:
    """Train until the test accuracy reaches `target`, or for `patience` seconds. `options` go to `fit`."""
    data = _dataset(x, y.astype(np.float32), test_rows=options.get("batch", 2))
    start = time.perf_counter()
    model = _new(widths, 5, seed, torch.float32).speed()
    steps, curve = 0, []

    def watch() -> Any:
        nonlocal start, steps
        steps += 1
        if steps % check_every == 0:
            seconds = time.perf_counter() - start
            accuracy = float(np.mean((_predict(model, x_test) > 0) == y_test))
            curve.append((seconds, accuracy))
            if accuracy >= target or seconds > patience:
                raise StopIteration
            # Checking the accuracy is no part of training, so the clock is put back.
            start = time.perf_counter() - seconds
        return torch.zeros(())

    with contextlib.suppress(StopIteration):
        model.fit(
            data, steps=10**9, log=10**9, loss_fn=torch.nn.BCEWithLogitsLoss(), metrics=[watch], **options
        )
    return {"seconds": curve[-1][0], "accuracy": curve[-1][1], "curve": curve}
