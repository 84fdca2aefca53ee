"""A set of conditions as a least-squares problem for the training loop."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._equations import knots, sampling
from jaxkan._equations.gaps import Gaps
from jaxkan._equations.jacobian import Jacobian
from jaxkan._equations.lookups import slides
from jaxkan._equations.programs import Programs, Term
from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import Layout, Measure, Round
from jaxkan._solvers.marquardt import Geometry
from jaxkan._surgery.grids import normalize_hidden

# A round trains on this many residuals for each parameter: with fewer it fits its sample and not the rest.
_ROWS_PER_PARAMETER = 5
# A condition with no more points than this, such as a boundary, is cheap enough to train on whole.
_FEWEST_ROWS = 512
# A point's sampling priority is a moving average of its residual, with this weight on the past. So a region
# that has just been fitted is not dropped from the next sample at once.
_MEMORY = 0.7
# The finite difference for the residuals' curvature, as a share of the step (Transtrum and Sethna 2012).
_PROBE = 0.1


class SobolevWeights(NamedTuple):
    """Weights of the mean squared value and the first three derivatives of a layer's splines."""

    step: tuple[float, ...]  # in the length of a step, which the damping keeps short
    prior: tuple[float, ...]  # in the smoothness penalty


class Extras(NamedTuple):
    """The state that a run carries from round to round, beside its network."""

    unknowns: np.ndarray
    # For each condition, each training row's sampling priority: its recent residual, scaled to a mean of 1.
    priorities: list[np.ndarray] | None = None
    rounds: int = 0  # seeds the next sample
    slid: Sequence[np.ndarray] = ()  # how far each layer's knots slid in the last round


@dataclasses.dataclass(frozen=True)
class Equations:
    """The loss is the mean over the conditions of `weight * (residual / unit)^2`, on their training rows."""

    programs: Programs
    points: np.ndarray  # where u is called
    guess: np.ndarray  # of the unknowns
    rows: Sequence[np.ndarray]  # for each condition, those to train on
    units: Sequence[np.ndarray]  # for each condition: (k,), or (n, k) where they vary from point to point
    sobolev_weights: Sequence[SobolevWeights] = ()  # for each layer
    # Whether each input's knots may shift as a whole. That needs the penalties of `gaps`. Without them, an
    # end interval can shrink until it holds one point, and hide a jump that meets a boundary condition for
    # free.
    sliding: bool = False
    gaps: Gaps | None = None
    gap_loss: float = 0.0  # the penalties of `gaps` are capped at a share of this; 0 turns them off

    count = math.inf  # The solver is to take the residuals as exact.
    replace = dataclasses.replace

    @property
    def size(self) -> int:
        """The number of residuals to train on."""
        pairs = zip(self.programs.conditions, self.rows, strict=True)
        return sum(len(rows) * condition.values.shape[1] for condition, rows in pairs)

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        """The penalties add up to `round_.smoothness`, or to less while the curves are nearly straight."""
        network = normalize_hidden(network, knots.layer_inputs(network, self.points))
        pairs = zip(network.layers, self.sobolev_weights, strict=True)
        forms = [knots.sobolev(layer, sobolev_weights.prior) for layer, sobolev_weights in pairs]
        total = sum(Penalty(form)(layer.weight) for form, layer in zip(forms, network.layers, strict=True))
        return network, [Penalty(form * round_.smoothness / max(total, 1)) for form in forms]

    def objective(self, network: Network, extras: Extras) -> "Residuals":
        return Residuals(self, network, extras)

    def loss(self, network: Network, extras: Extras) -> float:
        at = self.objective(network, extras)
        return at.measure(at.start).loss

    def validate(self, network: Network) -> None:
        return None

    def fewer(self, rows: int) -> "Equations":
        return self


