"""Placing knots on data, and carrying splines over to new knots."""

import math
import statistics

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import Array, cast, to_host
from jaxkan._inference import activations
from jaxkan._model import splines
from jaxkan._model.modules import KANLayer, Model, only_layer, origin, to_model, to_network
from jaxkan._model.network import Layer, Network

# Knots are a blend of an even grid and the data's quantiles, with this share of the even grid. Quantiles
# alone would leave the tails with long intervals, and an even grid would waste knots where there are few
# rows.
EVEN_SHARE = 0.6
# Room beyond the data, as a share of its range. Hidden values move, and have thin tails.
INPUT_MARGIN, HIDDEN_MARGIN = 0.01, 0.05
# Values are skewed if their range is over this many interquartile ranges; an exponential's is about 6.
_SKEW = 8
# A value is an outlier if it lies beyond the middle 80% by this many times that range. For a normal
# distribution, that is 11 standard deviations from the mean.
_FAR = 4
# A node is not scaled up past this weight on a base activation. It costs two of float32's seven digits.
_LARGEST_BASE_WEIGHT = 100
_EPSILON = float(np.finfo(np.float32).eps)
# `update_grid` and `refine` use a sample of rows that gives about this many node values.
_SAMPLE_VALUES = 1 << 20


def _order_statistics(ordered: np.ndarray, count: int) -> np.ndarray:
    return ordered[:, np.linspace(0, ordered.shape[1] - 1, min(count, ordered.shape[1])).round().astype(int)]


