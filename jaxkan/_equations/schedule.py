"""The order of `solve`'s rounds: finding the scales, refining the grids, and when to stop."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from jaxkan._equations import knots, plans, scales
from jaxkan._equations.plans import FRONTS, RIDGES, Plan
from jaxkan._equations.problem import Equations, Extras, covered, layer_inputs
from jaxkan._fit.loop import Kept, Run, Snapshot, Team, play
from jaxkan._model.network import Network
from jaxkan._problems.problem import Round
from jaxkan._solvers.levenberg import Levenberg
from jaxkan._surgery.grids import representative

# A round ends early after three steps that each gain under 2%.
_SOLVER = Levenberg(smoothness=0.0, round_steps=8, tolerance=0.02)
# On a smooth solution, twice the knots lower the loss a hundredfold. Far less shows fronts, or noise.
_SMOOTH_GAIN = 10
# The steps that `FRONTS` gets to overtake `RIDGES`.
_TRIAL_STEPS = 64


def _play(problem: Equations, team: Team, round_: Round) -> Team:
    """One round of the loop. Then the knots go where they slid to, and out around the hidden values."""
    team = play(problem, _SOLVER, team, round_)
    (run,) = team.runs
    if run.status == "diverged":
        return team
    pairs = zip(run.network.layers, run.extras.slid, strict=True)
    layers = tuple(layer.replace(knots=layer.knots + slid[:, None]) for layer, slid in pairs)
    network = covered(run.network.replace(layers=layers), problem.points)
    return team._replace(runs=(run.replace(network=network),))


def _team(problem: Equations, network: Network, extras: Extras) -> Team:
    """A run from this network, on which every residual has to be finite."""
    at = problem.objective(network, extras)
    for condition, squares in zip(problem.programs.conditions, at.squares(at.start), strict=True):
        if not np.isfinite(squares).all():
            raise ValueError(
                f"The residual of {condition.name} is not finite at the point "
                f"{condition.points[np.isfinite(squares).argmin()]}, with u near {network.scaling[0]}: "
                "leave that point out, or pass a model that is fitted to a first guess."
            )
    loss = at.measure(at.start).loss
    return Team((Run(network, extras, loss),), _SOLVER.init(problem, [network]))


@dataclasses.dataclass
class Climb:
    """One plan's run, up its ladder of grids."""

    problem: Equations
    plan: Plan
    team: Team
    ladder: list[plans.Grids]  # the stages that are left
    best: Kept
    steps: int = 0
    ended: bool = False
    at_top: bool = False  # whether its grids are the last
    rounds: int = 0  # since the knots were placed
    slow: int = 0  # rounds in a row on the last grid that gained little
    # The best score at the end of each stage.
    scores: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, problem: Equations, plan: Plan, network: Network, extras: Extras) -> "Climb":
        problem = problem.replace(stiffness=plan.stiffness(network))
        team = _team(problem, network, extras)
        best = Kept(network, extras, _score(problem, team.runs[0]))
        return cls(problem, plan, team, plan.ladder(network)[1:], best)

    def lags(self, factor: float) -> bool:
        """Whether each of the last two refinements lowered the score by less than this factor."""
        last = self.scores[-3:]
        return len(last) == 3 and last[0] < factor * last[1] and last[1] < factor * last[2]

    def advance(self, steps: int) -> None:
        """One round, and then a finer grid if this one has little more to give."""
        (before,), steps = self.team.runs, min(steps, _SOLVER.round_steps)
        round_ = Round(steps, smoothness=self.plan.prior * min(before.score, self.best.score))
        self.team = _play(self.problem, self.team, round_)
        (run,) = self.team.runs
        taken, self.steps = run.checks[-1].step - self.steps, run.checks[-1].step
        if run.status == "diverged":  # A point that the round did not train on has no residual any more.
            self.ended = True
            return
        overfitted = run.score > 2 * before.score
        if overfitted:  # It goes back, and the next sample has the points at which it failed.
            extras = run.extras._replace(unknowns=before.extras.unknowns)
            run = run.replace(network=before.network, extras=extras, score=before.score)
            self.team = self.team._replace(runs=(run,))
        score, self.rounds = _score(self.problem, run), self.rounds + 1
        self.slow = self.slow + 1 if (self.at_top or overfitted) and score > 0.9 * self.best.score else 0
        if score < self.best.score:
            self.best = Kept(run.network, run.extras, score)
        if (taken < steps or self.plan.patience * run.score > before.score) and not overfitted:
            self._regrid(run)
        # A front gains little until the knots resolve it, and again each time that they have moved.
        self.ended = self.slow >= 5 if self._adapts else self.slow >= 2 or self.lags(1.05)

    @property
    def _adapts(self) -> bool:
        """Whether the knots follow the curves' bends. Those of hidden values would not stay in place."""
        return self.plan.layer % len(self.best.network.layers) == 0

    def _regrid(self, run: Run) -> None:
        """Go on to finer grids. On the last ones, place the knots again, as a front sharpens or moves."""
        network, points = run.network, self.problem.points
        seen, grids = layer_inputs(network, points), None
        if not self.at_top:
            self.scores.append(self.best.score)
            grids = self._finer(network, seen)
            self.at_top = grids is None
        if self.at_top and self._adapts and self.rounds >= 3:
            grids = (network.grid,)
        for index, grid in enumerate(grids or ()):
            layer = knots.place(network.layers[index], seen[index], grid, self._adapts and not index)
            network = network.with_layer(index, layer)
        if grids:
            at = self.problem.objective(network := covered(network, points), run.extras)
            run = run.replace(network=network, score=at.measure(at.start).loss)
            self.team, self.rounds = self.team._replace(runs=(run,)), 0

    def _finer(self, network: Network, seen: list[np.ndarray]) -> plans.Grids | None:
        """The next grids that are finer than the network's own, and that the points determine."""
        own, detailed = [layer.shape.grid for layer in network.layers], self.plan.layer
        # A lattice's hidden values lie in tight clusters, which may be as few as the values along one axis.
        most = max(knots.finest_grid(z[None]) for z in seen[0])
        limits = [min(plans.supported(index, z), most) for index, z in enumerate(seen)]
        while self.ladder:
            grids = tuple(map(int, np.maximum(own, np.minimum(self.ladder.pop(0), limits))))
            if grids[detailed] > 1.1 * own[detailed] and plans.size(network, grids) <= self.problem.size / 2:
                return grids
        return None


