"""From measurements to a verdict that holds.

With the stated confidence the true expectations all lie within a region around their estimates. It is a box,
widened for each fault that the data shows, or an ellipsoid for projectors that form no complete bases. A
verdict is about every state in that region, so it holds although the witness is chosen from the same data.
"""

import dataclasses
from typing import Any

import numpy as np

from witness.lab._counts import Counts
from witness.lab._measurements import Measurements, PerObservable, from_values, values_of
from witness.lab._redundancy import region
from witness.proofs._advice import advise
from witness.proofs._sdp import BASIS, TRANSPOSED, Pair, Witness, closest, verify
from witness.proofs._verdict import Status, Verdict
from witness.quantum._pauli import OBSERVABLES

TOLERANCE = 1e-6  # On each value; it covers states computed in float32.
INCONSISTENT = 0.15  # Real tomography lands up to about 0.1 from the nearest state.

_PROOFS = ("entangled", "separable")
_CAUSES = (
    "The usual causes are unequal detectors, a wrong sign (Y, or R and L, on one qubit only), swapped "
    "qubits or bit order, values in percent, unequal exposures, and values from different states."
)


def certify(
    data: Any,
    *,
    shots: PerObservable = None,
    errors: PerObservable = None,
    exact: bool = False,
    confidence: float = 0.99,
) -> Verdict:
    """Decide what measurements on any two-qubit state prove.

    The status is "entangled" when no separable state fits the data, "separable" when the data is complete
    and every state that fits is separable, "inconsistent" when it is far from every state, and otherwise
    "undecided". A wrong "entangled" or "separable" has probability at most 1 - confidence. Data with no
    statistics proves nothing: it is "undecided", with the condition that would settle it.

    Args:
        data: A dictionary with any of the 15 Pauli values; a 4x4 density matrix or a ket (NumPy, JAX,
            QuTiP or Qiskit); or `Measurements` from `read_measurements` or `from_counts`.
        shots: Repetitions per observable: one number, or a dictionary. For plain means of +1 and -1.
        errors: Standard errors, taken as Gaussian: one number, or a dictionary. With shots as well, the
            wider interval counts.
        exact: The values are computed, not measured or fitted, and so have no error.
        confidence: The confidence level, from 0.5 up to but not including 1.

    Returns:
        A `Verdict`.

    Example:
        >>> certify({"XX": 0.9, "ZZ": 0.8}, shots=1000).status
        'entangled'
    """
    if not 0.5 <= confidence < 1:
        raise ValueError(
            f"confidence is {confidence}, but it must be at least 0.5 and below 1, such as 0.99."
        )
    if not isinstance(data, Measurements):
        data = from_values(dict(data) if hasattr(data, "keys") else values_of(data), shots, errors)
    elif shots is not None or errors is not None:
        raise ValueError(
            "data is Measurements, which carry their own statistics: leave out shots and errors."
        )
    if exact and not data.bare.all():
        raise ValueError(
            "exact is for computed states, but the data has shots, errors or counts: leave it out."
        )
    verdict = _either_order(data, confidence, exact)
    if data.rival is not None and verdict.status == "inconsistent":
        other = _judge(data.rival, confidence, exact)
        verdict = other if other.status != "inconsistent" and not other.faults else verdict
    return verdict


def _either_order(data: Measurements, confidence: float, exact: bool) -> Verdict:
    """A proof must hold under both bit orders, unless the data fits no state under the other one."""
    verdict = _judge(data, confidence, exact)
    if data.rival is None or verdict.status not in _PROOFS:
        return verdict
    other = _judge(data.rival, confidence, exact)
    if other.status == verdict.status or (other.status == "inconsistent" and not verdict.faults):
        return verdict
    reason = f"the state is {verdict.status} under one bit order, but not under the other"
    return _verdict(data, confidence, "undecided", reason, advice="Pass --bit-order left or right.")


def _judge(data: Measurements, confidence: float, exact: bool) -> Verdict:
    """The verdict on one reading of the data. A proof that lacks statistics becomes a condition."""
    if exact or not data.bare.any():
        return _decide(dataclasses.replace(data, exact=exact), confidence)
    if data.lacks:
        return _without_exposure(data, confidence)
    if data.bare.all():
        hoped, which = _decide(dataclasses.replace(data, exact=True), confidence), "every value"
    elif (verdict := _decide(data, confidence)).status != "undecided":
        return verdict
    else:
        hoped = _decide(dataclasses.replace(data, errors=data.errors + TOLERANCE * data.bare), confidence)
        which = "every value whose error is 0"
    advice = "Give --shots or --error, or --exact if the state is computed and not measured or fitted."
    if hoped.margin is None:
        return dataclasses.replace(hoped, confidence=None, advice=f"{hoped.advice} {advice}")
    reason = f"shots or errors are missing, so nothing is proved: {hoped.status} if {which} is right to "
    return _verdict(
        data, None, "undecided", f"{reason}{hoped.margin:.3g}", advice=advice, needed_error=hoped.margin
    )


