"""What the loop and the solvers ask of a problem, be it a table, a stream or a differential equation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty


class Round(NamedTuple):
    """Some steps, during which knots and penalties stay as they are."""

    steps: int
    grid: int | None = None  # None keeps the network's own
    move: bool = True  # whether knots follow the hidden values first
    smoothness: float = 0.0


class Measure(NamedTuple):
    """A network's loss on some rows."""

    loss: float  # what training lowers, without penalties
    reported: float  # the same in the data's units, for the history
    scatter: float | None = None  # the mean squared residual, if the size of the noise is unknown
    price: float = 0.0  # the penalties that count when networks are compared
    # From a point and its inverse Hessian, how many times larger squared residuals are on rows left out.
    inflation: Callable[[np.ndarray, np.ndarray], float] | None = None
    # The number of independent residuals, where their sizes correct the problem's own `count`.
    effective_count: float | None = None


class Layout:
    """A host network's parameters as one vector, a point.

    A point lists, layer by layer, the weights of the splines in use, the biases and the constants.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.edges = network, [np.nonzero(layer.splines) for layer in network.layers]
        sizes = [
            (len(o) * layer.shape.features, layer.shape.outputs, 3 * len(layer.terms))
            for layer, (o, _) in zip(network.layers, self.edges, strict=True)
        ]
        ends = np.cumsum(sizes).reshape(-1, 3)
        self.parts = [
            [slice(e - n, e) for n, e in zip(*pair, strict=True)] for pair in zip(sizes, ends, strict=True)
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
        """Each layer's forms for its inputs, (in, F, F), as one matrix for points."""
        matrix = np.zeros((self.size, self.size))
        for form, (_, inputs), (splines, _, _) in zip(forms, self.edges, self.parts, strict=False):
            at = np.arange(splines.start, splines.stop).reshape(-1, form.shape[-1])
            matrix[at[:, :, None], at[:, None]] = form[inputs]
        return matrix

    def spread(self, by_edge: Sequence[np.ndarray]) -> np.ndarray:
        """Each layer's values for its edges, (sums, in), on the entries of a point; else 0."""
        vector = np.zeros(self.size)
        for layer, values, edges, parts in zip(
            self.network.layers, by_edge, self.edges, self.parts, strict=True
        ):
            vector[parts[0]] = np.repeat(values[edges], layer.shape.features)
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
        """What the problem carries to the next round, beside the network."""


class Problem(Protocol):
    """All that the loop needs. A solver needs more, as `LeastSquares` lists for Levenberg-Marquardt."""

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        """The network on its knots for this round, and each layer's penalty."""


class LeastSquares(Problem, Protocol):
    @property
    def count(self) -> float:
        """How many independent residuals there are; infinite if they have no noise."""

    def objective(self, network: Network, extras: Any) -> Objective: ...

    def validate(self, network: Network) -> Measure | None: ...

    def fewer(self, rows: int) -> "LeastSquares":
        """A cheaper problem of about this many rows to compare starts on, or this one."""
