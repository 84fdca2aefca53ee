"""Where batches come from: arrays and memory maps, iterables, and functions of a key.

A source hands out feeds. A feed holds the batches of many steps, for one compiled call. Batches
depend on the seed and the step alone, and not on the number of devices.
"""

import functools
import itertools
import mmap
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxkan import _checks, _plan, _sharding
from jaxkan._network import Network
from jaxkan._training.losses import Loss, Rows

SAMPLE_ROWS = 8192
# Rows are shuffled within windows, each made of blocks from all over the data, so a disk reads in runs.
_BLOCK, _WINDOW = 256, 1 << 18
_RESIDENT_BYTES = 2 << 30


class Slices(NamedTuple):
    """Batches as they are: (steps, rows, ...)."""

    x: Any
    y: Any
    weight: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        return Rows(self.x[step], self.y[step], self.weight[step])


class Lookups(NamedTuple):
    """Row numbers (steps, rows) into data that stays on an accelerator."""

    x: Any
    y: Any
    index: Any
    weight: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        return Rows(self.x[self.index[step]], self.y[self.index[step]], self.weight[step])


class Draws(NamedTuple):
    """A function of a key, and the data of each step's key: (steps, 2)."""

    function: Any
    keys: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        x, y = self.function(jax.random.wrap_key_data(self.keys[step], impl="threefry2x32"))
        y = y.astype(dtype) if not jnp.issubdtype(y.dtype, jnp.integer) else y
        rows = Rows(
            x.reshape(len(x), -1), y[:, None] if y.ndim == 1 else y, jnp.full(len(x), 1 / len(x), dtype)
        )
        if mesh is None:
            return rows
        if spare := -len(x) % mesh.size:
            x, y = (jnp.pad(a, [(0, spare)] + [(0, 0)] * (a.ndim - 1), "wrap") for a in rows[:2])
            rows = Rows(x, y, jnp.pad(rows.weight, (0, spare)))
        return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, _sharding.SPLIT))


