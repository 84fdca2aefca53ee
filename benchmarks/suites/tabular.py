"""The default KANRegressor and KANClassifier against their peers, on scikit-learn's data.

The peers are a linear model, splines with ridge, gradient boosting and an MLP with early stopping.
Scores are R2 or accuracy over the same five shuffled folds. The peers that need it get standardised data, and
jaxkan gets it raw. The noisy Friedman set has few rows and much noise, to show any overfitting.
On the tables of benchmarks/messy_tables.py the baseline is gradient boosting, and both get them raw.
"""

import argparse
from typing import Any

import numpy as np

from benchmarks import trials
from benchmarks.messy_tables import TABLES
from benchmarks.report import Check, Points, Report, Table
from benchmarks.trials import Trial

MODELS = ("ours", "linear", "splines", "boosting", "mlp")
MESSY_MODELS, MESSY_ROWS = ("ours", "boosting"), 3000
MARGIN = 0.02

add_arguments = trials.add_arguments


def _data_sets() -> dict[str, tuple[Any, Any, bool]]:
    """Inputs, targets, and whether the targets are classes."""
    from sklearn import datasets

    return {
        name: (x, y, classes)
        for name, (x, y), classes in (
            ("diabetes", datasets.load_diabetes(return_X_y=True, scaled=False), False),
            ("breast-cancer", datasets.load_breast_cancer(return_X_y=True), True),
            ("wine", datasets.load_wine(return_X_y=True), True),
            ("digits", datasets.load_digits(return_X_y=True), True),
            ("noisy-friedman", datasets.make_friedman1(300, noise=4.0, random_state=0), False),
        )
    }


def _trials(seed: int) -> list[Trial]:
    clean = [
        Trial(who, case, seed, "score", {"x": x, "y": y, "classes": classes, "seed": seed})
        for case, (x, y, classes) in _data_sets().items()
        for who in MODELS
    ]
    return clean + [
        Trial(
            who, case, seed, "score", draw(np.random.default_rng(seed), MESSY_ROWS)._asdict() | {"seed": seed}
        )
        for case, draw in TABLES.items()
        for who in MESSY_MODELS
    ]


def run(args: argparse.Namespace) -> Report:
    results = trials.collect(args, [trial for seed in args.seeds or (0,) for trial in _trials(seed)])

    def score(who: str, case: str) -> float | None:
        succeeded = all(outcome.ok for outcome in results.of(who, case))
        return results.median(who, case, "score") if succeeded else None

    tables, checks = [], []
    for title, models, messy in (
        ("Cross-validated score", MODELS, False),
        ("Messy tables", MESSY_MODELS, True),
    ):
        rows = []
        for case in (case for case in results.cases if (case in TABLES) == messy):
            ours, *baselines = (score(who, case) for who in models)
            best = None if None in baselines else max(trials.known(baselines))
            gap = None if ours is None or best is None else ours - best
            rows.append((case, ours, *baselines, *(results.median(who, case, "seconds") for who in models)))
            checks.append(Check(f"{case}: our score less the best baseline's", gap, at_least=-MARGIN))
        tables.append(Table(title, ("data", *models, *(f"s, {who}" for who in models)), rows))
    scores = {
        who: [score(who, case) for case in results.cases] for who in dict.fromkeys(MODELS + MESSY_MODELS)
    }
    plot = Points("R2 or accuracy", results.cases, scores, log=False)
    return Report(
        "Tabular data", [*tables, results.problems], checks, results.records, [plot], results.versions
    )
