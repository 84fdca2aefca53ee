"""What every loss has, for NumPy or JAX arrays. Outputs are (rows, out): for a classifier, logits."""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxkan import _checks
from jaxkan._arrays import Array


class Rows(NamedTuple):
    """Inputs, targets, and each row's share of the loss."""

    x: Array
    y: Array
    weight: Array

    def pick(self, index: Array) -> "Rows":
        """Some of the rows, with shares that add up to 1."""
        return Rows(self.x[index], self.y[index], self.weight[index] / self.weight[index].sum())


class Scales(NamedTuple):
    """The scales that a loss derives from the targets. Each array is (out,)."""

    offset: np.ndarray  # a new model's outputs are offset + spread * node
    spread: np.ndarray
    unit: np.ndarray  # errors are divided by this, so that solvers see a loss near 1 on data of any scale
    constant: np.ndarray  # the outputs of a model that ignores its inputs


@dataclasses.dataclass(frozen=True)
class Loss:
    """A subclass gives `per_row` and `scales`, and `gauss_newton` if Levenberg-Marquardt is to take it."""

    kind: ClassVar[str]
    regression: ClassVar[bool] = False  # a regression defines `errors`, and its noise is estimated

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        """What training lowers: (rows,)."""
        raise NotImplementedError

    def reported(self, outputs: Array, y: Array, unit: Array) -> Array:
        """What the history shows, in the data's units: (rows,)."""
        return self.per_row(outputs, y)

    def scales(self, sample: Rows, outputs: int) -> Scales:
        raise NotImplementedError

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        """The loss as least squares near these outputs: `root` (rows, out, out) and `residual` (rows, out).

        In each row, the Hessian by the outputs is `root.T @ root`, and the gradient is `root.T @ residual`.
        """
        raise NotImplementedError

    def errors(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        """A regression's `(outputs - y) / unit`, (rows, out). A robust loss shrinks those of outliers."""
        raise NotImplementedError

    def freedom(self, outputs: int) -> int:
        """How many independent residuals a row has."""
        return outputs

    def traced(self, sample: Rows, outputs: int) -> Self:
        """The loss in a form that can key compiled programs.

        Only a user's function needs tracing for that.
        """
        return self

    def shaped(self, y: Array, rows: int, outputs: int, name: str = "y") -> Array:
        """`y` as (rows, ...), if its shape suits the loss. Reads no values."""
        if not y.ndim or len(y) != rows:
            count = f"{len(y):,} rows" if y.ndim else "no rows"
            raise ValueError(f"{name} has {count}, but its x has {rows:,}: pass one target per row.")
        table = y[:, None] if y.ndim == 1 else y
        if not self.takes(table.shape[1:], outputs):
            raise ValueError(
                f"{name} has shape {y.shape}, but this model has {outputs} output{'s' * (outputs != 1)}: "
                f"pass shape ({rows}, {outputs})."
            )
        return table

    def takes(self, shape: tuple[int, ...], outputs: int) -> bool:
        """Whether a row's target may have this shape."""
        return shape == (outputs,)

    def checked(
        self, y: np.ndarray, outputs: int, dtype: DTypeLike, name: str = "y", rows: np.ndarray | None = None
    ) -> Array:
        """The values of a `shaped` y as `dtype`, once they are known to suit the loss."""
        return _checks.finite(name, y, dtype, rows)

    def targets(self, y: ArrayLike, rows: int, outputs: int, dtype: DTypeLike, name: str = "y") -> np.ndarray:
        """What the user passed as `y`, shaped and checked."""
        return self.checked(self.shaped(_checks.numbers(name, y), rows, outputs, name), outputs, dtype, name)
