"""pykan in its speed mode: no symbolic branch, no saved activations, no checkpoints."""

from kan import KAN

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_torch import module_calls, torch_device


def build(task: Task) -> Calls:
    model = KAN(list(task.widths), grid=task.grid, k=3, auto_save=False, device=torch_device(task))
    return module_calls(model.speed(), task)
