"""The B-spline basis, as pure functions of NumPy or JAX arrays.

Each input has `grid + 1` strictly increasing knots, and `grid + degree` basis functions whose end
knots are repeated. Outside the knots every function continues along its tangent. `knots` has shape
(in, grid + 1) and `x` has shape (in, batch): XLA vectorises the trailing axis, and the basis axis
is short.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array, namespace, stored, take

# (step of the recursion, position in a function's window of knots) -> one value per function
_Table = Callable[[int, int], Array]


def _cox_de_boor(past: Sequence[Array], gap: _Table, reciprocal: _Table, degree: int) -> list[Array]:
    """The Cox-de Boor recursion: the B-spline on each run of `degree + 2` knots t, times a weight.

    This is the only definition of the basis (de Boor 1972, "On calculating with B-splines"):

        B[p, m] = (x - t[m]) / (t[m + p] - t[m]) B[p - 1, m]
                  + (t[m + p + 1] - x) / (t[m + p + 1] - t[m + 1]) B[p - 1, m + 1]

    Here each B is divided by the length of its support, so that a step needs one reciprocal and not two.

      - `past[m]` is `x >= t[m]`.
      - `gap(p, m)` is the value of `x - t[m]` to use in step p. The result is linear in each step's gaps.
        So other values there give tangent lines, derivatives and Taylor coefficients.
      - `reciprocal(p, m)` is `1 / (t[m + p + 1] - t[m])`. At `p == degree` it is the weight.
    """
    where = namespace(*past, reciprocal(0, 0)).where
    level = []
    for m in range(len(past) - 2):
        rising = gap(1, m) * (reciprocal(0, m) * reciprocal(1, m))
        falling = gap(1, m + 2) * (-reciprocal(0, m + 1) * reciprocal(1, m))
        level.append(where(past[m + 1], where(past[m + 2], 0, falling), where(past[m], rising, 0)))
    for p in range(2, degree + 1):
        level = [
            (gap(p, m) * level[m] - gap(p, m + p + 1) * level[m + 1]) * reciprocal(p, m)
            for m in range(len(level) - 1)
        ]
    return level


def _reciprocal(gaps: Array) -> Array:
    """`1 / gaps`, or 0 for the gap between repeated knots."""
    return 1 / namespace(gaps).where(gaps > 0, gaps, np.inf)


def knot_table(knots: Array, degree: int, length: int) -> tuple[Array, Array]:
    """The knots t with their ends repeated (in, length), and `1 / (t[m + p + 1] - t[m])` (in, p, length)."""
    at = np.arange(-degree, length - degree) + np.arange(degree + 1)[:, None]
    shifted = take(knots, np.clip(at, 0, knots.shape[1] - 1).astype(np.int32))
    return shifted[:, 0], _reciprocal(shifted[:, 1:] - shifted[:, :1])


def _windows(knots: Array, degree: int, count: int) -> tuple[list[Array], _Table]:
    """The knots and reciprocal gaps of the first `count` functions, as (in, count, 1) arrays."""
    # The tables are the same for every `count`, so that XLA builds them once.
    t, reciprocals = knot_table(knots, degree, knots.shape[1] + 2 * degree + 1)
    window = [t[:, m : m + count, None] for m in range(degree + 2)]
    return window, lambda p, m: reciprocals[:, p, m : m + count, None] if p < degree else 1


def _live_windows(knots: Array, degree: int, interval: Array) -> tuple[list[Array], _Table]:
    """`_windows` for only the functions that are nonzero in each `interval`: (in, degree + 1, batch)."""
    xp, count = namespace(knots, interval), knots.shape[1]
    at = xp.clip(interval[:, None] + np.arange(-degree, degree + 2, dtype=np.int32)[:, None], 0, count - 1)
    near = stored(take(knots.ravel(), at + count * np.arange(len(knots), dtype=np.int32)[:, None, None]))
    window = [near[:, m : m + degree + 1] for m in range(degree + 2)]

    def reciprocal(p: int, m: int) -> Array:
        return _reciprocal(window[m + p + 1] - window[m]) if p < degree else 1

    return window, reciprocal


def clamp(x: Array, low: Array, high: Array) -> Array:
    """The nearest point from `low` to `high`. Its derivative is 1 on that closed range."""
    where = namespace(x, low).where
    return where(x < low, low, where(x > high, high, x))


class Point(NamedTuple):
    """What all of an input's basis functions need to know of x, for a derivative of some order."""

    inside: Array  # x, clamped to the knots
    high: Array  # the last knot
    last: Array  # in the recursion's last step: what stands for x, or in a derivative for each gap


def point(
    x: Array, low: Array, high: Array, degree: int, order: int, keep: Callable[[Array], Array] = lambda a: a
) -> Point:
    """Prepare x for `bsplines`, given the first and the last knot.

    `keep` is applied to the arrays that are worth computing only once.
    """
    inside = keep(clamp(x, low, high))
    if order == 0:
        # Moving one step's copy of x `degree` times as far outside gives exactly the tangent line.
        last = keep(inside + degree * (x - inside))
    elif order == 1:
        last = degree
    else:
        # A tangent line has a slope, but no higher derivative.
        last = degree * ((x >= low) & (x <= high) & (order <= degree)).astype(x.dtype)
    return Point(inside, high, last)


