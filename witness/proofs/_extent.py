"""How far the Pauli values of the states in a region can lie from one centre."""

from typing import NamedTuple

import numpy as np

from witness.lab._measurements import Measurements
from witness.proofs._region import Region
from witness.quantum._pauli import to_density


class Extent(NamedTuple):
    """Bounds on the deviation of the 15 Pauli values from `centre`.

    Attributes:
        centre: (15,) the values by linear inversion, or 0 where the data does not determine them.
        low, high: (15,) the range of each.
        correlators, marginals: The greatest Euclidean length of the deviation of the nine, and of the six.
    """

    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    correlators: float
    marginals: float

    @classmethod
    def of(cls, data: Measurements, region: Region) -> "Extent":
        size, axes = len(data.estimates), region.radii.shape[1]
        middle = (region.offsets[:size] - region.offsets[size : 2 * size]) / 2
        state, (low, high) = data.invert(middle), region.box
        up, down = high - middle, middle - low

        def farthest(rows: np.ndarray) -> np.ndarray:
            """The greatest value of rows @ (v - middle) within the box."""
            return np.maximum(rows * up, -rows * down).sum(-1)

        # With an unknown rate, a Pauli value is a ratio x / t to the trace. Its deviation from the centre c
        # is (dx - c dt) / t, and t is at least `trace`.
        trace = state[0] - farthest(-data.inverse[0])
        if not (data.determined[0] and trace > 0):
            return cls(np.zeros(15), -np.ones(15), np.ones(15), 3**0.5, 2**0.5)
        known = data.determined[1:]
        centre = known * state[1:] / state[0]
        slopes = known[:, None] * (data.inverse[1:] - np.outer(centre, data.inverse[0])) / trace
        below, above = (np.where(known, farthest(sign * slopes), 1) for sign in (-1, 1))

        # Within the ellipsoid, estimate j deviates by at most core_j + radii_j |u_j|, for some |u| <= 1.
        core, radii = np.maximum(up, down), np.zeros(size)
        if axes:
            chosen, faces = data.independent, slice(2 * size, 2 * size + 2 * axes)
            core[chosen] = (region.limits[faces] - region.normals[faces] @ middle).reshape(2, -1).max(0)
            radii[chosen] = region.radii[faces].sum(1).reshape(2, -1).max(0)

        def length(part: slice) -> float:
            """The greatest norm of these values' deviation: the ellipsoid's bound or the box's, if less."""
            cores = np.abs(slopes[part]) @ core + ~known[part]
            rounded = np.linalg.norm(cores) + np.linalg.norm(slopes[part] * radii, 2)
            return float(min(rounded, np.linalg.norm(np.maximum(below, above)[part])))

        return cls(centre, centre - below, centre + above, length(slice(9)), length(slice(9, 15)))

    @property
    def matrix(self) -> np.ndarray:
        """(4, 4) the centre as a matrix, which need not be positive."""
        return to_density(self.centre)

    @property
    def spread(self) -> float:
        """The most that an eigenvalue of the matrix, or of its partial transpose, can move."""
        # The 15 Pauli values of a pure state have length sqrt 3, and none exceeds 1.
        half = np.maximum(self.centre - self.low, self.high - self.centre)
        return float(min(3**0.5 * np.hypot(self.correlators, self.marginals), half.sum()) / 4)
