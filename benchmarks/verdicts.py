"""The shots that a proof needs, the coverage of its bounds, and the power of its plans.

The true fidelity, concurrence, negativity and CHSH value are computed here by other routes than in `witness`.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import witness
from benchmarks import labs
from benchmarks.report import Check

Generator = np.random.Generator
Trial = Callable[[Generator], str]
Tally = Callable[[str, Trial, int], Counter[str]]
Drawn = Mapping[str, Counter[str]]

_LOOKS = 6  # The last has 32 times the trials of the first.
VISIBILITIES = (0.36, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
THREE = ("XX", "YY", "ZZ")
# The shots for each of nine settings at which release 0.1.0 proves 80% of randomly rotated Werner states.
RELEASED = {0.36: 42_000, 0.5: 1000, 0.7: 190, 0.9: 107}

_PHI = np.array([1, 0, 0, 1]) / 2**0.5
_PAULIS = {"I": np.eye(2)} | {
    name: labs.projector(labs.analyser(name, 0)) - labs.projector(labs.analyser(name, 1)) for name in "XYZ"
}


def percent(found: Counter[str], status: str) -> float:
    return 100 * found[status] / found.total()


def false_proofs(
    name: str, tally: Tally, groups: Mapping[str, Mapping[str, Trial]], count: int, drawn: Drawn | None = None
) -> list[Check]:
    """The worst group's rate of false proofs, and an upper confidence bound on it, which must be within 1%.

    An observed rate alone would pass or fail by chance. So a group's trials are doubled until Clopper and
    Pearson's bounds put its rate on one side of 1%. The looks share an error rate of 5% equally
    (Bonferroni), so the bound holds wherever they stop. A group that stays unsettled misses the target.

    Args:
        name: Of the figure.
        tally: Runs trials, with new seeds at each call.
        groups: Each group's kinds of trial, by their names. They are all of separable states.
        count: The trials of each kind in the first look.
        drawn: The first look's outcomes for each kind, where they are already known.
    """
    rates, bounds = [], []
    for kinds in groups.values():
        found: Counter[str] = Counter()
        for look in range(_LOOKS):
            for kind, trial in kinds.items():
                more = count * 2 ** max(look - 1, 0)
                found += drawn[kind] if drawn and not look else tally(kind, trial, more)
            test = stats.binomtest(found["entangled"], found.total())
            low, high = test.proportion_ci(1 - 2 * 0.05 / _LOOKS)
            if not low <= 0.01 < high:
                break
        rates.append(percent(found, "entangled"))
        bounds.append(100 * high)
    return [
        Check(f"% falsely entangled, {name}", max(rates)),
        Check(f"its upper bound at 95% confidence, {name}", max(bounds), at_most=1),
    ]


def values(rho: np.ndarray, names: Sequence[str] = witness.OBSERVABLES) -> np.ndarray:
    return np.array([np.trace(np.kron(_PAULIS[a], _PAULIS[b]) @ rho).real for a, b in map(tuple, names)])


def truth(rho: np.ndarray, target: np.ndarray | None) -> dict[str, float]:
    """The four figures. With no target, the fidelity is the greatest to a maximally entangled state."""
    matrix, flip = values(rho, witness.CORRELATORS).reshape(3, 3), np.kron(_PAULIS["Y"], _PAULIS["Y"])
    a, b, c = np.linalg.svd(matrix, compute_uv=False)
    best = (1 + a + b - np.sign(np.linalg.det(matrix)) * c) / 4
    roots = np.sort(np.abs(np.linalg.eigvals(rho @ flip @ rho.conj() @ flip)) ** 0.5)
    transpose = rho.reshape(2, 2, 2, 2).swapaxes(1, 3).reshape(4, 4)
    return {
        "fidelity": best if target is None else np.trace(labs.projector(target) @ rho).real,
        "concurrence": max(roots[3] - roots[:3].sum(), 0),
        "negativity": (np.linalg.norm(transpose, "nuc") - 1) / 2,
        "chsh": 2 * math.hypot(a, b),
    }


@functools.cache
def outcomes(first: str, second: str) -> np.ndarray:
    pairs = itertools.product((0, 1), repeat=2)
    return np.array(
        [labs.projector(np.kron(labs.analyser(first, i), labs.analyser(second, j))) for i, j in pairs]
    )


def counted(rng: Generator, rho: np.ndarray, settings: Sequence[str], count: int) -> witness.Measurements:
    """The four outcomes of each setting, counted together."""
    table = {}
    for name in settings:
        shares = np.maximum(np.einsum("nij,ji->n", outcomes(*name), rho).real, 0)
        drawn = rng.multinomial(count, shares / shares.sum()).tolist()
        table[name] = dict(zip(("++", "+-", "-+", "--"), drawn, strict=True))
    return witness.from_counts(table)


def _turn(rng: Generator) -> np.ndarray:
    return np.kron(*stats.unitary_group.rvs(2, 2, random_state=rng))


def textbook_shots(visibility: float, level: float = 0.01) -> int:
    """For each of XX, YY and ZZ, the fewest shots at which a one-sided binomial test has 80% power."""
    total = 3 * np.arange(1, 20_000)
    power = stats.binom.sf(stats.binom.isf(level, total, 2 / 3), total, (1 + visibility) / 2)
    return int(np.argmax(power >= 0.8)) + 1


def _trial(rho: np.ndarray, settings: Sequence[str], count: int, target: Any, rng: Generator) -> str:
    return witness.certify(counted(rng, rho, settings, count), target=target).status


def rotated_trial(visibility: float, count: int, rng: Generator) -> str:
    turn = _turn(rng)
    return _trial(turn @ labs.werner(visibility) @ turn.conj().T, labs.NINE, count, None, rng)


def shots(tally: Tally) -> list[Check]:
    """The power of the whole of `certify`, with its tests for faults, at the shots that it is allowed."""
    checks = []
    for target, allowed in (("phi+", 1.15), (None, 1.8)):
        for settings in (THREE, labs.NINE):
            name, powers = f"{'a' if target else 'no'} target, {len(settings)} settings", []
            for visibility in VISIBILITIES:
                count = int(allowed * textbook_shots(visibility))
                trial = functools.partial(_trial, labs.werner(visibility), settings, count, target)
                powers.append(
                    percent(tally(f"Werner {visibility}; {name}; {count} shots", trial, 1000), "entangled")
                )
            checks.append(
                Check(f"% proved with {allowed}x the textbook's shots, {name}, worst", min(powers), 80)
            )
    for visibility, released in RELEASED.items():
        trial = functools.partial(rotated_trial, visibility, released // 2)
        found = tally(f"rotated Werner {visibility}; {released // 2} shots", trial, 300)
        name = f"% proved with half the shots of 0.1.0, rotated, visibility {visibility}"
        checks.append(Check(name, percent(found, "entangled"), 80))
    return checks


def exact_false_rate(count: int, target: str | None) -> float:
    """The greatest chance of a proof from XX, YY and ZZ on a grid of boundary states, as an exact sum."""
    proved = np.zeros((count + 1,) * 3)
    for ups in itertools.combinations_with_replacement(range(count + 1), 3):
        means = dict(zip(THREE, (2 * np.array(ups) / count - 1) * [1, -1, 1], strict=True))
        if witness.certify(means, shots=count, target=target).status == "entangled":
            for order in itertools.permutations(ups):
                proved[order] = 1
    grid = [(i / 12, j / 12, 1 - (i + j) / 12) for i in range(13) for j in range(13 - i)]
    chances = stats.binom.pmf(np.arange(count + 1), count, np.clip((1 + np.array(grid)[..., None]) / 2, 0, 1))
    return float(np.einsum("ijk,ni,nj,nk->n", proved, *chances.swapaxes(0, 1)).max())


def _boundary_trial(count: int, rng: Generator) -> str:
    """A separable state on the boundary, with the target that suits it best, or with none."""
    kind, turn = rng.integers(4), _turn(rng)
    if kind == 0:
        rho, ket = turn @ labs.werner(1 / 3) @ turn.conj().T, turn @ _PHI
    elif kind == 1:  # Each of these pure product states has a fidelity of 1/2 to phi+.
        rho, ket = labs.projector(np.kron(turn[0, :2], turn[0, :2].conj())), _PHI
    else:
        rho, ket = labs.werner(1 / 3) if kind == 2 else labs.separable(rng), _PHI
    settings = THREE if kind and rng.random() < 0.5 else labs.NINE
    return _trial(rho, settings, count, ket if rng.random() < 0.5 else None, rng)


def faint_trial(target: str | None, rng: Generator) -> str:
    """A polarised source on the boundary, behind detectors that differ by about what the counts can show."""
    angle, count = rng.uniform(0.1, 0.7), 10 ** rng.uniform(2.5, 5)
    pure, least = labs.projector([np.cos(angle), 0, 0, np.sin(angle)]), np.sin(2 * angle) / 2
    lab = labs.Lab((pure + least * np.eye(4)) / (1 + 4 * least), "few shots", rng, 1)
    lab.pairs = count
    lab.efficiency[:, 1] = np.exp(-rng.uniform(0, 12) / count**0.5)
    table: dict[str, dict[str, int]] = {name: {} for name in labs.NINE}
    for record in lab.count(labs.NINE, True):
        table[record.a + record.b][record.bits] = record.pairs
    return witness.certify(witness.from_counts(table, bit_order="left"), target=target).status


def sharp(tally: Tally) -> list[Check]:
    """False proofs where the sharpest tests apply."""
    checks = []
    for target in ("phi+", None):
        name = f"{'a' if target else 'no'} target"
        worst = 100 * max(exact_false_rate(count, target) for count in range(1, 15))
        checks.append(Check(f"% falsely entangled, exact, 1 to 14 shots, {name}, worst", worst, at_most=1))
        found = tally(f"faintly unequal detectors; {name}", functools.partial(faint_trial, target), 1500)
        checks.append(
            Check(f"% falsely entangled, faintly unequal detectors, {name}", percent(found, "entangled"))
        )
    trials: dict[str, Trial] = {
        f"boundary; {count:,} shots": functools.partial(_boundary_trial, count)
        for count in (3, 10, 30, 300, 10_000, 1_000_000)
    }
    groups = {kind: {kind: trial} for kind, trial in trials.items()}
    return [*checks, *false_proofs("3 to 1,000,000 shots, worst", tally, groups, 1200)]


def random_state(rng: Generator) -> np.ndarray:
    """Of any rank, on the boundary, or a noisy Bell state."""
    kind = rng.integers(7)
    if kind < 4:
        factor = rng.normal(size=(4, kind + 1, 2)) @ [1, 1j]
        return factor @ factor.conj().T / np.vdot(factor, factor).real
    return labs.separable(rng) if kind == 4 else labs.werner(min(rng.uniform(0.2, 1.2), 1))


def coverage_trial(form: str, confidence: float, rng: Generator) -> str:
    """The status, or the first figure whose bounds miss the truth or contradict it."""
    rho, count = random_state(rng), round(10 ** rng.uniform(0.5, 6))
    target = (None, _PHI, np.linalg.eigh(rho)[1][:, -1])[rng.integers(3)]
    certify = functools.partial(witness.certify, target=target, confidence=confidence)
    exact = dict(zip(witness.OBSERVABLES, values(rho), strict=True))
    names = rng.permutation(witness.OBSERVABLES)[: rng.integers(1, 25)].tolist()
    if form == "counts":
        verdict = certify(
            counted(rng, rho, rng.permutation(labs.NINE)[: rng.integers(1, 16)].tolist(), count)
        )
    elif form == "shots":
        ups = {name: rng.binomial(count, np.clip((1 + exact[name]) / 2, 0, 1)) for name in names}
        verdict = certify({name: 2 * up / count - 1 for name, up in ups.items()}, shots=count)
    elif form == "errors":
        verdict = certify({name: rng.normal(exact[name], count**-0.5) for name in names}, errors=count**-0.5)
    else:
        kets = {label: np.kron(labs.KETS[label[0]], labs.KETS[label[1]]) for label in labs.JAMES}
        means = {label: max(np.trace(labs.projector(ket) @ rho).real, 0) for label, ket in kets.items()}
        drawn = {label: int(rng.poisson(10 * count * mean)) for label, mean in means.items()}
        verdict = certify(witness.from_counts(drawn, flicker=0))
    pairs = {name: (getattr(verdict, name), value) for name, value in truth(rho, target).items()}
    pairs |= {name: (interval, exact[name]) for name, interval in verdict.intervals.items()}
    entangled, p_value = verdict.status == "entangled", verdict.p_value or 1
    if entangled != (verdict.negativity.low > 0) or entangled != (p_value <= 1 - confidence):
        return "contradiction"
    missed = (name for name, (one, value) in pairs.items() if not one.low - 1e-6 <= value <= one.high + 1e-6)
    return next(missed, verdict.status)


def bounds(tally: Tally) -> list[Check]:
    checks, contradictions = [], 0
    for confidence, form in itertools.product((0.99, 0.8), ("counts", "shots", "errors", "projectors")):
        found = tally(
            f"bounds at {confidence}; {form}", functools.partial(coverage_trial, form, confidence), 600
        )
        covered = sum(
            percent(found, status) for status in ("entangled", "separable", "undecided", "inconsistent")
        )
        checks.append(
            Check(f"% with every bound right at {confidence:.0%}, {form}", covered, 100 * confidence)
        )
        contradictions += found["contradiction"]
    return [*checks, Check("bounds or p-values that contradict the verdict", contradictions, at_most=0)]


def plans(tally: Tally) -> list[Check]:
    turn = _turn(np.random.default_rng(0))
    damped = 0.4 * labs.projector([0, 1, 1, 0]) + 0.6 * labs.projector([1, 0, 0, 0])
    cases = {
        "Werner 0.4": (labs.werner(0.4), 0.8),
        "Werner 0.85": (labs.werner(0.85), 0.95),
        "rotated Werner 0.6": (turn @ labs.werner(0.6) @ turn.conj().T, 0.8),
        "unbalanced": (0.7 * labs.projector([3, 0, 0, 1j]) + 0.3 * np.eye(4) / 4, 0.6),
        "damped, of fidelity 0.4": (damped, 0.9),
        "separable Werner 0.2": (labs.werner(0.2), 0.8),
    }
    checks = []
    for name, (rho, power) in cases.items():
        plan = witness.plan(rho, power=power)
        assert plan.shots and plan.goal
        trial = functools.partial(_trial, rho, plan.settings, plan.shots, plan.target)
        found = tally(f"plan; {name}", trial, 1000)
        name = f"% proved by the plan, {name}: {len(plan.settings)} settings of {plan.shots:,} shots"
        checks.append(Check(name, percent(found, plan.goal), 100 * power - 5, 100 * power + 5))
    return checks


def published(folder: Path | None) -> list[Check]:
    """Qiskit Experiments' figures, to the standard error of its fidelity, and Rigetti's published one."""
    device, rigetti = "lab-cases/device.json", "lab-data/rigetti/bell-state-tomography.csv"
    checks = []
    for name, file, figure, expected, error in (
        ("Qiskit Experiments", device, "fidelity", 0.811, 0.006),
        ("Qiskit Experiments", device, "concurrence", 0.635, 0.012),
        ("Qiskit Experiments", device, "negativity", 0.312, 0.006),
        ("Rigetti", rigetti, "fidelity", 0.9935, 0.0005),
    ):
        value = None
        if folder:
            verdict = witness.certify(witness.read_measurements(folder / file)[0], target="phi+")
            value = getattr(verdict, figure).estimate - expected
        checks.append(Check(f"{figure} less the {expected} of {name}", value, -error, error))
    return checks
