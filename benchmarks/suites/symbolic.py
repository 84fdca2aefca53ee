"""`to_formula` against pykan's `auto_symbolic`, on the same trained model and function library.

pykan trains each model and saves it, and jaxkan opens that checkpoint with `from_pykan`, so pykan's side
must be run or stored first. `to_formula` also tunes the formula's constants, on its clock. pykan may do
so with 30 L-BFGS steps, off its clock, and is given the better of its errors before and after.
"""

import argparse

from benchmarks import trials
from benchmarks.report import Check, Points, Report, Table
from benchmarks.trials import Trial, known, ratio

SEEDS = (0, 1, 2)

# Two formulas with errors under this are both exact, and differ only by rounding.
ROUNDING = 1e-9

_TIMES = {
    "ours, cold": ("ours", "seconds"),
    "ours, compiled": ("ours", "compiled_seconds"),
    "pykan": ("pykan", "seconds"),
}
_ERRORS = {
    "ours": ("ours", "rmse"),
    "pykan": ("pykan", "rmse"),
    "pykan, untuned": ("pykan", "untuned_rmse"),
    "splines in jaxkan": ("ours", "spline_rmse"),
    "splines in pykan": ("pykan", "spline_rmse"),
}

add_arguments = trials.add_arguments


def run(args: argparse.Namespace) -> Report:
    from benchmarks.functions import DESCRIPTION, SYMBOLIC

    results = trials.collect(
        args,
        [
            Trial(who, function.name, seed, "snap", function.problem(seed), borrows)
            for function in SYMBOLIC
            for seed in args.seeds or SEEDS
            for who, borrows in (("pykan", None), ("ours", ("pykan", "checkpoint")))
        ],
    )
    cases = results.cases
    times, errors = (
        {
            column: [results.median(who, case, name) for case in cases]
            for column, (who, name) in columns.items()
        }
        for columns in (_TIMES, _ERRORS)
    )

    def least(tops: list[float | None], bottoms: list[float | None]) -> float | None:
        return min(known(map(ratio, tops, bottoms)), default=None)

    theirs, ours = (
        [None if e is None else max(e, ROUNDING) for e in errors[who]] for who in ("pykan", "ours")
    )
    checks = [
        Check(
            "pykan's time / ours once compiled, worst case",
            least(times["pykan"], times["ours, compiled"]),
            20,
        ),
        Check("pykan's time / ours from cold, worst case", least(times["pykan"], times["ours, cold"]), 5),
        Check("pykan's RMSE / ours, worst case", least(theirs, ours), 1),
    ]
    tables = [
        Table("Seconds", ("case", *times), list(zip(cases, *times.values(), strict=True))),
        Table("Test RMSE", ("case", *errors), list(zip(cases, *errors.values(), strict=True))),
        Table(
            "Models", DESCRIPTION, [function.describe() for function in SYMBOLIC if function.name in cases]
        ),
        results.problems,
    ]
    plots = [Points("seconds", cases, times), Points("test RMSE", cases, errors)]
    return Report("From splines to a formula", tables, checks, results.records, plots, results.versions)