class Residuals:
    """The `Objective` of one round, on an importance sample of the training rows.

    A point holds the network's parameters, then the shift of each input's knots, then the unknowns. A shift
    moves a steep front as a whole, which the coefficients could do only in tiny steps.
    """

    def __init__(self, problem: Equations, network: Network, extras: Extras) -> None:
        self._problem, self._extras, self._programs = problem, extras, problem.programs
        self.layout = layout = Layout(network)
        # The splines can do all that a base activation does, and that of "relu" has no second derivative.
        for layer, (weights, _, _) in zip(network.layers, layout.parts, strict=True):
            layout.fixed[weights][layer.shape.features - 1 :: layer.shape.features] = True
        self._slides = slides(layout)
        self.start = np.concatenate([layout.pack(network), *(0 * s for s in self._slides), extras.unknowns])
        self.tables = self._programs.tables(layout, len(extras.unknowns))
        self._priorities = extras.priorities or [np.ones(len(rows)) for rows in problem.rows]
        conditions, rng = self._programs.conditions, np.random.default_rng(extras.rounds)
        share = _ROWS_PER_PARAMETER * layout.size / problem.size
        # For each condition: the sample, and the factors (rows, k) that `scaled` puts on its residuals.
        self.rows, self._factors, sampled = [], [], []
        for condition, rows, unit, priorities in zip(
            conditions, problem.rows, problem.units, self._priorities, strict=True
        ):
            count = max(int(share * len(rows)), _FEWEST_ROWS)
            points = condition.points[rows, : network.in_features]
            # Points among dense knots are preferred too. A fitted front has small residuals, but few points
            # to hold it in place.
            drawn, chances = sampling.sample(
                points, priorities + sampling.leverage(network, points), count, rng
            )
            residuals = len(rows) * condition.values.shape[1] * len(conditions)
            self.rows.append(rows[drawn])
            self._factors.append((np.sqrt(condition.weight[:, None] / residuals) / unit)[rows])
            sampled.append((self._factors[-1][drawn] / np.sqrt(chances)[:, None]).ravel())
        self._terms = [Term(self._programs, self.rows, np.concatenate(sampled))]
        if problem.gaps and (loss := problem.gap_loss):
            self._terms += problem.gaps.boundary(network, self.start, self.tables, loss)
            self._terms += problem.gaps.interior(network, self.start, self.tables, loss, problem.units, rng)
        self._whole: tuple[bytes, list[np.ndarray]] = (b"", [])

    @property
    def geometry(self) -> Geometry:
        return Geometry(self._metric(), self._bend)

    def _metric(self) -> np.ndarray:
        """The damping's metric: the Sobolev norm of the change in the splines, which keeps steps smooth.

        An unknown's change is measured relative to its own size.
        """
        layout, unknowns = self.layout, self._extras.unknowns
        pairs = zip(layout.network.layers, self._problem.sobolev_weights, strict=True)
        forms = layout.matrix(
            [knots.sobolev(layer, sobolev_weights.step) for layer, sobolev_weights in pairs]
        )
        metric = np.pad(forms, (0, len(self.start) - layout.size))
        diagonal = np.where(metric.diagonal() > 0, metric.diagonal(), 1)
        if not self._problem.sliding:  # This makes a shift so costly that no damping allows one.
            diagonal[np.concatenate(self._slides)] = 1e60
        sizes = np.maximum(abs(unknowns), abs(self._problem.guess))
        diagonal[len(diagonal) - len(sizes) :] = np.where(sizes > 0, sizes, 1) ** -2.0
        np.fill_diagonal(metric, diagonal)
        return 2 * metric

    def _sampled(self, point: np.ndarray) -> np.ndarray:
        return np.concatenate([term.residuals(point, self.tables) for term in self._terms])

    @np.errstate(all="ignore")
    def value(self, point: np.ndarray) -> float:
        self._latest = point, self._sampled(point)
        return float(self._latest[1] @ self._latest[1])

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`2 J^T r` and `2 J^T J`, at the point that `value` was last given."""
        self._point, self._residuals = self._latest
        blocks = [block for term in self._terms for block in term.blocks(point, self.tables)]
        self._jacobian = jacobian = Jacobian(blocks, len(point))
        return 2 * jacobian.transposed_times(self._residuals), 2 * jacobian.gram()

    @np.errstate(all="ignore")
    def _bend(self, move: np.ndarray) -> np.ndarray:
        """For geodesic acceleration: `2 J^T r''`, with the residuals' second derivative r'' along `move`.

        r'' = 2 / h * ((r(x + h move) - r(x)) / h - J move)
        """
        slope = (self._sampled(self._point + _PROBE * move) - self._residuals) / _PROBE
        bend = 2 * self._jacobian.transposed_times(2 / _PROBE * (slope - self._jacobian.times(move)))
        bend[: self.layout.size][self.layout.fixed] = 0
        return bend

    @np.errstate(all="ignore")
    def scaled(self, point: np.ndarray) -> list[np.ndarray]:
        """Each condition's residuals (rows, k) on all its training rows. Their squares add up to the loss."""
        if self._whole[0] != point.tobytes():
            parts = self._programs.residuals(point, self.tables, self._problem.rows)
            self._whole = point.tobytes(), list(map(np.multiply, parts, self._factors))
        return self._whole[1]

    @np.errstate(all="ignore")
    def measure(self, point: np.ndarray) -> Measure:
        """The loss on all training rows, whether this round drew them or not."""
        loss = float(sum((part**2).sum() for part in self.scaled(point)))
        return Measure(loss, loss)

    @np.errstate(all="ignore")
    def extras(self, point: np.ndarray) -> Extras:
        sizes = (np.linalg.norm(part, axis=1) for part in self.scaled(point))
        memory = _MEMORY if self._extras.priorities else 0
        priorities = [
            memory * old + (1 - memory) * size / size.mean() if 0 < size.mean() < np.inf else old
            for old, size in zip(self._priorities, sizes, strict=True)
        ]
        unknowns = point[len(point) - len(self._extras.unknowns) :]
        return Extras(
            unknowns, priorities, self._extras.rounds + 1, [point[places] for places in self._slides]
        )
