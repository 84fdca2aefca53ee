"""Fitting a tree's free constants to weighted rows by least squares, and their standard errors."""

import math
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.tree import Sum
from jaxkan._expressions.values import Program, evaluate
from jaxkan._solvers import marquardt

# Added to a matrix of correlations, so that constants that do the same job leave it invertible.
_RIDGE = 1e-13


class Sample(NamedTuple):
    """Rows to fit. The loss is the mean of `(weight * (f(x) - y))**2`."""

    x: np.ndarray  # (in_features, n)
    y: np.ndarray
    weight: np.ndarray

    @property
    def positive(self) -> frozenset[int]:
        """The columns that are positive on every row."""
        return frozenset(np.flatnonzero(self.x.min(1) > 0).tolist())

    def pick(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(np.ascontiguousarray(self.x[:, rows]), self.y[rows], self.weight[rows])

    @np.errstate(all="ignore")
    def loss(self, tree: Sum) -> float:
        """Infinite if the tree is not defined on some row."""
        return _mean_square(self.weight * (evaluate(tree, self.x) - self.y))


class Fitted(NamedTuple):
    tree: Sum
    loss: float
    passes: int = 0  # how often the tree was evaluated


def _mean_square(residual: np.ndarray) -> float:
    value = float(residual @ residual) / len(residual)
    return value if math.isfinite(value) else math.inf


def inverse(gram: np.ndarray) -> np.ndarray:
    """The inverse of a Gram matrix whose columns may have unlike units, or repeat one another."""
    if len(gram) == 1:
        return 1 / (gram + 1e-300)
    size = np.sqrt(gram.diagonal()) + 1e-150
    scale = np.outer(size, size)
    scaled = gram / scale
    scaled.flat[:: len(gram) + 1] = 1 + _RIDGE
    try:
        return np.linalg.inv(scaled) / scale
    except np.linalg.LinAlgError:
        return np.full_like(gram, np.nan)


@np.errstate(all="ignore")
def refit(tree: Sum, sample: Sample, steps: int = 50, tolerance: float = 1e-4) -> Fitted:
    """The tree with its free constants at a local minimum of the loss.

    The outermost coefficients enter linearly, so they are solved exactly for each value of the others,
    and Levenberg-Marquardt moves only those: variable projection (Golub and Pereyra 1973), with
    Kaufman's Jacobian (1975).
    """
    program, target, passes = Program(tree, sample.x, centred=True), sample.weight * sample.y, 0
    point = program.start.copy()
    linear = [term for term in program.terms if term.slot >= 0]
    exact = [term for term in program.terms if term.slot < 0]
    outer = [term.slot for term in linear]
    others = np.array([n for n in range(len(point)) if n not in outer], int)
    basis = solver = residual = target

    def objective(values: np.ndarray) -> float:
        nonlocal basis, solver, residual, passes
        point[others], residual, passes = values, -target, passes + 1
        for term in exact:
            residual = residual + sample.weight * term.forward(point)
        if linear:
            basis = np.array([term.product(point) for term in linear]) * sample.weight
            solver = inverse(basis @ basis.T)
            found = -solver @ (basis @ residual)
            residual = residual + found @ basis
            if len(linear) > 1:
                # A second round regains the digits that the normal equations lose.
                more = -solver @ (basis @ residual)
                found, residual = found + more, residual + more @ basis
            for term, value in zip(linear, found.tolist(), strict=True):
                point[term.slot] = term.scale = value
        return _mean_square(residual)

    def linearize(_: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        jacobian = program.jacobian(sample.weight)[others]
        if linear:
            jacobian -= jacobian @ basis.T @ solver @ basis
        scale = 2 / len(target)
        return scale * (jacobian @ residual), scale * (jacobian @ jacobian.T)

    values = point[others]
    if len(others):
        # Each constant is measured by its effect at the start, so that its units do not matter.
        if objective(values) == math.inf:
            return Fitted(tree, math.inf, passes)
        effect = np.sqrt((program.jacobian(sample.weight)[others] ** 2).mean(1))
        unit = np.where(effect > 1e-100, 1 / effect, abs(values) + 1)
        square = np.outer(unit, unit)

        def scaled(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient, matrix = linearize(at)
            return gradient * unit, matrix * square

        found = marquardt.minimize(
            lambda at: objective(values + at * unit),
            scaled,
            np.zeros(len(others)),
            steps,
            damping=1e-3,
            tolerance=tolerance,
            scaled=True,
        )
        values = values + found.point * unit
    loss = objective(values)
    fitted = program.tree_at(point) if loss < math.inf else tree
    return Fitted(fitted, loss, passes)


@np.errstate(all="ignore")
def sensitivity(tree: Sum, sample: Sample) -> np.ndarray:
    """(J J^T)^-1, for the Jacobian J of the weighted residuals.

    Times the variance of a weighted residual, it is the covariance of the free constants.
    """
    program = Program(tree, sample.x)
    program(program.start)
    jacobian = program.jacobian(sample.weight)
    return inverse(jacobian @ jacobian.T) if len(jacobian) else np.zeros((0, 0))


def standard_errors(tree: Sum, sample: Sample) -> np.ndarray:
    """Of the free constants, in the order of `slots`, with the noise estimated from the residuals."""
    spread, rows = sensitivity(tree, sample).diagonal(), len(sample.y)
    if rows <= len(spread):
        return np.full(len(spread), np.inf)
    return np.sqrt(abs(spread) * sample.loss(tree) * rows / (rows - len(spread)))
