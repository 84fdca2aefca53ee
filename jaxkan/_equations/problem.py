"""A set of conditions as a least-squares problem for the training loop."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array
from jaxkan._equations import knots
from jaxkan._equations.programs import Programs, slides
from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import Layout, Measure, Round
from jaxkan._solvers.marquardt import Geometry
from jaxkan._surgery.grids import normalize_hidden

# A round trains on this many residuals for each parameter, and on at least so many points of a condition.
_ROWS_PER_PARAMETER, _FEWEST_ROWS = 5, 512
# The share of a point's need that it keeps for another round, so that a mended place is not left at once.
_MEMORY = 0.7


class Stiffness(NamedTuple):
    """Weights of the mean squared value and the first three derivatives of a layer's splines."""

    step: tuple[float, ...]  # in the length of a step, which the damping keeps short
    prior: tuple[float, ...]  # in the smoothness penalty


class Extras(NamedTuple):
    """What a run carries beside its network."""

    unknowns: np.ndarray
    needs: list[np.ndarray] | None = (
        None  # for each condition, its points' recent residuals, with a mean of 1
    )
    rounds: int = 0
    slid: Sequence[np.ndarray] = ()  # how far each layer's knots slid in the last round


def layer_inputs(network: Network, points: np.ndarray) -> list[np.ndarray]:
    """Each layer's standardised input (in, n) on the points, on the host, where no grid has to compile."""
    blocks = [network.trace(points[at : at + 1024])[1] for at in range(0, len(points), 1024)]
    return [np.hstack(parts) for parts in zip(*blocks, strict=True)]


def covered(network: Network, points: np.ndarray) -> Network:
    """The network with the knots of each layer around the values that reach it."""
    for index, layer in enumerate(network.layers):
        network = network.with_layer(index, knots.cover(layer, layer_inputs(network, points)[index]))
    return network


@dataclasses.dataclass(frozen=True)
class Equations:
    """The loss is the mean over the conditions of `weight * (residual / unit)^2`."""

    programs: Programs
    points: np.ndarray  # where u is called
    units: Sequence[np.ndarray]  # for each condition, one for each component of its residual
    guess: np.ndarray  # of the unknowns
    stiffness: Sequence[Stiffness]  # for each layer

    count = math.inf
    replace = dataclasses.replace

    @property
    def size(self) -> int:
        """The number of residuals."""
        return sum(condition.values.size for condition in self.programs.conditions)

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        """The penalties add up to `round_.smoothness`, or to less while the curves are nearly straight."""
        network = normalize_hidden(network, layer_inputs(network, self.points))
        pairs = zip(network.layers, self.stiffness, strict=True)
        forms = [knots.sobolev(layer, stiffness.prior) for layer, stiffness in pairs]
        total = sum(Penalty(form)(layer.weight) for form, layer in zip(forms, network.layers, strict=True))
        return network, [Penalty(form * round_.smoothness / max(total, 1)) for form in forms]

    def objective(self, network: Network, extras: Extras) -> "Residuals":
        return Residuals(self, network, extras)

    def validate(self, network: Network) -> None:
        return None

    def fewer(self, rows: int) -> "Equations":
        return self


