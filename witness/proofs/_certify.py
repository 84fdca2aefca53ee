"""From measurements to a verdict that holds.

With the stated confidence the true expectations all lie within `Measurements.widths` of their estimates.
A verdict is a statement about every state in that box, so it holds although the witness is chosen from
the same data.
"""

from typing import Any

import numpy as np

from witness.lab._measurements import Measurements, PerObservable, from_values, values_of
from witness.proofs._advice import advise
from witness.proofs._sdp import BASIS, TRANSPOSED, Pair, Witness, closest, verify
from witness.proofs._verdict import Status, Verdict
from witness.quantum._pauli import OBSERVABLES

TOLERANCE = 1e-6  # On each value; it covers states computed in float32.
INCONSISTENT = 0.15  # Real tomography lands up to about 0.1 from the nearest state.

_CAUSES = (
    "The usual causes are a wrong sign (Y, or R and L, on one qubit only), swapped qubits or bit order, "
    "values in percent, settings with unequal exposure, and values from different states."
)


def certify(
    data: Any, *, shots: PerObservable = None, errors: PerObservable = None, confidence: float = 0.99
) -> Verdict:
    """Decide what measurements on any two-qubit state prove.

    The status is "entangled" when no separable state fits the data, "separable" when the data is complete
    and every state that fits is separable, "inconsistent" when it is far from every state, and otherwise
    "undecided". A wrong "entangled" or "separable" has probability at most 1 - confidence.

    Args:
        data: A dictionary with any of the 15 Pauli values; a 4x4 density matrix or a ket (NumPy, JAX,
            QuTiP or Qiskit); or `Measurements` from `read_measurements` or `from_counts`.
        shots: Repetitions per observable: one number, or a dictionary. For plain means of +1 and -1.
        errors: Standard errors, taken as Gaussian: one number, or a dictionary. With shots as well, the
            wider interval counts. With neither, the values are taken as exact.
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
    status, reason, details = _decide(data, confidence)
    values = data.values
    if not data.exact and status in ("entangled", "separable"):
        reason += f", at {100 * confidence:.10g}% confidence"
    notes = list(data.notes)
    if data.exact:
        notes.append("No shots or errors were given, so the values are taken as exact.")
    if status == "entangled" and details["margin"] < _rounding(data):
        notes.append(
            "If the values are rounded, their rounding exceeds the margin: give errors or more digits."
        )
    return Verdict(
        status,
        reason + ".",
        None if data.exact else confidence,
        values,
        tuple(name for name in OBSERVABLES if name not in values),
        notes=tuple(notes),
        **details,
    )


def _decide(data: Measurements, confidence: float) -> tuple[Status, str, dict[str, Any]]:
    estimate = data.estimates, data.estimates
    down, up = data.widths(confidence)
    # A floor keeps the program well scaled when some values are far more precise than others.
    floor = 0 if data.exact else max(1e-3 * min(max(down.max(), up.max()), 1), TOLERANCE)
    down, up = np.maximum(down, floor), np.maximum(up, floor)

    def box(scale: float = 1, extra: float = 0) -> Pair:
        return data.estimates - scale * down - extra, data.estimates + scale * up + extra

    # Distances are in widths, or in plain values for exact data. Up to `reach`, a state fits.
    steps, reach = (None, TOLERANCE) if data.exact else ((down, up), 1)
    fit = closest(data, estimate, steps, separable=True)
    physical = closest(data, estimate, steps, separable=False).distance if fit.distance > reach / 100 else 0
    unphysical = physical > reach

    # An estimate outside the states shows an error of at least that size. Twice it is allowed on top of the
    # statistics, so that being unphysical is never the evidence. It also shows "exact" values as rounded.
    bounds = box(1 + 2 * max(physical, 0))
    if unphysical:
        excess = physical if data.exact else closest(data, box(), separable=False).distance
        if excess > INCONSISTENT:
            reason = (
                f"every quantum state misses some value by {excess:.3g} or more, beyond its statistical error"
            )
            return "inconsistent", reason, {"advice": _CAUSES}
        bounds = box(3, max(2 * excess, _rounding(data)))
        fit = fit if data.exact else closest(data, bounds, separable=True)

    witness = verify(data, fit)
    if witness and witness.worst(*bounds) < -TOLERANCE:
        return "entangled", "no separable state fits the data", _evidence(data, witness, bounds)

    lead = 0.0 if data.exact else fit.distance - physical
    if data.determined.all() and not unphysical:
        smallest, spread = _transpose_range(data, box())
        # An error of 1 in every value moves an eigenvalue by at most this.
        slope = _transpose_range(data, (data.estimates - 1, data.estimates + 1))[1]
        if smallest - spread >= -slope * TOLERANCE * data.exact:
            margin = max(smallest - spread, 0) / slope
            return "separable", "every state that fits the data is separable", {"margin": margin}
        lead = max(lead, _transpose_range(data, estimate)[0] / spread if spread else 0)
    if unphysical:
        reason = "the data lies slightly outside the quantum states, and too near the separable ones to tell"
    elif fit.distance > reach:
        reason = "the data is too near the separable states, given how far it lies outside all states"
    else:
        reason = "a separable state fits the data, which does not show that the state is separable"
    return "undecided", reason, advise(data, fit.state, lead, unphysical=unphysical)


def _rounding(data: Measurements) -> float:
    """Half the last decimal place of values that were given as exact."""
    places = (n for n in range(1, 6) if np.abs(data.estimates.round(n) - data.estimates).max() < 1e-7)
    return 0.5 * 10.0 ** -next(places, np.inf) if data.exact else 0.0


def _transpose_range(data: Measurements, bounds: Pair) -> tuple[float, float]:
    """The smallest PPT eigenvalue at the centre of `bounds`, and the most it can fall within them."""
    low, high = bounds
    centre, half = data.invert((low + high) / 2), np.abs(data.inverse) @ (high - low) / 2
    # The 15 Pauli values of a pure state have length sqrt 3, and none exceeds 1.
    spread = half[0] + min(3**0.5 * np.linalg.norm(half[1:]), half[1:].sum())
    return float(np.linalg.eigvalsh(np.tensordot(centre, TRANSPOSED, 1))[0] / 4), float(spread / 4)


def _evidence(data: Measurements, witness: Witness, bounds: Pair) -> dict[str, Any]:
    coefficients = witness.coefficients(data)
    named = zip(("II", *OBSERVABLES), coefficients.tolist(), strict=True)
    return {
        "operator": np.tensordot(coefficients, BASIS, 1),
        "coefficients": {name: weight for name, weight in named if abs(weight) > 1e-15},
        "value": witness.worst(data.estimates, data.estimates),
        "margin": -witness.worst(*bounds),
    }
