"""srigas/jaxKAN's "spline" layers, the faster of its two B-spline layers, under `jax.jit`."""

from collections.abc import Sequence

from jaxkan.models.KAN import KAN

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import module_calls


def network(widths: Sequence[int], grid: int) -> KAN:
    return KAN(list(widths), layer_type="spline", required_parameters={"k": 3, "G": grid})


def build(task: Task) -> Calls:
    return module_calls(network(task.widths, task.grid), task)
