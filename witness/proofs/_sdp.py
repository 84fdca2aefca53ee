"""The semidefinite programs behind every verdict, and the checks that make their answers proofs.

For two qubits, separable means that the state and its partial transpose are both positive. One program
widens a region until such a state fits, and its dual solution is a witness. The other bounds a linear
function over the states in a region. Eigenvalues confirm both, so that nothing rests on the solver.
"""

from typing import Literal, NamedTuple

import clarabel
import numpy as np
from scipy import sparse

from witness.lab._measurements import Measurements
from witness.proofs._region import Region
from witness.quantum._measures import transposed
from witness.quantum._pauli import MATRICES

BASIS = np.concatenate([np.eye(4)[None], MATRICES])
TRANSPOSED = transposed(BASIS)


def _packed(basis: np.ndarray) -> np.ndarray:
    """(36, 16) each matrix as a real 8x8 one, in the triangular layout of Clarabel's cone."""
    real = np.block([[basis.real, -basis.imag], [basis.imag, basis.real]])
    rows, columns = np.tril_indices(8)
    return (real[:, rows, columns] * np.where(rows == columns, 1, 2**0.5)).T


_POSITIVE, _TRANSPOSE_POSITIVE = _packed(BASIS), _packed(TRANSPOSED)
# The programs' variables, in order: the trace and the 15 Pauli values; the widening d; the multiple of the
# identity that is added to the partial transpose; and the point u of the ellipsoid's unit ball.
_D, _SHIFT, _U = 16, 17, 18

_Cones = Literal["physical", "separable", "shifted"]


class Fit(NamedTuple):
    """A program's primal solution, and its Lagrange multipliers.

    Attributes:
        distance: The least widening d of the region.
        state: (16,) the trace and Pauli values of a state that then fits.
        faces: The multipliers of the region's faces.
        weights: (m,) those faces' sum, on the measured operators.
        state_multiplier: (4, 4) the multiplier P of the constraint rho >= 0.
        transpose_multiplier: (16,) the Pauli coefficients of Z^T_B, for the multiplier Z of rho^T_B >= 0.
    """

    distance: float
    state: np.ndarray
    faces: np.ndarray
    weights: np.ndarray
    state_multiplier: np.ndarray
    transpose_multiplier: np.ndarray


class Witness(NamedTuple):
    """W = offset + sum_j weights_j A_j over the measured operators A_j, with sum |weights| = 1."""

    offset: float
    weights: np.ndarray
    faces: np.ndarray

    def worst(self, region: Region) -> float:
        """An upper bound on the expectation of W within the region."""
        return self.offset + region.upper_bound(self.weights, self.faces)

    def coefficients(self, data: Measurements) -> np.ndarray:
        """(16,) coefficients of W on the identity and the Paulis."""
        return self.weights @ data.operators + self.offset * np.eye(16)[0]


def closest(data: Measurements, region: Region, *, separable: bool, by: Literal["scaling", "padding"]) -> Fit:
    """The least factor on the region's widths, or the least error in every value, at which a state fits."""
    cones: _Cones = "separable" if separable else "physical"
    cost = np.eye(_U)[_D]
    if by == "padding":
        fit = _solve(data, region, cost, np.abs(region.normals).sum(1), region.limits, (1, 0), cones)
    else:
        unit = max(region.widths.max(), region.radii.max(initial=0))  # The solver wants numbers near 1.
        small = region.scaled(1 / unit)
        fit = _solve(data, small, cost, small.widths, region.offsets, (0, 1), cones)
        fit = fit._replace(distance=fit.distance / unit)
    if not np.isfinite(fit.distance):
        raise ValueError(
            "the solver failed on these data: check that values and errors have the right units."
        )
    return fit


def lower_bound(data: Measurements, region: Region, operator: np.ndarray) -> float:
    """A lower bound on the expectation of `operator`, (16,) Pauli coefficients, over the region's states."""
    return _dual_bound(
        data, region, operator, _minimise(data, region, np.append(operator, [0, 0]), "physical")
    )


def least_negativity(data: Measurements, region: Region) -> float:
    """A lower bound on the negativity: the least t for which a state's partial transpose is above -t."""
    fit = _minimise(data, region, np.eye(_U)[_SHIFT], "shifted")
    if not np.isfinite(fit.transpose_multiplier).all():
        return 0.0
    # For any Z >= 0 of trace 1, the negativity is at least -Tr(Z rho^T_B).
    operator = fit.transpose_multiplier.copy()
    operator[0] -= min(np.linalg.eigvalsh(np.tensordot(operator, TRANSPOSED, 1))[0], 0)
    return _dual_bound(data, region, -operator, fit) / max(4 * operator[0], 1)


