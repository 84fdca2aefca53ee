"""The compiled residuals and their Jacobian.

A residual with second derivatives takes seconds to compile, and `solve` passes through many grids.
So the programs take all parameters as one vector of a fixed length, and look splines up in tables of
a fixed length: one compilation serves every grid. A lookup also reads only the `degree + 1`
coefficients that are live on an edge.

Here the end pieces of a spline continue as polynomials. On a model's tangent lines the second
derivative would jump to 0 whenever a hidden value crossed an end knot, and such a step would fail.
`knots.cover` then moves the end knots outwards, which makes the model that same function.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, stored, take
from jaxkan._equations.conditions import Checked
from jaxkan._kernels import Settings
from jaxkan._model import splines
from jaxkan._model.functions import BASES
from jaxkan._model.network import Layer, Network
from jaxkan._problems.problem import Layout

# The points of one call. Its Jacobian then stays in the cache.
_CHUNK = 512


class Wave(NamedTuple):
    """`amplitude * cos(frequency . x + phase)`, added to u to see how strongly a residual responds."""

    amplitude: Array  # (out,)
    frequency: Array  # (in,)
    phase: Array


class Tables(NamedTuple):
    """A network whose arrays say where in a point each parameter is, and so do not grow with the grid.

    A layer's `weight` is (sums, in, 4): the places of an edge's first coefficient, of its base weight and
    of its input's slide, then 1 if it is in use. Its `knots` are (in, intervals, 1 + (degree + 1)^2):
    an interval's left knot, then its live basis functions as polynomials in the distance from that knot.
    """

    network: Network
    unknowns: Array  # their places


def slides(layout: Layout) -> list[np.ndarray]:
    """For each layer, the places in a point, after the network's own, of how far its knots have slid."""
    counts = [layer.shape.inputs for layer in layout.network.layers]
    return np.split(layout.size + np.arange(sum(counts)), np.cumsum(counts)[:-1])


def _pieces(layer: Layer, intervals: int) -> np.ndarray:
    inputs, _, grid, degree = layer.shape
    live = splines._live_polynomials(layer.knots.tobytes(), inputs, degree).reshape(
        degree + 1, -1, inputs, grid
    )
    live = live / np.ptp(layer.knots, axis=1)[:, None] ** np.arange(degree + 1)[:, None, None, None]
    pieces = np.full((inputs, intervals, 1 + (degree + 1) ** 2), np.inf)
    pieces[:, :grid, 0], pieces[:, :grid, 1:] = (
        layer.knots[:, :-1],
        live.reshape(-1, inputs, grid).transpose(1, 2, 0),
    )
    return pieces


def _sums(point: Array, places: Array, pieces: Array, z: Array, settings: Settings) -> Array:
    """A layer's splines on one input (in, 1), from its entries in `Tables`."""
    (inputs, intervals, _), terms = pieces.shape, settings.degree + 1
    slid = z[:, 0] - take(point, places[0, :, 2])
    interval = (slid[:, None] >= stored(pieces[:, 1:, 0])).sum(1, dtype=jnp.int32)
    rows = pieces.reshape(inputs * intervals, -1).at[interval + intervals * np.arange(inputs, dtype=np.int32)]
    piece = rows.get(mode="promise_in_bounds", wrap_negative_indices=False)
    powers = [piece[:, 1 + n * terms : 1 + (n + 1) * terms] for n in range(terms)]
    basis = splines.horner(powers, (slid - piece[:, 0])[:, None])[0]
    at = (places[..., 0] + interval)[..., None] + np.arange(terms, dtype=np.int32)
    weight = take(point, jnp.concatenate([at, places[..., 1:2]], axis=-1)) * places[..., 3:]
    features = jnp.concatenate([basis, BASES[settings.base](z)], axis=-1)
    return (weight.reshape(len(weight), -1) @ features.ravel())[:, None]


def _residual(condition: Checked, point: Array, tables: Tables, wave: Wave | None, p: Array) -> Array:
    layers = tuple(
        layer.replace(bias=point[layer.bias], constants=point[layer.constants] if layer.terms else None)
        for layer in tables.network.layers
    )

    def u(x: Array) -> Array:
        value = tables.network.replace(layers=layers).trace(x[None], functools.partial(_sums, point))[0][0]
        return value if wave is None else value + wave.amplitude * jnp.cos(wave.frequency @ x + wave.phase)

    return condition.residual(u, p, point[tables.unknowns])


def _chunks(points: np.ndarray, size: int, rows: Any = slice(None)) -> Iterator[np.ndarray]:
    """These rows of the points in chunks of one shape, with copies of the last row to fill the last."""
    size, points = min(len(points), size), points[rows]
    for at in range(0, len(points), size):
        yield points[np.minimum(np.arange(at, at + size), len(points) - 1)]


