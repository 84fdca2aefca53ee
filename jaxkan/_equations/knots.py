"""Placing knots, and measuring roughness, for splines whose derivatives are trained."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from jaxkan._model import splines
from jaxkan._model.network import Layer, Network
from jaxkan._surgery.grids import within_intervals

# Between knots with fewer values than this, a spline can hide a jump that no residual sees.
_VALUES_IN_INTERVAL = 12
# Inside the domain, an interval may be this many times narrower than the spacing of the points. In two
# variables, that leaves about three points for each of the ten or so coefficients that the interval adds.
_THINNEST = 6
# The share of the knots that follows the curvature, for adaptive knots, and otherwise the values' quantiles.
# The rest is spread evenly, so that no region is left without knots. A front needs most of them. The tails of
# hidden values have few points, but still need knots.
_BEND_SHARE, _QUANTILE_SHARE = 0.8, 0.2
# The room beyond the values, as a share of their range: a domain's corners lie beyond the points drawn in it.
# The room is also held to half an end interval, since a polynomial that is continued further grows fast.
_MARGIN = 0.02


def _clamped(knots: np.ndarray, degree: int) -> np.ndarray:
    """The full knot vector, in which each end knot occurs `degree + 1` times."""
    return np.pad(knots, degree, "edge")


def _curves(layer: Layer, index: int, at: np.ndarray, order: int = 0) -> np.ndarray:
    """This derivative of the splines on one input, with their end pieces continued: (len(at), sums)."""
    from scipy.interpolate import BSpline

    degree = layer.settings.degree
    return BSpline(_clamped(layer.knots[index], degree), layer.weight[:, index, :-1].T, degree)(at, order)


def lines(knots: np.ndarray, degree: int) -> np.ndarray:
    """The coefficients (in, grid + degree) of the spline f(z) = z, which are Greville's abscissae."""
    return np.stack(
        [np.convolve(_clamped(t, degree)[1:-1], np.ones(degree) / degree, "valid") for t in knots]
    )


def refit(layer: Layer, knots: np.ndarray, degree: int | None = None) -> Layer:
    """The layer on new knots, with the splines nearest to its own. End pieces continue as polynomials."""
    degree = degree or layer.settings.degree
    points = within_intervals(knots, degree + 1)
    basis = splines.host_basis(points, knots, degree)[0][:, :-1]
    values = np.stack([_curves(layer, index, at) for index, at in enumerate(points)])
    weight = np.linalg.solve(basis @ basis.mT, basis @ values).transpose(2, 0, 1)
    settings = dataclasses.replace(layer.settings, degree=degree)
    return layer.replace(weight=np.dstack([weight, layer.weight[..., -1:]]), knots=knots, settings=settings)


def reach(z: np.ndarray) -> np.ndarray:
    """The least and greatest of each input's values (in, n), set apart if they are the same: (2, in)."""
    low, high = z.min(1), z.max(1)
    constant = high - low <= 1e-9 * np.maximum(abs(low), 1)
    return np.stack([low - constant, high + constant])


def even(z: np.ndarray, grid: int) -> np.ndarray:
    """Evenly spread knots (in, grid + 1) over the values z."""
    low, high = reach(z)
    return np.linspace(low, high, grid + 1).T.copy()


def finest_grid(z: np.ndarray) -> int:
    """How many intervals the values (in, n) can tell apart. Points on a lattice have few distinct values."""
    low, high = reach(z)[..., None]
    # Values count as one if they share one of 2048 bins, which is eight for each interval of the finest grid.
    counts = [len(np.unique(row)) for row in ((z - low) / (high - low) * 2048).astype(int)]
    return min((count for count in counts if count > 1), default=1)


def _bends(layer: Layer, index: int, at: np.ndarray) -> np.ndarray:
    """The density of knots at `at` that equidistributes the error of linear interpolation, smoothed.

    That density is |f''|^(1/2) (de Boor 1973, "Good approximation by splines with variable knots").
    """
    middles = within_intervals(layer.knots[index : index + 1], 2)[0]
    density = (_curves(layer, index, middles, 2) ** 2).sum(1) ** (1 / 4) + 1e-9
    return np.interp(at, middles, np.convolve(np.pad(density, 2, "edge"), [1, 2, 3, 2, 1], "valid"))


