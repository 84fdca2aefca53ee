"""Linear layers of the same widths in full float32, with SiLU between them. It is a yardstick, not a peer."""

import itertools
from collections.abc import Sequence

from flax import nnx

from benchmarks.adapters import Calls, Task
from benchmarks.adapters.for_jax import module_calls


def network(widths: Sequence[int]) -> nnx.Sequential:
    layers = [nnx.Linear(*pair, precision="highest", rngs=nnx.Rngs(0)) for pair in itertools.pairwise(widths)]
    return nnx.Sequential(*[part for layer in layers for part in (layer, nnx.silu)][:-1])


def build(task: Task) -> Calls:
    return module_calls(network(task.widths), task)