def center_and_size(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each row of `values`, for standardising it.

    The size is at least an eighth of the range, so a rare value, such as the one 1 in a column of zeros,
    stays within 8 sizes. A constant row takes its own magnitude as its size, or else 1.
    """
    center, span = values.mean(1), np.ptp(values, axis=1)
    size = np.maximum(values.std(1), span / 8)
    return center, np.where(span > 0, size, np.where(center == 0, 1, abs(center)))


def _mixed(values: np.ndarray, grid: int, rooms: np.ndarray, least: float, even: float) -> np.ndarray:
    """Knots over sorted values, at equal steps of a mixture of two distributions.

        CDF = even * (uniform over the range) + (1 - even) * (that of the values)

    `rooms` extends the range at its two ends. Values that are closer than `least` count as tied.
    """
    points = _order_statistics(values[None], 65)[0]
    points = np.concatenate([points[:1] - rooms[0], points[1:-1], points[-1:] + rooms[1]])
    gaps = np.diff(points)
    # Tied values count once, so a column with a few distinct values gets no repeated knots.
    counts = gaps > least
    cumulative = np.append(
        0, np.cumsum(even * gaps / gaps.sum() + (1 - even) * counts / max(counts.sum(), 1))
    )
    return np.interp(np.linspace(0, cumulative[-1], grid + 1), cumulative, points)


def _normal_score_knots(distinct: np.ndarray, grid: int, degree: int) -> np.ndarray | None:
    """Knots at even steps of the normal scores of sorted, distinct values. None unless they are heavy-tailed.

    A target tends to be smooth in the logarithm of such a column, and for a lognormal column these knots are
    in geometric progression. The steps stop a few rows short of a heavy tail's end, and sooner on a light
    side.
    """
    low, lower, middle, upper, high = np.quantile(distinct, [0.025, 0.25, 0.5, 0.75, 0.975])
    heavy = np.array([middle - low, high - middle]) > _SKEW * (upper - lower)
    # Among fewer values, a lone outlier would pass for a tail.
    if len(distinct) < 80 or grid < 3 or not heavy.any():
        return None
    normal = statistics.NormalDist()
    first, last = normal.inv_cdf(1 - 2.5 / len(distinct)) * np.where(heavy, 1, 0.8)
    shares = [normal.cdf(score) for score in np.linspace(-first, last, grid + 1)[1:-1]]
    knots = np.quantile(distinct, [0, *shares, 1])
    knots[[0, -1]] += INPUT_MARGIN * (knots[[0, -1]] - knots[[1, -2]])
    least = np.maximum(64 * _EPSILON * abs(knots[1:]), grid * np.ptp(knots) * 1e-32 ** (1 / degree))
    return knots if (np.diff(knots) > least).all() else None


def _input_knots(values: np.ndarray, grid: int, degree: int) -> np.ndarray:
    """Knots over the sorted values of one input column.

    Outliers, such as a -9999, get intervals of their own. The other knots are placed as if the outliers were
    not there.
    """
    distinct = values[np.append(True, np.diff(values) > 0)]
    if (knots := _normal_score_knots(distinct, grid, degree)) is not None:
        return knots
    tenth, quarter = len(distinct) // 10, len(distinct) // 4
    low, lower, upper, high = distinct[[tenth, quarter, -1 - quarter, -1 - tenth]]
    tails = [values[values < low - _FAR * (high - low)][::-1], values[values > high + _FAR * (high - low)]]
    if grid < 1 + sum(len(tail) > 0 for tail in tails):
        tails = [values[:0]] * 2
    bulk = values[len(tails[0]) : len(values) - len(tails[1])]
    if not (span := bulk[-1] - bulk[0]):
        return place_knots(values[None], grid, INPUT_MARGIN)[0]
    # The more skewed the values, the more of an even grid or a margin would lie where there are no rows.
    regular = min(_SKEW * (upper - lower) / span, 1) ** 2
    # Knots must differ in float32, and the ratio of their range to a gap, to the power `degree`, must fit it.
    least = grid * max(64 * _EPSILON * max(abs(bulk[[0, -1]])), np.ptp(values) * 1e-32 ** (1 / degree))
    counts = [
        min(math.ceil(grid * len(np.unique(tail)) / len(distinct)), max(grid // 4, 1)) for tail in tails
    ]
    # A spline that stays bounded over the long interval to an outlier must be almost level where that begins.
    # So the bulk gets a margin of a third of an interval on that side, in which the curve can turn.
    rooms = np.maximum(span * np.where(counts, 1 / (3 * grid), regular * INPUT_MARGIN), least)
    knots = _mixed(bulk, grid - sum(counts), rooms, least, regular * EVEN_SHARE)
    for sign, end, tail, count in zip((-1, 1), knots[[0, -1]], tails, counts, strict=True):
        if count:  # Their intervals grow by a constant factor.
            reach = max((1 + INPUT_MARGIN) * abs(tail[-1] - end), 2 * (inner := span + rooms.sum()))
            knots = np.append(knots, end + sign * np.geomspace(reach, inner, count, endpoint=False))
    return np.sort(knots)


def place_knots(z: np.ndarray, grid: int, margin: float) -> np.ndarray:
    """Knots (in, grid + 1) over the values z (in, n), strictly increasing even in float32."""
    ordered = np.sort(z).astype(np.float64)
    low, high = ordered[:, 0], ordered[:, -1]
    least = 64 * grid * _EPSILON * np.maximum(abs(low), abs(high))
    room = np.where(high > low, np.maximum(margin * (high - low), least), np.maximum(abs(low), 1))
    rooms = np.column_stack([room, room])
    return np.stack([_mixed(ordered[n], grid, rooms[n], least[n], EVEN_SHARE) for n in range(len(z))])


def within_intervals(knots: Array, count: int) -> Array:
    """`count` evenly spread points inside each interval: (in, grid * count)."""
    shares = ((np.arange(count) + 0.5) / count).astype(knots.dtype)
    return (knots[:, :-1, None] + (knots[:, 1:] - knots[:, :-1])[..., None] * shares).reshape(len(knots), -1)


def carry_over(layer: Layer, knots: np.ndarray, z: np.ndarray) -> Layer:
    """The layer on new `knots`, with the splines that are nearest to its old ones on the values z.

    With the new basis B and the old basis A at weighted points, the coefficients c become (B W B^T)^-1 B W
    A^T c. This is the grid extension of Liu et al. 2024, "KAN", section 2.4.
    """
    degree, grid = layer.settings.degree, knots.shape[1] - 1
    rows = _order_statistics(np.sort(z, axis=1), max(256, 8 * grid))
    # Points of small weight in every interval keep the system regular. Where there are no rows, they make the
    # new spline follow the old one.
    between = within_intervals(knots, degree + 1)
    points = np.concatenate([rows, between], axis=1)
    weights = np.repeat([1 / rows.shape[1], 1e-4 / between.shape[1]], [rows.shape[1], between.shape[1]])
    weight = np.empty((*layer.weight.shape[:2], grid + degree + 1))
    before, grams = layer.live_weight if layer.constraint else layer.weight, []
    weight[..., -1] = before[..., -1]
    step = max(1, (1 << 17) // (points.shape[1] * max(grid + degree, layer.shape.features)))
    for at in range(0, len(knots), step):
        some = slice(at, at + step)
        new, old = (
            splines.host_basis(points[some], t[some], degree)[0][:, :-1] for t in (knots, layer.knots)
        )
        weighted = new * weights
        grams.append(weighted @ new.mT)
        transfer = np.linalg.solve(grams[-1], weighted @ old.mT)
        weight[:, some, :-1] = (transfer @ before[:, some, :-1].transpose(1, 2, 0)).transpose(2, 0, 1)
    if layer.constraint:
        weight = layer.constraint.nearest(weight, np.concatenate(grams), knots, degree)
    return layer.replace(weight=weight, knots=knots)


def knots_for(index: int, z: np.ndarray, grid: int, degree: int = 3) -> np.ndarray:
    """Knots for layer number `index`, whose input takes the values z.

    Hidden values move with every step, and knots that followed their skew would make the splines steep.
    """
    if index:
        return place_knots(z, grid, HIDDEN_MARGIN)
    return np.stack([_input_knots(values, grid, degree) for values in np.sort(z).astype(np.float64)])


def _has_drifted(index: int, knots: np.ndarray, z: np.ndarray) -> np.ndarray:
    """For each input, whether its knots should move.

    They should if its values overshoot them by 3% of their range. In a hidden layer, they also should if the
    values leave 30% of the range unused.
    """
    span = knots[:, -1] - knots[:, 0]
    room = np.stack([z.min(1) - knots[:, 0], knots[:, -1] - z.max(1)]) / span
    return (room < -0.03).any(0) | ((room.sum(0) > 0.3) & (index > 0) & (np.ptp(z, axis=1) > 0))


def regrid(
    network: Network, inputs: list[np.ndarray], grid: int | None = None, lazy: bool = False
) -> Network:
    """The host network with its knots moved to each layer's `inputs`.

    If `lazy`, knots that still suit their input stay, since a move changes the function a little.
    """
    for index, (layer, z) in enumerate(zip(network.layers, inputs, strict=True)):
        if lazy and grid in (None, layer.shape.grid):
            drifted = _has_drifted(index, layer.knots, z)[:, None]
            if not drifted.any():
                continue
            knots = np.where(drifted, knots_for(index, z, layer.shape.grid, layer.shape.degree), layer.knots)
        else:
            knots = knots_for(index, z, grid or layer.shape.grid, layer.shape.degree)
        network = network.with_layer(index, carry_over(layer, knots, z))
    return network


def _extremes(x: np.ndarray) -> np.ndarray:
    """The rows that hold each column's least and greatest value, found a block at a time."""
    flat = x.reshape(len(x), -1)
    step = max((1 << 18) // flat.shape[1], 256)
    if len(flat) <= step:
        return np.unique([flat.argmin(0), flat.argmax(0)])
    rows = np.concatenate([at + _extremes(flat[at : at + step]) for at in range(0, len(flat), step)])
    return rows[np.unique([flat[rows].argmin(0), flat[rows].argmax(0)])]


def spread_rows(size: int, count: int, *covered: np.ndarray) -> np.ndarray:
    """The numbers of about `count` of `size` rows, with those at the extremes of the `covered` arrays."""
    if size <= count:
        return np.arange(size)
    drawn = np.random.default_rng(0).choice(size, count, replace=False)
    return np.unique(np.concatenate([drawn, *map(_extremes, covered)]))


def representative(x: np.ndarray, count: int) -> np.ndarray:
    """About `count` rows from all over `x`, with those that hold each column's extremes."""
    return x[spread_rows(len(x), count, x)]


def follow(
    network: Network, x: np.ndarray, grid: int | None, move: bool, least: float = 0
) -> tuple[Network, list[np.ndarray]]:
    """Let the knots follow the values on rows `x`. Return the host network, and each layer's input.

    Knots that have drifted are moved if `move`, and all are placed anew if `grid` differs from the network's.
    A hidden node's knots do not shrink to a range under `least`.
    """
    inputs = finite_inputs(network, x)
    if move or any(grid not in (None, layer.shape.grid) for layer in network.layers):
        covered = [inputs[0]]
        for layer, z in zip(network.layers[1:], inputs[1:], strict=True):
            half = np.minimum(least, np.ptp(layer.knots, axis=1, keepdims=True) / 1.1) / 2
            middle = (z.min(1, keepdims=True) + z.max(1, keepdims=True)) / 2
            covered.append(np.hstack([z, middle - half, middle + half]) if least else z)
        network = regrid(network, covered, grid, lazy=True)
    return network, inputs


def normalize_hidden(network: Network, inputs: list[np.ndarray]) -> Network:
    """The same function, rescaled so that every hidden sum node has a standard deviation of 1.

    The next layer can undo any scale of a node. Without this, a penalty on the weights would only shrink the
    nodes.
    """
    for index, z in enumerate(inputs[1:]):
        layer, after = network.layers[index : index + 2]
        plain = layer.shape.outputs - sum(layer.products)
        size = (z.std(1) / np.maximum(abs(after.scaling[1]), 1e-300))[:plain]
        # A spline can cancel the base activation. When the rest of a node dies away, that pair stays, and
        # scaling it up round after round would leave no digits in float32.
        least = np.minimum(abs(layer.live_weight[:plain, :, -1]).max(1) / _LARGEST_BASE_WEIGHT, 1)
        size = np.where(size > 1e-6, np.maximum(size, least), 1)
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


def _move(model: Model, x: ArrayLike, grid: int | None) -> Model:
    network = to_network(model)
    for layer in network.layers:
        _checks.layer_size(*layer.shape[:2], grid or layer.shape.grid, layer.shape.degree)
    nodes = sum(layer.shape.inputs for layer in network.layers)
    rows = representative(_checks.rows(network, x), max(_SAMPLE_VALUES // nodes, 8192))
    moved = regrid(to_host(network), finite_inputs(network, rows), grid)
    result = to_model(moved, network.dtype, origin(model)._replace(own_knots=True))
    return only_layer(result) if isinstance(model, KANLayer) else result


def finite_inputs(network: Network, x: np.ndarray) -> list[np.ndarray]:
    """Each layer's standardised input on the rows `x`, in float64."""
    _, inputs = activations(cast(network, x.dtype), x)
    for index, z in enumerate(inputs):
        if not np.isfinite(z).all():
            raise ValueError(
                f"The input of layer {index} is not finite on x: the model is not defined there."
            )
    return [z.astype(np.float64) for z in inputs]


def update_grid(model: Model, x: ArrayLike) -> Model:
    """A copy of the model with its knots moved to where `x` and its hidden values lie.

    Each spline is refitted by least squares, so the function stays as close as the new knots allow.

    Args:
        model: A `KAN` or a `KANLayer`.
        x: Typical inputs, (n, in_features).
    """
    return _move(model, x, None)


def refine(model: Model, x: ArrayLike, grid: int) -> Model:
    """A copy of the model with `grid` intervals per spline, placed and fitted as in `update_grid`."""
    return _move(model, x, _checks.integer("grid", grid, 1, _checks.MAX_GRID))
