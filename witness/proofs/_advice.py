"""What to measure next when the data decides nothing. This is a guide; no verdict rests on it."""

import math
from typing import Any

import numpy as np

from witness.lab._measurements import Measurements
from witness.proofs._sdp import TRANSPOSED
from witness.quantum._pauli import OBSERVABLES

# A trace of a Bell state, so that among equally good observables the customary ones win.
_CUSTOMARY = np.array([{"XX": 1e-3, "YY": -1e-3, "ZZ": 1e-3}.get(name, 0.0) for name in ("II", *OBSERVABLES)])


def advise(data: Measurements, state: np.ndarray, lead: float, *, faulty: bool) -> dict[str, Any]:
    """The advice fields of a `Verdict`.

    Args:
        data: The measurements.
        state: (16,) a separable state that fits them best.
        lead: How far the estimate lies from the boundary of the separable states, in statistical widths.
        faulty: Whether the data failed a test of its own redundancy.
    """
    complete = data.determined.all()
    # Widths shrink as 1/sqrt(shots). Aiming at 1.5 widths leaves room for the next run's own noise.
    if not faulty and lead > (0.05 if complete else 0.15):
        factor = max(2, math.ceil((1.5 / lead) ** 2))
        total = f" (about {factor * data.shots.min():,.0f} per observable)" if data.shots.all() else ""
        text = f"Take about {factor:,} times as many shots{total}: that should decide it if the values hold."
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
        "The estimate lies on the edge of the separable states, as a pure product state does, where no "
        "number of shots decides. Four times as many would halve the entanglement that could hide there."
    )
    return {"advice": text, "shots_factor": 4.0}


def _most_telling(data: Measurements, state: np.ndarray) -> str:
    """The unmeasured observable with most weight in the witness that comes closest to detecting `state`."""
    if not data.determined[0]:
        return "ZZ"
    vector = np.linalg.eigh(np.tensordot(state + _CUSTOMARY, TRANSPOSED, 1))[1][:, 0]
    weights = np.abs(vector.conj() @ TRANSPOSED @ vector).round(4)
    return OBSERVABLES[int(np.argmax(np.where(data.determined, -1, weights))) - 1]
