"""Chooses a layer's route and a network's chunk size on a CPU.

The costs are nanoseconds on two cores, fitted to the times of single layers of random shapes. Only their
ratios matter.
"""

from collections.abc import Sequence

import jax

from jaxkan._arrays import Array, in_one_piece
from jaxkan._kernels import routes, sparse
from jaxkan._kernels.deferred import Target
from jaxkan._kernels.local import MAX_SELECTED_GRID
from jaxkan._kernels.memory import even_chunks, map_chunks
from jaxkan._kernels.routes import DENSE, LOCAL, MIXED, Route
from jaxkan._kernels.settings import Settings, Shape

# The extra kernels of any route but the dense one cost this much to launch, whatever the batch.
_LAUNCH = 30_000
# Scratch memory for a whole batch, and for one chunk.
# Past 32 MB the C allocator maps fresh pages on every call, which can triple the time.
_SCRATCH_BYTES = 30 << 20, 20 << 20


def evaluate(target: Target, weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output, by the route that is fastest on a CPU."""
    shape, batch = Shape.of(weight, settings), x.shape[1]
    if jax.export.is_symbolic_dim(batch):
        # A program that is exported for any batch size is planned for a middling one.
        return routes.evaluate(weight, knots, x, settings, route(shape, 1024))
    # The sparse route's loops serve one model on one device.
    may_be_sparse = target.first_order and target.members == 1 and not target.partitioned

    def at_once(x: Array) -> Array:
        if may_be_sparse and is_sparse(shape, x.shape[1], backward=target.pullbacks > 0):
            return sparse.evaluate(weight, knots, x, settings)
        return routes.evaluate(weight, knots, x, settings, route(shape, x.shape[1]))

    # A network has split a large batch already. But `vmap` can hide its size, and the network has counted on
    # the sparse route, which needs less memory than the others.
    if (rows := chunk_rows([shape], batch, x.dtype.itemsize, may_be_sparse)) < batch:
        return map_chunks(in_one_piece(at_once), x, rows, target.partitioned, axis=1)
    return at_once(x)


def route(shape: Shape, batch: int) -> Route:
    """The fastest of the routes that have derivatives of any order."""
    inputs, outputs, grid, degree = shape
    terms, values = (degree + 1) / 4, inputs * batch
    tables = _LAUNCH + inputs * grid * terms**2 * (10 + 14 * outputs)
    costs = {DENSE: values * shape.features * (0.9 + 0.025 * outputs)}
    if grid > MAX_SELECTED_GRID:
        costs[LOCAL] = tables + values * (8 + 8 * terms * outputs)
    elif outputs <= 4:
        costs[MIXED] = tables + values * (0.35 * shape.features + outputs * terms * (0.4 + 0.1 * grid))
    return min(costs, key=costs.__getitem__)


def is_sparse(shape: Shape, batch: int, backward: bool) -> bool:
    """Whether the sparse route is faster than `route`, in the forward or in the backward pass."""
    if route(shape, batch) == MIXED:
        return False
    inputs, outputs, _, degree = shape
    terms, width = (degree + 1) / 4, sparse.row_width(outputs)
    # Each cost is that of a value, for its basis and for its outputs, and that of moving a weight.
    if backward:
        dense_row, sparse_row = shape.features * (1.5 + 0.03 * outputs), terms * (35 + 0.5 * width)
    else:
        dense_row, sparse_row = shape.features * (0.7 + 0.016 * outputs), terms * (13 + 0.12 * width)
    transposing = 1.5 * shape.features * width
    return inputs * (batch * (dense_row - sparse_row) - transposing) > 2 * _LAUNCH


def _scratch(shapes: Sequence[Shape], batch: int, may_be_sparse: bool) -> int:
    """The numbers that a forward and backward pass holds at once, for each row."""
    kept, passing = 0, 0
    for index, shape in enumerate(shapes):
        inputs, outputs, _, degree = shape
        if may_be_sparse and is_sparse(shape, batch, backward=True):
            own, brief = degree + 1, inputs * (degree + 3) + 6 * sparse.row_width(outputs)
        else:
            way = route(shape, batch)
            own = (degree + 2) * outputs if way.local_weights else shape.features
            # A hidden layer's input has a gradient too.
            brief = inputs * (2 * outputs if way.local_value else 2 * shape.features * (index > 0))
        kept, passing = kept + inputs * (4 + own) + 2 * outputs, max(passing, brief)
    return kept + passing


def chunk_rows(shapes: Sequence[Shape], batch: int, itemsize: int, may_be_sparse: bool = True) -> int:
    """How many rows go through the network at a time; `batch` itself if they all fit."""
    row = _scratch(shapes, batch, may_be_sparse) * itemsize
    weights = itemsize * sum(shape.inputs * shape.outputs * shape.features for shape in shapes)
    whole, budget = _SCRATCH_BYTES
    # Every chunk reads all the weights and adds to their gradient, which takes rows to pay for.
    rows = max(min(budget + 3 * weights, whole - 2 * weights) // row, 32)
    if 3 * weights > whole:
        rows = max(16 * weights // row, 256)
    if batch <= max(rows, whole // row):
        return batch
    return even_chunks(batch, rows)
