"""From the state that a lab expects to the settings and shots that will prove it entangled.

Noise-free counts pick the cheapest design. The shots then come from running `certify` itself on simulated
counts, so they include all that it allows for.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from witness.lab import from_counts
from witness.lab._counts import Counts
from witness.lab._measurements import Measurements, from_values, values_of
from witness.proofs._certify import certify, check_confidence
from witness.proofs._likelihood import most_likely
from witness.proofs._region import TOLERANCE
from witness.proofs._sdp import TRANSPOSED
from witness.proofs._verdict import Verdict
from witness.quantum import _measures as measures
from witness.quantum._pauli import CORRELATORS, OBSERVABLES, columns, to_density, to_paulis

MAX_SHOTS = 1e10  # Beyond this the noise is within ten times the tolerance on each value.
# Runs are drawn cheaply and ranked, and only evenly spaced ones get a verdict. Their number doubles from the
# fewest until the power has this standard error. The most reach it even if the ranking tells nothing.
_DRAWN, _FEWEST, _MOST, _ERROR = 12_800, 200, 1600, 0.0125
_ROUGH, _ROUGH_ERRORS = 50, (0.05, 0.02)  # The same for the two first guesses at the shots.
_ABOVE = 0.025  # The search stops at a power that exceeds the wanted one by no more than this.
_TRIES = 12

Goal = Literal["entangled", "separable"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to measure. `str(plan)` is readable, and `dataclasses.asdict(plan)` is ready for JSON.

    Attributes:
        goal: The verdict that the expected state can earn, or None if no number of shots would earn one.
        reason: The plan, or why there is none, in a sentence.
        settings: The bases to measure, with all four outcomes of each counted together.
        shots: The shots, or detected pairs, for each setting.
        target: What to pass to `certify` as `target`, if anything.
        power: The simulated probability of reaching the goal, with a standard error of about 0.01.
        confidence: The confidence level of their verdicts.
    """

    goal: Goal | None
    reason: str
    settings: tuple[str, ...] = ()
    shots: int | None = None
    target: str | None = None
    power: float | None = None
    confidence: float = 0.99

    def __str__(self) -> str:
        if self.shots is None:
            return self.reason
        options = f" --target={self.target}" * bool(self.target)
        options += f" --confidence {self.confidence:.10g}" * (self.confidence != 0.99)
        return (
            f"{self.reason}\n"
            f"  Settings  {' '.join(self.settings)}, with all four outcomes counted together\n"
            f"  Shots     {self.shots:,} for each, and {self.shots * len(self.settings):,} in all\n"
            f"  Then      witness check FILE{options}\n"
            "  Note      Fix the shots beforehand: to stop at the first proof voids the confidence."
        )


class _Design(NamedTuple):
    """Settings and a target, with the probability of each outcome as its counts."""

    settings: tuple[str, ...]
    target: str | None
    expected: Counts

    @classmethod
    def of(cls, rho: np.ndarray, settings: tuple[str, ...], ket: np.ndarray | None) -> "_Design":
        counts = from_counts({name: dict.fromkeys(("++", "+-", "-+", "--"), 9) for name in settings}).counts
        assert counts is not None
        shares = np.maximum(counts.projectors @ np.append(1, to_paulis(rho)), 0)
        target = None if ket is None else measures.ket_text(ket)
        return cls(settings, target, dataclasses.replace(counts, counts=shares))

    def verdict(self, counts: np.ndarray, confidence: float) -> Verdict:
        data = Measurements.of(dataclasses.replace(self.expected, counts=counts))
        return certify(data, target=self.target, confidence=confidence)

    def threshold(self, goal: Goal, confidence: float) -> float:
        """Within 5%, the shots at which counts with no noise reach the goal; or infinity."""
        shots = 1.0
        for step in (4, 2, 2**0.5, 2**0.25, 2**0.125):
            while self.verdict(shots * step * self.expected.counts, confidence).status != goal:
                if (shots := shots * step) > MAX_SHOTS:
                    return math.inf
        return shots * 2**0.0625

    def ranked(self, shots: int, witness: dict[str, float] | None) -> np.ndarray:
        """(runs, outcomes) simulated counts, in the order of the witness's value.

        With no witness, the order is that of the least eigenvalue of the partial transpose.
        """
        shares = self.expected.counts.reshape(-1, 4)
        rng = np.random.default_rng(shots)
        drawn = rng.multinomial(shots, shares / shares.sum(1, keepdims=True), (_DRAWN, len(shares)))
        counts = drawn.reshape(_DRAWN, -1).astype(float)
        values = counts @ np.linalg.pinv(self.expected.projectors).T
        if witness:
            return counts[np.argsort(values @ [witness.get(name, 0) for name in ("II", *OBSERVABLES)])]
        return counts[np.argsort(np.linalg.eigvalsh(np.tensordot(values, TRANSPOSED, 1))[:, 0])]

    def power(self, goal: Goal, confidence: float, ranked: np.ndarray, runs: int, error: float) -> float:
        """The share of the runs that reach the goal, from at least `runs` of them, to this standard error.

        This is systematic sampling. Its variance is estimated from the differences between neighbours.
        """

        @functools.cache
        def reaches(index: int) -> bool:
            return self.verdict(ranked[index], confidence).status == goal

        first = _DRAWN // runs // 2
        while True:
            stride = _DRAWN // runs
            reached = np.array([reaches(index) for index in range(first % stride, _DRAWN, stride)])
            if runs >= _MOST or math.sqrt(np.diff(reached).sum() / 2) / runs <= error:
                return float(reached.mean())
            runs *= 2


