"""The maximum-likelihood state. Where the data leaves it open, it is the most mixed one: of largest det."""

from typing import NamedTuple

import numpy as np

from witness.lab._measurements import Measurements
from witness.proofs._sdp import BASIS

# The weight t of the log-det barrier falls by this factor at each stage.
_SHRINK = 0.03
# t starts at the number of events. It ends at `_LAST_BARRIER`, where it moves the state by a hundredth of a
# standard error, or at `_SPAN` times its start, beyond which float64 cannot resolve it.
_LAST_BARRIER, _SPAN = 1e-4, 1e-11
# The error of a value that has none. It only has to be small.
_NO_ERROR = 1e-4


class _Terms(NamedTuple):
    """Observations whose means are rate x operators @ state + background.

    They are Gaussian where `errors` is above 0, and otherwise Poisson. Each group has its own unknown rate.
    """

    operators: np.ndarray
    observed: np.ndarray
    errors: np.ndarray
    background: np.ndarray
    groups: np.ndarray | None = None

    def design(self, state: np.ndarray) -> np.ndarray:
        """The operators, times the rates at which this state gives each group its total."""
        if self.groups is None:
            return self.operators
        totals = np.maximum(np.bincount(self.groups, self.observed - self.background), 0)
        return self.operators * (totals / np.bincount(self.groups, self.operators @ state))[self.groups, None]


def most_likely(data: Measurements) -> np.ndarray:
    """The (4, 4) density matrix that makes the data most probable.

    Newton's method minimises -log L - t log det rho, while t falls towards 0 (Boyd and Vandenberghe, section
    11.3). Counts are Poisson, shots binomial, and numbers with stated errors Gaussian.
    """
    if data.counts is None and len(data.estimates) == 15 and data.determined.all():
        rho = np.tensordot(data.invert(data.estimates), BASIS, 1) / 4
        if np.linalg.eigvalsh(rho)[0] > -1e-12:  # It matches every value.
            return rho
    terms, identity = _terms(data), np.eye(16)[0]
    gaussian = terms.errors > 0
    precision = gaussian / np.maximum(terms.errors, 1e-12) ** 2
    events = np.maximum(terms.observed, 0) * ~gaussian
    design = terms.design(identity)
    barrier = max(events.sum() + precision @ np.abs(design).max(1) ** 2, 1)
    last = max(_LAST_BARRIER, _SPAN * barrier)
    # 4 rho is root root^H, and a step takes it to root (1 + X) root^H. In X the barrier's Hessian is 4 times
    # the identity, however small an eigenvalue has become.
    root, flat = np.eye(4, dtype=complex), BASIS.reshape(16, 16)
    moves = np.eye(16)  # The change of the state for each Pauli coefficient of X. The first is the state.
    while True:
        for _ in range(30):
            changes = design @ moves
            means = changes[:, 0] + terms.background
            inverse = np.divide(1, means, out=0 * means, where=events * means > 0)
            slope = np.where(gaussian, (means - terms.observed) * precision, 1 - events * inverse)
            # The term in the trace bounds it where no projector does.
            gradient = slope @ changes + 4 * barrier * (moves[0] - identity)
            hessian = (changes.T * (precision + events * inverse**2)) @ changes + 4 * barrier * np.eye(16)
            step, normal = np.linalg.solve(hessian, np.column_stack([-gradient, moves[0]])).T
            if data.normalised:  # Otherwise the trace stands for the unknown rate.
                step = step - normal * (moves[0] @ step) / (moves[0] @ normal)
            values, vectors = np.linalg.eigh((step @ flat).reshape(4, 4))
            # No eigenvalue may fall in one step by more than the barrier does in a stage.
            length = (1 - _SHRINK) / max(-values[0], 1 - _SHRINK)
            root = root @ (vectors * np.sqrt(1 + length * values))
            moves = (flat.conj() @ (root @ BASIS @ root.conj().T).reshape(16, 16).T).real / 4
            if step @ hessian @ step < barrier * (1 if barrier > last else 1e-3):
                break
        if barrier <= last:
            return root @ root.conj().T / (4 * moves[0, 0])
        barrier = max(barrier * _SHRINK, last)
        design = terms.design(moves[:, 0]) if data.normalised else design


def _terms(data: Measurements) -> _Terms:
    """The likelihood's terms, from counts or from values."""
    if (counts := data.counts) is not None:
        if data.lacks:  # Rates and probabilities keep their ratios, as if there were many counts.
            counts = counts.scaled(_NO_ERROR**-2 / counts.counts.max())
        errors = np.sqrt(counts.variances) * counts.errors.any()
        groups = counts.basis * counts.complete
        return _Terms(
            counts.projectors * counts.exposure[:, None], counts.counts, errors, counts.accidentals, groups
        )
    # A mean of shots is two counts, of the projectors (1 + A) / 2 and (1 - A) / 2.
    counted, identity = (data.shots > 0) & (data.errors == 0), np.eye(16)[0]
    signs, shots = np.array([[1], [-1]]), data.shots[counted]
    projectors = (identity + signs[..., None] * data.operators[counted]) * shots[:, None] / 2
    outcomes = (1 + signs * np.clip(data.estimates[counted], -1, 1)) * shots / 2
    spread = np.maximum(1 - data.estimates**2, 0) / np.where(data.shots > 0, data.shots, np.inf)
    # Beside values with statistics, one that has none counts for little.
    errors = np.where(data.bare, _NO_ERROR if data.bare.all() else 1, np.maximum(data.errors, spread**0.5))
    observed = np.append(outcomes, data.estimates[~counted])
    operators = np.concatenate([*projectors, data.operators[~counted]])
    return _Terms(operators, observed, np.append(0 * outcomes, errors[~counted]), 0 * observed)
