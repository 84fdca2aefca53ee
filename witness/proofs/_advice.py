"""What to measure next when the data decides nothing. This is a guide; no verdict rests on it."""

import math
from typing import TypedDict

import numpy as np

from witness.lab._measurements import Measurements
from witness.proofs._sdp import TRANSPOSED
from witness.quantum._pauli import OBSERVABLES

# A little of phi+ is added to break ties, so that XX, YY and ZZ win among equally good observables.
_CUSTOMARY = np.array([{"XX": 1e-3, "YY": -1e-3, "ZZ": 1e-3}.get(name, 0.0) for name in ("II", *OBSERVABLES)])
# Within about one standard error of the boundary, the data does not even say on which side the state lies.
# A proof of entanglement needs about 3 standard errors, and one of separability about 10. These are one
# standard error in those units.
_NOISE_OUTSIDE, _NOISE_INSIDE = 0.3, 0.1


class Advice(TypedDict, total=False):
    """The fields of a `Verdict` that say what to do next."""

    advice: str
    shots_factor: float
    next_observable: str


def advise(data: Measurements, state: np.ndarray, beyond: float, inside: float, *, faulty: bool) -> Advice:
    """More shots, a correction or another observable, for an undecided verdict.

    Args:
        data: The measurements.
        state: (16,) a separable state that fits them best.
        beyond: How far the estimate lies outside the separable states, in statistical widths.
        inside: How far it lies within them, likewise.
        faulty: Whether the data failed a test of its own redundancy.
    """
    complete = data.determined.all()
    if not faulty and (beyond > _NOISE_OUTSIDE or inside > _NOISE_INSIDE):
        # Widths shrink as 1/sqrt(shots). Aiming at 1.5 widths leaves room for the next run's own noise.
        factor = max(2, math.ceil((1.5 / max(beyond, inside)) ** 2))
        total = f" (about {factor * data.shots.min():,.0f} per setting)" if data.shots.all() else ""
        text = (
            f"Try a new run with about {factor:,} times as many shots{total}. That is enough only if the "
            "true values are near these. A state on the boundary of the separable ones may fit too, and "
            "no number of shots settles that."
        )
        return {"advice": text, "shots_factor": float(factor)}
    if faulty and not data.exact:
        return {"advice": "Remove the fault or correct for it: more shots alone will not help."}
    if not complete:
        name = _most_telling(data, state)
        text = f"Measure {name}" + (
            "." if data.normalised else f": all four outcomes of {name.replace('I', 'Z')}."
        )
        return {"advice": text, "next_observable": name}
    if data.exact:
        return {"advice": "As exact values these fit no state, so they are rounded or measured."}
    text = (
        "The estimate lies within its noise of the boundary of the separable states. On that boundary, as "
        "for a pure product state, no number of shots decides. More would only narrow the bounds."
    )
    return {"advice": text}


def _most_telling(data: Measurements, state: np.ndarray) -> str:
    """The unmeasured observable with most weight in the witness that comes closest to detecting `state`."""
    if not data.determined[0]:
        return "ZZ"
    vector = np.linalg.eigh(np.tensordot(state + _CUSTOMARY, TRANSPOSED, 1))[1][:, 0]
    weights = np.abs(vector.conj() @ TRANSPOSED @ vector).round(4)
    return OBSERVABLES[int(np.argmax(np.where(data.determined, -1, weights))) - 1]
