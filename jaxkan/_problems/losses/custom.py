"""The user's own `loss(outputs, targets)`, which only ever sees JAX arrays."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxkan._arrays import Array, namespace
from jaxkan._problems.losses.base import Loss, Rows, Scales
from jaxkan._problems.losses.squared import Squared
from jaxkan._programs import Traced, compiled


def _per_row(loss: "Custom", outputs: jax.Array, y: jax.Array) -> jax.Array:
    """The user's loss as one value for each row: (rows,)."""
    value = jnp.asarray(loss.function.value(outputs, y[:, 0] if loss.flat else y))
    if value.shape[:1] not in ((), (len(y),)):
        raise ValueError(f"loss returned shape {value.shape}: return one number, or one for each row.")
    return value.reshape(len(y), -1).mean(1) if value.ndim else value * jnp.ones(len(y), outputs.dtype)


def _keeps_rows_apart(loss: "Custom", sample: Rows, outputs: int) -> bool:
    """Whether the loss works on targets of the shape that `loss.flat` gives them.

    It does not if it raises, or if it broadcasts (rows,) against (rows, 1) into a (rows, rows) array.
    """
    rows = 1009  # A prime, which no other axis is likely to have.
    like = np.zeros((rows, outputs), sample.x.dtype), np.zeros((rows, 1), sample.y.dtype)
    try:
        return f"[{rows},{rows}" not in str(jax.make_jaxpr(lambda *arrays: _per_row(loss, *arrays))(*like))
    except Exception:  # Any error will come again in training.
        return False


@dataclasses.dataclass(frozen=True)
class Custom(Loss):
    """A user's loss function. If it returns one number for the batch, each row gets that number."""

    function: Traced
    flat: bool = False  # whether it takes one column of targets as (rows,), and not as (rows, 1)
    kind = "custom"

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        if namespace(outputs, y) is jnp:
            return _per_row(self, outputs, y) / jnp.mean(jnp.square(unit), dtype=outputs.dtype)
        return np.asarray(compiled(_per_row, self)(self, outputs, y), np.float64) / np.mean(np.square(unit))

    def traced(self, sample: Rows, outputs: int) -> "Custom":
        flat = (
            sample.y.shape[1:] == (1,)
            and not _keeps_rows_apart(Custom(self.function), sample, outputs)
            and _keeps_rows_apart(Custom(self.function, True), sample, outputs)
        )
        slope = jax.value_and_grad(lambda *arrays: _per_row(Custom(self.function, flat), *arrays).sum())
        like = np.zeros((len(sample.y), outputs), sample.x.dtype)
        return Custom(Traced.of(self.function.value, slope, like, sample.y), flat)

    def scales(self, sample: Rows, outputs: int) -> Scales:
        """Scale the outputs to the targets only if that lowers the loss of a constant model.

        The function may want values in the units of y, or something else, such as logits. Trying both tells.
        """
        choices = [(np.zeros(outputs), np.ones(outputs))]
        if sample.y.shape[1:] == (outputs,) and not np.isin(sample.y, (0, 1)).all():
            choices.append(Squared().scales(sample, outputs)[:2])
        constants = (np.tile(offset, (len(sample.y), 1)).astype(sample.x.dtype) for offset, _ in choices)
        values = np.array([self.per_row(constant, sample.y).mean() for constant in constants])
        best = int(np.argmin(np.where(np.isfinite(values), values, np.inf)))
        (offset, spread), size = choices[best], abs(values[best])
        return Scales(offset, spread, np.full(outputs, np.sqrt(size) if 0 < size < np.inf else 1.0), offset)

    def takes(self, shape: tuple[int, ...], outputs: int) -> bool:
        return True

    def checked(
        self, y: np.ndarray, outputs: int, dtype: DTypeLike, name: str = "y", rows: np.ndarray | None = None
    ) -> Array:
        return y if y.dtype.kind in "iu" else super().checked(y, outputs, dtype, name, rows)