def plan(
    state: Any,
    *,
    visibility: float = 1.0,
    power: float = 0.8,
    confidence: float = 0.99,
    settings: str | Iterable[str] | None = None,
) -> Plan:
    """Choose the Pauli settings and the shots that prove the expected state entangled, or separable.

    Args:
        state: "phi+", "phi-", "psi+" or "psi-"; a ket; a 4x4 density matrix; a dictionary of Pauli values;
            or the `Measurements` of an earlier run. Only settings whose values it gives are chosen.
        visibility: The share of that state in a mixture with white noise.
        power: The wanted probability of a proof, from 0.5 to 0.99.
        confidence: The confidence level of the verdict.
        settings: The settings to use, such as "XX,ZZ". By default, those that need the fewest shots in all.

    Returns:
        A `Plan`. For a state on the boundary of the separable ones, it says that no number of shots will do.

    Example:
        >>> plan("phi+", visibility=0.8).settings
        ('XX', 'YY', 'ZZ')
    """
    check_confidence(confidence)
    if not 0.5 <= power <= 0.99:
        raise ValueError(f"power is {power}, but it must lie between 0.5 and 0.99, such as 0.8.")
    if not 0 <= visibility <= 1:
        raise ValueError(f"visibility is {visibility}, but it must lie between 0 and 1, such as 0.9.")
    rho, given = _expected(state)
    rho = visibility * rho + (1 - visibility) * np.eye(4) / 4
    known = tuple(name for name in CORRELATORS if name in given.values)
    allowed = known if settings is None else tuple(OBSERVABLES[k] for k in sorted(columns(settings)))
    if marginals := [name for name in allowed if name not in CORRELATORS]:
        raise ValueError(
            f"settings has {marginals[0]}, but each names an axis for both qubits, as in XX,ZZ. "
            "The marginals come with them."
        )
    if not allowed or not set(allowed) <= set(known):
        raise ValueError(
            f"the settings must be among the correlators that the state gives ({' '.join(known) or 'none'}): "
            "give the whole state, or other settings."
        )
    smallest = np.linalg.eigvalsh(measures.transposed(rho))[0]
    if reason := _obstacle(given, smallest, visibility):
        return Plan(None, reason, confidence=confidence)
    goal: Goal = "entangled" if smallest < 0 else "separable"
    designs = [_Design.of(rho, allowed, None)]
    if goal == "entangled":
        designs += [_Design.of(rho, allowed if settings else used, ket) for used, ket in _aimed(rho, allowed)]
    thresholds = [design.threshold(goal, confidence) for design in designs]
    # A proof needs about this many standard errors, and the power asks for more on top of them.
    needs = [-special.ndtri(1 - confidence) + 2.5 * (design.target is None) for design in designs]
    starts = [
        shots * (1 + special.ndtri(power) / max(z, 1)) ** 2
        for shots, z in zip(thresholds, needs, strict=True)
    ]
    best = int(np.argmin([shots * len(one.settings) for shots, one in zip(starts, designs, strict=True)]))
    if math.isinf(starts[best]):
        reason = (
            f"The state is {goal}, but {' '.join(allowed)} would not show it"
            if not given.missing
            else f"With these values, {' '.join(allowed)} would not prove the state entangled"
        )
        more = len(allowed) < len(CORRELATORS)
        reason += f", even in {MAX_SHOTS:,.0f} shots each." + " Use more settings, or others." * more
        return Plan(None, reason, confidence=confidence)
    design = designs[best]
    shots, reached = _shots(design, goal, confidence, power, starts[best], max(needs[best], 1))
    source = "as expected" if given.confidence is None else "exactly as the earlier run estimates"
    share = f"{reached:.0%}" if reached < 0.995 else "over 99%"
    reason = (
        f"If the source is {source}, this proves it {goal} in {share} of runs, "
        f"at {100 * confidence:.10g}% confidence."
    )
    if given.confidence is not None and given.status == "undecided":
        reason += " That run was undecided, so the source may need far more shots, or none may be enough."
    return Plan(goal, reason, design.settings, shots, design.target, reached, confidence)


