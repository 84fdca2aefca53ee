"""jaxkan, with default settings and knots moved to the quantiles of the data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx

import jaxkan
from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import module_calls
from jaxkan._arrays import to_host
from jaxkan._model.modules import to_network


def build(
    task: Task, implementation: str = "auto", calls: Callable[[Any, Task], Calls] = module_calls
) -> Calls:
    model = jaxkan.KAN(
        list(task.widths), grid=task.grid, degree=3, rngs=nnx.Rngs(0), implementation=implementation
    )
    model = jaxkan.update_grid(model, task.x[:4096])
    # In NumPy the library uses none of the kernels that are timed. The tests compare that path with SciPy.
    in_numpy = to_host(to_network(model))
    return dataclasses.replace(calls(model, task), exact=lambda x: in_numpy.trace(x.astype(np.float64))[0])
