"""What the residuals say about a solution: whether what is left is noise, and whether it holds elsewhere."""

import numpy as np

from jaxkan._equations.conditions import Checked
from jaxkan._equations.problem import Equations, Extras
from jaxkan._fit.loop import Kept
from jaxkan._model.network import Network
from jaxkan._surgery.grids import center_and_size, representative

# Thresholds on the loss. They stand for residuals of 10%, 0.1% and 0.01% of the solution's spread.
POOR, STALLED, _NEGLIGIBLE = 1e-2, 1e-6, 1e-8
# A loss within this factor of the noise's is put down to noise. The estimate is rough on a few points.
_NOISE_FACTOR = 4
# A few held-out points in a front can have several times the mean loss by chance, but not this much.
_HELD_OUT_FACTOR = 10


def _scaled(
    problem: Equations, network: Network, extras: Extras, rows: list[np.ndarray] | None
) -> list[np.ndarray]:
    """Each condition's residuals on these rows, or on all, such that their squares add up to the loss."""
    rows = rows or [np.arange(len(one.points)) for one in problem.programs.conditions]
    at = problem.replace(rows=rows).objective(network, Extras(extras.unknowns))
    return at.scaled(at.start)


def require_finite(problem: Equations, network: Network, extras: Extras) -> None:
    for condition, part in zip(
        problem.programs.conditions, _scaled(problem, network, extras, None), strict=True
    ):
        if not (finite := np.isfinite(part).all(1)).all():
            raise ValueError(
                f"The residual of {condition.name} is not finite at the point "
                f"{condition.points[finite.argmin()]}, with u near {network.scaling[0]}: "
                "leave that point out, or pass a model that is fitted to a first guess."
            )


def _noise(condition: Checked, rows: np.ndarray, residuals: np.ndarray, inputs: int) -> float:
    """The part of a condition's loss that is due to noise in its measurements.

    It is half the summed squared difference between the residuals at nearest neighbours (Rice 1984). Only
    measurements have noise, and they come as `values` that vary or as further columns of the points.
    """
    from scipy.spatial import KDTree

    measured = np.ptp(condition.values, axis=0).any() or condition.points.shape[1] > inputs
    if not measured or len(rows) < 4:
        return 0.0
    points = condition.points[rows, :inputs]
    points = points / center_and_size(points.T)[1]
    pairs = KDTree(points).query(points, 2)[1]
    return float(min((np.diff(residuals[pairs], axis=1) ** 2).sum() / 2, (residuals**2).sum()))


def unexplained(problem: Equations, kept: Kept) -> float:
    """The loss; or 0, if noise in the measurements accounts for it."""
    at, inputs = problem.objective(kept.network, kept.extras), kept.network.in_features
    parts = zip(problem.programs.conditions, problem.rows, at.scaled(at.start), strict=True)
    loss = at.measure(at.start).loss
    return loss if loss > _NOISE_FACTOR * sum(_noise(*part, inputs) for part in parts) else 0.0


def _losses(problem: Equations, kept: Kept, rows: list[np.ndarray] | None = None) -> np.ndarray:
    """Each condition's mean squared residual on these rows, or on all."""
    parts = _scaled(problem, kept.network, kept.extras, rows)
    return np.array([(part**2).sum() for part in parts]) * len(parts)


def residuals(problem: Equations, kept: Kept) -> np.ndarray:
    """Each condition's root mean squared residual on all its points, in the loss's units."""
    return _losses(problem, kept) ** 0.5


def undersampled(problem: Equations, kept: Kept, tolerance: float) -> bool:
    """Whether the residuals are far larger at the held-out points than at those that were trained on."""
    pairs = zip(problem.programs.conditions, problem.rows, strict=True)
    held = [
        np.delete(np.arange(len(one.points)), rows) if len(rows) < len(one.points) else rows
        for one, rows in pairs
    ]
    bar = max(_HELD_OUT_FACTOR * problem.loss(kept.network, kept.extras), _NEGLIGIBLE, tolerance**2)
    return not _losses(problem, kept, held).mean() <= bar  # NaN counts as larger.


def undetermined(problem: Equations, kept: Kept) -> np.ndarray:
    """Which unknowns can change, alone or together, without any change in the residuals.

    Those are the ones with a component in the null space of their block of J^T J.
    """
    if not (count := len(problem.guess)):
        return np.zeros(0, bool)
    at = problem.objective(kept.network, kept.extras)
    at.value(at.start)
    gram = at.linearize(at.start)[1][-count:, -count:]
    if not np.isfinite(gram).all():
        return np.zeros(count, bool)
    sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    values, vectors = np.linalg.eigh(gram / sizes / sizes[:, None])
    # Exact dependence leaves an eigenvalue of rounding's size.
    return (vectors[:, values < 1e-12] ** 2).sum(1) > 1e-4


def rounded(problem: Equations, kept: Kept, dtype: np.dtype) -> np.ndarray:
    """For each output, whether rounding it to `dtype` causes an error of over 0.1% of its spread."""
    outputs = kept.network.trace(representative(problem.points, 4096)).outputs
    spread = np.maximum(outputs.std(0), kept.network.scaling[1])
    return ((outputs.astype(dtype) - outputs) / spread).var(0) > STALLED
