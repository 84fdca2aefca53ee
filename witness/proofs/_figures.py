"""The figures that a lab publishes, each with bounds that hold for every state in the verdict's region.

Since they all come from one region they hold jointly, also where a target or a setting is chosen from the
data. A lower bound is the least of a linear function over the region. Concurrence, negativity and CHSH are
convex, so no such program gives their upper bounds. Those follow from the region's extent, and are wider.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from witness.lab._measurements import Measurements
from witness.proofs._extent import Extent
from witness.proofs._likelihood import most_likely
from witness.proofs._region import TOLERANCE, NestedRegions, Region
from witness.proofs._sdp import BASIS, Witness, least_negativity, lower_bound
from witness.quantum import _measures as measures
from witness.quantum._pauli import OBSERVABLES

LEAST_P = 1e-15  # Below this, the tails of the statistical model mean nothing.


@dataclasses.dataclass(frozen=True)
class Bounds:
    """An estimate, and the range in which the true number lies at the verdict's confidence."""

    low: float
    estimate: float
    high: float

    def __str__(self) -> str:
        """Enough digits to tell the three apart, with the bounds rounded outwards."""
        digits = min(max(3, 1 - math.floor(math.log10(max(self.high - self.low, 1e-9)))), 4)
        unit = 10**digits
        low, high = math.floor(self.low * unit + 1e-6) / unit, math.ceil(self.high * unit - 1e-6) / unit
        return f"{self.estimate:z.{digits}f} [{low:z.{digits}f}, {high:z.{digits}f}]"


class Figures(NamedTuple):
    """The numbers of a verdict. `Verdict` documents each."""

    fidelity: Bounds
    concurrence: Bounds
    negativity: Bounds
    chsh: Bounds
    target: np.ndarray
    state: np.ndarray | None
    p_value: float | None
    intervals: dict[str, Bounds]


class Evidence(NamedTuple):
    """The status under one bit order, with its region at the error rate `level`, and its best witness."""

    status: str
    regions: NestedRegions
    level: float
    region: Region
    witness: Witness | None


class _Ranges(NamedTuple):
    """(19,) the bounds on the fidelity, concurrence, negativity and CHSH value, then the 15 Pauli values."""

    low: np.ndarray
    high: np.ndarray


_PHYSICAL = _Ranges(np.append(np.zeros(4), -np.ones(15)), np.append([1, 1, 0.5, 8**0.5], np.ones(15)))


def figures(data: Measurements, readings: tuple[Evidence | None, ...], target: np.ndarray | None) -> Figures:
    """Estimates from `data`, with their bounds.

    `readings` has the evidence for each bit order that may be right, and the bounds cover them all. None
    stands for data that bounds nothing.
    """
    rho = most_likely(data)
    ket = measures.nearest_maximal(rho) if target is None else target
    values, estimates = data.values, _measured(rho, ket)
    terms = dict(zip(OBSERVABLES, _coefficients(measures.projector(ket))[1:], strict=True))
    if target is not None and data.normalised and all(n in values or abs(w) < 1e-5 for n, w in terms.items()):
        # This sum is unbiased, whereas a fit that must be positive understates a high fidelity.
        estimates[0] = 1 / 4 + sum(terms[name] * value for name, value in values.items())
    ranges = [_ranges(one, rho, ket, nearest=target is None) if one else _PHYSICAL for one in readings]
    low, high = np.min([one.low for one in ranges], 0), np.max([one.high for one in ranges], 0)
    bounds = [
        Bounds(float(low[k]), float(np.clip(value, low[k], high[k])), float(high[k]))
        for k, value in enumerate(estimates)
    ]
    # A value is shown as it was measured, so its interval reaches it even if it is beyond 1.
    intervals = {
        name: Bounds(float(min(low[k], values[name])), values[name], float(max(high[k], values[name])))
        for k, name in enumerate(OBSERVABLES, 4)
        if name in values
    }
    p_values = [_p_value(one) for one in readings if one and not data.exact]
    p_value = max(p_values) if len(p_values) == len(readings) else None
    state = rho if len(values) == len(OBSERVABLES) else None
    return Figures(bounds[0], bounds[1], bounds[2], bounds[3], ket, state, p_value, intervals)


def _measured(rho: np.ndarray, ket: np.ndarray) -> np.ndarray:
    """The fidelity, concurrence, negativity and CHSH value of one state."""
    entanglement = measures.concurrence(rho), measures.negativity(rho)
    return np.array([measures.fidelity(rho, ket), *entanglement, measures.chsh(rho)])


def _coefficients(operator: np.ndarray) -> np.ndarray:
    """(16,) the Pauli coefficients Tr(P operator) / 4 of a Hermitian matrix."""
    return np.einsum("kij,ji->k", BASIS, operator).real / 4


def _ranges(evidence: Evidence, rho: np.ndarray, ket: np.ndarray, *, nearest: bool) -> _Ranges:
    """The bounds over the states in the evidence's region. The estimate `rho` picks the operators to bound.

    With `nearest`, the fidelity's bounds cover `ket` and the maximally entangled ket nearest the truth.
    """
    data, region = evidence.regions.data, evidence.region
    extent = Extent.of(data, region)
    if data.exact and data.determined.all() and extent.spread < TOLERANCE:
        shown = np.array([1, *[evidence.status == "entangled"] * 2, 1])
        exact = np.clip(np.append(shown * _measured(rho, ket), extent.centre), *_PHYSICAL)
        return _Ranges(exact, exact)
    if data.exact:  # The programs need an interior.
        region = region.padded(TOLERANCE)
    overlap = _coefficients(measures.projector(ket))
    fidelity, negativity, concurrence = lower_bound(data, region, overlap), 0.0, 0.0
    if evidence.status == "entangled":
        negativity = least_negativity(data, region)
        noise = max(measures.negativity(rho) - negativity, TOLERANCE)
        concurrence = max(2 * negativity, lower_bound(data, region, _concurrence_witness(rho, noise)))
    low = np.append(
        [fidelity, concurrence, negativity, lower_bound(data, region, _chsh_operator(rho))], extent.low
    )
    high = np.append(_upper_bounds(extent), extent.high)
    if evidence.status == "separable":
        high[1:4] = 0, 0, min(high[3], 2)
    if not nearest:
        high[0] = -lower_bound(data, region, -overlap)
    low = np.clip(low, *_PHYSICAL)
    return _Ranges(low, np.clip(high, low, _PHYSICAL.high))


