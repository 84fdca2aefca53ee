import numpy as np
import pytest
from flax import nnx

import jaxkan


@pytest.fixture(scope="session")
def toy():
    """exp(sin(pi x) + y^2) on 600 rows."""
    x = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    return x, np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)


@pytest.fixture(scope="session")
def trained(toy):
    return jaxkan.fit(jaxkan.KAN([2, 1, 1], grid=10, rngs=nnx.Rngs(0)), *toy).model
