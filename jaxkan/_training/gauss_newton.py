"""A network's loss as a function of one vector, with its Gauss-Newton matrix.

This runs in NumPy and float64 whatever the device: the normal equations need the precision, and a
problem small enough for them is solved before XLA would have compiled it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan._kernels import contract, host_features
from jaxkan._model.functions import Function
from jaxkan._model.network import Layer, Network
from jaxkan._training.losses import Loss, Rows

_BLOCK_VALUES = 1 << 21
_KEPT_VALUES = 1 << 24


class _Pass(NamedTuple):
    """What the Jacobian needs from one layer's forward pass."""

    z: np.ndarray
    features: list[np.ndarray]  # their values and slopes; empty without splines
    arguments: Any
    functions: Any
    sums: np.ndarray


def _through_products(layer: Layer, sums: np.ndarray, by_node: np.ndarray) -> np.ndarray:
    """Sensitivities to a layer's nodes, as sensitivities to its sums."""
    if not layer.products:
        return by_node
    return np.stack(
        [
            by_node[node] * math.prod(sums[other] for other in group if other != row)
            for node, group in enumerate(layer.groups)
            for row in group
        ]
    )


class Problem:
    """The weighted loss of a host network on some rows.

    A point lists, layer by layer, the weights of the splines in use, the biases and the constants.
    If `strict`, a term outside its function's domain is NaN, as it would be in a formula.
    """

    def __init__(self, network: Network, rows: Rows, loss: Loss, unit: Any, strict: bool = False) -> None:
        self._apply = Function.__call__ if strict else Function.clamped
        self.network, self._loss, self._unit = network, loss, unit
        self._edges = [np.nonzero(layer.splines) for layer in network.layers]
        sizes = [
            (len(o) * layer.shape.features, layer.shape.outputs, 3 * len(layer.terms))
            for layer, (o, _) in zip(network.layers, self._edges, strict=True)
        ]
        ends = np.cumsum(sizes).reshape(-1, 3)
        self.parts = [
            [slice(e - n, e) for n, e in zip(*pair, strict=True)] for pair in zip(sizes, ends, strict=True)
        ]
        self.size = int(ends[-1, -1])
        step = min(max(_BLOCK_VALUES // (self.size * network.out_features), 1024), 4096)
        self._blocks = [Rows(*(a[at : at + step] for a in rows)) for at in range(0, len(rows.x), step)]
        values = sum(layer.shape.inputs * layer.shape.features for layer in network.layers)
        self._keep = len(rows.x) * values <= _KEPT_VALUES
        self._point: np.ndarray | None = None
        self._passes: dict[int, tuple[np.ndarray, list[_Pass]]] = {}

    def pack(self, network: Network) -> np.ndarray:
        arrays = [
            array
            for layer, edges in zip(network.layers, self._edges, strict=True)
            for array in (layer.weight[edges], layer.bias, layer.constants)
        ]
        return np.concatenate([array.ravel() for array in arrays if array is not None])

    def unpack(self, point: np.ndarray) -> Network:
        params = []
        for layer, edges, (splines, bias, terms) in zip(
            self.network.layers, self._edges, self.parts, strict=True
        ):
            weight = np.zeros_like(layer.weight)
            weight[edges] = point[splines].reshape(-1, weight.shape[-1])
            params.append((weight, point[bias], point[terms].reshape(-1, 3) if layer.terms else None))
        return self.network.with_params(params)

    def matrix(self, forms: list[np.ndarray]) -> np.ndarray:
        """Each layer's forms for its inputs, (in, F, F), as one matrix for points."""
        matrix = np.zeros((self.size, self.size))
        for form, (_, inputs), (splines, _, _) in zip(forms, self._edges, self.parts, strict=False):
            at = np.arange(splines.start, splines.stop).reshape(-1, form.shape[-1])
            matrix[at[:, :, None], at[:, None]] = form[inputs]
        return matrix

    def spread(self, by_edge: Sequence[np.ndarray]) -> np.ndarray:
        """Each layer's values for its edges, (sums, in), on the entries of a point; else 0."""
        vector = np.zeros(self.size)
        for layer, values, edges, parts in zip(
            self.network.layers, by_edge, self._edges, self.parts, strict=True
        ):
            vector[parts[0]] = np.repeat(values[edges], layer.shape.features)
        return vector

    def _forward(self, x: np.ndarray, first: _Pass | None) -> tuple[np.ndarray, list[_Pass]]:
        nodes, passes = self.network.enter(x), []
        for index, (layer, (live, _)) in enumerate(zip(self.network.layers, self._edges, strict=True)):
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
        """For each layer, (sums, rows): what a shift of 1 in a sum on that row adds to the loss."""
        biases = np.concatenate([np.arange(self.size)[parts[1]] for parts in self.parts])
        shape = len(biases), self.network.out_features, -1
        blocks = [(jacobian[biases].reshape(shape) ** 2).sum(1) / 2 for jacobian, _ in self.residuals(point)]
        ends = np.cumsum([layer.shape.outputs for layer in self.network.layers])
        return np.split(np.concatenate(blocks, axis=1), ends[:-1])

    def _jacobian(self, passes: list[_Pass], by_node: np.ndarray) -> np.ndarray:
        """(size, out, rows), from the residuals' sensitivities to the last nodes, (nodes, out, rows)."""
        jacobian = np.empty((self.size, *by_node.shape[1:]))
        for index, layer in reversed(list(enumerate(self.network.layers))):
            z, features, arguments, functions, sums = passes[index]
            splines, bias, terms = self.parts[index]
            jacobian[bias] = by_sum = _through_products(layer, sums, by_node)
            slopes = np.zeros((*layer.shape[:2], z.shape[1] * (index > 0)))
            if features:
                target = jacobian[splines].reshape(-1, layer.shape.features, *by_node.shape[1:])
                for rows, o, i in zip(target, *self._edges[index], strict=True):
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

    def linearize(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Gauss-Newton matrix."""
        gradient, matrix = np.zeros(self.size), np.zeros((self.size, self.size))
        with np.errstate(all="ignore"):
            for jacobian, residual in self.residuals(point):
                gradient += jacobian @ residual
                matrix += jacobian @ jacobian.T
        return gradient, matrix
