"""XLA's routes on a GPU, where memory is slow beside arithmetic. Neither has a scatter.

Each can be differentiated once, in reverse mode. Its backward pass reads x through an optimisation barrier.
Without that, XLA shares the work that values and slopes have in common, and stores it between the passes
at several times the size of x.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkan._arrays import Array, take
from jaxkan._kernels import local
from jaxkan._kernels.dense import base, contract, device_features, features
from jaxkan._kernels.settings import Settings
from jaxkan._model import splines

# Up to this many intervals, a GPU selects among all of them and does not gather.
_MAX_SELECTED_GRID = 32


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def dense(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """For layers with many outputs: the basis is stored once, and read by two matmuls."""
    return contract(weight, features(x, knots, settings), settings)


def _dense_backward(settings: Settings, saved: tuple[Array, ...], g: Array) -> tuple[Array, None, Array]:
    weight, knots, x = saved
    _, pull = jax.vjp(functools.partial(contract, settings=settings), weight, features(x, knots, settings))
    d_weight, d_features = pull(g)
    slopes = device_features(jax.lax.optimization_barrier(x), knots, settings, 1)
    return d_weight, None, (d_features * slopes).sum(1)


def _look_up(tables: Array, x: Array, knots: Array, interval: Array) -> list[Array]:
    """`local.look_up` in forms that XLA fuses on a GPU, where it stores and transposes gathered rows."""
    grid = tables.shape[-1]
    if grid <= _MAX_SELECTED_GRID:
        return local.select(tables, x, knots)
    first = np.arange(0, tables[0].size, grid, dtype=np.int32).reshape(*tables.shape[1:-1], 1)
    return [take(table.ravel(), first + interval) for table in tables]


def _batch_last(x: Array) -> Array:
    """x, with the batch last in memory too. Else XLA carries the caller's layout into every kernel."""
    # A layout constraint would say so directly, but `jax.export` refuses those.
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def reduced(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """For layers with few outputs: each edge's live polynomial, with no basis and no matmul."""
    x = _batch_last(x)
    place = local.locate(x, knots, unroll=True)
    return local.table_edges(weight, knots, x, place, settings, _look_up)[0].sum(1)


def _reduced_backward(settings: Settings, saved: tuple[Array, ...], g: Array) -> tuple[Array, None, Array]:
    weight, knots, x = saved
    x = _batch_last(jax.lax.optimization_barrier(x))
    place = local.locate(x, knots, unroll=True)
    # The gradient of each interval's polynomial is the sum of g times powers of x over the rows within it.
    # With the intervals last, neighbouring threads read the same row. XLA stores any value that is broadcast
    # many times over, so the comparison is made at the full shape, with numbers that XLA cannot see through.
    sizes = settings.degree + 1, len(g), 1, 1, knots.shape[1] - 1
    numbers = jax.lax.optimization_barrier(jax.lax.broadcasted_iota(np.int32, sizes, 4))
    powers = local.powers(place.along[..., None], place.outside[..., None], settings.degree, axis=-5)
    moments = (jnp.where(place.interval[..., None] == numbers, powers, 0) * g[:, None, :, None]).sum(-2)
    table = functools.partial(splines.polynomials, knots=knots, degree=settings.degree)
    [d_coefficients] = jax.linear_transpose(table, weight[..., :-1])(moments)
    d_base = (g[:, None] * base(x, settings, 0)).sum(-1, keepdims=True)
    slopes = local.table_edges(weight, knots, x, place, settings, _look_up)[1]
    return jnp.concatenate([d_coefficients, d_base], -1), None, _batch_last((slopes * g[:, None]).sum(0))


dense.defvjp(lambda *args: (dense(*args), args[:3]), _dense_backward)
reduced.defvjp(lambda *args: (reduced(*args), args[:3]), _reduced_backward)
