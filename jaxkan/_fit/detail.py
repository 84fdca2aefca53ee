"""A second try for a regression whose residuals still follow a fine curve in some column.

All edges share one smoothness. If one column needs a rough curve, lowering it would let the edges of all the
other columns fit noise. So the evidence keeps it high, and the curve passes for noise. Here such columns are
found, and are given a smoothness of their own, as in a generalised additive model.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxkan._fit.loop import Run, Snapshot, Team
from jaxkan._fit.race import Race
from jaxkan._inference import activations
from jaxkan._model import splines
from jaxkan._model.network import Network
from jaxkan._problems.penalties import roughness
from jaxkan._problems.supervised import Supervised
from jaxkan._solvers import marquardt

# More rows would find no curve that is worth a second try.
_MOST_ROWS = 4000
# A curve has to lower the expected squared error by this many rows' worth. On pure noise the gain is under
# that of a chi-squared variable with one degree of freedom, which passes 25 once in a million.
_CHANCE = 25
# The share of the squared error that the curves must explain together, to be worth training again.
_WORTHWHILE = 0.05


class Curve(NamedTuple):
    """The best penalised spline of one column through the residuals."""

    gain: float  # the share of the squared error that it is expected to remove
    smoothness: float


def _curve(
    basis: np.ndarray, rough: np.ndarray, errors: np.ndarray, weight: np.ndarray, rows: float
) -> Curve:
    """Fit `errors` (rows, out) on `basis` (functions, rows), for a wide range of smoothness at once.

    In the eigenvectors of the two quadratic forms, every smoothness gives a diagonal system (Demmler and
    Reinsch 1975). The fits are compared by the cautious cross-validation score that `Levenberg` uses.
    """
    data = basis * weight @ basis.T
    scale = np.trace(data) / np.trace(rough)
    whiten = np.linalg.inv(np.linalg.cholesky(data + scale * rough + 1e-12 * np.eye(len(data))))
    shares, vectors = np.linalg.eigh(whiten @ data @ whiten.T)
    shares, vectors = np.clip(shares, 0, 1), whiten.T @ vectors
    smoothness = np.logspace(-6, 8, 57)
    diagonal = shares + smoothness[:, None] * (1 - shares)
    products = ((vectors.T @ (basis * weight @ errors)) ** 2).sum(1)
    left = 1 - (2 / diagonal - shares / diagonal**2) @ products / (weight @ errors**2).sum()
    used = (shares / diagonal).sum(1)  # the effective number of parameters
    expected = np.maximum(left, 0) / np.maximum(1 - used / rows, 1e-3) ** 4
    # A fit that leaves few degrees of freedom can have no residual at all, which tells nothing.
    expected[used > rows / 2] = np.inf
    best = expected.argmin()
    return Curve(1 - expected[best], scale * smoothness[best] / errors.shape[1])


def _missed(problem: Supervised, network: Network) -> dict[int, Curve]:
    """The first layer's inputs along which the residuals follow a curve, beyond chance."""
    problem, layer = problem.fewer(_MOST_ROWS), network.layers[0]
    (outputs, inputs), rows = activations(network, problem.rows.x), problem.rows
    errors, count = problem.loss.errors(outputs, rows.y, problem.unit), problem.count / len(problem.unit)
    if not 0 < (errors**2).sum() < np.inf:
        return {}
    found = {}
    for i in np.flatnonzero(layer.splines.any(0)).tolist():
        own = layer.replace(knots=layer.knots[i : i + 1])
        basis = splines.host_basis(inputs[0][i : i + 1], own.knots, layer.shape.degree)[0][0, :-1]
        found[i] = _curve(basis, roughness(own, first=True)[0, :-1, :-1], errors, rows.weight, count)
    return {i: curve for i, curve in found.items() if curve.gain * count > _CHANCE}


def second_try(race: Race, run: Run, smoothness: float) -> tuple[Race, Snapshot] | None:
    """A schedule that trains on from `run`, and its start. None if no column has a curve left.

    `smoothness` is what the evidence had come to.
    """
    problem, network = race.problem, run.kept.network
    assert isinstance(problem, Supervised)
    with marquardt.threads_for(0):
        curves = _missed(problem, network) if np.isfinite(problem.count) else {}
    if (gain := sum(curve.gain for curve in curves.values())) < _WORTHWHILE:
        return None
    # The evidence sets the smoothness in proportion to the noise, of which the curves will remove their gain.
    smoothness *= max(1 - gain, 1e-6)
    factors = np.ones(network.layers[0].shape.inputs)
    for i, curve in curves.items():
        factors[i] = min(curve.smoothness / smoothness, 1)
    problem = dataclasses.replace(problem, column_smoothness=factors)
    race = dataclasses.replace(race, problem=problem, starts=[network], stages=[None])
    state = race.solver.init(problem, [network])._replace(smoothness=smoothness)
    return race, race.first()._replace(teams=(Team((Run(network, checks=run.checks),), state),))
