"""The one form that all measured data takes: estimates of linear functions of the state, with their noise."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeGuard

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from witness.lab._counts import Counts, Widths, binomial
from witness.quantum._measures import QuTiPObject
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
        errors: (m,) stated standard errors, or 0.
        shots: (m,) repetitions of an operator whose outcomes are +1 and -1, or 0.
        calibration: The standard error that readout calibration, or rounding, adds to each estimate.
        counts: The raw counts and their corrections, if the estimates come from counts.
        lacks: What rates or probabilities must be multiplied by to become counts, if it is not known.
        exact: Whether the user has declared the values computed, not measured.
        rival: The same counts with their bits swapped, if neither file nor data settles the bit order.
        ordered: Whether anything says which bit is whose. If not, `values` holds only correlators.
        name: The state's name within a sweep; None for a file that describes one state.
        notes: How the data was read.
        assumptions: What the reading assumes and the data cannot show.
    """

    operators: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray
    shots: np.ndarray
    calibration: float = 0.0
    counts: Counts | None = None
    lacks: Literal["exposure", "shots"] | None = None
    exact: bool = False
    rival: "Measurements | None" = None
    ordered: bool = True
    name: str | None = None
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()

    @classmethod
    def of(cls, counts: Counts, **details: Any) -> "Measurements":
        """The estimates that follow from raw counts."""
        estimates = counts.estimates()
        return cls(counts.operators, estimates, 0 * estimates, counts.shots, counts=counts, **details)

    @property
    def normalised(self) -> bool:
        """Whether the trace is known to be 1. If not, the estimates share one unknown factor."""
        return self.counts is None or self.counts.complete

    @property
    def bare(self) -> np.ndarray:
        """(m,) which estimates have no statistics. An error of 0 is none: a few equal shots give it."""
        if self.counts is not None:
            return np.full(len(self.estimates), self.lacks is not None)
        return (self.errors == 0) & (self.shots == 0)

    @functools.cached_property
    def inverse(self) -> np.ndarray:
        """(16, m) the least-squares map from estimates to the Pauli values, and to the trace if unknown."""
        unknown = self.operators * (np.arange(16) >= self.normalised)
        return np.linalg.pinv(unknown, rtol=1e-3)  # Kets that differ by rounding add no rank.

    @functools.cached_property
    def determined(self) -> np.ndarray:
        """(16,) which of the trace and the Pauli values follow from the estimates."""
        known = np.diag(self.inverse @ self.operators) > 1 - 1e-6
        known[0] |= self.normalised
        return known

    def invert(self, estimates: np.ndarray) -> np.ndarray:
        """(16,) the trace and Pauli values that fit `estimates`, with 0 for what is not determined."""
        state = self.inverse @ (estimates - self.normalised * self.operators[:, 0])
        state[0] += self.normalised
        return state

    @property
    def values(self) -> dict[str, float]:
        """The Pauli values that the data determines, by linear inversion."""
        state = self.invert(self.estimates)
        if not self.determined[0] or state[0] < 1e-9:
            return {}
        named = enumerate(OBSERVABLES if self.ordered else OBSERVABLES[:9], 1)
        return {name: float(state[k] / state[0]) for k, name in named if self.determined[k]}

    @functools.cached_property
    def independent(self) -> np.ndarray:
        """The indices of estimates that share no counts: the projectors, or one correlator for each basis."""
        if not self.normalised:
            return np.flatnonzero(~self.bare)
        if self.counts is not None:
            parities = (self.counts.rows * self.counts.signs.prod(1) >= 0).all(1)
            return np.flatnonzero(parities & ~self.bare)
        # Two values along the same axes, as at 0 and at 90 degrees, may come from the same counts.
        axes = self.operators[:, 1:10]
        overlaps = np.abs(axes @ axes.T)
        lengths = np.sqrt(np.diag(overlaps))
        repeats = np.tril(overlaps > (1 - 1e-6) * np.outer(lengths, lengths), -1).any(1)
        return np.flatnonzero((lengths > 0) & ~repeats & ~self.bare)

    def widths(self, tail: float, flicker: float = 0.0, calibration: float | None = None) -> Widths:
        """How far below and above its estimate each true expectation can lie.

        Args:
            tail: The probability with which each side of each interval may fail.
            flicker: The relative variation of the source from count to count.
            calibration: To how many standard errors calibrations are taken. By default, as far as the rest.
        """
        if self.exact:
            return Widths(0 * self.estimates, 0 * self.estimates)
        z = -special.ndtri(tail)
        if self.counts is None:
            widths = np.maximum(z * self.errors, binomial(self.estimates, self.shots, tail))
        else:
            widths = np.array(self.counts.widths(tail, flicker, calibration))
        widths = widths + (calibration or z) * self.calibration
        # With no statistics, a value could be anywhere.
        return Widths(*np.where(self.bare, 1 + np.abs(self.estimates), widths))


