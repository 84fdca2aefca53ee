"""The baseline that a network has to beat: an additive model, which is a sum of one curve for each column.

With few rows, many columns or much noise, a network can settle on a fit that does not generalise. An additive
model is a convex problem, and cross-validation measures its error. This one is an average of lasso and ridge
fits, on lines in the columns and on curves in their ranks. Every network can represent it.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxkan._fit import start
from jaxkan._fit.loop import Run
from jaxkan._fit.result import Check, Recipe
from jaxkan._fit.start import Member
from jaxkan._fit.tables import Table
from jaxkan._inference import activations
from jaxkan._model import splines
from jaxkan._model.network import Layer, Network
from jaxkan._problems.losses import Rows
from jaxkan._solvers import lasso, marquardt
from jaxkan._surgery.grids import follow

# A network that is expected to leave less than this share of the variance needs no baseline.
_GOOD = 0.01
# Limits on the baseline's grid, rows and basis values. More would add time, and little accuracy.
_GRID, _MOST_ROWS, _MOST_VALUES = 8, 4000, 1 << 24
# The standard deviation of the largest curve feature, where a trend has 1. A smaller feature is penalised
# more. Curves have more ways to match noise by chance, so they need more evidence to enter.
_CURVE_SIZE = 0.7
# A line feature is divided by 1 + _LEVERAGE_COST * h, where h is the largest share of its variance that one
# row has. Cross-validation cannot test a slope that rests on one row, and new rows of such a column may lie
# much further out.
_LEVERAGE_COST = 4


class Baseline(NamedTuple):
    run: Run
    rows: Rows  # those that it was fitted to; any that `fit` held out from the network come first
    losses: np.ndarray  # its cross-validated squared error on each


def _line(layer: Layer) -> np.ndarray:
    """The coefficients (in, grid + degree) of the spline that is z itself: Greville's abscissae."""
    degree = layer.shape.degree
    padded = np.pad(layer.knots, ((0, 0), (degree - 1, degree - 1)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, degree, axis=1).mean(-1)


def _ranks(layer: Layer, z: np.ndarray) -> np.ndarray:
    """The coefficients (in, grid + degree) of a spline that approximates each input's empirical CDF.

    It ends level in a long tail, which is one that reaches past Tukey's outer fence: three interquartile
    ranges beyond its quartile.
    """
    ranks = _line(layer)
    for coefficients, column in zip(ranks, z, strict=True):
        values, counts = np.unique(column, return_counts=True)
        coefficients[:] = np.interp(coefficients, values, (counts.cumsum() - counts / 2) / len(column))
        below, middle, above = np.diff(np.quantile(values, [0, 0.25, 0.75, 1]))
        if len(coefficients) > 3:
            coefficients[[0, -1]] = coefficients[[int(below > 3 * middle), -1 - (above > 3 * middle)]]
    return ranks


def _features(layer: Layer, z: np.ndarray, weight: np.ndarray) -> list[np.ndarray]:
    """Two sets of centred features for each input, as spline coefficients (in, features, grid + degree).

    The first set is a single line. The second is a trend in the ranks, followed by curves that are
    uncorrelated with the trend and with each other. The curves are the principal components of a random walk
    over the ranks. So the rough ones are small, and none can swing in the gap before an outlier.
    """
    basis, ranks = _basis(layer, z), _ranks(layer, z)
    steps = np.tri(ranks.shape[1])[:, 1:].T * np.sqrt(np.maximum(np.diff(ranks), 0))[..., None]
    forms = np.concatenate([_line(layer)[:, None], ranks[:, None], steps], 1)
    forms -= (forms @ basis @ weight)[..., None]  # The basis adds up to 1, so this centres them.
    line, trend, curves = np.split(forms, [1, 2], 1)

    def covariance(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left @ basis) * weight @ (right @ basis).mT

    varies = (np.ptp(z, axis=1) > 0)[:, None, None]
    line, trend = (form * varies / np.sqrt(covariance(form, form) + 1e-300) for form in (line, trend))
    line /= 1 + _LEVERAGE_COST * ((line @ basis) ** 2 * weight).max(2, keepdims=True)
    curves = curves - covariance(curves, trend) * trend
    sizes, axes = np.linalg.eigh(covariance(curves, curves))
    largest = sizes[:, -1:, None]
    curves = axes.mT @ curves * (_CURVE_SIZE * (largest > 1e-9) / np.sqrt(abs(largest) + 1e-300))
    return [line, np.concatenate([trend, curves], 1)]


def _basis(layer: Layer, z: np.ndarray) -> np.ndarray:
    return splines.host_basis(z, layer.knots, layer.shape.degree)[0][:, :-1]


def _averaged(member: Member, layer: Layer, z: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Fit both sets of features along their penalty paths, and average the fits by `lasso.model_weights`.

    It returns the spline coefficients (out, in, grid + degree), and the cross-validated outputs.
    """
    basis, sets, scaling = _basis(layer, z), _features(layer, z, rows.weight), np.stack(member.scales[:2])
    tables = (rows._replace(x=(forms @ basis).transpose(2, 0, 1)) for forms in sets)
    paths = [lasso.path(table, member.loss, scaling) for table in tables]
    shares = lasso.model_weights(np.concatenate([path.losses for path in paths]), rows.weight)
    curves, held_out = np.zeros((len(scaling.T), *basis.shape[:2])), np.zeros(rows.y.shape)
    for forms, path, own in zip(sets, paths, np.split(shares, [len(paths[0].losses)]), strict=True):
        coefficients, intercept, outputs = (np.tensordot(own, part, 1) for part in path[:3])
        curves += (coefficients.mT @ forms).swapaxes(0, 1) + intercept[:, None, None] / len(z)
        held_out += outputs
    return curves, scaling[0] + scaling[1] * held_out


def _network(member: Member, rows: Rows, grid: int) -> tuple[Network, np.ndarray]:
    """Fit the additive model, and write it into a network of the member's shape.

    It also returns the cross-validated outputs on the rows.
    """
    outputs, held_out = member.given.out_features, np.empty(rows.y.shape)

    def edit(index: int, layer: Layer, z: np.ndarray) -> Layer:
        """Set the first nodes of a layer to carry the outputs. The other nodes keep their random weights."""
        weight, groups = layer.weight.copy(), layer.groups[:outputs]
        weight[: groups[-1].stop] = 0
        if index:  # A later layer passes each output on unchanged.
            identity = (_line(layer).T / layer.scaling[1] + layer.scaling[0]).T
            curves = np.eye(outputs, len(z))[..., None] * identity
        else:
            curves, held_out[:] = _averaged(member, layer, z, rows)
        for group, curve in zip(groups, curves, strict=True):
            weight[group[0], :, :-1], weight[group[1:], 0, :-1] = curve, 1
        return layer.replace(weight=weight)

    with marquardt.threads_for(0):
        network = start.prepare(member.given, rows.x, np.stack(member.scales[:2]), min(grid, _GRID), edit)
    return follow(network, rows.x, grid, False)[0], held_out


def _squares(member: Member, outputs: np.ndarray, rows: Rows) -> np.ndarray:
    return (member.loss.errors(outputs, rows.y, member.scales.unit) ** 2).mean(1)


def _errors(member: Member, network: Network, rows: Rows) -> np.ndarray:
    return _squares(member, activations(network, rows.x).outputs, rows)


def _beats(member: Member, run: Run, baseline: Baseline, held_out: bool) -> bool:
    """Whether the network of `run` should do better than the baseline on new rows.

    `held_out` says that `fit` took the validation rows from the training table, so the baseline has
    cross-validated losses on them.
    """
    rows, losses = baseline.rows, baseline.losses
    if member.validation is None:
        # The run's score is training / left^4, as `Levenberg` computes it. That is pessimistic, which suits a
        # choice among many starts, but here it would reject good networks. Plain generalised
        # cross-validation, training / left^2, would keep bad ones. This compares training / left^3.
        training = rows.weight @ _errors(member, run.kept.network, rows)
        return training**0.25 * run.kept.score**0.75 < rows.weight @ losses
    check = member.validation.whole()
    if not held_out:
        ours, theirs = (_errors(member, one.kept.network, check) for one in (run, baseline.run))
        return check.weight @ ours < check.weight @ theirs
    check = rows.pick(slice(min(len(check.x), len(rows.x) // 5)))
    gain = losses[: len(check.x)] - _errors(member, run.kept.network, check)
    # The network was chosen on these rows, so it has to win by a standard error.
    return (mean := check.weight @ gain) > np.linalg.norm(check.weight * (gain - mean))


def fitted(member: Member, grid: int, recipe: Recipe) -> Baseline:
    """The baseline for the member's table, on this grid."""
    data, validation = member.data, member.validation
    assert isinstance(data, Table)
    most = min(_MOST_ROWS, max(_MOST_VALUES // (member.given.in_features * (_GRID + 4)), 200))
    rows = data.read(np.random.default_rng(0).permutation(len(data))[:most])
    if validation and recipe.held_out:  # The user gave those rows to train on.
        own = validation.read(np.arange(min(len(validation), len(rows.x) // 4)))
        rows = Rows(*map(np.concatenate, zip(own, rows, strict=True)))
    network, held_out = _network(member, rows := rows.pick(slice(None)), grid)
    losses = [member.reported(network, table.whole()) if table else math.nan for table in (data, validation)]
    run = Run(network, checks=(Check(0, grid, *losses),), status="converged")
    return Baseline(run, rows, _squares(member, held_out, rows))


def challenge(member: Member, run: Run, grid: int, recipe: Recipe) -> Run | None:
    """The run with the baseline as its result, or None if its network beats the baseline."""
    # The run's score predicts its error on new rows only with the evidence, with validation rows, or with
    # more rows than weights. Otherwise the baseline is taken.
    judged = recipe.smoothness == "evidence" or member.validation or (recipe.rows or 0) > member.given.size
    if judged and run.kept.score < _GOOD:
        return None
    baseline = fitted(member, grid, recipe)
    if judged and _beats(member, run, baseline, recipe.held_out > 0):
        return None
    (check,) = baseline.run.checks
    return baseline.run.replace(checks=(*run.checks, check._replace(step=run.checks[-1].step)))
