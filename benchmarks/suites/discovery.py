"""How often `discover` finds the law: SRBench's 116 Feynman problems, and laws drawn from a grammar.

Each problem has 10,000 rows, and default settings. Noise is a share of the target's RMS. A formula solves
a problem by SRBench's rule, as benchmarks/laws.py states it. The defaults were chosen on the table's odd
rows and on the drawn laws with seeds under 1,000, so the even rows are reported apart.

Operon gets each problem for as long as we took, rounded up to a second, on one thread as we are. It is
also credited apart with any formula on its front, since its own choice among them may be wrong.

Each problem is stored under --out as it ends, and --resume goes on from there.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from benchmarks import UsageError, environments, trials
from benchmarks.processes import Process
from benchmarks.report import Check, Report, Table

if TYPE_CHECKING:
    from benchmarks.laws import Law

ROWS, SMALL = 10_000, 12
TARGETS = {0.0: 75, 0.01: 60, 0.1: 50}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Problem(NamedTuple):
    group: str  # "odd", "even" or "drawn"
    law: "Law"
    noise: float
    seed: int


class Run(NamedTuple):
    problem: Problem
    solved: bool
    formula: str
    is_law: bool = False
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int = 0
    operon: bool | None = None
    operon_front: bool | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    groups = "odd", "even", "drawn"
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--rows", nargs="+", type=int, help="only these rows of the Feynman table, from 1")
    parser.add_argument("--noise", nargs="+", type=float, default=list(TARGETS), help="for the Feynman set")
    parser.add_argument("--first", type=int, default=1000, help="the first drawn law (default: %(default)s)")
    parser.add_argument("--draws", type=int, default=100, help="(default: %(default)s)")
    parser.add_argument("--operon", nargs="*", type=float, default=[0.0], help="the noise levels for Operon")
    parser.add_argument("--jobs", type=int, default=1, help="problems at a time, one a core")
    trials.add_piece_arguments(parser)


def _problems(args: argparse.Namespace) -> list[Problem]:
    from benchmarks import laws

    feynman = [(n, law) for n, law in laws.feynman().items() if not args.rows or n in args.rows]
    found = [Problem(("even", "odd")[n % 2], law, noise, n) for noise in args.noise for n, law in feynman]
    seeds = range(args.first, args.first + args.draws * ("drawn" in args.groups))
    return [p for p in found if p.group in args.groups] + [
        Problem("drawn", laws.drawn(n), 0.0, n) for n in seeds
    ]


def _attempt(problem: Problem, ours: Process, operon: Process | None) -> Run:
    from benchmarks.laws import solves

    law = problem.law
    x, y = law.table(ROWS, problem.noise, problem.seed)
    outcome = ours.call("benchmarks.workflows.ours:discover", x=x, y=y, names=law.names)
    if not outcome.ok:
        return Run(problem, False, outcome.detail)
    found = outcome.value
    # A long imitation can match to nine digits, but `discover` does not call that a law.
    solved = solves(law, found.pop("expression")) and found["is_law"]
    run = Run(problem, solved, **found, peak_memory=outcome.peak_memory)
    print(
        law.name,
        problem.noise,
        "solved" if solved else "-",
        f"{run.cpu_seconds:.1f} s",
        run.formula,
        file=sys.stderr,
    )
    if operon is None:
        return run
    theirs = operon.call(
        "benchmarks.workflows.operon:discover", x=x, y=y, names=law.names, seconds=run.seconds
    )
    if theirs.status == "missing":
        raise UsageError("Operon is not installed: run `setup operon`, or pass --operon with no levels.")
    if not theirs.ok:
        print(law.name, "Operon", theirs.status, trials.last_line(theirs.detail), file=sys.stderr)
        return run

    def right(text: str) -> bool:
        # It computes in float32, so its constants get the benefit of that doubt.
        return solves(law, law.parse(text), 1e-5)

    chosen = right(theirs.value["formula"])
    return run._replace(operon=chosen, operon_front=chosen or any(map(right, theirs.value["front"])))


def _share(flags: Sequence[bool | None]) -> float | None:
    known = [flag for flag in flags if flag is not None]
    return 100 * statistics.fmean(known) if known else None


def summarise(runs: Sequence[Run], left: int = 0) -> Report:
    def pick(groups: str, noise: float = 0.0) -> list[Run]:
        return [run for run in runs if run.problem.group in groups.split() and run.problem.noise == noise]

    checks, rows = [], []
    for noise in dict.fromkeys(run.problem.noise for run in runs):
        found = pick("odd even", noise)
        shares = [
            _share([run.solved for run in pick(groups, noise)]) for groups in ("odd even", "odd", "even")
        ]
        peer = [_share([run.operon for run in found]), _share([run.operon_front for run in found])]
        seconds = [run.seconds for run in found] or [0.0]
        rows.append((f"{noise:.0%}", *shares, *peer, statistics.median(seconds), max(seconds)))
        checks.append(Check(f"% of the Feynman set solved, noise {noise:.0%}", shares[0], TARGETS.get(noise)))
        if shares[0] is not None and peer[1]:
            checks.append(
                Check(f"our rate / Operon's with its whole front, noise {noise:.0%}", shares[0] / peer[1], 2)
            )
    drawn = pick("drawn")
    small = [run.solved for run in drawn if run.problem.law.nodes <= SMALL]
    claims = [not run.solved for run in runs if run.is_law and not run.problem.noise]
    checks += [
        Check(f"% of {len(small)} drawn laws of up to {SMALL} nodes solved", _share(small), 60),
        Check(f"% of all {len(drawn)} drawn laws solved", _share([run.solved for run in drawn])),
        Check("% wrong among noiseless answers that are called a law", _share(claims)),
        Check("median seconds", statistics.median(run.seconds for run in runs), at_most=15),
        Check("most seconds", max(run.seconds for run in runs), at_most=120),
        Check("peak memory, GB", max(run.peak_memory for run in runs) / 1e9, at_most=2),
    ]
    header = "noise", "% solved", "odd rows", "even rows", "Operon", "Operon's front", "median s", "most s"
    missed = [
        (r.problem.law.name, r.problem.noise, r.problem.law.formula, r.formula) for r in runs if not r.solved
    ]
    tables = [
        Table(
            "The Feynman set", header, rows, f"{left} problems are not run yet: add --resume." * (left > 0)
        ),
        Table("Not solved", ("law", "noise", "truth", "found"), missed),
    ]
    return Report("Discovery", tables, checks, [run._asdict() for run in runs])


def run(args: argparse.Namespace) -> Report:
    store, deadline = trials.Store(args.out / args.command), time.monotonic() + args.stop_after

    def outcome(problem: Problem, ours: Process, operon: Process) -> Run | None:
        name, inputs = f"{problem.law.name}.{problem.noise}", {"problem": problem, "rows": ROWS}
        compared = problem.noise in args.operon and problem.group != "drawn"
        record = store.read(name, inputs)
        stored = Run(problem, **record) if record else None
        complete = stored is not None and (stored.operon is not None or not compared)
        if (args.resume and complete) or time.monotonic() >= deadline:
            return stored
        found = _attempt(problem, ours, operon if compared else None)
        store.write(name, inputs, {key: value for key, value in found._asdict().items() if key != "problem"})
        return found

    def work(_: int) -> list[Run | None]:
        peer = environments.interpreter("operon")
        with Process(env=_ONE_THREAD) as ours, Process(peer, env=_ONE_THREAD) as operon:
            return [outcome(problem, ours, operon) for problem in waiting]

    waiting = iter(_problems(args))
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = [one for some in pool.map(work, range(args.jobs)) for one in some]
    if not (runs := [one for one in outcomes if one is not None]):
        raise UsageError("no problem was run, and none is stored: check --groups, --rows and --stop-after.")
    return summarise(runs, len(outcomes) - len(runs))
