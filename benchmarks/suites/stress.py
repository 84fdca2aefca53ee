"""Default `fit` on awkward regression problems, against additive splines and a lasso.

A seed draws a problem: its rows, columns, tails, scales, offsets, noise (even or growing), outliers,
repeats, weights, and the network's shape. The score is R2 against the noiseless target, on new rows whose
first six columns lie within the training range. Among more columns, some one is nearly always outside.
The baselines are scikit-learn's `SplineTransformer` with `RidgeCV`, and `LassoCV` on standardised columns.
"""

import argparse
import time
import warnings
from typing import Any, NamedTuple

import numpy as np

from benchmarks.report import Check, Report, Table

MARGIN = 0.1
_TEST_ROWS = 2000
# Each maps a standard normal column to one of another distribution.
_COLUMNS: dict[str, Any] = {
    "normal": lambda g: g,
    "uniform": lambda g: np.tanh(0.85 * g),
    "skewed": np.exp,
    "lognormal": lambda g: np.exp(2.5 * g),
    "heavy": lambda g: np.sinh(1.5 * g),
    "counts": lambda g: np.floor(np.exp(0.7 * g)),
    "binary": lambda g: 1.0 * (g > 0.5),
}
_CURVES: Any = lambda u: u, np.square, np.abs, np.tanh, lambda u: np.sin(2 * u), lambda u: np.exp(-(u**2))


