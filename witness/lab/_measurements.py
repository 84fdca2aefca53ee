"""The one form that all measured data takes: estimates of linear functions of the state, with their noise."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from witness.quantum._pauli import OBSERVABLES, columns, to_paulis

MAX_VALUE = 1e3
MAX_COUNT = 1e15

PerObservable = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Measurements:
    """What was measured on one state. `read_measurements` and `from_counts` make it for `certify`.

    Attributes:
        operators: (m, 16) coefficients of each measured operator on the identity and the 15 Paulis.
        estimates: (m,) their measured expectations.
        errors: (m,) standard errors, or 0.
        shots: (m,) repetitions of an operator whose outcomes are +1 and -1, or 0.
        per_count: (m,) what one count adds to each estimate, for Poisson counts of unknown total rate.
        name: The state's name within a sweep; None for a file that describes one state.
        notes: What had to be assumed in reading the data.
    """

    operators: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray
    shots: np.ndarray
    per_count: np.ndarray | None = None
    name: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def normalised(self) -> bool:
        """Whether the trace is known to be 1. If not, the estimates share one unknown factor."""
        return self.per_count is None

    @property
    def exact(self) -> bool:
        """Whether the data came with no statistics at all."""
        return self.normalised and not self.errors.any() and not self.shots.any()

    @functools.cached_property
    def inverse(self) -> np.ndarray:
        """(16, m) the least-squares map from estimates to the trace and the Pauli values."""
        return np.linalg.pinv(self.operators, rtol=1e-3)  # Kets that differ by rounding add no rank.

    @functools.cached_property
    def determined(self) -> np.ndarray:
        """(16,) which of the trace and the Pauli values follow from the estimates."""
        known = np.diag(self.inverse @ self.operators) > 1 - 1e-6
        known[0] |= self.normalised
        return known

    def invert(self, estimates: np.ndarray) -> np.ndarray:
        """(16,) the trace and Pauli values that fit `estimates`, with 0 for what is not determined."""
        state = self.inverse @ estimates
        state[0] += self.normalised
        return state

    @property
    def values(self) -> dict[str, float]:
        """The Pauli values that the data determines, by linear inversion."""
        state = self.invert(self.estimates)
        if not self.determined[0] or state[0] < 1e-9:
            return {}
        return {
            name: float(state[k] / state[0]) for k, name in enumerate(OBSERVABLES, 1) if self.determined[k]
        }

    def widths(self, confidence: float) -> tuple[np.ndarray, np.ndarray]:
        """How far below and above its estimate each true expectation can lie.

        All 2m bounds hold at once with probability `confidence` or more, by the union bound, however the
        estimates are correlated. Counts get exact intervals, which hold for any number of shots.
        """
        tail = (1 - confidence) / (2 * len(self.estimates))
        if self.per_count is not None:  # Garwood's interval for a Poisson mean.
            counts = self.estimates / self.per_count
            low = np.where(counts > 0, special.gammaincinv(np.maximum(counts, 1e-9), tail), 0)
            high = special.gammainccinv(counts + 1, tail)
            return (counts - low) * self.per_count, (high - counts) * self.per_count
        normal = -special.ndtri(tail) * self.errors
        below, above = (_binomial_width(sign * self.estimates, self.shots, tail) for sign in (1, -1))
        return np.maximum(normal, below), np.maximum(normal, above)


def _binomial_width(means: np.ndarray, shots: np.ndarray, tail: float) -> np.ndarray:
    """The distance down to the Clopper-Pearson bound on the mean of outcomes +1 and -1."""
    share = (1 + np.clip(means, -1, 1)) / 2
    ups = share * shots
    low = special.betaincinv(np.maximum(ups, 1e-9), shots - ups + 1, tail)
    return np.where(ups > 0, 2 * (share - low), 0)


def from_values(values: Mapping[str, float], shots: PerObservable, errors: PerObservable) -> Measurements:
    """Pauli values by name, with shots or standard errors given once for all or by name."""
    chosen = columns(values)
    names = [OBSERVABLES[index] for index in chosen]
    order = np.argsort(chosen)
    return Measurements(
        np.eye(16)[1:][chosen][order],
        _per_observable("the value", values, names, -MAX_VALUE, MAX_VALUE)[order],
        _per_observable("errors", errors, names, 0, MAX_VALUE)[order],
        _per_observable("shots", shots, names, 1, MAX_COUNT)[order],
    )


def _per_observable(what: str, given: Any, names: list[str], least: float, most: float) -> np.ndarray:
    if given is None:
        return np.zeros(len(names))
    if hasattr(given, "keys"):
        given = dict(given)
        by_name = {
            OBSERVABLES[index]: value for index, value in zip(columns(given), given.values(), strict=True)
        }
    else:
        by_name = dict.fromkeys(names, given)
    result = []
    for name in names:
        if name not in by_name:
            raise ValueError(f"{what} has no entry for {name}: give one for each measured observable.")
        number = np.asarray(by_name[name])
        if number.ndim or number.dtype.kind not in "iufc" or abs(number.imag) > 1e-6:
            raise ValueError(f"{what} for {name} is {by_name[name]!r}, but it must be one real number.")
        if not least <= number.real <= most:
            raise ValueError(
                f"{what} for {name} is {number}, but it must lie between {least:g} and {most:g}."
            )
        result.append(float(number.real))
    return np.array(result)


def values_of(state: Any) -> dict[str, float]:
    """Pauli values by name, from a density matrix, a ket, or the 9 or 15 values in their usual order."""
    array = np.asarray(state.full() if hasattr(state, "full") else state)  # QuTiP has `full`.
    if array.dtype.kind not in "iufc" or array.shape not in ((4, 4), (4,), (4, 1), (9,), (15,)):
        raise ValueError(
            f"data is a {type(state).__name__} of shape {array.shape}, but it must describe one state: "
            'pass a dictionary such as {"XX": 0.9}, a 4x4 density matrix, a ket, '
            "or witness.read_measurements(path)[0]."
        )
    if not np.isfinite(array).all():
        raise ValueError("data holds NaN or infinity: pass finite numbers.")
    if array.size in (9, 15):
        return dict(zip(OBSERVABLES, array, strict=False))
    rho = array.astype(complex) if array.size == 16 else np.outer(array, array.conj()).astype(complex)
    trace = np.trace(rho).real
    # Published matrices are rounded, often to two decimals.
    if abs(trace - 1) > 0.021:
        raise ValueError(f"data has trace {trace:.6g}, but a state has trace 1: normalise it.")
    if np.abs(rho - rho.conj().T).max() > 1e-3:
        raise ValueError("data is not Hermitian: a density matrix equals its conjugate transpose.")
    return dict(zip(OBSERVABLES, to_paulis(rho) / trace, strict=True))
