"""A model and its data, made ready to train: scales and knots from the data, and further starts."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxkan import _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._fit.options import Options
from jaxkan._fit.sources import Data
from jaxkan._fit.tables import Table
from jaxkan._inference import activations
from jaxkan._model.initial import Origin, initial_weight, passes_on
from jaxkan._model.network import Layer, Network
from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.losses.base import Scales
from jaxkan._surgery.grids import center_and_size, finite_inputs, follow, knots_for, spread_rows


@dataclasses.dataclass(frozen=True)
class Member:
    """One model of a run, with its data. Restarts and `fit_many` train several members side by side."""

    given: Network  # as the user passed it
    origin: Origin
    start: Network  # on the host, ready to train
    data: Data
    sample: Rows  # the rows that set scales and knots
    validation: Table | None
    loss: Loss
    scales: Scales
    seed: int

    replace = dataclasses.replace

    @property
    def kind(self) -> tuple[object, ...]:
        """What members must have in common to share a program."""
        arrays, structure = jax.tree.flatten(self.start)
        data = type(self.data), getattr(self.data, "draw", None), self.sample.y.shape[1:]
        return structure, [array.shape for array in arrays], self.given.dtype, data, self.validation is None

    def losses(self, network: Network, rows: Rows) -> np.ndarray:
        """The network's loss on each of the rows."""
        outputs = activations(network, rows.x).outputs.astype(self.given.dtype)
        with np.errstate(all="ignore"):
            return np.asarray(self.loss.per_row(outputs, rows.y, self.scales.unit))

    def constant_losses(self, rows: Rows) -> np.ndarray:
        """The loss on each of the rows of the best model that ignores its inputs."""
        outputs = np.tile(self.scales.constant, (len(rows.x), 1)).astype(self.given.dtype)
        return self.loss.per_row(outputs, rows.y, self.scales.unit)

    def reported(self, network: Network, rows: Rows) -> float:
        return rows.weight @ self.loss.reported(
            activations(network, rows.x).outputs, rows.y, self.scales.unit
        )

    def first_loss(self) -> float:
        return float(self.losses(self.start, self.sample.pick(slice(256))).mean())

    def _in_new_units(self, network: Network) -> Network:
        """Rescale a fitted network to these rows, if their units seem to have changed since it was fitted.

        That is taken to be so if the network is hardly better than a constant, and halves a constant's loss
        with new input or output scales. Gradient steps would not bridge such a change.
        """
        rows, first = self.sample.pick(slice(None)), network.layers[0]
        constant = rows.weight @ self.constant_losses(rows)
        fitted = (first.scaling[1] != 1).any()
        if not fitted or constant <= 0 or rows.weight @ self.losses(network, rows) < 0.9 * constant:
            return network
        scaling = cast(_input_scaling(network.enter(rows.x).astype(np.float64)), network.dtype)
        options = [network.with_layer(0, first.replace(scaling=scaling))]
        if network.layers[-1].use_bias:
            scaling = cast(np.stack(self.scales[:2]), network.dtype)
            options += [one.replace(scaling=scaling) for one in (network, *options)]
        losses = np.nan_to_num([rows.weight @ self.losses(one, rows) for one in options], nan=np.inf)
        return options[losses.argmin()] if losses.min() < constant / 2 else network

    def prepared(self, network: Network, grid: int | None, options: Options) -> "Member":
        """The member with `network` as its start, on `grid` intervals.

        A new network gets its scales and knots from the data. A trained one keeps its function.
        """
        x, scaling = self.sample.x, np.stack(self.scales[:2])
        # Without a bias, a model is to give 0 where its splines do.
        scaling[0] *= network.layers[-1].use_bias
        network = network.replace(feature_names=None)
        if self.origin.new and (options.update_grids or not self.origin.own_knots):
            start = prepare(_at_initial_size(network) if self.origin.own_knots else network, x, scaling, grid)
        else:
            network = self._in_new_units(network) if options.update_grids else network
            start = follow(to_host(network), x, grid, options.update_grids)[0]
            if self.origin.new:
                scaling[1] /= np.maximum(np.sqrt((activations(start, x).outputs ** 2).mean(0)), 1)
                start = start.replace(scaling=to_host(cast(scaling, network.dtype)))
        finite_inputs(start, x[:1024])
        return self.replace(start=start)


