"""A CPU's sparse route: each input reads only the `degree + 1` rows of weights that are live at its x.

A row holds one basis function's weights for all outputs. So the work is vectorised over the outputs, and does
not grow with the grid. The route can be differentiated once, in reverse mode.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, stored, take
from jaxkan._kernels import local
from jaxkan._kernels.dense import base, contract
from jaxkan._kernels.scatter import SCALAR_WIDTH, add_outer_products
from jaxkan._kernels.settings import Settings
from jaxkan._model import splines

# The table of the basis's polynomials halves the cost of a value. It takes this many rows for each interval
# to pay for building it.
_ROWS_FOR_TABLE = 3


def row_width(outputs: int) -> int:
    """The length that rows are padded to, so that LLVM vectorises the loop over one.

    That takes whole vectors of 8, and at least two of them.
    """
    return outputs if outputs <= SCALAR_WIDTH else max(-(-outputs // 8) * 8, 16)


class _Live(NamedTuple):
    """The features that are nonzero at each x, or their slopes."""

    first: Array  # (in, batch): the number of the first live row
    functions: Array  # (in, batch, degree + 1)
    activation: Array  # (in, batch)


def _take_rows(table: Array, at: Array) -> Array:
    # XLA clamps an unsigned index with one instruction, and a signed one with several.
    return table.at[at.astype(np.uint32)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _live(knots: Array, x: Array, settings: Settings, order: int) -> _Live:
    """The live features if `order` is 0, and their slopes if it is 1."""
    (inputs, batch), grid, degree = x.shape, knots.shape[1] - 1, settings.degree
    interval = local.search(x, knots)
    each = np.arange(inputs, dtype=np.int32)[:, None]
    if batch < _ROWS_FOR_TABLE * grid:
        functions = splines.basis(x, knots, degree, order, interval).transpose(0, 2, 1)
    else:
        unit = 1 / (knots[:, -1:] - knots[:, :1])
        inside = splines.clamp(x, knots[:, :1], knots[:, -1:])
        along = stored((inside - take(knots.ravel(), interval + each * (grid + 1))) * unit)
        tables = stored(splines.live_polynomials(knots, degree).transpose(0, 2, 1))
        terms = [_take_rows(table, interval + each * grid) for table in tables]
        value, slope = splines.horner(terms, along[..., None])
        functions = slope * unit[..., None] if order else value + ((x - inside) * unit)[..., None] * slope
    first = (interval + each * (grid + degree + 1)).astype(np.uint32)
    return _Live(first, functions, base(x, settings, order))


def _padded(matrix: Array) -> Array:
    """The matrix (n, out) with zeros added up to `row_width`."""
    return jnp.pad(matrix, ((0, 0), (0, row_width(matrix.shape[1]) - matrix.shape[1])))


def _rows(weight: Array) -> tuple[Array, Array]:
    """All rows (in * features, width), and the base activation's rows alone (in, width)."""
    rows = _padded(weight.reshape(len(weight), -1).T)
    return rows, rows.reshape(weight.shape[1], weight.shape[2], -1)[:, -1]


def _edges(rows: Array, live: _Live, base_row: Array) -> Array:
    """The edges out of one input: (batch, width). XLA makes this one kernel."""
    total = live.activation[:, None] * base_row
    for n, function in enumerate(live.functions.T):
        total += function[:, None] * _take_rows(rows, live.first + n)
    return total


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def evaluate(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output: (out, batch)."""
    rows, base_rows = _rows(weight)
    # The inputs take turns. Given one sum over all of them, XLA would not vectorise over the outputs.
    total, _ = jax.lax.scan(
        lambda total, one: (total + _edges(rows, *one), None),
        jnp.zeros_like(x, shape=(x.shape[1], rows.shape[1])),
        (_live(knots, x, settings, 0), base_rows),
    )
    return total[:, : len(weight)].T


def _backward(settings: Settings, saved: tuple[Array, ...], g: Array) -> tuple[Array, None, Array]:
    weight, knots, x = saved
    outputs, inputs, features = weight.shape
    (rows, base_rows), g = _rows(weight), _padded(g.T)
    live = _live(knots, x, settings, 0)
    d_rows = add_outer_products(len(rows), live.first, live.functions, g).reshape(inputs, features, -1)
    is_base = np.arange(features)[:, None] == features - 1
    d_rows = jnp.where(is_base, contract(live.activation, g, settings)[:, None], d_rows)
    # The sum over the outputs is a matmul, since a reduction would absorb the gathers and run them slowly.
    ones = jnp.ones_like(g[0])
    d_x = jax.lax.map(lambda one: (_edges(rows, *one) * g) @ ones, (_live(knots, x, settings, 1), base_rows))
    return d_rows[..., :outputs].transpose(2, 0, 1), None, d_x


evaluate.defvjp(lambda *args: (evaluate(*args), args[:3]), _backward)
