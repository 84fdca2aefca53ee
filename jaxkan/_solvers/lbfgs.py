"""Optax's L-BFGS (Liu and Nocedal 1989) on all rows at once. One compiled call takes a round of steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkan._arrays import Array, cast, to_host
from jaxkan._inference import activations
from jaxkan._model.network import Network, Params
from jaxkan._problems.feeds import Plan, objective
from jaxkan._problems.supervised import Supervised
from jaxkan._programs import compiled
from jaxkan._solvers.solver import Guess, Report, Request

# When held-out rows choose the smoothness, round k uses _FIRST_SMOOTHNESS * _FALL^k / rows. The curves are
# then almost lines in the first round, and almost unpenalised in the last of eight.
_FIRST_SMOOTHNESS, _FALL = 300, 0.1


class _Carry(NamedTuple):
    params: Params
    memory: optax.OptState
    best: Params  # those with the lowest value so far
    lowest: Array
    stalled: Array  # steps since the lowest value
    count: Array


def _descend(plan: Plan, steps: int, network: Network, *data: Any) -> tuple[Params, jax.Array]:
    """Take up to `steps` steps, and return the best parameters and the number of steps taken.

    It stops after three steps without a gain. `data` holds the last arguments of `objective`.
    """
    optimizer = optax.lbfgs(memory_size=30)

    def value(params: Params) -> jax.Array:
        return objective(params, plan, network, *data)[0]

    def step(carry: _Carry) -> _Carry:
        params, memory, best, lowest, stalled, count = carry
        current, grad = optax.value_and_grad_from_state(value)(params, state=memory)
        updates, memory = optimizer.update(grad, memory, params, value=current, grad=grad, value_fn=value)
        # Optax's line search can accept a step that raises the loss, so the best parameters are kept apart.
        kept = optax.tree.where(current < lowest, (params, current, 0), (best, lowest, stalled + 1))
        return _Carry(optax.apply_updates(params, updates), memory, kept[0], kept[1], kept[2], count + 1)

    params = network.params
    start = _Carry(params, optimizer.init(params), params, jnp.array(jnp.inf, network.dtype), 0, -1)
    end = jax.lax.while_loop(lambda carry: (carry.stalled < 3) & (carry.count < steps), step, start)
    return end.best, end.count


class State(NamedTuple):
    smoothness: float


@dataclasses.dataclass(frozen=True)
class Lbfgs:
    """L-BFGS as a `FullBatchSolver`. A round starts with an empty memory, since its objective is new."""

    dtype: np.dtype
    smoothness: float = 0.0
    falling: bool = False
    round_steps: int = 100

    most_parameters: ClassVar[float] = math.inf
    most_steps: ClassVar[int] = 800
    second_order: ClassVar[bool] = False

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request.dtype, request.smoothness or 0.0, request.falling)

    def init(self, problem: Supervised, networks: Sequence[Network]) -> State:
        return State(_FIRST_SMOOTHNESS / len(problem.rows.x) if self.falling else self.smoothness)

    def loosened(self, state: State) -> State | None:
        """The state with no smoothness.

        A strong penalty in the first round can flatten fine detail for good.
        """
        return State(0.0) if self.falling and state.smoothness else None

    def step(
        self, state: State, problem: Supervised, guesses: Sequence[Guess], steps: int
    ) -> tuple[State, list[Report]]:
        ((network, extras, terms),), plan = guesses, Plan(problem.loss)
        arguments = cast((network, problem.unit, problem.rows, terms), self.dtype)
        params, count = compiled(_descend, plan)(plan, steps, *arguments)
        network = network.with_params(to_host(params))
        measure = problem.measure(network, activations(network, arguments[2].x).outputs, problem.rows)
        state = State(state.smoothness * _FALL) if self.falling else state
        return state, [Report(network, extras, int(count), measure, problem.validate(network), measure.loss)]
