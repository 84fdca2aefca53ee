"""Monotone transforms of columns, which are applied for training and then folded into the first layer.

A heavy-tailed column has nearly all its rows in a sliver of its range, so it is replaced by its normal
scores. A spline cannot jump, so a gap is opened in a column where the target does. An edge of the transformed
column is still a function of the raw column alone, so the trained model can be rewritten to take that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._estimators.jumps import Jump
from jaxkan._kernels import Settings
from jaxkan._model.modules import KAN, to_model, to_network

# The range of a column's distinct values, in interquartile ranges, above which it counts as heavy-tailed.
# A million normal values span 7, and 10,000 exponential ones 9.
_HEAVY = 15
# The number of corners of a warp to normal scores. It is small, so that the warp is smooth.
_QUANTILES = 25
# Folding a warp into a spline takes this many straight pieces for each interval. The error is then about a
# thousandth of the spline's size.
_PIECES = 20
# The gap that is opened at a jump, as a share of the column's range. It takes about two intervals of the
# default grid, in which the spline can rise.
_GAP = 0.7


class Warp(NamedTuple):
    """An increasing piecewise linear map from `values` to `scores`, which is constant beyond them."""

    values: np.ndarray
    scores: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.values, self.scores)


def find_warps(x: np.ndarray) -> dict[int, Warp]:
    """For each heavy-tailed column, the map to its normal scores (van der Waerden's). NaN is left out."""
    warps = {}
    for number, column in enumerate(x.T):
        values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
        if len(values) > 4 and np.ptp(values) > _HEAVY * np.ptp(np.quantile(values, [0.25, 0.75])):
            shares = (counts.cumsum() - counts / 2) / counts.sum()
            wanted = ndtr(np.linspace(ndtri(shares[0]), ndtri(shares[-1]), _QUANTILES))
            at = np.unique(np.interp(wanted, shares, np.arange(len(values))).round().astype(int))
            warps[number] = Warp(values[at], ndtri(shares[at]))
    return warps


def with_jumps(warps: dict[int, Warp], jumps: Sequence[Jump], x: np.ndarray) -> dict[int, Warp]:
    """The warps of the columns of `x`, with a gap in the scores at each jump."""
    result = dict(warps)
    for column in {jump.column for jump in jumps}:
        ends = np.array([x[:, column].min(), x[:, column].max()])
        warp = warps.get(column, Warp(ends, np.array([-1.0, 1.0])))
        _, below, above = np.array([jump for jump in jumps if jump.column == column]).T
        values = np.unique(np.concatenate([warp.values, below, above]))
        result[column] = Warp(
            values, warp(values) + _GAP * np.ptp(warp.scores) * (values[:, None] >= above).sum(1)
        )
    return result


def warped(x: np.ndarray, warps: dict[int, Warp]) -> np.ndarray:
    x = x.copy()
    for number, warp in warps.items():
        x[:, number] = warp(x[:, number])
    return x


def _corners(warp: Warp, count: int, dtype: np.dtype) -> np.ndarray:
    """`count` knots in a column's raw units: the warp's corners, more between them, and the rest beyond."""
    between = np.interp(
        np.linspace(warp.scores[0], warp.scores[-1], count - len(warp.values) - 2), warp.scores, warp.values
    )
    inner = np.unique(np.concatenate([warp.values, between]).astype(dtype)).astype(np.float64)
    step = abs(inner).max()
    return np.concatenate([inner[:1] - step, inner, inner[-1] + step * np.arange(1, count - len(inner))])


def on_raw_columns(model: KAN, warps: dict[int, Warp]) -> KAN:
    """Rewrite a model of `warped(x)` as a model of x. Its first layer becomes splines of degree 1."""
    dtype, network = to_network(model).dtype, to_host(to_network(model))
    layer = network.layers[0]
    count = min(_PIECES * max(layer.shape.grid, 5) + _QUANTILES + 2, _checks.MAX_GRID)
    # The first and the last piece lie on the tangents, which the broken line then follows too.
    low, high = layer.knots[:, 0], layer.knots[:, -1]
    room = (high - low) / (count - 3)
    z = np.linspace(low - room, high + room, count, axis=1)
    knots, scaling, base = z.copy(), layer.scaling.copy(), layer.live_weight[..., -1:].copy()
    for number, column in enumerate(network.columns or range(network.in_features)):
        if column in warps:
            (center, gain), knots[number] = scaling[:, number], _corners(warps[column], count, dtype)
            z[number] = (warps[column](knots[number]) - center) * gain
            scaling[:, number], base[:, number] = (0, 1), 0
    # The coefficients of a spline of degree 1 are its values at the knots.
    splines = layer.edge_values(z) - base * layer.features(z)[:, -1]
    settings = Settings(1, layer.settings.base)
    layer = layer.replace(
        weight=np.concatenate([splines, base], -1), knots=knots, scaling=scaling, settings=settings
    )
    return to_model(network.with_layer(0, layer), dtype)
