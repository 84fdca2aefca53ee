"""Rows of data that have been checked against a network and a loss."""

import hashlib
import mmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.network import Network
from jaxkan._problems.losses import Loss, Rows
from jaxkan._surgery.grids import spread_rows

# The size of the sample from which scales and knots are set.
SAMPLE_ROWS = 8192
# A memory map of more bytes than this is read only by samples and batches, and its pages are released.
_LARGE_FILE = 1 << 28


def _mapping(array: object) -> mmap.mmap | None:
    """The memory map that an array is a view of. None if it has none, or if that is copy-on-write."""
    while isinstance(array, np.ndarray) and getattr(array, "mode", "r") != "c":
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def could_coincide(distinct: np.ndarray) -> bool:
    """Whether equal rows would arise by chance in a table like this one, whose rows are all `distinct`.

    It takes the columns to be independent. The chance that two rows are equal is then the product of the
    columns' chances, and the test is whether that times the number of pairs reaches 1.
    """
    pairs = max(len(distinct) * (len(distinct) - 1), 1)
    counts = [np.unique(column, return_counts=True)[1] for column in distinct.T]
    return bool(pairs * np.prod([count @ (count - 1) / pairs for count in counts]) >= 1)


class Columns(NamedTuple):
    """What is needed to read all the tables of one call: the network, the loss, and the targets' names.

    Later tables are matched by name to the first one's columns.
    """

    network: Network
    loss: Loss
    targets: tuple[str, ...] | None = None

    def named_as(self, x: ArrayLike, y: ArrayLike) -> "Columns":
        names = self.network.feature_names or _checks.column_names(x)
        network = self.network.replace(feature_names=names)
        return Columns(network, self.loss, self.targets or _checks.column_names(y))

    def ordered(self, y: ArrayLike, name: str) -> np.ndarray:
        """The targets as numbers, in the first table's order if they have the same names."""
        found, values = _checks.column_names(y), _checks.numbers(name, y)
        if found and self.targets and found != self.targets and sorted(set(found)) == sorted(self.targets):
            return values[:, [found.index(target) for target in self.targets]]
        return values


class Table:
    """Checked rows in memory, or in a memory map whose values are checked as they are read."""

    def __init__(
        self, columns: Columns, x: ArrayLike, y: Any, weight: ArrayLike | None = None, *, name: str = ""
    ) -> None:
        self.columns, (network, loss, _) = columns.named_as(x, y), columns
        self._name, self.dtype = name, network.dtype
        self.x = _checks.table(network, x, f"{name}x")
        y = columns.ordered(y, f"{name}y")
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

    def _checked(
        self, x: np.ndarray, y: np.ndarray, rows: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        dtype, outputs = self.dtype, self.columns.network.out_features
        x = np.ascontiguousarray(_checks.finite(f"{self._name}x", x, dtype, rows))
        return x, np.ascontiguousarray(self.columns.loss.checked(y, outputs, dtype, f"{self._name}y", rows))

    def shares(self, index: np.ndarray) -> np.ndarray:
        """The weights of these rows, as the user gave them."""
        return np.ones(index.shape) if self.weight is None else self.weight[index]

    def read(self, index: np.ndarray) -> Rows:
        """These rows, with their weights as given."""
        x, y = (a.take(index, 0) if a.flags.c_contiguous else a[index] for a in (self.x, self.y))
        if self.on_disk:
            x, y = self._checked(x, y, index)
            # Pages that were read would count as this process's memory until the system ran short.
            for file in (_mapping(self.x), _mapping(self.y)):
                if file is not None and len(file) > _LARGE_FILE and hasattr(mmap, "MADV_DONTNEED"):
                    file.madvise(mmap.MADV_DONTNEED)
        return Rows(x, y, self.shares(index))

    def subset(self, index: np.ndarray) -> "Table":
        return Table(self.columns, *self.read(index), name=self._name)

    def whole(self) -> Rows:
        """All rows in float64, with weights that add up to 1."""
        x, y, weight = to_host(self.read(np.arange(len(self))))
        return Rows(x, y, weight / weight.sum())

    def distinct(self) -> "Table":
        """The table with the copies of a row merged into one that has their weight.

        A copy is no new evidence about the noise, and would be found among held-out rows too. Rows
        that could be equal by chance, as where every column has few values, are not copies.
        """
        rows = np.hstack([self.x, self.y])
        # Equal rows have equal sums, and sorting those is ten times faster than sorting the rows.
        if len(np.unique(rows.sum(1, np.float64))) == len(rows):
            return self
        keys = rows.view(f"V{rows[0].nbytes}").ravel()
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        if len(first) == len(rows) or could_coincide(rows[first]):
            return self
        weight = np.bincount(group, self.shares(np.arange(len(rows))))[np.argsort(first)]
        return Table(self.columns, *self.read(np.sort(first))[:2], weight)

    def digest(self) -> str:
        """A hash of all values, or of a large file's sample."""
        small = not self.on_disk or self.x.nbytes <= _LARGE_FILE
        found = hashlib.sha256(str(len(self)).encode())
        for array in (*((self.x, self.y) if small else self.sample()[:2]), self.weight):
            for at in range(0, 0 if array is None else len(array), SAMPLE_ROWS):
                found.update(np.ascontiguousarray(array[at : at + SAMPLE_ROWS], self.dtype))  # type: ignore
        return found.hexdigest()

    def sample(self) -> Rows:
        """Rows from all over the table, to set scales and knots by."""
        # Finding the extremes reads everything, which a large file is spared.
        covered = () if self.on_disk and self.x.nbytes > _LARGE_FILE else (self.x, self.y)
        return self.read(spread_rows(len(self), SAMPLE_ROWS, *covered))
