"""jaxkan's side of the suites. Each call has a process of its own, so nothing is compiled beforehand."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkan
from benchmarks.workflows import LIBRARY, cross_validate, formula_rmse, rmse


def regress(
    widths: Sequence[int],
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    seed: int,
    grids: Sequence[int],
) -> dict[str, Any]:
    with jax.enable_x64():
        start = time.perf_counter()
        model = jaxkan.KAN(list(widths), grid=grids[0], param_dtype=jnp.float64, rngs=nnx.Rngs(seed))
        model = jax.block_until_ready(jaxkan.fit(model, x, y, grids=grids, seed=seed).model)
        seconds = time.perf_counter() - start
        return {"rmse": rmse(jaxkan.predict(model, x_test), y_test), "seconds": seconds}


def discover(x: np.ndarray, y: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    start, cpu_start = time.perf_counter(), time.process_time()
    found = jaxkan.discover(x, y, names)
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    best = found.best
    return {"expression": best.expressions[0], "formula": str(best), "is_law": found.is_law, **times}


def snap(
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    checkpoint: Mapping[str, str],
    **_: Any,
) -> dict[str, Any]:
    """Time `to_formula`, twice, on the model that pykan trained."""
    for name, content in checkpoint.items():
        Path(name).write_bytes(bytes.fromhex(content))
    with jax.enable_x64():
        model = jaxkan.from_pykan("model")
        seconds = []
        for _call in range(2):
            start = time.perf_counter()
            formula = jaxkan.to_formula(model, x, y, library=tuple(LIBRARY))
            expression = formula.expressions[0]
            seconds.append(time.perf_counter() - start)
        return {
            "seconds": seconds[0],
            "compiled_seconds": seconds[1],
            "rmse": formula_rmse(expression, formula.symbols, x_test, y_test),
            "spline_rmse": rmse(jaxkan.predict(model, x_test), y_test),
        }


def classify(
    widths: Sequence[int],
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    seed: int,
    **options: Any,
) -> dict[str, Any]:
    """One whole `fit`, which gets `options`."""
    start = time.perf_counter()
    model = jaxkan.KAN(list(widths), rngs=nnx.Rngs(seed))
    model = jax.block_until_ready(jaxkan.fit(model, x, y, loss="binary", seed=seed, **options).model)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "accuracy": float(np.mean((jaxkan.predict(model, x_test) > 0) == y_test))}


def score(
    x: np.ndarray, y: np.ndarray, classes: bool, seed: int, categories: Sequence[int] = ()
) -> dict[str, Any]:
    from jaxkan.sklearn import KANClassifier, KANRegressor

    kind = KANClassifier if classes else KANRegressor
    return cross_validate(kind(categorical_features=categories), x, y, classes, seed)
