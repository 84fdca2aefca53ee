"""Which way up to show each hidden node.

Negating a hidden node, and mirroring the edges that leave it, changes no output. Training picks either.
"""

import numpy as np

from jaxkan._model.network import Layer, Network


def _sum_signs(layer: Layer, node_signs: np.ndarray) -> np.ndarray:
    """A product changes sign with its first factor."""
    signs = np.ones(layer.shape.outputs)
    signs[[group[0] for group in layer.groups]] = node_signs
    return signs


def orientations(network: Network, seen: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each layer of a host network, signs for its standardised inputs and for its sums.

    With them, the edges that leave a hidden node rise on the whole, and inputs and outputs stay as they are.
    """
    found, signs = [], np.where(network.scaling[1] < 0, -1.0, 1.0)
    for index, (layer, z) in reversed(list(enumerate(zip(network.layers, seen, strict=True)))):
        sums, some = _sum_signs(layer, signs), z[:, :: max(z.shape[1] // 256, 1)]
        centred = some - some.mean(1, keepdims=True)
        trend = np.einsum("o,oin,in->i", sums, np.nan_to_num(layer.edge_values(some)), centred)
        gains = np.where(layer.scaling[1] < 0, -1.0, 1.0)
        inputs = np.where(trend < 0, -1.0, 1.0) if index else gains
        found.append((inputs, sums))
        signs = inputs * gains
    return found[::-1]


def upright(network: Network, seen: list[np.ndarray]) -> Network:
    """A host network that has no splines, with its nodes turned by `orientations`."""
    layers = []
    for index, (layer, (inputs, sums)) in enumerate(
        zip(network.layers, orientations(network, seen), strict=True)
    ):
        center, gain = layer.scaling
        scaling = np.array([center * inputs * np.sign(gain) if index else center, abs(gain)])
        turns = np.array([(inputs[i], 1, sums[o]) for i, o, _ in layer.terms])
        constants = layer.constants * turns if layer.terms else None
        layers.append(layer.replace(bias=layer.bias * sums, scaling=scaling, constants=constants))
    return network.replace(
        layers=tuple(layers), scaling=np.array([network.scaling[0], abs(network.scaling[1])])
    )