def _mapping(array: Any) -> mmap.mmap | None:
    """The file that an array is a view of, unless the array has changes of its own."""
    while isinstance(array, np.ndarray) and getattr(array, "mode", "r") != "c":
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class Table:
    """Checked rows in memory, or in a memory map whose values are checked as they are read."""

    def __init__(
        self, network: Network, loss: Loss, x: Any, y: Any, weight: Any = None, name: str = ""
    ) -> None:
        self._network, self._loss, self._name = network, loss, name
        self.x = _checks.table(network, x, f"{name}x")
        y = _checks.numbers(f"{name}y", y)
        if np.ndim(x) > 2 and y.shape[: np.ndim(x) - 1] == np.shape(x)[:-1]:
            y = y.reshape(len(self.x), *y.shape[np.ndim(x) - 1 :])
        self.y = loss.shaped(y, len(self.x), network.out_features, f"{name}y")
        if not len(self.x):
            raise ValueError(f"{name}x has no rows: pass at least one.")
        self.weight = None if weight is None else _checks.weights(weight, len(self.x))
        self.on_disk = isinstance(self.x, np.memmap) or isinstance(self.y, np.memmap)
        if not self.on_disk:
            self.x, self.y = self._checked(self.x, self.y, None)
            if self.weight is not None and not self.weight.all():
                self.x, self.y, self.weight = (a[self.weight > 0] for a in (self.x, self.y, self.weight))

    def __len__(self) -> int:
        return len(self.x)

    def _checked(self, x: np.ndarray, y: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        dtype, outputs = self._network.dtype, self._network.out_features
        x = np.ascontiguousarray(_checks.finite(f"{self._name}x", x, dtype, rows))
        return x, np.ascontiguousarray(self._loss.checked(y, outputs, dtype, f"{self._name}y", rows))

    def shares(self, index: np.ndarray) -> np.ndarray:
        return np.ones(index.shape) if self.weight is None else self.weight[index]

    def read(self, index: np.ndarray) -> Rows:
        """These rows, with their weights as given."""
        x, y = (a.take(index, 0) if a.flags.c_contiguous else a[index] for a in (self.x, self.y))
        if self.on_disk:
            x, y = self._checked(x, y, index)
            # Pages that were read would count as this process's memory until the system ran short.
            for file in (_mapping(self.x), _mapping(self.y)):
                if file is not None and len(file) > 1 << 28 and hasattr(mmap, "MADV_DONTNEED"):
                    file.madvise(mmap.MADV_DONTNEED)
        return Rows(x, y, self.shares(index))

    def subset(self, index: np.ndarray) -> "Table":
        return Table(self._network, self._loss, *self.read(index), self._name)

    def sample(self) -> Rows:
        """Rows from all over the table, to set scales and knots by."""
        if len(self) <= SAMPLE_ROWS:
            return self.read(np.arange(len(self)))
        return self.read(np.sort(np.random.default_rng(0).choice(len(self), SAMPLE_ROWS, replace=False)))


def _slots(rows: int, mesh: Mesh | None) -> int:
    devices = 1 if mesh is None else len(mesh.local_devices)
    return -(-rows // devices) * devices


def _filled(array: np.ndarray, capacity: int) -> np.ndarray:
    """With unused steps at the end, so that all feeds have one shape."""
    return (
        array
        if len(array) == capacity
        else np.pad(array, [(0, capacity - len(array))] + [(0, 0)] * (array.ndim - 1))
    )


class Epochs:
    """A table in batches. Each epoch spreads all rows evenly over `steps` batches, and pads with weight 0."""

    def __init__(self, table: Table, steps: int, most: int, seed: int | None, mesh: Mesh | None) -> None:
        """`most` is the largest table among the hosts or members. Without a seed, rows keep their order."""
        self._table, self.steps, self._seed = table, steps, seed
        self.width = _slots(-(-most // steps), mesh)
        total = len(table) if table.weight is None else table.weight.sum()
        self._scale = steps / _sharding.from_each_host(float(total), mesh).sum()
        self._window = -(-len(table) // -(-len(table) // _WINDOW))
        self._shuffle = functools.lru_cache(4)(self._permutation)
        self._resident: Any = None

    def stay_on_device(self) -> None:
        """Send the table to an accelerator once, if it fits, and from then on only row numbers."""
        table = self._table
        if _plan.backend() != "cpu" and not table.on_disk and table.x.nbytes <= _RESIDENT_BYTES:
            self._resident = jax.device_put((table.x[None], table.y[None]))

    def _permutation(self, size: int, *labels: int) -> np.ndarray:
        return np.random.default_rng([self._seed or 0, *labels]).permutation(size)

    def _rows_at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        count, size = len(self._table), self._window
        if self._seed is None:
            return places
        if count == size:
            return self._shuffle(count, epoch)[places]
        windows, shuffled = places // size, np.empty_like(places)
        for window in np.flatnonzero(np.bincount(windows.ravel())).tolist():
            at, first = windows == window, window * size
            shuffled[at] = (
                first + self._shuffle(min(size, count - first), epoch, 1, window)[places[at] - first]
            )
        blocks = np.append(self._shuffle(count // _BLOCK, epoch), count // _BLOCK)
        return blocks[shuffled // _BLOCK] * _BLOCK + shuffled % _BLOCK

    def feed(self, first: int, count: int, capacity: int) -> tuple[Any, int]:
        """Steps `first` to `first + count` with a member axis of 1, and how many steps there were."""
        rows = len(self._table)
        epochs, within = np.divmod(np.arange(first, first + count), self.steps)
        places = (within * rows // self.steps)[:, None] + np.arange(self.width)
        real = places < ((within + 1) * rows // self.steps)[:, None]
        parts = np.split(places % rows, np.flatnonzero(np.diff(epochs)) + 1)
        index = np.concatenate([self._rows_at(int(epochs[0]) + n, part) for n, part in enumerate(parts)])
        weight = (self._table.shares(index) * real * self._scale).astype(self._table._network.dtype)
        if self._resident is not None:
            index, weight = (_filled(a, capacity)[None] for a in (index.astype(np.int32), weight))
            return Lookups(*self._resident, index, weight), count
        x, y = (a.reshape(*index.shape, *a.shape[1:]) for a in self._table.read(index.ravel())[:2])
        return Slices(*(_filled(a, capacity)[None] for a in (x, y, weight))), count


class Stream:
    """An iterable of (x, y) or (x, y, weight), cut into batches of one size."""

    def __init__(self, network: Network, loss: Loss, batches: Any) -> None:
        self._network, self._loss, self._batches = network, loss, batches
        self.repeats = (first_pass := iter(batches)) is not batches
        self._pass = self._checked(first_pass)
        self._head: list[Rows] = []
        for rows in self._pass:
            self._head.append(rows)
            if sum(len(rows.x) for rows in self._head) >= SAMPLE_ROWS:
                break
        if not self._head:
            raise ValueError("x yields no batches: pass an iterable of (x, y) that is not used up.")
        self.first_rows = len(self._head[0].x)
        try:
            self.rows = len(batches) * self.first_rows if isinstance(batches, Sized) else None
        except TypeError:  # Loaders define __len__ even where they do not know it.
            self.rows = None

    def _checked(self, batches: Iterator[Any]) -> Iterator[Rows]:
        for number, batch in enumerate(batches):
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise ValueError(
                    f"Batch {number} is a {type(batch).__name__}, but must be (x, y) or (x, y, weight). "
                    "To train on arrays, call fit(model, x, y)."
                )
            if len(batch[0]) and (len(batch) == 2 or np.any(batch[2])):
                table = Table(self._network, self._loss, *batch, name=f"batch {number}'s ")
                yield table.read(np.arange(len(table)))

    def sample(self) -> Rows:
        return Rows(*(np.concatenate(arrays)[:SAMPLE_ROWS] for arrays in zip(*self._head, strict=True)))

    def open(self, size: int, passes: int | None, mesh: Mesh | None) -> None:
        """Cut batches of `size` rows from `passes` passes, or from as many as it takes."""
        self._size, self.width, self._at = size, _slots(size, mesh), 0
        self._scale = 1 / (size * _sharding.from_each_host(self.sample().weight.mean(), mesh).sum())
        self._cut = self._cut_batches(passes if self.repeats else 1)

    def _cut_batches(self, passes: int | None) -> Iterator[Rows]:
        for number in itertools.count() if passes is None else range(passes):
            source = self._checked(iter(self._batches)) if number else itertools.chain(self._head, self._pass)
            held: list[Rows] = []
            count, empty = 0, True
            for rows in source:
                held, count, empty = [*held, rows], count + len(rows.x), False
                if count >= self._size:
                    joined = [np.concatenate(a) if len(a) > 1 else a[0] for a in zip(*held, strict=True)]
                    whole = count - (count := count % self._size)
                    for at in range(0, whole, self._size):
                        yield Rows(*(a[at : at + self._size] for a in joined))
                    held = [Rows(*(a[whole:] for a in joined))] if count else []
            if held:
                yield Rows(*(np.concatenate(arrays) for arrays in zip(*held, strict=True)))
            if empty:
                return

    def feed(self, first: int, count: int, capacity: int) -> tuple[Any, int]:
        batches = list(itertools.islice(self._cut, first - self._at, first - self._at + count))
        self._at, like = first + count, self._head[0]
        # Padding repeats real rows: a made-up one could have no finite loss, and 0 times that is NaN.
        x, y = (np.resize(a, (capacity, self.width, *a.shape[1:])) for a in like[:2])
        weight = np.zeros((capacity, self.width), like.x.dtype)
        for n, rows in enumerate(batches):
            end = len(rows.x)
            x[n, :end], y[n, :end], weight[n, :end] = rows.x, rows.y, rows.weight * self._scale
        return Slices(x[None], y[None], weight[None]), len(batches)


@jax.jit
def _draw(draws: Draws) -> Any:
    return draws.function(jax.random.wrap_key_data(draws.keys, impl="threefry2x32"))


class Sampler:
    """A jittable function from a key to (x, y). Its batches never leave the device."""

    def __init__(self, network: Network, loss: Loss, function: Any, seed: int) -> None:
        partial = function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)
        self._function, self._seed = partial, seed
        tables: list[Table] = []
        while sum(map(len, tables)) < SAMPLE_ROWS and len(tables) < 256:
            batch = _draw(Draws(partial, self._keys(-1 - len(tables), 1)[0]))
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise ValueError(f"x(key) returned a {type(batch).__name__}, but must return (x, y).")
            tables.append(Table(network, loss, *batch, name="the drawn "))
        self.width = len(tables[0])
        x, y = (np.concatenate(a)[:SAMPLE_ROWS] for a in zip(*((t.x, t.y) for t in tables), strict=True))
        self._sample = Rows(x, y, np.ones(len(x)))

    def _keys(self, first: int, count: int) -> np.ndarray:
        # Threefry is a cipher, so any two different keys give independent streams.
        offset = np.random.SeedSequence(self._seed).generate_state(1, np.uint64)
        return (offset + np.arange(first, first + count).view(np.uint64)).view(np.uint32).reshape(-1, 2)

    def sample(self) -> Rows:
        return self._sample

    def feed(self, first: int, count: int, capacity: int) -> tuple[Any, int]:
        function = jax.tree.map(lambda leaf: np.asarray(leaf)[None], self._function)
        return Draws(function, self._keys(first, capacity)[None]), count
