"""The compiled side of minibatch training: the three kinds of feed, and the loss on one batch.

A feed holds the batches of many steps, so that one compiled call can take them all.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkan import _sharding
from jaxkan._arrays import Array, usual_promotion
from jaxkan._model.forward import forward
from jaxkan._model.network import Network, Params
from jaxkan._problems.losses import Loss, Rows
from jaxkan._problems.penalties import Penalty
from jaxkan._programs import Traced


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static argument of a training program: all that it is compiled for, apart from array shapes.

    The mesh splits the members if `split_members`, and otherwise the rows of each batch.
    """

    loss: Loss
    mesh: Mesh | None = None
    split_members: bool = False
    shard_parameters: bool = False
    draw: Traced | None = None  # (arguments, key) to (x, y)
    optimizer: Traced | None = None  # None is the built-in Adam

    @property
    def row_mesh(self) -> Mesh | None:
        return None if self.split_members else self.mesh

    def axis(self, shape: tuple[int, ...]) -> int | None:
        """The axis along which a parameter of this shape is sharded, or None if it is replicated.

        Only a layer's weights are sharded, along the first of its two widths that the devices divide.
        """
        if self.row_mesh is None or not self.shard_parameters or len(shape) < 3:
            return None
        return next((axis for axis in (0, 1) if shape[axis] % self.row_mesh.size == 0), None)

    def spec(self, array: Array) -> PartitionSpec:
        """The partition of an array whose first axis runs over the members."""
        axis = self.axis(array.shape[1:])
        return _sharding.along(0 if self.split_members else None if axis is None else axis + 1)


class Slices(NamedTuple):
    """A feed that holds the batches' values, as (steps, rows, ...).

    In every kind of feed, a step whose weights are all 0 is padding, and is skipped.
    """

    x: Array
    y: Array
    weight: Array

    def batch(self, step: jax.Array, plan: Plan) -> Rows:
        return Rows(self.x[step], self.y[step], self.weight[step])


class Lookups(NamedTuple):
    """A feed of row numbers (steps, rows) into a table x, y that stays on an accelerator."""

    x: Array
    y: Array
    rows: Array
    weight: Array

    def batch(self, step: jax.Array, plan: Plan) -> Rows:
        return Rows(self.x[self.rows[step]], self.y[self.rows[step]], self.weight[step])


def drawn(draw: Traced, arguments: list[Array], key: jax.Array) -> Any:
    """The batch (x, y) that the user's function gives for the key with this data."""
    return draw.value(arguments, jax.random.wrap_key_data(key, impl="threefry2x32"))


class Draws(NamedTuple):
    """A feed that is generated on the device, by the user's function of a random key."""

    arguments: list[Array]  # the arrays that the plan's `draw` takes
    keys: Array  # (steps, 2): the data of each step's key
    weight: Array  # (steps,): 1, or 0 for padding

    def batch(self, step: jax.Array, plan: Plan) -> Rows:
        assert plan.draw is not None
        x, y = drawn(plan.draw, self.arguments, self.keys[step])
        y = y if jnp.issubdtype(y.dtype, jnp.integer) else y.astype(self.weight.dtype)
        weight = jnp.full(len(x), self.weight[step] / len(x))
        rows = Rows(x.reshape(len(x), -1), y[:, None] if y.ndim == 1 else y, weight)
        if (mesh := plan.row_mesh) is None:
            return rows
        if spare := -len(x) % mesh.size:
            x, y = (jnp.pad(a, [(0, spare)] + [(0, 0)] * (a.ndim - 1), "wrap") for a in rows[:2])
            rows = Rows(x, y, jnp.pad(rows.weight, (0, spare)))
        return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, _sharding.SPLIT))


Feed = Slices | Lookups | Draws


class Source(Protocol):
    """Where one member's batches come from."""

    def feed(self, first: int, count: int, capacity: int) -> tuple[Feed, int]:
        """A feed of up to `count` steps from step `first` on, and how many it has.

        The feed is padded to `capacity` steps, and has a leading member axis of length 1.
        """


def _after(value: jax.Array, earlier: jax.Array) -> jax.Array:
    """`value`, with a false dependence on `earlier` that makes XLA compute that first.

    Without it, XLA would all-gather the weights of every layer at the start, and hold them all at once.
    """
    return value + 0 * earlier.ravel()[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gathered(axis: int, single: Network, x: jax.Array) -> jax.Array:
    """Run the one-layer network `single`, whose weight is sharded along `axis`, after all-gathering it.

    This is fully sharded data parallelism (Rajbhandari et al. 2020, "ZeRO", stage 3).
    """
    return forward(_whole(axis, single, x), x)


def _whole(axis: int, single: Network, earlier: jax.Array) -> Network:
    (layer,) = single.layers
    weight = jax.lax.all_gather(_after(layer.weight, earlier), _sharding.AXIS, axis=axis, tiled=True)
    return single.with_layer(0, layer.replace(weight=weight))


def _gather_again(axis: int, given: tuple[Network, jax.Array], slope: jax.Array) -> tuple[Network, jax.Array]:
    """The backward pass of `_gathered`: all-gather the weight again, and reduce-scatter its gradient."""
    single, x = given
    by_network, by_x = jax.vjp(forward, _whole(axis, single, slope), _after(x, slope))[1](slope)
    (layer,) = by_network.layers
    part = jax.lax.psum_scatter(layer.weight, _sharding.AXIS, scatter_dimension=axis, tiled=True)
    return by_network.with_layer(0, layer.replace(weight=part)), _after(by_x, part)


_gathered.defvjp(lambda axis, single, x: (_gathered(axis, single, x), (single, x)), _gather_again)


@usual_promotion()
def losses(plan: Plan, network: Network, unit: jax.Array, rows: Rows) -> jax.Array:
    """Three weighted sums over one member's batch: of the training loss, of the reported loss, and of 1."""
    axes = [plan.axis(layer.weight.shape) for layer in network.layers]

    def outputs(network: Network, x: jax.Array) -> jax.Array:
        if not plan.shard_parameters:
            return forward(network, x)
        x = network.enter(x).T
        for layer, axis in zip(network.layers, axes, strict=True):
            nodes = len(layer.bias) - sum(layer.products) + len(layer.products)
            single = Network((layer,), jnp.outer(jnp.arange(2), jnp.ones(nodes, network.dtype)))
            x = forward(single, x) if axis is None else _gathered(axis, single, x)
        return network.leave(x.T)

    def local(whole: tuple[Network, jax.Array], rows: Rows) -> jax.Array:
        arguments = outputs(whole[0], rows.x), rows.y, whole[1]
        values = plan.loss.per_row(*arguments), jax.lax.stop_gradient(plan.loss.reported(*arguments)), 1
        return jnp.stack([(rows.weight * value).sum() for value in values])[None]

    specs = jax.tree.map(lambda array: _sharding.along(plan.axis(array.shape)), (network, unit))
    return _sharding.over_rows(local, plan.row_mesh, specs)((network, unit), rows).sum(0)


def objective(
    params: Params, plan: Plan, network: Network, unit: jax.Array, rows: Rows, terms: list[Penalty]
) -> tuple[jax.Array, jax.Array]:
    """The loss with its penalties, and the sums from `losses`."""
    sums = losses(plan, network := network.with_params(params), unit, rows)
    pairs = zip(terms, network.layers, strict=True)
    return sums[0] + sum(term(layer.live_weight) for term, layer in pairs), sums
