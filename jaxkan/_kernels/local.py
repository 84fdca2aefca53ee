"""The local routes: look up the one polynomial that is live on each edge."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, in_one_piece, stored, take
from jaxkan._kernels.dense import base, contract
from jaxkan._kernels.settings import Settings
from jaxkan._model import splines

# Up to this many intervals, comparing with every knot is faster than a search and a gather.
MAX_SELECTED_GRID = 16
# A search compares x with about this many knots. On a GPU, XLA splits more into several kernels.
_MOST_COMPARED = 32


def search(x: Array, knots: Array, unroll: bool = False) -> Array:
    """The interval that holds each x, counting the outside with the nearest.

    Comparisons come first, since they need no gather. On a fine grid they are with every `stride`th knot, and
    bisection does the rest, in a loop unless `unroll`.
    """
    inputs, grid = knots.shape[0], knots.shape[1] - 1
    halvings = ((grid - 1) // _MOST_COMPARED).bit_length()
    if halvings == 1 and not unroll:
        # XLA would unroll a loop of one step, and a CPU would then run the comparisons unvectorised beside
        # its gather. Twice as many comparisons are faster.
        halvings = 0
    stride = 1 << halvings
    passed = [(x >= knots[:, g, None]).astype(np.int32) for g in range(stride, grid, stride)]
    start = stride * sum(passed, jnp.zeros_like(x, np.int32))
    if not halvings:
        return stored(start.astype(np.float32)).astype(np.int32)
    first = np.arange(inputs, dtype=np.int32)[:, None] * (grid + 1)

    def halve(at: Array, step: Array) -> tuple[Array, None]:
        ahead = jnp.minimum(at + step, grid - 1)
        return jnp.where(x >= take(knots.ravel(), first + ahead), ahead, at), None

    steps = 2 ** np.arange(halvings, dtype=np.int32)[::-1]
    return jax.lax.scan(halve, start, steps, unroll=unroll)[0]


def look_up(tables: Array, x: Array, knots: Array, interval: Array) -> list[Array]:
    """Each of `tables`, (..., in, grid), at the interval of each x: (..., in, batch)."""
    grid = tables.shape[-1]
    if grid > MAX_SELECTED_GRID:
        first = grid * np.arange(len(x), dtype=np.int32)[:, None]
        return list(take(tables.reshape(*tables.shape[:-2], -1), first + interval))
    return select(tables, x, knots)


@in_one_piece
def select(tables: Array, x: Array, knots: Array) -> list[Array]:
    """`look_up` by comparing x with every knot."""
    values = [table[..., :1] for table in tables]
    for g in range(1, tables.shape[-1]):
        past = x >= knots[:, g, None]
        values = [jnp.where(past, tables[n, ..., g, None], value) for n, value in enumerate(values)]
    return values


class Place(NamedTuple):
    """Where each x lies. Distances are in units of the range of the knots."""

    interval: Array
    along: Array
    outside: Array
    unit: Array


def locate(x: Array, knots: Array, unroll: bool = False) -> Place:
    """Find each x among the knots. With `unroll` the binary search is no loop, so that XLA can fuse it."""
    interval = search(x, knots, unroll)
    unit = 1 / (knots[:, -1:] - knots[:, :1])
    inside = stored(splines.clamp(x, knots[:, :1], knots[:, -1:]))
    along = stored((inside - look_up(knots[None, :, :-1], x, knots, interval)[0]) * unit)
    return Place(interval, along, (x - inside) * unit, unit)


def table_edges(
    weight: Array,
    knots: Array,
    x: Array,
    place: Place,
    settings: Settings,
    look_up: Callable[..., list[Array]] = look_up,
) -> tuple[Array, Array]:
    """The value and the slope of every edge: (out, in, batch) each."""
    table = stored(splines.polynomials(weight[..., :-1], knots, settings.degree))
    value, slope = splines.horner(look_up(table, x, knots, place.interval), place.along)
    activation, activation_slope = (stored(base(x, settings, order)) for order in (0, 1))
    value = value + place.outside * slope + weight[..., -1:] * activation
    return value, slope * place.unit + weight[..., -1:] * activation_slope


def powers(along: Array, outside: Array, degree: int, axis: int) -> Array:
    """The powers 0 to `degree` of `along`, continued along their tangents by `outside`.

    They lie on `axis`, which counts from the end and has size 1 in the arguments.
    """
    power = np.arange(degree + 1).reshape(-1, *[1] * (-1 - axis))
    result = jnp.where(power > 0, along + power.astype(along.dtype) * outside, 1)
    for p in range(1, degree):
        result = result * jnp.where(power > p, along, 1)
    return result


def weight_tangent(tangent: Array, knots: Array, x: Array, place: Place, settings: Settings) -> Array:
    """The layer with `tangent` as weights, by one gathered row per input: its transpose is one scatter."""
    degree = settings.degree
    monomials = powers(place.along[..., None, None], place.outside[..., None, None], degree, axis=-2)
    table = splines.polynomials(tangent[..., :-1], knots, degree).transpose(2, 3, 0, 1)
    first = np.arange(len(x), dtype=np.int32)[:, None] * table.shape[1]
    rows = table.reshape(-1, (degree + 1) * len(tangent)).at[first + place.interval]
    rows = rows.get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(*x.shape, degree + 1, -1)
    return (rows * monomials).sum((0, 2)).T + contract(
        tangent[..., -1], stored(base(x, settings, 0)), settings
    )
