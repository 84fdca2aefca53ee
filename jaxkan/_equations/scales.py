"""Finding the size of the solution and of each residual, so that the user's units do not matter."""

from typing import NamedTuple

import numpy as np

from jaxkan._arrays import cast, to_host
from jaxkan._equations import plans, refinement, review
from jaxkan._equations.plans import RIDGES
from jaxkan._equations.problem import Equations, Extras
from jaxkan._equations.programs import CHUNK, Wave
from jaxkan._fit.loop import Run
from jaxkan._model.network import Network
from jaxkan._problems.problem import Round
from jaxkan._surgery.grids import center_and_size, representative

# A residual's unit is its response to test waves that are added to u. They have three periods across the
# points, given here in radians for each standard deviation of a uniform input. Faster waves would give
# derivatives less weight against values, and slower ones more.
_FREQUENCY = 3 * 2 * np.pi / 12**0.5
# The number of random directions for the waves. A unit need only be right to within a factor of about two.
_WAVES = 8
# The waves' amplitude, as a share of the solution's spread. The response is then linear, yet far above
# rounding.
_NUDGE = 1e-4
# The solution's spread counts as known once a trial changes it by less than this factor.
_SETTLED = 4
# The sets of ridge directions to try. In two variables, one of them is within a few degrees of any wave.
_DRAWS = 8


class _Probe(NamedTuple):
    """A condition's residuals on a few rows, and their derivative by the amplitude of each test wave."""

    residuals: np.ndarray  # (rows, k)
    responses: np.ndarray  # (waves, rows, k)


class Scaled(NamedTuple):
    problem: Equations  # with its units
    network: Network  # new, with the solution's offset and spread
    extras: Extras


