"""The hardware, package versions and memory use of the current process."""

import importlib.metadata
import os
import platform
import re
import resource
import sys
from pathlib import Path

_PACKAGES = ("jaxkan-witness", "jax", "jaxlib", "flax", "optax", "torch", "pykan", "inkan", "jaxkan", "numpy")


def versions() -> dict[str, str]:
    """Versions of Python and of the installed packages that bear on a result."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def hardware() -> str:
    """The processor, the cores that this process may use, the memory and the system, on one line."""
    if sys.platform == "linux":
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        processor, cores = model[1] if model else platform.machine(), len(os.sched_getaffinity(0))
    else:
        processor, cores = platform.processor(), os.cpu_count()
    return f"{processor}, {cores} cores, {total_memory() / 2**30:.0f} GiB, {platform.system()}"


def total_memory() -> int:
    """Bytes of physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory() -> int:
    """The most bytes that this process has held in RAM."""
    if sys.platform == "linux":
        # Linux's ru_maxrss starts from the parent's size, so it would hide a small child.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
