"""What a user's type checker makes of the public names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import jaxkan

x = np.ones((10, 2))
model = jaxkan.KAN([2, 1], param_dtype="float32", rngs=nnx.Rngs(0))
result = jaxkan.fit(model, x, x[:, 0], optimizer=optax.adam(0.1), validation=(x, [1.0] * 10))
assert_type(result, jaxkan.FitResult)
assert_type(result.model, jaxkan.KAN)
assert_type(result.model(jax.numpy.ones(2)), jax.Array)
assert_type(jaxkan.fit_many([model], [x], [x[:, 0]])[0].model, jaxkan.KAN)
assert_type(jaxkan.solve(model, [jaxkan.Condition(lambda u, p: u(p), x)]).model, jaxkan.KAN)
assert_type(jaxkan.prune(result.model, x), jaxkan.KAN)
assert_type(jaxkan.refine(model.layers[0], x, 10), jaxkan.KANLayer)
assert_type(jaxkan.to_formula(model, x, x[:, 0]).model, jaxkan.KAN)
assert_type(jaxkan.plot(model, x), Figure)
assert_type(jaxkan.plot_loss(result), Figure)

jaxkan.prune(result, x)  # wrong
jaxkan.predict(model, {"a": 1.0})  # wrong
jaxkan.fit(model, x, x[:, 0], epochs="ten")  # wrong
"""


@pytest.mark.slow
def test_mypy_knows_the_results_types_and_finds_a_users_mistakes(tmp_path):
    pytest.importorskip("mypy")
    root = Path(__file__).parents[2]
    (program := tmp_path / "program.py").write_text(PROGRAM)
    # From the root, so that it shares the cache of `make test`'s own run of mypy.
    command, env = [sys.executable, "-m", "mypy", str(program)], os.environ | {"MYPYPATH": str(root)}
    output = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True).stdout
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert [int(n) for n in re.findall(r"program\.py:(\d+): error", output)] == wrong, output
