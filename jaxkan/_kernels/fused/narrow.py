"""Kernels for narrow layers, on the ordinary arithmetic units.

A thread holds a few rows of one input in registers, and knots and weights are scalars. Neighbouring B-splines
are computed as a group, since they share most of the recursion.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkan._arrays import Array
from jaxkan._kernels.fused.common import (
    Place,
    Ref,
    Window,
    activation,
    even_tile,
    knot_table,
    launch,
    padded,
    share,
    slab_size,
    steps_of,
    tiles,
)
from jaxkan._kernels.settings import Settings, Shape

_THREADS = 128
# Four rows a thread, so that loading a weight costs less than using it.
_ROWS = 4 * _THREADS
# The gradient of the weights keeps a sum for each function and output, beside the knots, in 255 registers.
_MOST_FUNCTIONS, _MOST_OUTPUTS = 8, 12


class _Tiling(NamedTuple):
    functions: int  # B-splines in a group
    groups: int
    outputs: int  # in a tile
    output_tiles: int

    @classmethod
    def of(cls, shape: Shape) -> Self:
        count = shape.features - 1
        functions, outputs = even_tile(count, _MOST_FUNCTIONS), even_tile(shape.outputs, _MOST_OUTPUTS)
        return cls(functions, tiles(count, functions), outputs, tiles(shape.outputs, outputs))


def instructions(shape: Shape) -> float:
    """About how many instructions a row costs in each pass."""
    # A B-spline in a group takes 15. A product takes one, and half of one more to load the weight.
    return shape.inputs * shape.features * (15 * _Tiling.of(shape).output_tiles + 1.5 * shape.outputs)


def _tables(weight: Array, knots: Array, degree: int, tiling: _Tiling) -> tuple[Array, Array, Array]:
    """The splines' coefficients and the base activation's weights, in whole tiles, and the knot table."""
    coefficients = padded(weight[..., :-1], tiling.outputs, 1, tiling.functions)
    return (
        coefficients,
        padded(weight[..., -1], tiling.outputs, 1),
        knot_table(knots, degree, coefficients.shape[2]),
    )


def _window(table: Ref, i: Any, group: Any, tiling: _Tiling) -> Window:
    _, rows, columns = table.shape
    return Window(lambda *at: table[i, *at], columns, group * tiling.functions, tiling.functions, rows - 1)


def _cotangent(g: Ref, output: Any, rows: Any) -> Array:
    """An output's gradient. Outputs that only fill a tile repeat the last, and their weights are zero."""
    return g[jnp.minimum(output, g.shape[0] - 1), rows]


def _dot(left: Iterable[Array], right: Iterable[Array], start: Array = None) -> Array:
    products = list(map(operator.mul, left, right))
    return functools.reduce(operator.add, products if start is None else [start, *products])