def _chsh_operator(rho: np.ndarray) -> np.ndarray:
    """(16,) the CHSH operator at the settings that are best for `rho` (Horodecki's construction)."""
    # Between equal correlations, those of X and Z win, which are the ones that labs measure first.
    left, values, right = np.linalg.svd(measures.correlations(rho) * [1, 1 - 1e-5, 1])
    weights = values[:2] / max(np.linalg.norm(values[:2]), TOLERANCE)
    return np.concatenate([[0], (2 * left[:, :2] * weights @ right[:2]).ravel(), np.zeros(6)])


def _concurrence_witness(rho: np.ndarray, noise: float) -> np.ndarray:
    """(16,) an operator whose expectation never exceeds the concurrence, and is near it around `rho`.

    The concurrence is the largest -2 <k| rho^T_B |k> / |k^T YY k| over kets k (Verstraete's formula). The
    best ket solves a real generalised eigenproblem. Adding `noise` to rho keeps it away from product kets,
    where the operator would be large and its error with it.
    """
    matrix, zero = measures.transposed(rho) + noise * np.eye(4), np.zeros((4, 4))
    real = np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
    vectors = np.linalg.eig(np.block([[measures.FLIP, zero], [zero, -measures.FLIP]]) @ real)[1].real.T
    kets = vectors[:, :4] + 1j * vectors[:, 4:]
    sizes = np.maximum(np.abs(np.sum(kets @ measures.FLIP * kets, 1)), TOLERANCE)
    best = np.argmin(np.sum(kets.conj() @ matrix * kets, 1).real / sizes)
    return -2 * _coefficients(measures.transposed(measures.projector(kets[best]))) / sizes[best]


def _upper_bounds(extent: Extent) -> np.ndarray:
    """Upper bounds on the fidelity to any maximally entangled state, concurrence, negativity and CHSH."""
    centre, spread = extent.matrix, extent.spread
    # A maximally entangled state's correlations are an orthogonal matrix, whose length is sqrt 3.
    fidelity = measures.fidelity(centre, measures.nearest_maximal(centre)) + 3**0.5 * extent.correlators / 4
    # This bounds twice the negativity, which is the papers' own normalisation.
    doubled = 2 * np.clip(spread - np.linalg.eigvalsh(measures.transposed(centre))[0], 0, 0.5)
    # The shortest that each qubit's Bloch vector can be.
    bloch = np.linalg.norm(np.clip(0, extent.low, extent.high)[9:].reshape(2, 3), axis=1).max()
    concurrence = min(
        fidelity,  # Verstraete and Verschelde (2002).
        np.sqrt(2 * doubled * (doubled + 1)) - doubled,  # Verstraete, Audenaert, Dehaene and De Moor (2001).
        np.sqrt(max(1 - bloch**2, 0)),  # A pure state has C^2 + |Bloch vector|^2 = 1, and mixing lowers both.
        measures.flip_spectrum(centre + spread * np.eye(4))[0],  # C <= l1, which grows with the matrix.
        _concurrence_bound(centre, spread),
    )
    doubled = min(doubled, concurrence)
    # The second is Verstraete and Wolf's (2002).
    chsh = min(measures.chsh(centre) + 2 * extent.correlators, 2 * np.sqrt(1 + concurrence**2))
    return np.array([min(fidelity, (1 + doubled) / 2), concurrence, doubled / 2, chsh])


def _concurrence_bound(centre: np.ndarray, spread: float) -> float:
    """An upper bound on the concurrence of every state within `spread` of `centre`, in the spectral norm.

    If B and (rho - B)^T_B are positive, rho has at most the concurrence of B, by Verstraete's formula.
    B is the centre with its eigenvalues lowered, just far enough that this holds for every deviation.
    """
    values, vectors = np.linalg.eigh(centre)
    drops = spread * np.geomspace(1 + 1e-9, 8, 16)[:, None]
    taken = (vectors * np.minimum(values, drops)[:, None]) @ vectors.conj().T
    enough = np.linalg.eigvalsh(measures.transposed(taken))[:, 0] >= spread
    return measures.concurrence(centre - taken[np.argmax(enough)]) if enough.any() else 1.0


def _p_value(evidence: Evidence) -> float:
    """The least error rate at which the verdict's own witness is negative throughout the region."""
    if (witness := evidence.witness) is None:
        return 1.0

    def worst(z: float) -> float:
        return witness.worst(evidence.regions.at(special.ndtr(-z))) + TOLERANCE

    stated, proved = -special.ndtri(evidence.level), evidence.status == "entangled"
    end = max(-special.ndtri(LEAST_P), stated) if proved else 0.0
    if (worst(end) < 0) == proved:
        return min(LEAST_P, evidence.level) if proved else 1.0
    if (worst(stated) < 0) != proved:  # It is within rounding of the threshold.
        return evidence.level
    return float(special.ndtr(-optimize.brentq(worst, stated, end, xtol=1e-3)))
