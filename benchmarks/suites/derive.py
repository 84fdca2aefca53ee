"""`witness derive`: how much of what can be proved its formula detects, from a cold start.

Each case runs in a new process, and the written NumPy file is scored on states that `derive` never saw.
The `targets` are the sets that the search was developed on. The `others` had no part in that.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np

from benchmarks.processes import run_fresh
from benchmarks.report import Check, Report, Table

CASES = {
    "targets": [
        ("general", names)
        for names in (
            "XY XZ YX YY",
            "XX YY",
            "XX YY ZZ",
            "XX XY YX ZZ",
            "XX XY YX YY ZZ",
            "XX XY XZ YX YY ZZ",
        )
    ],
    "others": [
        ("general", "XX XY XZ ZY"),
        ("general", "XY XZ YX ZX YY"),
        ("general", "XZ XY ZZ ZY"),
        ("general", "XX XY XZ YX ZX"),
        ("general", "XX XY YY YZ ZZ ZX"),
        ("general", "XX XY XZ YX YY YZ"),
        ("general", "XX XY XZ YX YY ZX ZZ"),
        ("symmetric", "XX XY ZZ"),
        ("bures", "XZ YX ZY ZX"),
        ("hilbert-schmidt", "XX XZ ZX ZZ XI ZI IX IZ"),
        ("pure", "XY YZ ZX XI IY"),
        ("damped", "XX XY ZZ ZI IZ"),
    ],
}
_STATES, _CERTIFIED = 100_000, 300


class Figures(NamedTuple):
    """Shares are of the family's entangled states."""

    detected: float
    provable: float
    linear: float
    lines: int
    highest: float  # the formula's largest value on pure product states
    seconds: float
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=list(CASES), default=list(CASES), help="(default: all)")
    parser.add_argument("--seed", type=int, default=0, help="of `derive`")


def own_states(family: str, seed: int) -> np.ndarray:
    """Random pure states with 20% white noise, or Bell states of a drifting phase whose qubits decay."""
    rng, count = np.random.default_rng(seed), 20_000
    if family == "pure":
        kets = rng.normal(size=(count, 4, 2)) @ [1, 1j]
        kets /= np.linalg.norm(kets, axis=1, keepdims=True)
        return 0.8 * kets[:, :, None] * kets[:, None].conj() + 0.05 * np.eye(4)
    a, b = rng.uniform(0, 0.9, (2, count))
    rho = (
        np.eye(4, dtype=complex) * np.c_[1 + a * b, a * (1 - b), (1 - a) * b, (1 - a) * (1 - b)][:, None] / 2
    )
    rho[:, 0, 3] = np.sqrt((1 - a) * (1 - b)) * np.exp(1j * rng.normal(0, 1, count)) / 2
    rho[:, 3, 0] = rho[:, 0, 3].conj()
    return rho


def _entangled(family: str, seed: int) -> np.ndarray:
    """All 15 values of entangled states."""
    import jax

    import witness
    from witness.quantum._pauli import to_paulis

    if family in witness.FAMILIES:
        states = witness.sample(jax.random.key(seed), _STATES, family)
        return np.array(states.paulis, float)[np.array(states.entangled)]
    rho = own_states(family, seed)
    return to_paulis(rho[np.array(witness.is_entangled(rho))])


def _best_linear(names: list[str], training: np.ndarray, test: np.ndarray) -> float:
    """The share of `test` for the best linear witness on correlators that differential evolution finds.

    The threshold of a matrix of weights is its largest singular value.
    """
    from scipy.optimize import differential_evolution

    import witness

    places = np.eye(9)[witness.columns(names)]

    def share(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (values @ weights > np.linalg.norm((weights.T @ places).reshape(-1, 3, 3), 2, (1, 2))).mean(0)

    bounds, options = [(-1, 1)] * len(names), {"vectorized": True, "updating": "deferred", "polish": False}
    best = differential_evolution(lambda w: -share(w, training), bounds, seed=0, maxiter=150, **options).x
    return share(best[:, None], test).item()


def measure(family: str, observables: str, seed: int) -> list[object]:
    start = time.perf_counter()
    import witness
    from witness.quantum._products import letters, random_pure

    names = observables.split()
    found = witness.derive(
        names, states=family if family in witness.FAMILIES else own_states(family, 1), seed=seed
    )
    seconds, written = time.perf_counter() - start, {}  # type: ignore[var-annotated]
    exec(found.source(), written)
    values, chosen = _entangled(family, 10**6), witness.columns(names)
    detected = written["witness"](*values[:, chosen].T) > 0
    if max(chosen) < 9:
        provable = witness.provable(values[:, :9], names).mean()
        rival = _best_linear(names, _entangled(family, 10**6 + 1)[:20_000, chosen], values[:, chosen])
    else:
        # With marginals each state takes a semidefinite program, so only some of the missed ones are tried.
        missed = [dict(zip(names, row, strict=True)) for row in values[~detected][:_CERTIFIED, chosen]]
        proved = sum(witness.certify(row, exact=True).status == "entangled" for row in missed)
        provable, rival = detected.mean() + (~detected).mean() * proved / max(len(missed), 1), 0.0
    (first, second), (a, b) = letters(names), random_pure(np.random.default_rng(0), 2, 10**6)
    highest = written["witness"](*(a[:, first] * b[:, second]).T).max()
    shares = map(float, (detected.mean(), provable, max(rival, found.linear)))
    return [*shares, len(found.text().splitlines()), float(highest), seconds, found.text()]


def run(args: argparse.Namespace) -> Report:
    tables, checks = [], []
    for part in args.parts:
        found = [
            Figures(
                *run_fresh(f"{__name__}:measure", family=family, observables=names, seed=args.seed).unwrap()
            )
            for family, names in CASES[part]
        ]
        rows = [
            (
                *case,
                *(
                    100 * share
                    for share in (one.detected, one.provable, one.detected / one.provable, one.linear)
                ),
                one.seconds,
                f"`{' '.join(one.text.split())}`",
            )
            for case, one in zip(CASES[part], found, strict=True)
        ]
        header = (
            "family",
            "observables",
            "detected, %",
            "provable, %",
            "ratio, %",
            "linear, %",
            "s",
            "formula",
        )
        tables.append(Table(part.capitalize(), header, rows))
        least = min(one.detected / one.provable for one in found)
        checks += [
            Check(f"{part}: detected of provable, worst, %", 100 * least, 85 if part == "targets" else None),
            Check(f"{part}: detected / linear, worst", min(one.detected / one.linear for one in found), 1),
            Check(f"{part}: lines, most", max(one.lines for one in found), at_most=3),
            Check(f"{part}: value on product states, highest", max(one.highest for one in found), at_most=0),
            Check(f"{part}: s, longest", max(one.seconds for one in found), at_most=60),
        ]
    return Report("Derived witnesses", tables, checks)
