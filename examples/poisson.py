"""The Poisson equation on a square, solved through the model's second derivatives.

The Laplacian of u is -2 pi^2 sin(pi x) sin(pi y), and u is 0 on the boundary.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxkan

# Degree 4 keeps the second derivatives smooth.
model = jaxkan.KAN([2, 6, 1], grid=4, degree=4, rngs=nnx.Rngs(0))
graph, params, rest = nnx.split(model, nnx.Param, ...)
points = jax.random.uniform(jax.random.key(0), (400, 2), minval=-1)
exact = jnp.sin(jnp.pi * points).prod(1)
STEPS = 2000
optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))


def u(params: Any, point: jax.Array) -> jax.Array:
    """The factor meets the boundary condition exactly."""
    return (1 - point**2).prod() * nnx.merge(graph, params, rest, copy=True)(point)[0]


def residual(params: Any) -> jax.Array:
    hessians = jax.vmap(jax.hessian(u, argnums=1), (None, 0))(params, points)
    return jnp.mean((jnp.trace(hessians, axis1=1, axis2=2) + 2 * jnp.pi**2 * exact) ** 2)


def step(carry: Any, _: None) -> tuple[Any, None]:
    params, state = carry
    updates, state = optimizer.update(jax.grad(residual)(params), state)
    return (optax.apply_updates(params, updates), state), None


(params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)
error = jnp.abs(jax.jit(jax.vmap(u, (None, 0)))(params, points) - exact).max()

print(f"largest error {error:.1e}")
assert error < 0.02
