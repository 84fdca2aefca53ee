"""The default KANRegressor and KANClassifier against a linear model and an MLP, on scikit-learn's data.

Scores are R2 or accuracy over the same five shuffled folds. The baselines get standardised data, and
jaxkan gets it raw. The noisy Friedman set has few rows and much noise, to show any overfitting.
"""

import argparse
from typing import Any

from benchmarks import trials
from benchmarks.report import Bars, Check, Report, Table
from benchmarks.trials import Trial

MODELS = ("ours", "linear", "mlp")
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


def run(args: argparse.Namespace) -> Report:
    results = trials.collect(
        args,
        [
            Trial(who, case, seed, "score", {"x": x, "y": y, "classes": classes, "seed": seed})
            for case, (x, y, classes) in _data_sets().items()
            for seed in args.seeds or (0,)
            for who in MODELS
        ],
    )

    def score(who: str, case: str) -> float | None:
        succeeded = all(outcome.ok for outcome in results.of(who, case))
        return results.median(who, case, "score") if succeeded else None

    rows, checks = [], []
    for case in results.cases:
        ours, *baselines = (score(who, case) for who in MODELS)
        best = None if None in baselines else max(trials.known(baselines))
        gap = None if ours is None or best is None else ours - best
        rows.append((case, ours, *baselines, *(results.median(who, case, "seconds") for who in MODELS)))
        checks.append(Check(f"{case}: our score less the better baseline's", gap, at_least=-MARGIN))
    table = Table("Cross-validated score", ("data", *MODELS, *(f"s, {who}" for who in MODELS)), rows)
    scores = {who: [score(who, case) for case in results.cases] for who in MODELS}
    plot = Bars("R2 or accuracy", results.cases, scores, log=False)
    return Report(
        "Tabular data", [table, results.problems], checks, results.records, [plot], results.versions
    )
