"""pykan checkpoints with other base functions, and with `singularity_avoiding`."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import sympy

import jaxkan
from jaxkan._interop.singularities import capped
from jaxkan._model.functions import FUNCTIONS

DATA = Path(__file__).parent / "data/pykan"
PYKAN = json.loads((DATA / "variants.json").read_text())
X = np.array(PYKAN["x"])


@pytest.mark.parametrize("name", ["relu", "tanh"])
def test_a_base_function_of_torch_opens(name):
    np.testing.assert_allclose(jaxkan.from_pykan(DATA / name)(X), PYKAN[name], atol=1e-5)


def test_a_lambda_is_refused_by_name_until_the_user_says_what_it_is():
    with pytest.raises(ValueError, match=r"base_fun is __main__.<lambda>"):
        jaxkan.from_pykan(DATA / "lambda")
    np.testing.assert_allclose(jaxkan.from_pykan(DATA / "lambda", base="tanh")(X), PYKAN["lambda"], atol=1e-5)


def test_a_class_of_the_users_is_not_taken_for_torchs(tmp_path):
    config = (DATA / "relu_config.yml").read_text().replace("torch.nn.modules.activation", "mine")
    (tmp_path / "a_config.yml").write_text(config)
    (tmp_path / "a_state").write_bytes((DATA / "relu_state").read_bytes())
    with pytest.raises(ValueError, match=r"mine\.ReLU"):
        jaxkan.from_pykan(tmp_path / "a")


@pytest.mark.parametrize("y_th", [10.0, 1000.0])
def test_singularity_avoiding_gives_pykans_outputs_also_once_saved(y_th, tmp_path):
    jaxkan.save(jaxkan.from_pykan(DATA / "guarded", singularity_avoiding=True, y_th=y_th), tmp_path / "m")
    model = jaxkan.load(tmp_path / "m")
    outputs, slopes = jax.jvp(model, (X.astype(np.float32),), (np.ones(X.shape, np.float32),))
    # A model holds the argument of arcsin 1e-7 inside its domain, which is 5e-4 in its value.
    np.testing.assert_allclose(outputs, PYKAN[str(y_th)], rtol=1e-4, atol=1e-3)
    assert np.isfinite(slopes).all()


def test_a_guarded_function_has_a_sympy_form():
    t, function = sympy.Symbol("t"), capped(FUNCTIONS["arctanh"], 10.0)
    np.testing.assert_allclose(sympy.lambdify(t, function.formula(sympy, t))(X), function(X))
