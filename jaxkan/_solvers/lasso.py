"""Cross-validated paths of the group lasso and of ridge regression, and an average over them."""

from typing import NamedTuple

import numpy as np

from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.supervised import effective_rows

# Each penalty starts from the solution for the one before, so few iterations are needed for it.
_FOLDS, _ITERATIONS = 8, 20
# The lasso's penalty, as a share of that at which the first group enters.
_PATH = np.geomspace(1, 1e-3, 22)


class Path(NamedTuple):
    """Linear models under ever weaker penalties, in the units of the outputs' scaling."""

    coefficients: np.ndarray  # (models, groups, features, out)
    intercepts: np.ndarray  # (models, out)
    held_out: np.ndarray  # (models, rows, out): each row's outputs from the fold that did not train on it
    losses: np.ndarray  # (models, rows): the squared errors of those


def _largest_eigenvalue(x: np.ndarray, weight: np.ndarray) -> float:
    """The largest eigenvalue of `x.T @ diag(weight) @ x`, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(x.shape[1:], np.float32)
    for _ in range(12):
        vector = (weight * (x @ (vector / (np.linalg.norm(vector) + 1e-30)))) @ x
    return float(np.linalg.norm(vector))


def _norms(coefficients: np.ndarray, features: int) -> np.ndarray:
    """The norm that the group lasso shrinks, for each coefficient: (..., 1, groups * features).

    A group's first feature is a block of its own, and its other features form a second. A block's norm runs
    over all outputs of `coefficients` (..., out, groups * features).
    """
    squares = (coefficients**2).sum(-2).reshape(*coefficients.shape[:-2], 1, -1, features)
    squares[..., 1:] = squares[..., 1:] @ np.ones((features - 1, 1), squares.dtype)
    return np.sqrt(squares).reshape(*coefficients.shape[:-2], 1, -1)


def path(rows: Rows, loss: Loss, scaling: np.ndarray) -> Path:
    """Cross-validated lasso and ridge fits to the centred features `rows.x`, (rows, groups, features).

    The lasso adds `penalty * (|b[0]| + ||b[1:]||)` for each group's coefficients b, so a group's first
    feature can enter without the others (Chouldechova and Hastie 2015, "Generalized additive model
    selection"). The lasso suits a few strong groups, and the ridge many weak ones.

    All folds of both are solved at once by FISTA (Beck and Teboulle 2009): a gradient step, the penalty's
    proximal map, and momentum of k / (k + 3) in iteration k.
    """
    (count, groups, features), y, weight = rows.x.shape, rows.y, rows.weight
    x = np.hstack([rows.x.reshape(count, -1), np.ones((count, 1))], dtype=np.float32)
    fold = np.random.default_rng(0).permutation(count) % _FOLDS
    # The last fold leaves no row out.
    shares = weight * (fold != np.arange(_FOLDS + 1)[:, None])
    shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)[:, None]
    # The step must not exceed 1 / (the largest eigenvalue). Power iteration underestimates that, hence 1.1.
    step = 1 / (1.1 * _largest_eigenvalue(x, shares.max((0, 1))))

    def outputs(point: np.ndarray) -> np.ndarray:
        return (point.reshape(-1, x.shape[1]) @ x.T).reshape(*point.shape[:-1], count)

    def errors(nodes: np.ndarray) -> np.ndarray:
        return loss.errors(scaling[0] + scaling[1] * nodes, y, scaling[1])

    def gradient(point: np.ndarray) -> np.ndarray:
        pulls = shares * errors(outputs(point).mT).mT.astype(np.float32)
        return (pulls.reshape(-1, count) @ x).reshape(point.shape)

    point = np.zeros((2, _FOLDS + 1, y.shape[1], x.shape[1]), np.float32)  # of the lasso, and of the ridge
    first = _norms(gradient(point)[0, -1, :, :-1], features).max()
    ends = (np.array([y.min(0), y.max(0)]) - scaling[0]) / scaling[1]
    points, held_out, losses = [], [], []
    for share in _PATH.tolist():
        ahead = point
        for iteration in range(_ITERATIONS):
            new = ahead - step * gradient(ahead)
            lasso, ridge = new[..., :-1]
            lasso *= np.maximum(1 - step * share * first / (_norms(lasso, features) + 1e-30), 0)
            ridge /= 1 + 30 * share**2
            point, ahead = new, new + iteration / (iteration + 3) * (new - point)
        points.append(point[:, -1].mT)
        # Predictions are clipped to the targets' range. A row that is left out may lie far beyond the other
        # rows, and would then overstate the error on new rows within their range.
        held_out.append(np.clip(outputs(point)[:, fold, :, np.arange(count)], *ends).swapaxes(0, 1))
        losses.append((errors(held_out[-1]) ** 2).mean(-1))
        # The path ends once both models are well past their best and still getting worse.
        means = np.array(losses) @ weight
        if len(means) > 8 and means[-4:].min() > means.min() and (means[-1] > means[-2]).all():
            break
    found = np.concatenate(points)
    coefficients = found[:, :-1].reshape(len(found), groups, features, -1)
    return Path(coefficients, found[:, -1], np.concatenate(held_out), np.concatenate(losses))


def model_weights(losses: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each model's share in an average, from its cross-validated `losses` (models, rows).

    A mean squared error e on n rows has a likelihood of e^(-n / 2). That is averaged over Bayesian
    bootstrap samples of the rows, so a model that leads by a few lucky rows does not take all (Yao,
    Vehtari, Simpson and Gelman 2018, "Using stacking to average Bayesian predictive distributions").
    """
    means = losses @ (weight[:, None] * np.random.default_rng(0).exponential(size=(len(weight), 200))) + 1e-30
    likelihood = (means.min(0) / means) ** (effective_rows(weight) / 2)
    return (likelihood / likelihood.sum(0)).mean(1)