def _without_exposure(data: Measurements, confidence: float) -> Verdict:
    """For rates or probabilities: the exposure, or the shots, at which they would prove entanglement."""
    assert data.counts is not None
    reason = f"the {data.lacks} {'are' if data.lacks == 'shots' else 'is'} not given, so nothing is proved"
    advice = f"Give --{data.lacks}, or --exact if the numbers are computed."
    hopeless = closest(data, (data.estimates, data.estimates), separable=True).distance < TOLERANCE
    steady = dataclasses.replace(data.counts, flicker=0.0)
    for counts, proviso in (
        () if hopeless else ((data.counts, ""), (steady, " and the source was steady (--flicker 0)"))
    ):
        if enough := _least_factor(counts, data.calibration, confidence):
            amount = (
                f"had {np.ceil(enough):,.0f} shots"
                if data.lacks == "shots"
                else f"was counted for {enough:g} s"
            )
            reason += f": entangled if each setting {amount}{proviso}"
            return _verdict(data, None, "undecided", reason, advice=advice, needed_exposure=enough)
    return _verdict(data, None, "undecided", f"{reason}, nor would it be with more counts", advice=advice)


def _least_factor(counts: Counts, calibration: float, confidence: float) -> float | None:
    """To two digits and within a fifth, the least multiple of these counts that proves entanglement."""

    def proves(factor: float) -> bool:
        data = Measurements.of(counts.scaled(factor), calibration=calibration)
        return _decide(data, confidence).status == "entangled"

    # It is a scan, not a bisection: with many counts, a misfit that was noise becomes a fault.
    ladder = np.array([float(f"{2 ** (k / 4) / counts.counts.max():.2g}") for k in range(8, 100)])
    if (coarse := next((k for k in range(4, len(ladder), 4) if proves(ladder[k])), None)) is None:
        return None
    return float(next(filter(proves, ladder[coarse - 3 : coarse + 1])))


def _verdict(
    data: Measurements, confidence: float | None, status: Status, reason: str, **details: Any
) -> Verdict:
    values = data.values
    missing = tuple(name for name in OBSERVABLES if name not in values)
    level = None if data.exact else confidence
    details.setdefault("notes", data.notes)
    return Verdict(status, reason + ".", level, values, missing, **details)


