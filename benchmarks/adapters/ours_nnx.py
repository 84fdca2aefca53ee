"""jaxkan through `nnx.jit` and `nnx.Optimizer`, as Flax's tutorials train a model."""

import functools

from benchmarks.adapters import for_jax, ours

build = functools.partial(ours.build, calls=for_jax.nnx_calls)
