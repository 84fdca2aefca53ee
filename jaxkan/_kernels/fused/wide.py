"""Kernels for wide layers, on Hopper's tensor cores.

Each step computes one feature of 64 inputs on 64 rows in registers, and multiplies it with a tile of up to
128 outputs. The tile for the next step is copied in meanwhile.

The tensor cores take bfloat16. For float32 accuracy a number is split into three bfloat16 parts, and the six
largest of the nine products are kept (Henry, Tang and Heinecke, "Leveraging the bfloat16 artificial
intelligence datatype for higher-precision computations", 2019). The cores round their sums toward zero, so
each step starts a new sum, and the steps are added outside them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkan._arrays import Array
from jaxkan._kernels.fused.common import (
    Place,
    Ref,
    Window,
    activation,
    divide,
    knot_table,
    launch,
    padded,
    share,
    slab_size,
    steps_of,
    tiles,
)
from jaxkan._kernels.settings import Settings, Shape

# The rows of a tensor-core instruction.
_TILE = 64
_MOST_OUTPUTS = 128
# The rows whose features are in registers at once, and so the numbers in a line of shared memory.
_PIECE = 32


def _part_count(settings: Settings) -> int:
    """Into how many bfloat16 parts a number is split. Two are more accurate than TF32 or float16."""
    if settings.dtype == "bfloat16":
        return 1
    return 2 if settings.dtype == "float16" or settings.precision in (None, "default", "high") else 3


def _output_tile(shape: Shape) -> int:
    return _TILE if shape.outputs <= _TILE else _MOST_OUTPUTS


def instructions(shape: Shape, settings: Settings) -> float:
    """About how many instructions' time a row costs in each pass."""
    # One B-spline alone and its splitting take 50. The tensor cores multiply 16 times as fast as the others.
    tile, products = _output_tile(shape), sum(range(_part_count(settings) + 1))
    values = tiles(shape.inputs, _TILE) * _TILE * shape.features
    return values * tiles(shape.outputs, tile) * (50 + tile * products / 16)


def _launch(*arguments: Any) -> Any:
    # The copy engine has no axis to spare for the members of a `vmap`, and each one fills the GPU anyway.
    return jax.custom_batching.sequential_vmap(launch(*arguments))


def _split(value: Array, count: int) -> list[Array]:
    """`count` arrays that add up to `value`, the largest first. All but the last are exact in bfloat16."""
    parts = []
    for _ in range(count - 1):
        # By a mask, since XLA may drop a conversion to bfloat16 and back.
        bits = jax.lax.bitcast_convert_type(value, jnp.int32) & np.int32(-1 << 16)
        parts.append(jax.lax.bitcast_convert_type(bits, jnp.float32))
        value = value - parts[-1]
    return [*parts, value]


def _product(left: Ref, right: Ref, transposed: bool = False) -> Array:
    """The float32 product of two split matrices in shared memory, with the right one `transposed` or not."""

    def multiply(total: Ref) -> Array:
        # The smallest products come first, where rounding the sum costs least.
        for rank in reversed(range(left.shape[0])):
            for n in range(rank + 1):
                part = right.at[rank - n]
                plgpu.wgmma(total, left.at[n], part.transpose((1, 0)) if transposed else part)
        return total[...]

    return pl.run_scoped(
        multiply, plgpu.ACC((left.shape[1], right.shape[1 if transposed else 2]), jnp.float32)
    )


