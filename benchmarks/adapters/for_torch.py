"""The timed calls of any PyTorch module."""

import dataclasses
from typing import Any

import numpy as np
import torch

from benchmarks.adapters import LEARNING_RATE, Calls, Task


def torch_device(task: Task) -> str:
    return "cuda" if task.device == "gpu" else "cpu"


def module_calls(model: Any, task: Task) -> Calls:
    """Time `model(x)` in full float32, with PyTorch's fused Adam."""
    torch.set_float32_matmul_precision("highest")
    # XLA flushes subnormal numbers, which are slow on a CPU, so PyTorch may too.
    torch.set_flush_denormal(True)
    # Earlier shapes would push torch.compile to dynamic sizes, and at last to not compiling at all.
    torch.compiler.reset()
    gpu = task.device == "gpu"
    model = model.to(torch_device(task))
    plain = getattr(model, "_orig_mod", model)  # the module within `torch.compile`
    x, y = (torch.as_tensor(data, device=torch_device(task)) for data in (task.x, task.y))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=LEARNING_RATE, fused=True)
    wait = torch.cuda.synchronize if gpu else lambda: None

    def forward() -> Any:
        with torch.no_grad():
            outputs = model(x)
        wait()
        return outputs

    def backward() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()

    def gradient() -> None:
        backward()
        wait()

    def step() -> None:
        backward()
        optimizer.step()
        wait()

    def exact(rows: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            state = {
                name: value.double() if value.is_floating_point() else value
                for name, value in (*plain.named_parameters(), *plain.named_buffers())
            }
            inputs = torch.as_tensor(rows, dtype=torch.float64, device=x.device)
            return torch.func.functional_call(plain, state, inputs).cpu().numpy()

    calls = Calls(forward, gradient, step, exact=exact)
    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        name, peak = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated
        return dataclasses.replace(calls, device_name=name, device_peak=peak)
    return calls
