"""Chooses a layer's route and a network's chunk size from the shapes and the back end.

The CPU costs are nanoseconds for a forward and backward pass, fitted to `benchmarks/`. Only
their ratios matter. The accelerator rules are reasoned, not measured.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxkan._kernels import MAX_SELECTED_GRID, Route

DENSE, MIXED, LOCAL = Route(False, False), Route(True, False), Route(True, True)

# The local route's extra kernels cost this much to launch, whatever the batch.
_LAUNCH = 30_000
# Scratch memory for a whole batch, and for one chunk.
# Past 32 MB the C allocator maps fresh pages on every call, which can triple the time.
_CPU_BYTES = 30 << 20, 12 << 20
_ACCELERATOR_BYTES = 8 << 30, 4 << 30


class Shape(NamedTuple):
    inputs: int
    outputs: int
    grid: int
    degree: int

    @property
    def features(self) -> int:
        return self.grid + self.degree + 1


def backend() -> str:
    return jax.default_backend()


def route(shape: Shape, batch: int) -> Route:
    """The fastest way to evaluate a layer on `batch` rows."""
    inputs, outputs, grid, degree = shape
    if backend() != "cpu":
        # A TPU gathers slowly, and a GPU's matmul units make up for all but the finest grids.
        return LOCAL if backend() == "gpu" and grid > 64 + 16 * outputs else DENSE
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
    whole, budget = _CPU_BYTES if backend() == "cpu" else _ACCELERATOR_BYTES
    # Every chunk reads all the weights and adds to their gradient, which takes rows to pay for.
    rows = max(min(budget + 3 * weights, whole - 2 * weights) // row, 32)
    if 3 * weights > whole:
        rows = max(16 * weights // row, 256)
    if batch <= max(rows, whole // row):
        return batch
    fewest = -(-batch // rows)
    # Chunks that divide the batch need no padded copy of it.
    exact = (batch // n for n in range(fewest, min(3 * fewest // 2, fewest + 64) + 1) if batch % (8 * n) == 0)
    return next(exact, -(-batch // (16 * fewest)) * 16)