def _zeros(rows: int) -> Array:
    """Zeros, laid out over the threads as a load from global memory lays out that many rows."""
    layout = plgpu.Layout.WG_STRIDED((rows,), vec_size=min(rows // _THREADS, 2))
    return plgpu.layout_cast(jnp.zeros(rows, jnp.float32), layout)


def value(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output."""
    shape, batch = Shape.of(weight, settings), x.shape[1]
    tiling, row_tiles = _Tiling.of(shape), tiles(batch, _ROWS)
    inputs = share(shape.inputs, row_tiles * tiling.output_tiles)

    def kan_narrow_value(at: Place, coefficients: Ref, linear: Ref, table: Ref, x: Ref, out: Ref) -> None:
        rows = pl.ds(at["rows"] * _ROWS, _ROWS)
        outputs = [at["outputs"] * tiling.outputs + o for o in range(tiling.outputs)]

        def add_input(i: Any, sums: list[Array]) -> list[Array]:
            z = x[i, rows]

            def add_group(group: Any, sums: list[Array]) -> list[Array]:
                values = _window(table, i, group, tiling)(z, 0)
                numbers = [group * tiling.functions + f for f in range(tiling.functions)]
                return [
                    _dot(values, (coefficients[o, i, f] for f in numbers), total)
                    for o, total in zip(outputs, sums, strict=True)
                ]

            activated = activation(z, settings, 0)
            sums = [total + activated * linear[o, i] for o, total in zip(outputs, sums, strict=True)]
            return jax.lax.fori_loop(0, tiling.groups, add_group, sums)

        sums = jax.lax.fori_loop(
            *steps_of(at["inputs"], inputs, shape.inputs), add_input, [_zeros(_ROWS)] * tiling.outputs
        )
        for o, total in zip(outputs, sums, strict=True):
            out[at["inputs"], o, rows] = total

    grid = {"rows": row_tiles, "inputs": tiles(shape.inputs, inputs), "outputs": tiling.output_tiles}
    sizes = grid["inputs"], tiling.output_tiles * tiling.outputs, row_tiles * _ROWS
    parts = launch(kan_narrow_value, grid, sizes)(
        *_tables(weight, knots, shape.degree, tiling), padded(x, 1, _ROWS)
    )
    return parts[:, : shape.outputs, :batch].sum(0)


def input_gradient(weight: Array, knots: Array, x: Array, g: Array, settings: Settings) -> Array:
    """The gradient of x, given the gradient g of the sums."""
    shape, batch = Shape.of(weight, settings), x.shape[1]
    tiling, row_tiles = _Tiling.of(shape), tiles(batch, _ROWS)
    inputs = share(shape.inputs, row_tiles)

    def kan_narrow_input_gradient(
        at: Place, coefficients: Ref, linear: Ref, table: Ref, x: Ref, g: Ref, out: Ref
    ) -> None:
        rows = pl.ds(at["rows"] * _ROWS, _ROWS)

        def through(slopes: list[Array], weights: Any, total: Array) -> Array:
            """Add each output's g times its edge's slope, whose `weights(o)` go with `slopes`."""

            def add_outputs(tile: Any, total: Array) -> Array:
                outputs = [tile * tiling.outputs + o for o in range(tiling.outputs)]
                return _dot(
                    (_cotangent(g, o, rows) for o in outputs),
                    (_dot(slopes, weights(o)) for o in outputs),
                    total,
                )

            return jax.lax.fori_loop(0, tiling.output_tiles, add_outputs, total)

        @pl.loop(*steps_of(at["inputs"], inputs, shape.inputs))
        def _(i: Any) -> None:
            z = x[i, rows]

            def add_group(group: Any, total: Array) -> Array:
                numbers = [group * tiling.functions + f for f in range(tiling.functions)]
                slopes = _window(table, i, group, tiling)(z, 1)
                return through(slopes, lambda o: (coefficients[o, i, f] for f in numbers), total)

            total = through([activation(z, settings, 1)], lambda o: [linear[o, i]], _zeros(_ROWS))
            out[i, rows] = jax.lax.fori_loop(0, tiling.groups, add_group, total)

    x, g = padded(x, 1, _ROWS), padded(g, 1, _ROWS)
    kernel = launch(
        kan_narrow_input_gradient, {"rows": row_tiles, "inputs": tiles(shape.inputs, inputs)}, x.shape
    )
    return kernel(*_tables(weight, knots, shape.degree, tiling), x, g)[:, :batch]


def weight_gradient(weight: Array, knots: Array, x: Array, g: Array, settings: Settings) -> Array:
    """The gradient of the weights. Each block sums over a slab of rows, and XLA adds up the slabs."""
    shape = Shape.of(weight, settings)
    tiling = _Tiling.of(shape)
    x, g = padded(x, 1, _ROWS), padded(g, 1, _ROWS)
    steps, pieces = x.shape[1] // _THREADS, shape.inputs * tiling.groups * tiling.output_tiles
    slab = slab_size(steps, pieces)

    def kan_narrow_weight_gradient(at: Place, table: Ref, x: Ref, g: Ref, out: Ref) -> None:
        i, outputs = at["inputs"], [at["outputs"] * tiling.outputs + o for o in range(tiling.outputs)]
        window = _window(table, i, at["groups"], tiling)

        def load(step: Any) -> list[Array]:
            rows = pl.ds(jnp.minimum(step, steps - 1) * _THREADS, _THREADS)
            return [x[i, rows], *(_cotangent(g, o, rows) for o in outputs)]

        def add_rows(step: Any, carry: tuple[list[Array], list[list[Array]]]) -> Any:
            # The next rows are loaded first, so that they arrive while these are in use.
            ahead, ((z, *cotangents), sums) = load(step + 1), carry
            features = [*window(z, 0), activation(z, settings, 0)]
            return ahead, [
                [total + feature * cotangent for total, feature in zip(row, features, strict=True)]
                for row, cotangent in zip(sums, cotangents, strict=True)
            ]

        first, last = steps_of(at["slabs"], slab, steps)
        zeros = [[_zeros(_THREADS)] * (tiling.functions + 1)] * tiling.outputs
        _, sums = jax.lax.fori_loop(first, last, add_rows, (load(first), zeros))
        for o, row in zip(outputs, sums, strict=True):
            for f, total in enumerate(row):
                out[at["slabs"], o, i, at["groups"], f] = total.sum()

    grid = {
        "slabs": tiles(steps, slab),
        "inputs": shape.inputs,
        "groups": tiling.groups,
        "outputs": tiling.output_tiles,
    }
    sizes = (
        grid["slabs"],
        tiling.output_tiles * tiling.outputs,
        shape.inputs,
        tiling.groups,
        tiling.functions + 1,
    )
    table = knot_table(knots, shape.degree, tiling.groups * tiling.functions)
    sums = launch(kan_narrow_weight_gradient, grid, sizes)(table, x, g).sum(0)[: shape.outputs]
    coefficients = sums[..., :-1].reshape(shape.outputs, shape.inputs, -1)[..., : shape.features - 1]
    return jnp.concatenate([coefficients, sums[:, :, 0, -1:]], axis=-1)
