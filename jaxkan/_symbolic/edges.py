"""Single edges: the functions that could stand for one, fixing it to one of them, and freeing it again."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.functions import FUNCTIONS, Function, find_function
from jaxkan._model.modules import KAN, to_model, to_network
from jaxkan._model.network import Layer, Network, Term
from jaxkan._surgery.grids import finite_inputs, knots_for, representative, within_intervals
from jaxkan._symbolic.curves import POINTS, Curves, Fit, fit_curves

Library = Iterable[str | Function] | None


def read_library(library: Library) -> list[Function]:
    if library is None:
        return list(FUNCTIONS.values())
    listed = [library] if isinstance(library, str | Function) else list(library)
    if not listed:
        raise ValueError("library is empty: name at least one function, or leave it out for all of them.")
    return list(dict.fromkeys(map(find_function, listed)))


class Edge(NamedTuple):
    """An edge's address, and the scales of its sampled curve.

    The layer's input is `middle + half * u`, and the edge's value is `mean + size * (the curve's value)`.
    """

    layer: int
    input: int
    output: int
    middle: float
    half: float
    mean: float
    size: float
    saliency: float  # how much the loss would rise if the edge were a constant


def sample_edges(
    network: Network, inputs: list[np.ndarray], chosen: Sequence[np.ndarray], importance: Sequence[np.ndarray]
) -> tuple[list[Edge], Curves]:
    """Sample the `chosen` edges of each layer as standardised curves.

    `chosen` has a mask (sums, in) for each layer, and `importance` has (sums, rows): how much an error in
    that sum on that row adds to the loss. A curve's points are weighted by the importance of the rows near
    them.
    """
    edges, curves = [], []
    for index, (layer, z, wanted, rows) in enumerate(
        zip(network.layers, inputs, chosen, importance, strict=True)
    ):
        # Points lie at quantiles, with some spread evenly so that thin tails are covered too.
        ordered = np.sort(z, axis=1)
        ranks = np.linspace(0, z.shape[1] - 1, POINTS * 2 // 3).round().astype(int)
        even = np.linspace(ordered[:, 0], ordered[:, -1], POINTS - len(ranks), axis=1)
        nearest = [np.minimum(np.searchsorted(a, b), len(a) - 1) for a, b in zip(ordered, even, strict=True)]
        points = np.sort(
            np.hstack([ordered[:, ranks], np.take_along_axis(ordered, np.array(nearest), 1)]), axis=1
        )
        values = layer.edge_values(points)
        for i in np.flatnonzero(wanted.any(0)).tolist():
            cells = np.searchsorted((points[i, 1:] + points[i, :-1]) / 2, z[i])
            middle, half = (points[i, -1] + points[i, 0]) / 2, (points[i, -1] - points[i, 0]) / 2 or 1.0
            for o in np.flatnonzero(wanted[:, i]).tolist():
                total = rows[o].sum()
                weights = np.bincount(cells, rows[o] + 0.1 * total / len(cells) + 1e-300, POINTS)
                weights = weights / weights.sum()
                mean = weights @ values[o, i]
                size = float(np.sqrt(weights @ (values[o, i] - mean) ** 2))
                size = size if size > 1e-13 * abs(mean) else 0.0
                edges.append(Edge(index, i, o, middle, half, mean, size, total * size**2))
                curves.append(
                    ((points[i] - middle) / half, (values[o, i] - mean) / (size or np.inf), weights)
                )
    u, values, weights = np.reshape(curves, (-1, 3, POINTS)).swapaxes(0, 1)
    return edges, Curves(u, values, weights, np.full(len(edges), 1e-9))


def _constants(edge: Edge, fit: Fit) -> np.ndarray:
    """(terms, 3): a, b and c in the layer's units."""
    a, b, c = fit.constants.T
    return np.stack([a / edge.half, b - a * edge.middle / edge.half, c * edge.size], axis=1)


