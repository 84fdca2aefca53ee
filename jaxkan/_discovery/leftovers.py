"""Narrow peaks and fast waves in what a tree leaves.

The search's dictionary has only broad peaks and slow waves, and a fit reaches a sharper one only from
very near it. So these are looked for at every place and frequency, by running sums and Fourier transforms.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._discovery.features import FASTEST
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import (
    COS,
    EXP,
    MINUS_ONE,
    ONE,
    Call,
    Factor,
    Number,
    Sum,
    Term,
    alone,
    free,
    total,
)
from jaxkan._expressions.values import evaluate
from jaxkan._model.functions import Function

# A piece must remove this many times the variance of a row. Chance reaches about 25 in 10**5 places.
_LEAST_GAIN = 30.0
# The growth of a wave's envelope over the range, in powers of e. A fit finds the rates between these.
_GROWTHS = (0.0, -4.0, -16.0, 4.0, 16.0)
# The most half-periods in the range of a column.
_MOST_HALF_PERIODS = 2048


class _Piece(NamedTuple):
    gain: float  # how much of the weighted sum of squares it removes
    terms: list[Term]  # the ways to write it


def _peak(column: int, x: np.ndarray, pull: np.ndarray, mass: np.ndarray, has_exp: bool) -> Iterator[_Piece]:
    """For each width up to an eighth of the rows, the run of neighbours whose mean is furthest from 0."""
    order = np.argsort(x, kind="stable")
    x, pulls, masses = x[order], np.cumsum(np.r_[0, pull[order]]), np.cumsum(np.r_[0, mass[order]])
    rows = 3
    while rows <= max(len(x) / 8, 3):
        summed, weight = pulls[rows:] - pulls[:-rows], masses[rows:] - masses[:-rows]
        gains = np.where(weight > 0, summed**2 / weight, 0)
        at = int(gains.argmax())
        low, high = x[at], x[at + rows - 1]
        if high > low:
            square = alone(total(alone(column), Term(free(-(low + high) / 2))), Number(2.0))
            height, sharpness = free(summed[at] / weight[at]), 4 / (high - low) ** 2
            lorentzian = alone(total(square.scaled(free(sharpness)), Term(ONE)), MINUS_ONE, height)
            gaussian = alone(Call(EXP, total(square.scaled(free(-sharpness)))), ONE, height)
            yield _Piece(float(gains[at]), [lorentzian, gaussian][: 1 + has_exp])
        rows = math.ceil(1.5 * rows)


def _wave(column: int, x: np.ndarray, pull: np.ndarray, mass: np.ndarray, has_exp: bool) -> Iterator[_Piece]:
    """For each envelope, the highest line of the periodogram, up to two rows a period."""
    low, span, halves = x.min(), np.ptp(x), min(len(np.unique(x)) - 1, _MOST_HALF_PERIODS)
    # With 8 cells to the shortest half-period and 4-fold padding, a phase is off by a fraction of a radian.
    cells, size = np.rint((x - low) / span * 8 * halves).astype(int), 32 * halves
    frequencies = np.arange(2 * halves) * math.pi / (2 * span)
    for growth in _GROWTHS if has_exp else _GROWTHS[:1]:
        rate, top = growth / span, low + span * (growth > 0)
        envelope = np.exp(rate * (x - top))
        spectrum = np.fft.rfft(np.bincount(cells, pull * envelope), size)[: len(frequencies)]
        at, weight = int(abs(spectrum).argmax()), mass @ envelope**2 / 2
        # Where the envelope confines a wave, a slower one is beyond the dictionary too.
        if frequencies[at] * x.std() > FASTEST / (2 if growth else 1):
            phase = np.angle(spectrum[at]) - frequencies[at] * low
            angle = total(alone(column, ONE, free(frequencies[at])), Term(free(phase)))
            term = alone(Call(COS, angle), ONE, free(abs(spectrum[at]) / weight))
            exponent = total(alone(column, ONE, free(rate)), Term(free(-rate * top)))
            yield _Piece(
                abs(spectrum[at]) ** 2 / weight, [term.times(Factor(Call(EXP, exponent))) if growth else term]
            )


@np.errstate(all="ignore")
def completions(tree: Sum, sample: Sample, columns: Sequence[int], library: Sequence[Function]) -> list[Sum]:
    """The tree plus the strongest peak, and plus the strongest wave, where they are more than chance."""
    residual, mass, found = sample.y - evaluate(tree, sample.x), sample.weight**2, []
    pull, squares = mass * residual, mass @ residual**2
    for scan in (_peak, _wave)[: 1 + (COS in library)] if math.isfinite(squares) else ():
        pieces = (piece for n in columns for piece in scan(n, sample.x[n], pull, mass, EXP in library))
        gain, terms = max(pieces, key=lambda piece: piece.gain, default=_Piece(0, []))
        if gain > _LEAST_GAIN * (squares - gain) / len(residual):
            found += [total(*tree.terms, term) for term in terms]
    return found
