"""The Levenberg-Marquardt iteration, in NumPy, for any objective that gives its Gauss-Newton matrix."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import threadpoolctl


class Minimum(NamedTuple):
    point: np.ndarray
    value: float
    damping: float
    steps: int
    converged: bool


class Geometry(NamedTuple):
    """A metric for the damping, and geodesic acceleration (Transtrum and Sethna 2012).

    The acceleration lets steps follow a curved valley. With the damped Hessian A, a step v becomes v - A^-1
    bend(v) / 2.
    """

    metric: np.ndarray  # a step's squared length is v . metric . v
    # The gradient, with the residuals' second derivative along v in place of the residuals.
    bend: Callable[[np.ndarray], np.ndarray]


@functools.cache
def _thread_pools() -> "threadpoolctl.ThreadpoolController":
    import scipy.linalg  # noqa: F401 (so that its BLAS is found too)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def threads_for(size: int) -> contextlib.AbstractContextManager[object]:
    """A context that limits BLAS threads, for a problem with `size` parameters.

    Idle BLAS threads spin, so more threads than free cores cost tenfold. A small problem gets one thread, and
    a large one up to half the cores.
    """
    pools = _thread_pools().select(user_api="blas")
    allowed = min((pool["num_threads"] for pool in pools.info()), default=1)
    return pools.limit(limits=1 if size < 500 else min(allowed, max((os.cpu_count() or 1) // 2, 1)))


def minimize(
    objective: Callable[[np.ndarray], float],
    linearize: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    point: np.ndarray,
    steps: int,
    *,
    damping: float = 1e-2,
    tolerance: float = 1e-6,
    scaled: bool = False,
    geometry: Geometry | None = None,
) -> Minimum:
    """Take up to `steps` steps, each of which lowers the objective.

    A step solves (H + damping * D) step = -gradient, where D is the identity, H's diagonal or the
    geometry's metric (Nocedal and Wright, section 10.3). The damping rises until the step gains.

    Args:
        objective: The value at a point. NaN counts as too high.
        linearize: The gradient and a positive semidefinite Hessian, at the point that `objective`
            was last given. The Hessian is overwritten.
        point: Where to start.
        steps: The most steps.
        damping: The initial weight of a step's squared length.
        tolerance: Stop when three steps in a row each gain less than this share of the value.
        scaled: Measure a step by the Hessian's diagonal, for parameters of unlike units.
        geometry: Another measure of a step, and the curvature by which to correct it.
    """
    from scipy.linalg.blas import dtrsv

    value, slow = objective(point), 0
    for step in range(steps):
        gradient, hessian = linearize(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(hessian).all()):
            return Minimum(point, value, damping, step, True)
        diagonal = hessian.diagonal().copy()
        length = diagonal + 1e-9 * diagonal.max() if scaled else np.ones(len(point))
        for attempt in range(1, 12):
            with contextlib.suppress(np.linalg.LinAlgError):
                # NumPy factorises, since SciPy has a second BLAS whose threads would fight the first's.
                if geometry is None:
                    np.fill_diagonal(hessian, diagonal + damping * length)
                factor = np.linalg.cholesky(hessian + damping * geometry.metric if geometry else hessian).T
                move = -dtrsv(factor, dtrsv(factor, gradient, trans=1))
                moved, pull = point + move, geometry.metric @ move if geometry else length * move
                if geometry:
                    turn = -dtrsv(factor, dtrsv(factor, geometry.bend(move), trans=1))
                    # A correction that is longer than the step shows that the second-order expansion has
                    # failed.
                    moved += turn / 2 if turn @ geometry.metric @ turn < move @ pull else 0
                gain = value - (trial := objective(moved))
                if gain > 0:
                    break
            damping *= 2.0**attempt
        else:
            return Minimum(point, value, min(damping, 1.0), step, True)
        # The update of Nielsen (1999), from the ratio of the actual gain to that which the quadratic model
        # predicts: damping *= max(1/5, 1 - (2 ratio - 1)^3). His floor is 1/3.
        agreement = min(2 * gain / max(move @ (damping * pull - gradient), 1e-300), 1.0)
        damping = max(damping * max(1 / 5, 1 - (2 * agreement - 1) ** 3), 1e-30)
        slow = slow + 1 if gain < tolerance * abs(value) else 0
        point, value = moved, trial
        if slow == 3:
            return Minimum(point, value, damping, step + 1, True)
    return Minimum(point, value, damping, steps, False)