def _most_knots(count: int, cells: int, dimension: int, grid: int) -> np.ndarray:
    """The largest share of the knots that each of `cells` equal groups of an input's sorted values may get.

    An interval of one input cuts a slab from the domain, and needs points all over that slab. With `count`
    points, a slab as thick as their spacing holds count^(1 - 1 / dimension) of them. Slabs at the ends must
    be thicker, since a jump there would meet a boundary condition at no cost to the equation.
    """
    slab, rank = count ** (1 - 1 / dimension), (np.arange(cells) + 0.5) * count / cells
    at_end = np.minimum(rank, count - rank) < 4 * slab
    needed = np.maximum(np.where(at_end, 2 * slab, slab / _THINNEST), _VALUES_IN_INTERVAL)
    return np.maximum(count / (needed * grid), np.where(at_end, 1, 2)) / cells


def place(layer: Layer, z: np.ndarray, grid: int, adapt: bool) -> Layer:
    """The layer on `grid` intervals over its inputs z; if `adapt`, with more where its curves bend."""
    knots = even(z, grid)
    for index, values in enumerate(map(np.unique, z)):
        if len(values) < 3 or values[0] != knots[index, 0]:  # A constant input keeps its even knots.
            continue
        # Cells that hold equally many values, each of which gets a share of the knots.
        edges = values[np.linspace(0, len(values) - 1, min(len(values) // 4 + 2, 2048)).round().astype(int)]
        widths = np.diff(edges)
        wanted = widths * _bends(layer, index, edges[:-1] + widths / 2) if adapt else np.ones(len(widths))
        part = _BEND_SHARE if adapt else _QUANTILE_SHARE
        shares = (1 - part) * widths / widths.sum() + part * wanted / wanted.sum()
        most = _most_knots(len(values), len(widths), len(z) if adapt else 1, grid)
        for _ in range(8):  # What the limit takes from some cells goes to the others.
            shares = np.minimum(shares / shares.sum(), most)
        placed = np.interp(np.linspace(0, shares.sum(), grid + 1), np.append(0, shares.cumsum()), edges)
        for _ in range(2):  # Neighbouring intervals of like lengths approximate best.
            placed[1:-1] = np.convolve(placed, [0.25, 0.5, 0.25], "valid")
        knots[index] = placed
    return refit(layer, knots)


def cover(layer: Layer, z: np.ndarray) -> Layer:
    """Move the layer's end knots to just beyond its inputs z, and keep its function on them.

    The end pieces continue as polynomials, so moving an end knot changes nothing. The other knots move only
    if the values have drifted by whole intervals, which changes the function a little.
    """
    (low, high), knots = reach(z), layer.knots.copy()
    numbers = np.arange(knots.shape[1])
    for t, least, greatest in zip(knots, low, high, strict=True):
        if len(t) > 4 and not (2 * t[0] - t[1] < least < t[2] and t[-3] < greatest < 2 * t[-1] - t[-2]):
            t[0], t[-1] = min(t[0], least), max(t[-1], greatest)
            first, last = np.interp([least, greatest], t, numbers)
            t[:] = np.interp(np.linspace(first, last, len(t)), numbers, t)
        room = _MARGIN * (greatest - least)
        if least < t[1]:
            t[0] = least - min(room, (t[1] - least) / 2)
        if greatest > t[-2]:
            t[-1] = greatest + min(room, (greatest - t[-2]) / 2)
    return refit(layer, knots)


def layer_inputs(network: Network, points: np.ndarray) -> list[np.ndarray]:
    """Each layer's standardised input (in, n) on the points, on the host, where no grid has to compile."""
    inputs = [network.layers[0].standardize(network.enter(points))]
    for layer, after in itertools.pairwise(network.layers):
        blocks = np.array_split(
            inputs[-1], len(points) // 1024 + 1, axis=1
        )  # Each one's basis fits the cache.
        inputs.append(after.standardize(layer.nodes(np.hstack([layer.sums(z) for z in blocks]))))
    return inputs


def covered(network: Network, points: np.ndarray) -> Network:
    """The network with the knots of each layer around the values that reach it."""
    for index, layer in enumerate(network.layers):
        z = layer_inputs(network.replace(layers=network.layers[: index + 1]), points)[-1]
        network = network.with_layer(index, cover(layer, z))
    return network


def sobolev(layer: Layer, weights: Sequence[float]) -> np.ndarray:
    """The quadratic form (in, F, F) of a Sobolev norm: the sum over k of weights[k] * mean(f^(k) ^ 2).

    Derivatives are taken as if the knots were even on a range of 1. So a curve may bend more where the knots
    are dense.
    """
    points = within_intervals(layer.knots, 2)
    count, differences = points.shape[1], splines.host_basis(points, layer.knots, layer.settings.degree)[0]
    form = weights[0] * differences @ differences.mT
    for order, weight in enumerate(weights[1:], 1):
        step = (points[:, None, order:] - points[:, None, :-order]) / order
        differences = np.diff(differences) / step
        scaled = differences * (step * count) ** order
        form += weight * scaled @ scaled.mT
    return form / count
