"""Levenberg-Marquardt on a network, with its smoothness set by the evidence."""

import copy
from typing import Any

import numpy as np

from jaxkan._model.network import Network
from jaxkan._training import marquardt
from jaxkan._training.gauss_newton import Problem
from jaxkan._training.losses import Rows
from jaxkan._training.options import Options
from jaxkan._training.penalties import Penalty

_FIRST_SMOOTHNESS, _LOOSE_SMOOTHNESS = 1e-3, 1e-8
# Fewer rows say nothing about their noise, and are taken as exact.
_FEWEST_ROWS = 10
# The evidence treats the network as linear in its weights, which understates how far it can bend to noise.
_CAUTION = 2


class Levenberg:
    """One run's state between stretches of steps."""

    stretch, stretches = 12, 8  # steps between renewals of knots and penalties, and how many on a grid

    def __init__(self, options: Options, unit: np.ndarray) -> None:
        self._loss, self._unit, self._damping = options.loss, unit, 1e-2
        # Nothing else keeps the edges into a node smooth once the sparsity has silenced it.
        self._least = max(0.03 * options.sparsity, 1e-20)
        self._adapts = options.smoothness is None
        self.smoothness = _FIRST_SMOOTHNESS if options.smoothness is None else options.smoothness

    def loosened(self) -> "Levenberg | None":
        """A copy that allows far rougher curves, if the smoothness is ours to set and is not low already.

        The evidence can settle on calling fine detail noise, and only a new start finds that it is not.
        """
        if not self._adapts or self.smoothness < 1e-6:
            return None
        other = copy.copy(self)
        other.smoothness, other._least = _LOOSE_SMOOTHNESS, min(self._least, _LOOSE_SMOOTHNESS)
        return other

    @staticmethod
    def seconds(network: Network, rows: int) -> float:
        """Roughly what one step takes on two cores. Budgets use this, not the clock, so that runs repeat."""
        size, nodes = network.size, sum(layer.shape.inputs for layer in network.layers)
        per_row = 1e-7 * nodes + network.out_features * size * (1e-9 + size * 1.5e-11)
        return 2e-4 * len(network.layers) + rows * per_row + size**2 * (2e-8 + 2e-11 * size)

    def measure(self, network: Network, rows: Rows) -> float:
        problem = Problem(network, rows, self._loss, self._unit)
        return problem.value(problem.pack(network))

    def advance(
        self, network: Network, rows: Rows, terms: list[Penalty], steps: int
    ) -> tuple[Network, float, float, int]:
        """The network after at most `steps`, its loss, that expected on new rows, and the steps taken."""
        problem = Problem(network, rows, self._loss, self._unit)
        rough = problem.matrix([2 * term.roughness for term in terms] if self.smoothness else [])
        sparse = terms[0].variance is not None
        variance = problem.matrix([term.variance for term in terms]) if sparse else None
        last: list[Any] = []

        def objective(point: np.ndarray) -> float:
            value = problem.value(point)
            return value + sum(
                term(layer.weight) for term, layer in zip(terms, problem.network.layers, strict=True)
            )

        def linearize(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient, matrix = problem.linearize(point)
            forms = rough
            gradient += forms @ point
            if sparse:
                pairs = zip(terms, problem.network.layers, strict=True)
                slopes, bends = zip(*(term.parabolas(layer.weight) for term, layer in pairs), strict=True)
                gradient += problem.spread(slopes) * (variance @ point)
                forms = rough + problem.spread(bends)[:, None] * variance
            last[:] = matrix, forms
            return gradient, matrix + forms

        with marquardt.threads_for(problem.size):
            point = problem.pack(network)
            found = marquardt.minimize(
                objective, linearize, point, steps, damping=self._damping, tolerance=1e-4
            )
            loss, freedom = problem.value(found.point), _degrees_of_freedom(*last)
        self._damping = min(max(found.damping, 1e-14), 1e-2)
        count = len(rows.x) * (1 if self._loss.kind == "multiclass" else network.out_features)
        left = max(1 - freedom / count, 1e-3)
        if len(rows.x) < _FEWEST_ROWS:
            self.smoothness = _LOOSE_SMOOTHNESS if self._adapts else self.smoothness
            return problem.network, loss, loss, found.steps
        if self._adapts and np.isfinite(loss):
            # MacKay's update: the prior's weight at which the data are most probable.
            noise = loss / left if self._loss.kind == "mse" else 0.5
            wanted = _CAUTION * max(freedom - network.out_features, 0.5) * noise / count
            change = wanted / max(found.point @ rough @ found.point / 2, 1e-300)
            self.smoothness = float(np.clip(self.smoothness * np.clip(change, 0.01, 10), self._least, 1e3))
        # Generalised cross-validation, or Akaike's criterion.
        mse = self._loss.kind == "mse"
        expected = loss / left ** (2 * _CAUTION) if mse else loss + _CAUTION * freedom / count
        return problem.network, loss, expected, found.steps


def _degrees_of_freedom(matrix: np.ndarray, penalty: np.ndarray) -> float:
    """How many parameters the data determine: the trace of `matrix / (matrix + penalty)`."""
    total = matrix + penalty
    total[np.diag_indices_from(total)] += 1e-12 * total.diagonal().max() + 1e-300
    return float(np.trace(np.linalg.solve(total, matrix)) if np.isfinite(total).all() else len(total))
