"""Long runs, stored one (implementation, case, seed) at a time, so that they can be made in pieces."""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import math
import statistics
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import implementations, machine, require_known
from benchmarks.figures import Figure
from benchmarks.processes import Outcome, Process
from benchmarks.report import Table, to_json

# pykan compiles nothing, so it gains nothing from keeping its process but the time of importing PyTorch.
_KEEPS_ITS_PROCESS = "pykan"


@dataclass(frozen=True)
class Trial:
    """One call of `function` in benchmarks/workflows/IMPLEMENTATION.py, which returns a dictionary.

    An implementation that `--adapter` names has its function in that file.

    With `borrows=(other, key)`, it also gets that entry of the other implementation's result for the same
    case and seed, and is not run without it.
    """

    implementation: str
    case: str
    seed: int
    function: str
    arguments: Mapping[str, Any]
    borrows: tuple[str, str] | None = None


class Store:
    """A folder of JSON records, each valid only for the inputs that it was made from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str, inputs: Mapping[str, Any]) -> Any:
        """The record, or None if there is none for these inputs."""
        path = self._folder / f"{name}.json"
        stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        return stored["record"] if stored.get("inputs") == fingerprint(inputs) else None

    def write(self, name: str, inputs: Mapping[str, Any], record: Any) -> None:
        path = self._folder / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        stored = {"inputs": fingerprint(inputs), "hardware": machine.hardware(), "record": record}
        partial.write_text(to_json(stored), encoding="utf-8")
        partial.replace(path)


def fingerprint(inputs: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        # Single precision, lest the last bit of a newer SciPy discard an hour of results.
        is_array = isinstance(value, np.ndarray)
        digest.update(
            name.encode() + (value.astype(np.float32).tobytes() if is_array else repr(value).encode())
        )
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Results:
    """The stored outcomes of the chosen cases, by (implementation, case, seed)."""

    cases: Sequence[str]
    outcomes: Mapping[tuple[str, str, int], Outcome]
    left: int

    def of(self, implementation: str, case: str) -> list[Outcome]:
        return [outcome for key, outcome in self.outcomes.items() if key[:2] == (implementation, case)]

    def values(self, implementation: str, case: str, name: str) -> list[float]:
        """One figure per seed. A run that failed or gave no finite figure counts as infinity."""
        runs = [outcome for outcome in self.of(implementation, case) if outcome.status != "missing"]
        found = [run.value[name] if run.ok else None for run in runs]
        return [math.inf if value is None else value for value in found]

    def median(self, implementation: str, case: str, name: str) -> float | None:
        values = self.values(implementation, case, name)
        return statistics.median(values) if values else None

    def figure(self, implementation: str, case: str, name: str) -> Figure | None:
        """The median and the range over the seeds."""
        values = self.values(implementation, case, name)
        return Figure.of(values) if values else None

    @property
    def versions(self) -> dict[str, dict[str, str]]:
        return {key[0]: outcome.versions for key, outcome in self.outcomes.items() if outcome.ok}

    @property
    def records(self) -> list[dict[str, Any]]:
        return [
            {"implementation": implementation, "case": case, "seed": seed, **dataclasses.asdict(outcome)}
            for (implementation, case, seed), outcome in self.outcomes.items()
        ]

    @property
    def problems(self) -> Table:
        rows: list[Sequence[object]] = [
            (*key, outcome.status, last_line(outcome.detail))
            for key, outcome in self.outcomes.items()
            if not outcome.ok
        ]
        if self.left:
            rows.append(
                (None, None, None, "not run yet", f"{self.left} runs: add --resume to make only those")
            )
        return Table("Runs without a result", ("implementation", "case", "seed", "status", "reason"), rows)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def ratio(top: float | None, bottom: float | None) -> float | None:
    """top / bottom, or None if either is unknown. An infinite top is a peer's failure and earns nothing."""
    if top is None or bottom is None or math.isinf(top):
        return None
    return top / bottom if bottom else math.inf


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def add_piece_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", action="store_true", help="skip what is already stored under --out")
    parser.add_argument(
        "--stop-after",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="start nothing new after this long; 0 only reports what is stored",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    implementations.add_arguments(parser)
    add_piece_arguments(parser)
    parser.add_argument("--cases", nargs="+", metavar="CASE", help="run and report only these cases")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="SEED", help="in place of the suite's seeds")
    parser.add_argument(
        "--timeout", type=float, default=1800, help="seconds for one run (default: %(default)s)"
    )


def collect(args: argparse.Namespace, trials: Sequence[Trial]) -> Results:
    """Make the runs that the command line asks for, and return them with the other stored ones."""
    require_known("--cases", args.cases or (), dict.fromkeys(trial.case for trial in trials))
    names = [who for who in dict.fromkeys(t.implementation for t in trials) if who not in dict(args.adapter)]
    chosen = {one.name: one for one in implementations.choose(args, names)}
    trials = [trial for trial in trials if not args.cases or trial.case in args.cases]
    store, deadline = Store(args.out / args.command), time.monotonic() + args.stop_after
    outcomes: dict[tuple[str, str, int], Outcome] = {}
    with contextlib.ExitStack() as stack:
        processes: dict[str, Process] = {}
        # Seed by seed, so that an unfinished suite already covers every case.
        for trial in sorted(trials, key=lambda trial: trial.seed):
            who, name = trial.implementation, f"{trial.implementation}/{trial.case}.{trial.seed}"
            arguments = dict(trial.arguments)
            if trial.borrows:
                lender, key = trial.borrows
                source = outcomes.get((lender, trial.case, trial.seed))
                if not (source and source.ok):
                    continue
                arguments[key] = source.value[key]
            stored = store.read(name, arguments)
            outcome = Outcome(**stored) if stored else None
            if who in chosen and not (args.resume and outcome) and time.monotonic() < deadline:
                if who not in processes:
                    processes[who] = stack.enter_context(
                        Process(chosen[who].python, env={"JAX_PLATFORMS": "cpu"})
                    )
                target, extra = f"benchmarks.workflows.{who}:{trial.function}", {}
                if who not in names:
                    target = "benchmarks.workflows:adapted"
                    extra = {"file": chosen[who].adapter, "function": trial.function}
                fresh = processes[who].call(target, timeout=args.timeout, **arguments, **extra)
                if who != _KEEPS_ITS_PROCESS or not fresh.ok:
                    processes.pop(who).close()
                print(f"{name}: {_summary(fresh)}", file=sys.stderr, flush=True)
                if fresh.status == "missing":
                    # Nothing was measured, so what is stored stands, and --resume will try again.
                    outcome = outcome or fresh
                else:
                    store.write(name, arguments, fresh)
                    outcome = Outcome(**store.read(name, arguments))
            if outcome:
                outcomes[who, trial.case, trial.seed] = outcome
    return Results(list(dict.fromkeys(trial.case for trial in trials)), outcomes, len(trials) - len(outcomes))


def _summary(outcome: Outcome) -> str:
    if not outcome.ok:
        return f"{outcome.status}: {last_line(outcome.detail)}"
    return ", ".join(
        f"{name} {value:.4g}" for name, value in outcome.value.items() if isinstance(value, float)
    )
