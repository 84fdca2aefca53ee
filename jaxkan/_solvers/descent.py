"""Minibatch descent with an Optax optimiser, on one device or many and for one model or many.

Every array of these programs has a leading axis of members, the models that train side by side.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from jaxkan import _sharding
from jaxkan._arrays import usual_promotion
from jaxkan._model.network import Network
from jaxkan._problems.batches import Batches
from jaxkan._problems.feeds import Feed, Plan, losses, objective
from jaxkan._problems.losses import Rows
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import Measure
from jaxkan._programs import compiled
from jaxkan._solvers import optimizers
from jaxkan._solvers.solver import Guess, Report

# The arguments of `train` whose memory its results take over: the network and the moments.
DONATED = 1, 2


def _each_member(plan: Plan, function: Callable[..., Any], members: Any, shared: Any) -> Any:
    """Map `function(*member, *shared)` over the leading axis of the trees in `members`."""

    def local(shared: Any, members: Any) -> Any:
        def one(member: Any) -> Any:
            return function(*member, *shared)

        if len(jax.tree.leaves(members)[0]) == 1:
            return jax.tree.map(lambda a: a[None], one(jax.tree.map(lambda a: a[0], members)))
        # A CPU runs the members in turn, so that each stays in its cache. An accelerator runs them all at
        # once.
        in_turn = functools.partial(jax.lax.map, one)
        return jax.lax.platform_dependent(members, cpu=in_turn, default=jax.vmap(one))

    return _sharding.over_rows(local, plan.mesh if plan.split_members else None)(shared, members)


def _pin(plan: Plan, tree: _sharding.Tree) -> _sharding.Tree:
    """Constrain the tree's sharding to the plan's, so that a result is laid out as its argument was."""
    if (mesh := plan.mesh) is None:
        return tree
    return jax.tree.map(
        lambda a: jax.lax.with_sharding_constraint(a, NamedSharding(mesh, plan.spec(a))), tree
    )


def initial_moments(plan: Plan, network: Network) -> optax.OptState:
    """Each member's initial optimiser state."""
    return _pin(plan, jax.vmap(functools.partial(optimizers.init, plan.optimizer))(network.params))


@usual_promotion()
def train(
    plan: Plan,
    network: Network,
    moments: optax.OptState,
    unit: jax.Array,
    terms: list[Penalty],
    feed: Feed,
    rates: jax.Array,
) -> Any:
    """Take one step for each of `rates`, on the batches of `feed`.

    It returns the network, the optimiser's state, and four totals: the three sums of `losses`, and the number
    of steps that had any rows.

    The trip count is static, and padding steps are masked. With a traced count or a branch, a GPU would wait
    for the host at every step.
    """

    def member(
        network: Network,
        moments: optax.OptState,
        unit: jax.Array,
        terms: list[Penalty],
        feed: Feed,
        rates: jax.Array,
    ) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            params, moments, totals = carry
            data = plan, network, unit, feed.batch(index, plan), terms
            (value, sums), grad = jax.value_and_grad(objective, has_aux=True)(params, *data)
            extras = {"value": value, "value_fn": lambda params: objective(params, *data)[0]}
            updates, moments = optimizers.update(
                plan.optimizer, grad, moments, params, rates[index], **extras
            )
            moved = optax.apply_updates(params, updates), moments, totals + jnp.append(sums, 1)
            return optax.tree.where(sums[2] > 0, moved, carry)

        start = network.params, moments, jnp.zeros(4, network.dtype)
        params, moments, totals = jax.lax.fori_loop(0, len(rates), step, start)
        # No loss has been computed from the last step's parameters. Adding 0 times their sum makes the total
        # NaN if any of them is not finite.
        return network.with_params(params), moments, totals.at[0].add(0 * optax.tree.sum(params))

    return _pin(plan, _each_member(plan, member, (network, moments, unit, terms, feed), (rates,)))


def evaluate(plan: Plan, network: Network, unit: jax.Array, feed: Feed) -> jax.Array:
    """Each member's `losses`, summed over all batches of `feed`."""

    def member(network: Network, unit: jax.Array, feed: Feed) -> jax.Array:
        return jax.lax.map(functools.partial(losses, plan, network, unit), Rows(*feed)).sum(0)

    return _each_member(plan, member, (network, unit, feed), ())


def _resampled(array: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Resize an array of the optimiser's state to the shape of `like`, by nearest neighbours.

    Its shape changes with a new grid, and with the number of members that pad the mesh.
    """
    array = array[np.minimum(np.arange(like.shape[0]), len(array) - 1)]
    for axis, (have, want) in enumerate(zip(array.shape, like.shape, strict=True)):
        array = (
            array if have == want else array.take(np.linspace(0, have - 1, want).round().astype(int), axis)
        )
    return array


def _measures(sums: list[jax.Array]) -> list[Measure]:
    """Each member's mean losses, from the `losses` of several feeds."""
    totals = np.sum(_sharding.fetch(sums), axis=0, dtype=float)
    return [Measure(*(values[:2] / max(values[2], 1e-300)).tolist()) for values in totals]


class State(NamedTuple):
    step: int
    moments: optax.OptState  # the optimiser's state


@dataclasses.dataclass(frozen=True)
class Descent:
    """The `Solver` for minibatches: the built-in Adam, or the user's Optax transformation."""

    peak: float  # the built-in Adam's highest learning rate

    def init(self, problem: Batches, networks: Sequence[Network]) -> State:
        plan, network = problem.plan, problem.put(networks)
        if plan.optimizer is not None:
            return State(0, compiled(initial_moments, plan)(plan, network))
        # Adam starts from zeros, which need no program.
        like = compiled(initial_moments, plan).eval_shape(plan, network)
        return State(0, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like))

    def step(
        self, state: State, problem: Batches, guesses: Sequence[Guess], steps: int
    ) -> tuple[State, list[Report]]:
        plan, schedule, (now, moments) = problem.plan, problem.schedule, state
        network, terms = (
            problem.put([g.network for g in guesses]),
            problem.stack([g.penalties for g in guesses]),
        )
        # Moments are on the host at first and after resuming, and have to be resampled for a new grid.
        if now == schedule.stage_span(now)[0] or any(type(a) is np.ndarray for a in jax.tree.leaves(moments)):
            like = compiled(initial_moments, plan).eval_shape(plan, network)
            moments = problem.place(jax.tree.map(_resampled, _sharding.fetch(moments), like))
        run = compiled(train, plan, DONATED)
        sums: list[jax.Array] = []
        for feed, count in problem.feeds(now, now + steps):
            rates = optimizers.rates(self.peak, now + np.arange(schedule.capacity), schedule.total)
            *carried, totals = run(
                plan, network, moments, problem.unit, terms, feed, rates.astype(problem.dtype)
            )
            # Wait for the previous call only, so that the device stays busy while the next feed loads.
            jax.block_until_ready(sums[-1:])
            (network, moments), now, sums = carried, now + count, [*sums, totals]
        checks = [compiled(evaluate, plan)(plan, network, problem.unit, feed) for feed in problem.validation]
        held_out = _measures(checks) if checks else [None] * len(guesses)
        taken = np.sum(_sharding.fetch(sums), axis=0)[:, 3].astype(int).tolist()
        members = zip(problem.take(network), taken, _measures(sums), held_out, strict=False)
        return State(now, moments), [
            Report(one, None, n, loss, held, loss.loss) for one, n, loss, held in members
        ]
