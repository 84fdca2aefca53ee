"""From counts behind pairs of analysers to `Measurements`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from witness.lab._measurements import Measurements
from witness.quantum._pauli import OBSERVABLES

MAX_PROJECTORS = 1000

# A Bloch vector (x, y, z).
Axis = tuple[float, ...]
AXES: dict[str, Axis] = {"X": (1.0, 0.0, 0.0), "Y": (0.0, 1.0, 0.0), "Z": (0.0, 0.0, 1.0)}

_FACTORS = np.array([["IXYZ".index(letter) for letter in name] for name in ("II", *OBSERVABLES)]).T


class Count(NamedTuple):
    """Coincidences behind the projectors onto two Bloch vectors, over a relative exposure."""

    first: Axis
    second: Axis
    count: float  # type: ignore[assignment]
    exposure: float = 1.0


def flip(axis: Axis) -> Axis:
    """The orthogonal state."""
    return tuple(-part for part in axis)


def reduce_counts(counts: Sequence[Count], *, marginals: bool = True) -> Measurements:
    """Complete bases give means of +1 and -1, each with its own total. Other sets share one unknown rate."""
    if len(counts) > MAX_PROJECTORS:
        raise ValueError(f"{len(counts):,} counts for one state exceed the limit of {MAX_PROJECTORS:,}.")
    pooled: dict[tuple[Axis, Axis], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for first, second, count, exposure in counts:
        pooled[first, second] += count, exposure
    if not any(count for count, _ in pooled.values()):
        raise ValueError("every count is zero, so nothing was measured.")
    balanced = all(
        partner in pooled and abs(pooled[partner][1] / exposure - 1) < 1e-9
        for (first, second), (_, exposure) in pooled.items()
        for partner in ((flip(first), second), (first, flip(second)))
    )
    return _from_bases(pooled, marginals) if balanced else _from_projectors(pooled)


def _product(first: Sequence[float], second: Sequence[float]) -> np.ndarray:
    """Coefficients of A (x) B, from those of A and B on I, X, Y, Z."""
    return np.asarray(first, float)[_FACTORS[0]] * np.asarray(second, float)[_FACTORS[1]]


def _from_bases(pooled: dict[tuple[Axis, Axis], np.ndarray], marginals: bool) -> Measurements:
    # Given its total, a basis is multinomial whatever the source's brightness was, so drift cancels.
    identity = (1.0, 0.0, 0.0, 0.0)
    sums: dict[tuple[Axis, Axis], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for axes, (count, _) in pooled.items():
        if count:
            a, b = ((0.0, *max(axis, flip(axis))) for axis in axes)
            sign_a, sign_b = (1 if axis > flip(axis) else -1 for axis in axes)
            sums[a, b] += sign_a * sign_b * count, count
            if marginals:
                sums[a, identity] += sign_a * count, count
                sums[identity, b] += sign_b * count, count
    keys = sorted(sums)
    signed, shots = np.array([sums[key] for key in keys]).T
    return Measurements(
        np.array([_product(*key) for key in keys]), signed / shots, np.zeros(len(keys)), shots
    )


def _from_projectors(pooled: dict[tuple[Axis, Axis], np.ndarray]) -> Measurements:
    # Mean counts are linear in (rate x state), and separable states times any rate form a cone. So the
    # rate needs no estimate; the scale below only puts the numbers near the size of Pauli values.
    keys = sorted(pooled)
    operators = np.array([_product((1, *first), (1, *second)) / 2 for first, second in keys])
    counts, exposures = np.array([pooled[key] for key in keys]).T
    zeros = np.zeros(len(keys))
    raw = Measurements(operators, 2 * counts / exposures, zeros, zeros, 2 / exposures)
    total = raw.invert(raw.estimates)[0] if raw.determined[0] else 2 * raw.estimates.mean()
    scale = max(total, raw.estimates.max() / 2)
    notes = ["The counts are not complete bases of equal exposure, so the source is assumed steady."]
    if not raw.determined[0]:
        notes.append("These projectors do not fix the total rate: only the sign of a witness is meaningful.")
    return Measurements(
        operators, raw.estimates / scale, zeros, zeros, 2 / exposures / scale, None, tuple(notes)
    )
