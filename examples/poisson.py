"""The Poisson equation on a square.

The Laplacian of u is -2 pi^2 sin(pi x) sin(pi y), and u is 0 on the sides.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkan


def laplacian(u: Any, point: jax.Array) -> jax.Array:
    return jnp.trace(jax.hessian(u)(point)[0])


def exact(points: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * points).prod(1)


rng = np.random.default_rng(0)
inside, test = rng.uniform(-1, 1, (2, 1000, 2))
# Each point is pushed out from the centre onto the nearest side.
sides = inside[:200] / abs(inside[:200]).max(1, keepdims=True)

conditions = [
    jaxkan.Condition(laplacian, inside, -2 * np.pi**2 * exact(inside)),
    jaxkan.Condition(lambda u, point: u(point), sides),
]
result = jaxkan.solve(jaxkan.KAN([2, 6, 1], rngs=nnx.Rngs(0)), conditions, tolerance=1e-5)
error = abs(result.model(test)[:, 0] - exact(test)).max()

print(f"{result.status}: largest error {error:.1e}")
assert error < 1e-3
assert not jaxkan.outside_grid(result.model, inside).any()
