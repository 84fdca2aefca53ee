"""What `fit` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan._model.network import Network


@dataclasses.dataclass(frozen=True)
class FitResult:
    """A trained model, and how it got there.

    Attributes:
        model: The new model.
        history: Arrays with one entry for each check of the run: "step", "grid", "loss", and with
            validation rows "validation_loss". Losses are in the data's units, without penalties.
        status: "finished" after all its steps, "converged" when it stopped gaining, "diverged"
            when `model` is the last good one before the loss blew up, or "interrupted".
        optimizer: "lm", "lbfgs", "adam", or "optax" for a transformation of your own.
    """

    model: Any
    history: dict[str, np.ndarray]
    status: str
    optimizer: str


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`. `result` holds the progress: a `FitResult`, or a list from `fit_many`."""

    def __init__(self, result: Any) -> None:
        super().__init__("Training was interrupted. This exception's `result` holds the model so far.")
        self.result = result


class Check(NamedTuple):
    """One entry of a history, with losses in the loss's unit."""

    step: int
    grid: int
    loss: float
    validation_loss: float


class Outcome(NamedTuple):
    """What a solver hands back for one model. A lower `score` is a better run."""

    network: Network
    checks: Sequence[Check]
    status: str
    score: float


def history(checks: Sequence[Check], unit: np.ndarray, validated: bool) -> dict[str, np.ndarray]:
    step, grid, *losses = np.array(checks, float).reshape(-1, 4).T
    scaled = [values * np.mean(unit**2) for values in losses]
    columns = [step.astype(int), grid.astype(int), *scaled]
    return dict(zip(Check._fields, columns[: 3 + validated], strict=False))
