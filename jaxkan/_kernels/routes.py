"""A layer's sums by a given route, with derivatives of any order in both modes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxkan._arrays import Array, usual_promotion
from jaxkan._kernels import local
from jaxkan._kernels.dense import along, contract, device_features, features
from jaxkan._kernels.settings import Settings


@dataclasses.dataclass(frozen=True)
class Route:
    """Which parts take the local way: the value with its slope, and the gradient of the weights."""

    local_value: bool = False
    local_weights: bool = False


DENSE, MIXED, LOCAL = Route(False, False), Route(True, False), Route(True, True)


def _sum_inputs(edges: Array) -> Array:
    # As a matmul. XLA's CPU reduction would absorb the kernel before it, and run it slowly.
    ones = jnp.repeat(jnp.eye(len(edges), dtype=edges.dtype), edges.shape[1], axis=1)
    return contract(ones, edges, Settings())


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def evaluate(weight: Array, knots: Array, x: Array, settings: Settings, route: Route) -> Array:
    """The sum of the edges into each output: (out, batch). Knots count as constants."""
    if route.local_value:
        return _sum_inputs(local.table_edges(weight, knots, x, local.locate(x, knots), settings)[0])
    return contract(weight, features(x, knots, settings), settings)


@usual_promotion()
def _evaluate_jvp(settings: Settings, route: Route, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # A rule for forward mode, which JAX transposes, so that both modes work to any order.
    weight, knots, x = primals
    d_weight, _, d_x = tangents
    knots = jax.lax.stop_gradient(knots)
    if route.local_value:
        place = local.locate(x, knots)
        edges, slopes = local.table_edges(weight, knots, x, place, settings)
        value = _sum_inputs(edges)
    else:
        value = evaluate(weight, knots, x, settings, route)
    parts = []
    if not isinstance(d_weight, SymbolicZero):
        if route.local_weights:
            parts.append(local.weight_tangent(d_weight, knots, x, place, settings))
        else:
            parts.append(contract(d_weight, features(x, knots, settings), settings))
    if not isinstance(d_x, SymbolicZero):
        if route.local_value:
            parts.append((slopes * jnp.stack([d_x] * len(slopes))).sum(1))
        else:
            parts.append(contract(weight, along(device_features(x, knots, settings, 1), d_x), settings))
    return value, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(value)


evaluate.defjvp(_evaluate_jvp, symbolic_zeros=True)


def dense(weight: Array, knots: Array, x: Array, settings: Settings) -> Array:
    """The layer by the dense route, which is sound on every platform and under every transformation."""
    return evaluate(weight, knots, x, settings, DENSE)