def _obstacle(given: Verdict, smallest: float, visibility: float) -> str | None:
    """Why there is no plan, from the verdict on the input and the expected partial transpose's eigenvalue."""
    entangled = smallest < -TOLERANCE
    if given.missing and not entangled:
        return (
            "A separable state has these values, so no number of shots proves anything from them. "
            "Give the whole state that you expect."
        )
    # Noise puts the estimate of a pure product state among the entangled states nearly every time. Only a
    # verdict that advises a number of shots has an estimate clear of the boundary.
    unclear = given.confidence is not None and given.status == "undecided" and given.shots_factor is None
    if unclear and (entangled or visibility == 1):
        cause = "shows a fault" if given.faults else "lies within its noise of the separable states' boundary"
        return (
            f"The earlier run is undecided and {cause}, so it may be that no number of shots settles it. "
            "Give the state that you expect."
        )
    if abs(smallest) <= TOLERANCE:
        return "The state lies on the boundary of the separable states, so no number of shots settles it."
    return None


def _expected(state: Any) -> tuple[np.ndarray, Verdict]:
    """The density matrix, and the verdict on the input itself."""
    if isinstance(state, str) or (isinstance(state, list | tuple | np.ndarray) and np.shape(state) == (4,)):
        state = measures.as_ket(state, "state")
    if not isinstance(state, Measurements):
        state = from_values(dict(state) if hasattr(state, "keys") else values_of(state), None, None)
    if (verdict := certify(state)).status == "inconsistent":
        raise ValueError(f"state is no quantum state: {verdict.reason} {verdict.advice}")
    rho = most_likely(state)
    # The fit stops just inside the states, which would move a pure product state off the boundary.
    values, vectors = np.linalg.eigh(rho)
    values = np.where(values > 10 * TOLERANCE, values, 0)
    return (vectors * values / values.sum()) @ vectors.conj().T, verdict


def _aimed(rho: np.ndarray, allowed: tuple[str, ...]) -> list[tuple[tuple[str, ...], np.ndarray]]:
    """Promising settings with their targets: the best two, the best three, and all that the nearest needs."""
    names, measured = np.reshape(CORRELATORS, (3, 3)), measures.correlations(rho)
    measured = measured * np.isin(names, allowed)
    nearest = measures.nearest_maximal(rho)
    weights = measures.correlations(measures.projector(nearest))
    found = []
    aligned = measures.aligned_correlations()
    for omitted in ([None], [1, 0, 2]):
        kept = [(one, one * (np.arange(3) != row)[:, None]) for row in omitted for one in aligned]
        whole, part = max(kept, key=lambda pair: round(np.sum(pair[1] * measured), 6))
        if np.sum(part * measured) > 1:
            found.append((part != 0, measures.nearest_maximal(to_density(np.append(whole, np.zeros(6))))))
    found.append((np.abs(weights) > 0.003, nearest))  # Last, so that a tie goes to a plainer target.
    chosen = [(tuple(name for name in names[used].tolist() if name in allowed), ket) for used, ket in found]
    return [(settings, ket) for settings, ket in chosen if settings]


def _shots(
    design: _Design, goal: Goal, confidence: float, power: float, start: float, z: float
) -> tuple[int, float]:
    """The fewest shots tried that reach the power, and the power there. If none does, the best tried."""
    witness = design.verdict(1.5 * start * design.expected.counts, confidence).coefficients
    aim = power + min(_ABOVE, 1 - power) / 2

    def simulate(shots: int, runs: int, error: float) -> float:
        return design.power(goal, confidence, design.ranked(shots, witness), runs, error)

    def score(share: float) -> float:
        """The power is about Phi(c sqrt(shots) - z) for some c, so this is in proportion to sqrt(shots)."""
        return z + special.ndtri(np.clip(share, 0.2, 0.997))

    shots, tried = math.ceil(start), dict[int, float]()
    for error in _ROUGH_ERRORS:
        shots = math.ceil(shots * (score(aim) / score(simulate(shots, _ROUGH, error))) ** 2)
    for _ in range(_TRIES):
        # A power near 1 needs more runs, for its few failures to be seen.
        tried[shots] = reached = simulate(shots, _FEWEST * (1 if power < 0.96 else 4), _ERROR)
        low = max((n for n in tried if tried[n] < power), default=0)
        high = min((n for n in tried if tried[n] >= power), default=math.inf)
        if 0 <= reached - power <= _ABOVE or high <= max(low + 1, 1.005 * low):
            break
        root = math.sqrt(shots) * score(aim) / score(reached)
        if low in tried and high in tried:
            ends = [low, int(high)]
            root = float(np.interp(score(aim), [score(tried[n]) for n in ends], np.sqrt(ends)))
        shots = int(min(max(round(root**2), low + 1), high - 1))
    enough = [item for item in tried.items() if item[1] >= power]
    return min(enough) if enough else max(tried.items(), key=lambda item: item[1])
