"""One edge as SciPy's B-spline data."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.functions import BASES
from jaxkan._model.modules import KAN, KANLayer, to_network

if TYPE_CHECKING:
    from scipy.interpolate import BSpline


class EdgeSpline(NamedTuple):
    """An edge as `scipy.interpolate.BSpline(t, c, k)(x) + base_weight * base((x - center) * gain)`.

    x is the value of the edge's input node, which in layer 0 is the raw column. Calling it gives the
    whole edge, with the tangent lines outside the knots.
    """

    t: np.ndarray
    c: np.ndarray
    k: int
    base: str
    base_weight: float
    center: float
    gain: float

    @property
    def spline(self) -> "BSpline":
        """The `scipy.interpolate.BSpline`."""
        from scipy.interpolate import BSpline

        return BSpline(self.t, self.c, self.k)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x, np.float64)
        inside = np.clip(x, self.t[0], self.t[-1])
        spline = self.spline(inside) + (x - inside) * self.spline(inside, nu=1)
        return spline + self.base_weight * BASES[self.base]((x - self.center) * self.gain)


def to_bspline(model: KAN | KANLayer, edge: tuple[int, int, int]) -> EdgeSpline:
    """The edge (layer, input, output) as data for `scipy.interpolate.BSpline`.

    In the last layer it is in the output's units, unless it feeds a product node.
    """
    network = to_network(model)
    index, i, o = _checks.edge(network, edge)
    layer = to_host(network.layers[index])
    if any(term[:2] == (i, o) for term in layer.terms):
        raise ValueError(f"Edge {edge} is fixed to a function, so it is no spline: call free_edge first.")
    is_output = index == len(network.layers) - 1 and o < layer.shape.outputs - sum(layer.products)
    weight = layer.live_weight[o, i] * (float(network.scaling[1, o]) if is_output else 1)
    (center, gain), degree = layer.scaling[:, i].tolist(), layer.shape.degree
    knots = np.pad(center + layer.knots[i] / gain, degree, mode="edge")
    return EdgeSpline(knots, weight[:-1], degree, layer.settings.base, float(weight[-1]), center, gain)
