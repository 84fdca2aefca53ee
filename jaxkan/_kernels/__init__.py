"""Two ways to evaluate a layer's splines, and their derivatives.

The dense way builds every basis function and contracts them in one matmul. The local way looks up
the one polynomial, or the few coefficients, live on each edge. `weight` is (out, in, grid + degree + 1),
with the base activation's weight last, and `x` is (in, batch).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxkan._arrays import Array, namespace, stored, take, usual_promotion
from jaxkan._model import splines
from jaxkan._model.functions import BASES

# Up to this many intervals, comparing with every knot is faster than a search and a gather.
MAX_SELECTED_GRID = 16
# The name of values that a chunk keeps for its backward pass.
KEPT = "jaxkan_kept"

# JAX would hoist a select's constant operands out of the loop over chunks, at their full broadcast size.
_in_one_piece = functools.partial(jax.checkpoint, prevent_cse=False)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a layer computes apart from its arrays."""

    degree: int = 3
    base: str = "silu"
    dtype: str | None = None
    precision: str | None = "highest"

    @classmethod
    def of(cls, degree: int, base: str, dtype: Any, precision: Any) -> "Settings":
        """From the constructor's arguments, as the plain values that a model file can hold."""
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating type such as jnp.bfloat16, but is {dtype!r}.")
        dtype = None if dtype is None else jnp.dtype(dtype).name
        try:
            precision = None if precision is None else jax.lax.Precision(precision).name.lower()
        except ValueError:
            raise ValueError(
                f"precision must be one jax.lax.Precision or its name, but is {precision!r}: "
                "for bfloat16 operands pass dtype=."
            ) from None
        return cls(int(degree), base, dtype, precision)


@dataclasses.dataclass(frozen=True)
class Route:
    """Which parts take the local way: the value with its slope, and the gradient of the weights."""

    local_value: bool = False
    local_weights: bool = False
    direct: bool = False  # The local value comes from the live coefficients, with no table of polynomials.


def features(x: Array, knots: Array, settings: Settings) -> Array:
    """All that an edge is linear in: its input's basis, then the base activation. (in, F, batch)."""
    if namespace(x, knots) is np:
        return host_features(x, knots, settings)[0]
    return _device_features(x, knots, settings, 0)


def _base(x: Array, settings: Settings, order: int) -> Array:
    """The base activation's derivative of this order."""

    def derivative(x: Array, order: int) -> Array:
        if not order:
            return BASES[settings.base](x)
        return jax.jvp(lambda x: derivative(x, order - 1), (x,), (jnp.ones_like(x),))[1]

    return stored(derivative(x, order))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@functools.partial(_in_one_piece, static_argnums=(2, 3))
def _device_features(x: Array, knots: Array, settings: Settings, order: int) -> Array:
    rows = splines.basis(x, knots, settings.degree, order)
    # A select stays within the kernel that builds the rows; a concatenation would copy them.
    is_last = np.arange(rows.shape[1])[:, None] == rows.shape[1] - 1
    return jnp.where(is_last, _base(x, settings, order)[:, None], rows)


def _along(slopes: Array, tangent: Array) -> Array:
    """(in, F, batch) times (in, batch)."""
    if tangent.shape[1] == 1:
        # One row is what `vmap` shows. The transpose is a sum, which XLA runs slowly before an axis of 1.
        return (slopes[..., 0] * tangent)[..., None]
    return slopes * tangent[:, None]


