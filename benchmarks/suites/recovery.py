"""How often each library gets from data to the exact formula, by fitting, pruning and snapping.

Both start from the same 1,000 rows, widths and function library, in float64. The steps are `find_formula`
in benchmarks/workflows/. A run counts as exact if its SymPy expression has an RMSE under 1e-6 on 1,000 new
rows from ranges half as wide again as the training ranges: an approximation does not extrapolate so well.
"""

import argparse
import statistics

from benchmarks import trials
from benchmarks.report import Bars, Check, Report, Table
from benchmarks.trials import Results, Trial

LIBRARIES = ("ours", "pykan")
EXACT, WIDEN = 1e-6, 1.5
SEEDS = range(3)
HEADLINE, HEADLINE_SEEDS, HEADLINE_RMSE = "exp-sin", range(10), 1e-9

add_arguments = trials.add_arguments


def share(results: Results, who: str, case: str, below: float = EXACT) -> float | None:
    """The share of seeds with an RMSE under `below`. A run that failed recovered nothing."""
    errors = results.values(who, case, "rmse")
    return statistics.fmean(error < below for error in errors) if errors else None


def run(args: argparse.Namespace) -> Report:
    from benchmarks.functions import DESCRIPTION, RECOVERY

    results = trials.collect(
        args,
        [
            Trial(who, function.name, seed, "recover", function.problem(seed, widen_test=WIDEN))
            for function in RECOVERY
            for seed in args.seeds or (HEADLINE_SEEDS if function.name == HEADLINE else SEEDS)
            for who in LIBRARIES
        ],
    )
    shares = {who: [share(results, who, case) for case in results.cases] for who in LIBRARIES}
    measured = {who: trials.known(shares[who]) for who in LIBRARIES}
    rate = {who: statistics.fmean(found) if found else None for who, found in measured.items()}
    needed = 0.9 if rate["pykan"] is None or None in shares["pykan"] else min(0.9, 2 * rate["pykan"])
    seeds = len(results.of("ours", HEADLINE))
    checks = [
        Check(
            f"{HEADLINE}: our share of {seeds} seeds with RMSE under {HEADLINE_RMSE:g}",
            share(results, "ours", HEADLINE, HEADLINE_RMSE),
            at_least=0.9,
        ),
        Check(f"pykan's recovery rate, mean of {len(measured['pykan'])} formulas", rate["pykan"]),
        Check(f"our recovery rate, mean of {len(measured['ours'])} formulas", rate["ours"], at_least=needed),
    ]

    def cells(who: str, case: str) -> tuple[object, ...]:
        errors = results.values(who, case, "rmse")
        exact = f"{sum(error < EXACT for error in errors)} of {len(errors)}"
        return exact, results.median(who, case, "rmse"), results.median(who, case, "seconds")

    header = ("case", *(f"{column}, {who}" for who in LIBRARIES for column in ("exact", "RMSE", "s")))
    rows = [(case, *cells("ours", case), *cells("pykan", case)) for case in results.cases]
    note = "RMSE and seconds are medians. Our target is twice pykan's rate, or 0.9 if that is less."
    described = [function.describe() for function in RECOVERY if function.name in results.cases]
    tables = [
        Table("Recovery", header, rows, note),
        Table("Formulas", DESCRIPTION, described),
        results.problems,
    ]
    plot = Bars("share of seeds that are exact", results.cases, shares, log=False)
    return Report("Formula recovery", tables, checks, results.records, [plot], results.versions)
