"""The model to beat: a sum of one curve for each column, which every network can represent.

With few rows, many columns or much noise, a network can settle on a fit that new rows do not bear out.
An additive model is a convex problem, and cross-validation can tell how good it is.
"""

import math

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

# A network that is expected to leave less than this share of the variance has no need of a rival.
_GOOD = 0.01
# Finer curves, or more rows, would add time and little else.
_GRID, _MOST_ROWS, _MOST_VALUES = 8, 4000, 1 << 24
# A curve has more ways than a line to match noise by chance, so it has to earn more to enter.
_CURVE_SIZE = 0.7


def _line(layer: Layer) -> np.ndarray:
    """The coefficients (in, grid + degree) of the spline that is z itself: Greville's abscissae."""
    degree = layer.shape.degree
    padded = np.pad(layer.knots, ((0, 0), (degree - 1, degree - 1)), "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, degree, axis=1).mean(-1)


def _features(layer: Layer, z: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each input a line, then curves that are uncorrelated with it and with each other.

    Returns their values (in, F, rows), and their spline coefficients (in, F, F). Curves are as large as
    they would be if neighbouring coefficients took a random walk, so the rough ones are small.
    """
    basis, line = splines.host_basis(z, layer.knots, layer.shape.degree)[0][:, :-1], _line(layer)[:, None]
    forms = np.concatenate(
        [line, np.broadcast_to(np.tri(n := line.shape[2])[:, 1:].T, (len(z), n - 1, n))], 1
    )
    forms -= (forms @ basis @ weight)[..., None]  # The basis adds up to 1, so this centres them.

    def covariance() -> np.ndarray:
        return (values := forms @ basis) * weight @ values.mT

    varies = (np.ptp(z, axis=1) > 0)[:, None, None]
    forms[:, :1] *= varies / np.sqrt(covariance()[:, :1, :1] + 1e-300)
    forms[:, 1:] -= covariance()[:, 1:, :1] * forms[:, :1]
    sizes, axes = np.linalg.eigh(covariance()[:, 1:, 1:])
    largest = sizes[:, -1:, None]
    forms[:, 1:] = axes.mT @ forms[:, 1:] * (_CURVE_SIZE * (largest > 1e-9) / np.sqrt(abs(largest) + 1e-300))
    return forms @ basis, forms


def _network(member: Member, rows: Rows, grid: int) -> tuple[Network, np.ndarray]:
    """The additive model as the member's network, and its cross-validated loss on each of the rows."""
    scaling, outputs = np.stack(member.scales[:2]), member.given.out_features
    unseen = np.empty(rows.y.shape)

    def edit(index: int, layer: Layer, z: np.ndarray) -> Layer:
        """The first nodes of every layer carry the outputs. The others are left for later training."""
        weight, groups = layer.weight.copy(), layer.groups[:outputs]
        weight[: groups[-1].stop] = 0
        if index:
            curves = (
                np.eye(outputs, len(z))[..., None] * (_line(layer).T / layer.scaling[1] + layer.scaling[0]).T
            )
        else:
            values, forms = _features(layer, z, rows.weight)
            found = lasso.averaged(rows._replace(x=values.transpose(2, 0, 1)), member.loss, scaling)
            curves = (found.coefficients.mT @ forms).swapaxes(0, 1) + found.intercept[:, None, None] / len(z)
            unseen[:] = scaling[0] + scaling[1] * found.unseen
        for group, curve in zip(groups, curves, strict=True):
            weight[group[0], :, :-1], weight[group[1:], 0, :-1] = curve, 1
        return layer.replace(weight=weight)

    with marquardt.threads_for(0):
        network = start.prepare(member.given, rows.x, scaling, min(grid, _GRID), edit)
    return follow(network, rows.x, grid, False)[0], _squares(member, unseen, rows)


def _squares(member: Member, outputs: np.ndarray, rows: Rows) -> np.ndarray:
    return (member.loss.errors(outputs, rows.y, member.scales.unit) ** 2).mean(1)


def _errors(member: Member, network: Network, rows: Rows) -> np.ndarray:
    return _squares(member, activations(network, rows.x)[0], rows)


def _beats(member: Member, run: Run, rival: Network, rows: Rows, unseen: np.ndarray, held_out: bool) -> bool:
    """Whether the network should do better on new rows. `unseen` is the rival's cross-validated loss."""
    check = rows if member.validation is None else member.validation.whole()
    check = rows.pick(slice(min(len(check.x), len(rows.x) // 5))) if held_out else check
    ours = _errors(member, run.kept.network, check)
    if member.validation is None:
        # The run's score has the caution that a race among many starts needs. Here, that would lose good
        # networks, and plain generalised cross-validation would keep bad ones. This is halfway between.
        return (rows.weight @ ours) ** 0.25 * run.kept.score**0.75 < rows.weight @ unseen
    gain = (unseen[: len(ours)] if held_out else _errors(member, rival, check)) - ours
    # The network was chosen on these rows, so it has to win by a standard error.
    return (mean := check.weight @ gain) > held_out * np.linalg.norm(check.weight * (gain - mean))


def fitted(member: Member, grid: int, recipe: Recipe) -> tuple[Run, Rows, np.ndarray]:
    """The additive model as a run, the rows that it was fitted to, and its cross-validated loss on each."""
    data, validation = member.data, member.validation
    assert isinstance(data, Table)
    most = min(_MOST_ROWS, max(_MOST_VALUES // (member.given.in_features * (_GRID + 4)), 200))
    rows = data.read(np.random.default_rng(0).permutation(len(data))[:most])
    if validation and recipe.held_out:  # Those rows are our own, and free to train on. They come first.
        own = validation.read(np.arange(min(len(validation), len(rows.x) // 4)))
        rows = Rows(*map(np.concatenate, zip(own, rows, strict=True)))
    network, unseen = _network(member, rows := rows.pick(slice(None)), grid)
    losses = [member.reported(network, table.whole()) if table else math.nan for table in (data, validation)]
    return Run(network, checks=(Check(0, grid, *losses),), status="converged"), rows, unseen


def challenge(member: Member, run: Run, grid: int, recipe: Recipe) -> Run | None:
    """The additive model as the end of this run, unless the network is better."""
    # Adam's loss on fewer rows than weights says nothing about new rows.
    judged = recipe.optimizer == "lm" or member.validation or (recipe.rows or 0) > member.given.size
    if judged and run.kept.score < _GOOD:
        return None
    rival, rows, unseen = fitted(member, grid, recipe)
    if judged and _beats(member, run, rival.network, rows, unseen, recipe.held_out > 0):
        return None
    return rival.replace(checks=(*run.checks, rival.checks[0]._replace(step=run.checks[-1].step)))
