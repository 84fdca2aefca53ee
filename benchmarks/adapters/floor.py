"""The matmuls of a dense cubic KAN and nothing else.

A layer contracts grid + 3 splines and one base function per input, so each weight matrix has
in * (grid + 4) rows. The first layer's features are made beforehand. Later layers repeat or pad their
input, which stands in for a basis that costs no arithmetic.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import function_calls


def _batch_first(weights: list[jax.Array], features: jax.Array, _: jax.Array) -> jax.Array:
    hidden = features @ weights[0]
    for weight in weights[1:]:
        hidden = jnp.tile(hidden, (1, len(weight) // hidden.shape[1])) @ weight
    return hidden


def _batch_last(weights: list[jax.Array], features: jax.Array, _: jax.Array) -> jax.Array:
    hidden = weights[0].T @ features
    for weight in weights[1:]:
        hidden = weight.T @ jnp.pad(hidden, ((0, len(weight) - len(hidden)), (0, 0)))
    return hidden.T


def build(task: Task) -> Calls:
    per_input = task.grid + 4
    rng = np.random.default_rng(0)
    weights = [
        rng.standard_normal((n_in * per_input, n_out), np.float32) / (n_in * per_input) ** 0.5
        for n_in, n_out in itertools.pairwise(task.widths)
    ]
    # The faster layout: XLA vectorises the trailing axis, which in a narrow network is too short.
    if max(task.widths[1:]) >= 16:
        return function_calls(_batch_first, weights, np.tile(task.x, (1, per_input)), task)
    return function_calls(_batch_last, weights, np.tile(task.x.T, (per_input, 1)), task)
