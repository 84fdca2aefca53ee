"""A network evaluated from lookup tables, so that one compiled program serves every grid.

A residual with second derivatives is slow to compile, and `solve` passes through many grids. So all
parameters arrive as one vector of a fixed length, and the knots as tables of a fixed length. An edge
reads only the `degree + 1` coefficients that are live at its input.

Here the end pieces of a spline continue as polynomials. A model continues along its tangents, where
the second derivative jumps to 0, and a step that carried a hidden value past an end knot would fail.
After each round `knots.cover` moves the end knots outwards, which makes the model that same function.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxkan._arrays import Array, stored, take
from jaxkan._kernels import Settings
from jaxkan._model import splines
from jaxkan._model.functions import BASES
from jaxkan._model.network import Layer, Network
from jaxkan._problems.problem import Layout

# A value's interval is found in two steps: first its page of intervals, then its place on that page. For the
# finest grid of 256 intervals, pages of 16 need the fewest comparisons.
_PAGE = 16


class Lookup(NamedTuple):
    """The tables for one layer's splines. A "place" is an index into the parameter vector.

    Intervals that are only padding start at infinity, so that no value falls in them.
    """

    first: Array  # (sums, in): the place of each edge's first coefficient
    slides: Array  # (in,): the places of how far each input's knots have slid
    pages: Array  # (in, pages, _PAGE): each interval's left knot
    # (in, intervals, 1 + (degree + 1)^2): the left knot again, then the interval's live basis functions
    # as polynomials in the distance from that knot, with the constant terms first.
    pieces: Array
    mask: Array  # (sums, in) of booleans; None when every spline is in use
    base: Array  # (sums, in): the base activation's weights, which are not trained; None if all are 0


class Tables(NamedTuple):
    """All that a program needs beside the vector."""

    network: Network  # without splines; its biases and constants are places
    lookups: tuple[Lookup, ...]
    unknowns: Array  # their places


def slides(layout: Layout) -> list[np.ndarray]:
    """For each layer, the places in a point that hold the shift of each input's knots.

    They come after the network's own parameters.
    """
    counts = [layer.shape.inputs for layer in layout.network.layers]
    return np.split(layout.size + np.arange(sum(counts)), np.cumsum(counts)[:-1])


def _pieces(layer: Layer, intervals: int) -> np.ndarray:
    inputs, _, grid, degree = layer.shape
    live = splines.cached_polynomials(layer.knots.tobytes(), inputs, degree)
    spans = np.ptp(layer.knots, axis=1)[:, None] ** np.arange(degree + 1)[:, None, None, None]
    live = live.reshape(degree + 1, -1, inputs, grid) / spans
    pieces = np.full((inputs, math.ceil(intervals / _PAGE) * _PAGE, 1 + (degree + 1) ** 2), np.inf)
    pieces[:, :grid, 0] = layer.knots[:, :-1]
    pieces[:, :grid, 1:] = live.reshape(-1, inputs, grid).transpose(1, 2, 0)
    return pieces


def tables(layout: Layout, unknowns: int, intervals: int) -> Tables:
    """The tables of a host network, on the device, with room for this many `intervals` on an input."""
    layers, lookups, places = [], [], slides(layout)
    for layer, edges, parts, slide in zip(
        layout.network.layers, layout.edges, layout.parts, places, strict=True
    ):
        weights, bias, constants = (np.arange(part.start, part.stop, dtype=np.int32) for part in parts)
        first = np.zeros(layer.weight.shape[:2], np.int32)
        first[edges] = weights[:: layer.shape.features]
        pieces, base = _pieces(layer, intervals), layer.live_weight[..., -1]
        pages = pieces[..., 0].reshape(len(pieces), -1, _PAGE)
        lookups.append(Lookup(first, slide, pages, pieces, layer.mask, base if base.any() else None))
        bare = layer.replace(weight=layer.weight[..., :0], knots=layer.knots[:, :0], mask=None)
        layers.append(bare.replace(bias=bias, constants=constants.reshape(-1, 3)))
    after = places[-1][-1] + 1 + np.arange(unknowns)
    return jax.device_put(Tables(layout.network.replace(layers=tuple(layers)), tuple(lookups), after))


def _rows(table: Array, index: Array) -> Array:
    """`table[n, index[n]]` for each n."""
    rows = table.reshape(-1, table.shape[-1]).at[
        index + table.shape[1] * np.arange(len(table), dtype=np.int32)
    ]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _interval(pages: Array, z: Array) -> Array:
    page = (z[:, None] >= pages[:, 1:, 0]).sum(1, dtype=jnp.int32)
    return _PAGE * page + (z[:, None] >= _rows(pages, page)[:, 1:]).sum(1, dtype=jnp.int32)


def _basis(order: int, polynomials: Array, along: Array) -> Array:
    """This derivative of the live basis functions (in, degree + 1), a distance `along` their intervals."""
    value = jnp.zeros_like(polynomials[:, 0])
    for power in reversed(range(order, polynomials.shape[1])):
        value = value * along[:, None] + math.perm(power, order) * polynomials[:, power]
    return stored(value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _edges(order: int, weight: Array, polynomials: Array, along: Array) -> Array:
    """This derivative of every edge (sums, in), from its live coefficients (sums, in, degree + 1)."""
    return (weight * _basis(order, polynomials, along)).sum(-1)


@functools.partial(_edges.defjvp, symbolic_zeros=True)
def _edges_jvp(order: int, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """The derivative by the input is the spline's next derivative, computed once for all tangents.

    Plain autodiff would repeat that work for each direction of a Hessian.
    """
    (_, polynomials, along), (d_weight, _, d_along) = primals, tangents
    parts = []
    if not isinstance(d_weight, SymbolicZero):
        parts.append((d_weight * _basis(order, polynomials, along)).sum(-1))
    if not isinstance(d_along, SymbolicZero):
        parts.append(_edges(order + 1, *primals) * d_along)
    return _edges(order, *primals), functools.reduce(jnp.add, parts)


def _evaluator(vector: Array, lookup: Lookup) -> Callable[[Array, Array, Array, Settings], Array]:
    """The kernel that `Layer.sums` takes, from one input (in, 1) to the sums of its edges (sums, 1)."""
    slid = take(vector, lookup.slides)
    # Runs of neighbouring coefficients, so that the gradient is scattered a run at a time.
    runs = jax.lax.GatherDimensionNumbers(offset_dims=(2,), collapsed_slice_dims=(), start_index_map=(0,))

    def evaluate(_weight: Array, _knots: Array, z: Array, settings: Settings) -> Array:
        terms, shifted = settings.degree + 1, z[:, 0] - slid
        interval = _interval(lookup.pages, shifted)
        piece, starts = _rows(lookup.pieces, interval), (lookup.first + interval)[..., None]
        weight = jax.lax.gather(vector, starts, runs, (terms,), mode="promise_in_bounds")
        edges = _edges(0, weight, piece[:, 1:].reshape(-1, terms, terms), shifted - piece[:, 0])
        if lookup.mask is not None:
            edges *= lookup.mask
        if lookup.base is not None:
            edges += lookup.base * BASES[settings.base](z[:, 0])
        return edges.sum(1)[:, None]

    return evaluate


def function(vector: Array, tables: Tables) -> Callable[[Array], Array]:
    """The network with these parameters, from one point (in,) to (out,)."""
    network = tables.network
    evaluators = [_evaluator(vector, lookup) for lookup in tables.lookups]
    layers = [
        one.replace(bias=take(vector, one.bias), constants=take(vector, one.constants) if one.terms else None)
        for one in network.layers
    ]

    def u(x: Array) -> Array:
        nodes = network.enter(x[None])
        for layer, evaluate in zip(layers, evaluators, strict=True):
            nodes = layer.nodes(layer.sums(layer.standardize(nodes), evaluate))
        return network.leave(nodes)[0]

    return u
