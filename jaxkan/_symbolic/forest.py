"""The trees of one formula: one for each output, and one for each part that is used more than once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.tree import Number, Sum, free, slots, with_numbers
from jaxkan._expressions.values import Program, evaluate
from jaxkan._expressions.writing import Figures, Notation, T, Writer

# Rows that are evaluated at a time. A column of this many takes 128 kB, and so stays in the cache.
_BLOCK = 1 << 14


class Forest(NamedTuple):
    """The expression trees of a formula's outputs, and of the subexpressions (`parts`) that they share.

    A part counts as one more column, for the parts after it and for the outputs. A network's hidden node is
    such a part. If it were copied into each use, the formula would grow exponentially with depth.
    """

    parts: tuple[Sum, ...]
    outputs: tuple[Sum, ...]

    @property
    def constants(self) -> list[float]:
        """The values of the free constants, with those of the parts first."""
        return [slot.number.value for tree in self.parts + self.outputs for slot in slots(tree)]

    def with_constants(self, values: Iterable[float]) -> "Forest":
        supply: Iterator[Number] = map(free, values)
        return Forest(*(tuple(with_numbers(tree, supply) for tree in trees) for trees in self))

    def _completed(self, columns: np.ndarray, known: int = 0) -> np.ndarray:
        """The columns, followed by the values of the parts after the `known` ones."""
        filled = np.empty((len(columns) + len(self.parts) - known, columns.shape[1]))
        filled[: len(columns)] = columns
        for at, part in enumerate(self.parts[known:], len(columns)):
            filled[at] = evaluate(part, filled)
        return filled

    def __call__(self, columns: np.ndarray, known: int = 0) -> np.ndarray:
        """(out, n) from columns (in_features, n), which the values of `known` parts may follow."""
        filled = self._completed(columns, known)
        return np.array([evaluate(tree, filled) for tree in self.outputs])

    def on_rows(self, x: np.ndarray) -> np.ndarray:
        """(n, out) from rows (n, in_features), in blocks that stay in the cache."""
        outputs = np.empty((len(x), len(self.outputs)))
        for at in range(0, len(x), _BLOCK):
            outputs[at : at + _BLOCK] = self(x[at : at + _BLOCK].T).T
        return outputs

    @np.errstate(all="ignore")
    def jacobian(self, columns: np.ndarray) -> np.ndarray:
        """The outputs' derivatives in the constants: (constants, out, n)."""
        filled, blocks = self._completed(columns), []
        for n, tree in enumerate(self.parts + self.outputs):
            if n < len(self.parts):
                # The outputs' derivative by this part, by central differences.
                up, down = (filled[: len(columns) + n + 1].copy() for _ in range(2))
                step = 1e-6 * (up[-1].std() or 1)
                up[-1] += step
                down[-1] -= step
                slope = np.nan_to_num((self(up, n + 1) - self(down, n + 1)) / (2 * step))
            else:
                slope = np.eye(len(self.outputs))[n - len(self.parts), :, None]
            program = Program(tree, filled)
            program(program.start)
            blocks.append(program.jacobian(np.ones(columns.shape[1]))[:, None] * slope)
        return np.concatenate(blocks)

    def written(self, notation: Notation[T], columns: Sequence[T], constants: Iterable[Figures]) -> list[T]:
        """Each output in this notation, with the parts written out in place."""
        known = list(columns)
        writer = Writer(notation, known, iter(constants))
        for part in self.parts:
            known.append(writer.sum(part))
        return [writer.sum(tree) for tree in self.outputs]
