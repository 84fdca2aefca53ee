"""The sparsity and smoothness penalties, as small quadratic forms for each input of a layer.

An edge is w . features(z), which is linear in its weights w. So its variance over the rows is w^T V w and its
roughness is w^T R w, for matrices V and R of size F = grid + degree + 1. Those are computed between rounds of
training, and no step has to hold the values of every edge.
"""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import Array, namespace, usual_promotion
from jaxkan._kernels.dense import device_features, host_features
from jaxkan._model.modules import KAN, KANLayer, to_network
from jaxkan._model.network import Layer, Network
from jaxkan._surgery.attribution import covariance, quadratic
from jaxkan._surgery.grids import within_intervals

# The weight of the entropy against the L1 norm, as is the default in pykan.
ENTROPY_WEIGHT = 2.0
# A standard deviation s counts as sqrt(s^2 + SOFTENING^2), which is differentiable at 0.
SOFTENING = 1e-4
# In the roughness of the first layer, no interval counts as longer than this many times the shortest.
_LONGEST = 8
# Keeps roots and logarithms finite, in float32 too.
_TINY = 1e-30
# The roughness weighs the first, second and third derivatives, and the base activation's squared weight.
_DERIVATIVE_WEIGHTS, _BASE_WEIGHT = (1e-3, 1e-3, 1e-4), 1e-4


class Penalty(NamedTuple):
    """One layer's penalty during a round, as a function of its weights.

    The arrays of an unused part are None.
        penalty(w) = sum over edges of (w^T roughness w + price * deviation / size)

    `deviation` is the edge's standard deviation, and `size` is the root of the summed variances of the edges
    into its node. The next layer can undo any scale of a hidden node, so a penalty on the bare deviations
    would only shrink them all.
    """

    roughness: Array = None  # (in, F, F)
    variance: Array = None  # (in, F, F)
    free: Array = None  # (sums,): 1 where the sum's scale is arbitrary, 0 for an output
    rest: Array = None  # (sums,): added to the squared size: its terms' variance, or 1 for an output
    prices: Array = None  # (sums, in): the sparsity penalty's slope in each edge's relative deviation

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
        """A quadratic model of the sparsity penalty, as two factors (g, h) for each edge, each (sums, in).

        The gradient by the edge's weights w is g * variance @ w, and h * variance bounds the Hessian. The
        bound is that of iteratively reweighted least squares: |s| <= s^2 / (2 |s0|) + |s0| / 2.
        """
        deviation, size = self.deviations(weight)
        upper = self.prices / (deviation * size)
        return upper - self.free[:, None] * (self.prices * deviation).sum(1, keepdims=True) / size**3, upper


def roughness(layer: Layer, first: bool = False) -> Array:
    """The quadratic form (in, F, F) of an edge's mean squared first, second and third derivatives.

    The slope is measured with the knots' range as the unit of length. The higher derivatives are differences
    from interval to interval, so they cost less where the knots, and so the data, are dense.

    In the `first` layer, intervals are capped at `_LONGEST` times the shortest. Otherwise one outlier would
    shrink the bulk of the data to a point, across which any change is steep. Hidden layers have no cap, which
    discourages the network from skewing its hidden values.
    """
    xp, knots = namespace(layer.knots), layer.knots
    span = knots[:, -1:] - knots[:, :1]
    if first:
        gaps = xp.diff(knots)
        ends = xp.cumsum(xp.minimum(gaps, _LONGEST * gaps.min(1, keepdims=True)), axis=1)
        knots = knots[:, :1] + span * xp.pad(ends / ends[:, -1:], ((0, 0), (1, 0)))
    points = within_intervals(knots, 2)
    count, gaps, at = points.shape[1], xp.diff(points)[:, None], (points, knots, layer.settings)
    slopes = host_features(*at, slopes=True)[1] if xp is np else device_features(*at, 1)
    second = xp.diff(slopes) * gaps * count**2
    third = xp.diff(xp.diff(slopes) / gaps) * gaps[..., 1:] * gaps[..., :-1] * count**3
    # Below degree 3 the third derivative grows with the grid, however smooth the curve.
    parts = (slopes * span[..., None], second, third)[: max(layer.shape.degree, 2)]
    form: Array = sum(
        weight * part @ part.mT for weight, part in zip(_DERIVATIVE_WEIGHTS, parts, strict=False)
    )
    # A fine spline can cancel the base activation within the knots, but not outside them.
    return form / count + np.diag(np.append(np.zeros(form.shape[1] - 1), _BASE_WEIGHT)).astype(form.dtype)


