"""Levenberg-Marquardt on a network, with its smoothness set by the evidence."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan._model.network import Network
from jaxkan._problems.problem import LeastSquares
from jaxkan._solvers import marquardt
from jaxkan._solvers.solver import Guess, Report

_FIRST_SMOOTHNESS, _LOOSE_SMOOTHNESS = 1e-3, 1e-8
# The evidence treats the network as linear in its weights, which understates how far it can bend to noise.
_CAUTION = 2


class State(NamedTuple):
    damping: float
    smoothness: float
    least: float  # the lowest that the smoothness may go


@dataclasses.dataclass(frozen=True)
class Levenberg:
    smoothness: float | None = None  # None sets it from the evidence
    sparsity: float = 0.0
    keep_unseen: bool = False  # whether weights that no row depends on stay as they are
    least: float = 1e-20  # the lowest smoothness that the evidence may set
    stretch: int = 12
    tolerance: float = 1e-4
    scaled: bool = False

    def init(self, problem: LeastSquares, networks: Sequence[Network]) -> State:
        first = _FIRST_SMOOTHNESS if np.isfinite(problem.count) else _LOOSE_SMOOTHNESS
        # Nothing else keeps the edges into a node smooth once the sparsity has silenced it.
        least = max(0.03 * self.sparsity, self.least)
        return State(1e-2, first if self.smoothness is None else self.smoothness, least)

    def loosened(self, state: State) -> State | None:
        """The evidence can settle on calling fine detail noise, and only a new start finds that it is not."""
        if self.smoothness is not None or state.smoothness < 100 * max(_LOOSE_SMOOTHNESS, self.least):
            return None
        loose = max(_LOOSE_SMOOTHNESS, self.least)
        return state._replace(smoothness=loose, least=min(state.least, loose))

    def step(
        self, state: State, problem: LeastSquares, guesses: Sequence[Guess], steps: int
    ) -> tuple[State, list[Report]]:
        ((network, extras, terms),) = guesses
        objective = problem.objective(network, extras)
        layout, size = objective.layout, objective.layout.size
        rough = layout.matrix([2 * term.roughness for term in terms if term.roughness is not None])
        variance = None if terms[0].variance is None else layout.matrix([term.variance for term in terms])
        last: list[Any] = []

        def value(point: np.ndarray) -> float:
            if variance is None:
                return objective.value(point) + point[:size] @ rough @ point[:size] / 2
            pairs = zip(terms, layout.unpack(point).layers, strict=True)
            return objective.value(point) + sum(term(layer.weight) for term, layer in pairs)

        def linearize(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient, matrix = objective.linearize(point)
            total = matrix.copy()
            total[:size, :size] += rough
            gradient[:size] += rough @ point[:size]
            if variance is not None:
                pairs = zip(terms, layout.unpack(point).layers, strict=True)
                slopes, bends = zip(*(term.parabolas(layer.weight) for term, layer in pairs), strict=True)
                gradient[:size] += layout.spread(slopes) * (variance @ point[:size])
                total[:size, :size] += layout.spread(bends)[:, None] * variance
            fixed = np.flatnonzero(layout.fixed | (self.keep_unseen & (matrix.diagonal()[:size] == 0)))
            gradient[fixed] = total[fixed] = total[:, fixed] = matrix[fixed] = matrix[:, fixed] = 0
            total[fixed, fixed] = 1
            last[:] = matrix, total, total.diagonal().copy(), point
            return gradient, total

        with marquardt.threads_for(size):
            # An objective may know more of its shape than the Gauss-Newton matrix tells.
            geometry = getattr(objective, "geometry", None)
            found = marquardt.minimize(
                value,
                linearize,
                objective.start,
                steps,
                damping=state.damping,
                tolerance=self.tolerance,
                scaled=self.scaled,
                geometry=geometry,
            )
            measure, point = objective.measure(found.point), found.point[:size]
            freedom = _degrees_of_freedom(*last[:3]) if np.isfinite(problem.count) else 0.0
        state, share = state._replace(damping=min(max(found.damping, 1e-14), 1e-2)), freedom / problem.count
        left = max(1 - share, 1e-9)
        if measure.inflation and 0 < freedom < len(last[1]):
            # Noise that is greatest where rows are fewest is fitted more closely than the average shows.
            with marquardt.threads_for(size):
                left = min(left, max(measure.inflation(last[3], np.linalg.inv(last[1])), 1) ** -0.5)
        # Akaike's criterion, or generalised cross-validation (Craven and Wahba 1979).
        cost = measure.loss + _CAUTION * share
        expected = cost if measure.scatter is None else measure.scatter / left ** (2 * _CAUTION)
        if self.smoothness is None and np.isfinite(measure.loss) and np.isfinite(problem.count):
            # The prior's weight at which the data are most probable (MacKay 1992, "Bayesian interpolation").
            # A linear model's noise would be `scatter / left`. A network bends further to its residuals,
            # which would lower the prior, and so on until it met every row.
            noise = 0.5 if measure.scatter is None else measure.scatter / left ** (1 + _CAUTION)
            wanted = _CAUTION * max(freedom - network.out_features, 0.5) * noise / problem.count
            change = max(wanted / max(point @ rough @ point / 2, wanted / 10, 1e-300), 0.01)
            state = state._replace(smoothness=float(np.clip(state.smoothness * change, state.least, 1e3)))
        network, extras = layout.unpack(point), objective.extras(found.point)
        held_out = problem.validate(network)
        expected = expected if np.isfinite(problem.count) else measure.loss
        return state, [Report(network, extras, found.steps, measure, held_out, expected)]


def _degrees_of_freedom(matrix: np.ndarray, total: np.ndarray, diagonal: np.ndarray) -> float:
    """How many parameters the data determine: the trace of `matrix / total`, with `total` undamped."""
    np.fill_diagonal(total, diagonal + 1e-12 * diagonal.max() + 1e-300)
    return float(np.trace(np.linalg.solve(total, matrix)) if np.isfinite(total).all() else len(total))
