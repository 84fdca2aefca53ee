"""The schedule of the full-batch solvers: racing starts, walking the grids, and when to stop."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan._fit.loop import Run, Snapshot, Team, play
from jaxkan._model.network import Network
from jaxkan._problems.problem import LeastSquares, Round
from jaxkan._solvers.solver import FullBatchSolver
from jaxkan._surgery.attribution import edge_moments, scores

# Starts are compared on this many rows, which tell a good basin from a bad one as well as all do.
SEARCH_ROWS = 2000
# This many starts go on from the first grid, since the best on a coarse grid need not be best on a fine one.
_SURVIVORS = 3

_Trial = Generator[None, None, Team]
"""Yields after each round, and returns the team that goes on."""


class _Heat(NamedTuple):
    """One stage of the halving: each start trains to `steps` on its grid, and the best `keep` go on."""

    problem: LeastSquares
    stage: int
    steps: int
    keep: int
    thin: bool = False  # whether to try it with fewer hidden nodes afterwards
    final: bool = False  # whether this is the winner on all rows, which gets a second try with less smoothing


def _score(team: Team) -> float:
    (run,) = team.runs
    return math.inf if run.status == "diverged" and not run.best else run.kept.score


@dataclasses.dataclass(frozen=True)
class Race:
    """Successive halving among the starts (Jamieson and Talwalkar 2016), and then the winner to the end."""

    problem: LeastSquares
    solver: FullBatchSolver
    starts: Sequence[Network]
    stages: Sequence[int | None]
    steps: int  # the most on a grid
    move: bool = True
    sparse_on: np.ndarray | None = None  # under a sparsity penalty, the rows to judge hidden nodes on
    patient: bool = False  # whether rounds go on that gain little, as they may under a falling smoothness

    def first(self) -> Snapshot:
        teams = [Team((Run(one),), self.solver.init(self.problem, [one])) for one in self.starts]
        # Random weights alone seldom leave the basin that the penalty favours. So every third start is of
        # another kind: with one node to a layer under a sparsity penalty, and otherwise almost unsmoothed.
        for n in range(2, len(teams), 3):
            if self.sparse_on is None:
                teams[n] = teams[n]._replace(state=self.solver.loosened(teams[n].state) or teams[n].state)
            else:
                teams[n] = teams[n]._replace(runs=(Run(_narrowed(self.starts[n])),))
        return Snapshot((0, 0, 0), tuple(teams))

    def _heats(self) -> Iterator[_Heat]:
        count, more = len(self.starts), self.solver.round_steps
        few, steps = self.problem.fewer(max(SEARCH_ROWS, 10 * self.starts[0].size)), more
        while count > _SURVIVORS:
            yield _Heat(few, 0, steps := steps + more, count := max(count // 2, _SURVIVORS))
        for stage in range(len(self.stages)):
            last = stage + 1 == len(self.stages)
            if raced := count > 1:
                steps = self.steps // 2 + 1 if stage else self.steps
                yield _Heat(few, stage, steps, count := 1 if last else count - 1, thin=not stage)
            if count == 1:
                yield _Heat(self.problem, stage, self.steps, 1, last and (stage > 0 or not raced), final=True)

    def snapshots(self, at: Snapshot) -> Iterator[Snapshot]:
        """The race from `at` on. A position counts the rounds, the heats, and the teams within a heat."""
        yield at
        heats, teams, (rounds, begin, turn) = list(self._heats()), list(at.teams), at.position
        for number, heat in list(enumerate(heats))[begin:]:
            done = heat.stage / len(self.stages)
            for n in range(turn, len(teams)):
                for _ in self._turn(heat, teams, n):
                    yield Snapshot((rounds := rounds + 1, number, n), tuple(teams), done)
            after, turn = heats[min(number + 1, len(heats) - 1)], 0
            teams = [_entered(team, heat, after) for team in sorted(teams, key=_score)[: heat.keep]]
            yield Snapshot((rounds := rounds + 1, number + 1, 0), tuple(teams), done)

    def _turn(self, heat: _Heat, teams: list[Team], n: int) -> Iterator[None]:
        """Team `n`'s part in a heat. A trial shows in `teams` once it ends, so a resumed run redoes it."""
        for teams[n] in self._rounds(heat, teams[n], heat.steps):  # noqa: B020
            yield None
        team = teams[n]
        if heat.thin:
            team = yield from self._thinned(heat, team)
        teams[n] = (yield from self._loosened(heat, team)) if heat.final else team

    def _rounds(self, heat: _Heat, team: Team, steps: int) -> Iterator[Team]:
        """Train until the team has had `steps` steps, or has stopped gaining."""
        steps = min(steps, self.steps)
        while team.steps < steps and team.slow < 2 and (before := team.runs[0]).status != "diverged":
            most = min(self.solver.round_steps, steps - team.steps)
            round_ = Round(most, self.stages[heat.stage], self.move, team.state.smoothness)
            (run,), state, *_ = play(heat.problem, self.solver, team, round_)
            # The sparsity is most of the score, and falls slowly.
            least = (0.02 if self.sparse_on is None else 0.002) * abs(run.score) + 1e-28
            slow = team.slow + 1 if abs(run.score - before.score) <= least and not self.patient else 0
            if run.status != "diverged":
                run = run.replace(status="converged" if slow == 2 else "finished")
            yield (team := Team((run,), state, team.steps + most, slow))

    def _trial(self, heat: _Heat, team: Team, steps: int) -> _Trial:
        for team in self._rounds(heat, team._replace(slow=0), steps):  # noqa: B007, B020
            yield None
        return team

    def _loosened(self, heat: _Heat, team: Team) -> _Trial:
        """The team after a second try with rougher curves, if that is clearly better."""
        if (run := team.runs[0]).status != "diverged" and (state := self.solver.loosened(team.state)):
            trial = Team((run.replace(score=math.inf),), state)
            trial = yield from self._trial(heat, trial, 2 * self.solver.round_steps)
            if trial.runs[0].status != "diverged" and trial.runs[0].score < 0.5 * run.score:
                return (yield from self._trial(heat, trial, heat.steps))
        return team

    def _thinned(self, heat: _Heat, team: Team, tries: int = 8) -> _Trial:
        """The team with hidden nodes silenced for as long as that pays.

        Two nodes that share one node's work are a local minimum of the sparsity, which no small step leaves.
        """
        (run,), x = team.runs, self.sparse_on
        if tries and x is not None and (smaller := _without_weakest(run.network, x)):
            trial = Team((Run(smaller, checks=run.checks),), team.state)
            trial = yield from self._trial(heat, trial, heat.steps)
            if _score(trial) < 1.2 * _score(team):
                return min(team, (yield from self._thinned(heat, trial, tries - 1)), key=_score)
        return team


