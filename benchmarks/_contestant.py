"""One implementation on one shape, inside its own process. `benchmarks.contest` drives it."""

import ctypes
import gc
import platform
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine, timing
from benchmarks.adapters import Calls, Task
from benchmarks.shapes import Shape

_calls: Calls
_task: Task
# Outputs are checked on this many rows. No rounding, not even bfloat16's, gives an error of this size.
_CHECKED_ROWS, _WRONG = 256, 0.1


def load(adapter: Path, shape: Shape, device: str) -> tuple[str, int]:
    """Build the model. Returns the accelerator's name and the bytes of RAM held before any call."""
    global _calls, _task
    rng = np.random.default_rng(0)
    x = np.tanh(0.6 * rng.standard_normal((shape.batch, shape.widths[0]), np.float32))
    y = rng.standard_normal((shape.batch, shape.widths[-1]), np.float32)
    _task = Task(shape.widths, shape.grid, x, y, device)
    _calls = runpy.run_path(str(adapter))["build"](_task)
    _release_memory()
    if sys.platform == "linux":
        # Forget the peaks of earlier shapes and of building the model.
        Path("/proc/self/clear_refs").write_text("5")
    return _calls.device_name, machine.peak_memory()


def first_call(measure: str) -> float:
    """Seconds for the call that compiles."""
    start = time.perf_counter()
    getattr(_calls, measure)()
    seconds = time.perf_counter() - start
    _settle()
    return seconds


def _outputs() -> np.ndarray:
    result: Any = _calls.forward()
    outputs = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result, np.float64)
    if outputs.shape != _task.y.shape:
        raise ValueError(
            f"forward returned shape {outputs.shape}, but the task's outputs are {_task.y.shape}."
        )
    if not np.isfinite(outputs).all() or (len(outputs) > 1 and (outputs == outputs[0]).all()):
        raise ValueError("forward returned values that are not finite, or the same for every row.")
    return outputs


def error() -> float | None:
    """The outputs' relative distance from the same model in float64, if it has one. Wrong outputs raise."""
    if not _calls.is_model:
        return None
    outputs = _outputs()[:_CHECKED_ROWS]
    if _calls.exact is None:
        return None
    try:
        exact = _calls.exact(_task.x[:_CHECKED_ROWS])
    except (TypeError, RuntimeError):  # what JAX and PyTorch raise for a model that is tied to float32
        return None
    if (distance := float(np.linalg.norm(outputs - exact) / np.linalg.norm(exact))) > _WRONG:
        raise ValueError(f"forward is {distance:.0%} away from the same model in float64.")
    return distance


def loss() -> float | None:
    """The mean squared error now, to show whether the timed steps trained the model."""
    return float(np.mean((_outputs() - _task.y) ** 2)) if _calls.is_model else None


def turn(measure: str, seconds: float) -> list[float]:
    samples = timing.sample(getattr(_calls, measure), seconds)
    _settle()
    return samples


def unload() -> int | None:
    """Drop the model. Returns the peak bytes on the accelerator, if there is one."""
    global _calls
    peak = _calls.device_peak() if _calls.device_peak else None
    del _calls
    _release_memory()
    return peak


def _release_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        # glibc keeps freed memory, and whatever reused it would seem to need none.
        ctypes.CDLL(None).malloc_trim(0)


def _settle() -> None:
    """Wait until this process's threads stop spinning, lest they slow the next contestant."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
