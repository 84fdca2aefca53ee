"""Removing weak edges, nodes and inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import cast, to_host
from jaxkan._inference import activations, blocks, fits_host
from jaxkan._model.modules import KAN, to_model, to_network
from jaxkan._model.network import Layer, Network, Term, identity_scaling
from jaxkan._surgery.attribution import Attribution, edge_moments, scores

# By default, `prune` may change an output by this share of its standard deviation.
TOLERANCE = 0.01


def _strongest_paths(network: Network, edges: list[np.ndarray], keep: list[np.ndarray]) -> None:
    """Add to `keep`, in place, the strongest path from an input to each output that has none."""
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
        constraint=layer.constraint and layer.constraint.select(inputs.tolist()),
        constants=layer.constants[chosen] if chosen else None,
        products=tuple(len(group) for group in groups if len(group) > 1),
        terms=tuple(Term(inputs.tolist().index(i), sums.tolist().index(o), f) for i, o, f in terms),
    )


def _fold(
    network: Network, keep: list[np.ndarray], edge_means: list[np.ndarray]
) -> tuple[list[Layer], list[np.ndarray]]:
    """Add the mean of every removed edge to its node's bias. Return the layers, and `keep` updated.

    A node that loses all its incoming edges is constant, so the edges that leave it are removed too.
    """
    layers, keep = list(network.layers), list(keep)
    varies = np.ones(layers[0].shape.inputs, bool)
    for index, layer in enumerate(layers):
        keep[index] = keep[index] & varies
        layers[index] = layer.replace(bias=layer.bias + (edge_means[index] * ~keep[index]).sum(1))
        fed: Any = keep[index].any(1)
        varies = np.array([fed[group].any() for group in layer.groups])
    return layers, keep


def keep_edges(network: Network, keep: list[np.ndarray], edge_means: list[np.ndarray]) -> Network:
    """The host network with only the edges in `keep`, each (sums, in), and the nodes that they need.

    The mean of each edge that goes is added to its node's bias.
    """
    layers, keep = _fold(network, keep, edge_means)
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


def _outputs_with(
    network: Network, keep: list[np.ndarray], edge_means: list[np.ndarray], x: np.ndarray
) -> np.ndarray:
    """The outputs that `keep_edges` would give, before their scaling.

    It zeroes the edges and keeps the arrays' shapes, so that all trials share one compiled program.
    """
    layers = []
    for layer, kept in zip(*_fold(network, keep, edge_means), strict=True):
        factors = [(1, 1, kept[term.output, term.input]) for term in layer.terms]
        constants = layer.constants * factors if factors else None
        layers.append(layer.replace(weight=layer.weight * kept[..., None], constants=constants))
    trial = network.replace(layers=tuple(layers), scaling=identity_scaling(network.out_features, np.float64))
    if fits_host(trial, len(x)):
        return activations(trial, x).outputs
    return np.concatenate([outputs for outputs, _ in blocks(cast(trial, x.dtype), x)], dtype=np.float64)


def _passing(
    network: Network, score: Attribution, threshold: float, nodes: float, inputs: float
) -> list[np.ndarray]:
    """For each layer, a mask (sums, in) of the edges to keep: those that pass, from a node that passes."""
    keep = [
        (threshold <= edge.T) & (score.nodes[index] >= (nodes if index else inputs))
        for index, edge in enumerate(score.edges)
    ]
    _strongest_paths(network, [edge.T for edge in score.edges], keep)
    return keep


def prune(
    model: KAN,
    x: ArrayLike,
    threshold: float | None = None,
    *,
    tolerance: float | None = None,
    nodes: float | None = None,
    inputs: float | None = None,
) -> KAN:
    """A smaller model, without the edges, nodes and inputs whose `attribute` scores on `x` are low.

    By default the weakest edges go for as long as the outputs stay within `tolerance`. The result
    still takes all the original columns. What is removed leaves its mean behind in a bias, and
    every output keeps a path from an input, however harsh the thresholds.

    Args:
        model: The model.
        x: The rows to score on, (n, in_features).
        threshold: Edges that score less go, and with them every node that is left unconnected.
            This holds whatever it costs, unless a `tolerance` is given too.
        tolerance: The most that an output may change on `x`: the root mean square, as a share of
            that output's standard deviation. Its RMSE on any targets rises by no more than that.
            Without a `threshold`, the default is 0.01.
        nodes: Hidden nodes that score less go, on top of the tolerance.
        inputs: Inputs that score less go, on top of the tolerance.
    """
    if not isinstance(model, KAN):
        raise TypeError(f"prune takes a jaxkan.KAN, but model is a {type(model).__name__}.")
    given = {"threshold": threshold, "tolerance": tolerance, "nodes": nodes, "inputs": inputs}
    for name, value in given.items():
        if value is not None and not 0 <= value <= math.inf:
            raise ValueError(f"{name} must be a number of 0 or more, but is {value!r}.")
    network = to_network(model)
    rows, host = _checks.rows(network, x), to_host(network)
    moments = edge_moments(network, rows)
    score, means = scores(network, moments), [layer.edge_mean for layer in moments]

    def passing(least: float) -> list[np.ndarray]:
        return _passing(network, score, least, nodes or 0, inputs or 0)

    if threshold is None:
        # An edge's score is about the change that its removal alone would make.
        threshold = tolerance = TOLERANCE if tolerance is None else tolerance
    weak = np.unique(np.concatenate([edge[edge < threshold] for edge in score.edges]))
    if tolerance is not None and len(weak):
        before = _outputs_with(host, passing(0), means, rows)
        allowed = tolerance * before.std(0) + 1e-12 * abs(before).max(0)
        # Bisection over the thresholds that differ in what they remove. The first removes nothing.
        levels = [*weak, threshold]
        good, bad, trial = 0, len(levels), len(weak)
        while trial > good:
            change = _outputs_with(host, passing(levels[trial]), means, rows) - before
            good, bad = (trial, bad) if (np.sqrt((change**2).mean(0)) <= allowed).all() else (good, trial)
            trial = (good + bad) // 2
        threshold = levels[good]
    return to_model(keep_edges(host, passing(threshold), means), network.dtype)
