"""Optax's L-BFGS on all rows at once, a stretch of steps to a compiled call."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkan._arrays import cast, to_host
from jaxkan._model.network import Network
from jaxkan._training.losses import Loss, Rows
from jaxkan._training.options import Options
from jaxkan._training.penalties import Penalty
from jaxkan._training.step import compiled, objective, weighted_loss


def _stretch(
    loss: Loss, network: Network, unit: jax.Array, rows: Rows, terms: list[Penalty], steps: int
) -> tuple[Any, Any]:
    optimizer = optax.lbfgs(memory_size=30)

    def value(params: Any) -> jax.Array:
        return objective(loss, None, network.with_params(params), unit, rows, terms)[0]

    def step(carry: Any) -> Any:
        params, state, best, lowest, stalled, count = carry
        current, grad = optax.value_and_grad_from_state(value)(params, state=state)
        updates, state = optimizer.update(grad, state, params, value=current, grad=grad, value_fn=value)
        # The line search can accept a step that raises the loss, and nothing in Optax ever stops.
        better = current < lowest
        best = jax.tree.map(lambda new, old: jnp.where(better, new, old), params, best)
        lowest, stalled = jnp.where(better, current, lowest), jnp.where(better, 0, stalled + 1)
        return optax.apply_updates(params, updates), state, best, lowest, stalled, count + 1

    params = network.params
    start = params, optimizer.init(params), params, jnp.array(jnp.inf, network.dtype), 0, -1
    end = jax.lax.while_loop(lambda carry: (carry[4] < 3) & (carry[5] < steps), step, start)
    return end[2], end[5]


class Lbfgs:
    """The same interface as `Levenberg`. Each stretch starts with an empty memory."""

    stretch, stretches = 100, 8

    def __init__(self, options: Options, unit: np.ndarray, dtype: Any) -> None:
        self._loss, self._unit, self._dtype = options.loss, unit.astype(dtype), dtype
        self.smoothness = options.smoothness or 0.0

    def loosened(self) -> None:
        """Its smoothness is the user's."""

    def measure(self, network: Network, rows: Rows) -> float:
        network, rows = cast((network, rows), self._dtype)
        return float(compiled(weighted_loss, 2)(self._loss, None, network, self._unit, rows))

    def advance(
        self, network: Network, rows: Rows, terms: list[Penalty], steps: int
    ) -> tuple[Network, float, float, int]:
        narrow, rows, terms = cast((network, rows, terms), self._dtype)
        params, count = compiled(_stretch, 1)(self._loss, narrow, self._unit, rows, terms, steps)
        network = network.with_params(to_host(params))
        loss = self.measure(network, rows)
        return network, loss, loss, int(count)
