"""Levenberg-Marquardt on a network, with the weight of its smoothness penalty set by the evidence."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import LeastSquares, Measure, Objective
from jaxkan._solvers import marquardt
from jaxkan._solvers.solver import Guess, Report, Request

# Initial weights of the smoothness penalty. The first lets a curve bend a few times. The second leaves it
# almost free, and is for exact data and for second tries.
_FIRST_SMOOTHNESS, _LOOSE_SMOOTHNESS = 1e-3, 1e-8
# The evidence treats the network as linear in its weights, which understates how closely it can fit noise. So
# each effective parameter is counted this many times.
_CAUTION = 2


class State(NamedTuple):
    damping: float
    smoothness: float
    least: float  # the lowest that the smoothness may go


class _Penalized:
    """An objective plus the layers' penalties. It keeps its last Hessians, from which `freedom` is computed.

    With `keep_untouched`, the weights that no row depends on are held fixed.
    """

    def __init__(self, objective: Objective, penalties: list[Penalty], keep_untouched: bool) -> None:
        self._objective, self._penalties, self._keep_untouched = objective, penalties, keep_untouched
        self._layout = layout = objective.layout
        self._rough = layout.matrix([2 * one.roughness for one in penalties if one.roughness is not None])
        sparse = penalties[0].variance is not None
        self._variance = layout.matrix([one.variance for one in penalties]) if sparse else None

    def roughness(self, point: np.ndarray) -> float:
        return point[: self._layout.size] @ self._rough @ point[: self._layout.size] / 2

    def _with_weights(self, point: np.ndarray) -> list[tuple[Penalty, np.ndarray]]:
        layers = self._layout.unpack(point).layers
        return [(penalty, layer.weight) for penalty, layer in zip(self._penalties, layers, strict=True)]

    def value(self, point: np.ndarray) -> float:
        if self._variance is None:
            return self._objective.value(point) + self.roughness(point)
        return self._objective.value(point) + sum(term(weight) for term, weight in self._with_weights(point))

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gradient, data = self._objective.linearize(point)
        layout, size, total = self._layout, self._layout.size, data.copy()
        total[:size, :size] += self._rough
        gradient[:size] += self._rough @ point[:size]
        if self._variance is not None:
            parabolas = (term.parabolas(weight) for term, weight in self._with_weights(point))
            slopes, curvatures = map(layout.spread, zip(*parabolas, strict=True))
            gradient[:size] += slopes * (self._variance @ point[:size])
            total[:size, :size] += curvatures[:, None] * self._variance
        fixed = np.flatnonzero(layout.fixed | (self._keep_untouched & (data.diagonal()[:size] == 0)))
        gradient[fixed] = total[fixed] = total[:, fixed] = data[fixed] = data[:, fixed] = 0
        total[fixed, fixed] = 1
        # `minimize` adds its damping to the diagonal of `total` in place, so a copy of the diagonal is kept.
        self._last = point, data, total, total.diagonal().copy()
        return gradient, total

    def freedom(self, measure: Measure, count: float) -> tuple[float, float]:
        """The effective number of parameters g, and the share 1 - g / count of the residuals' freedom left.

        g = trace((H + P)^-1 H), where H is the Hessian of the loss and P that of the penalties (MacKay 1992).
        """
        point, data, total, diagonal = self._last
        np.fill_diagonal(total, diagonal + 1e-12 * diagonal.max() + 1e-300)
        used = float(np.trace(np.linalg.solve(total, data)) if np.isfinite(total).all() else len(total))
        left = max(1 - used / count, 1e-9)
        if measure.inflation and 0 < used < len(total):
            # Where rows are few and noisy, the fit follows the noise more closely than the average leverage g
            # / count shows. The leave-one-out error measures that.
            left = min(left, max(measure.inflation(point, np.linalg.inv(total)), 1) ** -0.5)
        return used, left


@dataclasses.dataclass(frozen=True)
class Levenberg:
    """Levenberg-Marquardt as a `FullBatchSolver`.

    A round minimises loss + smoothness * roughness, and then updates the smoothness for the next round. With
    g effective parameters and n residuals, the evidence (the marginal likelihood) is highest where

        smoothness * roughness = g * noise variance / n

    (MacKay 1992, "Bayesian interpolation"). The update is the fixed-point iteration of that equation.
    """

    smoothness: float | None = None  # None sets it from the evidence
    sparsity: float = 0.0
    least_smoothness: float = 0.0
    keep_untouched: bool = False
    round_steps: int = 12
    tolerance: float = 1e-4

    # A matrix of this size takes 800 MB, and a round holds four.
    most_parameters: ClassVar[float] = 10_000
    most_steps: ClassVar[int] = 96
    second_order: ClassVar[bool] = True

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request.smoothness, request.sparsity, request.least_smoothness, request.keep_untouched)

    def init(self, problem: LeastSquares, networks: Sequence[Network]) -> State:
        first = _FIRST_SMOOTHNESS if np.isfinite(problem.count) else _LOOSE_SMOOTHNESS
        # Once the sparsity penalty has switched a node off, the data no longer shape the edges into it. A
        # floor in proportion to that penalty keeps them smooth.
        least = max(0.03 * self.sparsity, self.least_smoothness, 1e-20)
        return State(1e-2, first if self.smoothness is None else self.smoothness, least)

    def loosened(self, state: State) -> State | None:
        """The state with almost no smoothness, or None if it has little already or the user has set it.

        The evidence has local maxima at which fine detail counts as noise. Only a new start leaves those.
        """
        loose = max(_LOOSE_SMOOTHNESS, self.least_smoothness)
        if self.smoothness is not None or state.smoothness < 100 * loose:
            return None
        return state._replace(smoothness=loose, least=min(state.least, loose))

    def step(
        self, state: State, problem: LeastSquares, guesses: Sequence[Guess], steps: int
    ) -> tuple[State, list[Report]]:
        ((network, extras, penalties),) = guesses
        objective = problem.objective(network, extras)
        penalized = _Penalized(objective, penalties, self.keep_untouched)
        with marquardt.threads_for(objective.layout.size):
            found = marquardt.minimize(
                penalized.value,
                penalized.linearize,
                objective.start,
                steps,
                damping=state.damping,
                tolerance=self.tolerance,
                # An objective may know more of its shape than the Gauss-Newton matrix tells.
                geometry=getattr(objective, "geometry", None),
            )
            measure = objective.measure(found.point)
            count = measure.effective_count or problem.count
            used, left = penalized.freedom(measure, count) if np.isfinite(count) else (0.0, 1.0)
        state = state._replace(damping=min(max(found.damping, 1e-14), 1e-2))
        if measure.scatter is None or not np.isfinite(count):
            # Akaike's criterion. The loss is a negative log-likelihood, like a squared error of variance 1/2.
            expected, noise = measure.loss + _CAUTION * used / count, 0.5
        else:
            # Generalised cross-validation expects an error of scatter / left^2 on new rows (Craven and Wahba
            # 1979), and a linear model's noise variance is scatter / left. Both get higher powers here. A
            # network fits its residuals more closely than that, so the plain estimate would lower the
            # smoothness round after round, until the network interpolated the rows.
            expected, noise = (measure.scatter / left**power for power in (2 * _CAUTION, 1 + _CAUTION))
        if self.smoothness is None and np.isfinite(measure.loss) and np.isfinite(count):
            wanted = _CAUTION * max(used - network.out_features, 0.5) * noise / count
            # A round raises it at most tenfold, and lowers it at most a hundredfold.
            change = max(wanted / max(penalized.roughness(found.point), wanted / 10, 1e-300), 0.01)
            state = state._replace(smoothness=float(np.clip(state.smoothness * change, state.least, 1e3)))
        network = objective.layout.unpack(found.point[: objective.layout.size])
        extras, held_out = objective.extras(found.point), problem.validate(network)
        return state, [Report(network, extras, found.steps, measure, held_out, expected)]
