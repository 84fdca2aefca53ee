"""The two strategies by which `solve` refines its grids, and the network that they start from."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import cast, to_host
from jaxkan._equations import knots
from jaxkan._equations.problem import SobolevWeights
from jaxkan._model.network import Network
from jaxkan._surgery.grids import center_and_size

# A residual's error falls as (interval)^(degree + 1 - order of the equation), so the highest degree is used.
DEGREE = 5
# At that degree a smooth curve is then exact to rounding.
_FINEST_GRID = 256
# A model that starts beyond a plan's budget may still grow by this factor, which is two refinements,
# but not past this size, where one factorisation takes about a second.
_GROWTH, _MOST_PARAMETERS = 2.5, 6000

Grids = tuple[int, ...]


class Plan(NamedTuple):
    """A strategy in which one layer holds the solution's detail on ever finer knots.

    The other layers are kept smooth.
    """

    layer: int  # the index of the detailed layer
    detailed: SobolevWeights  # for that layer
    smooth: SobolevWeights  # for the others
    grids: tuple[float, float]  # the first grid of the detailed layer, and that of the others
    growth: tuple[float, float]  # the factors by which those grow at each refinement
    patience: float  # a grid is kept while a round lowers the loss by this factor
    budget: int  # the parameters to which a small model may grow
    prior: float  # the smoothness penalty's share of the loss
    fronts: bool  # whether knots shift and gather at fronts, which needs the penalties of `gaps`

    def sobolev_weights(self, network: Network) -> list[SobolevWeights]:
        depth = len(network.layers)
        return [self.detailed if n == self.layer % depth else self.smooth for n in range(depth)]

    def stages(self, network: Network) -> list[Grids]:
        """Each layer's grid at each stage of refinement, up to the plan's budget of parameters."""
        depth, stages = len(network.layers), list[Grids]()
        for stage in itertools.count():
            fine, coarse = (round(a * b**stage) for a, b in zip(self.grids, self.growth, strict=True))
            grids = tuple(fine if n == self.layer % depth else coarse for n in range(depth))
            most = (
                max(self.budget, min(_GROWTH * size(network, stages[0]), _MOST_PARAMETERS))
                if stages
                else np.inf
            )
            if fine > _FINEST_GRID or size(network, grids) > most:
                break
            stages.append(grids)
        return stages


# For smooth solutions: a sum of ridge functions, u = sum of f(a . x), with a nearly linear first layer. The
# loss is then nearly quadratic in the parameters, and falls by orders of magnitude within a few steps. If
# steps may bend the first layer freely, they fold it and end in poor minima. A grid is left as soon as a
# round gains less than tenfold, and the penalty only settles what the points leave open.
# The weights of both plans were tuned in powers of ten, on the Poisson, Helmholtz and Burgers equations.
RIDGES = Plan(
    layer=-1,
    detailed=SobolevWeights(step=(1,), prior=(0, 1e-3, 1e-5, 1e-7)),
    smooth=SobolevWeights(step=(1, 0, 0.1, 1e-3), prior=(0, 0, 0.1, 1e-3)),
    grids=(16, 8),
    growth=(2, 1.25),
    patience=10,
    budget=2048,
    prior=2e-4,
    fronts=False,
)
# For fronts and thin layers: the detail is in the first layer, whose knots gather at the front. Knots in a
# later layer resolve it less well, since hidden values crowd on both of its sides. A front forms and moves
# slowly, so grids grow in small steps and are kept while they gain at all. The later layers' grids start
# coarser and grow faster, since an interval there adds fewer parameters.
FRONTS = Plan(
    layer=0,
    detailed=SobolevWeights(step=(1, 0, 1e-4), prior=(0, 0, 1e-3, 1e-5)),
    smooth=SobolevWeights(step=(1, 0, 1, 1e-2), prior=(0, 0, 1, 1e-2)),
    grids=(24, 6),
    growth=(2**0.5, 1.6),
    patience=1.4,
    budget=1024,
    prior=2e-2,
    fronts=True,
)


def size(network: Network, grids: Grids) -> int:
    """The network's number of parameters on these grids."""
    pairs = zip(network.layers, grids, strict=True)
    return network.size + sum(
        int(a.splines.sum()) * (grid + DEGREE + 1 - a.shape.features) for a, grid in pairs
    )


def _directions(count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
    """Unit vectors (count, dimension) whose lines are spread evenly, by k-means on the sphere."""
    cloud = rng.standard_normal((256 * count, dimension))
    found = cloud[:count]
    for _ in range(40):
        found = found / np.linalg.norm(found, axis=1, keepdims=True)
        cosines = cloud @ found.T
        found = found + (np.sign(cosines) * (abs(cosines) == abs(cosines).max(1, keepdims=True))).T @ cloud
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def straight(network: Network, points: np.ndarray, grids: Grids, draw: int = 0) -> Network:
    """A new network, scaled to the points, whose edges are lines and whose outputs are nearly constant.

    The lines' directions are seeded by the network's own random weights, so the model's seed is the only one.
    Each value of `draw` gives other directions.
    """
    dtype, network = network.dtype, to_host(network)
    rng = np.random.default_rng(network.layers[0].weight.ravel()[:64].view(np.uint64) + np.uint64(draw))
    nodes, layers = network.enter(points), []
    for index, (layer, grid) in enumerate(zip(network.layers, grids, strict=True)):
        center, spread = center_and_size(nodes)
        # Rounded now, so that a large offset is the same number in training and afterwards.
        layer = layer.replace(scaling=to_host(cast(np.stack([center, 1 / spread]), dtype)))
        z = layer.standardize(nodes)
        even = knots.even(z, max(min(grid, supported(index, z)), 1))
        slopes = _directions(layer.shape.outputs, layer.shape.inputs, rng)
        if index + 1 == len(grids) and not layer.products:
            slopes *= 0.01  # Not 0, which is a stationary point of many nonlinear problems.
        weight = np.pad(slopes[..., None] * knots.lines(even, DEGREE), ((0, 0), (0, 0), (0, 1)))
        settings = dataclasses.replace(layer.settings, degree=DEGREE)
        layers.append(layer := layer.replace(weight=weight, knots=even, settings=settings))
        nodes = layer.nodes(layer.sums(z))
    return network.replace(layers=tuple(layers))


def supported(index: int, z: np.ndarray) -> int:
    """The finest grid whose coefficients the inputs z of layer number `index` can determine.

    The first layer gets half as many intervals. A domain's boundaries run along its knots, and one
    undetermined coefficient there could detach a boundary from the interior.
    """
    return knots.finest_grid(z) // (1 if index else 2)
