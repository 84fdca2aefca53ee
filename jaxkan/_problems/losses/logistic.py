"""Cross-entropy on logits: of each output by itself, or of one class among the outputs."""

import numpy as np
from numpy.typing import DTypeLike

from jaxkan._arrays import Array, namespace
from jaxkan._problems.losses.base import Loss, Rows, Scales

# Keeps some curvature where a probability has rounded to 0 or 1.
_FLOOR = 1e-7


def log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))


def _one_hot(y: Array, classes: int) -> Array:
    return y if y.shape[1] == classes else (y == np.arange(classes, dtype=y.dtype)).astype(y.dtype)


class Binary(Loss):
    """log(1 + exp(logit)) - y * logit, averaged over the outputs. Its Hessian is p (1 - p)."""

    kind = "binary"

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return (namespace(outputs, y).logaddexp(outputs, 0) - y * outputs).mean(1)

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        p, count = (1 + np.tanh(outputs / 2)) / 2, outputs.shape[1]
        size = np.sqrt((p * (1 - p) + _FLOOR) / count)
        return size[..., None] * np.eye(count), (p - y) / (count * size)

    def _logits(self, shares: np.ndarray) -> np.ndarray:
        return np.log(shares / (1 - shares))

    def scales(self, sample: Rows, outputs: int) -> Scales:
        shares = np.average(_one_hot(sample.y, outputs), 0, sample.weight).clip(_FLOOR, 1 - _FLOOR)
        return Scales(np.zeros(outputs), np.ones(outputs), np.ones(outputs), self._logits(shares))

    def checked(
        self, y: np.ndarray, outputs: int, dtype: DTypeLike, name: str = "y", rows: np.ndarray | None = None
    ) -> Array:
        values = super().checked(y, outputs, dtype, name, rows)
        wrong, expected = (values < 0) | (values > 1), "labels from 0 to 1"
        if y.shape[1] < outputs:
            wrong = (values % 1 != 0) | (values < 0) | (values >= outputs)
            expected = f"classes 0 to {outputs - 1}"
        if wrong.any():
            row = np.argwhere(wrong)[0, 0]
            raise ValueError(
                f"{name} has {values[wrong][0]:g} at row {row if rows is None else rows[row]}, "
                f"but loss={self.kind!r} takes {expected}: encode the labels that way."
            )
        return values


class Multiclass(Binary):
    """The softmax cross-entropy, whose Hessian is diag(p) - p p^T.

    Targets are class numbers in one column, or a probability for each class.
    """

    kind = "multiclass"

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return -(_one_hot(y, outputs.shape[1]) * log_softmax(outputs)).sum(1)

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        p, count = np.exp(log_softmax(outputs)), outputs.shape[1]
        size = np.sqrt(p + _FLOOR)
        return size[..., None] * (np.eye(count) - p[:, None]), (p - _one_hot(y, count)) / size

    def _logits(self, shares: np.ndarray) -> np.ndarray:
        return np.log(shares)

    def freedom(self, outputs: int) -> int:
        return 1

    def takes(self, shape: tuple[int, ...], outputs: int) -> bool:
        if outputs < 2:
            raise ValueError(
                "loss='multiclass' needs one output per class, but the model has 1: use 'binary'."
            )
        return shape in ((outputs,), (1,))
