"""Huber's loss (Huber 1964, "Robust estimation of a location parameter")."""

import numpy as np

from jaxkan._arrays import Array, namespace
from jaxkan._problems.losses.base import Rows, Scales
from jaxkan._problems.losses.squared import Squared


class Huber(Squared):
    """`r^2` for an error r of up to `reach`, and `2 reach |r| - reach^2` beyond.

    r is in units of the target's standard deviation, estimated from its quartiles. A useful model's errors
    are well under 1 in those units, so a reach of 0.5 leaves ordinary rows their full weight.
    """

    kind, reach = "huber", 0.5

    def errors(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return namespace(outputs, y).clip((outputs - y) / unit, -self.reach, self.reach)

    def _each(self, outputs: Array, y: Array, unit: Array) -> Array:
        near = self.errors(outputs, y, unit)
        return near * (2 * (outputs - y) / unit - near)

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return self._each(outputs, y, unit).mean(1)

    def reported(self, outputs: Array, y: Array, unit: Array) -> Array:
        return (self._each(outputs, y, unit) * unit**2).mean(1)

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        """Reweighted least squares: the parabola that touches the loss at r, and lies above it."""
        root, residual = super().gauss_newton(outputs, y, unit)
        share = np.sqrt(self.reach / np.maximum(abs(outputs - y) / unit, self.reach))
        return root * share[..., None], residual * share

    def scales(self, sample: Rows, outputs: int) -> Scales:
        y, quartiles = sample.y.astype(np.float64), (0.25, 0.5, 0.75)
        low, middle, high = np.quantile(y, quartiles, 0, weights=sample.weight, method="inverted_cdf")
        # The interquartile range of a normal distribution is 1.349 standard deviations.
        size = (high - low) / 1.349
        # Where most targets have one value, as rainfall has 0, the others' median distance from it is taken.
        for n in np.flatnonzero(size == 0):
            others = abs(y[:, n] - middle[n])[y[:, n] != middle[n]]
            size[n] = np.median(others) if len(others) else abs(middle[n]) or 1
        return Scales(middle, size, size, middle)
