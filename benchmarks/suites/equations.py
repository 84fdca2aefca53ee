"""The error and time of `solve` with default settings, on equations whose solutions are known.

Each run is a new process, with a float64 `KAN([2, 6, out])`, 4,096 uniformly random points inside the domain
and 400 on its boundary. For its front, burgers has 10 hidden nodes and 32,768 points. Times include
compilation. The error is the relative L2 error on 10,000 new points. Figures are medians over the seeds.
The defaults were chosen on poisson, helmholtz and burgers; the other cases were added afterwards.
"""

import argparse
import statistics
from typing import NamedTuple

from benchmarks.processes import run_fresh
from benchmarks.report import Check, Report, Table


class Target(NamedTuple):
    error: float | None
    seconds: float | None
    constant: float | None = None  # the relative error of the unknown


TARGETS = {
    "poisson": Target(1e-7, 30),
    "helmholtz": Target(1e-5, 60),
    "burgers": Target(1e-3, 300),
    "diffusivity": Target(None, None, 0.01),
    "bratu": Target(1e-5, 60),
    "kovasznay": Target(1e-3, 300),
}
COLUMNS = ("error", "constant", "seconds", "cpu seconds", "steps", "status")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=TARGETS, default=list(TARGETS), help="run only these")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="SEED")


def run(args: argparse.Namespace) -> Report:
    runs = {
        name: [run_fresh("benchmarks.equations:run", name=name, seed=seed).unwrap() for seed in args.seeds]
        for name in args.cases
    }
    labels = {"error": "relative L2 error", "seconds": "seconds", "constant": "relative error of the unknown"}
    checks = [
        Check(f"{name}: {labels[key]}", statistics.median(one[key] for one in found), at_most=bound)
        for name, found in runs.items()
        for key, bound in TARGETS[name]._asdict().items()
        if bound is not None
    ]
    rows = [
        (name, seed, *(one[key] for key in COLUMNS))
        for name, found in runs.items()
        for seed, one in zip(args.seeds, found, strict=True)
    ]
    return Report("Equations", [Table("Runs", ("case", "seed", *COLUMNS), rows)], checks, runs)
