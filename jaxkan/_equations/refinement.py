"""One start of `solve`: rounds of Levenberg-Marquardt on ever finer grids, until they gain no more."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxkan._equations import knots, plans, sampling
from jaxkan._equations.conditions import is_small
from jaxkan._equations.plans import Plan
from jaxkan._equations.problem import Equations, Extras
from jaxkan._fit.loop import Kept, Run, Team, play
from jaxkan._model.network import Network
from jaxkan._problems.problem import Round
from jaxkan._solvers.levenberg import Levenberg

# A round is short, because its sample of points and its end knots go out of date. It also ends after three
# steps in a row that each gain under 2%.
_SOLVER = Levenberg(smoothness=0.0, round_steps=8, tolerance=0.02)
# On the finest grids, a round counts as slow unless it lowers the best score by 10%.
_PROGRESS = 0.9
# The number of slow rounds in a row that end a refinement. Adaptive knots get more, since the loss needs a
# few rounds to recover whenever they move.
_SLOW_ROUNDS, _SLOW_ROUNDS_ADAPTING = 2, 5
# Two refinements that each gain less than this factor show that the grid is not what limits the loss.
_LEAST_GAIN = 1.05
# The number of rounds after which adaptive knots on the finest grids are placed again. It doubles each time,
# because new knots raise the loss tenfold or more, and matter less as a front settles.
_FIRST_WAIT = 3


def start(problem: Equations, network: Network, extras: Extras) -> Team:
    """A team of one run, which begins at this network."""
    return Team((Run(network, extras, problem.loss(network, extras)),), _SOLVER.init(problem, [network]))


def one_round(problem: Equations, team: Team, round_: Round) -> Team:
    """Run a round.

    Then apply the shift of the knots that it found, and extend them over the hidden values.
    """
    team = play(problem, _SOLVER, team, round_)
    (run,) = team.runs
    if run.status == "diverged":
        return team
    pairs = zip(run.network.layers, run.extras.slid, strict=True)
    layers = tuple(layer.replace(knots=layer.knots + slid[:, None]) for layer, slid in pairs)
    network = knots.covered(run.network.replace(layers=layers), problem.points)
    return team._replace(runs=(run.replace(network=network),))


def steps_of(team: Team) -> int:
    (run,) = team.runs
    return run.checks[-1].step if run.checks else 0


def _score(problem: Equations, network: Network, loss: float) -> float:
    """The loss to expect on new points: loss / (1 - parameters / residuals)^2.

    That is generalised cross-validation (Craven and Wahba 1979). The ratio is capped at 1/2.
    """
    return loss / (1 - min(network.size / problem.size, 0.5)) ** 2


@dataclasses.dataclass
class Refinement:
    """The training of one start under one `Plan`, from its coarsest grids to its finest."""

    problem: Equations
    plan: Plan
    team: Team
    stages: list[plans.Grids]  # the finer grids that are still to come
    best: Kept
    first_units: Sequence[np.ndarray]  # the residuals' units at the start
    ended: bool = False
    at_finest: bool = False  # whether it has reached its last grids
    rounds: int = 0  # since the knots were placed
    wait: int = _FIRST_WAIT
    slow: int = 0  # rounds in a row on the last grids that gained little
    scores: list[float] = dataclasses.field(default_factory=list)  # the best, at the end of each stage

    @classmethod
    def of(cls, problem: Equations, plan: Plan, network: Network, extras: Extras) -> Self:
        problem = problem.replace(sobolev_weights=plan.sobolev_weights(network), sliding=plan.fronts)
        team = start(problem, network, extras)
        best = Kept(network, extras, _score(problem, network, team.runs[0].score))
        return cls(problem, plan, team, plan.stages(network)[1:], best, problem.units)

    @property
    def run(self) -> Run:
        return self.team.runs[0]

    @run.setter
    def run(self, run: Run) -> None:
        self.team = self.team._replace(runs=(run,))

    @property
    def steps(self) -> int:
        return steps_of(self.team)

    @property
    def _adapts(self) -> bool:
        """Whether knots gather where the curves bend, which they do only if the first layer holds the detail.

        Hidden values keep moving, so such knots in a later layer would not stay on their feature.
        """
        return self.plan.layer % len(self.best.network.layers) == 0

    def lags(self, factor: float) -> bool:
        """Whether each of the last two refinements lowered the score by less than this factor."""
        last = self.scores[-3:]
        return len(last) == 3 and last[0] < factor * last[1] and last[1] < factor * last[2]

    def advance(self, steps: int) -> None:
        """Run one round of at most `steps` steps, and go on to finer grids if it gained little."""
        before, steps = self.run, min(steps, _SOLVER.round_steps)
        due = self.steps + steps
        loss = min(before.score, self.best.score)
        problem = self.problem.replace(gap_loss=loss if self.plan.fronts else 0)
        self.team = one_round(problem, self.team, Round(steps, smoothness=self.plan.prior * loss))
        if self.run.status == "diverged":  # A point that the round did not train on has no residual any more.
            self.ended = True
            return
        # A loss on all points that doubles is more than sampling noise: the round has overfitted its sample.
        if overfitted := self.run.score > 2 * before.score:
            # Undo the round, but keep its priorities, so that the next sample has the points at which it
            # failed.
            extras = self.run.extras._replace(unknowns=before.extras.unknowns)
            self.run = self.run.replace(network=before.network, extras=extras, score=before.score)
        score, self.rounds = _score(self.problem, self.run.network, self.run.score), self.rounds + 1
        self.slow = (
            self.slow + 1 if (self.at_finest or overfitted) and score > _PROGRESS * self.best.score else 0
        )
        if score < self.best.score:
            self.best = Kept(self.run.network, self.run.extras, score)
        if not overfitted and (self.steps < due or self.plan.patience * self.run.score > before.score):
            self._regrid()
        if self._adapts:  # A front gains little until the knots resolve it.
            self.ended = self.slow >= _SLOW_ROUNDS_ADAPTING
        else:
            self.ended = self.slow >= _SLOW_ROUNDS or self.lags(_LEAST_GAIN)

    def _regrid(self) -> None:
        """Go on to finer grids.

        On the finest, place adaptive knots again, since a front sharpens and moves.
        """
        network, points = self.run.network, self.problem.points
        inputs, grids = knots.layer_inputs(network, points), None
        if not self.at_finest:
            self.scores.append(self.best.score)
            grids = self._finer(network, inputs)
            self.at_finest = grids is None
        if self.at_finest and self._adapts and self.rounds >= self.wait:
            grids, self.wait = (network.grid,), 2 * self.wait
            if self.plan.fronts:
                self._downweight_fronts(network)
        if grids is None:
            return
        for index, grid in enumerate(grids):
            layer = knots.place(network.layers[index], inputs[index], grid, self._adapts and not index)
            network = network.with_layer(index, layer)
        network, self.rounds = knots.covered(network, points), 0
        self.run = self.run.replace(network=network, score=self.problem.loss(network, self.run.extras))

    def _downweight_fronts(self, network: Network) -> None:
        """Lower the weight of an equation's residuals where the knots have gathered, by widening their units.

        A residual there changes sign within a short distance, and so causes only a small error in u. At full
        weight, the solver would trade it for smooth residuals elsewhere, which add up and move the front.
        """
        conditions, units = self.problem.programs.conditions, []
        for condition, unit in zip(conditions, self.first_units, strict=True):
            leverage = sampling.leverage(network, condition.points[:, : network.in_features])
            units.append(unit if is_small(condition, conditions) else unit * np.maximum(leverage, 1)[:, None])
        self.problem, (network, extras, _) = self.problem.replace(units=units), self.best
        self.best = Kept(network, extras, _score(self.problem, network, self.problem.loss(network, extras)))

    def _finer(self, network: Network, inputs: list[np.ndarray]) -> plans.Grids | None:
        """The next usable grids of the plan, or None if there are no more.

        They must be at least a tenth finer than the present ones, and leave two residuals for each parameter.
        """
        own, detailed = [layer.shape.grid for layer in network.layers], self.plan.layer
        # A lattice's hidden values lie in tight clusters, which may be as few as the values along one axis.
        most = max(knots.finest_grid(z[None]) for z in inputs[0])
        limits = [min(plans.supported(index, z), most) for index, z in enumerate(inputs)]
        while self.stages:
            grids = tuple(map(int, np.maximum(own, np.minimum(self.stages.pop(0), limits))))
            if grids[detailed] > 1.1 * own[detailed] and plans.size(network, grids) <= self.problem.size / 2:
                return grids
        return None
