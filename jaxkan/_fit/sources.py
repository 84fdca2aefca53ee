"""Where batches come from: arrays and memory maps, iterables, and functions of a key.

A source hands out feeds, each the batches of many steps. The batches depend on the seed and the step,
not on the number of devices.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkan import _sharding
from jaxkan._fit.tables import SAMPLE_ROWS, Columns, Table
from jaxkan._kernels import memory
from jaxkan._problems.feeds import Draws, Feed, Lookups, Slices, drawn
from jaxkan._problems.losses import Rows
from jaxkan._programs import Traced, compiled

# A large table is shuffled in two levels. Blocks of consecutive rows are permuted, and then rows within
# windows of many blocks. So a window has rows from all over the table, and a disk still reads whole blocks.
_BLOCK, _WINDOW = 256, 1 << 18


def _slots(rows: int, mesh: Mesh | None) -> int:
    """`rows`, rounded up to a multiple of this host's number of devices."""
    devices = 1 if mesh is None else len(mesh.local_devices)
    return -(-rows // devices) * devices


def _filled(array: np.ndarray, capacity: int) -> np.ndarray:
    """The array, padded with zeros to `capacity` steps, so that all feeds have one shape."""
    spare = capacity - len(array)
    return np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)) if spare else array


def _joined(parts: Sequence[Rows], most: int | None = None) -> Rows:
    return Rows(*(np.concatenate(a)[:most] if len(a) > 1 else a[0][:most] for a in zip(*parts, strict=True)))


