"""srigas/jaxKAN's "spline" layers, the faster of its two B-spline layers, under `jax.jit`."""

from jaxkan.models.KAN import KAN

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import module_calls


def build(task: Task) -> Calls:
    model = KAN(list(task.widths), layer_type="spline", required_parameters={"k": 3, "G": task.grid})
    return module_calls(model, task)
