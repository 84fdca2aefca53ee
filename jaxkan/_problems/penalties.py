"""The sparsity and smoothness penalties, as small quadratic forms for each input of a layer.

An edge is linear in its input's features. So its variance and its roughness are quadratic forms in
its weights, which are renewed between stretches of training, and no edge's values are ever held.
"""

from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array, namespace
from jaxkan._kernels import host_features
from jaxkan._model.network import Layer, Network
from jaxkan._surgery.attribution import covariance, quadratic
from jaxkan._surgery.grids import within_intervals

ENTROPY_WEIGHT = 2.0
# Rounds off the corner of an edge's standard deviation at zero.
SOFTENING = 1e-4
_DERIVATIVE_WEIGHTS, _BASE_WEIGHT = (1e-3, 1e-3, 1e-4), 1e-4


class Penalty(NamedTuple):
    """One layer's penalty. The arrays of a part that is off are None.

    An edge's activity is its standard deviation over its sum's size, times its node's importance,
    much as in `attribute`. The next layer can undo any scale of a hidden sum, so a penalty on the
    bare standard deviations would only shrink them all.
    """

    roughness: Array = None  # (in, F, F)
    variance: Array = None  # (in, F, F)
    free: Array = None  # (sums,): 1 where the sum's scale is arbitrary, 0 for an output
    rest: Array = None  # (sums,): what its squared size has apart from its splines
    prices: Array = None  # (sums, in)

    def deviations(self, weight: Array) -> tuple[Array, Array]:
        """Each spline's standard deviation (sums, in), and each sum's size (sums, 1)."""
        xp = namespace(weight, self.variance)
        squares = xp.maximum(quadratic(weight, self.variance), 0) + SOFTENING**2
        return xp.sqrt(squares), xp.sqrt(self.free * squares.sum(1) + self.rest)[:, None]

    def __call__(self, weight: Array) -> Array:
        total = 0 if self.roughness is None else quadratic(weight, self.roughness).sum()
        if self.variance is None:
            return total
        deviation, size = self.deviations(weight)
        return total + (self.prices * deviation / size).sum()

    def parabolas(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each edge, the multiples of `variance` for the sparsity's gradient and a safe Hessian."""
        deviation, size = self.deviations(weight)
        upper = self.prices / (deviation * size)
        return upper - self.free[:, None] * (self.prices * deviation).sum(1, keepdims=True) / size**3, upper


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
    form = (
        sum(weight * part @ part.mT for weight, part in zip(_DERIVATIVE_WEIGHTS, parts, strict=False)) / count
    )
    # A fine spline can cancel the base activation within the knots, but not outside them.
    form[:, -1, -1] += _BASE_WEIGHT
    return form


def _variance(layer: Layer, z: np.ndarray) -> np.ndarray:
    step = max(1, (1 << 21) // (z.shape[1] * layer.shape.features))
    parts = (slice(at, at + step) for at in range(0, len(z), step))
    return np.concatenate(
        [covariance(host_features(z[at], layer.knots[at], layer.settings)[0])[1] for at in parts]
    )


def penalties(
    network: Network, seen: list[np.ndarray], sparsity: float, smoothness: float
) -> tuple[list[Penalty], float]:
    """Each layer's penalty near the host network, whose layers' inputs are `seen`; and the sparsity's value.

    That value is `sparsity` times the sum over layers of the activities and their weighted entropy.
    """
    terms = [Penalty(smoothness * roughness(layer) if smoothness else None) for layer in network.layers]
    value, importance = 0.0, np.full(network.out_features, 1 / network.out_features)
    for index, layer in reversed(list(enumerate(network.layers if sparsity else ()))):
        sizes = [len(group) for group in layer.groups]
        free = np.repeat([size > 1 or index + 1 < len(terms) for size in sizes], sizes).astype(float)
        fixed = np.zeros(layer.splines.shape)
        for term, values in zip(
            layer.terms, layer.term_values(seen[index]) if layer.terms else (), strict=True
        ):
            fixed[term.output, term.input] += values.var()
        rest = np.where(free, fixed.sum(1), 1)
        penalty = terms[index]._replace(variance=_variance(layer, seen[index]), free=free, rest=rest)
        deviation, size = penalty.deviations(layer.live_weight)
        importance = np.repeat(importance, sizes)[:, None]
        activity = importance * (deviation + np.sqrt(fixed)) / size + 1e-300
        surprise = np.log(activity.sum() / activity)
        entropy = (activity * surprise).sum() / activity.sum()
        # The entropy enters by its tangent, as a higher price on the weaker edges.
        slope = np.maximum(1 + ENTROPY_WEIGHT * (surprise - entropy) / activity.sum(), 0.1)
        terms[index] = penalty._replace(prices=sparsity * importance * slope)
        value, importance = value + activity.sum() + ENTROPY_WEIGHT * entropy, activity.sum(0)
    return terms, sparsity * value
