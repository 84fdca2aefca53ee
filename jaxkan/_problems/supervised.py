"""A table whose rows all take part in every step."""

import dataclasses
import functools

import numpy as np

from jaxkan._inference import activations
from jaxkan._model.network import Network
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.penalties import Penalty, penalties
from jaxkan._problems.problem import Layout, Measure, Round
from jaxkan._surgery.grids import finite_inputs, follow, normalize_hidden, representative

# Fewer rows say nothing about their noise, and are taken as exact.
FEWEST_ROWS = 10
# Leave-one-out residuals cost a pass over the Jacobian. They are skipped if the fit leaves less than this
# share of the variance, since there is then little noise to overfit.
_NOISY = 0.01


def effective_rows(weight: np.ndarray) -> float:
    """Kish's effective sample size, (sum w)^2 / sum w^2, with the weights capped at the tenth largest.

    A few rows that outweigh all others only pin the curve where they lie, and the other rows still determine
    the rest. Without the cap, such a table would count as only those few rows.
    """
    capped = np.minimum(weight, np.sort(weight)[-FEWEST_ROWS:][0])
    return float(capped.sum() ** 2 / (capped**2).sum())


@dataclasses.dataclass(frozen=True)
class Supervised:
    """A `LeastSquares` problem. Rows are in float64, with weights that add up to 1."""

    rows: Rows
    loss: Loss
    unit: np.ndarray
    sparsity: float = 0.0
    validation: Rows | None = None
    column_smoothness: np.ndarray | None = None  # (in,): factors on the smoothness of the first layer's edges

    @functools.cached_property
    def points(self) -> np.ndarray:
        """The rows on which knots follow the hidden values."""
        return representative(self.rows.x, 8000)

    @functools.cached_property
    def count(self) -> float:
        rows = effective_rows(self.rows.weight) if len(self.rows.x) >= FEWEST_ROWS else np.inf
        return rows * self.loss.freedom(len(self.unit))

    @np.errstate(all="ignore")
    def count_at(self, outputs: np.ndarray) -> float:
        """The effective number of residuals, given how noisy each row is at these outputs.

        With each row's weight w and loss gradient g, the rows count as sum(w g^2) / sum(w^2 g^2). That is the
        ratio of the model-based variance to the sandwich variance (White 1980). It is Kish's size if all rows
        are equally noisy, and the number of rows if the weights are inverse variances.
        """
        weight = self.rows.weight
        if not (np.ptp(weight) and np.isfinite(self.count)):
            return self.count
        root, residual = self.loss.gauss_newton(outputs, self.rows.y, self.unit)
        squares = weight * ((residual[:, None] @ root) ** 2).sum((1, 2))
        rows = min(np.nan_to_num(squares.sum() / (weight @ squares)), len(weight))
        return max(rows * self.loss.freedom(len(self.unit)), self.count)

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        network, inputs = follow(network, self.points, round_.grid, round_.move)
        network = normalize_hidden(network, inputs)
        terms = penalties(network, inputs, self.sparsity, round_.smoothness).layers
        if self.column_smoothness is not None:
            terms[0] = terms[0]._replace(roughness=terms[0].roughness * self.column_smoothness[:, None, None])
        return network, terms

    def measure(self, network: Network, outputs: np.ndarray, rows: Rows, price: bool = True) -> Measure:
        """The loss of these `outputs` on `rows`. With `price`, also the network's sparsity penalty."""
        arguments, scatter = (outputs, rows.y, self.unit), None
        with np.errstate(all="ignore"):
            loss, reported = (rows.weight @ of(*arguments) for of in (self.loss.per_row, self.loss.reported))
            if self.loss.regression:
                scatter = rows.weight @ (self.loss.errors(*arguments) ** 2).mean(1)
        if not (price and self.sparsity and np.isfinite(loss)):
            return Measure(loss, reported, scatter)
        inputs = finite_inputs(network, self.points)
        return Measure(loss, reported, scatter, penalties(network, inputs, self.sparsity, 0).sparsity)

    def validate(self, network: Network) -> Measure | None:
        if (rows := self.validation) is None:
            return None
        return self.measure(network, activations(network, rows.x).outputs, rows, price=False)

    def objective(self, network: Network, extras: None) -> "_Objective":
        return _Objective(self, network)

    def fewer(self, rows: int) -> "Supervised":
        if len(self.rows.x) <= rows:
            return self
        some = np.random.default_rng(0).permutation(len(self.rows.x))[:rows]
        return dataclasses.replace(self, rows=self.rows.pick(some))


class _Objective(Linearization):
    def __init__(self, problem: Supervised, network: Network) -> None:
        super().__init__(network, problem.rows, problem.loss, problem.unit)
        self._problem, self.start = problem, self.pack(network)

    @property
    def layout(self) -> Layout:
        return self

    def measure(self, point: np.ndarray) -> Measure:
        found = self._problem.measure(self.unpack(point), outputs := self.outputs(point), self._problem.rows)
        inflation = self.inflation if (found.scatter or 0) > _NOISY else None
        return found._replace(inflation=inflation, effective_count=self._problem.count_at(outputs))

    def extras(self, point: np.ndarray) -> None:
        """A table has no unknowns of its own."""
