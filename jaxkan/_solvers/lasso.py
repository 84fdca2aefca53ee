"""A cross-validated group lasso and ridge, averaged over their penalties."""

from typing import NamedTuple

import numpy as np

from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.supervised import effective_rows

_FOLDS, _ITERATIONS = 8, 20
# The lasso's penalty, as a share of that at which the first group enters.
_PATH = np.geomspace(1, 1e-3, 22)


class Average(NamedTuple):
    coefficients: np.ndarray  # (groups, features, out), for each group's first feature and then its others
    intercept: np.ndarray  # (out,)
    unseen: np.ndarray  # (rows, out): each row's outputs from the folds that did not train on it


def _largest_eigenvalue(x: np.ndarray, weight: np.ndarray) -> float:
    """Of `x.T @ diag(weight) @ x`, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(x.shape[1:], np.float32)
    for _ in range(12):
        vector = (weight * (x @ (vector / (np.linalg.norm(vector) + 1e-30)))) @ x
    return float(np.linalg.norm(vector))


def _norms(coefficients: np.ndarray, features: int) -> np.ndarray:
    """For each of (..., out, groups * features), the norm of those that enter the model with it."""
    squares = (coefficients**2).sum(-2).reshape(*coefficients.shape[:-2], 1, -1, features)
    squares[..., 1:] = squares[..., 1:] @ np.ones((features - 1, 1), squares.dtype)
    return np.sqrt(squares).reshape(*coefficients.shape[:-2], 1, -1)


def averaged(rows: Rows, loss: Loss, scaling: np.ndarray) -> Average:
    """The linear model of centred features `rows.x`, (rows, groups, features), in the outputs' `scaling`.

    A group's first feature enters by itself, and its others together (Chouldechova and Hastie 2015,
    "Generalized additive model selection"). The lasso suits a few strong groups, and the ridge many weak
    ones. All folds of both take their steps side by side, by FISTA (Beck and Teboulle 2009). The result
    averages over both paths, weighing each point by how likely its cross-validated errors are.
    """
    (count, groups, features), y, weight = rows.x.shape, rows.y, rows.weight
    x = np.hstack([rows.x.reshape(count, -1), np.ones((count, 1))], dtype=np.float32)
    fold = np.random.default_rng(0).permutation(count) % _FOLDS
    # The last fold leaves no row out.
    shares = weight * (fold != np.arange(_FOLDS + 1)[:, None])
    shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)[:, None]
    step = 1 / (1.1 * _largest_eigenvalue(x, shares.max((0, 1))))

    def outputs(point: np.ndarray) -> np.ndarray:
        return (point.reshape(-1, x.shape[1]) @ x.T).reshape(*point.shape[:-1], count)

    def errors_of(nodes: np.ndarray) -> np.ndarray:
        return loss.errors(scaling[0] + scaling[1] * nodes, y, scaling[1])

    def slope(point: np.ndarray) -> np.ndarray:
        return ((shares * errors_of(outputs(point).mT).mT.astype(np.float32)).reshape(-1, count) @ x).reshape(
            point.shape
        )

    point = np.zeros((2, _FOLDS + 1, y.shape[1], x.shape[1]), np.float32)  # of the lasso, and of the ridge
    first, points, unseen, errors = _norms(slope(point)[0, -1, :, :-1], features).max(), [], [], []
    ends = (np.array([y.min(0), y.max(0)]) - scaling[0]) / scaling[1]
    for share in _PATH.tolist():
        ahead = point
        for iteration in range(_ITERATIONS):
            new = ahead - step * slope(ahead)
            lasso, ridge = new[..., :-1]
            lasso *= np.maximum(1 - step * share * first / (_norms(lasso, features) + 1e-30), 0)
            ridge /= 1 + 30 * share**2
            point, ahead = new, new + iteration / (iteration + 3) * (new - point)
        # A row that is left out may lie far beyond the others, which new rows within their range do not.
        held_out = np.clip(outputs(point)[:, fold, :, np.arange(count)], *ends).swapaxes(0, 1)
        points.append(point[:, -1])
        unseen.append(held_out)
        errors.append([weight @ (errors_of(one) ** 2).mean(1) for one in held_out])
        if (
            len(errors) > 8
            and np.min(errors[-4:]) > np.min(errors)
            and (np.diff(errors[-2:], axis=0) > 0).all()
        ):
            break
    likelihood = (np.min(errors) / (np.array(errors) + 1e-30) + 1e-30) ** (effective_rows(weight) / 2)
    likelihood = likelihood / likelihood.sum() if likelihood.any() else likelihood + 1 / likelihood.size
    mean = np.tensordot(likelihood, np.array(points), 2).T
    return Average(
        mean[:-1].reshape(groups, features, -1), mean[-1], np.tensordot(likelihood, np.array(unseen), 2)
    )
