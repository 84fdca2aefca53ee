"""From the state that a lab expects to the settings and shots that will prove it entangled.

Noise-free counts pick the cheapest design. The shots then come from running `certify` itself on simulated
counts, so they include all that it allows for.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from witness.lab import from_counts
from witness.lab._counts import Counts
from witness.lab._measurements import Measurements, StateLike, from_state
from witness.proofs._certify import certify, check_confidence
from witness.proofs._likelihood import most_likely
from witness.proofs._region import NEGLIGIBLE_WEIGHT, TOLERANCE
from witness.proofs._sdp import TRANSPOSED
from witness.proofs._verdict import Verdict
from witness.quantum import _measures as measures
from witness.quantum._pauli import CORRELATORS, OBSERVABLES, columns, to_density, to_paulis

MAX_SHOTS = 1e10  # Beyond this the noise is within ten times the tolerance on each value.
# To draw a run is cheap and to judge it is not. So many are drawn and ranked, and evenly spaced ones are
# judged. Their number doubles until the power has the standard error `_POWER_ERROR`, which `_MOST_RUNS`
# reach at any power even if the ranking tells nothing: sqrt(1/4 / 1600) = 0.0125.
_DRAWN, _FEWEST_RUNS, _MOST_RUNS, _POWER_ERROR = 12_800, 200, 1600, 0.0125
# The fewest runs, and the standard errors, of the two rough rounds that come first.
_ROUGH_RUNS, _ROUGH_ERRORS = 50, (0.05, 0.02)
# The search stops at a power that exceeds the wanted one by no more than two standard errors.
_EXCESS = 2 * _POWER_ERROR
_MOST_TRIES = 12
# The range of `_Guess.z`. A pure Bell state has no noise, and its infinite z would stall the search.
_Z_RANGE = 1, 10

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


class _Guess(NamedTuple):
    """A design's need for shots, in the normal approximation.

    Attributes:
        threshold: The shots at which counts with no noise just reach the goal, or infinity.
        z: The standard errors between the expected state and the boundary, at those shots.
        witness: (16,) the Pauli coefficients of the witness that decides, if the goal is "entangled".
    """

    threshold: float
    z: float = 1.0
    witness: np.ndarray | None = None

    def shots(self, power: float) -> float:
        """Solve power = Phi(z sqrt(shots / threshold) - z), the power of a one-sided z-test."""
        return float(self.threshold * (1 + special.ndtri(power) / self.z) ** 2)


class _Design(NamedTuple):
    """Settings and a target. `expected` holds the probability of each outcome in place of its count."""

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

    @property
    def inversion(self) -> np.ndarray:
        """(16, outcomes) linear inversion, from the outcomes' probabilities to the trace and Pauli values."""
        return np.linalg.pinv(self.expected.projectors)

    def verdict(self, counts: np.ndarray, confidence: float) -> Verdict:
        data = Measurements.of(dataclasses.replace(self.expected, counts=counts))
        return certify(data, target=self.target, confidence=confidence)

    def threshold(self, goal: Goal, confidence: float) -> float:
        """The shots at which counts with no noise reach the goal, to 5%; or infinity."""
        shots = 1.0
        for step in (4, 2, 2**0.5, 2**0.25, 2**0.125):
            while self.verdict(shots * step * self.expected.counts, confidence).status != goal:
                if (shots := shots * step) > MAX_SHOTS:
                    return math.inf
        return shots * 2**0.0625  # The middle of the last step.

    def guess(self, goal: Goal, confidence: float) -> _Guess:
        """The threshold, and the z-score there of the linear statistic that decides the verdict."""
        if math.isinf(threshold := self.threshold(goal, confidence)):
            return _Guess(threshold)
        shares, witness = self.expected.counts, None
        if named := self.verdict(1.5 * threshold * shares, confidence).coefficients:
            statistic = witness = np.array([named.get(name, 0) for name in ("II", *OBSERVABLES)])
        else:  # To first order, the partial transpose's least eigenvalue is that of a fixed eigenvector.
            vector = np.linalg.eigh(np.tensordot(self.inversion @ shares, TRANSPOSED, 1))[1][:, 0]
            statistic = (vector.conj() @ TRANSPOSED @ vector).real
        weights = statistic @ self.inversion
        means = (weights * shares).reshape(-1, 4).sum(1)
        variance = max(weights**2 @ shares - means @ means, 1e-30) / threshold  # Each setting is multinomial.
        return _Guess(threshold, float(np.clip(abs(means.sum()) / variance**0.5, *_Z_RANGE)), witness)

    def ranked(self, shots: int, witness: np.ndarray | None) -> np.ndarray:
        """(runs, outcomes) simulated counts, in the order of the witness's value.

        With no witness, the order is that of the least eigenvalue of the partial transpose.
        """
        shares = self.expected.counts.reshape(-1, 4)
        rng = np.random.default_rng(shots)
        drawn = rng.multinomial(shots, shares / shares.sum(1, keepdims=True), (_DRAWN, len(shares)))
        counts = drawn.reshape(_DRAWN, -1).astype(float)
        values = counts @ self.inversion.T
        if witness is not None:
            return counts[np.argsort(values @ witness)]
        return counts[np.argsort(np.linalg.eigvalsh(np.tensordot(values, TRANSPOSED, 1))[:, 0])]

    def power(self, goal: Goal, confidence: float, ranked: np.ndarray, runs: int, error: float) -> float:
        """The share of the runs that reach the goal, from at least `runs` of them, to this standard error.

        This is systematic sampling, with the successive-difference estimate of its variance:
        sum (y[k + 1] - y[k])^2 / (2 runs^2).
        """

        @functools.cache
        def reaches(index: int) -> bool:
            return self.verdict(ranked[index], confidence).status == goal

        first = _DRAWN // runs // 2
        while True:
            stride = _DRAWN // runs
            reached = np.array([reaches(index) for index in range(first % stride, _DRAWN, stride)])
            if runs >= _MOST_RUNS or math.sqrt(np.diff(reached).sum() / 2) / runs <= error:
                return float(reached.mean())
            runs *= 2