@_device_features.defjvp
@usual_promotion()
def _device_features_jvp(settings: Settings, order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    slopes = _device_features(*primals, settings, order + 1)
    return _device_features(*primals, settings, order), _along(slopes, tangents[0])


def host_features(x: Array, knots: Array, settings: Settings, slopes: bool = False) -> list[np.ndarray]:
    """`features` in NumPy, and their derivatives if asked."""
    results, base = splines.host_basis(x, knots, settings.degree, slopes), BASES[settings.base]
    for rows, last in zip(results, (base.__call__, base.slope), strict=False):
        rows[:, -1] = last(x)
    return results


def contract(weight: Array, rows: Array, settings: Settings) -> Array:
    """(out, in, F) with (in, F, batch), to (out, batch)."""
    weight, rows = weight.reshape(len(weight), -1), rows.reshape(-1, rows.shape[-1])
    if namespace(weight, rows) is np:
        return weight @ rows
    dtype = settings.dtype or rows.dtype
    return jnp.matmul(
        weight.astype(dtype),
        rows.astype(dtype),
        precision=settings.precision,
        preferred_element_type=rows.dtype,
    )


def _interval(x: Array, knots: Array) -> Array:
    """The interval that holds each x, counting the outside with the nearest."""
    inputs, grid = knots.shape[0], knots.shape[1] - 1
    if grid <= 2 * MAX_SELECTED_GRID:
        start = jnp.zeros(x.shape, jnp.int32)
        return functools.reduce(lambda at, g: jnp.where(x >= knots[:, g, None], g, at), range(1, grid), start)
    first = np.arange(inputs, dtype=np.int32)[:, None] * (grid + 1)

    def halve(at: Array, step: Array) -> tuple[Array, None]:
        ahead = jnp.minimum(at + step, grid - 1)
        return jnp.where(x >= take(knots.ravel(), first + ahead), ahead, at), None

    steps = 2 ** np.arange((grid - 1).bit_length(), dtype=np.int32)[::-1]
    return jax.lax.scan(halve, jnp.zeros_like(x, jnp.int32), steps)[0]


def _look_up(tables: Array, x: Array, knots: Array, interval: Array) -> list[Array]:
    """Each of `tables`, (..., in, grid), at the interval of each x: (..., in, batch)."""
    grid = tables.shape[-1]
    if grid > MAX_SELECTED_GRID:
        first = grid * np.arange(len(x), dtype=np.int32)[:, None]
        return list(take(tables.reshape(*tables.shape[:-2], -1), first + interval))
    return _select(tables, x, knots)


@_in_one_piece
def _select(tables: Array, x: Array, knots: Array) -> list[Array]:
    values = [table[..., :1] for table in tables]
    for g in range(1, tables.shape[-1]):
        past = x >= knots[:, g, None]
        values = [jnp.where(past, tables[n, ..., g, None], value) for n, value in enumerate(values)]
    return values


class _Place(NamedTuple):
    """Where each x lies. Distances are in units of the range of the knots."""

    interval: Array
    along: Array
    outside: Array
    unit: Array


def _locate(x: Array, knots: Array) -> _Place:
    interval = checkpoint_name(_interval(x, knots), KEPT)
    unit = 1 / (knots[:, -1:] - knots[:, :1])
    inside = splines.clamp(x, knots)
    along = stored((inside - _look_up(knots[None, :, :-1], x, knots, interval)[0]) * unit)
    return _Place(interval, along, (x - inside) * unit, unit)


def _table_edges(
    weight: Array, knots: Array, x: Array, place: _Place, settings: Settings
) -> tuple[Array, Array]:
    """The value and the slope of every edge: (out, in, batch) each."""
    table = stored(splines.polynomials(weight[..., :-1], knots, settings.degree))
    value, slope = splines.horner(_look_up(table, x, knots, place.interval), place.along)
    base, base_slope = _base(x, settings, 0), _base(x, settings, 1)
    value = value + place.outside * slope + weight[..., -1:] * base
    return value, slope * place.unit + weight[..., -1:] * base_slope


def _direct_edges(
    weight: Array, knots: Array, x: Array, place: _Place, settings: Settings
) -> tuple[Array, Array]:
    """The same for so few rows that a table would cost more than it saves."""
    outputs, inputs, count = weight.shape
    first = place.interval + count * np.arange(outputs * inputs, dtype=np.int32).reshape(outputs, inputs, 1)
    live = [take(weight.ravel(), first + n) for n in range(settings.degree + 1)]

    def edges(order: int) -> Array:
        rows = stored(splines.basis(x, knots, settings.degree, order, place.interval))
        return sum((w * rows[:, n] for n, w in enumerate(live)), weight[..., -1:] * _base(x, settings, order))

    return edges(0), edges(1)


_LOCAL_EDGES = {False: _table_edges, True: _direct_edges}


def _sum_inputs(edges: Array) -> Array:
    # As a matmul. XLA's CPU reduction would absorb the kernel before it, and run it slowly.
    ones = jnp.repeat(jnp.eye(len(edges), dtype=edges.dtype), edges.shape[1], axis=1)
    return contract(ones, edges, Settings())


def _local_weight_tangent(tangent: Array, knots: Array, x: Array, place: _Place, settings: Settings) -> Array:
    """The layer with `tangent` as weights, by one gathered row per input: its transpose is one scatter."""
    degree = settings.degree
    along, outside = place.along[..., None, None], place.outside[..., None, None]
    power = np.arange(degree + 1)[:, None]
    powers = jnp.where(power > 0, along + power.astype(x.dtype) * outside, 1)
    for p in range(1, degree):
        powers = powers * jnp.where(power > p, along, 1)
    table = splines.polynomials(tangent[..., :-1], knots, degree).transpose(2, 3, 0, 1)
    first = np.arange(len(x), dtype=np.int32)[:, None] * table.shape[1]
    rows = table.reshape(-1, (degree + 1) * len(tangent)).at[first + place.interval]
    rows = rows.get(mode="promise_in_bounds", wrap_negative_indices=False).reshape(*x.shape, degree + 1, -1)
    return (rows * powers).sum((0, 2)).T + contract(tangent[..., -1], _base(x, settings, 0), settings)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def evaluate(weight: Array, knots: Array, x: Array, settings: Settings, route: Route) -> Array:
    """The sum of the edges into each output: (out, batch). Knots count as constants."""
    if route.local_value:
        return _sum_inputs(_LOCAL_EDGES[route.direct](weight, knots, x, _locate(x, knots), settings)[0])
    return contract(weight, features(x, knots, settings), settings)


@usual_promotion()
def _evaluate_jvp(settings: Settings, route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A rule for forward mode, which JAX transposes, so that both modes work to any order.
    weight, knots, x = primals
    d_weight, _, d_x = tangents
    knots = jax.lax.stop_gradient(knots)
    if route.local_value:
        place = _locate(x, knots)
        # Rows enough to pay for the scatter also pay for a table, which gives the slope almost free.
        direct = route.direct and not route.local_weights
        edges, slopes = _LOCAL_EDGES[direct](weight, knots, x, place, settings)
        value = _sum_inputs(edges)
    else:
        value = evaluate(weight, knots, x, settings, route)
    parts = []
    if not isinstance(d_weight, SymbolicZero):
        if route.local_weights:
            parts.append(_local_weight_tangent(d_weight, knots, x, place, settings))
        else:
            parts.append(contract(d_weight, features(x, knots, settings), settings))
    if not isinstance(d_x, SymbolicZero):
        if route.local_value:
            parts.append((slopes * jnp.stack([d_x] * len(slopes))).sum(1))
        else:
            parts.append(contract(weight, _along(_device_features(x, knots, settings, 1), d_x), settings))
    return value, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(value)


evaluate.defjvp(_evaluate_jvp, symbolic_zeros=True)
