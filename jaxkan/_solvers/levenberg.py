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

# The penalty's first weight lets a curve bend a few times. The loose one leaves it almost free.
_FIRST_SMOOTHNESS, _LOOSE_SMOOTHNESS = 1e-3, 1e-8
# The evidence treats the network as linear in its weights, which understates how far it can bend to noise.
# So each degree of freedom counts this many times.
_CAUTION = 2


class State(NamedTuple):
    damping: float
    smoothness: float
    least: float  # the lowest that the smoothness may go


class _Penalized:
    """An objective plus the layers' penalties. It keeps its last linearisation, for the evidence."""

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
        # The iteration adds its damping to the diagonal of `total`, so that is kept apart.
        self._last = point, data, total, total.diagonal().copy()
        return gradient, total

    def freedom(self, measure: Measure, count: float) -> tuple[float, float]:
        """How many parameters the data determine, and the share of the residuals' freedom that is left.

        The first is the trace of (H + P)^-1 H, for the Hessians H of the loss and P of the penalties.
        """
        point, data, total, diagonal = self._last
        np.fill_diagonal(total, diagonal + 1e-12 * diagonal.max() + 1e-300)
        used = float(np.trace(np.linalg.solve(total, data)) if np.isfinite(total).all() else len(total))
        left = max(1 - used / count, 1e-9)
        if measure.inflation and 0 < used < len(total):
            # Noise that is greatest where rows are fewest is fitted more closely than the average shows.
            left = min(left, max(measure.inflation(point, np.linalg.inv(total)), 1) ** -0.5)
        return used, left


@dataclasses.dataclass(frozen=True)
class Levenberg:
    """A round minimises loss + smoothness * roughness, and then sets the smoothness for the next.

    With g degrees of freedom among n residuals, the data are most probable where
    smoothness * roughness = g * noise / n (MacKay 1992, "Bayesian interpolation").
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
        # Nothing else keeps the edges into a node smooth once the sparsity has silenced it.
        least = max(0.03 * self.sparsity, self.least_smoothness, 1e-20)
        return State(1e-2, first if self.smoothness is None else self.smoothness, least)

    def loosened(self, state: State) -> State | None:
        """The evidence can settle on calling fine detail noise, and only a new start finds that it is not."""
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
        if measure.scatter is None or not np.isfinite(count):  # Akaike's criterion
            expected, noise = measure.loss + _CAUTION * used / count, 0.5
        else:
            # Generalised cross-validation (Craven and Wahba 1979). A linear model's noise would be
            # scatter / left. A network bends further to its residuals, which would lower the smoothness,
            # and so on until it met every row.
            expected, noise = (measure.scatter / left**power for power in (2 * _CAUTION, 1 + _CAUTION))
        if self.smoothness is None and np.isfinite(measure.loss) and np.isfinite(count):
            wanted = _CAUTION * max(used - network.out_features, 0.5) * noise / count
            # A round raises it at most tenfold, and lowers it at most a hundredfold.
            change = max(wanted / max(penalized.roughness(found.point), wanted / 10, 1e-300), 0.01)
            state = state._replace(smoothness=float(np.clip(state.smoothness * change, state.least, 1e3)))
        network = objective.layout.unpack(found.point[: objective.layout.size])
        extras, held_out = objective.extras(found.point), problem.validate(network)
        return state, [Report(network, extras, found.steps, measure, held_out, expected)]
