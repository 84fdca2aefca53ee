"""The sparsity and smoothness penalties, as small quadratic forms for each input of a layer.

An edge is linear in its input's features. So its variance and its roughness are quadratic forms in
its weights, which are renewed between stretches of training, and no edge's values are ever held.
"""

from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array, namespace
from jaxkan._attribution import covariance, quadratic
from jaxkan._grids import within_intervals
from jaxkan._kernels import host_features
from jaxkan._network import Layer, Network

ENTROPY_WEIGHT = 2.0
# Rounds off the corner of an edge's standard deviation at zero.
SOFTENING = 1e-4
TUNE = dict(w=(1e-3,1e-3,1e-4), base=1e-4)


class Penalty(NamedTuple):
    """One layer's penalty. A part that is off is None."""

    roughness: Array = None  # (in, F, F)
    variance: Array = None  # (in, F, F), over the input's own variance
    prices: Array = None  # (sums, in): of each edge's activity

    def activity(self, weight: Array) -> Array:
        """Each edge's standard deviation over its input's: (sums, in)."""
        xp = namespace(weight, self.variance)
        return xp.sqrt(xp.maximum(quadratic(weight, self.variance), 0) + SOFTENING**2)

    def __call__(self, weight: Array) -> Array:
        total = 0 if self.roughness is None else quadratic(weight, self.roughness).sum()
        return total if self.variance is None else total + (self.prices * self.activity(weight)).sum()


def roughness(layer: Layer) -> np.ndarray:
    """The form (in, F, F) of an edge's mean squared first, second and third derivatives.

    The knots' range counts as 1 long. The higher two are taken per interval, so they are cheaper
    where the knots, like the data, are dense.
    """
    points = within_intervals(layer.knots, 2)
    count, gaps = points.shape[1], np.diff(points)[:, None]
    slopes = host_features(points, layer.knots, layer.settings, slopes=True)[1]
    first = slopes * (layer.knots[:, -1] - layer.knots[:, 0])[:, None, None]
    second = np.diff(slopes) * gaps * count**2
    third = np.diff(np.diff(slopes) / gaps) * gaps[..., 1:] * gaps[..., :-1] * count**3
    # Below degree 3 the third derivative grows with the grid, however smooth the curve.
    parts = (first, second, third)[: max(layer.shape.degree, 2)]
    form = sum(weight * part @ part.mT for weight, part in zip(TUNE["w"], parts, strict=False)) / count
    # A fine spline can cancel the base activation within the knots, but not outside them.
    form[:, -1, -1] += TUNE["base"]
    return form


def _entropy(activity: np.ndarray) -> tuple[float, np.ndarray]:
    """The entropy of a layer's edges by their shares of its activity, and its gradient."""
    surprise = np.log(activity.sum() / activity)
    entropy = float((activity * surprise).sum() / activity.sum())
    return entropy, (surprise - entropy) / activity.sum()


def penalties(network: Network, seen: list[np.ndarray], sparsity: float, smoothness: float) -> list[Penalty]:
    """Each layer's penalty near the host network, whose layers' inputs are `seen`."""
    result = []
    for layer, z in zip(network.layers, seen, strict=True):
        penalty = Penalty(smoothness * roughness(layer) if smoothness else None)
        if sparsity:
            step = max(1, (1 << 21) // (z.shape[1] * layer.shape.features))
            parts = (slice(at, at + step) for at in range(0, len(z), step))
            forms = [covariance(host_features(z[at], layer.knots[at], layer.settings)[0])[1] for at in parts]
            size = z.var(1) / (np.maximum(layer.scaling[1] ** 2, 1e-300) if result else 1)
            penalty = penalty._replace(variance=np.concatenate(forms) / (size + SOFTENING**2)[:, None, None])
            # The entropy enters by its tangent, as a higher price on the weaker edges.
            slope = _entropy(penalty.activity(layer.live_weight))[1]
            penalty = penalty._replace(prices=sparsity * np.maximum(1 + ENTROPY_WEIGHT * slope, 0.1))
        result.append(penalty)
    return result


def sparsity_value(network: Network, terms: list[Penalty]) -> float:
    """The L1 norm of the edges' activities plus their weighted entropy, over all layers."""
    activities = [p.activity(layer.live_weight) for p, layer in zip(terms, network.layers, strict=True)]
    return sum(activity.sum() + ENTROPY_WEIGHT * _entropy(activity)[0] for activity in activities)
