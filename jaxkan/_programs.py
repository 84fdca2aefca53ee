"""A cache of compiled training programs, keyed on what a user's function computes and not on its identity."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import numpy as np

from jaxkan import _sharding

_CPU_OPTIONS = {
    # XLA uses 256-bit vectors unless told otherwise. The basis is bound by arithmetic, and gains from 512.
    "xla_cpu_prefer_vector_width": 512,
    # This pass moves each small product of knots out of the loop over steps, into a kernel of its own. Those
    # kernels are a third of the compile time, and save no measurable run time.
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion",
}


@dataclasses.dataclass(frozen=True)
class Traced:
    """A user's loss, optimiser or sampler as a static argument of `jit`, compared by what it traces to.

    `jax.jit` compares functions by identity. It would reuse a stale program after a variable that the
    function reads has changed, and would compile again for a new lambda that does the same thing.
    """

    value: Any = dataclasses.field(compare=False)
    key: Hashable = dataclasses.field(default_factory=object)

    @classmethod
    def of(cls, value: Any, use: Callable[..., Any], *arguments: Any) -> Self:
        """Wrap `value`.

        Its key is a hash of the program and the constants that `use(*arguments)` lowers to.
        """
        traced = jax.jit(lambda *given: use(*given)).trace(*arguments)
        text = traced.lower().as_text()
        # The program's text does not show what a Python callback does, so such a value equals no other.
        if "callback" in text:
            return cls(value)
        digest = hashlib.sha256(text.encode())
        for constant in traced.jaxpr.consts:
            is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
        return cls(value, digest.digest())


@functools.lru_cache(maxsize=16)
def _jitted(
    function: Callable[..., Any], _: Hashable, platform: str, donate: tuple[int, ...]
) -> jax.stages.Wrapped:
    # JAX keeps a function's programs for as long as the function lives. Each entry wraps it in a new
    # function, so that evicting the entry frees its programs.
    own = functools.wraps(function)(lambda *arguments: function(*arguments))
    options = _CPU_OPTIONS if platform == "cpu" else None
    return jax.jit(own, static_argnums=0, donate_argnums=donate, compiler_options=options)


def compiled(function: Callable[..., Any], static: Hashable, donate: tuple[int, ...] = ()) -> Any:
    """`function` under `jax.jit`, for calls whose first argument is `static`. The 16 latest are kept."""
    return _jitted(function, static, _sharding.platform(getattr(static, "mesh", None)), donate)
