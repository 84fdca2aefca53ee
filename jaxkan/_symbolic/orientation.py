"""Choosing the sign with which each hidden node is shown, in a plot or a formula.

Negating a hidden node, and mirroring the edges that leave it, changes no output. Training ends with either
sign by chance.
"""

from typing import NamedTuple

import numpy as np

from jaxkan._model.network import Layer, Network


class Signs(NamedTuple):
    """1 or -1 for each of a layer's standardised inputs, and for each of its sums."""

    inputs: np.ndarray
    sums: np.ndarray


def _sum_signs(layer: Layer, node_signs: np.ndarray) -> np.ndarray:
    """A product changes sign with its first factor."""
    signs = np.ones(layer.shape.outputs)
    signs[[group[0] for group in layer.groups]] = node_signs
    return signs


def orientations(network: Network, layer_inputs: list[np.ndarray]) -> list[Signs]:
    """For each layer of a host network, the signs with which the edges that leave a hidden node mostly rise.

    Inputs and outputs keep their direction, and so do the nodes of a network with constraints.
    """
    found, signs = [], np.where(network.scaling[1] < 0, -1.0, 1.0)
    for index, (layer, z) in reversed(list(enumerate(zip(network.layers, layer_inputs, strict=True)))):
        sums, some = _sum_signs(layer, signs), z[:, :: max(z.shape[1] // 256, 1)]
        centred = some - some.mean(1, keepdims=True)
        trend = np.einsum("o,oin,in->i", sums, np.nan_to_num(layer.edge_values(some)), centred)
        gains = np.where(layer.scaling[1] < 0, -1.0, 1.0)
        inputs = np.where(trend < 0, -1.0, 1.0) if index and not network.constrained else gains
        found.append(Signs(inputs, sums))
        signs = inputs * gains
    return found[::-1]


def upright(network: Network, layer_inputs: list[np.ndarray]) -> Network:
    """A host network that has no splines, with its nodes turned by `orientations`."""
    layers = []
    for index, (layer, (inputs, sums)) in enumerate(
        zip(network.layers, orientations(network, layer_inputs), strict=True)
    ):
        center, gain = layer.scaling
        scaling = np.array([center * inputs * np.sign(gain) if index else center, abs(gain)])
        turns = np.array([(inputs[i], 1, sums[o]) for i, o, _ in layer.terms])
        constants = layer.constants * turns if layer.terms else None
        layers.append(layer.replace(bias=layer.bias * sums, scaling=scaling, constants=constants))
    return network.replace(
        layers=tuple(layers), scaling=np.array([network.scaling[0], abs(network.scaling[1])])
    )
