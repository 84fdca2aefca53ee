"""Finding the size of the solution and of each residual, so that the user's units do not matter."""

import numpy as np

from jaxkan._arrays import cast, to_host
from jaxkan._equations.problem import Equations, Extras, Residuals
from jaxkan._equations.programs import Wave
from jaxkan._model.network import Network
from jaxkan._surgery.grids import center_and_size

# The test waves have three periods across the points: in radians for each standard deviation of an input.
# Faster waves would favour the values over the derivatives by more, and slower ones by less.
_FREQUENCY = 3 * 2 * np.pi / 12**0.5
_WAVES = 8
# Their amplitude, as a share of the solution's spread.
_NUDGE = 1e-4


@np.errstate(all="ignore")
def _responses(problem: Equations, at: Residuals, waves: list[Wave]) -> list[np.ndarray]:
    """For each condition, the change in its residuals for each unit of each wave: (waves, rows, k)."""
    rows = [some[:512] for some in at.rows]
    before = problem.programs.residuals(at.start, at.tables, rows)
    nudged = (wave._replace(amplitude=_NUDGE * wave.amplitude) for wave in waves)
    after = [problem.programs.residuals(at.start, at.tables, rows, wave) for wave in nudged]
    return [(np.stack(results) - old) / _NUDGE for old, *results in zip(before, *after, strict=True)]


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    """Of the finite values, for each entry of the last axis."""
    finite = np.isfinite(values).reshape(-1, values.shape[-1])
    squares = np.where(finite, values.reshape(finite.shape), 0) ** 2
    return np.sqrt(squares.sum(0) / np.maximum(finite.sum(0), 1))


def weighed(problem: Equations, network: Network, extras: Extras, spread: np.ndarray) -> Equations:
    """The problem with each residual in units of its response to a wave as large as the solution's `spread`.

    A residual of 1e-6 then stands for a ripple of about 1e-6 of the solution, in any condition.
    """
    rng, (center, size) = np.random.default_rng(0), center_and_size(problem.points.T)
    waves = []
    for amplitude in np.diag(spread * 2**0.5):
        for direction in rng.standard_normal((_WAVES, len(size))):
            frequency = _FREQUENCY * direction / np.linalg.norm(direction) / size
            # A sine and a cosine, so that a single point responds alike wherever it lies.
            phases = np.array([0, np.pi / 2]) - frequency @ center
            waves += [Wave(amplitude, frequency, np.array(phase)) for phase in phases]
    at = problem.objective(network, extras)
    sizes = [_root_mean_square(part) * network.out_features**0.5 for part in _responses(problem, at, waves)]
    # A residual that does not respond, such as one on the unknowns alone, is in units of its own size.
    own = map(_root_mean_square, problem.programs.residuals(at.start, at.tables, at.rows))
    units = [np.where(a > 0, a, np.where(b > 0, b, 1)) for a, b in zip(sizes, own, strict=True)]
    return problem.replace(units=units)


def rescaled(network: Network, offset: np.ndarray, spread: np.ndarray, dtype: np.dtype) -> Network:
    """The network with this offset and spread on its outputs, as `dtype` will hold them."""
    offset = offset * network.layers[-1].use_bias
    # A constant solution has no spread, and waves far smaller than it would be lost in rounding.
    spread = np.maximum(spread, 1e-6 * abs(offset))
    spread = np.where(spread > np.finfo(dtype).tiny ** 0.8, spread, network.scaling[1])
    return network.replace(scaling=to_host(cast(np.stack([offset, spread]), dtype)))


def first_guess(problem: Equations, network: Network, extras: Extras, dtype: np.dtype) -> Network:
    """A nearly constant network at the constant that suits the conditions best, by Gauss-Newton steps.

    Its spread is the size of the waves that would explain what is left. Residuals that are not finite
    are left out, since log(u) or 1 / u has no value until the other conditions have moved u from 0.
    """
    still = network.with_params([(0 * w, *rest) for w, *rest in network.params])
    for _ in range(4):
        at, (offset, spread) = problem.objective(still, extras), still.scaling
        units, rows = weighed(problem, still, extras, spread).units, [some[:512] for some in at.rows]
        constants = [Wave(a, np.zeros(network.in_features), np.zeros(())) for a in np.diag(spread)]
        slopes, left = (
            _responses(problem, at, constants),
            problem.programs.residuals(at.start, at.tables, rows),
        )
        parts = [
            (np.vstack([slope, rest[None]]) / unit / rest.size**0.5).reshape(len(spread) + 1, -1)
            for slope, rest, unit in zip(slopes, left, units, strict=True)
        ]
        system = np.hstack(parts).T
        matrix, rest = np.hsplit(system[np.isfinite(system).all(1)], [-1])
        # The ridge leaves the constant alone where only rounding depends on it.
        move = -np.linalg.solve(matrix.T @ matrix + 1e-6 * np.eye(len(spread)), matrix.T @ rest)
        error = np.linalg.norm(rest + matrix @ move)
        still = rescaled(still, offset + spread * move[:, 0], spread * (error or 1), dtype)
    return network.replace(scaling=still.scaling)
