"""How much each edge, node and input matters, in bounded memory."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import Array, cast, namespace, to_host
from jaxkan._inference import blocks, fits_host
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Layer, Network, Trace

# Scratch memory for one block of rows. It fills any accelerator, and fits on the smallest.
_BLOCK_BYTES = 512 << 20


@dataclasses.dataclass(frozen=True)
class Attribution:
    """Scores in units of an output's standard deviation; with several outputs, of their mean.

    Attributes:
        inputs: (in_features,), one score per column of `x`; 0 for a pruned column.
        edges: For each layer, (inputs, sums): the score of each edge.
        nodes: For each layer of nodes, from the inputs in use to the outputs, one score per node.
    """

    inputs: np.ndarray
    edges: list[np.ndarray]
    nodes: list[np.ndarray]


class EdgeMoments(NamedTuple):
    """Means and standard deviations over the rows."""

    edge_mean: np.ndarray  # (sums, in)
    edge_std: np.ndarray  # (sums, in)
    sum_mean: np.ndarray  # (sums,)
    sum_std: np.ndarray  # (sums,)


def _matmul(left: Array, right: Array) -> Array:
    if namespace(left, right) is np:
        return left @ right
    return jax.numpy.matmul(left, right, precision="highest")


def covariance(rows: Array) -> tuple[Array, Array]:
    """The mean (..., F) and the covariance (..., F, F) of `rows` (..., F, batch)."""
    mean = rows.mean(-1)
    centred = rows - mean[..., None]
    return mean, _matmul(centred, centred.mT) / rows.shape[-1]


def quadratic(weight: Array, forms: Array) -> Array:
    """`w . form . w` for each edge: (sums, in, F) and (in, F, F) to (sums, in)."""
    by_input = weight.transpose(1, 0, 2)
    return (_matmul(by_input, forms) * by_input).sum(-1).T


def _moments(layer: Layer, z: Array) -> tuple[Array, ...]:
    """The mean and the variance of each edge, then of each sum."""
    xp = namespace(z)
    features, weight = layer.features(z), layer.live_weight
    if layer.shape.outputs < layer.shape.features:
        edges = _matmul(weight.transpose(1, 0, 2), features)
        edge_mean, edge_variance = edges.mean(-1).T, edges.var(-1).T
    else:
        # An edge is linear in its input's features, so its variance is a quadratic form in theirs.
        mean, forms = covariance(features)
        edge_mean, edge_variance = (weight * mean).sum(-1), quadratic(weight, forms)
    if layer.terms:
        pairs = np.array([(term.output, term.input) for term in layer.terms])
        o, i = pairs.T
        same = (pairs[:, None] == pairs).all(-1)
        values = (weight[o, i, :, None] * features[i]).sum(1)
        values += xp.where(same[..., None], layer.term_values(z), 0).sum(1)
        owner = np.full(edge_mean.shape, -1)
        owner[o, i] = np.arange(len(pairs))
        edge_mean = xp.where(owner >= 0, values.mean(1)[owner], edge_mean)
        edge_variance = xp.where(owner >= 0, values.var(1)[owner], edge_variance)
    sums = layer.sums(z)
    return edge_mean, edge_variance, sums.mean(1), sums.var(1)


_device_moments = jax.jit(_moments)


def block_rows(network: Network) -> int:
    """The most rows whose moments are taken at once."""
    # The features, as many centred features or edges, and each term's features and its edge's other terms.
    numbers = max(
        2 * layer.shape.inputs * layer.shape.features
        + len(layer.terms) * (layer.shape.features + len(layer.terms))
        for layer in network.layers
    )
    return max(_BLOCK_BYTES // (numbers * network.dtype.itemsize), 1)


def edge_moments(network: Network, x: np.ndarray) -> list[EdgeMoments]:
    """The mean and the standard deviation of every edge and sum on the rows `x`, layer by layer.

    It takes a block of rows at a time, and merges the blocks' moments by the pairwise update of Chan, Golub
    and LeVeque (1979).
    """
    host = to_host(network)
    small = fits_host(network, len(x))
    if small:
        pieces: Iterable[Trace] = [host.trace(x.astype(np.float64))]
    else:
        pieces = blocks(cast(network, x.dtype), x, hidden=True, most=block_rows(network))
    count, last, totals = 0, 0, [[np.zeros(())] * 4 for _ in network.layers]
    for outputs, inputs in pieces:
        # A short last block would compile every layer again.
        small = small or (len(outputs) < last and fits_host(network, len(outputs)))
        share = (last := len(outputs)) / (count := count + len(outputs))
        for total, layer, on_host, z in zip(totals, network.layers, host.layers, inputs, strict=True):
            new = to_host(
                _moments(on_host, to_host(z)) if small else _device_moments(cast(layer, z.dtype), z)
            )
            for at in (0, 2):
                step = new[at] - total[at]
                total[at] = total[at] + share * step
                total[at + 1] = (1 - share) * (total[at + 1] + share * step**2) + share * new[at + 1]
    return [EdgeMoments(a, np.sqrt(np.maximum(b, 0)), c, np.sqrt(d)) for a, b, c, d in totals]


def scores(network: Network, moments: list[EdgeMoments]) -> Attribution:
    """Propagate scores from the outputs back to the inputs, as in Liu et al. 2024, "KAN 2.0", section 4.1.

    edge score = its node's score * std(edge) / std(its node's sum)
    node score = the sum of the scores of the edges that leave it
    """
    nodes = [np.full(network.out_features, 1 / network.out_features)]
    edges: list[np.ndarray] = []
    for layer, (_, edge_std, sum_mean, sum_std) in zip(network.layers[::-1], moments[::-1], strict=True):
        size = np.hypot(sum_mean, sum_std)
        sums = np.zeros(len(sum_std))
        for group, score in zip(layer.groups, nodes[0], strict=True):
            # A product's factors share its score by their coefficients of variation, std / RMS. The most
            # variable one gets all of it, and the others get it in proportion.
            variation = sum_std[group] / np.maximum(size[group], 1e-300)
            sums[group] = score * variation / max(variation.max(), 1e-300)
        edge = edge_std * (sums / np.maximum(sum_std, 1e-12 * size + 1e-300))[:, None]
        edges.insert(0, edge.T)
        nodes.insert(0, edge.sum(0))
    inputs = np.zeros(network.in_features)
    inputs[slice(None) if network.columns is None else list(network.columns)] = nodes[0]
    return Attribution(inputs, edges, nodes)


def attribute(model: KAN | KANLayer, x: ArrayLike) -> Attribution:
    """Score the model's inputs, edges and nodes on the rows `x`.

    Each output starts with an equal share of 1. An edge gets its node's score times the ratio of
    its own standard deviation to the node's, and a node gets the sum of the edges that leave it.

    Returns:
        An `Attribution`, with `.inputs`, `.edges` and `.nodes`.
    """
    network = to_network(model)
    _checks.in_model_order(network, x, "the scores could follow either")
    return scores(network, edge_moments(network, _checks.rows(network, x)))
