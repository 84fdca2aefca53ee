"""Compiled training programs, found again by what a user's function computes and not by its identity."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np

from jaxkan import _sharding


@dataclasses.dataclass(frozen=True)
class Traced:
    """Something of the user's, such as a loss, that equals another if both trace to the same program.

    `jax.jit` would take a function that it has seen before for unchanged, though a variable that it
    reads may have a new value, and would compile a new lambda though nothing differs.
    """

    value: Any = dataclasses.field(compare=False)
    key: Hashable = dataclasses.field(default_factory=object)

    @classmethod
    def of(cls, value: Any, use: Callable[..., Any], *arguments: Any) -> Self:
        """`value`, known by the program that `use(*arguments)` gives today."""
        traced = jax.jit(lambda *given: use(*given)).trace(*arguments)
        text = traced.lower().as_text()
        if "callback" in text:  # What a Python callback does is not in the program's text.
            return cls(value)
        digest = hashlib.sha256(text.encode())
        for constant in traced.jaxpr.consts:
            is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
        return cls(value, digest.digest())


@functools.lru_cache(maxsize=16)
def _jitted(function: Callable[..., Any], _: Hashable, platform: str, donate: tuple[int, ...]) -> Any:
    # JAX keeps a function's programs for as long as the function lives, so each entry has one of its own.
    own = functools.wraps(function)(lambda *arguments: function(*arguments))
    # XLA keeps to 256-bit vectors unless told otherwise, and the basis is all arithmetic.
    options = {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" else None
    return jax.jit(own, static_argnums=0, donate_argnums=donate, compiler_options=options)


def compiled(function: Callable[..., Any], static: Hashable, donate: tuple[int, ...] = ()) -> Any:
    """`function` under `jax.jit`, for calls whose first argument is `static`. The 16 latest are kept."""
    return _jitted(function, static, _sharding.platform(getattr(static, "mesh", None)), donate)
