"""One implementation on one shape, inside its own process. `benchmarks.contest` drives it."""

import ctypes
import gc
import platform
import runpy
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import machine, timing
from benchmarks.adapters import Calls, Task
from benchmarks.shapes import Shape

_calls: Calls
_outputs: tuple[int, int]


def load(adapter: Path, shape: Shape, device: str) -> tuple[str, int]:
    """Build the model. Returns the accelerator's name and the bytes of RAM held before any call."""
    global _calls, _outputs
    rng = np.random.default_rng(0)
    x = np.tanh(0.6 * rng.standard_normal((shape.batch, shape.widths[0]), np.float32))
    y = rng.standard_normal((shape.batch, shape.widths[-1]), np.float32)
    _calls = runpy.run_path(str(adapter))["build"](Task(shape.widths, shape.grid, x, y, device))
    _outputs = y.shape
    _release_memory()
    if sys.platform == "linux":
        # Forget the peaks of earlier shapes and of building the model.
        Path("/proc/self/clear_refs").write_text("5")
    return _calls.device_name, machine.peak_memory()


def first_call(measure: str) -> float:
    """Seconds for the call that compiles."""
    start = time.perf_counter()
    result = getattr(_calls, measure)()
    seconds = time.perf_counter() - start
    if measure == "forward" and tuple(result.shape) != _outputs:
        raise ValueError(
            f"forward returned shape {tuple(result.shape)}, but the task's outputs are {_outputs}."
        )
    _settle()
    return seconds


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
