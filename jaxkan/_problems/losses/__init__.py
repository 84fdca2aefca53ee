"""The losses. A new one is a subclass of `Loss` in a file of its own, listed here."""

from collections.abc import Callable
from typing import Any

from jaxkan._problems.losses.base import Loss, Rows
from jaxkan._problems.losses.custom import Custom
from jaxkan._problems.losses.huber import Huber
from jaxkan._problems.losses.logistic import Binary, Multiclass
from jaxkan._problems.losses.squared import Squared
from jaxkan._programs import Traced

__all__ = ["Loss", "LossFunction", "Rows", "find_loss"]

LOSSES = {loss.kind: loss for loss in (Squared(), Huber(), Binary(), Multiclass())}


LossFunction = Callable[[Any, Any], Any]
"""A user's `loss(outputs, targets)` on JAX arrays."""


def find_loss(loss: object) -> Loss:
    """The loss that the user means by a name or a function."""
    if callable(loss):
        return Custom(Traced(loss))
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)} or a function, but is {loss!r}.")
    return LOSSES[loss]
