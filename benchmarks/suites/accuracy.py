"""Test error against time, for jaxkan's default `fit` and pykan's L-BFGS, on the KAN paper's functions.

Both get the same 1,000 training rows, widths and grids, in float64. pykan follows the function-fitting
example of its authors: 200 steps on each of the grids 3, 10, 20, 50 and 100. Like `fit`, it first tries up to
twelve starts on the coarsest grid. It is then credited with the least test error of any step, and with the
time up to that step, which a user could not know. jaxkan is scored on the model that it returns, and its time
includes all start-up. Each figure is the median over the seeds.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import implementations, trials
from benchmarks.figures import Figure, combined, quotient
from benchmarks.report import Check, Points, Report, Table
from benchmarks.timing import geometric_mean
from benchmarks.trials import Results, Trial

GRIDS = (3, 10, 20, 50, 100)
SEEDS = (0, 1, 2)
# The authors' example finds that the loss on the coarsest grid has levelled off after this many steps.
RESTART_STEPS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    implementations.add_adapter_argument(parser)
    add = parser.add_argument
    add("--pykan-steps", type=int, default=200, help="L-BFGS steps a grid (default: %(default)s)")
    add("--pykan-restarts", type=int, default=12, help="starts on the first grid (default: %(default)s)")


def run(args: argparse.Namespace) -> Report:
    from benchmarks.functions import ACCURACY, DESCRIPTION, HELD_OUT

    recipe = {"steps": args.pykan_steps, "restarts": args.pykan_restarts, "restart_steps": RESTART_STEPS}
    options: dict[str, dict[str, int]] = {"ours": {}, "pykan": recipe} | {
        name: {} for name, _ in args.adapter
    }
    results = trials.collect(
        args,
        [
            Trial(who, function.name, seed, "regress", {**function.problem(seed), "grids": GRIDS, **extra})
            for function in (*ACCURACY, *HELD_OUT)
            for seed in args.seeds or SEEDS
            for who, extra in options.items()
        ],
    )
    names, tables, checks = list(options), [], []
    for title, functions in (("Main set", ACCURACY), ("Held-out set", HELD_OUT)):
        if cases := [function.name for function in functions if function.name in results.cases]:
            tables.append(_table(title, results, cases, names))
            checks += _checks(title, results, cases, names[2:])
    described = [function.describe() for function in (*ACCURACY, *HELD_OUT) if function.name in results.cases]
    gains = {who: [_gain(results, who, case, "rmse") for case in results.cases] for who in names[1:]}
    gains["pykan, at equal time"] = [_gain_at_equal_time(results, case) for case in results.cases]
    plots: list[Callable[[Any], None]] = [
        Points("test RMSE relative to ours", results.cases, gains, reference=1),
        lambda axes: _plot_curves(axes, results),
    ]
    tables += [Table("Functions", DESCRIPTION, described), results.problems]
    return Report("Accuracy", tables, checks, results.records, plots, results.versions)


def _gain(results: Results, who: str, case: str, name: str) -> Figure | None:
    return quotient(results.figure(who, case, name), results.figure("ours", case, name))


def _best_by(curve: Sequence[Sequence[Any]], seconds: float) -> float:
    """The least error of the steps that began within this time."""
    began = [0.0, *(time for time, _ in curve)]
    errors = (error for (_, error), start in zip(curve, began, strict=False) if start <= seconds)
    return min(trials.known(errors), default=math.inf)


def _at_equal_time(results: Results, case: str) -> Figure | None:
    """pykan's test error when it has had as long as jaxkan took."""
    seconds = results.median("ours", case, "seconds")
    curves = [run.value["curve"] for run in results.of("pykan", case) if run.ok]
    return Figure.of([_best_by(curve, seconds) for curve in curves]) if curves and seconds else None


def _gain_at_equal_time(results: Results, case: str) -> Figure | None:
    return quotient(_at_equal_time(results, case), results.figure("ours", case, "rmse"))


def _table(title: str, results: Results, cases: Sequence[str], names: Sequence[str]) -> Table:
    header = [f"{unit}, {who}" for unit in ("RMSE", "s") for who in names]
    rows = [
        (
            case,
            ", ".join(str(len(results.of(who, case))) for who in names),
            *(results.figure(who, case, name) for name in ("rmse", "seconds") for who in names),
            _at_equal_time(results, case),
        )
        for case in cases
    ]
    note = "The median and the range over the seeds. pykan's figures are those of its best step."
    return Table(title, ("case", "runs of each", *header, "RMSE, pykan in our time"), rows, note)


def _checks(title: str, results: Results, cases: Sequence[str], adapters: Sequence[str]) -> list[Check]:
    def overall(who: str, name: str) -> Figure | None:
        return combined(geometric_mean, (_gain(results, who, case, name) for case in cases))

    errors = [gain for case in cases if (gain := _gain(results, "pykan", case, "rmse"))]
    equal = combined(geometric_mean, (_gain_at_equal_time(results, case) for case in cases))
    return [
        Check.of(
            f"{title}: pykan's best RMSE / ours, geometric mean of {len(errors)}",
            overall("pykan", "rmse"),
            100,
        ),
        Check.of(f"{title}: the same, worst function", combined(min, errors), 1),
        Check.of(
            f"{title}: pykan's time to its best / ours, geometric mean", overall("pykan", "seconds"), 10
        ),
        Check.of(f"{title}: pykan's RMSE at equal time / ours, geometric mean", equal),
        *(
            Check.of(f"{title}: {who}'s {label} / ours, geometric mean", overall(who, name))
            for who in adapters
            for label, name in (("RMSE", "rmse"), ("time", "seconds"))
        ),
    ]


def _plot_curves(axes: Any, results: Results) -> None:
    """Error against time, in one colour for each function."""
    for number, case in enumerate(results.cases):
        colour = f"C{number % 10}"
        for run in results.of("pykan", case):
            if run.ok:
                curve = run.value["curve"]
                times = [time for time, _ in curve]
                errors = [_best_by(curve, start) for start in (0, *times[:-1])]
                axes.step(times, errors, color=colour, where="post", linewidth=1)
        axes.plot(
            *(results.values("ours", case, name) for name in ("seconds", "rmse")),
            "o",
            color=colour,
            label=case,
        )
    if any(math.isfinite(y) for line in axes.lines for y in line.get_ydata()):
        axes.loglog()
    axes.set(xlabel="seconds", ylabel="test RMSE")
    axes.set_title("Lines: pykan's best so far. Points: jaxkan.", fontsize="medium")
    axes.legend(fontsize="x-small", ncols=2)
