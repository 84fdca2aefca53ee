"""A KAN layer inside your own NNX network and training loop."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxkan


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(4, 8, rngs=rngs)
        self.kan = jaxkan.KANLayer(8, 1, grid=8, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.kan(self.embed(x))[:, 0]


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


x = jax.random.uniform(jax.random.key(0), (512, 4), minval=-1)
y = jnp.sin(3 * (x[:, 0] + x[:, 1])) + x[:, 2] * x[:, 3]
model = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
for number in range(1000):
    if number in (0, 25, 50, 100, 200, 400):
        # The knots follow the embedding's values. The optimiser's state is kept.
        jaxkan.update_grids(model, x)
    loss = step(model, optimizer, x, y)

print(f"mean squared error {loss:.1e}")
assert loss < 0.01
