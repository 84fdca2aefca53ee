"""The interfaces between the training loop, a solver and a problem, such as a table or an equation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty


class Round(NamedTuple):
    """A run of solver steps, during which the knots and the penalties stay fixed."""

    steps: int
    grid: int | None = None  # None keeps the network's own
    move: bool = True  # whether knots follow the hidden values first
    smoothness: float = 0.0


class Measure(NamedTuple):
    """A network's loss on some rows."""

    loss: float  # what training lowers, without penalties
    reported: float  # the same in the data's units, for the history
    scatter: float | None = None  # a regression's mean squared residual, from which its noise is estimated
    price: float = 0.0  # the sparsity penalty, which counts when networks are compared
    # Given a point and the inverse Hessian there: the leave-one-out squared error over the training error.
    inflation: Callable[[np.ndarray, np.ndarray], float] | None = None
    # The effective number of independent residuals, if it was estimated. It replaces the problem's `count`.
    effective_count: float | None = None


class Parts(NamedTuple):
    """Where one layer's parameters lie in a point."""

    splines: slice
    bias: slice
    terms: slice


class Layout:
    """The map between a host network's parameters and one flat vector, which is called a point.

    A point lists, layer by layer, the weights of the splines in use, the biases and the terms' constants.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.edges = network, [np.nonzero(layer.splines) for layer in network.layers]
        sizes = [
            (len(o) * layer.shape.features, layer.shape.outputs, 3 * len(layer.terms))
            for layer, (o, _) in zip(network.layers, self.edges, strict=True)
        ]
        ends = np.cumsum(sizes).reshape(-1, 3)
        self.parts = [
            Parts(*(slice(e - n, e) for n, e in zip(*pair, strict=True)))
            for pair in zip(sizes, ends, strict=True)
        ]
        self.size = int(ends[-1, -1])
        self.fixed = np.zeros(self.size, bool)  # the entries that training must not move
        for layer, (_, bias, _) in zip(network.layers, self.parts, strict=True):
            self.fixed[bias] = not layer.use_bias

    def pack(self, network: Network) -> np.ndarray:
        arrays = [
            array
            for layer, edges in zip(network.layers, self.edges, strict=True)
            for array in (layer.weight[edges], layer.bias, layer.constants)
        ]
        return np.concatenate([array.ravel() for array in arrays if array is not None])

    def unpack(self, point: np.ndarray) -> Network:
        params = []
        for layer, edges, (splines, bias, terms) in zip(
            self.network.layers, self.edges, self.parts, strict=True
        ):
            weight = np.zeros_like(layer.weight)
            weight[edges] = point[splines].reshape(-1, weight.shape[-1])
            params.append((weight, point[bias], point[terms].reshape(-1, 3) if layer.terms else None))
        return self.network.with_params(params)

    def matrix(self, forms: list[np.ndarray]) -> np.ndarray:
        """The block-diagonal matrix (size, size) that applies each input's form to each edge that leaves it.

        `forms` has one array (in, F, F) for each layer.
        """
        matrix = np.zeros((self.size, self.size))
        for form, (_, inputs), (splines, _, _) in zip(forms, self.edges, self.parts, strict=False):
            at = np.arange(splines.start, splines.stop).reshape(-1, form.shape[-1])
            matrix[at[:, :, None], at[:, None]] = form[inputs]
        return matrix

    def spread(self, by_edge: Sequence[np.ndarray]) -> np.ndarray:
        """A vector like a point, in which every spline weight has its edge's value and all else is 0.

        `by_edge` has one array (sums, in) for each layer.
        """
        vector = np.zeros(self.size)
        for layer, values, edges, parts in zip(
            self.network.layers, by_edge, self.edges, self.parts, strict=True
        ):
            vector[parts.splines] = np.repeat(values[edges], layer.shape.features)
        return vector


class Objective(Protocol):
    """A problem's loss during one round, as a function of a point, in NumPy and float64."""

    @property
    def layout(self) -> Layout: ...

    @property
    def start(self) -> np.ndarray:
        """The network's point, then any unknowns of the problem's own, which no penalty touches."""

    def value(self, point: np.ndarray) -> float: ...

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Gauss-Newton matrix."""

    def measure(self, point: np.ndarray) -> Measure: ...

    def extras(self, point: np.ndarray) -> Any:
        """The problem's own state to carry into the next round, such as the values of its unknowns."""


class Problem(Protocol):
    """What the training loop needs of a problem. Each solver needs more, as in `LeastSquares`."""

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        """Prepare a round: return the network on its new knots, and each layer's penalty."""


class LeastSquares(Problem, Protocol):
    """A problem that Levenberg-Marquardt can solve."""

    @property
    def count(self) -> float:
        """How many independent residuals there are; infinite if they have no noise."""

    def objective(self, network: Network, extras: Any) -> Objective: ...

    def validate(self, network: Network) -> Measure | None: ...

    def fewer(self, rows: int) -> "LeastSquares":
        """The problem on a sample of about this many rows, on which restarts are compared cheaply."""
