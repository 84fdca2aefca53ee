"""Fitting `offset + sum of c * f(a * u + b)` to many curves at once, with u from -1 to 1.

A table of values of f gives a first (a, b), and nonlinear least squares refine it. Further terms are added
greedily to the residual, with a beam search.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._model.functions import FUNCTIONS, Function

# The number of points at which a curve is sampled.
POINTS = 96
# The values of u at which a function's table of starting points is computed.
_BINS = np.linspace(-1, 1, 65)
# How many of a curve's best fits are each extended by one more term.
_BEAM = 3


class Curves(NamedTuple):
    """Sampled curves. Each has `POINTS` increasing u, values of variance 1, and weights that add up to 1."""

    u: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    ridge: np.ndarray  # (curves,): the price of a sine's squared amplitude

    def pick(self, index: np.ndarray) -> "Curves":
        return Curves(*(array[index] for array in self))


class Fit(NamedTuple):
    """A curve as a sum of terms. Its `error` is the share of the curve's variance that is left."""

    functions: tuple[Function, ...]
    constants: np.ndarray  # (terms, 3): a, b and c
    offset: float
    error: float

    @property
    def complexity(self) -> float:
        return sum(function.complexity for function in self.functions)


@functools.lru_cache(maxsize=64)
def _dictionary(function: Function) -> tuple[np.ndarray, np.ndarray]:
    """A table of starting points: pairs (a, b), and the standardised values of f(a * u + b) on `_BINS`.

    Pairs for which the function is not finite, or is flat, are left out.
    """
    a = np.concatenate([np.geomspace(0.1, 2, 9), np.arange(2.5, 9, 0.5), np.arange(9, 25)])[:, None]
    a = np.concatenate([a, -a[:21]])
    # Shifts of every phase, shifts that put a kink within the range, and those that put a pole just outside.
    beyond = 1 + np.geomspace(0.002, 30, 12)
    b = np.hstack([np.linspace(-4, 4, 21) + 0 * a, a * np.linspace(-0.9, 0.9, 10), a * beyond, -a * beyond])
    pairs = np.stack(np.broadcast_arrays(a, b), -1).reshape(-1, 2)
    if function == FUNCTIONS["linear"]:
        pairs = np.array([[1.0, 0.0]])
    values = function(pairs[:, :1] * _BINS + pairs[:, 1:])
    size = values.std(1)
    usable = np.isfinite(size) & (size > 1e-4 * abs(values).max(1)) & (size > 1e-6) & (size < 1e8)
    values = (values - values.mean(1, keepdims=True)) / size[:, None]
    # Of equal fits the first wins, so the mildest constants come first.
    order = np.flatnonzero(usable)[np.argsort(abs(pairs[usable]).sum(1) - 1e-3 * pairs[usable, 0])]
    return pairs[order], values[order].astype(np.float32)


