"""Soundness, power and speed of `witness.certify` and `witness check`.

Separable test states are pure products, mixtures of two to four, and states on the PPT boundary. Half of
the noisy trials are the hardest case: a boundary state measured on just the observables of the witness that
touches it. The part "labs" goes through files, from the simulator in `benchmarks.labs`. The parts "shots",
"sharp", "bounds", "plan" and "published" are in `benchmarks.verdicts`. Every trial has its own seed.
"""

import argparse
import functools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import witness
from benchmarks import lab_files, labs, verdicts
from benchmarks.report import Check, Report, Table
from benchmarks.verdicts import Tally, Trial, false_proofs, percent
from witness.quantum._pauli import OBSERVABLES, TRANSPOSE_SIGNS, to_density, to_paulis

PARTS = ("exact", "noisy", "power", "labs", "shots", "sharp", "bounds", "plan", "published", "speed")
SHARES = {
    "XX YY ZZ": 22,
    "XX XY YX YY": 17.5,
    "XX XY XZ YX YY YZ": 48,
    " ".join(OBSERVABLES[:9]): 100,
    "XX XY XZ": 0,
}

_LAB_TRIALS = 60  # Of separable states, for each format and fault.
_KETS: dict[str, list[complex]] = {"H": [1, 0], "V": [0, 1], "D": [1, 1], "R": [1, 1j]}

Generator = np.random.Generator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run (default: all)")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiple of the number of trials (default: 1)"
    )
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--lab-data", type=Path, help="the folder of lab-cases and lab-data, for published")
    parser.add_argument("--seed", type=int, default=0, help="another value draws fresh trials (default: 0)")


def run(args: argparse.Namespace) -> Report:
    rows: list[tuple[object, ...]] = []
    checks = []
    statuses = ("entangled", "separable", "undecided", "inconsistent")
    with ProcessPoolExecutor(args.workers, mp_context=multiprocessing.get_context("spawn")) as pool:

        def tally(name: str, trial: Trial, count: int) -> Counter[str]:
            generators = (
                np.random.default_rng([args.seed, len(rows), n])
                for n in range(max(1, round(count * args.scale)))
            )
            found = Counter(pool.map(trial, generators, chunksize=25))
            rows.append((name, found.total(), *(found[status] for status in statuses)))
            return found

        parts = {"exact": _exact, "noisy": _noisy, "power": _power, "labs": _labs, "shots": verdicts.shots}
        parts |= {"sharp": verdicts.sharp, "bounds": verdicts.bounds, "plan": verdicts.plans}
        for name, part in parts.items():
            if name in args.only:
                checks += part(tally)
    if "published" in args.only:
        checks += verdicts.published(args.lab_data)
    if "speed" in args.only:
        checks += _speed(max(2, round(1000 * args.scale)))
    return Report(
        "Verdicts from measurements", [Table("Verdicts", ("data", "trials", *statuses), rows)], checks, rows
    )


def _exact(tally: Tally) -> list[Check]:
    found = tally("exact separable states, random subsets", _exact_trial, 10_000)
    return [Check("exact separable states called entangled", found["entangled"], at_most=0)]


def _noisy(tally: Tally) -> list[Check]:
    trials: dict[str, Trial] = {f"{n:,} shots": functools.partial(_noisy_trial, n) for n in (20, 100, 10_000)}
    trials["16 photon counts of unknown rate"] = _photon_trial
    return [
        check
        for name, trial in trials.items()
        for check in false_proofs(name, tally, {name: {f"boundary states, {name}": trial}}, 2000)
    ]


def _power(tally: Tally) -> list[Check]:
    import jax

    werner = tally("Werner state, p = 0.5, XX YY ZZ, 1,000 shots", _werner_trial, 1000)
    complete = tally("exact complete data, Hilbert-Schmidt states", _complete_trial, 1000)
    checks = [
        Check("% of Werner trials proved", percent(werner, "entangled"), at_least=95),
        Check("disagreements with PPT on complete data", complete["wrong"], at_most=0),
    ]
    states = jax.device_get(witness.sample(jax.random.key(0), 200_000))
    correlators = states.correlators[states.entangled]
    disagreements = 0
    for names, expected in SHARES.items():
        proved = witness.provable(correlators, names)
        checks.append(
            Check(f"% proved by {names}", 100 * float(proved.mean()), expected - 0.7, expected + 0.7)
        )
        for row, quick in zip(correlators[:200, witness.columns(names)], proved, strict=False):
            status = witness.certify(dict(zip(names.split(), row, strict=True)), exact=True).status
            disagreements += int(quick != (status == "entangled"))
    return [*checks, Check("disagreements of certify with provable, of 1,000", disagreements, at_most=0)]


