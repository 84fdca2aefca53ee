"""jaxkan, with default settings and knots moved to the quantiles of the data."""

from flax import nnx

import jaxkan
from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import module_calls


def build(task: Task, implementation: str = "auto") -> Calls:
    model = jaxkan.KAN(
        list(task.widths), grid=task.grid, degree=3, rngs=nnx.Rngs(0), implementation=implementation
    )
    return module_calls(jaxkan.update_grid(model, task.x[:4096]), task)