def _binned(curves: Curves, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and the weighted residuals, shared out between the two nearest bins."""
    at = (curves.u + 1) / 2 * (len(_BINS) - 1)
    left = np.clip(at.astype(int), 0, len(_BINS) - 2)
    first, share = (left + len(_BINS) * np.arange(len(at))[:, None]).ravel(), (at - left).ravel()

    def spread(values: np.ndarray) -> np.ndarray:
        flat, count = values.ravel(), len(at) * len(_BINS)
        total = np.bincount(first, flat * (1 - share), count) + np.bincount(first + 1, flat * share, count)
        return total.reshape(len(at), -1).astype(np.float32)

    return spread(curves.weights), spread(curves.weights * residuals)


def _search(function: Function, weights: np.ndarray, moments: np.ndarray) -> np.ndarray | None:
    """For every curve, the (a, b) of the function's table whose values correlate best with it."""
    pairs, values = _dictionary(function)
    if not len(pairs):
        return None
    variance = weights @ (values**2).T - (weights @ values.T) ** 2
    explained = (moments @ values.T) ** 2 / np.maximum(variance, 1e-4)
    return pairs[(explained * (1 - 1e-5 * np.linspace(0, 1, len(pairs), dtype=np.float32))).argmax(1)]


def _apply(
    method: Callable[..., np.ndarray], library: Sequence[Function], kinds: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Call `method` of the function `library[kind]` on each entry of x, with one call for each kind."""
    values = np.empty_like(x)
    for kind in np.unique(kinds):
        values[kinds == kind] = method(library[kind], x[kinds == kind])
    return values


def _solve(columns: np.ndarray, target: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """Batched least squares, (fits, n, points) to (fits, n), with `damping` relative to each column."""
    size = np.sqrt((columns**2).sum(2)) + 1e-150
    scaled = np.nan_to_num(columns / size[..., None], posinf=0, neginf=0)
    gram = scaled @ scaled.mT + (damping + 1e-13)[..., None] * np.eye(columns.shape[1])
    return np.linalg.solve(gram, scaled @ np.nan_to_num(target)[..., None])[..., 0] / size


class _Projection(NamedTuple):
    """A batch of fits, each with the best linear coefficients for its a and b."""

    cost: np.ndarray  # (fits,)
    ab: np.ndarray  # (fits, terms, 2)
    c: np.ndarray  # (fits, terms)
    means: np.ndarray  # (fits, terms): of each f(a * u + b)
    columns: np.ndarray  # (fits, terms, points): those values, centred and weighted
    residual: np.ndarray  # (fits, points)


def _polish(
    curves: Curves, library: Sequence[Function], kinds: np.ndarray, ab: np.ndarray
) -> tuple[list[Fit], np.ndarray]:
    """Refine `ab` (fits, terms, 2), and return the fits and their residuals.

    This is variable projection (Golub and Pereyra 1973). Levenberg-Marquardt moves a and b, and at each point
    the linear coefficients c are solved for exactly.
    """
    u, root, terms = curves.u[:, None], np.sqrt(curves.weights), kinds.shape[1]
    ridge = curves.ridge[:, None] * np.array([f == FUNCTIONS["sin"] for f in library])[kinds]
    bends = np.array([f != FUNCTIONS["linear"] for f in library])[kinds][..., None]

    def project(ab: np.ndarray) -> _Projection:
        values = _apply(Function.__call__, library, kinds, ab[..., :1] * u + ab[..., 1:])
        means = (values * curves.weights[:, None]).sum(2)
        columns = (values - means[..., None]) * root[:, None]
        c = _solve(columns, curves.values * root, ridge / ((columns**2).sum(2) + 1e-150))
        residual = curves.values * root - (c[..., None] * columns).sum(1)
        cost = (residual**2).sum(1) + (ridge * c**2).sum(1)
        # A fit by the small difference of large numbers would not survive rounding.
        sound = (abs(c) * abs(values).max(2)).max(1) < 1e4
        return _Projection(np.where(sound & np.isfinite(cost), cost, np.inf), ab, c, means, columns, residual)

    best, damping = project(ab), np.full(len(ab), 1e-4)
    for _ in range(14):
        cost, ab, c, _, columns, residual = best
        slopes = _apply(Function.slope, library, kinds, ab[..., :1] * u + ab[..., 1:]) * c[..., None] * bends
        moves = np.concatenate([slopes * u, slopes], axis=1)
        moves = (moves - (moves * curves.weights[:, None]).sum(2, keepdims=True)) * root[:, None]
        step = _solve(np.concatenate([moves, columns], axis=1), residual, damping[:, None])
        trial = project(ab + step[:, : 2 * terms].reshape(-1, 2, terms).mT)
        better = trial.cost < cost
        for old, new in zip(best, trial, strict=True):
            old[better] = new[better]
        damping = np.where(better, damping / 10, damping * 30)
    cost, ab, c, means, _, residual = best
    # A pole between the points shows as a peak on a finer grid.
    fine = abs(_apply(Function.__call__, library, kinds, ab[..., :1] * np.linspace(-1, 1, 513) + ab[..., 1:]))
    valid = np.isfinite(cost) & (fine.max(2) <= 2 * fine[..., ::16].max(2)).all(1)
    errors = np.where(valid, (residual**2).sum(1), np.inf)
    parts = zip(kinds, np.concatenate([ab, c[..., None]], axis=2), -(c * means).sum(1), errors, strict=True)
    fits = [
        Fit(tuple(library[k] for k in row), abc, float(offset), float(e)) for row, abc, offset, e in parts
    ]
    return fits, residual / np.maximum(root, 1e-150)


@np.errstate(all="ignore")
def fit_curves(
    curves: Curves, library: Sequence[Function], terms: int = 1, enough: np.ndarray | None = None
) -> list[list[Fit]]:
    """For each curve, its valid fits: a constant, each function, and sums of up to `terms`.

    A sum adds lines and sines, if the library has them, to the best fits with one term less. A
    curve gets no longer sums once a fit's error is under its `enough`.
    """
    count = len(curves.u)
    found = [[Fit((), np.zeros((0, 3)), 0.0, 1.0)] for _ in range(count)]
    owners, residuals = np.arange(count), curves.values
    kinds, ab = np.zeros((count, 0), int), np.zeros((count, 0, 2))
    for level in range(terms):
        binned = _binned(curves.pick(owners), residuals)
        allowed = [
            n for n, f in enumerate(library) if not level or f in (FUNCTIONS["linear"], FUNCTIONS["sin"])
        ]
        starts = {n: pairs for n in allowed if (pairs := _search(library[n], *binned)) is not None}
        if not starts:
            break
        parents = np.tile(np.arange(len(owners)), len(starts))
        kinds = np.column_stack([kinds[parents], np.repeat(list(starts), len(owners))])
        ab = np.concatenate([ab[parents], np.concatenate(list(starts.values()))[:, None]], axis=1)
        owners = owners[parents]
        fits, residuals = _polish(curves.pick(owners), library, kinds, ab)
        errors, beam = np.array([fit.error for fit in fits]), []
        for curve in np.unique(owners):
            mine = np.flatnonzero((owners == curve) & np.isfinite(errors))
            found[curve] += [fits[n] for n in mine]
            if len(mine) and (enough is None or errors[mine].min() > enough[curve]):
                best = mine[np.argsort(errors[mine])][: _BEAM if len(library) > 2 else 1]
                # Many functions fit a little better than a line, yet a line is the likeliest first term.
                beam += sorted({*best, *(n for n in mine if fits[n].functions == (FUNCTIONS["linear"],))})
        if not beam:
            break
        owners, kinds, residuals = owners[beam], kinds[beam], residuals[beam]
        ab = np.stack([fits[n].constants[:, :2] for n in beam])
    return found