def snap(network: Network, edges: Sequence[Edge], fits: Sequence[Fit]) -> Network:
    """The host network with each edge replaced by its fit."""
    for index, layer in enumerate(network.layers):
        emptied, bias = np.zeros_like(layer.splines), layer.bias.copy()
        terms: list[Term] = []
        constants: list[np.ndarray] = []
        for edge, fit in zip(edges, fits, strict=True):
            if edge.layer == index:
                emptied[edge.output, edge.input] = True
                bias[edge.output] += edge.mean + edge.size * fit.offset
                terms += [Term(edge.input, edge.output, function) for function in fit.functions]
                constants += list(_constants(edge, fit))
        network = network.with_layer(index, layer.with_terms(emptied, terms, constants).replace(bias=bias))
    return network


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A function that could stand for an edge.

    Attributes:
        name: The function's name.
        r2: The share of the edge's variance that the best `c * f(a * x + b) + d` explains.
        complexity: The function's price in `to_formula`.
    """

    name: str
    r2: float
    complexity: float


def _open(
    model: KAN, x: ArrayLike, edge: tuple[int, int, int]
) -> tuple[Network, list[np.ndarray], tuple[int, int, int]]:
    """Check the arguments of a call on one edge. Return the host network, the layers' inputs and the edge."""
    if not isinstance(model, KAN):
        raise TypeError(f"Edges are fixed and freed in a jaxkan.KAN, but model is a {type(model).__name__}.")
    network = to_network(model)
    network.refuse_constraints("An edge that is fixed or freed")
    inputs = finite_inputs(network, representative(_checks.rows(network, x), 20_000))
    return to_host(network), inputs, _checks.edge(network, edge)


def _single_fits(
    model: KAN, x: ArrayLike, edge: tuple[int, int, int], library: Library
) -> tuple[Network, Edge, list[Fit]]:
    """Fit each function of the library to one edge. The first fit is the constant."""
    network, inputs, (index, i, o) = _open(model, x, edge)
    chosen = [np.zeros_like(layer.splines) for layer in network.layers]
    chosen[index][o, i] = True
    even = [np.ones((layer.shape.outputs, inputs[0].shape[1])) for layer in network.layers]
    (found,), curves = sample_edges(network, inputs, chosen, even)
    return network, found, fit_curves(curves, read_library(library))[0]


def candidates(
    model: KAN, x: ArrayLike, edge: tuple[int, int, int], library: Library = None
) -> list[Candidate]:
    """The library's functions that are defined on an edge's values, best fit first.

    Args:
        model: The model.
        x: Typical inputs, (n, in_features).
        edge: (layer, input, output), counted from 0.
        library: Names and `Function`s. The default is all the built-in ones.
    """
    fits = sorted(
        _single_fits(model, x, edge, library)[2][1:], key=lambda fit: (round(fit.error, 9), fit.complexity)
    )
    return [Candidate(fit.functions[0].name, 1 - fit.error, fit.complexity) for fit in fits]


def fix_edge(model: KAN, x: ArrayLike, edge: tuple[int, int, int], function: str | Function | None) -> KAN:
    """A copy of the model with one edge as `c * function(a * x + b)`, or as a constant for None.

    `fit` then trains a, b and c with the other weights, and `to_formula` keeps the function.
    """
    network, found, fits = _single_fits(model, x, edge, [function or "linear"])
    if function and len(fits) == 1:
        raise ValueError(
            f"No {find_function(function).name} is finite on the values of edge {edge}: see candidates()."
        )
    return to_model(snap(network, [found], fits[-1:] if function else fits[:1]), to_network(model).dtype)


def free_edge(model: KAN, x: ArrayLike, edge: tuple[int, int, int]) -> KAN:
    """A copy of the model in which a fixed or pruned edge is a spline again, of nearly the same curve."""
    network, inputs, (index, i, o) = _open(model, x, edge)
    layer: Layer = network.layers[index]
    if not layer.splines[:, i].any():
        # No spline has kept these knots on the data.
        knots = layer.knots.copy()
        knots[i] = knots_for(index, inputs[index], layer.shape.grid)[i]
        layer = layer.replace(knots=knots)
    inside = np.clip(
        within_intervals(layer.knots, 4), inputs[index].min(1)[:, None], inputs[index].max(1)[:, None]
    )
    curve, features = layer.edge_values(inside)[o, i], layer.features(inside)[i]
    emptied = np.zeros_like(layer.splines)
    emptied[o, i] = True
    layer = layer.with_terms(emptied, [], [])
    weight, mask = layer.weight.copy(), layer.splines | emptied
    weight[o, i] = np.linalg.lstsq(features.T, curve, rcond=1e-4)[0]
    layer = layer.replace(weight=weight, mask=None if mask.all() else mask)
    return to_model(network.with_layer(index, layer), to_network(model).dtype)
