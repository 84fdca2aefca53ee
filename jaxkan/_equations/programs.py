"""The conditions' residuals and their Jacobian, compiled once for all grids."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, take
from jaxkan._equations import lookups
from jaxkan._equations.conditions import Checked
from jaxkan._equations.jacobian import Block
from jaxkan._equations.lookups import Tables
from jaxkan._model.network import Network
from jaxkan._problems.problem import Layout

# The points of one call, and of one block of the Jacobian. Fewer give sparser blocks, but more of them.
CHUNK = 256


class Wave(NamedTuple):
    """`amplitude * cos(frequency . x + phase)`, added to u to see how strongly a residual responds."""

    amplitude: Array  # (out,)
    frequency: Array  # (in,)
    phase: Array


def _residual(condition: Checked, vector: Array, tables: Tables, wave: Wave | None, p: Array) -> Array:
    network = lookups.function(vector, tables)

    def u(x: Array) -> Array:
        if wave is None:
            return network(x)
        return network(x) + wave.amplitude * jnp.cos(wave.frequency @ x + wave.phase)

    return condition.residual(u, p, take(vector, tables.unknowns))


def _chunks(points: np.ndarray, size: int, rows: np.ndarray | slice = slice(None)) -> Iterator[np.ndarray]:
    """These rows of the points in chunks of one shape, with copies of the last row to fill the last."""
    size, points = min(len(points), size), points[rows]
    for at in range(0, len(points), size):
        yield points[np.minimum(np.arange(at, at + size), len(points) - 1)]


class Programs:
    """The compiled residuals and Jacobians of the conditions.

    They serve every network of one structure with up to `length` parameters and `intervals` for each input.
    """

    def __init__(self, conditions: Sequence[Checked], length: int, intervals: int) -> None:
        self.conditions, self._length, self._intervals = conditions, length, intervals
        functions = [functools.partial(_residual, condition) for condition in conditions]
        self._values = [jax.jit(jax.vmap(f, (None, None, None, 0))) for f in functions]
        self._jacobians = [jax.jit(jax.vmap(jax.jacrev(f), (None, None, None, 0))) for f in functions]

    def alike(self, condition: Checked) -> "Programs":
        """The programs of another condition, for the same networks."""
        return Programs([condition], self._length, self._intervals)

    def moved(self, number: int, points: np.ndarray) -> "Programs":
        """Condition `number` at other points, without compiling again.

        Its values and weights must be uniform.
        """
        other, old = copy.copy(self), self.conditions[number]
        values, weight = (array[np.zeros(len(points), int)] for array in (old.values, old.weight))
        other.conditions = [old._replace(points=points, values=values, weight=weight)]
        other._values, other._jacobians = [self._values[number]], [self._jacobians[number]]
        return other

    def tables(self, layout: Layout, unknowns: int) -> Tables:
        return lookups.tables(layout, unknowns, self._intervals)

    def _padded(self, vector: np.ndarray) -> Array:
        return jax.device_put(np.pad(vector, (0, self._length - len(vector))))

    def residuals(
        self, vector: np.ndarray, tables: Tables, rows: Sequence[np.ndarray], wave: Wave | None = None
    ) -> list[np.ndarray]:
        """Each condition's residual less its values, on its `rows`: (rows, k)."""
        network, found = tables.network, []
        wave = wave or Wave(np.zeros(network.out_features), np.zeros(network.in_features), np.zeros(()))
        arguments = self._padded(vector), tables, jax.device_put(wave)
        for program, condition, some in zip(self._values, self.conditions, rows, strict=True):
            results = np.concatenate([program(*arguments, p) for p in _chunks(condition.points, CHUNK, some)])
            found.append(results[: len(some)] - condition.values[some])
        return found

    def jacobian(
        self, vector: np.ndarray, tables: Tables, rows: Sequence[np.ndarray], scale: np.ndarray
    ) -> list[Block]:
        """The derivatives of all those residuals, flattened in order, each times its `scale`."""
        padded, blocks, at = self._padded(vector), [], 0
        # On a CPU the blocks go to NumPy, whose product with its own transpose is three times as fast.
        on_host = next(iter(padded.devices())).platform == "cpu"
        for program, condition, some in zip(self._jacobians, self.conditions, rows, strict=True):
            end = at + condition.values[some].size
            for points in _chunks(condition.points, CHUNK, some):
                chunk = program(padded, tables, None, points)
                part = (np.asarray(chunk) if on_host else chunk).reshape(-1, self._length)[: end - at]
                blocks.append(Block.of(part[:, : len(vector)], scale[at : (at := at + len(part))]))
        return blocks


class Term(NamedTuple):
    """A part of the loss: some conditions' residuals on these rows, flattened, each times its `scale`."""

    programs: Programs
    rows: Sequence[np.ndarray]
    scale: np.ndarray

    def residuals(self, point: np.ndarray, tables: Tables) -> np.ndarray:
        parts = self.programs.residuals(point, tables, self.rows)
        return np.concatenate([part.ravel() for part in parts]) * self.scale

    def blocks(self, point: np.ndarray, tables: Tables) -> list[Block]:
        return self.programs.jacobian(point, tables, self.rows, self.scale)

    def at_most(self, total: float, point: np.ndarray, tables: Tables) -> "Term":
        """Scaled down, if need be, so that its squares at this point add up to `total`."""
        residuals = self.residuals(point, tables)
        return self._replace(scale=self.scale * (total / max(residuals @ residuals, total)) ** 0.5)


def visited(conditions: Sequence[Checked], network: Network, unknowns: np.ndarray) -> np.ndarray:
    """The distinct points (n, in) at which the residuals call u.

    They need not be a condition's own, as with a periodic boundary. So each residual is run on a stand-in for
    u, which sends its arguments to the host.
    """
    calls = [np.empty((0, network.in_features))]

    def note(bits: Array) -> np.ndarray:
        calls.append(np.array(bits).reshape(-1, 2).view(np.float64).reshape(-1, network.in_features))
        return np.zeros(bits.shape[:-2], np.float32)

    def u(x: Array) -> Array:
        # As bits, since the thread that runs a callback may have x64 off.
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), jnp.uint32)
        zero = jax.pure_callback(note, jax.ShapeDtypeStruct((), np.float32), bits, vmap_method="expand_dims")
        # Every derivative of this needs the callback's result, so that XLA cannot drop the call.
        return jnp.full(network.out_features, jnp.exp(zero * x.sum()))

    for condition in conditions:
        before = len(calls)
        program = jax.jit(jax.vmap(functools.partial(condition.residual, u), (0, None)))
        jax.block_until_ready(program(condition.points[:1], unknowns))
        # On a single core, a callback with over 100 kB of arguments deadlocks. So each call gets half of
        # that.
        size = max(50_000 // max((noted.nbytes for noted in calls[before:]), default=1), 1)
        for chunk in _chunks(condition.points, size):
            jax.block_until_ready(program(chunk, unknowns))
        if len(calls) == before and not len(unknowns):
            raise ValueError(f"The residual of {condition.name} does not depend on u: call u(p) in it.")
    points = np.concatenate(calls)
    if not len(points := points[np.isfinite(points).all(1)]):
        raise ValueError("No residual depends on u at a finite point: call u(p) in at least one.")
    return np.unique(points, axis=0)