def _entered(team: Team, heat: _Heat, after: _Heat) -> Team:
    """The team as it goes from one heat to the next. Scores on other rows do not compare."""
    if after.problem is not heat.problem:
        return Team((team.runs[0].replace(score=math.inf),), team.state)
    return Team(team.runs, team.state, team.steps if after.stage == heat.stage else 0)


def winner(at: Snapshot, like: Network) -> Run:
    """The best run, with the masks of `like`, since silenced nodes are the user's to prune."""
    (run,) = min(at.teams, key=_score).runs
    pairs = zip(run.kept.network.layers, like.layers, strict=True)
    layers: Any = tuple(layer.replace(mask=first.mask) for layer, first in pairs)
    return run.replace(best=run.kept._replace(network=run.kept.network.replace(layers=layers)))


def _without_weakest(network: Network, x: np.ndarray) -> Network | None:
    """The network with its weakest working hidden node silenced, if any layer has more than one."""
    moments = edge_moments(network, x)
    found = scores(network, moments).nodes[1:-1]
    working = [np.where(nodes > 1e-3, nodes, np.inf) for nodes in found]
    spare = [
        (nodes.min(), index, nodes.argmin())
        for index, nodes in enumerate(working)
        if np.isfinite(nodes).sum() > 1
    ]
    if not spare:
        return None
    _, index, node = min(spare)
    after = network.layers[index + 1]
    if any(term.input == node for term in after.terms):
        return None
    # Idle nodes are masked too, or one of them would take the work over.
    stays = np.isfinite(working[index]) & (np.arange(after.shape.inputs) != node)
    splines = after.splines & stays
    bias = after.bias + (moments[index + 1].edge_mean * (after.splines & ~stays)).sum(1)
    after = after.replace(weight=after.weight * splines[..., None], bias=bias, mask=splines)
    return network.with_layer(index + 1, after)


def _narrowed(network: Network) -> Network:
    """A fresh network with all but the first node of each hidden layer masked."""
    for index, layer in enumerate(network.layers[1:], 1):
        mask = layer.splines & (np.arange(layer.shape.inputs) == 0)
        network = network.with_layer(index, layer.replace(weight=layer.weight * mask[..., None], mask=mask))
    return network
