"""The Levenberg-Marquardt iteration. It steers on the host; the callbacks do the heavy work."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    damping: float
    steps: int
    converged: bool


def minimize(
    objective: Callable[[np.ndarray], float],
    linearize: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    point: np.ndarray,
    steps: int,
    *,
    damping: float = 1e-2,
    tolerance: float = 1e-6,
    metric: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Minimum:
    """Take up to `steps` steps, each of which lowers the objective.

    Args:
        objective: The value at a point. NaN counts as too high.
        linearize: The gradient and a positive semidefinite Hessian, at the point that `objective`
            was last given.
        point: Where to start.
        steps: The most steps.
        damping: The initial weight of a step's squared length.
        tolerance: Stop when three steps in a row each gain less than this share of the value.
        metric: From the Hessian, the matrix that measures a step's squared length. The default is
            the identity.
    """
    value, slow = objective(point), 0
    for step in range(steps):
        gradient, hessian = linearize(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(hessian).all()):
            return Minimum(point, value, damping, step, True)
        length = np.eye(len(point)) if metric is None else metric(hessian)
        for attempt in range(1, 12):
            factor, failed = scipy.linalg.lapack.dpotrf(
                (hessian + damping * length).T, clean=0, overwrite_a=1
            )
            if not failed:
                move = -scipy.linalg.lapack.dpotrs(factor, gradient)[0]
                gain = value - (trial := objective(point + move))
                if gain > 0:
                    break
            damping *= 2.0**attempt
        else:
            return Minimum(point, value, min(damping, 1.0), step, True)
        # Nielsen's rule: damp less as the quadratic model predicts the gain better.
        agreement = min(2 * gain / max(move @ (damping * (length @ move) - gradient), 1e-300), 1.0)
        damping = max(damping * max(1 / 5, 1 - (2 * agreement - 1) ** 3), 1e-30)
        slow = slow + 1 if gain < tolerance * abs(value) else 0
        point, value = point + move, trial
        if slow == 3:
            return Minimum(point, value, damping, step + 1, True)
    return Minimum(point, value, damping, steps, False)
