"""The timed calls of any JAX model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.adapters import LEARNING_RATE, Calls, Task

Apply = Callable[[Any, Any, jax.Array], jax.Array]
OPTIMIZER = optax.adam(LEARNING_RATE)


def module_calls(model: Any, task: Task) -> Calls:
    """Time plain `model(x)` of an NNX module under `jax.jit`, with its knots as run-time values."""
    return function_calls(*as_function(model), task)


def nnx_calls(model: Any, task: Task) -> Calls:
    """Time an NNX module under `nnx.jit`, which walks the module in Python on every call."""
    device = jax.devices(task.device)[0]
    model, x, y = jax.device_put((model, task.x, task.y), device)
    optimizer = jax.device_put(nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), device)
    value_and_grad = nnx.value_and_grad(lambda model, x, y: jnp.mean((model(x) - y) ** 2))

    @nnx.jit
    def update(model: Any, optimizer: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        loss, gradient = value_and_grad(model, x, y)
        optimizer.update(model, gradient)
        return loss

    forward, gradient = nnx.jit(lambda model, x: model(x)), nnx.jit(value_and_grad)
    return Calls(
        forward=lambda: forward(model, x).block_until_ready(),
        gradient=lambda: jax.block_until_ready(gradient(model, x, y)),
        step=lambda: update(model, optimizer, x, y).block_until_ready(),
        device_name=device.device_kind if task.device == "gpu" else "",
    )


def as_function(model: Any) -> tuple[Apply, Any, Any]:
    """An NNX module as `apply(params, rest, x)`, with its parameters and its other state."""
    graph, *states = nnx.split(model, nnx.Param, ...)
    params, rest = states
    trees: Any = jax.tree.structure(params), jax.tree.structure(rest)

    def apply(params: Any, rest: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, trees[0].unflatten(params), trees[1].unflatten(rest))(x)

    # Flat lists, because walking an NNX state in Python costs as much as a small network.
    return apply, jax.tree.leaves(params), jax.tree.leaves(rest)


def training_functions(apply: Apply) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`gradient(params, rest, x, y)` of the mean squared error, and Adam's `update(params, moments, ...)`."""

    def loss(params: Any, rest: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((apply(params, rest, x) - y) ** 2)

    def update(params: Any, moments: Any, *data: Any) -> tuple[Any, Any]:
        updates, moments = OPTIMIZER.update(jax.grad(loss)(params, *data), moments)
        return optax.apply_updates(params, updates), moments

    return jax.value_and_grad(loss), update


def function_calls(apply: Apply, params: Any, rest: Any, task: Task) -> Calls:
    """Time `apply(params, rest, x)`, where only `params` is trained."""
    device = jax.devices(task.device)[0]
    params, rest, x, y = jax.device_put((params, rest, task.x, task.y), device)
    value_and_grad, update = training_functions(apply)
    forward, gradient = jax.jit(apply), jax.jit(value_and_grad)
    update_in_place = jax.jit(update, donate_argnums=(0, 1))
    moments = jax.device_put(jax.jit(OPTIMIZER.init)(params), device)

    def step() -> None:
        nonlocal params, moments
        params, moments = jax.block_until_ready(update_in_place(params, moments, rest, x, y))

    def device_peak() -> int:
        # The device's own counter cannot be reset between shapes, but XLA plans every buffer ahead.
        plan: Any = update_in_place.lower(params, moments, rest, x, y).compile().memory_analysis()
        held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return held + plan.temp_size_in_bytes

    def exact(rows: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            arguments = jax.tree.map(
                lambda a: a.astype(float) if a.dtype == "f4" else a, (params, rest, rows)
            )
            return np.asarray(forward(*arguments))

    gpu = task.device == "gpu"
    return Calls(
        forward=lambda: forward(params, rest, x).block_until_ready(),
        gradient=lambda: jax.block_until_ready(gradient(params, rest, x, y)),
        step=step,
        device_name=device.device_kind if gpu else "",
        device_peak=device_peak if gpu else None,
        exact=exact,
    )
