"""Which of many exact states a set of correlators proves entangled."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from witness.quantum._pauli import CORRELATORS, OBSERVABLES, columns

_LIMIT = 1 + 3e-6  # The tolerance of `certify`, on each of three singular values.
_STEP = 0.3  # The threshold on the singular values. It affects only the speed of convergence.
_ITERATIONS = 500  # A state that is still unsettled then counts as not proved.


def provable(correlators: ArrayLike, observables: str | Iterable[str] = CORRELATORS) -> np.ndarray:
    """For each state, whether the exact values of `observables` alone prove it entangled.

    The correlation matrices of separable states are those of trace norm at most 1. So the answer is yes
    when every way to fill in the unmeasured correlators has a larger trace norm. This agrees with `certify`,
    and takes microseconds a state. Each True rests on an explicit witness.

    Args:
        correlators: (n, 9) exact values of physical states, as in `States.correlators`.
        observables: The measured ones among the nine, such as "XX,YY,ZZ".

    Returns:
        (n,) booleans.

    Example:
        >>> werner = -0.4 * np.eye(3).reshape(1, 9)
        >>> provable(werner, "XX,YY,ZZ"), provable(werner, "XX,YY")
        (array([ True]), array([False]))
    """
    chosen, values = columns(observables), np.asarray(correlators, float)
    if max(chosen) >= 9:
        raise ValueError(
            f"observables holds {OBSERVABLES[max(chosen)]}, which is no correlator: use certify."
        )
    if values.ndim != 2 or values.shape[1] != 9:
        raise ValueError(f"correlators has shape {values.shape}, but it must be (n, 9): pass all nine.")
    if not np.isfinite(values).all():
        raise ValueError("correlators holds NaN or infinity: pass finite values.")
    mask = np.isin(np.arange(9), chosen).reshape(3, 3)
    known = values.reshape(-1, 3, 3) * mask
    proved = np.zeros(len(known), bool)

    # Minimise the trace norm over the unmeasured entries, by Douglas-Rachford splitting. `completion` bounds
    # the minimum from above, and the witness `dual` from below, so most states are settled in a few steps.
    active = np.flatnonzero(_singular_values(known).sum(0) > _LIMIT)
    known = known[active]
    point, dual = known, np.zeros_like(known)
    for _ in range(_ITERATIONS):
        if not len(active):
            break
        shifted = point + _STEP * dual
        squares, vectors = np.linalg.eigh(shifted @ shifted.mT)
        dual = (vectors / np.sqrt(np.maximum(squares, _STEP**2))[:, None]) @ vectors.mT @ shifted
        point = np.where(mask, known, shifted - 2 * _STEP * dual)
        completion = np.where(mask, known, shifted - _STEP * dual)
        dual = np.where(mask, dual, 0)
        yes = (dual * known).sum((1, 2)) > _LIMIT * _singular_values(dual)[0]
        proved[active[yes]] = True
        keep = ~yes & (_singular_values(completion).sum(0) > _LIMIT)
        active, known, point, dual = active[keep], known[keep], point[keep], dual[keep]
    return proved


def _singular_values(matrices: np.ndarray) -> np.ndarray:
    """(3, n) singular values, largest first, from the cubic's closed form: far faster than LAPACK at 3x3."""
    gram = matrices @ matrices.mT
    mean = np.trace(gram, axis1=1, axis2=2) / 3
    a, b, c = (gram[:, i, i] - mean for i in range(3))
    d, e, f = gram[:, 0, 1], gram[:, 0, 2], gram[:, 1, 2]
    radius = np.sqrt((a * a + b * b + c * c + 2 * (d * d + e * e + f * f)) / 6)
    determinant = a * b * c + 2 * d * e * f - a * f * f - b * e * e - c * d * d
    angle = np.arccos(np.clip(determinant / (2 * radius**3 + 1e-300), -1, 1)) / 3
    return np.sqrt(np.maximum(mean + 2 * radius * np.cos(angle - np.arange(3)[:, None] * 2 * np.pi / 3), 0))
