"""inkan with `torch.compile` on the whole network, for fixed shapes."""

import torch
from inkan import KANNetwork

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_torch import module_calls


def build(task: Task) -> Calls:
    model = KANNetwork(list(task.widths), grid_size=task.grid, compile_basis=False)
    return module_calls(torch.compile(model, dynamic=False), task)
