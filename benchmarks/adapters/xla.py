"""jaxkan, left to XLA."""

import functools

from benchmarks.adapters import ours

build = functools.partial(ours.build, implementation="xla")
