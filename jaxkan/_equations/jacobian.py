"""A Jacobian kept as dense blocks of rows, each without its columns of zeros.

Splines are local, so the residuals at neighbouring points depend on few parameters. In two variables
a block has about a quarter of the columns, and its part of `J^T J` costs a sixteenth as much.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array


def tiled(points: np.ndarray, rows: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """The rows, ordered so that each run of `size` is a cell of a k-d tree (Bentley 1975) on their points."""
    if len(rows) <= size:
        return rows
    halves = np.split(rows[np.argsort(points[rows, axis])], [size * math.ceil(len(rows) / size / 2)])
    return np.concatenate([tiled(points, half, size, (axis + 1) % points.shape[1]) for half in halves])


class Block(NamedTuple):
    columns: np.ndarray
    matrix: Array  # (rows, len(columns))

    @classmethod
    def of(cls, matrix: Array, scale: np.ndarray) -> "Block":
        """These rows, each times its `scale`. On an accelerator all columns stay, so that shapes repeat."""
        if not isinstance(matrix, np.ndarray):
            return cls(np.arange(matrix.shape[1]), matrix * scale[:, None])
        columns = np.flatnonzero((matrix != 0).any(0))
        matrix = matrix.take(columns, axis=1)
        matrix *= scale[:, None]
        return cls(columns, matrix)


class Jacobian(NamedTuple):
    blocks: Sequence[Block]
    size: int  # the number of columns

    def times(self, move: np.ndarray) -> np.ndarray:
        """`J move`."""
        return np.concatenate([matrix @ move[columns] for columns, matrix in self.blocks])

    def transposed_times(self, residuals: np.ndarray) -> np.ndarray:
        """`J^T residuals`."""
        total, at = np.zeros(self.size), 0
        for columns, matrix in self.blocks:
            total[columns] += np.asarray(residuals[at : (at := at + len(matrix))] @ matrix)
        return total

    def gram(self) -> np.ndarray:
        """`J^T J`, on the host."""
        total, whole = np.zeros((self.size, self.size)), 0
        for columns, matrix in self.blocks:
            if len(columns) == self.size:  # Summed where it lies, and fetched once.
                whole += matrix.T @ matrix
            else:
                places = columns[:, None] * self.size + columns
                np.add.at(total.ravel(), places.ravel(), (matrix.T @ matrix).ravel())
        return total + np.asarray(whole) if np.ndim(whole) else total
