"""What a fitted KAN says of the law: the columns that matter, their symmetries, and how they separate.

The tests are those of AI Feynman (Udrescu and Tegmark 2020). Each answer is only a proposal, which a fit
to the data confirms or discards, so the thresholds lean towards proposing.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxkan._discovery.surrogate import Surrogate
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import ONE, Factor, Number, Sum, Term, alone, total

_ROWS = 300
# A symmetry or a separation is proposed if it fails by less than this share of the effects that it relates.
_TOLERANCE = 0.15
_RATIOS = np.array([1 / 3, 0.5, 1, 2, 3])


def effects(surrogate: Surrogate, sample: Sample) -> np.ndarray:
    """For each column, the loss that is added when it is taken from another row."""
    x, _, weight = sample.pick(slice(_ROWS))
    base = surrogate(x)
    changes = [weight * (surrogate(_swapped(x, [i])) - base) for i in range(len(x))]
    return np.mean(np.square(changes), axis=1) / 2


def _swapped(x: np.ndarray, columns: list[int], by: int = 1) -> np.ndarray:
    result = x.copy()
    result[columns] = np.roll(x[columns], by, axis=1)
    return result


class Symmetry(NamedTuple):
    """Two columns matter only through `combination`."""

    failure: float
    first: int
    second: int
    combination: Sum


def _pair_symmetries(x: np.ndarray, slopes: np.ndarray, i: int, j: int) -> Iterator[Symmetry]:
    """If f depends on x_i^k + c x_j^k alone, then c f_i x_i^(1-k) = f_j x_j^(1-k). A product is k = 0."""
    for k in 1, 0, 2:
        a, b = (slopes[i] * x[j], slopes[j] * x[i]) if k == 2 else slopes[[i, j]] * x[[i, j]] ** (1 - k)
        if not (a @ a > 0 and b @ b > 0):
            continue
        ratio = float(np.sign(a @ b) * np.sqrt((b @ b) / (a @ a)))
        near = float(np.copysign(_RATIOS[abs(np.log(_RATIOS / abs(ratio or 1))).argmin()], ratio))
        # Medians, since a surrogate is far off on a few rows, at the edges and near poles.
        failure = float(np.median(abs(near * a - b)) / np.median(abs(b)))
        loose = float(np.median(abs(ratio * a - b)) / np.median(abs(b)))
        if loose < failure / 2:
            near, failure = ratio, 1.5 * loose
        if k:
            pair = total(alone(i, Number(float(k))), alone(j, Number(float(k)), Number(near)))
        else:
            powers = (1.0, near) if abs(near) >= 1 else (1 / abs(near), float(np.sign(near)))
            if any(x[n].min() <= 0 and not p.is_integer() for n, p in zip((i, j), powers, strict=True)):
                continue
            pair = total(Term(ONE, (Factor(i, Number(powers[0])), Factor(j, Number(powers[1])))))
        yield Symmetry(failure, i, j, pair)


@np.errstate(all="ignore")
def symmetries(surrogate: Surrogate, sample: Sample) -> list[Symmetry]:
    """Symmetries that share no column, the clearest first."""
    x, _, weight = sample.pick(slice(_ROWS))
    slopes = surrogate.slopes(x) * weight
    pairs = itertools.combinations(range(len(x)), 2)
    found = [s for i, j in pairs for s in _pair_symmetries(x, slopes, i, j) if s.failure < _TOLERANCE]
    chosen: list[Symmetry] = []
    for one in sorted(found, key=lambda s: s.failure):
        clear = not chosen or one.failure < max(3 * chosen[0].failure, _TOLERANCE / 5)
        if clear and not any({one.first, one.second} & {s.first, s.second} for s in chosen):
            chosen.append(one)
    return chosen


class Separation(NamedTuple):
    """The law is the product or the sum of one function of each group of columns."""

    failure: float
    product: bool
    groups: list[list[int]]


@np.errstate(all="ignore")
def separation(surrogate: Surrogate, sample: Sample) -> Separation | None:
    """By mixed differences. With columns i and j taken from another row or not, f has four values.

    A sum has f00 - f10 - f01 + f11 = 0, and a product has f00 f11 - f10 f01 = 0.
    """
    from scipy.sparse.csgraph import connected_components

    x = sample.x[:, :_ROWS]
    base, single = surrogate(x), [surrogate(_swapped(x, [i])) for i in range(len(x))]
    coupling = np.zeros((2, len(x), len(x)))
    for i, j in itertools.combinations(range(len(x)), 2):
        both, a, b = surrogate(_swapped(x, [i, j])), single[i], single[j]
        least = np.minimum(abs(a - base) + abs(both - b), abs(b - base) + abs(both - a)) / 2
        level = (abs(base) + abs(a) + abs(b) + abs(both)) / 4
        coupling[0, i, j] = np.mean(abs(base - a - b + both)) / np.mean(least)
        coupling[1, i, j] = np.mean(abs(base * both - a * b) / level) / np.mean(least)
    found = []
    for product, matrix in enumerate(np.nan_to_num(coupling)):
        # The threshold is the lowest that separates anything, with a margin for the pairs that are like it.
        for threshold in np.unique(matrix[(matrix > 0) & (matrix < _TOLERANCE)]):
            if connected_components(matrix > threshold, directed=False)[0] > 1:
                count, labels = connected_components(matrix > min(3 * threshold, _TOLERANCE), directed=False)
                groups = [np.flatnonzero(labels == n).tolist() for n in range(count)]
                found.append(Separation(float(threshold), bool(product), groups))
                break
    return min(found, default=None)


def part(surrogate: Surrogate, sample: Sample, group: list[int], product: bool) -> Sample:
    """One group's function, up to a constant or a factor: the surrogate, averaged over the other columns."""
    x = sample.x[:, :_ROWS]
    others = [n for n in range(len(x)) if n not in group]
    slices = np.empty((min(16, x.shape[1]), x.shape[1]))
    for row, values in enumerate(slices):
        at = x.copy()
        at[others] = x[others, row, None]
        values[:] = surrogate(at)
    # The slices of a product are multiples of one curve, which is their first singular vector.
    y = np.linalg.svd(slices, full_matrices=False)[2][0] if product else slices.mean(0)
    weight = 1 / np.hypot(y, np.median(abs(y))) if product else np.ones(len(y))
    return Sample(x[group], y, weight)
