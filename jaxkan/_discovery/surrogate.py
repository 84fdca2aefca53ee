"""A KAN that stands in for the data, so that it can be asked about points where nothing was measured."""

import dataclasses
import math

import numpy as np
from flax import nnx

from jaxkan._arrays import to_host
from jaxkan._expressions.refit import Sample
from jaxkan._fit.fit import fit
from jaxkan._model.modules import KAN, to_network
from jaxkan._model.network import Network

# Enough rows to pin down a few hundred weights under noise, and few enough for a fit in half a second.
_ROWS, _STEPS = 2000, 25
# The most edges into the hidden layer, since a step takes time as the square of their number.
_EDGES = 60


@dataclasses.dataclass(frozen=True)
class Surrogate:
    """`y = network(x)`, or on logarithmic axes `arcsinh(y / knee) = network(log x)`.

    Logarithms turn products into the sums that a KAN is made of. The arcsinh is a logarithm for targets
    well above `knee`, and stays defined where they cross zero.
    """

    network: Network
    logged: np.ndarray  # for each column, whether the network takes its logarithm
    center: np.ndarray
    spread: np.ndarray
    knee: float | None
    offset: float
    size: float
    loss: float = math.inf  # on rows that it was not fitted to
    gain: float = 0.0  # the share of those rows' weighted squares that it explains

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The values (n,) on columns (in_features, n)."""
        inputs = (_axes(x, self.logged) - self.center) / self.spread
        value = self.offset + self.size * self.network.trace(inputs.T)[0][:, 0]
        return value if self.knee is None else self.knee * np.sinh(np.clip(value, -100, 100))

    def slopes(self, x: np.ndarray) -> np.ndarray:
        """The derivatives (in_features, n). They are differenced over a short span, which evens out noise."""
        steps = 0.05 * self.spread * np.where(self.logged[:, None], x, 1)
        moves = np.eye(len(x))[..., None] * steps
        return np.array([self(x + move) - self(x - move) for move in moves]) / (2 * steps)


def _axes(x: np.ndarray, logged: np.ndarray) -> np.ndarray:
    return np.where(logged[:, None], np.log(np.where(logged[:, None], x, 1)), x)


def _fitted(sample: Sample, hidden: list[int], knee: float | None, guide: np.ndarray, seed: int) -> Surrogate:
    """One network. `guide` is a first estimate of y, by which the weights follow y into the arcsinh."""
    logged = (sample.x.min(1) > 0) & (knee is not None)
    x, y, weight = _axes(sample.x, logged), sample.y, sample.weight
    if knee is not None:
        y, weight = np.arcsinh(y / knee), weight * np.hypot(guide, knee)
        weight = np.minimum(weight, 3 * np.median(weight))
    center, spread = x.mean(1, keepdims=True), x.std(1, keepdims=True)
    spread = np.where(spread > 0, spread, 1)
    offset, size = float(y.mean()), float(y.std()) or 1.0
    model = KAN([len(x), *hidden, 1], grid=5 if hidden or len(x) > 12 else 12, rngs=nnx.Rngs(seed))
    result = fit(
        model,
        ((x - center) / spread).T,
        (y - offset) / size,
        sample_weight=(weight / weight.max()) ** 2,
        optimizer="lm",
        steps=_STEPS,
        restarts=1,
        seed=seed,
        progress=False,
    )
    return Surrogate(to_host(to_network(result.model)), logged, center, spread, knee, offset, size)


@np.errstate(all="ignore")
def fit_surrogate(sample: Sample, seed: int, *, logarithmic: bool = True) -> Surrogate:
    """The best on held-out rows of an additive KAN and one with a hidden layer, on either kind of axes."""
    rows = min(len(sample.y) * 4 // 5, _ROWS)
    train, test = sample.pick(slice(rows)), sample.pick(slice(rows, rows + _ROWS))
    sizes = abs(train.y[train.y != 0])
    knees: list[float | None] = [None]
    if logarithmic and len(sizes):
        crosses = train.y.min() < 0 < train.y.max()
        knees.append(float(2 * np.quantile(sizes, 0.25) if crosses else sizes.min() / 10))
    found: list[Surrogate] = []
    # A function of d columns needs about d hidden nodes to show each pair's interaction.
    width = min(len(sample.x) + 1, 6, _EDGES // len(sample.x))
    for hidden in [[], [width]] if len(sample.x) > 1 and width else [[]]:
        for knee in knees:
            guide = min(found, key=lambda s: s.loss)(train.x) if found else train.y
            one = _fitted(train, hidden, knee, guide, seed)
            loss = float(np.mean((test.weight * (one(test.x) - test.y)) ** 2))
            gain = 1 - loss / float(np.mean((test.weight * test.y) ** 2) + 1e-300)
            found.append(dataclasses.replace(one, loss=loss if math.isfinite(loss) else math.inf, gain=gain))
    return min(found, key=lambda s: s.loss)