class Epochs:
    """The `Source` for a table. An epoch spreads all rows evenly over `steps` batches.

    Batches are padded to one width with rows of weight 0.
    """

    def __init__(self, table: Table, steps: int, most: int, seed: int | None, mesh: Mesh | None) -> None:
        """`most` is the length of the longest table on any host or of any member.

        A seed of None keeps order.
        """
        self._table, self.steps, self._seed = table, steps, seed
        self.width = _slots(-(-most // steps), mesh)
        total = len(table) if table.weight is None else table.weight.sum()
        self._scale = steps / _sharding.from_each_host(float(total), mesh).sum()
        self._window = -(-len(table) // -(-len(table) // _WINDOW))
        self._shuffle = functools.lru_cache(4)(self._permutation)
        self._resident: tuple[jax.Array, jax.Array] | None = None

    def stay_on_device(self) -> None:
        """Send the table to an accelerator once, if it fits, and from then on only row numbers."""
        table, platform = self._table, memory.default_platform()
        # A quarter of the device's memory, of which a layer's scratch may take a sixteenth.
        if platform != "cpu" and not table.on_disk and table.x.nbytes <= 4 * memory.layer_budget(platform):
            self._resident = jax.device_put((table.x[None], table.y[None]))

    def _permutation(self, size: int, *labels: int) -> np.ndarray:
        return np.random.default_rng([self._seed or 0, *labels]).permutation(size)

    def _rows_at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """The numbers of the rows at these `places` of the epoch's shuffled order."""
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

    def feed(self, first: int, count: int, capacity: int) -> tuple[Feed, int]:
        """Steps `first` to `first + count` with a member axis of 1, and how many steps there were."""
        rows = len(self._table)
        epochs, within = np.divmod(np.arange(first, first + count), self.steps)
        places = (within * rows // self.steps)[:, None] + np.arange(self.width)
        real = places < ((within + 1) * rows // self.steps)[:, None]
        parts = np.split(places % rows, np.flatnonzero(np.diff(epochs)) + 1)
        index = np.concatenate([self._rows_at(int(epochs[0]) + n, part) for n, part in enumerate(parts)])
        weight = (self._table.shares(index) * real * self._scale).astype(self._table.dtype)
        if self._resident is not None:
            index, weight = (_filled(a, capacity)[None] for a in (index.astype(np.int32), weight))
            return Lookups(self._resident[0], self._resident[1], index, weight), count
        x, y = (a.reshape(*index.shape, *a.shape[1:]) for a in self._table.read(index.ravel())[:2])
        return Slices(*(_filled(a, capacity)[None] for a in (x, y, weight))), count


class Stream:
    """The `Source` for an iterable of (x, y) or (x, y, weight). It cuts the rows into equal batches."""

    def __init__(self, columns: Columns, batches: Iterable[Any]) -> None:
        self.columns, self._batches = columns, batches
        self.repeats = (first_pass := iter(batches)) is not batches
        self._pass = self._checked(first_pass)
        self._head: list[Rows] = []
        self._kept: list[Rows] = []
        self._stride = 1
        self.error: BaseException | None = None  # what the iterable raised. The batches before it are used.
        try:
            for rows in self._pass:
                self._head.append(rows)
                if sum(len(rows.x) for rows in self._head) >= SAMPLE_ROWS:
                    break
        except Exception as error:
            if not self._head:
                raise
            self.error = error
        if not self._head:
            raise ValueError("x yields no batches: pass an iterable of (x, y) that is not used up.")
        self.batch_rows = max(len(rows.x) for rows in self._head)
        self.rows: int | None = None  # in a pass; for a loader, an estimate
        # Loaders define __len__ even where they do not know it.
        with contextlib.suppress(TypeError):
            if isinstance(batches, list | tuple):
                self.rows = sum(len(batch[0]) for batch in batches)
            elif isinstance(batches, Sized):
                self.rows = len(batches) * self.batch_rows

    def _checked(self, batches: Iterator[Any]) -> Iterator[Rows]:
        """Yield each batch once it is checked.

        Up to 64 evenly spaced batches leave some rows for `review`.
        """
        for number, batch in enumerate(batches):
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3) or np.isscalar(batch[0]):
                raise ValueError(
                    f"Batch {number} must be arrays (x, y) or (x, y, weight), but is {batch!r:.40}. "
                    "To train on arrays, call fit(model, x, y)."
                )
            if len(batch[0]) and (len(batch) == 2 or np.any(batch[2])):
                table = Table(self.columns, *batch, name=f"batch {number}'s ")
                self.columns = table.columns
                if number % self._stride == 0:
                    self._kept.append(table.read(np.arange(min(len(table), SAMPLE_ROWS // 64))))
                if len(self._kept) > 64:
                    self._kept, self._stride = self._kept[::2], 2 * self._stride
                yield table.read(np.arange(len(table)))

    def sample(self) -> Rows:
        """The stream's first rows, from which scales and knots are set."""
        return _joined(self._head, SAMPLE_ROWS)

    def review(self) -> Rows:
        """A sample of all that the stream has yielded, to judge the trained model on."""
        return _joined(self._kept)

    def open(self, size: int, passes: int | None, mesh: Mesh | None) -> None:
        """Start cutting batches of `size` rows from `passes` passes over the iterable. None sets no limit."""
        self._size, self.width, self._at, self._mesh = size, _slots(size, mesh), 0, mesh
        self._scale = 1 / (size * _sharding.from_each_host(self.sample().weight.mean(), mesh).sum())
        self._cut = self._cut_batches(passes if self.repeats and not self.error else 1)

    def _cut_batches(self, passes: int | None) -> Iterator[Rows]:
        for number in itertools.count() if passes is None else range(passes):
            source = self._checked(iter(self._batches)) if number else itertools.chain(self._head, self._pass)
            held: list[Rows] = []
            count, empty = 0, True
            for rows in source:
                held, count, empty = [*held, rows], count + len(rows.x), False
                if count >= self._size:
                    joined = _joined(held)
                    whole = count - (count := count % self._size)
                    for at in range(0, whole, self._size):
                        yield Rows(*(a[at : at + self._size] for a in joined))
                    held = [Rows(*(a[whole:] for a in joined))] if count else []
            if held:
                yield _joined(held)
            if empty:
                return

    def feed(self, first: int, count: int, capacity: int) -> tuple[Feed, int]:
        batches: list[Rows] = []
        try:
            batches.extend(itertools.islice(self._cut, first - self._at, first - self._at + count))
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
        self._at, like = first + len(batches), self._head[0]
        # Padding repeats real rows: a made-up one could have no finite loss, and 0 times that is NaN.
        x, y = (np.resize(a, (capacity, self.width, *a.shape[1:])) for a in like[:2])
        weight = np.zeros((capacity, self.width), like.x.dtype)
        for n, rows in enumerate(batches):
            end = len(rows.x)
            x[n, :end], y[n, :end], weight[n, :end] = rows.x, rows.y, rows.weight * self._scale
        # A host whose stream has run dry goes on with empty batches until all have.
        count = int(_sharding.from_each_host(len(batches), self._mesh).max())
        return Slices(x[None], y[None], weight[None]), count


class Sampler:
    """The `Source` for a jittable function from a key to (x, y). Its batches never leave the device."""

    def __init__(
        self, columns: Columns, function: Callable[[jax.Array], Any], seed: int, known: dict[object, Traced]
    ) -> None:
        """`known` holds the functions that this call of `fit_many` has traced already."""
        partial = function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)
        (self._arguments, structure), self._seed, self.columns = jax.tree.flatten(partial), seed, columns
        if structure not in known:
            plain = Traced(lambda arguments, key: jax.tree.unflatten(structure, arguments)(key))
            use = functools.partial(drawn, plain)
            known[structure] = Traced.of(plain.value, use, self._arguments, self._keys(0, 1)[0])
        self.draw = known[structure]
        tables: list[Table] = []
        while sum(map(len, tables)) < SAMPLE_ROWS and len(tables) < 256:
            batch = compiled(drawn, self.draw)(self.draw, self._arguments, self._keys(-1 - len(tables), 1)[0])
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise ValueError(f"x(key) returned a {type(batch).__name__}, but must return (x, y).")
            tables.append(Table(columns, *batch, name="the drawn "))
        self.width = len(tables[0])
        self._sample = _joined([Rows(t.x, t.y, np.ones(len(t))) for t in tables], SAMPLE_ROWS)

    def _keys(self, first: int, count: int) -> np.ndarray:
        """The key data (count, 2) for these steps. Negative steps are those of the initial sample."""
        # Threefry is a block cipher, so keys that are consecutive integers give independent streams.
        offset = np.random.SeedSequence(self._seed).generate_state(1, np.uint64)
        return (offset + np.arange(first, first + count).view(np.uint64)).view(np.uint32).reshape(-1, 2)

    def sample(self) -> Rows:
        return self._sample

    def feed(self, first: int, count: int, capacity: int) -> tuple[Feed, int]:
        live = (np.arange(capacity) < count).astype(self.columns.network.dtype)
        arguments = [np.asarray(leaf)[None] for leaf in self._arguments]
        return Draws(arguments, self._keys(first, capacity)[None], live[None]), count


Data = Table | Stream | Sampler
