"""From noisy data to a law, with errors on its constants."""

import numpy as np

import jaxkan

rng = np.random.default_rng(0)
length, angle = rng.uniform(0.2, 2, 200), rng.uniform(0, 1.2, 200)
period = 2 * np.pi * np.sqrt(length * np.cos(angle) / 3.71) * rng.normal(1, 0.01, 200)

# A conical pendulum on Mars.
found = jaxkan.discover(np.column_stack([length, angle]), period, names=("L", "theta"))
print(found)
assert found.is_law and found.best.text(2) == "3.3*sqrt(L*cos(theta))"
