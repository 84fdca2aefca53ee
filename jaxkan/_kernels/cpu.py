"""Chooses a layer's route and a network's chunk size on a CPU.

The costs are nanoseconds for a forward and backward pass, fitted to `benchmarks/`. Only their ratios matter.
"""

from collections.abc import Sequence

import jax

from jaxkan._arrays import Array
from jaxkan._kernels import routes
from jaxkan._kernels.local import MAX_SELECTED_GRID
from jaxkan._kernels.memory import even_chunks
from jaxkan._kernels.routes import DENSE, LOCAL, MIXED, Route
from jaxkan._kernels.settings import Settings, Shape

# The local route's extra kernels cost this much to launch, whatever the batch.
_LAUNCH = 30_000
# Scratch memory for a whole batch, and for one chunk.
# Past 32 MB the C allocator maps fresh pages on every call, which can triple the time.
_SCRATCH_BYTES = 30 << 20, 12 << 20


def evaluate(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output, by the route that is fastest on a CPU."""
    return routes.evaluate(weight, knots, x, settings, route(Shape.of(weight, settings), x.shape[1]))


def route(shape: Shape, batch: int) -> Route:
    """The fastest way to evaluate a layer on `batch` rows."""
    inputs, outputs, grid, degree = shape
    # A program that is exported for any batch size is planned for a middling one.
    batch = 1024 if jax.export.is_symbolic_dim(batch) else batch
    terms, values = (degree + 1) / 4, inputs * batch
    tables = _LAUNCH + inputs * grid * terms**2 * (10 + 14 * outputs)
    costs = {DENSE: values * shape.features * (0.9 + 0.025 * outputs)}
    if grid > MAX_SELECTED_GRID:
        costs[LOCAL] = tables + values * (8 + 8 * terms * outputs)
    elif outputs <= 4:
        costs[MIXED] = tables + values * (0.35 * shape.features + outputs * terms * (0.4 + 0.1 * grid))
    best = min(costs, key=costs.__getitem__)
    # On a fine grid the dense basis is nearly all zeros, and few rows do not pay for a table.
    if outputs <= 32 and grid >= 56 + 2 * outputs and (best == DENSE or batch <= grid * (1 + 2 * outputs)):
        return Route(True, best.local_weights, direct=True)
    return best


def _scratch(shapes: Sequence[Shape], batch: int) -> int:
    """The numbers that a forward and backward pass holds at once, for each row."""
    kept, passing = 0, 0
    for index, shape in enumerate(shapes):
        inputs, outputs, _, degree = shape
        way = route(shape, batch)
        kept += inputs * (4 + ((degree + 2) * outputs if way.local_weights else shape.features)) + 2 * outputs
        # A hidden layer's input has a gradient too.
        passing = max(
            passing, inputs * (2 * outputs if way.local_value else 2 * shape.features * (index > 0))
        )
    return kept + passing


def chunk_rows(shapes: Sequence[Shape], batch: int, itemsize: int) -> int:
    """How many rows go through the network at a time; `batch` itself if they all fit."""
    row = _scratch(shapes, batch) * itemsize
    weights = itemsize * sum(shape.inputs * shape.outputs * shape.features for shape in shapes)
    whole, budget = _SCRATCH_BYTES
    # Every chunk reads all the weights and adds to their gradient, which takes rows to pay for.
    rows = max(min(budget + 3 * weights, whole - 2 * weights) // row, 32)
    if 3 * weights > whole:
        rows = max(16 * weights // row, 256)
    if batch <= max(rows, whole // row):
        return batch
    return even_chunks(batch, rows)
