"""From data to a formula: fit, prune, fit again, snap."""

import jax
import numpy as np
from flax import nnx

import jaxkan

jax.config.update("jax_enable_x64", True)

x = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
y = np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)

model = jaxkan.KAN([2, 5, 1], param_dtype=np.float64, rngs=nnx.Rngs(0))
model = jaxkan.fit(model, x, y, sparsity=1e-3).model
model = jaxkan.prune(model, x)
model = jaxkan.fit(model, x, y, grids=(5, 10)).model
formula = jaxkan.to_formula(model, x, y, names=("x", "y"))

print(formula, f"has an RMSE of {formula.error:.0e}")
assert formula.error < 1e-9
