"""The baseline that a network has to beat: a sum of one curve for each column.

With few rows, many columns or much noise, a network can settle on a fit that new rows do not bear out.
An additive model is a convex problem, and cross-validation can tell how good it is. This one averages
over the lasso and the ridge, on lines in the columns and on curves in their ranks. Every network
can represent it.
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
# Finer curves, or more rows, would add time and little else.
_GRID, _MOST_ROWS, _MOST_VALUES = 8, 4000, 1 << 24
# A curve has more ways than a trend to match noise by chance, so it has to earn more to enter.
_CURVE_SIZE = 0.7
# A line is scaled by 1 / (1 + this * the largest share of its variance that one row has). Cross-validation
# cannot test a slope that rests on one row, and the next rows of such a column may lie much further out.
_LEVERAGE_COST = 4


class Baseline(NamedTuple):
    run: Run
    rows: Rows  # that it was fitted to, with any that `fit` held out first
    losses: np.ndarray  # its cross-validated squared error on each


def _line(layer: Layer) -> np.ndarray:
    """The coefficients (in, grid + degree) of the spline that is z itself: Greville's abscissae."""
    degree = layer.shape.degree
    padded = np.pad(layer.knots, ((0, 0), (degree - 1, degree - 1)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, degree, axis=1).mean(-1)


def _ranks(layer: Layer, z: np.ndarray) -> np.ndarray:
    """The coefficients of a spline that rises with the rank of z, and ends level in a long tail.

    A tail is long if it reaches past Tukey's outer fence, three interquartile ranges beyond its quartile.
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
    """Two sets of centred splines for each input, as their coefficients (in, splines, grid + degree).

    The first is a line. The second is a trend in the ranks, and then curves that are uncorrelated with it
    and with each other. Those are the principal components of a random walk over the ranks, so rough
    curves are small, and none can swing in the gap before an outlier.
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
    """The model's spline coefficients (out, in, grid + degree), and its cross-validated outputs."""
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
    """The additive model as the member's network, and its cross-validated outputs on the rows."""
    outputs, held_out = member.given.out_features, np.empty(rows.y.shape)

    def edit(index: int, layer: Layer, z: np.ndarray) -> Layer:
        """The first nodes of every layer carry the outputs. The others are left for later training."""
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
    return _squares(member, activations(network, rows.x)[0], rows)


def _beats(member: Member, run: Run, baseline: Baseline, held_out: bool) -> bool:
    """Whether the run should do better on new rows. `held_out` says that `fit` chose its validation rows."""
    rows, losses = baseline.rows, baseline.losses
    if member.validation is None:
        # The run's score is pessimistic, as a race among many starts needs. Here that would lose good
        # networks, and plain generalised cross-validation would keep bad ones. This is halfway between.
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
    """The additive model as the end of this run, or None if the network is better."""
    # Adam's loss on fewer rows than weights says nothing about new rows.
    judged = recipe.smoothness == "evidence" or member.validation or (recipe.rows or 0) > member.given.size
    if judged and run.kept.score < _GOOD:
        return None
    baseline = fitted(member, grid, recipe)
    if judged and _beats(member, run, baseline, recipe.held_out > 0):
        return None
    (check,) = baseline.run.checks
    return baseline.run.replace(checks=(*run.checks, check._replace(step=run.checks[-1].step)))
