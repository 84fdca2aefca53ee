"""Edges that are monotone, convex or concave whatever their weights.

A spline with coefficients c has a derivative whose own coefficients are the slopes

    s[i] = (c[i + 1] - c[i]) / (g[i + 1] - g[i]),

where g are the Greville abscissae, the running means of `degree` knots (de Boor, "A Practical Guide to
Splines"). So it increases if no s is negative, and is convex if s increases, on the tangent lines outside
its knots too. A constrained edge's weights are a constant, and the sizes of the steps from one c to the
next or from one s to the next. Their absolute values are taken, so no optimiser can leave the constraint.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxkan._arrays import Array, namespace

CURVATURES = {None: 0, "convex": 1, "concave": -1}
# With weights of 1 a monotone edge rises by about this much, and a convex edge's slope by four times this.
# Weights of the usual initial size then give edges of the usual size.
_RISE = 4


class Constraint(NamedTuple):
    """The shape constraints on the edges of one layer."""

    monotone: tuple[int, ...]  # for each input: 1 if its edges increase, -1 if they decrease, else 0
    curvature: str | None

    @classmethod
    def of(cls, monotone: int | Sequence[int], curvature: str | None, inputs: int) -> Self | None:
        """From the constructor's arguments. None if they ask for nothing."""
        signs = np.ravel(np.array(monotone, object)).tolist() * (1 if np.ndim(monotone) else inputs)
        if np.ndim(monotone) > 1 or len(signs) != inputs or any(sign not in (-1, 0, 1) for sign in signs):
            raise ValueError(
                f"monotone must be 1 (increasing), -1 (decreasing) or 0 (free), or a list of those for each "
                f"of the {inputs} inputs, but is {monotone!r:.80}."
            )
        if not isinstance(curvature, str | None) or curvature not in CURVATURES:
            raise ValueError(f"curvature must be 'convex', 'concave' or None, but is {curvature!r:.80}.")
        return cls(tuple(map(int, signs)), curvature) if curvature or any(signs) else None

    @property
    def shaped(self) -> np.ndarray:
        """For each input, whether its edges have any constraint."""
        return np.not_equal(self.monotone, 0) | bool(self.curvature)

    def select(self, inputs: Sequence[int]) -> "Constraint":
        return self._replace(monotone=tuple(self.monotone[index] for index in inputs))

    def _signed(self, features: int) -> np.ndarray:
        """Which weights (in, features) keep their sign. The others count by their absolute value.

        The constant keeps its sign. So does the mean slope of a convex edge that is not monotone, and every
        weight of an unconstrained edge.
        """
        free = np.equal(self.monotone, 0)[:, None]
        return np.arange(features) < np.where(free, 2 if self.curvature else features, 1)

    def coefficients(self, weight: Array, knots: Array, degree: int) -> Array:
        """Convert constrained weights (sums, in, features) to the spline coefficients of the same edges."""
        signed = self._signed(weight.shape[-1])
        return self._linear(namespace(weight).where(signed, weight, abs(weight)), knots, degree)

    def _linear(self, steps: Array, knots: Array, degree: int) -> Array:
        """The linear part of `coefficients`: cumulative sums of `steps`, whose signs are already fixed.

        One sum turns steps into monotone coefficients. For a convex edge, a first sum gives increasing slopes
        and a second gives the coefficients.
        """
        xp, count = namespace(steps, knots), steps.shape[-1] - 1
        direction = np.array(self.monotone, steps.dtype)[:, None]

        def running(values: Array) -> Array:
            return xp.cumsum(xp.concatenate([xp.zeros_like(steps[..., :1]), values], -1), -1)

        if bend := CURVATURES[self.curvature]:
            ends = knots[:, np.clip(np.arange(1 - degree, count), 0, count - degree)]
            gaps = (ends[:, degree:] - ends[:, :-degree]) / (degree * (knots[:, -1:] - knots[:, :1]))
            slopes, side = running(steps[..., 2:count] * (4 * _RISE / count)), bend * direction
            # The first weight after the constant is the slope at the flatter end, or else the mean slope.
            anchor = xp.where(side > 0, 0, xp.where(side < 0, slopes[..., -1:], slopes.mean(-1)[..., None]))
            first = _RISE * xp.where(side < 0, -steps[..., 1:2], steps[..., 1:2])
            curve = running(bend * gaps * (first + slopes - anchor))
        else:
            curve = running(direction * steps[..., 1:count] * (_RISE / count))
        # Each curve is centred. Otherwise the sum of many edges that all rise from 0 would be far from 0.
        curve = steps[..., :1] + curve - curve.mean(-1)[..., None]
        # The base activation has a shape of its own, so its weight is 0.
        shaped = xp.concatenate([curve, xp.zeros_like(steps[..., :1])], -1)
        return shaped if bend else xp.where(direction == 0, steps, shaped)

    def nearest(self, target: np.ndarray, gram: np.ndarray, knots: np.ndarray, degree: int) -> np.ndarray:
        """Project spline coefficients `target` (sums, in, features) onto the constraint, on the host.

        It returns the weights w that minimise (c(w) - target)^T gram (c(w) - target), where c is
        `coefficients` and `gram` is (in, features - 1, features - 1). That is non-negative least squares
        (Lawson and Hanson 1974).
        """
        from scipy.optimize import nnls

        _, inputs, features = target.shape
        maps = self._linear(np.eye(features)[:, None].repeat(inputs, 1), knots, degree)[:-1, :, :-1]
        weight, roots = target.copy(), np.linalg.cholesky(gram).mT
        for index, signed in enumerate(self._signed(features)[:, :-1]):
            if self.shaped[index]:
                # A weight of either sign is written as the difference of two non-negative ones.
                parts = np.hstack([np.eye(features - 1), -np.eye(features - 1)[:, signed]])
                design = roots[index] @ maps[:, index].T @ parts
                for row in weight[:, index]:
                    row[:-1] = parts @ nnls(design, roots[index] @ row[:-1], maxiter=100 * features)[0]
        return weight