def _score(problem: Equations, run: Run) -> float:
    """The loss, raised for the share of the residuals that the parameters could fit by chance."""
    return run.score / (1 - min(run.network.size / problem.size, 0.5)) ** 2


@dataclasses.dataclass
class Schedule:
    problem: Equations
    network: Network  # as it was given
    new: bool
    steps: int
    tolerance: float
    climbs: list[Climb] = dataclasses.field(default_factory=list)
    first_score: float = math.inf

    @property
    def leader(self) -> Climb:
        return min(self.climbs, key=lambda climb: climb.best.score)

    @property
    def solved(self) -> bool:
        return self.leader.best.score <= self.tolerance**2

    @property
    def steps_left(self) -> int:
        return self.steps - sum(climb.steps for climb in self.climbs)

    def _straight(self, plan: Plan) -> Network:
        return plans.straight(self.network, self.problem.points, plan.ladder(self.network)[0])

    def _scaled(self) -> tuple[Equations, Network, Extras]:
        """The weighed problem, a new network with the solution's offset and spread, and the unknowns.

        A few steps on a coarse grid show those scales. They are repeated until the scales stay.
        """
        problem, extras, dtype = self.problem, Extras(self.problem.guess), self.network.dtype
        network = scales.first_guess(problem, self._straight(RIDGES), extras, dtype)
        problem = scales.weighed(problem, network, extras, network.scaling[1])
        problem = problem.replace(stiffness=RIDGES.stiffness(network))
        for _ in range(8):
            (run,) = _play(problem, _team(problem, network, extras), Round(4)).runs
            if run.status == "diverged":
                break
            outputs, old = run.network.trace(representative(problem.points, 4096))[0], network.scaling[1]
            network = scales.rescaled(network, outputs.mean(0), outputs.std(0), dtype)
            extras, change = Extras(run.extras.unknowns), network.scaling[1] / old
            problem = scales.weighed(problem, run.network, extras, network.scaling[1])
            if (abs(np.log(change)) < np.log(4)).all():
                break
        return problem, network, extras

    def _climb(self, climb: Climb, until: Callable[[], bool] = bool) -> Iterator[Snapshot]:
        while self.steps_left > 0 and not (climb.ended or self.solved or until()):
            climb.advance(self.steps_left)
            yield Snapshot((self.steps - self.steps_left,), (climb.team,))

    def snapshots(self) -> Iterator[Snapshot]:
        if self.new:
            problem, network, extras = self._scaled()
            plan = RIDGES
        else:
            network, extras = self.network, Extras(self.problem.guess)
            problem = scales.weighed(self.problem, network, extras, network.scaling[1])
            plan = FRONTS if network.layers[0].shape.grid > network.layers[-1].shape.grid else RIDGES
        self.climbs.append(first := Climb.of(problem, plan, network, extras))
        self.first_score = first.best.score
        yield Snapshot((0,), (first.team,))
        if self.new and len(network.layers) > 1:
            yield from self._climb(first, lambda: first.at_top or first.lags(_SMOOTH_GAIN))
            smooth = len(first.scores) > 2 and not first.lags(_SMOOTH_GAIN)
            if self.steps_left > 0 and not (self.solved or smooth):
                other = self._straight(FRONTS).replace(scaling=network.scaling)
                self.climbs.append(second := Climb.of(problem, FRONTS, other, extras))
                yield from self._climb(second, lambda: second.steps >= _TRIAL_STEPS)
        yield from self._climb(self.leader)
