"""Time marching: solving on a region that grows outwards from the initial conditions.

If a solution grows from a small initial value, least squares on all points at once prefer to miss that value
a little and stay at the unstable equilibrium. On a short window that does not pay, and each larger window
then starts from the solution on the one before (Krishnapriyan et al. 2021, "Characterizing possible failure
modes in physics-informed neural networks").
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxkan._equations import plans, refinement, review, scales
from jaxkan._equations.conditions import is_small
from jaxkan._equations.plans import RIDGES
from jaxkan._equations.problem import Equations, Extras
from jaxkan._model.network import Network
from jaxkan._problems.problem import Round
from jaxkan._surgery.grids import center_and_size, representative

# float32 can resolve a growth by about 1e7. With this many windows, that is a factor of e in each.
_WINDOWS = 16
# Marching uses this stage of `RIDGES`, whose 64 intervals give each window four.
_STAGE = 2
# A window gets rounds of this kind for as long as each halves its loss. The smoothness is fixed at that for a
# low loss. In proportion to a new window's high loss, it would hold the growth back.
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
    """A new start, which adds the points in the order of their distance from the initial conditions.

    A point's residual is measured against the solution's spread at the time when it was added. So an error
    near the start counts by the solution's size there, and not by the size that it grows to.
    """

    def __init__(
        self, problem: Equations, model: Network, scaling: np.ndarray, away: list[np.ndarray]
    ) -> None:
        stages, conditions = RIDGES.stages(model), problem.programs.conditions
        network = plans.straight(model, problem.points, stages[min(_STAGE, len(stages) - 1)])
        units = [np.broadcast_to(u, c.values.shape) for u, c in zip(problem.units, conditions, strict=True)]
        self.problem = problem.replace(units=units, sobolev_weights=RIDGES.sobolev_weights(network))
        self.team = refinement.start(problem, network.replace(scaling=scaling), Extras(problem.guess))
        self.arrived, self._away, self._dtype = False, away, model.dtype

    @property
    def steps(self) -> int:
        return refinement.steps_of(self.team)

    def rounds(self, steps: int) -> Iterator[None]:
        """Yields after each round. It gives up after `steps`, or at a window that it cannot solve."""
        shares = np.arange(1, _WINDOWS + 1) / _WINDOWS
        ends = np.quantile(np.concatenate([away[away > 0] for away in self._away]), shares)
        for passed, reach in itertools.pairwise([-1, *ends]):
            window, before, loss = self._within(reach), math.inf, math.inf
            while loss > review.STALLED and 2 * loss <= before:
                if self.steps + _ROUND.steps > steps:
                    return
                self.team = refinement.one_round(window, self.team, _ROUND)
                before, loss = loss, self.team.runs[0].score
                yield
            if self.team.runs[0].status == "diverged" or not loss < review.POOR:
                return
            self._reweigh(window, passed)
        self.arrived = True

    def _within(self, reach: float) -> Equations:
        """The problem on the rows up to this distance. Every condition keeps at least its nearest."""
        pairs = zip(self.problem.rows, self._away, strict=True)
        return self.problem.replace(rows=[r[away[r] <= max(reach, away[r].min())] for r, away in pairs])

    def _reweigh(self, window: Equations, passed: float) -> None:
        """Rescale the outputs to their spread on this window, and the units of the points beyond `passed`."""
        (run,) = self.team.runs
        pairs = zip(window.programs.conditions, window.rows, strict=True)
        x = np.concatenate([condition.points[rows, : run.network.in_features] for condition, rows in pairs])
        spread = np.maximum(run.network.trace(representative(x, 4096)).outputs.std(0), run.network.scaling[1])
        network, extras = scales.respread(run.network, spread, self._dtype), Extras(run.extras.unknowns)
        parts = zip(self._away, scales.with_units(window, network, extras).units, window.units, strict=True)
        units = [np.where(away[:, None] > passed, new, old) for away, new, old in parts]
        self.problem = self.problem.replace(units=units)
        self.team = self.team._replace(runs=(run.replace(network=network, extras=extras),))