def _shared(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    swizzled = plgpu.TilingTransform((8, _PIECE)), plgpu.SwizzleTransform(np.dtype(dtype).itemsize * _PIECE)
    return plgpu.SMEM(shape, dtype, transforms=swizzled)


def _span(index: Any, size: int = _TILE) -> Any:
    return pl.ds(index * size, size)


def _operand(array: Array, count: int) -> Array:
    """Split matrices, one below another: the copy engine takes only so many axes."""
    return jnp.stack(_split(array.reshape(-1, array.shape[-1]), count)).astype(jnp.bfloat16)


def _zeros(rows: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((rows, _TILE), jnp.float32), plgpu.Layout.WGMMA)


def _fill(array: Array) -> Array:
    """Whole tiles of inputs along the first axis, with zeros at the start of the last tile.

    The last tile of x can then be its last 64 inputs, so that x needs no padded copy. The inputs that it
    repeats meet zero weights, and equal knots that give no basis.
    """
    whole, gap = len(array) // _TILE * _TILE, jnp.zeros((-len(array) % _TILE, *array.shape[1:]), array.dtype)
    return jnp.concatenate([array[:whole], gap, array[whole:]])


def _unfill(array: Array, inputs: int) -> Array:
    """The inverse of `_fill`."""
    return jnp.concatenate([array[: inputs // _TILE * _TILE], array[len(array) - inputs % _TILE :]])


def _input(x: Array) -> Array:
    """x with at least a tile of inputs, and whole tiles of rows."""
    return padded(_fill(x) if len(x) < _TILE else x, 1, _TILE)


def _table(knots: Array, shape: Shape) -> Array:
    """The knot table, with the inputs last."""
    return _fill(knot_table(knots, shape.degree, shape.features - 1)).transpose(1, 2, 0)


def _weights(weight: Array, tile: int) -> Array:
    """The weights in whole tiles: (features, in, out)."""
    return padded(_fill(weight.transpose(1, 0, 2)), 1, tile, 1).transpose(2, 0, 1)


def _load(source: Ref, layout: Any) -> Array:
    """Straight from global memory into registers."""
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]


def _store_feature(
    parts: Ref, table: Ref, x: Ref, inputs: Any, rows: Any, f: Any, settings: Settings, order: int
) -> None:
    """Split feature f's derivative of this order, on a tile of inputs and of rows, into shared memory."""

    own = pl.ds(jnp.minimum(inputs * _TILE, x.shape[0] - _TILE), _TILE)

    def load(row: int, column: Any) -> Array:
        values = _load(table.at[row, column, _span(inputs)], plgpu.Layout.WGMMA.reduce(1))
        return jax.lax.broadcast_in_dim(values, (_TILE, _PIECE), (0,))

    def store(function: Callable[[Array], Array]) -> None:
        @pl.loop(0, _TILE // _PIECE)
        def _(piece: Any) -> None:
            z = _load(x.at[own, _span(rows * (_TILE // _PIECE) + piece, _PIECE)], plgpu.Layout.WGMMA)
            values = plgpu.layout_cast(function(z), plgpu.Layout.WGMMA)
            for n, part in enumerate(_split(values, parts.shape[0])):
                parts[n, :, _span(piece, _PIECE)] = part.astype(parts.dtype)

    jax.lax.cond(
        f < table.shape[1] - settings.degree - 1,
        lambda: store(lambda z: Window(load, table.shape[1], f, 1, settings.degree)(z, order)[0]),
        lambda: store(lambda z: activation(z, settings, order)),
    )
    plgpu.commit_smem()


def _stream(
    first: Any,
    last: Any,
    source: Callable[[Any], Ref],
    tile: Ref,
    arrived: Ref,
    step: Callable[..., Array],
    total: Array,
) -> Array:
    """`total` plus `step(n, wait)` for each n from `first` to before `last`.

    A step may read `tile` once it has called `wait`, and finds `source(n)` there.
    """

    def add(n: Any, total: Array) -> Array:
        plgpu.copy_gmem_to_smem(source(n), tile, arrived)
        return total + step(n, lambda: plgpu.barrier_wait(arrived))

    return jax.lax.fori_loop(first, last, add, total)


def value(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output."""
    shape, batch, count = Shape.of(weight, settings), x.shape[1], _part_count(settings)
    tile = _output_tile(shape)
    weight, x = _weights(weight, tile).mT, _input(x)
    grid = {"rows": x.shape[1] // _TILE, "outputs": weight.shape[1] // tile}
    steps = tiles(len(x), _TILE) * shape.features
    own = share(steps, grid["rows"] * grid["outputs"])

    def kan_wide_value(
        at: Place, weight: Ref, table: Ref, x: Ref, out: Ref, weights: Ref, features: Ref, arrived: Ref
    ) -> None:
        def source(n: Any) -> Ref:
            inputs, f = divide(n, shape.features)
            return weight.at[:, _span(f * grid["outputs"] + at["outputs"], tile), _span(inputs)]

        def step(n: Any, wait: Callable[[], None]) -> Array:
            inputs, f = divide(n, shape.features)
            _store_feature(features, table, x, inputs, at["rows"], f, settings, 0)
            wait()
            return _product(weights, features)

        total = _stream(*steps_of(at["steps"], own, steps), source, weights, arrived, step, _zeros(tile))
        out[at["steps"], _span(at["outputs"], tile), _span(at["rows"])] = total

    scratch = _shared(count, tile, _TILE), _shared(count, _TILE, _TILE), plgpu.Barrier()
    kernel = _launch(
        kan_wide_value,
        grid | {"steps": tiles(steps, own)},
        (tiles(steps, own), weight.shape[1], x.shape[1]),
        *scratch,
    )
    return kernel(_operand(weight, count), _table(knots, shape), x)[:, : shape.outputs, :batch].sum(0)


def input_gradient(weight: Array, knots: Array, x: Array, g: Array, settings: Settings) -> Array:
    """The gradient of x, given the gradient g of the sums."""
    shape, batch, count = Shape.of(weight, settings), x.shape[1], _part_count(settings)
    tile = _output_tile(shape)
    weight, x, g = (
        _weights(weight, tile),
        _input(x),
        padded(g, tile, _TILE),
    )

    def kan_wide_input_gradient(
        at: Place,
        weight: Ref,
        table: Ref,
        x: Ref,
        g: Ref,
        out: Ref,
        weights: Ref,
        cotangents: Ref,
        slopes: Ref,
        arrived: Ref,
    ) -> None:
        def step(f: Any, wait: Callable[[], None]) -> Array:
            _store_feature(slopes, table, x, at["inputs"], at["rows"], f, settings, 1)
            wait()
            return _product(weights, cotangents) * slopes[0]

        def add_outputs(o: Any, total: Array) -> Array:
            def source(f: Any) -> Ref:
                return weight.at[:, _span(f * grid["inputs"] + at["inputs"]), _span(o, tile)]

            plgpu.copy_gmem_to_smem(g.at[:, _span(o, tile), _span(at["rows"])], cotangents, arrived)
            plgpu.barrier_wait(arrived)
            return _stream(0, shape.features, source, weights, arrived, step, total)

        total = jax.lax.fori_loop(0, g.shape[1] // tile, add_outputs, _zeros(_TILE))
        out[_span(at["inputs"]), _span(at["rows"])] = total

    scratch = (
        _shared(count, _TILE, tile),
        _shared(count, tile, _TILE),
        _shared(1, _TILE, _TILE, dtype=jnp.float32),
        plgpu.Barrier(),
    )
    grid = {"rows": x.shape[1] // _TILE, "inputs": tiles(len(x), _TILE)}
    arrays = _operand(weight, count), _table(knots, shape), x, _operand(g, count)
    kernel = _launch(kan_wide_input_gradient, grid, (weight.shape[1], x.shape[1]), *scratch)
    return _unfill(kernel(*arrays), shape.inputs)[:, :batch]


def weight_gradient(weight: Array, knots: Array, x: Array, g: Array, settings: Settings) -> Array:
    """The gradient of the weights. Each block sums over a slab of rows, and XLA adds up the slabs."""
    shape, count = Shape.of(weight, settings), _part_count(settings)
    tile = _output_tile(shape)
    x, g = _input(x), padded(g, tile, _TILE)
    grid = {"features": shape.features, "inputs": tiles(len(x), _TILE), "outputs": len(g) // tile}
    steps = x.shape[1] // _TILE
    slab = slab_size(steps, math.prod(grid.values()))

    def kan_wide_weight_gradient(
        at: Place, table: Ref, x: Ref, g: Ref, out: Ref, cotangents: Ref, features: Ref, arrived: Ref
    ) -> None:
        def source(rows: Any) -> Ref:
            return g.at[:, _span(at["outputs"], tile), _span(rows)]

        def step(rows: Any, wait: Callable[[], None]) -> Array:
            _store_feature(features, table, x, at["inputs"], rows, at["features"], settings, 0)
            wait()
            return _product(cotangents, features, transposed=True)

        total = _stream(*steps_of(at["slabs"], slab, steps), source, cotangents, arrived, step, _zeros(tile))
        out[at["slabs"], at["features"], _span(at["outputs"], tile), _span(at["inputs"])] = total

    scratch = _shared(count, tile, _TILE), _shared(count, _TILE, _TILE), plgpu.Barrier()
    sizes = tiles(steps, slab), shape.features, len(g), grid["inputs"] * _TILE
    kernel = _launch(kan_wide_weight_gradient, {"slabs": sizes[0]} | grid, sizes, *scratch)
    sums = kernel(_table(knots, shape), x, _operand(g, count)).sum(0)
    return _unfill(sums[:, : shape.outputs].T, shape.inputs).transpose(1, 0, 2)
