"""jaxkan, as Pallas kernels."""

import functools

from benchmarks.adapters import ours

build = functools.partial(ours.build, implementation="fused")