def _labs(tally: Tally) -> list[Check]:
    shown: dict[str, dict[str, Trial]] = defaultdict(dict)
    proved: dict[str, Counter[str]] = defaultdict(Counter)
    drawn: dict[str, Counter[str]] = {}
    unseen: Counter[str] = Counter()
    for name, form in lab_files.FORMATS.items():
        for fault in form.shown + form.hidden:
            kind, trial = f"separable; {name}; {fault}", functools.partial(_lab_trial, name, fault, None)
            drawn[kind] = tally(kind, trial, _LAB_TRIALS)
            werner = tally(f"Werner; {name}; {fault}", functools.partial(_lab_trial, name, fault, 0.8), 20)
            for key in (name, fault):
                proved[key] += werner
                if fault in form.shown:
                    shown[key][kind] = trial
            unseen += drawn[kind] if fault in form.hidden else Counter()
    checks = []
    for what, keys in (("format", lab_files.FORMATS), ("fault", labs.FAULTS)):
        groups = {key: shown[key] for key in keys if shown[key]}
        checks += false_proofs(
            f"where the file shows the fault, worst {what}", tally, groups, _LAB_TRIALS, drawn
        )
        worst = min(percent(proved[key], "entangled") for key in keys)
        checks.append(Check(f"% of Werner files proved, worst {what}", worst, at_least=95))
    return [
        *checks,
        Check("% falsely entangled where the file cannot show the fault", percent(unseen, "entangled")),
        Check("false proofs there that do not name the assumption", unseen["unnamed"], at_most=0),
    ]


def _lab_trial(name: str, fault: str, visibility: float | None, rng: Generator) -> str:
    form = lab_files.FORMATS[name]
    rho = labs.werner(visibility) if visibility else labs.separable(rng)
    with tempfile.TemporaryDirectory() as folder:
        lab = labs.Lab(rho, fault, rng, form.fewest if visibility else 10)
        verdict = witness.certify(lab_files.read(name, lab, Path(folder)))
    word = {"unequal detectors": "equal detectors", "readout error": "readout"}.get(fault, "steady")
    silent = not visibility and fault in form.hidden and word not in verdict.reason
    return "unnamed" if silent and verdict.status == "entangled" else verdict.status


def _speed(count: int) -> list[Check]:
    rng = np.random.default_rng(0)
    rows = np.array([_measure(rng, _mixture(rng, 1 + n % 4), 1000) for n in range(count)])
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "states.csv"
        for part in (rows[:1], rows):
            np.savetxt(path, part, "%.3f", ",", header=",".join(OBSERVABLES), comments="")
            command = [sys.executable, "-m", "witness", "check", str(path), "--json", "--shots", "1000"]
            start = time.perf_counter()
            output = subprocess.run(command, capture_output=True, check=True).stdout
            seconds.append(time.perf_counter() - start)
            assert len(json.loads(output)) == len(part)
    return [
        Check("seconds for one state, in a new process", seconds[0], at_most=3),
        Check(f"seconds for a sweep of {count:,} states", seconds[1], at_most=30 * count / 1000),
    ]


def _pure(ket: np.ndarray) -> np.ndarray:
    return to_paulis(np.outer(ket, ket.conj()) / np.vdot(ket, ket).real)


def _mixture(rng: Generator, rank: int) -> np.ndarray:
    factor = rng.normal(size=(4, rank, 2)) @ [1, 1j]
    return to_paulis(factor @ factor.conj().T) / np.vdot(factor, factor).real


def _product(rng: Generator) -> np.ndarray:
    return _pure(np.kron(*rng.normal(size=(2, 2, 2)) @ [1, 1j]))


def _smallest(paulis: np.ndarray) -> float:
    return float(np.linalg.eigvalsh(to_density(paulis * TRANSPOSE_SIGNS))[0])


def _boundary(rng: Generator) -> np.ndarray:
    if rng.random() < 0.5:
        return _product(rng)
    paulis = _mixture(rng, int(rng.integers(1, 3)))
    return paulis / (1 - 4 * min(_smallest(paulis), 0))


def _measure(rng: Generator, paulis: np.ndarray, shots: int) -> np.ndarray:
    return 2 * rng.binomial(shots, np.clip((1 + paulis) / 2, 0, 1)) / shots - 1


def _subset(rng: Generator, paulis: np.ndarray) -> dict[str, float]:
    return {OBSERVABLES[index]: paulis[index] for index in rng.permutation(15)[: rng.integers(1, 16)]}


def _exact_trial(rng: Generator) -> str:
    mixture = np.mean([_product(rng) for _ in range(rng.integers(2, 5))], 0)
    return witness.certify(
        _subset(rng, _boundary(rng) if rng.random() < 0.75 else mixture), exact=True
    ).status


def _noisy_trial(shots: int, rng: Generator) -> str:
    if rng.random() < 0.5:
        return witness.certify(_subset(rng, _measure(rng, _boundary(rng), shots)), shots=shots).status
    names = ("XX", "ZZ", "YY")[: rng.integers(2, 4)]
    values = _measure(rng, -rng.dirichlet(np.ones(len(names))), shots)
    return witness.certify(dict(zip(names, values, strict=True)), shots=shots).status


def _photon_trial(rng: Generator) -> str:
    paulis, total = _boundary(rng), 10 ** rng.uniform(2, 5)
    projectors = {a + b: _pure(np.kron(_KETS[a], _KETS[b])) for a in _KETS for b in _KETS}
    counts = {label: rng.poisson(total * max(1 + one @ paulis, 0) / 4) for label, one in projectors.items()}
    return witness.certify(witness.from_counts(counts)).status


def _werner_trial(rng: Generator) -> str:
    values = _measure(rng, np.full(3, -0.5), 1000)
    return witness.certify(dict(zip(("XX", "YY", "ZZ"), values, strict=True)), shots=1000).status


def _complete_trial(rng: Generator) -> str:
    paulis = _mixture(rng, 4)
    status = witness.certify(to_density(paulis), exact=True).status
    return status if status == ("entangled" if _smallest(paulis) < 0 else "separable") else "wrong"
