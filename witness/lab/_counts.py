"""Counts behind pairs of analysers, with their corrections, and the intervals that follow from them."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from witness.quantum._pauli import OBSERVABLES

MAX_PROJECTORS = 1000

# The signs of the two detectors that fire, in the order ++, +-, -+, --.
PORTS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])

_FACTORS = np.array([["IXYZ".index(letter) for letter in name] for name in ("II", *OBSERVABLES)]).T


class Widths(NamedTuple):
    """How far below and above its estimate each true number can lie."""

    down: np.ndarray
    up: np.ndarray


def product(factors: np.ndarray) -> np.ndarray:
    """(..., 16) coefficients of A (x) B, from (..., 2, 4) those of A and B on I, X, Y, Z."""
    return factors[..., 0, _FACTORS[0]] * factors[..., 1, _FACTORS[1]]


def misread(axes: np.ndarray, readout: np.ndarray) -> np.ndarray:
    """The operators (..., 2, 4) measured along `axes` (..., 2, 3), when outcomes are sometimes misreported.

    With `readout` (2, 2) holding p = P(- | +) and q = P(+ | -) for each qubit, a Pauli operator A becomes
    (1 - p - q) A + (q - p) I. Correcting the operator, not the counts, keeps their exact statistics.
    """
    p, q = readout.T
    identity = np.where(axes.any(-1), q - p, 1)  # No axis stands for the identity itself.
    return np.concatenate([identity[..., None], axes * (1 - p - q)[:, None]], -1)


def binomial(means: np.ndarray, shots: np.ndarray, tail: float) -> Widths:
    """The Clopper-Pearson interval on the mean of outcomes +1 and -1. No shots give no width."""

    def down(means: np.ndarray) -> np.ndarray:
        share = (1 + np.clip(means, -1, 1)) / 2
        ups = share * shots
        low = special.betaincinv(np.maximum(ups, 1e-9), shots - ups + 1, tail)
        return np.where(ups > 0, 2 * (share - low), 0)

    return Widths(down(means), down(-means))


def _poisson(counts: np.ndarray, tail: float) -> Widths:
    """Garwood's interval on a Poisson mean."""
    counts = np.maximum(counts, 0)
    low = np.where(counts > 0, special.gammaincinv(np.maximum(counts, 1e-9), tail), 0)
    return Widths(counts - low, special.gammainccinv(counts + 1, tail) - counts)


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """The raw counts of one state, and their corrections.

    Count j has the mean rate x exposure_j x Tr(projector_j rho) + accidentals_j.

    If every basis has its four outcomes, each is normalised by its own total, and the estimates are its
    correlator and its marginals. Otherwise they are the projectors, which share one unknown rate.

    Attributes:
        axes: (n, 2, 3) for each qubit, the Bloch vector that the analyser sends to its + detector.
        signs: (n, 2) which detector fired on each side, +1 or -1.
        counts: (n,) what was recorded.
        errors: (n,) stated standard errors, or 0 for Poisson counts.
        exposure: (n,) time x efficiency x intensity, in any one unit.
        exposure_errors: (n,) its relative standard error.
        accidentals: (n,) the background among the counts.
        accidental_errors: (n,) its standard error, or 0 if it was counted and is Poisson too.
        readout: (2, 2) for each qubit, P(- | +) and P(+ | -).
        crosstalk: (4, 4) the probability of each recorded outcome (row) given the ideal one, or None.
        simultaneous: Whether a basis's four outcomes were counted together, so that flicker cancels.
        flicker: The source's relative variation from one count to the next, if the user states it.
    """

    axes: np.ndarray
    signs: np.ndarray
    counts: np.ndarray
    errors: np.ndarray
    exposure: np.ndarray
    exposure_errors: np.ndarray
    accidentals: np.ndarray
    accidental_errors: np.ndarray
    readout: np.ndarray
    crosstalk: np.ndarray | None
    simultaneous: bool
    flicker: float | None

    @functools.cached_property
    def sides(self) -> np.ndarray:
        """(n, 2) a number for each distinct analyser setting, on each side."""
        return np.stack([np.unique(self.axes[:, k], axis=0, return_inverse=True)[1] for k in (0, 1)], 1)

    @functools.cached_property
    def basis(self) -> np.ndarray:
        """(n,) a number for each distinct pair of settings."""
        return np.unique(self.sides, axis=0, return_inverse=True)[1]

    @functools.cached_property
    def outcome(self) -> np.ndarray:
        """(n,) four times each count's basis, plus its place in `PORTS`."""
        return 4 * self.basis + (self.signs < 0) @ [2, 1]

    @functools.cached_property
    def complete(self) -> bool:
        """Whether every basis has its four outcomes."""
        return len(set(self.outcome)) == 4 * len(set(self.basis))

    @functools.cached_property
    def projectors(self) -> np.ndarray:
        """(n, 16) the operator behind each count."""
        paulis = misread(self.axes, self.readout)
        ideal = product((np.eye(4)[0] + PORTS[..., None] * paulis[:, None]) / 2)
        mixing = np.eye(4) if self.crosstalk is None else self.crosstalk
        return np.einsum("nl,nlk->nk", mixing[self.outcome % 4], ideal)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """(n,) what one count adds to its outcome's signal. Repeats of an outcome pool their exposure."""
        pooled = np.bincount(self.outcome, self.exposure)[self.outcome]
        if self.complete:  # Equal exposures then leave the counts as they are.
            return (np.bincount(self.basis, self.exposure) / 4)[self.basis] / pooled
        # Separable states times any rate form a cone, so the rate needs no estimate. The scale only puts
        # the numbers near the size of Pauli values.
        rates = np.maximum(self.counts - self.accidentals, 0) / self.exposure
        total = (np.linalg.pinv(self.projectors, rtol=1e-3) @ rates)[0]
        return 2 / pooled / max(total, rates.max(), 1e-300)

    @property
    def signal(self) -> np.ndarray:
        """(n,) the corrected counts."""
        return (self.counts - self.accidentals) * self.weights

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """(m, n) the sign with which each count enters each estimate, or 0."""

        def members(groups: np.ndarray) -> np.ndarray:
            return groups == np.unique(groups)[:, None]

        if not self.complete:
            return members(self.outcome) * 1.0
        a, b = self.signs.T
        # A marginal pools its bases, unless crosstalk makes its operator depend on the other's setting.
        first, second = self.sides.T if self.crosstalk is None else (self.basis, self.basis)
        parts = (self.basis, a * b), (first, a), (second, b)
        rows = np.concatenate([members(groups) * signs for groups, signs in parts]) * 1.0
        return rows[np.abs(rows) @ self.signal > 0]

    @property
    def operators(self) -> np.ndarray:
        """(m, 16) the operator behind each estimate."""
        shares = self.rows / np.bincount(self.outcome)[self.outcome]
        summed = shares @ self.projectors
        return (4 * summed / np.abs(shares).sum(1, keepdims=True) if self.complete else 2 * summed).round(14)

    def estimates(self, gains: np.ndarray | float = 1.0) -> np.ndarray:
        """(m,) the estimates, if each count was `gains` times as likely to be seen as its exposure says."""
        signal = self.signal / gains
        return self.rows @ signal / (np.maximum(np.abs(self.rows) @ signal, 1e-300) if self.complete else 1)

    @functools.cached_property
    def shots(self) -> np.ndarray:
        """(m,) the shots behind each estimate where it is a plain mean of +1 and -1, and otherwise 0."""
        corrected = self.errors.any() or self.accidentals.any() or self.exposure_errors.any()
        plain = self.complete and not corrected and np.allclose(self.weights, 1, rtol=0, atol=1e-9)
        return np.abs(self.rows) @ self.counts * plain

    @property
    def pair_size(self) -> float:
        """What one detected pair adds to a count: 1, unless the counts are scaled and have stated errors.

        It is then the Fano factor, variance / mean, of the largest count.
        """
        top = np.argmax(self.counts * (self.errors > 0))
        return self.errors[top] ** 2 / self.counts[top] if self.errors[top] and self.counts[top] > 0 else 1.0

    @property
    def variances(self) -> np.ndarray:
        """(n,) the variance of each count less its accidentals. The added pair keeps it above 0."""
        counted = np.maximum(self.errors**2, self.pair_size * np.maximum(self.counts, 0))
        background = self.pair_size * self.accidentals * (self.accidental_errors == 0)
        return counted + background + self.accidental_errors**2 + self.pair_size**2

    def swapped(self) -> "Counts":
        """The counts with the two outcomes of each shot exchanged."""
        return dataclasses.replace(self, signs=self.signs[:, ::-1])

    def scaled(self, factor: float) -> "Counts":
        """The same rates, counted `factor` times as long."""
        names = ("counts", "exposure", "accidentals", "accidental_errors")
        return dataclasses.replace(self, **{name: getattr(self, name) * factor for name in names})

    def widths(self, tail: float, flicker: float = 0.0, calibration: float | None = None) -> Widths:
        """Intervals on the estimates, each side of which fails with probability `tail`.

        Plain counts get exact intervals. Otherwise the intervals of independent counts add in quadrature
        (Zou and Donner's MOVER), and calibration errors, which the counts share, add linearly.
        Those are taken to `calibration` standard errors, or else as far as the counts.
        """
        z, pair = -special.ndtri(tail), self.pair_size
        size = np.abs(self.counts)
        varied = -size * np.expm1(-z * flicker), size * np.expm1(z * flicker)
        if self.shots.any():
            exact = binomial(self.estimates(), self.shots, tail)
            return Widths(*np.hypot(exact, self._propagate(*varied, 0 * size))) if flicker else exact
        # A stated error can be 0, or the root of a few counts, so it never undercuts the Poisson interval.
        counted = np.maximum(pair * np.array(_poisson(self.counts / pair, tail)), z * self.errors)
        counted_apart = (self.accidentals > 0) & (self.accidental_errors == 0)
        background = pair * np.array(_poisson(self.accidentals / pair, tail)) * counted_apart
        down, up = np.sqrt(counted**2 + background[::-1] ** 2 + np.square(varied))
        z = calibration or z
        gain = np.expm1(z * self.exposure_errors) * np.abs(self.counts - self.accidentals)
        return self._propagate(down, up, z * self.accidental_errors + gain)

    def _propagate(self, down: np.ndarray, up: np.ndarray, shared: np.ndarray) -> Widths:
        """Propagate the widths of the counts to the estimates.

        `down` and `up` are independent, and add in quadrature. `shared` is systematic, and adds linearly.
        """
        down, up, shared, signal = down * self.weights, up * self.weights, shared * self.weights, self.signal
        if not self.complete:
            return Widths(*(np.sqrt(self.rows @ side**2) + self.rows @ shared for side in (down, up)))

        def below(plus: np.ndarray, minus: np.ndarray, estimate: np.ndarray) -> np.ndarray:
            # Fieller's bound on E = (P - M) / (P + M): the least E at which (1 - E) P - (1 + E) M can be 0.
            p, m = plus @ (signal - shared), minus @ (signal + shared)
            dp, dm = np.sqrt(plus @ down**2), np.sqrt(minus @ up**2)
            # Squared, that is a quadratic in the odds (1 + E) / (1 - E), whose lesser root is top / bottom.
            top = np.maximum(p**2 - dp**2, 0)
            bottom = p * m + np.sqrt(top * dm**2 + (m * dp) ** 2)
            least = (top - bottom) / np.where(top + bottom > 0, top + bottom, np.nan)
            return np.fmax(estimate - np.where(p > dp, least, -1), 0)

        plus, minus, estimates = self.rows > 0, self.rows < 0, self.estimates()
        return Widths(below(plus, minus, estimates), below(minus, plus, -estimates))
