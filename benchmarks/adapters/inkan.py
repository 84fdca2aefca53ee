"""inkan as it comes: `torch.compile` on the basis, and its own choice of contraction."""

from inkan import KANNetwork

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_torch import module_calls


def build(task: Task) -> Calls:
    return module_calls(KANNetwork(list(task.widths), grid_size=task.grid), task)
