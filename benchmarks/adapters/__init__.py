"""One small file per implementation, each with a function `build(task) -> Calls`.

An adapter is only ever loaded in its implementation's own process, so it may import what it likes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Task:
    """A cubic KAN to build, and its data.

    Attributes:
        widths: Nodes per layer, inputs first.
        grid: Intervals per spline.
        x: Inputs in (-1, 1), float32, shape (batch, widths[0]).
        y: Targets, float32, shape (batch, widths[-1]).
        device: "cpu" or "gpu".
    """

    widths: tuple[int, ...]
    grid: int
    x: np.ndarray
    y: np.ndarray
    device: str


@dataclass(frozen=True)
class Calls:
    """What is timed. Each call returns only when the device has finished.

    Attributes:
        forward: Evaluates the model on `task.x`, and returns the outputs.
        gradient: Differentiates the mean squared error with respect to every parameter.
        step: Takes that gradient and one Adam step.
        device_name: The accelerator's name, on a GPU.
        device_peak: Returns the most bytes held on the accelerator so far, on a GPU.
        exact: Evaluates the model on some rows of inputs in float64, to check `forward` against.
        is_model: False for calls whose results mean nothing, and so are not checked.
    """

    forward: Callable[[], object]
    gradient: Callable[[], object]
    step: Callable[[], object]
    device_name: str = ""
    device_peak: Callable[[], int] | None = None
    exact: Callable[[np.ndarray], np.ndarray] | None = None
    is_model: bool = True
