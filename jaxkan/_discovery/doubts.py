"""Tests that a formula must pass to be called a law."""

import math

import numpy as np

from jaxkan._discovery import noise
from jaxkan._discovery.screening import orthonormal
from jaxkan._discovery.stages import KAN_ROWS
from jaxkan._discovery.surrogate import fit_surrogate
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.rounding import rough_length
from jaxkan._expressions.tree import ONE, SIN, Call, Sum, Term, alone, free, total
from jaxkan._expressions.values import Program, evaluate

# A pattern counts if it is this many standard errors from chance, and this share of the squared residuals.
_SIGMAS, _LEAST_SHARE = 3.5, 0.03
# A walk in the residuals counts if it gains this many nats, which noise does about once in 200 times.
_WALK_GAIN = 3.0
# On more settings than this, a walk costs too much to score, and the other tests are sure to find one.
_WALK_SETTINGS = 400
# A walk is priced as any formula of one function would be, such as a*sin(x) + b with rough constants.
_WALK_PRICE = rough_length(total(alone(Call(SIN, total(alone(0))), ONE, free(1)), Term(free(1))))


def settings(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For columns (in_features, n), the first row at each different point, and each row's point."""
    _, first, owner = np.unique(x.T, axis=0, return_index=True, return_inverse=True)
    return first, owner.ravel()


def _walks(sample: Sample, trends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits of noise plus a random walk, from no walk to nothing else, and any multiples of `trends` (k, n).

    The walk is a Gaussian process whose squared steps grow as the distance. Each fit has the loss that is
    left to the noise, and the nats that the walk's freedom costs: the two parts of its likelihood.
    """
    x, y, weight = sample
    first, owner = settings(x)
    points, root = (x / x.std(1, keepdims=True)).T[first], np.sqrt(np.bincount(owner, weight**2))
    means = np.bincount(owner, weight**2 * y) / root**2
    within = np.sum((weight * (y - means[owner])) ** 2)
    basis = orthonormal(np.vstack([root, root * trends[:, first]]))
    whiten = (np.eye(len(root)) - basis.T @ basis) * root
    variances, modes = np.linalg.eigh(whiten @ -np.linalg.norm(points[:, None] - points, axis=2) @ whiten.T)
    sizes = np.r_[0, np.geomspace(1e-2, 1e14, 65)][:, None]
    growth = 1 + sizes * variances.clip(min=0) / (abs(variances).max() + 1e-300)
    return (((whiten @ means @ modes) ** 2 / growth).sum(1) + within) / len(y), np.log(growth).sum(1) / 2


def walk_score(sample: Sample) -> float:
    """The description length of the rows as a random walk plus noise, to compare with `Judge.refined_score`.

    A walk follows any data, and on a few settings that are measured many times it amounts to a table of
    their means. So a formula that describes the rows no more briefly has shown nothing.
    """
    if len(settings(sample.x)[0]) > _WALK_SETTINGS:
        return math.inf
    losses, costs = _walks(sample, sample.x[:0])
    return float(np.min(len(sample.y) / 2 * np.log(losses) + costs)) + _WALK_PRICE


def _wandering(residuals: Sample, slopes: np.ndarray) -> float:
    """The share of the residuals that a walk explains, if it is more than chance.

    `slopes` (constants, n) are what the fit has already taken out of them.
    """
    if not len(slopes) + 2 < len(settings(residuals.x)[0]) <= _WALK_SETTINGS:
        return 0.0
    losses, costs = _walks(residuals, slopes)
    gains = (len(residuals.y) - len(slopes) - 1) / 2 * np.log(losses[0] / losses) - costs
    return float(1 - losses[gains.argmax()] / losses[0]) if gains.max() > _WALK_GAIN else 0.0


def _shared_with_neighbours(column: np.ndarray, residual: np.ndarray) -> float:
    """The correlation of each residual with the next along the column, if it is more than chance."""
    ordered = residual[np.argsort(column, kind="stable")]
    products = ordered[1:] * ordered[:-1]
    share = float(products.sum() / (ordered @ ordered))
    return share if products.sum() > _SIGMAS * np.linalg.norm(products) and share > _LEAST_SHARE else 0.0


def pattern(tree: Sum, sample: Sample, columns: list[int], seed: int) -> float:
    """The share of the squared residuals that neighbours, a walk or a KAN can predict, or 0 if it is chance.

    On m new rows, chance gains a KAN about z**2 / m for a normal z. They are a fifth of the rows.
    """
    x, y, weight = sample
    residual = y - evaluate(tree, x)
    # Readings that are the formula's values, rounded, leave a sawtooth that is no fault of the formula.
    if not columns or abs(residual).max() < 0.6 * noise.resolution(y):
        return 0.0
    found = max(_shared_with_neighbours(x[n], weight * residual) for n in columns)
    program = Program(tree, x)
    program(program.start)
    found = max(found, _wandering(Sample(x[columns], residual, weight), program.jacobian(np.ones(len(y)))))
    if len(y) < KAN_ROWS:
        return found
    share = fit_surrogate(
        Sample(x[columns], weight * residual, np.ones(len(y))), seed, logarithmic=False
    ).gain
    return max(found, share if share > min(max(_LEAST_SHARE, 5 * _SIGMAS**2 / len(y)), 0.8) else 0.0)