def verify(data: Measurements, fit: Fit) -> Witness | None:
    """Turn the solver's dual solution into an operator that is non-negative on every separable state.

    If P and (W - P)^T_B are positive, then W is a decomposable witness, wherever P came from. Their least
    eigenvalues say how much of a positive operator must be added to W to make that so.
    """
    size = np.abs(fit.weights).sum()
    if not size > 1e-9:
        return None
    weights = np.where(np.abs(fit.weights) > 1e-6 * size, fit.weights / size, 0)
    positive = (fit.state_multiplier + fit.state_multiplier.conj().T) / (2 * size)
    rest = transposed(np.tensordot(weights @ data.operators, BASIS, 1) - positive)
    deficit = float(1e-12 - np.linalg.eigvalsh(positive)[0] - np.linalg.eigvalsh(rest)[0])
    offset = deficit
    if not data.normalised:
        # The identity was not measured, so the sum of the projectors has to stand in for it.
        offset, floor = 0.0, np.linalg.eigvalsh(np.tensordot(data.operators.sum(0), BASIS, 1))[0]
        if floor < 1e-6:
            return None
        weights = weights + max(deficit, 0) / floor
    total = np.abs(weights).sum()
    return Witness(float(offset / total), weights / total, fit.faces / (size * total))


def _minimise(data: Measurements, region: Region, cost: np.ndarray, cones: _Cones) -> Fit:
    """Minimise over the states of trace 1 in the region. If the rate is unknown, d scales the region."""
    if data.normalised:
        return _solve(data, region, cost, 0 * region.limits, region.limits, (1, 0), cones)
    return _solve(data, region, cost, region.limits, 0 * region.limits, (0, 1), cones, unit_trace=True)


def _dual_bound(data: Measurements, region: Region, operator: np.ndarray, fit: Fit) -> float:
    """A lower bound on the expectation of the operator C that holds even if the solver erred.

    For the measured operators A and any weights w, <C> = <C + w A> - w <A>. The first term is at least the
    least eigenvalue of C + w A, and the region bounds the second. The solver only supplies a good w.
    """

    def lowest(coefficients: np.ndarray) -> float:
        return float(np.linalg.eigvalsh(np.tensordot(coefficients, BASIS, 1))[0])

    if not np.isfinite(fit.faces).all():
        return lowest(operator)
    most = region.upper_bound(fit.weights, fit.faces)
    if not data.normalised:
        # The region is in units of the rate. No projector exceeds its own largest eigenvalue, so the rate is
        # at least this much; and a bound below 0 is worth nothing, since the rate may be larger.
        rate = np.max(region.box[0] / np.linalg.eigvalsh(np.tensordot(data.operators, BASIS, 1))[:, -1])
        most = 0 if most <= 0 else most / rate if rate > 0 else np.inf
    return max(lowest(operator + fit.weights @ data.operators) - most, lowest(operator))


def _solve(
    data: Measurements,
    region: Region,
    cost: np.ndarray,
    steps: np.ndarray,
    limits: np.ndarray,
    radius: tuple[float, float],
    cones: _Cones,
    *,
    unit_trace: bool = False,
) -> Fit:
    """Minimise `cost` with normals @ <A> <= limits + d steps + radii @ u, and |u| <= radius @ (1, d).

    The state is positive. So is its partial transpose if `cones` is "separable", and if it is "shifted",
    the partial transpose plus a multiple of the identity.
    """
    count, axes = region.radii.shape
    size = _U + axes

    def rows(block: np.ndarray) -> np.ndarray:
        return np.concatenate([block, np.zeros((len(block), size - block.shape[1]))], 1)

    # Clarabel's form is b - A x in a product of cones.
    faces = rows(region.normals @ data.operators)
    faces[:, _D], faces[:, _U:] = -steps, -region.radii
    blocks = [(clarabel.NonnegativeConeT(count), faces, limits)]
    blocks.append((clarabel.PSDTriangleConeT(8), rows(-_POSITIVE), np.zeros(36)))
    if cones != "physical":
        transpose = rows(-_TRANSPOSE_POSITIVE)
        transpose[:, _SHIFT] = -4 * _POSITIVE[:, 0] * (cones == "shifted")  # The cone holds 4 rho.
        blocks.append((clarabel.PSDTriangleConeT(8), transpose, np.zeros(36)))
    if axes:
        ball = -np.eye(size)[[_D, *range(_U, size)]]
        ball[0] *= radius[1]
        blocks.append((clarabel.SecondOrderConeT(axes + 1), ball, np.append(radius[0], np.zeros(axes))))
    if data.normalised or unit_trace:
        blocks.append((clarabel.ZeroConeT(1), np.eye(1, size), np.ones(1)))
    kinds, matrices, vectors = zip(*blocks, strict=True)
    settings = clarabel.DefaultSettings()
    settings.verbose = settings.presolve_enable = settings.chordal_decomposition_enable = False
    quadratic, matrix = sparse.csc_matrix((size, size)), sparse.csc_matrix(np.concatenate(matrices))
    solution = clarabel.DefaultSolver(
        quadratic, rows(cost[None])[0], matrix, np.concatenate(vectors), list(kinds), settings
    ).solve()
    failed = np.nan if "Infeasible" in str(solution.status) else 1
    x, dual = failed * np.array(solution.x), failed * np.array(solution.z)
    multipliers, positive, second = dual[:count], dual[count : count + 36], dual[count + 36 : count + 72]
    state_multiplier = np.tensordot(positive @ _POSITIVE, BASIS, 1)
    transpose_multiplier = np.zeros(16) if cones == "physical" else second @ _TRANSPOSE_POSITIVE
    return Fit(
        float(x[_D]),
        x[:16],
        multipliers,
        multipliers @ region.normals,
        state_multiplier,
        transpose_multiplier,
    )