class Draw(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    x_test: np.ndarray
    y_test: np.ndarray
    widths: list[int]
    description: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--first", type=int, default=20_000, help="the first seed (default: %(default)s)")
    parser.add_argument("--draws", type=int, default=200, help="(default: %(default)s)")


def _target(rng: np.random.Generator, kind: str, x: np.ndarray) -> np.ndarray:
    """A function of the first few columns, or for "dense" of all. Curves act on a column's ranks."""
    from scipy.stats import rankdata

    used = x if kind == "dense" else x[:, : rng.integers(1, 5)]
    sizes = rng.uniform(0.5, 1.5, used.shape[1]) * rng.choice([-1, 1], used.shape[1])
    if kind in ("linear", "dense"):
        return used / used.std(0) @ sizes
    ranks = 3.4 * (rankdata(used, axis=0) / len(x) - 0.5)
    curves = np.column_stack([_CURVES[rng.integers(len(_CURVES))](u) for u in ranks.T])
    if kind == "product":
        return curves @ sizes + ranks[:, 0] * ranks[:, -1]
    return np.sin(curves @ sizes) if kind == "nested" else curves @ sizes


def draw(seed: int) -> Draw:
    rng = np.random.default_rng(seed)
    rows = int(np.exp(rng.uniform(np.log(30), np.log(600))))
    columns = int(rng.integers(1, 7) if rng.random() < 0.8 else np.exp(rng.uniform(np.log(10), np.log(300))))
    shared, total = rng.choice([0, 0, 0.5, 0.9]), rows + _TEST_ROWS
    normal = shared * rng.normal(size=(total, 1)) + (1 - shared**2) ** 0.5 * rng.normal(size=(total, columns))
    tails = rng.choice(list(_COLUMNS), columns) if rng.random() < 0.5 else ["uniform"] * columns
    x = np.column_stack([_COLUMNS[name](g) for name, g in zip(tails, normal.T, strict=True)])
    kind = rng.choice(["linear", "dense", "additive", "additive", "product", "nested"])
    clean = _target(rng, kind, x)
    inside = ((x >= x[:rows].min(0)) & (x <= x[:rows].max(0)))[rows:, :6].all(1)
    if clean[rows:][inside].std() < 1e-3:
        return draw(int(rng.integers(1 << 40)))
    noise, size = rng.choice([0, 0.02, 0.1, 0.3, 1]), clean[:rows].std()
    growth = (
        np.exp(np.clip(clean[:rows] - clean.mean(), -2 * size, 2 * size) / size - 1)
        if rng.random() < 0.2
        else 1
    )
    y = clean[:rows] + noise * size * growth * (
        rng.standard_t(3, rows) if rng.random() < 0.25 else rng.normal(size=rows)
    )
    odd = [name for name in ("x outlier", "y outlier", "repeats", "weights", "scales") if rng.random() < 0.2]
    if "x outlier" in odd:
        x[rng.integers(rows), rng.integers(min(columns, 4))] = rng.choice([-9999, 1e6, 100])
    if "y outlier" in odd:
        y[rng.integers(rows)] += size * rng.choice([-10, 10, 30, 100])
    if "scales" in odd:
        x = (x + rng.choice([0, 10, 1000], columns)) * 10.0 ** rng.integers(-6, 7, columns)
        offset, scale = size * rng.choice([0, 1000]), 10.0 ** rng.integers(-6, 7)
        y, clean = (y + offset) * scale, (clean + offset) * scale
    index = np.repeat(np.arange(rows), rng.integers(1, 4, rows) if "repeats" in odd else 1)
    weight = (
        rng.lognormal(rng.normal(0, 3), rng.choice([0, 0.5, 1]), len(index)) if "weights" in odd else None
    )
    hidden = ([], [3], [5], [5], [8], [4, 4], [3] * 6)[rng.integers(7)]
    parts = f"{rows} rows", kind, f"noise {noise:g}", f"correlation {shared:g}", *sorted(set(tails[:4])), *odd
    tests = x[rows:][inside], clean[rows:][inside]
    return Draw(x[index], y[index], weight, *tests, [columns, *hidden, 1], ", ".join(parts))


def _r2(problem: Draw, predicted: np.ndarray) -> float:
    return float(1 - np.mean((predicted.ravel() - problem.y_test) ** 2) / problem.y_test.var())


def baselines(problem: Draw) -> list[float]:
    from sklearn.linear_model import LassoCV, RidgeCV
    from sklearn.preprocessing import SplineTransformer, StandardScaler

    weight, scores = None if problem.weight is None else problem.weight / problem.weight.mean(), []
    for features, model in (
        (SplineTransformer(), RidgeCV(np.logspace(-6, 4, 21))),
        (StandardScaler(), LassoCV()),
    ):
        with warnings.catch_warnings(action="ignore"):
            model.fit(features.fit_transform(problem.x), problem.y, sample_weight=weight)
        scores.append(_r2(problem, model.predict(features.transform(problem.x_test))))
    return scores


def ours(problem: Draw, seed: int) -> tuple[float, Any]:
    from flax import nnx

    import jaxkan
    from jaxkan._inference import activations
    from jaxkan._model.modules import to_network

    model = jaxkan.KAN(problem.widths, rngs=nnx.Rngs(seed))
    result = jaxkan.fit(model, problem.x, problem.y, sample_weight=problem.weight, progress=False)
    # On the host, since compiling each shape's forward pass would take longer than most fits.
    return _r2(problem, activations(to_network(result.model), problem.x_test.astype(np.float32))[0]), result


def run(args: argparse.Namespace) -> Report:
    rows: list[Any] = []
    for seed in range(args.first, args.first + args.draws):
        problem, start = draw(seed), time.process_time()
        (score, result), seconds = ours(problem, seed), time.process_time() - start
        others, widths = baselines(problem), "-".join(map(str, problem.widths))
        how = "additive" if result.recipe.additive else result.optimizer
        rows.append((seed, score - max(others), score, *others, widths, how, seconds, problem.description))
    header = "seed", "lead", "ours", "splines", "lasso", "widths", "by", "CPU s", "problem"
    leads = np.array([row[1] for row in rows])
    checks = [
        Check(f"R2 less the better baseline's, worst of {len(rows)}", leads.min(), at_least=-MARGIN),
        Check(f"draws more than {MARGIN} behind", int((leads < -MARGIN).sum()), at_most=0),
        Check(f"draws more than {MARGIN} ahead", int((leads > MARGIN).sum())),
        Check("median lead", float(np.median(leads))),
    ]
    worst = Table("The ten worst draws", header, sorted(rows, key=lambda row: row[1])[:10])
    return Report("Awkward problems", [worst], checks, [dict(zip(header, row, strict=True)) for row in rows])
