"""The semidefinite program behind every verdict, and the check that makes its answer a proof.

For two qubits, separable means that the state and its partial transpose are both positive. The program
widens bounds on the measured operators until such a state fits. Its dual solution is a witness.
"""

import functools
import threading
import warnings
from typing import Any, NamedTuple

import numpy as np

from witness.lab._measurements import Measurements
from witness.quantum._pauli import MATRICES, TRANSPOSE_SIGNS

BASIS = np.concatenate([np.eye(4)[None], MATRICES])
TRANSPOSED = BASIS * np.append(1, TRANSPOSE_SIGNS)[:, None, None]

_LOCK = threading.Lock()  # The compiled programs are shared and hold their data.

Pair = tuple[np.ndarray, np.ndarray]


class Fit(NamedTuple):
    """The least widening, a state (16,) that then fits, and the dual solution."""

    distance: float
    state: np.ndarray
    weights: np.ndarray
    remainder: np.ndarray


class Witness(NamedTuple):
    """W = offset + sum_j weights_j A_j over the measured operators A_j, with sum |weights| = 1."""

    offset: float
    weights: np.ndarray

    def worst(self, low: np.ndarray, high: np.ndarray, radii: np.ndarray | float = 0) -> float:
        """The largest expectation of W while those of the A_j lie within `radii` of a box.

        The box runs from `low` to `high`, and `radii` are the half-axes of an ellipsoid.
        """
        box = np.maximum(self.weights * low, self.weights * high).sum()
        return self.offset + float(box + np.linalg.norm(self.weights * radii))

    def coefficients(self, data: Measurements) -> np.ndarray:
        """(16,) coefficients of W on the identity and the Paulis."""
        return self.weights @ data.operators + self.offset * np.eye(16)[0]


def closest(
    data: Measurements, bounds: Pair, steps: Pair | None = None, *, separable: bool, euclidean: bool = False
) -> Fit:
    """Minimise d such that a state has bounds[0] - d steps[0] <= <A> <= bounds[1] + d steps[1].

    If `euclidean`, each operator has its own d, and the length of their vector is minimised.
    """
    import cvxpy as cp

    count = len(data.estimates)
    down, up = steps or (np.ones(count), np.ones(count))
    unit = max(down.max(), up.max())  # The solver wants numbers near 1.
    with _LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")  # `verify` does not trust it anyway.
        problem, parameters, state = _program(count, data.normalised, separable, euclidean)
        for parameter, value in zip(
            parameters, (data.operators, *bounds, down / unit, up / unit), strict=True
        ):
            parameter.value = value
        try:
            problem.solve(solver=cp.CLARABEL, warm_start=False, accept_unknown=True)
            solved = state.value is not None
        except cp.SolverError:
            solved = False
        if not solved:
            raise ValueError(
                "the solver failed on these data: check that values and errors have the right units."
            )
        lower, upper, cone = (constraint.dual_value for constraint in problem.constraints[:3])
        # The cone holds 4 rho, written as a real 8x8 matrix.
        remainder = 4 * (cone[:4, :4] + cone[4:, 4:] + 1j * (cone[4:, :4] - cone[:4, 4:]))
        return Fit(float(problem.value) / unit, state.value, upper - lower, remainder)


@functools.lru_cache(maxsize=128)
def _program(count: int, normalised: bool, separable: bool, euclidean: bool) -> tuple[Any, list[Any], Any]:
    import cvxpy as cp

    operators = cp.Parameter((count, 16))
    low, high, down, up = (cp.Parameter(count) for _ in range(4))
    state, distance = cp.Variable(16), cp.Variable(count if euclidean else ())
    constraints = [
        operators @ state >= low - cp.multiply(distance, down),
        operators @ state <= high + cp.multiply(distance, up),
    ]
    for basis in (BASIS, TRANSPOSED) if separable else (BASIS,):
        real = np.block([[basis.real, -basis.imag], [basis.imag, basis.real]]).reshape(16, 64)
        constraints.append(cp.reshape(real.T @ state, (8, 8), order="C") >> 0)
    if normalised:
        constraints.append(state[0] == 1)
    objective = cp.Minimize(cp.norm(distance) if euclidean else distance)
    return cp.Problem(objective, constraints), [operators, low, high, down, up], state


def verify(data: Measurements, fit: Fit) -> Witness | None:
    """Turn the solver's dual solution into an operator that is non-negative on every separable state.

    If P and (W - P)^T_B are positive then W is a witness, wherever P came from. Their eigenvalues say how
    much of a positive operator must be added to W to make that so.
    """
    size = np.abs(fit.weights).sum()
    if not size > 1e-9:
        return None
    weights = np.where(np.abs(fit.weights) > 1e-6 * size, fit.weights / size, 0)
    positive = (fit.remainder + fit.remainder.conj().T) / (2 * size)
    rest = np.tensordot(weights @ data.operators, BASIS, 1) - positive
    rest = rest.reshape(2, 2, 2, 2).swapaxes(1, 3).reshape(4, 4)
    deficit = float(1e-12 - np.linalg.eigvalsh(positive)[0] - np.linalg.eigvalsh(rest)[0])
    offset = deficit
    if not data.normalised:
        # The identity was not measured, so the sum of the projectors has to stand in for it.
        offset, floor = 0.0, np.linalg.eigvalsh(np.tensordot(data.operators.sum(0), BASIS, 1))[0]
        if floor < 1e-6:
            return None
        weights = weights + max(deficit, 0) / floor
    size = np.abs(weights).sum()
    return Witness(float(offset / size), weights / size)
