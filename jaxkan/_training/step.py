"""The compiled programs of training: one step, for one device or many and one model or many.

Every array here has a leading axis of members, the models that train side by side.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkan import _sharding
from jaxkan._arrays import usual_promotion
from jaxkan._kernels import plan as _plan
from jaxkan._model.forward import forward
from jaxkan._model.network import Network
from jaxkan._training.losses import Loss, Rows
from jaxkan._training.optimizers import Optimizer
from jaxkan._training.penalties import Penalty


class State(NamedTuple):
    network: Network
    moments: Any  # the optimiser's state
    unit: Any  # (out,): of the loss


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a program is compiled for, apart from shapes. A mesh splits the members, or one member's rows."""

    loss: Loss
    optimizer: Optimizer
    mesh: Mesh | None = None
    split_members: bool = False
    shard_parameters: bool = False

    @property
    def row_mesh(self) -> Mesh | None:
        return None if self.split_members else self.mesh

    def spec(self, array: Any) -> PartitionSpec:
        """Where an array of the state lives."""
        if self.split_members:
            return _sharding.SPLIT
        if self.mesh is not None and self.shard_parameters and array.ndim > 3:
            for axis in (1, 2):
                if array.shape[axis] % self.mesh.size == 0:
                    return PartitionSpec(*[None] * axis, _sharding.AXIS)
        return _sharding.WHOLE


@functools.cache
def compiled(function: Callable[..., Any], static: int) -> Any:
    """`function` under `jax.jit`, with its first `static` arguments static."""
    # XLA keeps to 256-bit vectors unless told otherwise, and the basis is all arithmetic.
    options = {"xla_cpu_prefer_vector_width": 512} if _plan.backend() == "cpu" else None
    return jax.jit(function, static_argnums=tuple(range(static)), compiler_options=options)


@usual_promotion()
def weighted_loss(loss: Loss, mesh: Mesh | None, network: Network, unit: jax.Array, rows: Rows) -> jax.Array:
    def per_row(whole: tuple[Network, jax.Array], rows: Rows) -> jax.Array:
        return rows.weight * loss.per_row(forward(whole[0], rows.x), rows.y, whole[1])

    return _sharding.over_rows(per_row, mesh)((network, unit), rows).sum()


def objective(
    loss: Loss, mesh: Mesh | None, network: Network, unit: jax.Array, rows: Rows, terms: list[Penalty]
) -> tuple[jax.Array, jax.Array]:
    """The loss with its penalties, and without."""
    value = weighted_loss(loss, mesh, network, unit, rows)
    penalty = sum(term(layer.live_weight) for term, layer in zip(terms, network.layers, strict=True))
    return value + penalty, value


def _each_member(plan: Plan, function: Callable[..., Any], members: Any, shared: Any) -> Any:
    def local(shared: Any, members: Any) -> Any:
        if len(jax.tree.leaves(members)[0]) == 1:
            result = function(*jax.tree.map(lambda a: a[0], members), *shared)
            return jax.tree.map(lambda a: a[None], result)
        if _plan.backend() == "cpu":
            # One after another, each stays in the cache. An accelerator wants them all at once.
            return jax.lax.map(lambda member: function(*member, *shared), members)
        return jax.vmap(lambda member: function(*member, *shared))(members)

    return _sharding.over_rows(local, plan.mesh if plan.split_members else None)(shared, members)


def _pin(plan: Plan, tree: Any) -> Any:
    if (mesh := plan.mesh) is None:
        return tree
    return jax.tree.map(
        lambda a: jax.lax.with_sharding_constraint(a, NamedSharding(mesh, plan.spec(a))), tree
    )


def initial_moments(plan: Plan, network: Network) -> Any:
    return _pin(plan, jax.vmap(plan.optimizer.init)(network.params))


@usual_promotion()
def train(
    plan: Plan, state: State, terms: list[Penalty], feed: Any, rates: jax.Array, count: jax.Array
) -> tuple[State, jax.Array]:
    """`count` steps on the batches of `feed`. Also returns each member's summed loss and summed weight."""

    def member(state: State, terms: list[Penalty], feed: Any, rates: jax.Array, count: jax.Array) -> Any:
        network, moments, unit = state

        def step(index: jax.Array, carry: Any) -> Any:
            params, moments, totals = carry
            rows = feed.batch(index, plan.row_mesh, network.dtype)

            def function(params: Any) -> tuple[jax.Array, jax.Array]:
                return objective(plan.loss, plan.row_mesh, network.with_params(params), unit, rows, terms)

            (value, loss), grad = jax.value_and_grad(function, has_aux=True)(params)
            updates, moments = plan.optimizer.update(
                grad, moments, params, rates[index], value=value, value_fn=lambda params: function(params)[0]
            )
            totals += jnp.stack([loss, rows.weight.sum()])
            return optax.apply_updates(params, updates), moments, totals

        start = network.params, moments, jnp.zeros(2, network.dtype)
        params, moments, totals = jax.lax.fori_loop(0, count, step, start)
        # No loss has seen the last step's parameters yet. This is NaN if any of them is not finite.
        return State(network.with_params(params), moments, unit), totals + 0 * optax.tree.sum(params)

    state, totals = _each_member(plan, member, (state, terms, feed), (rates, count))
    return _pin(plan, state), totals


def measure(plan: Plan, network: Network, unit: jax.Array, feed: Any) -> jax.Array:
    """Each member's weighted loss, summed over all batches of `feed`."""

    def member(network: Network, unit: jax.Array, feed: Any) -> jax.Array:
        loss = functools.partial(weighted_loss, plan.loss, plan.row_mesh, network, unit)
        return jax.lax.map(loss, Rows(*feed)).sum()

    return _each_member(plan, member, (network, unit, feed), ())
