"""A scatter-add of outer products for a CPU, as one native loop.

XLA's own scatter stores every product first, and adds one number at a time. That is about five times slower.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from jaxkan._arrays import Array

# LLVM unrolls a loop over fewer numbers than this before it can vectorise it.
_SHORTEST_LOOP = 48
# Rows up to this long are best left to scalar code.
SCALAR_WIDTH = 4

_read = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)


def add_outer_products(count: int, first: Array, factors: Array, vectors: Array) -> Array:
    """A flat matrix of `count` rows, where row `first[i, b] + n` has `factors[i, b, n] * vectors[b]` added.

    `first` is unsigned.
    """
    (inputs, batch, terms), width = factors.shape, vectors.shape[1]
    # Short rows are updated several at a time, as one run of numbers.
    divisors = [n for n in range(1, terms + 1) if terms % n == 0]
    together = next((n for n in divisors if width <= SCALAR_WIDTH or n * width >= _SHORTEST_LOOP), terms)
    length = together * width

    @jax.jit
    def outer_products(starts: Array, factors: Array, vectors: Array) -> Array:
        # XLA compiles no library call into the loop, so it must have no matmul, reduction or scatter.
        def add(step: Array, total: Array) -> Array:
            step = step.astype(np.uint32)
            vector = _read(vectors, jax.lax.rem(step, np.uint32(batch)) * length, length)
            own = [_read(factors, step * terms + n, 1) for n in range(terms)]
            for n in range(0, terms, together):
                factor = own[n]
                for m in range(1, together):
                    factor = jnp.where(jax.lax.iota(np.int32, length) >= m * width, own[n + m], factor)
                at = _read(starts, step, 1)[0] + n * width
                added = _read(total, at, length) + factor * vector
                total = jax.lax.dynamic_update_slice(total, added, (at,), allow_negative_indices=False)
            return total

        return jax.lax.fori_loop(0, inputs * batch, add, jnp.zeros_like(vectors, shape=count * width))

    flat = first.ravel() * width, factors.ravel(), jnp.tile(vectors, (1, together)).ravel()
    # The barrier keeps XLA from folding a constant into the function. That would leave an argument unused, at
    # which the XLA of JAX 0.10 aborts.
    total = outer_products(*jax.lax.optimization_barrier(flat))
    # XLA gives this mark to small loops itself, and compiles what has it into one function. Unmarked, a loop
    # with long rows launches a kernel for every step, which gives the same result ten times more slowly.
    return set_xla_metadata(total, xla_cpu_small_call="true", inlineable="false")
