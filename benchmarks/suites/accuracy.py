"""Test error and time of jaxkan's default `fit` against pykan's L-BFGS, on the KAN paper's functions.

Both get the same 1,000 training rows, widths and grid schedule, in float64. Each figure is the median over
the seeds. Each of jaxkan's runs has a new process, so its time includes all compilation.
"""

import argparse
import math
from collections.abc import Sequence

from benchmarks import trials
from benchmarks.report import Bars, Check, Report, Table
from benchmarks.timing import geometric_mean
from benchmarks.trials import Results, Trial, known, ratio

GRIDS = (3, 5, 10, 20)
SEEDS = (0, 1, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    parser.add_argument(
        "--pykan-steps", type=int, default=30, help="L-BFGS steps a grid (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> Report:
    from benchmarks.functions import ACCURACY, DESCRIPTION, HELD_OUT

    options = {"ours": {}, "pykan": {"steps": args.pykan_steps}}
    results = trials.collect(
        args,
        [
            Trial(
                who,
                function.name,
                seed,
                "regress",
                {**function.problem(seed), "grids": GRIDS, **options[who]},
            )
            for function in (*ACCURACY, *HELD_OUT)
            for seed in args.seeds or SEEDS
            for who in options
        ],
    )
    tables, checks = [], []
    for title, functions in (("Main set", ACCURACY), ("Held-out set", HELD_OUT)):
        if cases := [function.name for function in functions if function.name in results.cases]:
            tables.append(_table(title, results, cases))
            checks += _checks(title, results, cases)
    described = [function.describe() for function in (*ACCURACY, *HELD_OUT) if function.name in results.cases]
    plots = [
        Bars(
            axis,
            results.cases,
            {who: [results.median(who, case, name) for case in results.cases] for who in options},
        )
        for axis, name in (("test RMSE", "rmse"), ("seconds", "seconds"))
    ]
    tables += [Table("Functions", DESCRIPTION, described), results.problems]
    return Report("Accuracy", tables, checks, results.records, plots, results.versions)


def _gain(results: Results, case: str, name: str, theirs: str = "") -> float | None:
    return ratio(results.median("pykan", case, theirs or name), results.median("ours", case, name))


def _table(title: str, results: Results, cases: Sequence[str]) -> Table:
    header = ("case", "seeds", "RMSE, ours", "RMSE, pykan", "pykan / ours", "RMSE, pykan's best grid")
    rows = [
        (
            case,
            f"{len(results.of('ours', case))}, {len(results.of('pykan', case))}",
            results.median("ours", case, "rmse"),
            results.median("pykan", case, "rmse"),
            _gain(results, case, "rmse"),
            results.median("pykan", case, "best_rmse"),
            results.median("ours", case, "seconds"),
            results.median("pykan", case, "seconds"),
            _gain(results, case, "seconds"),
        )
        for case in cases
    ]
    note = "pykan's best grid is picked by the test error, which a user could not do."
    return Table(title, (*header, "s, ours", "s, pykan", "pykan / ours"), rows, note)


def _checks(title: str, results: Results, cases: Sequence[str]) -> list[Check]:
    errors, times = (known(_gain(results, case, name) for case in cases) for name in ("rmse", "seconds"))
    hindsight = known(_gain(results, case, "rmse", "best_rmse") for case in cases)
    worst = (1 / min(errors) if min(errors) else math.inf) if errors else None
    return [
        Check(
            f"{title}: pykan's RMSE / ours, geometric mean of {len(errors)}",
            geometric_mean(errors),
            at_least=5,
        ),
        Check(f"{title}: the same with pykan's best grid", geometric_mean(hindsight)),
        Check(f"{title}: our RMSE / pykan's, worst function", worst, at_most=1.5),
        Check(f"{title}: pykan's time / ours, geometric mean", geometric_mean(times), at_least=3),
    ]