StateLike = Measurements | Mapping[str, float] | ArrayLike | QuTiPObject


def from_state(state: object, shots: PerObservable = None, errors: PerObservable = None) -> Measurements:
    """The Pauli values of a dictionary or a pandas Series, or of anything that `values_of` reads."""
    return from_values(dict(state) if _has_keys(state) else values_of(state), shots, errors)


def _has_keys(item: object) -> TypeGuard[Mapping[str, float]]:
    """Whether `dict` can read it. A pandas Series is no `Mapping`."""
    return hasattr(item, "keys")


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


def _per_observable(
    what: str, given: PerObservable, names: list[str], least: float, most: float
) -> np.ndarray:
    """One checked number for each name, from one number or a dictionary. None gives zeros."""
    if given is None:
        return np.zeros(len(names))
    by_name: Mapping[str, object] = dict.fromkeys(names, given)
    if _has_keys(given):
        given = dict(given)
        by_name = {OBSERVABLES[k]: value for k, value in zip(columns(given), given.values(), strict=True)}
    result = []
    for name in names:
        if name not in by_name:
            raise ValueError(f"{what} has no entry for {name}: give one for each measured observable.")
        number = np.asarray(by_name[name])
        if number.ndim or number.dtype.kind not in "iufc" or abs(number.imag) > 1e-6:
            raise ValueError(f"{what} for {name} is {by_name[name]!r}, but it must be one real number.")
        if not least <= number.real <= most:
            raise ValueError(f"{what} for {name} is {number}, but must lie between {least:g} and {most:g}.")
        result.append(float(number.real))
    return np.array(result)


def values_of(state: object) -> dict[str, float]:
    """Pauli values by name, from a density matrix, a ket, or the 15 values in their usual order."""
    if hasattr(state, "dims"):  # A method in Qiskit; in QuTiP, those of the rows and of the columns.
        dims = state.dims() if callable(state.dims) else state.dims[0]
        if isinstance(dims, list | tuple) and list(dims) not in ([2, 2], [4]):
            raise ValueError(f"data has the dimensions {tuple(dims)}, but it must be a state of two qubits.")
    array = np.asarray(state.full() if hasattr(state, "full") else state)  # QuTiP has `full`.
    if array.dtype.kind not in "iufc" or array.shape not in ((4, 4), (4,), (4, 1), (15,)):
        raise ValueError(
            f"data is a {type(state).__name__} of shape {array.shape}, but it must describe one state of two "
            'qubits: pass a dictionary such as {"XX": 0.9}, a 4x4 density matrix, a ket, '
            "or witness.read_measurements(path)[0]."
        )
    if not np.isfinite(array).all():
        raise ValueError("data holds NaN or infinity: pass finite numbers.")
    if array.size == 15:
        return dict(zip(OBSERVABLES, array, strict=True))
    rho = array.astype(complex) if array.size == 16 else np.outer(array, array.conj()).astype(complex)
    trace = np.trace(rho).real
    # Published matrices are rounded, often to two decimals.
    if abs(trace - 1) > 0.021:
        raise ValueError(f"data has trace {trace:.6g}, but a state has trace 1: normalise it.")
    if np.abs(rho - rho.conj().T).max() > 1e-3:
        raise ValueError("data is not Hermitian: a density matrix equals its conjugate transpose.")
    return dict(zip(OBSERVABLES, to_paulis(rho) / trace, strict=True))
