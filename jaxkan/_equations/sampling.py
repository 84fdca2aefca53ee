"""Which of a condition's points a round trains on, and which are held out to check the result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._equations.conditions import Checked
from jaxkan._equations.jacobian import tiled
from jaxkan._equations.programs import CHUNK
from jaxkan._model.network import Network

# One point in this many is held out, provided that this gives at least as many points to check on.
_HELD_OUT_STRIDE = 16


class Sample(NamedTuple):
    rows: np.ndarray
    chances: np.ndarray  # that each row had of being drawn


def draw(odds: np.ndarray, count: int, rng: np.random.Generator) -> Sample:
    """`count` rows, with chances in proportion to their `odds` as far as no chance exceeds 1.

    This is priority sampling (Duffield, Lund and Thorup 2007): sums weighted by 1 / chance are unbiased.
    """
    if count >= len(odds):
        return Sample(np.arange(len(odds)), np.ones(len(odds)))
    keys = rng.random(len(odds)) / odds
    order = np.argpartition(keys, count)
    return Sample(order[:count], np.minimum(odds[order[:count]] * keys[order[count]], 1))


def leverage(network: Network, points: np.ndarray) -> np.ndarray:
    """How much of the first layer rests on each point, scaled to a mean of 1.

    It is the sum over the inputs of 1 / (the number of points in the same interval), which is the leverage
    that the point would have in a piecewise constant fit.
    """
    if points.shape[1] < network.in_features:
        return np.ones(len(points))
    layer, total = network.layers[0], np.zeros(len(points))
    for knots, z in zip(layer.knots, layer.standardize(network.enter(points)), strict=True):
        interval = np.searchsorted(knots[1:-1], z)
        total += 1 / np.bincount(interval)[interval]
    return total / total.mean()


def sample(points: np.ndarray, odds: np.ndarray, count: int, rng: np.random.Generator) -> Sample:
    """A `draw` from the points, in an order that keeps neighbours in one block of the Jacobian."""
    rows, chances = draw(odds, count, rng)
    order = tiled(points[rows], np.arange(len(rows)), CHUNK)
    return Sample(rows[order], chances[order])


def training_rows(conditions: Sequence[Checked]) -> list[np.ndarray]:
    """Each condition's rows, less those held out, which lie evenly among the points of the largest.

    Uneven weights say that some points matter more than others, and then none is held out.
    """
    from scipy.spatial import KDTree

    rows, most = [], max(len(condition.points) for condition in conditions)
    for condition in conditions:
        held = []
        if len(condition.points) == most >= _HELD_OUT_STRIDE**2 and not np.ptp(condition.weight):
            held = KDTree(condition.points).indices[_HELD_OUT_STRIDE // 2 :: _HELD_OUT_STRIDE]
        rows.append(np.delete(np.arange(len(condition.points)), held))
    return rows
