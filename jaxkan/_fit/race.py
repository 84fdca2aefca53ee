"""The schedule of the full-batch solvers: choosing among restarts, refining the grid, and when to stop."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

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


class _Rung(NamedTuple):
    """One rung of successive halving: each start trains to `steps` on one grid, and the best `keep` go on."""

    problem: LeastSquares
    stage: int  # the grid's place in `Race.stages`
    steps: int
    keep: int
    try_fewer_nodes: bool = False  # whether each start is then tried with fewer hidden nodes
    final: bool = False  # whether this is the winner on all rows, which gets a second try with less smoothing


def _score(team: Team) -> float:
    (run,) = team.runs
    return math.inf if run.status == "diverged" and not run.best else run.kept.score


@dataclasses.dataclass(frozen=True)
class Race:
    """Successive halving among the restarts (Jamieson and Talwalkar 2016).

    All starts train for a few rounds on a sample of the rows, and the worse half is dropped. That repeats
    until `_SURVIVORS` are left. One more is dropped on each grid, and the winner trains on all rows.
    """

    problem: LeastSquares
    solver: FullBatchSolver
    starts: Sequence[Network]
    stages: Sequence[int | None]  # the grids to train on in turn; None keeps the network's own
    steps: int  # the most on a grid
    move: bool = True
    sparse_on: np.ndarray | None = None  # under a sparsity penalty, the rows to judge hidden nodes on
    patient: bool = False  # whether to go on after rounds that gain little, as a falling smoothness needs

    def first(self) -> Snapshot:
        teams = [Team((Run(one),), self.solver.init(self.problem, [one])) for one in self.starts]
        # Starts that differ only in their random weights tend to end in the same basin. So every third start
        # differs in kind. Under a sparsity penalty it has one node in each hidden layer, and otherwise it has
        # almost no smoothness penalty.
        for n in range(2, len(teams), 3):
            if self.sparse_on is None:
                teams[n] = teams[n]._replace(state=self.solver.loosened(teams[n].state) or teams[n].state)
            else:
                teams[n] = teams[n]._replace(runs=(Run(_narrowed(self.starts[n])),))
        return Snapshot((0, 0, 0), tuple(teams))

    def _rungs(self) -> Iterator[_Rung]:
        """Yield the rungs in order. They depend only on the settings, so a resumed run has the same ones."""
        count, more = len(self.starts), self.solver.round_steps
        few, steps = self.problem.fewer(max(SEARCH_ROWS, 10 * self.starts[0].size)), more
        while count > _SURVIVORS:
            yield _Rung(few, 0, steps := steps + more, count := max(count // 2, _SURVIVORS))
        for stage in range(len(self.stages)):
            last = stage + 1 == len(self.stages)
            if raced := count > 1:
                steps = self.steps // 2 + 1 if stage else self.steps
                yield _Rung(few, stage, steps, count := 1 if last else count - 1, try_fewer_nodes=not stage)
            if count == 1:
                yield _Rung(self.problem, stage, self.steps, 1, last and (stage > 0 or not raced), final=True)

    def snapshots(self, at: Snapshot) -> Iterator[Snapshot]:
        """Yield `at`, and then a snapshot after each further round.

        A snapshot's position is the number of rounds so far, the rung, and the team whose turn it is.
        """
        yield at
        rungs, teams, (rounds, begin, turn) = list(self._rungs()), list(at.teams), at.position
        for number, rung in list(enumerate(rungs))[begin:]:
            done = rung.stage / len(self.stages)
            for n in range(turn, len(teams)):
                for _ in self._turn(rung, teams, n):
                    yield Snapshot((rounds := rounds + 1, number, n), tuple(teams), done)
            after, turn = rungs[min(number + 1, len(rungs) - 1)], 0
            teams = [_promoted(team, rung, after) for team in sorted(teams, key=_score)[: rung.keep]]
            yield Snapshot((rounds := rounds + 1, number + 1, 0), tuple(teams), done)

    def _turn(self, rung: _Rung, teams: list[Team], n: int) -> Iterator[None]:
        """Train team `n` for one rung, in place, and yield after each round.

        A second try replaces the team only once it has ended, so a resumed run repeats it from its start.
        """
        for teams[n] in self._rounds(rung, teams[n], rung.steps):  # noqa: B020
            yield None
        team = teams[n]
        if rung.try_fewer_nodes:
            team = yield from self._try_fewer_nodes(rung, team)
        teams[n] = (yield from self._retry_rougher(rung, team)) if rung.final else team

    def _rounds(self, rung: _Rung, team: Team, steps: int) -> Iterator[Team]:
        """Yield the team after each round, until it has had `steps` steps or two slow rounds in a row."""
        steps = min(steps, self.steps)
        while team.steps < steps and team.slow < 2 and (before := team.runs[0]).status != "diverged":
            most = min(self.solver.round_steps, steps - team.steps)
            round_ = Round(most, self.stages[rung.stage], self.move, team.state.smoothness)
            (run,), state, *_ = play(rung.problem, self.solver, team, round_)
            # A round is slow if it changes the score by under 2%. A sparsity penalty is most of the score and
            # falls slowly, so with one the bar is a tenth of that.
            least = (0.02 if self.sparse_on is None else 0.002) * abs(run.score) + 1e-28
            slow = team.slow + 1 if abs(run.score - before.score) <= least and not self.patient else 0
            if run.status != "diverged":
                run = run.replace(status="converged" if slow == 2 else "finished")
            yield (team := Team((run,), state, team.steps + most, slow))

    def _trial(self, rung: _Rung, team: Team, steps: int) -> _Trial:
        for team in self._rounds(rung, team._replace(slow=0), steps):  # noqa: B007, B020
            yield None
        return team

    def _retry_rougher(self, rung: _Rung, team: Team) -> _Trial:
        """Try two rounds with almost no smoothness penalty, and go on so only if they halve the score."""
        if (run := team.runs[0]).status != "diverged" and (state := self.solver.loosened(team.state)):
            trial = Team((run.replace(score=math.inf),), state)
            trial = yield from self._trial(rung, trial, 2 * self.solver.round_steps)
            if trial.runs[0].status != "diverged" and trial.runs[0].score < 0.5 * run.score:
                return (yield from self._trial(rung, trial, rung.steps))
        return team

    def _try_fewer_nodes(self, rung: _Rung, team: Team, tries: int = 8) -> _Trial:
        """Mask the weakest hidden node and retrain, up to `tries` times, and return the best team.

        Two nodes that share the work of one are a local minimum of the sparsity penalty, which no small step
        leaves. The search goes on past a result that is up to 20% worse, since a further node may go.
        """
        (run,), x = team.runs, self.sparse_on
        if tries and x is not None and (smaller := _without_weakest(run.network, x)):
            trial = Team((Run(smaller, checks=run.checks),), team.state)
            trial = yield from self._trial(rung, trial, rung.steps)
            if _score(trial) < 1.2 * _score(team):
                return min(team, (yield from self._try_fewer_nodes(rung, trial, tries - 1)), key=_score)
        return team


def _promoted(team: Team, rung: _Rung, after: _Rung) -> Team:
    """The team as it enters the next rung.

    Its step count restarts on a new grid, and its score on new rows.
    """
    if after.problem is not rung.problem:
        return Team((team.runs[0].replace(score=math.inf),), team.state)
    return Team(team.runs, team.state, team.steps if after.stage == rung.stage else 0)


def winner(at: Snapshot, like: Network) -> Run:
    """The best run, with the masks of `like` restored.

    Nodes that the race masked stay at zero, for `prune`.
    """
    (run,) = min(at.teams, key=_score).runs
    pairs = zip(run.kept.network.layers, like.layers, strict=True)
    layers = tuple(layer.replace(mask=first.mask) for layer, first in pairs)
    return run.replace(best=run.kept._replace(network=run.kept.network.replace(layers=layers)))


def _without_weakest(network: Network, x: np.ndarray) -> Network | None:
    """The network with its weakest active hidden node masked, or None if no layer has a node to spare.

    A node is active if its attribution score is over 1e-3. Its mean moves into the next layer's bias.
    """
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
