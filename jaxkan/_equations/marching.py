"""Solving on a region that grows outwards from the initial conditions, as a time stepper would.

Where a solution grows from a small start, least squares on all points at once prefer to bend the start
a little and stay at the unstable rest state. On a short stretch that does not pay, and each stretch
then starts from the one before (Krishnapriyan and others 2021).
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxkan._equations import climb, plans, review, scales
from jaxkan._equations.conditions import is_small
from jaxkan._equations.plans import RIDGES
from jaxkan._equations.problem import Equations, Extras
from jaxkan._model.network import Network
from jaxkan._problems.problem import Round
from jaxkan._surgery.grids import center_and_size, representative

# A solution that grows by 1e7, all that float32 can tell apart, then grows by a factor of e in each.
_STRETCHES = 16
# The stage of the ladder to march on, which gives a stretch four intervals.
_STAGE = 2
# A stretch gets such rounds while each halves its loss. The penalty is that of a loss that is already low:
# one in proportion to a new stretch's loss would hold the growth back.
_ROUND = Round(6, smoothness=RIDGES.prior * review.STALLED)


def distances(problem: Equations, inputs: int) -> list[np.ndarray] | None:
    """How far each point is from the nearest point of a small condition; None if there is none."""
    from scipy.spatial import KDTree

    conditions = problem.programs.conditions
    points = [one.points[:, :inputs] for one in conditions]
    size = center_and_size(problem.points.T)[1]
    small = [one.points[:, :inputs] for one in conditions if is_small(one, conditions)]
    if not small or any(some.shape[1] < inputs for some in points):
        return None
    tree = KDTree(np.concatenate(small) / size)
    return [tree.query(some / size)[0] for some in points]


class March:
    """A new start, which takes in the rows in the order of their distances.

    A row's units are those of the solution's spread when the march reached it. So an error near the start
    counts by the solution's size there, and not by the size that it grows to.
    """

    def __init__(
        self, problem: Equations, model: Network, scaling: np.ndarray, away: list[np.ndarray]
    ) -> None:
        ladder, conditions = RIDGES.ladder(model), problem.programs.conditions
        network = plans.straight(model, problem.points, ladder[min(_STAGE, len(ladder) - 1)])
        units = [np.broadcast_to(u, c.values.shape) for u, c in zip(problem.units, conditions, strict=True)]
        self.problem = problem.replace(units=units, stiffness=RIDGES.stiffness(network))
        self.team = climb.start(problem, network.replace(scaling=scaling), Extras(problem.guess))
        self.arrived, self._away, self._dtype = False, away, model.dtype

    @property
    def steps(self) -> int:
        return climb.steps_of(self.team)

    def rounds(self, steps: int) -> Iterator[None]:
        """Yields after each round. It gives up after `steps`, or at a stretch that it cannot solve."""
        shares = np.arange(1, _STRETCHES + 1) / _STRETCHES
        ends = np.quantile(np.concatenate([away[away > 0] for away in self._away]), shares)
        for passed, reach in itertools.pairwise([-1, *ends]):
            stretch, before, loss = self._within(reach), math.inf, math.inf
            while loss > review.STALLED and 2 * loss <= before:
                if self.steps + _ROUND.steps > steps:
                    return
                self.team = climb.one_round(stretch, self.team, _ROUND)
                before, loss = loss, self.team.runs[0].score
                yield
            if self.team.runs[0].status == "diverged" or not loss < review.POOR:
                return
            self._reweigh(stretch, passed)
        self.arrived = True

    def _within(self, reach: float) -> Equations:
        """The problem on the rows up to this distance. Every condition keeps at least its nearest."""
        pairs = zip(self.problem.rows, self._away, strict=True)
        return self.problem.replace(rows=[r[away[r] <= max(reach, away[r].min())] for r, away in pairs])

    def _reweigh(self, stretch: Equations, passed: float) -> None:
        """Widen the outputs' spread to that on this stretch, and the units beyond the distance `passed`."""
        (run,) = self.team.runs
        pairs = zip(stretch.programs.conditions, stretch.rows, strict=True)
        x = np.concatenate([condition.points[rows, : run.network.in_features] for condition, rows in pairs])
        spread = np.maximum(run.network.trace(representative(x, 4096))[0].std(0), run.network.scaling[1])
        network, extras = scales.respread(run.network, spread, self._dtype), Extras(run.extras.unknowns)
        parts = zip(self._away, scales.weighed(stretch, network, extras).units, stretch.units, strict=True)
        units = [np.where(away[:, None] > passed, new, old) for away, new, old in parts]
        self.problem = self.problem.replace(units=units)
        self.team = self.team._replace(runs=(run.replace(network=network, extras=extras),))
