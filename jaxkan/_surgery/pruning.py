"""Removing weak edges, nodes and inputs."""

from typing import Any

import numpy as np

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.modules import KAN, to_model, to_network
from jaxkan._model.network import Layer, Network, Term
from jaxkan._surgery.attribution import edge_moments, scores


def _strongest_paths(network: Network, edges: list[np.ndarray], keep: list[np.ndarray]) -> None:
    """Give every output at least one path from an input, by its strongest edges."""
    varies = [np.ones(keep[0].shape[1], bool)]
    for layer, kept in zip(network.layers, keep, strict=True):
        fed = (kept & varies[-1]).any(1)
        varies.append(np.array([fed[group].any() for group in layer.groups]))
    for node in np.flatnonzero(~varies[-1]):
        for layer, score, kept in zip(network.layers[::-1], edges[::-1], keep[::-1], strict=True):
            group = layer.groups[node]
            row, node = np.unravel_index(score[group].argmax(), score[group].shape)
            kept[group[row], node] = True


def _select(layer: Layer, keep: np.ndarray, inputs: np.ndarray, nodes: np.ndarray) -> Layer:
    """The layer with only these edges, inputs and nodes."""
    groups = [layer.groups[node] for node in nodes]
    sums = np.array([row for group in groups for row in group])
    mask = (keep if layer.mask is None else keep & layer.mask)[np.ix_(sums, inputs)]
    chosen = [n for n, (i, o, _) in enumerate(layer.terms) if keep[o, i] and o in sums and i in inputs]
    terms = [layer.terms[n] for n in chosen]
    return layer.replace(
        weight=layer.weight[np.ix_(sums, inputs)] * mask[..., None],
        bias=layer.bias[sums],
        knots=layer.knots[inputs],
        scaling=layer.scaling[:, inputs],
        mask=None if mask.all() else mask,
        constants=layer.constants[chosen] if chosen else None,
        products=tuple(len(group) for group in groups if len(group) > 1),
        terms=tuple(Term(inputs.tolist().index(i), sums.tolist().index(o), f) for i, o, f in terms),
    )


def keep_edges(network: Network, keep: list[np.ndarray], edge_means: list[np.ndarray]) -> Network:
    """The host network with only the edges in `keep`, each (sums, in), and the nodes that they need.

    The mean of each edge that goes is added to its node's bias.
    """
    layers, keep = list(network.layers), list(keep)
    varies = np.ones(layers[0].shape.inputs, bool)
    for index, layer in enumerate(layers):
        keep[index] = keep[index] & varies
        layers[index] = layer.replace(bias=layer.bias + (edge_means[index] * ~keep[index]).sum(1))
        varies = np.array([keep[index][group].any() for group in layer.groups])
    nodes = np.arange(network.out_features)
    for index, layer in reversed(list(enumerate(layers))):
        used = keep[index][[row for node in nodes for row in layer.groups[node]]].any(0)
        # A constant model still has one node in each layer.
        inputs = np.flatnonzero(used) if used.any() else np.array([0])
        layers[index], nodes = _select(layer, keep[index], inputs, nodes), inputs
    columns = tuple(int(node if network.columns is None else network.columns[node]) for node in nodes)
    return network.replace(
        layers=tuple(layers), columns=None if len(columns) == network.in_features else columns
    )


def prune(
    model: KAN, x: Any, threshold: float = 0.01, *, nodes: float | None = None, inputs: float | None = None
) -> KAN:
    """A smaller model, without the edges, nodes and inputs whose `attribute` scores on `x` are low.

    The result still takes all the original columns. What is removed leaves its mean behind in a
    bias, and every output keeps a path from an input, however harsh the thresholds.

    Args:
        model: The model.
        x: The rows to score on, (n, in_features).
        threshold: Edges that score less go, and with them every node that is left unconnected.
        nodes: Hidden nodes that score less go. The default is `threshold`.
        inputs: Inputs that score less go. The default is `threshold`.
    """
    if not isinstance(model, KAN):
        raise TypeError(f"prune takes a jaxkan.KAN, but model is a {type(model).__name__}.")
    network = to_network(model)
    moments = edge_moments(network, _checks.rows(network, x))
    score = scores(network, moments)
    keep = []
    for index, edge in enumerate(score.edges):
        limit = nodes if index else inputs
        keep.append((threshold <= edge.T) & (score.nodes[index] >= (threshold if limit is None else limit)))
    _strongest_paths(network, [edge.T for edge in score.edges], keep)
    pruned = keep_edges(to_host(network), keep, [layer.edge_mean for layer in moments])
    return to_model(pruned.replace(fitted=True), network.dtype)
