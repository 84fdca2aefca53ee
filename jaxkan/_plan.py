"""Chooses a layer's route and a network's chunk size from the shapes and the back end.

The CPU costs are nanoseconds for a forward and backward pass, fitted to `benchmarks/`. Only
their ratios matter. The accelerator rules are reasoned, not measured.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxkan._kernels import MAX_SELECTED_GRID, Route

DENSE, MIXED, LOCAL = Route(False, False), Route(True, False), Route(True, True)

# The local route's extra kernels cost this much to launch, whatever the batch.
_LAUNCH = 60_000
# Scratch memory for one chunk. Past 32 MB the C allocator maps fresh pages on every call.
_CPU_BYTES = 12 << 20
_ACCELERATOR_BYTES = 4 << 30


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
    terms = (degree + 1) / 4
    tables = _LAUNCH + inputs * grid * terms**2 * (60 + 25 * outputs)
    values = inputs * batch
    costs = {DENSE: values * shape.features * (1.3 + 0.035 * outputs)}
    if grid > MAX_SELECTED_GRID:
        costs[LOCAL] = tables + values * (22 + 12 * terms * outputs)
    elif outputs <= 4:
        costs[MIXED] = tables + values * (0.65 * shape.features + outputs * terms * (0.7 + 0.2 * grid))
    return min(costs, key=costs.__getitem__)


def chunk_rows(shapes: Iterable[Shape], batch: int, itemsize: int) -> int:
    """How many rows go through the network at a time; `batch` itself if they all fit."""
    floats = weights = 0
    for shape in shapes:
        local = route(shape, batch).local_weights
        floats += 2 * shape.inputs * ((shape.degree + 2) * shape.outputs + 4 if local else shape.features)
        weights += shape.inputs * shape.outputs * shape.features
    budget = _CPU_BYTES if backend() == "cpu" else _ACCELERATOR_BYTES
    # Every chunk reads all the weights and adds to their gradient, which takes rows to pay for.
    rows = max(budget // (floats * itemsize), 16 * weights // floats, 64)
    if batch <= 3 * rows:
        return batch
    chunks = -(-batch // rows)
    return -(-batch // (16 * chunks)) * 16
