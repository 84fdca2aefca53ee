"""jaxkan called on one row at a time, under `jax.vmap`."""

import functools
from typing import Any

import jax

from benchmarks.adapters import Calls, Task, for_jax, ours


def _calls(model: Any, task: Task) -> Calls:
    apply, params, rest = for_jax.as_function(model)
    return for_jax.function_calls(jax.vmap(apply, (None, None, 0)), params, rest, task)


build = functools.partial(ours.build, calls=_calls)
