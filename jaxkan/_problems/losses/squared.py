"""The mean squared error."""

import numpy as np

from jaxkan._arrays import Array
from jaxkan._problems.losses.base import Loss, Rows, Scales
from jaxkan._surgery.grids import center_and_size


class Squared(Loss):
    kind, regression = "mse", True

    def errors(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return (outputs - y) / unit

    def per_row(self, outputs: Array, y: Array, unit: Array = 1) -> Array:
        return (self.errors(outputs, y, unit) ** 2).mean(1)

    def gauss_newton(self, outputs: Array, y: Array, unit: Array = 1) -> tuple[Array, Array]:
        size = (2 / y.shape[1]) ** 0.5 / unit * np.ones_like(outputs)
        return size[..., None] * np.eye(y.shape[1]), size * (outputs - y)

    def scales(self, sample: Rows, outputs: int) -> Scales:
        y = sample.y.astype(np.float64)
        center, size = center_and_size(y.T)
        return Scales(center, size, size, np.average(y, 0, sample.weight))