def _decide(data: Measurements, confidence: float) -> Verdict:
    found = region(data, confidence)
    centre, (down, up), faults = (found.low, found.high), found.widths, list(found.faults)
    # A floor keeps the program well scaled when some values are far more precise than others.
    floor = 0 if data.exact else max(1e-3 * min(max(down.max(), up.max()), 1), TOLERANCE)
    down, up = np.maximum(down, floor), np.maximum(up, floor)

    def box(scale: float = 1, extra: float = 0) -> Pair:
        return found.low - scale * down - extra, found.high + scale * up + extra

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
        return verdict("inconsistent", reason, advice=_CAUSES)

    # Distances are in widths, or in plain values for exact data. Up to `reach`, a state fits.
    steps, reach = (None, TOLERANCE) if data.exact else ((down, up), 1)
    fit = closest(data, centre, steps, separable=True)
    physical = closest(data, centre, steps, separable=False).distance if fit.distance > reach / 100 else 0
    unphysical = physical > reach

    # An estimate outside the states shows an error of at least that size. Twice it is allowed on top of the
    # statistics, so that being unphysical is never the evidence. It also shows "exact" values as rounded.
    # A correlator can move by as much as its two marginals together, so their shift counts twice as well.
    bounds = box(1 + 2 * max(physical, 0), 2 * found.shift)
    if unphysical:
        excess = physical if data.exact else closest(data, box(), separable=False).distance
        misses = f"no quantum state fits the data: each misses some value by {excess:.3g} beyond its error"
        if excess > INCONSISTENT:
            return verdict("inconsistent", misses, advice=_CAUSES)
        faults.append(f"{misses.capitalize()}. The verdict allows twice that. {_CAUSES}")
        bounds = box(3, max(2 * excess, 2 * found.shift, _rounding(data) * data.exact))
    radii, proof = 0 * down, fit
    if faults and not data.exact:
        least = found.reserve or found.widths
        bounds = np.minimum(bounds[0], found.low - least.down), np.maximum(bounds[1], found.high + least.up)
        proof = fit = closest(data, bounds, separable=True)
    elif not (data.normalised or data.exact) and fit.distance > 0:
        # A witness on projectors has many terms, and a box would add all their widths. The ellipsoid
        # replaces the box: to take the better of the two would spend the confidence twice.
        core, radii = data.ellipsoid(confidence, found.flicker)
        bounds, steps = (found.low - core, found.high + core), (radii, radii)
        proof = closest(data, bounds, steps, separable=True, euclidean=True)
        radii = radii * (1 + 2 * closest(data, bounds, steps, separable=False, euclidean=True).distance)

    witness = verify(data, proof)
    if witness and (margin := -witness.worst(*bounds, radii)) > TOLERANCE:
        evidence = _evidence(data, witness, margin)
        if margin < _rounding(data):
            evidence["notes"] = (*data.notes, "If the values are rounded, their rounding exceeds the margin.")
        reason = "no separable state fits the data"
        if unphysical:
            reason = (
                "no quantum state fits the data, but even with that fault allowed for no separable one does"
            )
        elif faults:
            reason += ", even with its faults allowed for"
        return verdict("entangled", reason, **evidence)

    lead = 0.0 if data.exact else fit.distance - physical
    if data.determined.all() and not unphysical:
        smallest, spread = _transpose_range(data, box(1, 2 * found.shift))
        # An error of 1 in every value moves an eigenvalue by at most this.
        slope = _transpose_range(data, (data.estimates - 1, data.estimates + 1))[1]
        if smallest - spread >= -slope * TOLERANCE * data.exact:
            subject = (
                "the state" if data.exact else "the state as these detectors saw it, background included,"
            )
            if data.counts is not None and data.counts.accidentals.any():
                subject = "the state as these detectors saw it, less its accidentals,"
            reason = f"{subject} is separable, as is every state that fits the data"
            return verdict("separable", reason, margin=max(smallest - spread, 0) / slope)
        lead = max(lead, _transpose_range(data, centre)[0] / spread if spread else 0)
    if unphysical:
        reason = "no quantum state fits the data, and it lies too near the separable ones to tell"
    elif faults:
        reason = "with its faults allowed for, a separable state fits the data"
    elif fit.distance > reach:
        reason = "the data is too near the separable states, given how far it lies outside all states"
    else:
        reason = "a separable state fits the data, which does not show that the state is separable"
    advice = advise(data, fit.state, lead, faulty=bool(faults))
    if found.flicker and not faults and data.counts and found.flicker != data.counts.flicker:
        advice["advice"] += (
            f" These counts cannot rule out a flicker of {found.flicker:.1%}, which is allowed for. "
            "More bases would bound it, or state it with --flicker."
        )
    return verdict("undecided", reason, **advice)


def _rounding(data: Measurements) -> float:
    """Half the last decimal place of values that were given as such."""
    places = (n for n in range(1, 6) if np.abs(data.estimates.round(n) - data.estimates).max() < 1e-7)
    return 0.5 * 10.0 ** -next(places, np.inf) if data.counts is None else 0.0


def _transpose_range(data: Measurements, bounds: Pair) -> tuple[float, float]:
    """The smallest PPT eigenvalue at the centre of `bounds`, and the most it can fall within them."""
    low, high = bounds
    centre, half = data.invert((low + high) / 2), np.abs(data.inverse) @ (high - low) / 2
    # The 15 Pauli values of a pure state have length sqrt 3, and none exceeds 1.
    spread = half[0] + min(3**0.5 * np.linalg.norm(half[1:]), half[1:].sum())
    return float(np.linalg.eigvalsh(np.tensordot(centre, TRANSPOSED, 1))[0] / 4), float(spread / 4)


def _evidence(data: Measurements, witness: Witness, margin: float) -> dict[str, Any]:
    coefficients = witness.coefficients(data)
    named = zip(("II", *OBSERVABLES), coefficients.tolist(), strict=True)
    return {
        "operator": np.tensordot(coefficients, BASIS, 1),
        "coefficients": {name: weight for name, weight in named if abs(weight) > 1e-15},
        "value": witness.worst(data.estimates, data.estimates),
        "margin": margin,
    }
