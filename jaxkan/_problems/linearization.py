"""A network's loss as a function of one vector, with its Gauss-Newton matrix.

This runs in NumPy and float64 whatever the device: the normal equations need the precision, and a
problem small enough for them is solved before XLA would have compiled it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array
from jaxkan._kernels import contract, host_features
from jaxkan._model.functions import Function
from jaxkan._model.network import Layer, Network
from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.problem import Layout

# Rows are taken in blocks whose Jacobian has about this many entries (16 MB), to bound the memory.
_BLOCK_VALUES = 1 << 21
# Forward passes are cached for the Jacobian if all rows have at most this many basis values (128 MB).
_KEPT_VALUES = 1 << 24


class _Pass(NamedTuple):
    """What the Jacobian needs from one layer's forward pass."""

    z: np.ndarray
    features: list[np.ndarray]  # their values and slopes; empty without splines
    arguments: Array  # a * z + b of each term; None without terms
    functions: Array  # each term's function of that
    sums: np.ndarray


def _through_products(layer: Layer, sums: np.ndarray, by_node: np.ndarray) -> np.ndarray:
    """The chain rule through product nodes: from derivatives by a layer's nodes to those by its sums."""
    if not layer.products:
        return by_node
    return np.stack(
        [
            by_node[node] * math.prod(sums[other] for other in group if other != row)
            for node, group in enumerate(layer.groups)
            for row in group
        ]
    )