def _variance(layer: Layer, z: Array) -> Array:
    """The covariance (in, F, F) of each input's features, a few inputs at a time."""
    xp = namespace(z)
    step = max(1, (1 << 21) // (z.shape[1] * layer.shape.features)) if xp is np else len(z)
    parts = (slice(at, at + step) for at in range(0, len(z), step))
    return xp.concatenate(
        [covariance(layer.replace(knots=layer.knots[at]).features(z[at]))[1] for at in parts]
    )


class Penalties(NamedTuple):
    """The penalties of a whole network."""

    layers: list[Penalty]  # to minimise during the next round
    sparsity: Array  # the exact value of the sparsity penalty at the present weights


def penalties(network: Network, inputs: list[Array], sparsity: float, smoothness: float) -> Penalties:
    """Each layer's penalty near the present weights, given each layer's standardised `inputs`.

    The sparsity penalty is that of Liu et al. 2024, "KAN: Kolmogorov-Arnold networks", section 2.5.1:

        sparsity * sum over layers of (sum(a) - ENTROPY_WEIGHT * sum(p log p)),  with p = a / sum(a).

    Here an edge's activity a is its standard deviation relative to its node's size, times the node's
    importance. A node's importance is the summed activity of the edges that leave it, as in `attribute`.
    """
    terms = [
        Penalty(smoothness * roughness(one, not n) if smoothness else None)
        for n, one in enumerate(network.layers)
    ]
    xp, value, importance = namespace(*inputs), 0.0, np.full(network.out_features, 1 / network.out_features)
    for index, layer in reversed(list(enumerate(network.layers if sparsity else ()))):
        sizes = [len(group) for group in layer.groups]
        free = np.repeat([size > 1 or index + 1 < len(terms) for size in sizes], sizes).astype(float)
        fixed = np.zeros(layer.weight.shape[:2])
        if layer.terms:
            sources = np.array([term.input for term in layer.terms])[:, None] == np.arange(layer.shape.inputs)
            fixed = layer.add_terms(layer.term_values(inputs[index]).var(1)[:, None] * sources)
        rest = xp.where(free, fixed.sum(1), 1)
        penalty = terms[index]._replace(variance=_variance(layer, inputs[index]), free=free, rest=rest)
        deviation, size = penalty.deviations(layer.live_weight)
        importance = importance[np.repeat(np.arange(len(sizes)), sizes), None]
        activity = importance * (deviation + xp.sqrt(fixed + _TINY)) / size + _TINY
        surprise = xp.log(activity.sum()) - xp.log(activity)
        entropy = (activity * surprise).sum() / activity.sum()
        # The entropy is linearised, which raises the price of the weaker edges. The floor keeps a price
        # positive, so that no edge is rewarded for growing.
        slope = xp.maximum(1 + ENTROPY_WEIGHT * (surprise - entropy) / activity.sum(), 0.1)
        terms[index] = penalty._replace(prices=sparsity * importance * slope)
        value, importance = value + activity.sum() + ENTROPY_WEIGHT * entropy, activity.sum(0)
    return Penalties(terms, sparsity * value)


@jax.jit
@usual_promotion()
def _sparsity(network: Network, x: jax.Array) -> jax.Array:
    inputs = network.trace(x.reshape(-1, x.shape[-1]).astype(network.dtype)).inputs
    return penalties(network, inputs, 1, 0).sparsity.astype(network.dtype)


def sparsity_penalty(model: KAN | KANLayer, x: ArrayLike) -> jax.Array:
    """What `fit` multiplies by `sparsity`, for a loop of your own. It works under `jit` and `grad`.

    The sum over layers of the edges' activities and twice their entropy. An activity is an edge's
    standard deviation on `x` relative to its node's, times that node's importance.

    Args:
        model: A `KAN` or a `KANLayer`.
        x: A batch of its inputs, (..., in_features).

    Example:
        >>> layer = KANLayer(3, 2, rngs=nnx.Rngs(0))
        >>> bool(sparsity_penalty(layer, jnp.eye(3)) > 0)
        True
    """
    network = to_network(model)
    x = x if isinstance(x, jax.Array) else _checks.rows(network, x)
    _checks.feature_count(x.shape, network.in_features)
    return _sparsity(network, x)


@jax.jit
@usual_promotion()
@jax.default_matmul_precision("highest")
def _smoothness(layers: tuple[Layer, ...]) -> Array:
    forms = jax.lax.stop_gradient([roughness(layer, not n) for n, layer in enumerate(layers)])
    return sum(quadratic(layer.live_weight, form).sum() for layer, form in zip(layers, forms, strict=True))


def smoothness_penalty(model: KAN | KANLayer) -> jax.Array:
    """What `fit` multiplies by `smoothness`, for a loop of your own. It works under `jit` and `grad`.

    The sum over edges of the mean squared first, second and third derivatives, weighted 1e-3, 1e-3 and
    1e-4, with the knots' range as the unit of length; and 1e-4 times the base activation's squared weight.
    """
    return _smoothness(to_network(model).layers)
