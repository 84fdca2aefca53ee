"""From measurements to a verdict that holds.

With the stated confidence the true expectations all lie within a region around their estimates, which is
widened for each fault that the data shows. A verdict is about every state in that region, so it holds
although the witness is chosen from the same data.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from witness.lab._counts import Counts
from witness.lab._measurements import Measurements, PerObservable, StateLike, from_state
from witness.lab._redundancy import examine
from witness.proofs._advice import advise
from witness.proofs._extent import Extent
from witness.proofs._figures import Evidence, figures
from witness.proofs._region import TOLERANCE, NestedRegions, Tests
from witness.proofs._sdp import BASIS, Witness, closest, verify
from witness.proofs._verdict import Status, Verdict
from witness.quantum._measures import KetLike, as_ket, transposed
from witness.quantum._pauli import OBSERVABLES

INCONSISTENT = 0.15  # Real tomography lands up to about 0.1 from the nearest state.
# Noise alone commonly puts a nearly pure state's estimate this far outside the states, in statistical widths.
_ORDINARY = 0.5

_PROOFS = ("entangled", "separable")
_CAUSES = (
    "The usual causes are unequal detectors, a wrong sign (Y, or R and L, on one qubit only), swapped "
    "qubits or bit order, values in percent, unequal exposures, and values from different states."
)


class _Judgement(NamedTuple):
    """A verdict without its figures, and the evidence for their bounds, if the data bounds anything."""

    verdict: Verdict
    evidence: Evidence | None = None


def certify(
    data: StateLike,
    *,
    shots: PerObservable = None,
    errors: PerObservable = None,
    target: KetLike | None = None,
    exact: bool = False,
    confidence: float = 0.99,
) -> Verdict:
    """Decide what measurements on any two-qubit state prove.

    The status is "entangled" when no separable state fits the data, "separable" when the data is complete
    and every state that fits is separable, "inconsistent" when it is far from every state, and otherwise
    "undecided". With probability `confidence` or more, the status and all the bounds are right together. Data
    with no statistics proves nothing: it is "undecided", with the condition that would settle it.

    Args:
        data: A dictionary with any of the 15 Pauli values; a 4x4 density matrix or a ket (NumPy, JAX,
            QuTiP or Qiskit); or `Measurements` from `read_measurements` or `from_counts`.
        shots: Repetitions per observable: one number, or a dictionary. For plain means of +1 and -1.
        errors: Standard errors, taken as Gaussian: one number, or a dictionary. With shots as well, the
            wider interval counts.
        target: The state that was meant to be prepared: "phi+", "phi-", "psi+", "psi-", or a ket. The
            fidelity is to this state, and a proof near it needs fewer shots. Choose it before the run.
        exact: The values are computed, not measured or fitted, and so have no error.
        confidence: The confidence level, from 0.5 up to but not including 1.

    Returns:
        A `Verdict`.

    Example:
        >>> certify({"XX": 0.9, "ZZ": 0.8}, shots=1000).status
        'entangled'
    """
    check_confidence(confidence)
    ket = None if target is None else as_ket(target)
    if not isinstance(data, Measurements):
        data = from_state(data, shots, errors)
    elif shots is not None or errors is not None:
        raise ValueError(
            "data is Measurements, which carry their own statistics: leave out shots and errors."
        )
    if exact and not data.bare.all():
        raise ValueError(
            "exact is for computed states, but the data has shots, errors or counts: leave it out."
        )
    judge = functools.partial(_judge, confidence=confidence, exact=exact, target=ket)
    verdict, evidence = judge(data)
    readings: tuple[Evidence | None, ...] = (evidence,)
    if data.rival is not None:
        # What is claimed must hold under both bit orders, unless the data fits no state under one of them.
        other, second = judge(data.rival)
        if verdict.status == "inconsistent" != other.status and not other.faults:
            data, verdict, readings = data.rival, other, (second,)
        elif other.status != "inconsistent" or verdict.faults:
            readings = evidence, second
            if verdict.status in _PROOFS and other.status != verdict.status:
                reason = f"the state is {verdict.status} under one bit order, but not under the other"
                verdict = _verdict(
                    data, verdict.confidence, "undecided", reason, advice="Pass --bit-order left or right."
                )
    measure = functools.partial(figures, dataclasses.replace(data, exact=exact), readings, ket)
    return dataclasses.replace(verdict, targeted=ket is not None, _measure=measure)


def check_confidence(confidence: float) -> None:
    if not 0.5 <= confidence < 1:
        raise ValueError(
            f"confidence is {confidence}, but it must be at least 0.5 and below 1, such as 0.99."
        )


def _judge(data: Measurements, confidence: float, exact: bool, target: np.ndarray | None) -> _Judgement:
    """The verdict under one bit order.

    Data with no statistics is judged as if it were exact. A proof then becomes "undecided", with the error
    within which it would hold.
    """
    if exact or not data.bare.any():
        return _decide(dataclasses.replace(data, exact=True) if exact else data, confidence, target)
    if data.lacks:
        return _Judgement(_without_exposure(data, confidence, target))
    evidence = None
    if data.bare.all():
        assumed_exact, which = dataclasses.replace(data, exact=True), "every value"
    else:
        verdict, evidence = _decide(data, confidence, target)
        if verdict.status != "undecided":
            return _Judgement(verdict, evidence)
        assumed_exact = dataclasses.replace(data, errors=data.errors + TOLERANCE * data.bare)
        which = "every value whose error is 0"
    if_exact = _decide(assumed_exact, confidence, target).verdict
    level = confidence if evidence else None
    advice = "Give --shots or --error, or --exact if the state is computed and not measured or fitted."
    if if_exact.margin is None:
        verdict = dataclasses.replace(if_exact, confidence=level, advice=f"{if_exact.advice} {advice}")
        return _Judgement(verdict, evidence)
    reason = f"shots or errors are missing, so nothing is proved: {if_exact.status} if {which} is right to "
    reason += f"{if_exact.margin:.3g}"
    return _Judgement(
        _verdict(data, level, "undecided", reason, advice=advice, needed_error=if_exact.margin), evidence
    )


def _without_exposure(data: Measurements, confidence: float, target: np.ndarray | None) -> Verdict:
    """For rates or probabilities: the exposure, or the shots, at which they would prove entanglement."""
    assert data.counts is not None
    reason = f"the {data.lacks} {'are' if data.lacks == 'shots' else 'is'} not given, so nothing is proved"
    advice = f"Give --{data.lacks}, or --exact if the numbers are computed."
    exact = dataclasses.replace(data, exact=True)
    point = _regions(exact, 1 - confidence, None).at(1 - confidence)
    separable_fits = closest(exact, point, separable=True, by="padding").distance < TOLERANCE
    steady = dataclasses.replace(data.counts, flicker=0.0)
    for counts, proviso in (
        () if separable_fits else ((data.counts, ""), (steady, " and the source was steady (--flicker 0)"))
    ):
        if enough := _least_factor(counts, data.calibration, confidence, target):
            amount = (
                f"had {np.ceil(enough):,.0f} shots"
                if data.lacks == "shots"
                else f"was counted for {enough:g} s"
            )
            reason += f": entangled if each setting {amount}{proviso}"
            return _verdict(data, None, "undecided", reason, advice=advice, needed_exposure=enough)
    return _verdict(data, None, "undecided", f"{reason}, nor would it be with more counts", advice=advice)


def _least_factor(
    counts: Counts, calibration: float, confidence: float, target: np.ndarray | None
) -> float | None:
    """The least multiple of these counts that proves entanglement, on a grid of ratio 2^(1/4); or None."""

    def proves(factor: float) -> bool:
        data = Measurements.of(counts.scaled(factor), calibration=calibration)
        return _decide(data, confidence, target).verdict.status == "entangled"

    # It is a scan, not a bisection: with many counts, a misfit that was noise becomes a fault.
    factors = np.array([float(f"{2 ** (k / 4) / counts.counts.max():.2g}") for k in range(100)])
    if (coarse := next((k for k in range(4, len(factors), 4) if proves(factors[k])), None)) is None:
        return None
    return float(next(filter(proves, factors[coarse - 3 : coarse + 1])))


def _verdict(
    data: Measurements, confidence: float | None, status: Status, reason: str, **details: Any
) -> Verdict:
    values = data.values
    missing = tuple(name for name in OBSERVABLES if name not in values)
    level = None if data.exact else confidence
    details.setdefault("notes", data.notes)
    return Verdict(status, reason + ".", level, values, missing, **details)


def _regions(data: Measurements, level: float, target: np.ndarray | None) -> NestedRegions:
    """The statistical region, around the range of estimates that the tests for faults leave."""
    tests = Tests.of(data, target)
    found = examine(data, level, tests.tail(data, level))
    return NestedRegions(data, tests, found, found.scatter)


def _decide(data: Measurements, confidence: float, target: np.ndarray | None) -> _Judgement:
    """The verdict on data that has statistics, or is exact.

    The region is widened for the faults that the data shows, and for an estimate outside the states. It is
    "entangled" if a witness is negative throughout, and "separable" if the partial transpose is positive.
    """
    level = 1 - confidence
    regions = _regions(data, level, target)
    found, faults = regions.found, list(regions.found.faults)

    def verdict(status: Status, reason: str, **details: Any) -> Verdict:
        assumed = (*data.assumptions, *found.assumptions) if status in _PROOFS else ()
        if status in _PROOFS:
            reason += ", taken as exact" if data.exact else f", at {100 * confidence:.10g}% confidence"
        if assumed:
            reason += ", assuming " + " and ".join(filter(None, [", ".join(assumed[:-1]), assumed[-1]]))
        return _verdict(
            data, confidence, status, reason, faults=tuple(faults), assumptions=assumed, **details
        )

    if found.excess > INCONSISTENT:
        reason = f"no quantum state fits: its marginals disagree by {found.excess:.3g} beyond their noise"
        return _Judgement(verdict("inconsistent", reason, advice=_CAUSES))

    # A distance is a factor on the region's widths, or for exact data an error in every value. A state fits
    # within `reach`. If a separable one fits with much to spare, the second program is not needed.
    nearest = functools.partial(closest, data, by="padding" if data.exact else "scaling")
    statistical, reach = regions.at(level), TOLERANCE if data.exact else 1
    fit = nearest(statistical, separable=True)
    physical = nearest(statistical, separable=False).distance if fit.distance > reach / 100 else 0
    unphysical = physical > reach

    # An estimate outside the states shows an error of at least that size. Twice it is allowed on top of the
    # statistics, so that being unphysical is never the evidence. It also shows "exact" values as rounded.
    # A correlator can move by as much as its two marginals together, so their shift counts twice as well.
    error, outside = 2 * found.shift, min(physical, 1)
    if unphysical:
        excess = closest(data, statistical, separable=False, by="padding").distance
        misses = f"no quantum state fits the data: each misses some value by {excess:.3g} beyond its error"
        if excess > INCONSISTENT:
            return _Judgement(verdict("inconsistent", misses, advice=_CAUSES))
        faults.append(f"{misses.capitalize()}. The verdict allows twice that. {_CAUSES}")
        error = max(error, 2 * excess, _rounding(data) * data.exact)
    elif not faults and found.flicker > found.scatter:
        regions = dataclasses.replace(regions, flicker=found.flicker)
        statistical = regions.at(level)
        fit = nearest(statistical, separable=True)
        outside = nearest(statistical, separable=False).distance if fit.distance > reach / 100 else 0
    elif not (faults or found.flicker):  # Nothing hints at a fault, so ordinary noise is not taken for one.
        outside = (outside - _ORDINARY) / (1 - _ORDINARY)
    scale, fallback_flicker = 1 + 2 * max(outside, 0), found.fallback_flicker if faults else 0
    regions = dataclasses.replace(regions, scale=scale, error=error, fallback_flicker=fallback_flicker)
    region = regions.widen(statistical, level)
    if faults and not data.exact:
        fit = closest(data, region, separable=True, by="padding")
    witness = verify(data, fit)

    def judgement(status: Status, reason: str, **details: Any) -> _Judgement:
        return _Judgement(
            verdict(status, reason, **details), Evidence(status, regions, level, region, witness)
        )

    if witness and (margin := -witness.worst(region)) > TOLERANCE:
        details = _witness_details(data, witness, margin)
        if margin < _rounding(data):
            details["notes"] = (*data.notes, "If the values are rounded, their rounding exceeds the margin.")
        reason = "no separable state fits the data"
        if unphysical:
            reason = (
                "no quantum state fits the data, but even with that fault allowed for no separable one does"
            )
        elif faults:
            reason += ", even with its faults allowed for"
        return judgement("entangled", reason, **details)

    inside = 0.0
    if data.determined.all() and not unphysical:
        extent = Extent.of(data, region)
        smallest, spread = float(np.linalg.eigvalsh(transposed(extent.matrix))[0]), extent.spread
        # An error of 1 in every value moves an eigenvalue by at most this.
        shifts = np.abs(data.inverse).sum(1)
        slope = float(shifts[0] + 3**0.5 * np.linalg.norm(shifts[1:])) / 4
        if smallest - spread >= -slope * TOLERANCE * data.exact:
            subject = (
                "the state" if data.exact else "the state as these detectors saw it, background included,"
            )
            if data.counts is not None and data.counts.accidentals.any():
                subject = "the state as these detectors saw it, less its accidentals,"
            reason = f"{subject} is separable, as is every state that fits the data"
            return judgement("separable", reason, margin=max(smallest - spread, 0) / slope)
        inside = smallest / spread if spread else 0
    if unphysical:
        reason = "no quantum state fits the data, and it lies too near the separable ones to tell"
    elif faults:
        reason = "with its faults allowed for, a separable state fits the data"
    elif fit.distance > reach:
        reason = "the data is too near the separable states, given how far it lies outside all states"
    else:
        reason = "a separable state fits the data, which does not show that the state is separable"
    beyond = 0.0 if data.exact else fit.distance - physical
    advice = advise(data, fit.state, beyond, inside, faulty=bool(faults))
    if found.flicker and not faults and data.counts and found.flicker != data.counts.flicker:
        advice["advice"] += (
            f" These counts cannot rule out a flicker of {found.flicker:.1%}, which is allowed for. "
            "More bases would bound it, or state it with --flicker."
        )
    return judgement("undecided", reason, **advice)


def _rounding(data: Measurements) -> float:
    """Half a unit in the last decimal place of Pauli values, if they have at most five; otherwise 0."""
    places = (n for n in range(1, 6) if np.abs(data.estimates.round(n) - data.estimates).max() < 1e-7)
    return 0.5 * 10.0 ** -next(places, np.inf) if data.counts is None else 0.0


def _witness_details(data: Measurements, witness: Witness, margin: float) -> dict[str, Any]:
    """The fields of a `Verdict` that describe its witness."""
    coefficients = witness.coefficients(data)
    named = zip(("II", *OBSERVABLES), coefficients.tolist(), strict=True)
    return {
        "operator": np.tensordot(coefficients, BASIS, 1),
        "coefficients": {name: weight for name, weight in named if abs(weight) > 1e-15},
        "value": float(witness.offset + witness.weights @ data.estimates),
        "margin": margin,
    }
