"""The multiply-adds of a network's wide layers, at the rate of one large matmul. It is no model.

A dense cubic layer multiplies grid + 4 features of each input. The gradient does so again for the weights,
and in every layer but the first for the inputs. Narrow layers and the basis count as free.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.adapters import Calls, Task
from benchmarks.shapes import WIDE

# Large enough for a matmul to reach its best rate, while the square operand stays in the cache.
_SIDE = 512


def multiply_adds(task: Task, gradient: bool) -> int:
    edges = (
        n_in * n_out * (2 + (index > 0) if gradient else 1)
        for index, (n_in, n_out) in enumerate(itertools.pairwise(task.widths))
        if min(n_in, n_out) >= WIDE
    )
    return sum(edges) * (task.grid + 4) * len(task.x)


def _matmul(count: int, task: Task) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal((rows, _SIDE), np.float32) for rows in (max(count // _SIDE**2, 1), _SIDE)]
    left, right = jax.device_put(operands, jax.devices(task.device)[0])
    return lambda: jnp.matmul(left, right).block_until_ready()


def build(task: Task) -> Calls:
    gradient = _matmul(multiply_adds(task, gradient=True), task)
    return Calls(_matmul(multiply_adds(task, gradient=False), task), gradient, gradient, is_model=False)
