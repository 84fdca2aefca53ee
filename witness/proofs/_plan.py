"""From the state that a lab expects to the settings and shots that will prove it entangled.

Noise-free counts pick the cheapest design. The shots then come from running `certify` itself on simulated
counts, so they include all that it allows for.
"""

import dataclasses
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
from witness.quantum import _measures as measures
from witness.quantum._pauli import CORRELATORS, OBSERVABLES, columns, to_density, to_paulis

MAX_SHOTS = 1e10  # Beyond this the noise is within ten times the tolerance on each value.
# Two quick rounds find the shots roughly. A round of 1,000 runs has a standard error of 1.3 points at 80%.
_ROUNDS = (150, 300, *[1000] * 4)
# A simulated power is accepted from this far below the wanted one to this far above.
_BELOW, _ABOVE = 0.01, 0.025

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
        power: The share of 1,000 simulated runs that reached the goal.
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

    def status(self, counts: np.ndarray, confidence: float) -> str:
        data = Measurements.of(dataclasses.replace(self.expected, counts=counts))
        return certify(data, target=self.target, confidence=confidence).status

    def threshold(self, goal: Goal, confidence: float) -> float:
        """Within 5%, the shots at which counts with no noise reach the goal; or infinity."""
        shots = 1.0
        for step in (4, 2, 2**0.5, 2**0.25, 2**0.125):
            while self.status(shots * step * self.expected.counts, confidence) != goal:
                if (shots := shots * step) > MAX_SHOTS:
                    return math.inf
        return shots * 2**0.0625

    def power(self, goal: Goal, confidence: float, shots: int, runs: int) -> float:
        shares = self.expected.counts.reshape(-1, 4)
        rng = np.random.default_rng([shots, runs])
        drawn = rng.multinomial(shots, shares / shares.sum(1, keepdims=True), (runs, len(shares)))
        return sum(self.status(counts.ravel() * 1.0, confidence) == goal for counts in drawn) / runs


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
    rho, known = _expected(state)
    rho = visibility * rho + (1 - visibility) * np.eye(4) / 4
    allowed = known if settings is None else tuple(OBSERVABLES[k] for k in sorted(columns(settings)))
    if not allowed or not set(allowed) <= set(known):
        raise ValueError(
            f"the settings must be among the correlators that the state gives ({' '.join(known) or 'none'}): "
            "give the whole state, or other settings."
        )
    smallest = np.linalg.eigvalsh(measures.transposed(rho))[0]
    if abs(smallest) <= TOLERANCE:
        reason = "The state lies on the boundary of the separable states, so no number of shots settles it."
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
        reason = f"The state is {goal}, but {' '.join(allowed)} would not show it in {MAX_SHOTS:.0e} shots."
        return Plan(None, reason, confidence=confidence)
    design = designs[best]
    shots, reached = _shots(design, goal, confidence, power, starts[best], max(needs[best], 1))
    reason = (
        f"If the source is as expected, this proves it {goal} in {reached:.0%} of runs, "
        f"at {100 * confidence:.10g}% confidence."
    )
    return Plan(goal, reason, design.settings, shots, design.target, reached, confidence)


def _expected(state: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """The density matrix, and the correlators that the input gives."""
    if isinstance(state, str) or (isinstance(state, list | tuple | np.ndarray) and np.shape(state) == (4,)):
        state = measures.as_ket(state, "state")
    if not isinstance(state, Measurements):
        state = from_values(dict(state) if hasattr(state, "keys") else values_of(state), None, None)
    if (verdict := certify(state)).status == "inconsistent":
        raise ValueError(f"state is no quantum state: {verdict.reason} {verdict.advice}")
    known = tuple(name for name in CORRELATORS if name in verdict.values)
    rho = most_likely(state)
    # The fit stops just inside the states, which would move a pure product state off the boundary.
    values, vectors = np.linalg.eigh(rho)
    values = np.where(values > 10 * TOLERANCE, values, 0)
    return (vectors * values / values.sum()) @ vectors.conj().T, known


def _aimed(rho: np.ndarray, allowed: tuple[str, ...]) -> list[tuple[tuple[str, ...], np.ndarray]]:
    """Promising settings with their targets: the best two, the best three, and all that the nearest needs."""
    names, measured = np.reshape(CORRELATORS, (3, 3)), measures.correlations(rho)
    measured = measured * np.isin(names, allowed)
    nearest = measures.nearest_maximal(rho)
    weights = measures.correlations(measures.projector(nearest))
    found = [(np.abs(weights) > 0.003, nearest)]
    aligned = measures.aligned_correlations()
    for omitted in ([None], [1, 0, 2]):
        kept = [(one, one * (np.arange(3) != row)[:, None]) for row in omitted for one in aligned]
        whole, part = max(kept, key=lambda pair: round(np.sum(pair[1] * measured), 6))
        if np.sum(part * measured) > 1:
            found.append((part != 0, measures.nearest_maximal(to_density(np.append(whole, np.zeros(6))))))
    chosen = [(tuple(name for name in names[used].tolist() if name in allowed), ket) for used, ket in found]
    return [(settings, ket) for settings, ket in chosen if settings]


def _shots(
    design: _Design, goal: Goal, confidence: float, power: float, start: float, z: float
) -> tuple[int, float]:
    """The fewest shots tried that reach the power, and the power there. If none does, the best tried."""
    shots, tried = math.ceil(start), dict[int, float]()
    for runs in _ROUNDS:
        reached = design.power(goal, confidence, shots, runs)
        if runs == _ROUNDS[-1]:
            tried[shots] = reached
            if -_BELOW <= reached - power <= _ABOVE:
                break
        # The power is about Phi(c sqrt(shots) - z), for some c.
        wanted, seen = z + special.ndtri(np.clip([power + (_ABOVE - _BELOW) / 2, reached], 0.2, 0.995))
        step = max(round(shots * (wanted / seen) ** 2), 1)
        if (shots := step if step not in tried else shots + (1 if reached < power else -1)) in (0, *tried):
            break
    enough = [item for item in tried.items() if item[1] >= power - _BELOW]
    return min(enough) if enough else max(tried.items(), key=lambda item: item[1])