def on_every_host(rows: Rows, mesh: Mesh | None) -> Rows:
    """The rows of all hosts."""
    if _sharding.host_count(mesh) == 1:
        return rows
    counts = _sharding.from_each_host(len(rows.x), mesh)
    real = np.arange(counts.max()) < counts[:, None]
    padded = (np.resize(array, (counts.max(), *array.shape[1:])) for array in rows)
    return Rows(*(_sharding.from_each_host(array, mesh)[real] for array in padded))


def sample_of(network: Network, data: Data, mesh: Mesh | None) -> Rows:
    """The rows that set scales and knots: the same on every host, and fewer for a wide network."""
    sample = on_every_host(data.sample(), mesh)
    most = min(max((1 << 19) // sum(layer.shape.inputs for layer in network.layers), 1024), 8192)
    index = spread_rows(len(sample.x), most, sample.x, sample.y)
    return Rows(*(array[index] for array in sample))


def _with_grid(layer: Layer, grid: int) -> Layer:
    """A new layer with its coefficients interpolated linearly to another grid.

    The knots are left as they are.
    """
    old, new = layer.shape.features - 1, grid + layer.shape.degree
    if old == new:
        return layer
    at = np.linspace(0, old - 1, new)[:, None]
    spline = layer.weight[..., :-1] @ np.maximum(1 - abs(at - np.arange(old)), 0).T
    return layer.replace(weight=np.concatenate([spline, layer.weight[..., -1:]], axis=-1))


def _at_initial_size(network: Network) -> Network:
    """Shrink a new network's splines to their usual initial size.

    `update_grid` keeps the function, so moving the knots far out along the tangents makes them large.
    """
    params = []
    for weight, *rest in network.params:
        size = abs(weight[..., :-1]).max((0, 2), keepdims=True) * weight.shape[1] ** 0.5
        splines = weight[..., :-1] / np.maximum(size / 3, 1)
        params.append((np.concatenate([splines, weight[..., -1:]], axis=-1), *rest))
    return network.with_params(params)


def redraw(network: Network, rng: np.random.Generator) -> Network:
    """A new network with other random weights."""
    params, depth = [], len(network.layers)
    for index, (weight, *rest) in enumerate(network.params):
        drawn = initial_weight(rng.standard_normal(weight.shape))
        params.append((passes_on(drawn, network.layers[index].products, index, depth), *rest))
    return cast(network.with_params(params), network.dtype)


def _input_scaling(nodes: np.ndarray) -> np.ndarray:
    """The centre and the gain (2, in) that standardise a layer's inputs (in, rows)."""
    center, size = center_and_size(nodes)
    # An outlier can drag the mean so far from the other values that float32 would round them together.
    low, middle, high = np.quantile(nodes, (0.1, 0.5, 0.9), axis=1)
    return np.stack([np.where((abs(center - middle) > high - low) & (high > low), middle, center), 1 / size])


def prepare(
    network: Network,
    x: np.ndarray,
    scaling: np.ndarray,
    grid: int | None,
    edit: Callable[[int, Layer, np.ndarray], Layer] | None = None,
) -> Network:
    """Initialise a new network from the rows `x`, on the host, with this output `scaling`.

    Layer by layer, it standardises the inputs and places the knots over them. `edit(index, layer, z)` may
    then change the layer, before its outputs are computed for the next.
    """
    dtype, network = network.dtype, to_host(network)
    nodes, layers = network.enter(x).astype(np.float64), []
    for index, layer in enumerate(network.layers):
        # Rounded now, so that a large offset is the same number in training and afterwards.
        layer = layer.replace(scaling=to_host(cast(_input_scaling(nodes), dtype)))
        z, layer = layer.standardize(nodes), _with_grid(layer, grid or layer.shape.grid)
        layer = layer.replace(knots=knots_for(index, z, grid or layer.shape.grid, layer.shape.degree))
        layers.append(edit(index, layer, z) if edit else layer)
        if index + 1 < len(network.layers):
            nodes = activations(Network.of(layers[-1:]), nodes.T).outputs.T
    return network.replace(layers=tuple(layers), scaling=to_host(cast(scaling, dtype)))