def bsplines(at: Point, t: Sequence[Array], reciprocal: _Table, degree: int, order: int) -> list[Array]:
    """The derivative of this order of the B-spline on each run of `degree + 2` knots t, elementwise."""
    gaps = [at.inside - knot for knot in t]
    last = [at.last - knot for knot in t] if order == 0 else [at.last] * len(t)

    def gap(p: int, m: int) -> Array:
        return last[m] if p == degree else gaps[m] if p <= degree - order else p

    # Intervals are open on the right, except the last: no x is past the last knot.
    starts = [namespace(knot).where(knot < at.high, knot, np.inf) for knot in t]
    return _cox_de_boor([at.inside >= start for start in starts], gap, reciprocal, degree)


def basis(x: Array, knots: Array, degree: int, order: int = 0, interval: Array = None) -> Array:
    """Each basis function's derivative of this order, then a row of zeros: (in, grid + degree + 1, batch).

    Given the `interval` that each x lies in, it returns only the "live" functions, which are those that can
    be nonzero there: (in, degree + 1, batch). The first of them has the interval's number.
    """
    if interval is None:
        t, reciprocal = _windows(knots, degree, knots.shape[1] + degree)
    else:
        t, reciprocal = _live_windows(knots, degree, interval)
    at = point(x, knots[:, :1], knots[:, -1:], degree, order, stored)
    return bsplines(Point(*(a[:, None] if np.ndim(a) else a for a in at)), t, reciprocal, degree, order)[0]


def _taylor(knots: Array, degree: int) -> Array:
    """The pieces of every basis function as polynomials: (piece, power, in, grid + degree)."""
    xp = namespace(knots)
    terms = degree + 1
    t, reciprocal = _windows(knots, degree, knots.shape[1] - 1 + degree)
    piece, power = np.divmod(np.arange(terms * terms), terms)
    left = t[0]
    for m in range(1, terms):
        left = xp.where(piece == m, t[m], left)
    span = (knots[:, -1] - knots[:, 0])[:, None, None]
    # A step whose gaps are replaced by their common derivative differentiates the result once.
    [taylor] = _cox_de_boor(
        [piece >= m for m in range(degree + 2)],
        lambda p, m: xp.where(power >= p, span, left - t[m]),
        reciprocal,
        degree,
    )
    taylor = stored(taylor * np.array([math.comb(degree, p) for p in power], taylor.dtype))
    return taylor.reshape(*taylor.shape[:2], terms, terms).transpose(2, 3, 0, 1)


def polynomials(coefficients: Array, knots: Array, degree: int) -> Array:
    """Splines as one polynomial per interval, in `(x - left knot) / (range of the knots)`.

    `coefficients` is (out, in, grid + degree), and the result (degree + 1, out, in, grid), with
    the constant term first.
    """
    taylor = _taylor(knots, degree)[:, :, None]
    live = [slice(degree - s, degree - s + knots.shape[1] - 1) for s in range(degree + 1)]
    # Stacked and not broadcast, so that the transpose is a sum of slices and no slow reduction.
    repeated = namespace(coefficients, knots).stack([coefficients] * (degree + 1))
    return sum(taylor[s, ..., j] * repeated[..., j] for s, j in enumerate(live))


def horner(terms: Sequence[Array], along: Array) -> tuple[Array, Array]:
    """The value and the slope of polynomials of degree 1 or more, with the constant term first."""
    *lower, value = terms
    slope = None
    for term in reversed(lower):
        slope = value if slope is None else slope * along + value
        value = value * along + term
    return value, slope


def live_polynomials(knots: Array, degree: int) -> Array:
    """The Taylor coefficients of each interval's live functions: (power, live function, in * grid)."""
    taylor, grid = _taylor(knots, degree), knots.shape[1] - 1
    live = [taylor[degree - n, ..., n : n + grid] for n in range(degree + 1)]
    return namespace(knots).stack(live, axis=1).reshape(degree + 1, degree + 1, -1)


@functools.lru_cache(maxsize=16)
def cached_polynomials(knots: bytes, inputs: int, degree: int) -> np.ndarray:
    """`live_polynomials` of knots given as bytes. A solver asks for the same knots thousands of times."""
    return live_polynomials(np.frombuffer(knots).reshape(inputs, -1), degree)


def host_basis(x: np.ndarray, knots: np.ndarray, degree: int, slopes: bool = False) -> list[np.ndarray]:
    """`basis` in NumPy, followed by its first derivative if `slopes`.

    It evaluates only the live functions, from their polynomials. NumPy fuses no operations, so the recursion
    on every function would cost it ten times as much.
    """
    (inputs, batch), grid = x.shape, knots.shape[1] - 1
    knots = np.asarray(knots, np.float64)
    if grid <= 64:
        interval = (x[:, None] >= knots[:, 1:-1, None]).view(np.uint8).sum(1, np.uint8).astype(int)
    else:
        interval = np.stack([np.searchsorted(t[1:-1], row, "right") for t, row in zip(knots, x, strict=True)])
    row = np.arange(inputs)[:, None]
    unit = 1 / (knots[:, -1:] - knots[:, :1])
    inside = np.minimum(np.maximum(x, knots[:, :1]), knots[:, -1:])
    along = (inside - knots.take(interval + row * (grid + 1))) * unit
    table = cached_polynomials(knots.tobytes(), inputs, degree)
    value, slope = horner(table.take(interval + row * grid, axis=2), along)
    slope = slope * unit
    first = (interval + row * (grid + degree + 1)) * batch + np.arange(batch)
    at = first + batch * np.arange(degree + 1)[:, None, None]
    results = []
    for live in (value + (x - inside) * slope, slope)[: 1 + slopes]:
        results.append(np.zeros((inputs, grid + degree + 1, batch)))
        results[-1].reshape(-1)[at] = live
    return results
