"""The order of `solve`'s starts: which plans are tried, for how long, and how the run has ended."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxkan._equations import marching, plans, review, scales
from jaxkan._equations.plans import FRONTS, RIDGES
from jaxkan._equations.problem import Equations, Extras
from jaxkan._equations.refinement import Refinement
from jaxkan._fit.loop import Snapshot
from jaxkan._model.network import Network

# On a smooth solution, twice the knots lower the loss a hundredfold. A gain of less than this factor points
# to fronts, or to noise.
_SMOOTH_GAIN = 10
# The steps that `FRONTS` gets to overtake `RIDGES`. It spends about 40 before its knots have found a front.
_TRIAL_STEPS = 64
# A new model has failed if its loss is over this share of the best constant's, so that its residuals have not
# even halved.
_CONSTANTS_SHARE = 0.25


@dataclasses.dataclass
class Schedule:
    """The schedule of `solve`, for `loop.drive`. All its starts share one budget of `steps`."""

    problem: Equations
    network: Network  # as it was given
    new: bool  # whether that is untrained
    steps: int
    tolerance: float
    refinements: list[Refinement] = dataclasses.field(default_factory=list)
    first_score: float = math.inf

    @property
    def leader(self) -> Refinement:
        return min(self.refinements, key=lambda refinement: refinement.best.score)

    @property
    def _solved(self) -> bool:
        return self.leader.best.score <= self.tolerance**2

    @property
    def _taken(self) -> int:
        return sum(refinement.steps for refinement in self.refinements)

    def _begin(self, problem: Equations, plan: plans.Plan, network: Network, extras: Extras) -> Refinement:
        self.refinements.append(Refinement.of(problem, plan, network, extras))
        return self.refinements[-1]

    def _refine(
        self, refinement: Refinement, until: Callable[[], bool] = lambda: False
    ) -> Iterator[Snapshot]:
        while self._taken < self.steps and not (refinement.ended or self._solved or until()):
            refinement.advance(self.steps - self._taken)
            yield Snapshot((self._taken,), (refinement.team,))

    def snapshots(self) -> Iterator[Snapshot]:
        """Go on from a trained network. For a new one, try `RIDGES`, then `FRONTS`, then marching."""
        if self.new:
            problem, network, extras = scales.initial(self.problem, self.network)
            plan = RIDGES
        else:
            network, extras = self.network, Extras(self.problem.guess)
            problem = scales.with_units(self.problem, network, extras)
            plan = FRONTS if network.layers[0].shape.grid > network.layers[-1].shape.grid else RIDGES
        review.require_finite(problem, network, extras)
        first = self._begin(problem, plan, network, extras)
        self.first_score = first.best.score
        yield Snapshot((0,), (first.team,))
        if self.new and len(network.layers) > 1:
            yield from self._refine(first, lambda: first.at_finest or first.lags(_SMOOTH_GAIN))
            smooth = len(first.scores) > 2 and not first.lags(_SMOOTH_GAIN)
            if self._taken < self.steps and not (self._solved or smooth):
                other = plans.straight(self.network, problem.points, FRONTS.stages(network)[0])
                second = self._begin(problem, FRONTS, other.replace(scaling=network.scaling), extras)
                yield from self._refine(second, lambda: second.steps >= _TRIAL_STEPS)
        yield from self._refine(self.leader)
        if self.new and self._taken < self.steps and self._left() > review.STALLED:
            yield from self._march(problem, network.scaling)

    def _left(self) -> float:
        """The leader's loss, or 0 if that is within the tolerance or is due to noise."""
        return 0 if self._solved else review.unexplained(self.leader.problem, self.leader.best)

    def _march(self, problem: Equations, scaling: np.ndarray) -> Iterator[Snapshot]:
        if (away := marching.distances(problem, self.network.in_features)) is None:
            return
        march = marching.March(problem, self.network, scaling, away)
        for _ in march.rounds(self.steps - self._taken):
            yield Snapshot((self._taken + march.steps,), (march.team,))
        if march.arrived:
            (run,) = march.team.runs
            refinement = self._begin(march.problem, RIDGES, run.network, run.extras)
            refinement.run = refinement.run.replace(checks=run.checks)
            yield from self._refine(refinement)

    def status(self) -> str:
        """How a run that was not interrupted has ended."""
        leader = self.leader
        if not self._solved and leader.best.score > self.first_score * (
            _CONSTANTS_SHARE if self.new else 1 - 1e-9
        ):
            return "poor" if self.new else "unimproved"
        if leader.run.status == "diverged":
            return "diverged"
        if review.undersampled(leader.problem, leader.best, self.tolerance):
            return "undersampled"
        if not (self._solved or leader.ended):
            return "finished"
        left = self._left()
        return "poor" if left > review.POOR else "stalled" if left > review.STALLED else "converged"
