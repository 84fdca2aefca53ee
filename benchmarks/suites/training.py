"""Time to 93.5% test accuracy on the general two-qubit family with a 9-6-3-1 network, and import times.

Both libraries get the same 70,000 training rows and 30,000 test rows in float32, and each has several
recipes. pykan is stopped as soon as it gets there, and is not charged for the checks. jaxkan's time is a
whole `fit` in a new process, compilation included, and counts only if the finished model gets there.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
from typing import Any

from benchmarks import ROOT, implementations, trials
from benchmarks.figures import Figure, quotient
from benchmarks.report import Check, Points, Report, Table
from benchmarks.trials import Results, Trial

WIDTHS, TRAIN, TEST, TARGET = (9, 6, 3, 1), 70_000, 30_000, 0.935
SEEDS = (0, 1, 2)

# Keywords for each library's `fit`. pykan's accuracy is checked every `check_every` steps.
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "ours": {"default": {}, **{f"{epochs}-epochs": {"epochs": epochs} for epochs in (10, 20)}},
    "pykan": {
        "lbfgs": {"opt": "LBFGS", "check_every": 1},
        "adam": {"opt": "Adam", "lr": 0.01, "batch": 1000, "check_every": 70},
        "adam-fast": {"opt": "Adam", "lr": 0.03, "batch": 1000, "check_every": 35},
    },
}

_IMPORT = """
import time, flax.nnx, optax
start = time.perf_counter()
import jaxkan
print(time.perf_counter() - start)
"""
_HELP = """
import atexit, sys
atexit.register(lambda: print(int("jax" in sys.modules)))
sys.argv = ["witness", "--help"]
from witness.cli import main
main()
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_arguments(parser)
    implementations.add_adapter_argument(parser)
    parser.add_argument(
        "--patience",
        type=float,
        default=600,
        help="seconds after which pykan gives up (default: %(default)s)",
    )


def problem(seed: int) -> dict[str, Any]:
    import jax
    import numpy as np

    import witness

    states = witness.sample(jax.random.key(seed), TRAIN + TEST, family="general")
    x, y = np.array(states.correlators, np.float32), np.array(states.entangled)[:, None]
    return {
        "widths": WIDTHS,
        "x": x[:TRAIN],
        "y": y[:TRAIN],
        "x_test": x[TRAIN:],
        "y_test": y[TRAIN:],
        "seed": seed,
    }


def time_to_target(results: Results, who: str, case: str) -> Figure | None:
    """The median and the range over the seeds, in which a run that fell short counts as infinity."""
    runs = zip(results.values(who, case, "seconds"), results.values(who, case, "accuracy"), strict=True)
    times = [seconds if accuracy >= TARGET else math.inf for seconds, accuracy in runs]
    return Figure.of(times) if times else None


def _last_number(script: str) -> float:
    # An installed package has its bytecode, so the first run must be allowed to write it.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env, text=True)
    return float(output.split()[-1])


def _import_checks() -> list[Check]:
    seconds = statistics.median([_last_number(_IMPORT) for _ in range(4)][1:])
    return [
        Check("seconds that `import jaxkan` adds to Flax and Optax", seconds, at_most=0.2),
        Check("`witness --help` imports JAX (1 if so)", _last_number(_HELP), at_most=0),
    ]


def run(args: argparse.Namespace) -> Report:
    problems = {seed: problem(seed) for seed in args.seeds or SEEDS}
    stopping = {"pykan": {"target": TARGET, "patience": args.patience}}
    everyone: dict[str, dict[str, Any]] = RECIPES | {name: {"default": {}} for name, _ in args.adapter}
    results = trials.collect(
        args,
        [
            Trial(who, case, seed, "classify", {**rows, **options, **stopping.get(who, {})})
            for who, recipes in everyone.items()
            for case, options in recipes.items()
            for seed, rows in problems.items()
        ],
    )
    times = {
        (who, case): time_to_target(results, who, case)
        for who, recipes in everyone.items()
        for case in recipes
        if case in results.cases
    }
    best = {
        who: min((t for key, t in times.items() if t and key[0] == who), key=lambda t: t.value, default=None)
        for who in everyone
    }
    checks = [
        Check.of(
            f"{who}'s fastest recipe / {label}", quotient(best[who], ours), 5 if who == "pykan" else None
        )
        for who in list(everyone)[1:]
        for label, ours in (("our default", times.get(("ours", "default"))), ("our fastest", best["ours"]))
    ]
    if "ours" in (args.only or RECIPES):
        checks += _import_checks()
    rows = [
        (
            who,
            case,
            "not reached" if seconds and seconds.value == math.inf else seconds,
            ", ".join(
                f"{run.value['seconds']:.3g} s to {run.value['accuracy']:.2%}" if run.ok else run.status
                for run in results.of(who, case)
            ),
        )
        for (who, case), seconds in times.items()
    ]
    table = Table(f"Time to {TARGET:.1%}", ("library", "recipe", "median seconds", "each seed"), rows)
    plot = Points(
        f"seconds to {TARGET:.1%}", [", ".join(key) for key in times], {"median": list(times.values())}
    )
    return Report("Training", [table, results.problems], checks, results.records, [plot], results.versions)