@np.errstate(all="ignore")
def _probes(problem: Equations, network: Network, extras: Extras, waves: list[Wave]) -> list[_Probe]:
    at = problem.objective(network, extras)
    rows = [some[:: len(some) // (2 * CHUNK) + 1] for some in at.rows]
    before = problem.programs.residuals(at.start, at.tables, rows)
    nudged = (wave._replace(amplitude=_NUDGE * wave.amplitude) for wave in waves)
    after = [problem.programs.residuals(at.start, at.tables, rows, wave) for wave in nudged]
    return [_Probe(old, (np.stack(new) - old) / _NUDGE) for old, *new in zip(before, *after, strict=True)]


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    """The RMS of the finite values, for each entry of the last axis."""
    finite = np.isfinite(values).reshape(-1, values.shape[-1])
    squares = np.where(finite, values.reshape(finite.shape), 0) ** 2
    return np.sqrt(squares.sum(0) / np.maximum(finite.sum(0), 1))


def with_units(
    problem: Equations, network: Network, extras: Extras, spread: np.ndarray | None = None
) -> Equations:
    """The problem with a unit for each residual: its RMS response to waves with the solution's `spread`.

    A residual of 1e-6 units then stands for an error of about 1e-6 of the solution, in any condition.
    """
    rng, (center, size) = np.random.default_rng(0), center_and_size(problem.points.T)
    waves = []
    for amplitude in np.diag((network.scaling[1] if spread is None else spread) * 2**0.5):
        for direction in rng.standard_normal((_WAVES, len(size))):
            frequency = _FREQUENCY * direction / np.linalg.norm(direction) / size
            # A sine and a cosine, so that a single point responds alike wherever it lies.
            phases = np.array([0, np.pi / 2]) - frequency @ center
            waves += [Wave(amplitude, frequency, np.array(phase)) for phase in phases]
    units = []
    for probe in _probes(problem, network, extras, waves):
        response = _root_mean_square(probe.responses) * network.out_features**0.5
        # A residual that does not respond, such as one on the unknowns alone, is in units of its own size.
        own = _root_mean_square(probe.residuals)
        units.append(np.where(response > 0, response, np.where(own > 0, own, 1)))
    return problem.replace(units=units)


def _rescaled(network: Network, offset: np.ndarray, spread: np.ndarray, dtype: np.dtype) -> Network:
    """The network with this offset and spread on its outputs, as `dtype` will hold them."""
    offset = offset * network.layers[-1].use_bias
    # A constant solution has no spread, and waves far smaller than it would be lost in rounding.
    spread = np.maximum(spread, 1e-6 * abs(offset))
    spread = np.where(spread > np.finfo(dtype).tiny ** 0.8, spread, network.scaling[1])
    return network.replace(scaling=to_host(cast(np.stack([offset, spread]), dtype)))


def respread(network: Network, spread: np.ndarray, dtype: np.dtype) -> Network:
    """The same function with this spread on its outputs, for a network that has no terms."""
    layer, wider = network.layers[-1], _rescaled(network, network.scaling[0], spread, dtype)
    factors = np.ones(layer.shape.outputs)
    factors[[group[0] for group in layer.groups]] = network.scaling[1] / wider.scaling[1]
    layer = layer.replace(weight=layer.weight * factors[:, None, None], bias=layer.bias * factors)
    return wider.with_layer(len(network.layers) - 1, layer)


def _first_guess(problem: Equations, network: Network, extras: Extras, dtype: np.dtype) -> Network:
    """A nearly constant network, at the best constant that four Gauss-Newton steps find.

    Its spread is the amplitude of the waves that would explain the remaining residuals. Those that are not
    finite are left out, since log(u) or 1 / u has no value until the other conditions have moved u from 0.
    """
    still = network.with_params([(0 * w, *rest) for w, *rest in network.params])
    for _ in range(4):
        (offset, spread), units = still.scaling, with_units(problem, still, extras).units
        constants = [Wave(a, np.zeros(network.in_features), np.zeros(())) for a in np.diag(spread)]
        parts = [
            (np.vstack([responses, left[None]]) / unit / left.size**0.5).reshape(len(spread) + 1, -1)
            for (left, responses), unit in zip(_probes(problem, still, extras, constants), units, strict=True)
        ]
        system = np.hstack(parts).T
        matrix, rest = np.hsplit(system[np.isfinite(system).all(1)], [-1])
        # The ridge leaves the constant alone where only rounding depends on it.
        move = -np.linalg.solve(matrix.T @ matrix + 1e-6 * np.eye(len(spread)), matrix.T @ rest)
        error = np.linalg.norm(rest + matrix @ move)
        still = _rescaled(still, offset + spread * move[:, 0], spread * (error or 1), dtype)
    return network.replace(scaling=still.scaling)


def _trial(problem: Equations, network: Network, extras: Extras) -> Run:
    """Train for four steps, which are enough to show the size of the solution."""
    return refinement.one_round(problem, refinement.start(problem, network, extras), Round(4)).runs[0]


def _settled(start: Scaled, dtype: np.dtype) -> tuple[Scaled, float]:
    """Alternate short trials with rescaling to their solution, until the spread settles or for 8 trials.

    It returns the scaled start, and the last trial's loss in those units.
    """
    (problem, network, extras), loss = start, 0.0
    for _ in range(8):
        review.require_finite(problem, network, extras)
        if (run := _trial(problem, network, extras)).status == "diverged":
            break
        outputs, old = run.network.trace(representative(problem.points, 4096)).outputs, network.scaling[1]
        network = _rescaled(network, outputs.mean(0), outputs.std(0), dtype)
        extras, change = Extras(run.extras.unknowns), network.scaling[1] / old
        problem = with_units(problem, run.network, extras, network.scaling[1])
        loss = problem.loss(run.network, extras)
        if (abs(np.log(change)) < np.log(_SETTLED)).all():
            break
    return Scaled(problem, network, extras), loss


def initial(problem: Equations, model: Network) -> Scaled:
    """The start for a new model: the solution's scales, the residuals' units, and ridge directions.

    If no direction suits a short wave in the solution, training bends the first layer, which limits the final
    accuracy. So if a trial ends poorly, other sets of directions are tried, and the best is taken.
    """
    extras, grids = Extras(problem.guess), RIDGES.stages(model)[0]
    network = _first_guess(problem, plans.straight(model, problem.points, grids), extras, model.dtype)
    problem = with_units(problem, network, extras).replace(sobolev_weights=RIDGES.sobolev_weights(network))
    scaled, loss = _settled(Scaled(problem, network, extras), model.dtype)
    if not loss > review.POOR or len(model.layers) == 1 or model.in_features == 1:
        return scaled
    problem, network, extras = scaled
    draws = [
        plans.straight(model, problem.points, grids, n).replace(scaling=network.scaling)
        for n in range(_DRAWS)
    ]
    runs = [_trial(problem, draw, extras) for draw in draws]
    best = np.argmin([np.inf if run.status == "diverged" else run.score for run in runs])
    return _settled(scaled._replace(network=draws[best]), model.dtype)[0]
