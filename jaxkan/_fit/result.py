"""What `fit` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxkan._model.modules import KAN


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a model was trained, with all that "auto" and the other defaults came to.

    Attributes:
        optimizer: "lm", "lbfgs", "adam", "optax" for a transformation of your own, or "additive" if no
            network was trained.
        grids: The grids that were trained on. None stands for the model's own.
        restarts: How many initial weights were tried.
        steps: The length of a minibatch run, or the most steps on each grid.
        batch_size: Rows in a step; None for all.
        learning_rate: The peak rate of "adam".
        smoothness: The penalty's weight; or "evidence" or "falling", if it was set during the run.
        rows: The rows of a table, counting copies once.
        held_out: How many of those were kept from training, to choose the best model on.
        far_targets: How many targets lay so far from all others that their pull was limited.
        additive: Whether a sparse additive model was returned, since the network did not beat it.
    """

    optimizer: str
    grids: tuple[int, ...] | None = None
    restarts: int = 1
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    smoothness: float | str = 0.0
    rows: int | None = None
    held_out: int = 0
    far_targets: int = 0
    additive: bool = False

    replace = dataclasses.replace


@dataclasses.dataclass(frozen=True)
class FitResult:
    """A trained model, and how it got there.

    Attributes:
        model: The new `KAN`. If a `KANLayer` was trained, it is one too, though its type says `KAN`.
        history: Arrays with one entry for each check of the run: "step", "grid", "loss", and with
            validation rows "validation_loss". Losses are in the data's units, without penalties.
        status: "finished" after all its steps, or "converged" when it stopped gaining. Otherwise
            "unimproved" when `model` is the one that was given, "poor" when it is worse than a
            constant, "exhausted" when the data ended before `steps`, "diverged" when it is the
            last good one before the loss blew up, or "interrupted". `solve` adds "stalled", when it
            stopped gaining with residuals left, and "undersampled", when they are large between its points.
        optimizer: "lm", "lbfgs", "adam", "optax" or "additive", as in the recipe.
        recipe: A `Recipe`: what the defaults came to.
        unknowns: The constants that `solve` found.
        residuals: From `solve`, each condition's root mean squared residual, as a share of the solution.
    """

    model: KAN
    history: dict[str, np.ndarray]
    status: str
    optimizer: str
    recipe: Recipe
    unknowns: dict[str, Any] = dataclasses.field(default_factory=dict)
    residuals: tuple[float, ...] = ()


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`. `result` holds the progress: a `FitResult`, or a list from `fit_many`."""

    def __init__(self, result: Any) -> None:
        super().__init__("Training was interrupted. This exception's `result` holds the model so far.")
        self.result = result


_Result = TypeVar("_Result", FitResult, list[FitResult])


def delivered(result: _Result, error: BaseException | None) -> _Result:
    """Return the result. If an `error` cut the run short, raise that instead, with the result attached."""
    if error is None:
        return result
    if isinstance(error, KeyboardInterrupt):
        raise Interrupted(result) from None
    vars(error)["result"] = result
    error.add_note("Training stopped here. This exception's `result` holds the model so far.")
    raise error


class Check(NamedTuple):
    """One entry of a history."""

    step: int
    grid: int
    loss: float
    validation_loss: float


def history(checks: Sequence[Check], validated: bool = False) -> dict[str, np.ndarray]:
    """The checks as the arrays of `FitResult.history`."""
    step, grid, *losses = np.array(checks, float).reshape(-1, 4).T
    columns = [step.astype(int), grid.astype(int), *losses]
    return dict(zip(Check._fields, columns[: 3 + validated], strict=False))