def _draw(needs: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` of the points, the needier ones more likely, and the chance that each of those had.

    This is priority sampling (Duffield, Lund and Thorup 2007): sums weighted by 1 / chance are unbiased.
    """
    if count >= len(needs):
        return np.arange(len(needs)), np.ones(len(needs))
    odds = needs + 0.5  # A third of the points is drawn evenly.
    keys = rng.random(len(needs)) / odds
    order = np.argpartition(keys, count)
    return order[:count], np.minimum(odds[order[:count]] * keys[order[count]], 1)


class Residuals:
    """The loss during one round, on a sample of the points.

    A point is the network's parameters, then how far the knots of each input have slid, then the
    unknowns. Sliding moves a steep front as a whole, which the coefficients can do only in tiny steps.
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
        conditions, rng = self._programs.conditions, np.random.default_rng(extras.rounds)
        self._needs = extras.needs or [np.ones(len(condition.points)) for condition in conditions]
        share = _ROWS_PER_PARAMETER * layout.size / problem.size
        drawn = [_draw(needs, max(int(share * len(needs)), _FEWEST_ROWS), rng) for needs in self._needs]
        self.rows = [rows for rows, _ in drawn]
        # Each point's part in the loss, before any sampling: (n, k) for each condition.
        self._scales = [
            np.sqrt(condition.weight[:, None] / (condition.values.size * len(conditions))) / unit
            for condition, unit in zip(conditions, problem.units, strict=True)
        ]
        pairs = zip(self._scales, drawn, strict=True)
        self._scale = np.concatenate(
            [(s[rows] / np.sqrt(chance)[:, None]).ravel() for s, (rows, chance) in pairs]
        )
        self._whole: tuple[bytes, list[np.ndarray]] = (b"", [])

    @property
    def geometry(self) -> Geometry:
        return Geometry(self._metric(), self._bend)

    def _metric(self) -> np.ndarray:
        """A step's squared length: the Sobolev norm of the splines' change, so that steps are smooth."""
        layout, unknowns = self.layout, self._extras.unknowns
        pairs = zip(layout.network.layers, self._problem.stiffness, strict=True)
        forms = layout.matrix([knots.sobolev(layer, stiffness.step) for layer, stiffness in pairs])
        metric = np.pad(forms, (0, len(self.start) - layout.size))
        diagonal = np.where(metric.diagonal() > 0, metric.diagonal(), 1)
        sizes = np.maximum(abs(unknowns), abs(self._problem.guess))
        diagonal[len(diagonal) - len(sizes) :] = np.where(sizes > 0, sizes, 1) ** -2.0
        np.fill_diagonal(metric, diagonal)
        return 2 * metric

    def _sampled(self, point: np.ndarray) -> np.ndarray:
        parts = self._programs.residuals(point, self.tables, self.rows)
        return np.concatenate([part.ravel() for part in parts]) * self._scale

    @np.errstate(all="ignore")
    def value(self, point: np.ndarray) -> float:
        self._latest = point, self._sampled(point)
        return float(self._latest[1] @ self._latest[1])

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._point, self._residuals = self._latest
        self._jacobian: Array = None  # Frees the last one first.
        self._jacobian = jacobian = self._programs.jacobian(point, self.tables, self.rows, self._scale)
        return 2 * np.asarray(self._residuals @ jacobian), 2 * np.asarray(jacobian.T @ jacobian)

    @np.errstate(all="ignore")
    def _bend(self, move: np.ndarray) -> np.ndarray:
        """`2 J^T r''` for the residuals' second derivative along `move`, by a finite difference."""
        step = 0.1
        slope = (self._sampled(self._point + step * move) - self._residuals) / step
        bend = 2 * np.asarray(2 / step * (slope - self._jacobian @ move) @ self._jacobian)
        bend[: self.layout.size][self.layout.fixed] = 0
        return bend

    @np.errstate(all="ignore")
    def squares(self, point: np.ndarray) -> list[np.ndarray]:
        """For each condition, every point's part in the loss."""
        if self._whole[0] != point.tobytes():
            parts = self._programs.residuals(point, self.tables, [np.arange(len(n)) for n in self._needs])
            pairs = zip(parts, self._scales, strict=True)
            self._whole = point.tobytes(), [((part * scale) ** 2).sum(1) for part, scale in pairs]
        return self._whole[1]

    def measure(self, point: np.ndarray) -> Measure:
        """On all points, whether this round trained on them or not."""
        loss = float(sum(squares.sum() for squares in self.squares(point)))
        return Measure(loss, loss)

    def extras(self, point: np.ndarray) -> Extras:
        sizes, memory = map(np.sqrt, self.squares(point)), _MEMORY if self._extras.needs else 0
        needs = [
            memory * old + (1 - memory) * size / size.mean() if 0 < size.mean() < np.inf else old
            for old, size in zip(self._needs, sizes, strict=True)
        ]
        unknowns = point[len(point) - len(self._extras.unknowns) :]
        return Extras(unknowns, needs, self._extras.rounds + 1, [point[places] for places in self._slides])