class Programs:
    """The conditions, compiled for networks of one structure with up to `length` entries in a point."""

    def __init__(self, conditions: Sequence[Checked], length: int, intervals: int) -> None:
        self.conditions, self._length, self._intervals = conditions, length, intervals
        functions = [functools.partial(_residual, condition) for condition in conditions]
        self._values = [jax.jit(jax.vmap(f, (None, None, None, 0))) for f in functions]
        self._jacobians = [jax.jit(jax.vmap(jax.jacrev(f), (None, None, None, 0))) for f in functions]

    def tables(self, layout: Layout, unknowns: int) -> Tables:
        layers, places = [], slides(layout)
        for layer, edges, parts, slide in zip(
            layout.network.layers, layout.edges, layout.parts, places, strict=True
        ):
            weights, bias, constants = (np.arange(part.start, part.stop, dtype=np.int32) for part in parts)
            where = np.zeros((*layer.weight.shape[:2], 4), np.int32)
            where[edges[0], edges[1], :2] = weights.reshape(-1, layer.shape.features)[:, [0, -1]]
            where[..., 2], where[..., 3] = slide, layer.splines
            knots, constants = _pieces(layer, self._intervals), constants.reshape(-1, 3)
            layers.append(layer.replace(weight=where, bias=bias, knots=knots, mask=None, constants=constants))
        after = places[-1][-1] + 1 + np.arange(unknowns)
        return jax.device_put(Tables(layout.network.replace(layers=tuple(layers)), after))

    def _padded(self, point: np.ndarray) -> Array:
        return jax.device_put(np.pad(point, (0, self._length - len(point))))

    def residuals(
        self, point: np.ndarray, tables: Tables, rows: Sequence[np.ndarray], wave: Wave | None = None
    ) -> list[np.ndarray]:
        """Each condition's residual less its values, on its `rows`: (rows, k)."""
        network, found = tables.network, []
        wave = wave or Wave(np.zeros(network.out_features), np.zeros(network.in_features), np.zeros(()))
        arguments = self._padded(point), tables, jax.device_put(wave)
        for program, condition, some in zip(self._values, self.conditions, rows, strict=True):
            results = np.concatenate(
                [program(*arguments, p) for p in _chunks(condition.points, _CHUNK, some)]
            )
            found.append(results[: len(some)] - condition.values[some])
        return found

    def jacobian(
        self, point: np.ndarray, tables: Tables, rows: Sequence[np.ndarray], scale: np.ndarray
    ) -> Array:
        """The derivatives of all those residuals in a column, each times its `scale`: (residuals, point)."""
        padded, size, at = self._padded(point), len(point), 0
        # On a CPU the matrix goes to NumPy, whose product with its own transpose is three times as fast.
        on_host = next(iter(padded.devices())).platform == "cpu"
        matrix, parts = np.empty((len(scale) * on_host, size)), []
        for program, condition, some in zip(self._jacobians, self.conditions, rows, strict=True):
            end = at + condition.values[some].size
            for points in _chunks(condition.points, _CHUNK, some):
                chunk = program(padded, tables, None, points)
                part = (np.asarray(chunk) if on_host else chunk).reshape(-1, self._length)[: end - at, :size]
                here = slice(at, at := at + len(part))
                if on_host:
                    np.multiply(part, scale[here, None], out=matrix[here])
                else:
                    parts.append(part * scale[here, None])
        return matrix if on_host else jnp.concatenate(parts)


def visited(conditions: Sequence[Checked], network: Network, unknowns: np.ndarray) -> np.ndarray:
    """The distinct points (n, in) at which the residuals call u. They need not be a condition's own."""
    seen = [np.empty((0, network.in_features))]

    def note(bits: Array) -> np.ndarray:
        seen.append(np.array(bits).reshape(-1, 2).view(np.float64).reshape(-1, network.in_features))
        return np.zeros(bits.shape[:-2], np.float32)

    def u(x: Array) -> Array:
        # As bits, since the thread that runs a callback may have x64 off.
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32)
        zero = jax.pure_callback(note, jax.ShapeDtypeStruct((), np.float32), bits, vmap_method="expand_dims")
        # Every derivative of this needs the callback's result, so that XLA cannot drop the call.
        return jnp.full(network.out_features, jnp.exp(zero * x.sum()))

    for condition in conditions:
        before = len(seen)
        program = jax.jit(jax.vmap(functools.partial(condition.residual, u), (0, None)))
        jax.block_until_ready(program(condition.points[:1], unknowns))
        # On a single core, a callback that is handed more than 100 kB waits for itself.
        size = max(50_000 // max((noted.nbytes for noted in seen[before:]), default=1), 1)
        for chunk in _chunks(condition.points, size):
            jax.block_until_ready(program(chunk, unknowns))
        if len(seen) == before and not len(unknowns):
            raise ValueError(f"The residual of {condition.name} does not depend on u: call u(p) in it.")
    points = np.concatenate(seen)
    if not len(points := points[np.isfinite(points).all(1)]):
        raise ValueError("No residual depends on u at a finite point: call u(p) in at least one.")
    return np.unique(points, axis=0)
