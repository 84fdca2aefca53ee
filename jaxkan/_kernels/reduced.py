"""The reduced route, for layers with few outputs on a GPU: no matmul and no scatter.

A matmul needs the basis in memory, and with few outputs writing it takes far longer than multiplying by it.
Here every sum is a reduction instead, into which XLA fuses the arithmetic before it.
"""

import functools

import jax
import jax.numpy as jnp

from jaxkan._arrays import Array
from jaxkan._kernels import local
from jaxkan._kernels.dense import features
from jaxkan._kernels.settings import Settings


def _edges(weight: Array, knots: Array, x: Array, settings: Settings) -> tuple[Array, Array]:
    return local.table_edges(weight, knots, x, local.locate(x, knots, unroll=True), settings)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def evaluate(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The sum of the edges into each output. It can be differentiated once, in reverse mode."""
    return _edges(weight, knots, x, settings)[0].sum(1)


def _backward(settings: Settings, saved: tuple[Array, ...], g: Array) -> tuple[Array, None, Array]:
    weight, knots, x = saved
    # With the features last, neighbouring threads read the same row of x and g.
    rows = features(x, knots, settings).mT
    # One reduction with a result for each output computes the basis once, and not once for each.
    products = [rows * one[:, None] for one in g]
    zeros = [jnp.zeros((), g.dtype)] * len(g)
    d_weight = jax.lax.reduce(products, zeros, lambda a, b: list(map(jnp.add, a, b)), (1,))
    return jnp.stack(d_weight), None, (_edges(weight, knots, x, settings)[1] * g[:, None]).sum(0)


evaluate.defvjp(lambda *args: (evaluate(*args), args[:3]), _backward)