def plan(
    state: str | StateLike,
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
        designs += [
            _Design.of(rho, allowed if settings else used, ket)
            for used, ket in _targeted_settings(rho, allowed)
        ]
    distinct = {(one.settings, one.target): one for one in designs}.values()
    design, guess = min(
        ((one, one.guess(goal, confidence)) for one in distinct),
        key=lambda pair: len(pair[0].settings) * pair[1].shots(power),
    )
    if math.isinf(guess.threshold):
        reason = (
            f"The state is {goal}, but {' '.join(allowed)} would not show it"
            if not given.missing
            else f"With these values, {' '.join(allowed)} would not prove the state entangled"
        )
        more = len(allowed) < len(CORRELATORS)
        reason += f", even in {MAX_SHOTS:,.0f} shots each." + " Use more settings, or others." * more
        return Plan(None, reason, confidence=confidence)
    shots, reached = _shots(design, guess, goal, confidence, power)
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
    """Why there can be no plan, or None.

    `given` is the verdict on the input. `smallest` is the least eigenvalue of the expected state's partial
    transpose.
    """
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


def _expected(state: str | StateLike) -> tuple[np.ndarray, Verdict]:
    """The density matrix, and the verdict on the input itself."""
    if isinstance(state, str) or (isinstance(state, list | tuple | np.ndarray) and np.shape(state) == (4,)):
        state = measures.as_ket(state, "state")
    if not isinstance(state, Measurements):
        state = from_state(state)
    if (verdict := certify(state)).status == "inconsistent":
        raise ValueError(f"state is no quantum state: {verdict.reason} {verdict.advice}")
    rho = most_likely(state)
    # The fit stops just inside the states, which would move a pure product state off the boundary.
    values, vectors = np.linalg.eigh(rho)
    values = np.where(values > 10 * TOLERANCE, values, 0)
    return (vectors * values / values.sum()) @ vectors.conj().T, verdict


def _targeted_settings(rho: np.ndarray, allowed: tuple[str, ...]) -> list[tuple[tuple[str, ...], np.ndarray]]:
    """Candidate pairs of settings and a target ket.

    They are the three Pauli settings with the largest sum of correlations, the best two, and all that the
    nearest maximally entangled state needs. A sum of at most 1 proves nothing, and is left out.
    """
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
    found.append(
        (np.abs(weights) > NEGLIGIBLE_WEIGHT, nearest)
    )  # Last, so that a tie goes to a plainer target.
    chosen = [(tuple(name for name in names[used].tolist() if name in allowed), ket) for used, ket in found]
    return [(settings, ket) for settings, ket in chosen if settings]


def _shots(design: _Design, guess: _Guess, goal: Goal, confidence: float, power: float) -> tuple[int, float]:
    """The fewest shots tried that reach the power, and the power there. If none does, the best tried."""
    aim = power + min(_EXCESS, 1 - power) / 2

    def simulate(shots: int, runs: int, error: float) -> float:
        return design.power(goal, confidence, design.ranked(shots, guess.witness), runs, error)

    def score(share: float) -> float:
        """z + Phi^-1(share), which `_Guess.shots` takes to be in proportion to sqrt(shots).

        A share is clipped so that this stays positive and finite.
        """
        return guess.z + special.ndtri(np.clip(share, 0.2, 0.997))

    shots, tried = math.ceil(guess.shots(power)), dict[int, float]()
    for error in _ROUGH_ERRORS:
        shots = math.ceil(shots * (score(aim) / score(simulate(shots, _ROUGH_RUNS, error))) ** 2)
    for _ in range(_MOST_TRIES):
        # A power near 1 needs more runs, for its few failures to be seen.
        tried[shots] = reached = simulate(shots, _FEWEST_RUNS * (1 if power < 0.96 else 4), _POWER_ERROR)
        low = max((n for n in tried if tried[n] < power), default=0)
        high = min((n for n in tried if tried[n] >= power), default=math.inf)
        if 0 <= reached - power <= _EXCESS or high <= max(low + 1, 1.005 * low):
            break
        root = math.sqrt(shots) * score(aim) / score(reached)
        if low in tried and high in tried:
            ends = [low, int(high)]
            root = float(np.interp(score(aim), [score(tried[n]) for n in ends], np.sqrt(ends)))
        shots = int(min(max(round(root**2), low + 1), high - 1))
    enough = [item for item in tried.items() if item[1] >= power]
    return min(enough) if enough else max(tried.items(), key=lambda item: item[1])