class Linearization(Layout):
    """The weighted loss of a host network on some rows, as a function of its parameter vector.

    The loss supplies residuals r whose Jacobian J gives the gradient J^T r and the Gauss-Newton matrix J^T J
    (Nocedal and Wright, section 10.3). For a loss other than the squared error, that is the generalised
    Gauss-Newton matrix (Schraudolph 2002).

    If `strict`, a term outside its function's domain is NaN, as it would be in a formula.
    """

    def __init__(
        self, network: Network, rows: Rows, loss: Loss, unit: np.ndarray, strict: bool = False
    ) -> None:
        super().__init__(network)
        self._apply = Function.__call__ if strict else Function.clamped
        self._loss, self._unit = loss, unit
        step = min(max(_BLOCK_VALUES // (self.size * network.out_features), 1024), 4096)
        self._blocks = [Rows(*(a[at : at + step] for a in rows)) for at in range(0, len(rows.x), step)]
        values = sum(layer.shape.inputs * layer.shape.features for layer in network.layers)
        self._keep = len(rows.x) * values <= _KEPT_VALUES
        self._point: np.ndarray | None = None
        self._passes: dict[int, tuple[np.ndarray, list[_Pass]]] = {}

    def _forward(self, x: np.ndarray, first: _Pass | None) -> tuple[np.ndarray, list[_Pass]]:
        """The outputs on rows x, and each layer's pass.

        The first layer's basis does not depend on the parameters, so it is reused from `first` if given.
        """
        nodes, passes = self.network.enter(x), []
        for index, (layer, (live, _)) in enumerate(zip(self.network.layers, self.edges, strict=True)):
            if first and not index:
                z, features = first[:2]
            else:
                z = layer.standardize(nodes)
                features = host_features(z, layer.knots, layer.settings, index > 0) if len(live) else []
            sums, arguments, functions = layer.bias[:, None] + np.zeros(len(x)), None, None
            if features:
                sums += contract(layer.weight, features[0], layer.settings)
            if layer.terms:
                functions = layer.term_functions(arguments := layer.term_arguments(z), self._apply)
                sums += layer.add_terms(layer.constants[:, 2:] * functions)
            passes.append(_Pass(z, features, arguments, functions, sums))
            nodes = layer.nodes(sums)
        return self.network.leave(nodes), passes

    def _evaluate(self, point: np.ndarray) -> Iterator[tuple[Rows, np.ndarray, list[_Pass]]]:
        """Yield each block of rows with its outputs and passes at `point`, from the cache if possible."""
        known = point is self._point and self._keep
        if point is not self._point:
            self._point, self.network = point, self.unpack(point)
        for n, block in enumerate(self._blocks):
            old = self._passes.get(n)
            result = old if known and old else self._forward(block.x, old[1][0] if old else None)
            if self._keep:
                self._passes[n] = result
            yield block, *result

    def value(self, point: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            blocks = self._evaluate(point)
            return float(
                sum(rows.weight @ self._loss.per_row(out, rows.y, self._unit) for rows, out, _ in blocks)
            )

    def outputs(self, point: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.concatenate([outputs for _, outputs, _ in self._evaluate(point)])

    def sum_variances(self) -> list[np.ndarray]:
        """For each layer, each sum's variance on the first block of rows."""
        with np.errstate(all="ignore"):
            return [np.nan_to_num(one.sums.var(1)) for one in self._forward(self._blocks[0].x, None)[1]]

    @np.errstate(all="ignore")
    def sensitivities(self, point: np.ndarray) -> list[np.ndarray]:
        """For each layer, (sums, rows): the factor s by which a shift d of that sum adds s * d^2 to the loss.

        It is half the Gauss-Newton curvature, read off the Jacobian by the sum's bias.
        """
        biases = np.concatenate([np.arange(self.size)[parts.bias] for parts in self.parts])
        shape = len(biases), self.network.out_features, -1
        blocks = [(jacobian[biases].reshape(shape) ** 2).sum(1) / 2 for jacobian, _ in self.residuals(point)]
        ends = np.cumsum([layer.shape.outputs for layer in self.network.layers])
        return np.split(np.concatenate(blocks, axis=1), ends[:-1])

    def _jacobian(self, passes: list[_Pass], by_node: np.ndarray) -> np.ndarray:
        """Backpropagate by hand, to the Jacobian (size, out, rows) of the residuals by the parameters.

        `by_node` (nodes, out, rows) is their derivative by the last layer's nodes.
        """
        jacobian = np.empty((self.size, *by_node.shape[1:]))
        for index, layer in reversed(list(enumerate(self.network.layers))):
            z, features, arguments, functions, sums = passes[index]
            splines, bias, terms = self.parts[index]
            jacobian[bias] = by_sum = _through_products(layer, sums, by_node)
            slopes = np.zeros((*layer.shape[:2], z.shape[1] * (index > 0)))
            if features:
                target = jacobian[splines].reshape(-1, layer.shape.features, *by_node.shape[1:])
                for rows, o, i in zip(target, *self.edges[index], strict=True):
                    np.multiply(features[0][i][:, None], by_sum[o], out=rows)
                if index:
                    slopes = layer.weight.transpose(1, 0, 2) @ features[1]
            if layer.terms:
                i, o = np.array([term[:2] for term in layer.terms]).T
                slope = layer.constants[:, 2:] * np.nan_to_num(
                    layer.term_functions(arguments, Function.slope)
                )
                by_constant = np.stack([slope * z[i], slope, functions], axis=1)[:, :, None] * by_sum[o, None]
                jacobian[terms] = by_constant.reshape(-1, *by_node.shape[1:])
                for n in range(len(i) if index else 0):
                    slopes[i[n], o[n]] += layer.constants[n, 0] * slope[n]
            if index:
                by_node = np.einsum("ior,okr->ikr", slopes, by_sum) * layer.scaling[1][:, None, None]
        return jacobian

    def residuals(self, point: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each block of rows, the Jacobian (size, out * rows) and the residuals (out * rows,)."""
        for rows, outputs, passes in self._evaluate(point):
            root, residual = self._loss.gauss_newton(outputs, rows.y, self._unit)
            scale = np.sqrt(rows.weight)
            by_node = np.ascontiguousarray(root.T) * (self.network.scaling[1][:, None, None] * scale)
            yield self._jacobian(passes, by_node).reshape(self.size, -1), (residual.T * scale).ravel()

    def inflation(self, point: np.ndarray, inverse: np.ndarray) -> float:
        """The ratio of the leave-one-out squared error to the training error, given the inverse Hessian.

        A residual r with leverage h = j^T inverse j would be r / (1 - h) if its row were left out (Allen's
        PRESS, 1974). An isolated row has h near 1, and predicting it is extrapolation, which says nothing
        about the noise. So h is capped at 0.9.
        """
        sums = np.zeros(2)
        for jacobian, residual in self.residuals(point):
            leverage = np.clip((jacobian * (inverse @ jacobian)).sum(0), 0, 0.9)
            sums += ((residual / (1 - leverage)) ** 2).sum(), residual @ residual
        return float(sums[0] / max(sums[1], 1e-300))

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Gauss-Newton matrix."""
        gradient, matrix = np.zeros(self.size), np.zeros((self.size, self.size))
        with np.errstate(all="ignore"):
            for jacobian, residual in self.residuals(point):
                gradient += jacobian @ residual
                matrix += jacobian @ jacobian.T
        return gradient, matrix
