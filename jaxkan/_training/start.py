"""Fitting a model's scales and knots to the data, before and during training."""

import numpy as np

from jaxkan import _checks
from jaxkan._arrays import cast, to_host
from jaxkan._inference import activations
from jaxkan._model.modules import initial_weight
from jaxkan._model.network import Layer, Network, identity_scaling
from jaxkan._surgery.grids import finite_inputs, knots_for, regrid
from jaxkan._training.losses import Loss, Rows


def is_fresh(network: Network) -> bool:
    """Whether the network is as it was constructed. Any training moves the biases from zero."""
    return not network.fitted and not any(np.any(np.asarray(layer.bias)) for layer in network.layers)


def _center_and_size(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row. A rare value, such as the one 1 in a column of zeros, stays within 8 sizes."""
    center, span = values.mean(1), np.ptp(values, axis=1)
    size = np.maximum(values.std(1), span / 8)
    return center, np.where(span > 0, size, np.where(center == 0, 1, abs(center)))


def output_scales(network: Network, sample: Rows, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
    """The offset and spread (2, out) for a fresh network's outputs, and the loss's unit (out,)."""
    count = network.out_features
    choices = [identity_scaling(count, np.float64)]
    if loss.kind in ("binary", "multiclass"):
        return choices[0], np.ones(count)
    if loss.kind == "mse" or (sample.y.shape[1:] == (count,) and not np.isin(sample.y, (0, 1)).all()):
        choices.append(np.stack(_center_and_size(sample.y.T.astype(np.float64))))
    if loss.kind == "mse":
        return choices[1], choices[1][1]
    # Whether a custom loss wants outputs in the units of y shows in its value on constant outputs.
    constants = (np.tile(offset, (len(sample.y), 1)).astype(network.dtype) for offset, _ in choices)
    with np.errstate(all="ignore"):
        values = np.array([np.mean(np.asarray(loss.per_row(outputs, sample.y))) for outputs in constants])
    best = int(np.argmin(np.where(np.isfinite(values), values, np.inf)))
    size = abs(values[best])
    return choices[best], np.full(count, np.sqrt(size) if 0 < size < np.inf else 1.0)


def _with_grid(layer: Layer, grid: int) -> Layer:
    """A fresh layer's smooth curves, sampled at another number of coefficients."""
    old, new = layer.shape.features - 1, grid + layer.shape.degree
    if old == new:
        return layer
    at = np.linspace(0, old - 1, new)[:, None]
    spline = layer.weight[..., :-1] @ np.maximum(1 - abs(at - np.arange(old)), 0).T
    return layer.replace(weight=np.concatenate([spline, layer.weight[..., -1:]], axis=-1))


def redraw(network: Network, rng: np.random.Generator) -> Network:
    """A fresh network with other random weights."""
    return network.with_params(
        [
            (initial_weight(rng.standard_normal(layer.weight.shape), layer.shape.degree), *params[1:])
            for layer, params in zip(network.layers, network.params, strict=True)
        ]
    )


def prepare(network: Network, x: np.ndarray, scaling: np.ndarray, grid: int | None, move: bool) -> Network:
    """The host network, ready to train on rows like `x`.

    A fresh one is scaled to the data, layer by layer. Any other keeps its function.
    """
    for layer in network.layers:
        _checks.layer_size(*layer.shape[:2], grid or layer.shape.grid, layer.shape.degree)
    dtype, fresh, network = network.dtype, is_fresh(network), to_host(network)
    if not fresh:
        return follow(network, x, grid, move)[0]
    nodes, layers = network.enter(x).astype(np.float64), []
    for index, layer in enumerate(network.layers):
        center, size = _center_and_size(nodes)
        # Rounded now, so that a large offset is the same number in training and afterwards.
        layer = layer.replace(scaling=to_host(cast(np.stack([center, 1 / size]), dtype)))
        knots = knots_for(index, layer.standardize(nodes), grid or layer.shape.grid)
        layers.append(_with_grid(layer, grid or layer.shape.grid).replace(knots=knots))
        if index + 1 < len(network.layers):
            nodes = activations(Network.of(layers[-1:]), nodes.T)[0].T
    return network.replace(layers=tuple(layers), scaling=to_host(cast(scaling, dtype)), fitted=True)


def follow(
    network: Network, x: np.ndarray, grid: int | None, move: bool, least: float = 0
) -> tuple[Network, list[np.ndarray]]:
    """The host network on `grid` intervals, with drifted knots moved if `move`; and its layers' inputs.

    A hidden node's knots do not shrink to a range under `least`.
    """
    seen = finite_inputs(network, x)
    if move or any(grid not in (None, layer.shape.grid) for layer in network.layers):
        covered = [seen[0]]
        for layer, z in zip(network.layers[1:], seen[1:], strict=True):
            half = np.minimum(least, np.ptp(layer.knots, axis=1, keepdims=True) / 1.1) / 2
            middle = (z.min(1, keepdims=True) + z.max(1, keepdims=True)) / 2
            covered.append(np.hstack([z, middle - half, middle + half]) if least else z)
        network = regrid(network, covered, grid, lazy=True)
    return network.replace(fitted=True), seen


def normalize_hidden(network: Network, seen: list[np.ndarray]) -> Network:
    """The same function, with every plain hidden node at a standard deviation of 1.

    The next layer can undo any scale of a node, so without this a penalty would only shrink it.
    """
    for index, z in enumerate(seen[1:]):
        layer, after = network.layers[index : index + 2]
        plain = layer.shape.outputs - sum(layer.products)
        size = (z.std(1) / np.maximum(abs(after.scaling[1]), 1e-300))[:plain]
        size = np.where(size > 1e-6, size, 1)
        sums, nodes = (np.append(size, np.ones(n - plain)) for n in (layer.shape.outputs, len(z)))
        constants = layer.constants
        if layer.terms:
            constants = constants / np.array([(1, 1, sums[term.output]) for term in layer.terms])
        layer = layer.replace(
            weight=layer.weight / sums[:, None, None], bias=layer.bias / sums, constants=constants
        )
        after = after.replace(scaling=after.scaling * [1 / nodes, nodes])
        network = network.with_layer(index, layer).with_layer(index + 1, after)
    return network
