"""Exported models, run by onnxruntime, against the models themselves."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxkan
from jaxkan._inference import activations
from jaxkan._model.functions import FUNCTIONS
from jaxkan._model.modules import to_model, to_network
from jaxkan._model.network import Term
from jaxkan.sklearn import KANRegressor

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

# Many of these rows lie outside the knots of a new model.
X = np.random.default_rng(0).uniform(-2, 2, (200, 3))


def run(model, x):
    exported = jaxkan.to_onnx(model)
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    return session.run(["y"], {"x": x.astype(to_network(model).dtype)})[0]


def assert_agrees(model, x=X, tolerance=3e-5):
    expected = activations(to_network(model), x)[0]
    np.testing.assert_allclose(run(model, x), expected, rtol=tolerance, atol=tolerance)


def with_terms(functions):
    """A layer with one output for each function, on its first input."""
    network = to_network(jaxkan.KAN([3, len(functions)], rngs=nnx.Rngs(0)))
    layer, terms = network.layers[0], [Term(0, n, function) for n, function in enumerate(functions)]
    layer = layer.with_terms(np.zeros_like(layer.splines), terms, [(0.2, 0.5, 1.5)] * len(terms))
    return to_model(network.with_layer(0, layer), np.float32)


def test_a_trained_and_pruned_model_runs_on_any_number_of_rows_and_keeps_its_names():
    frame = pd.DataFrame(100 * X + 40, columns=["a", "b", "c"])
    model = jaxkan.KAN([3, 2, 1], rngs=nnx.Rngs(0))
    model = jaxkan.fit(model, frame, 30 * np.sin(X[:, 0]) + 9 * X[:, 2] ** 2, sparsity=1e-3, restarts=1).model
    model = jaxkan.prune(model, frame)
    assert model.widths[0] == 2
    for x in (1.2 * frame.to_numpy(), frame.to_numpy()[:1]):
        np.testing.assert_allclose(run(model, x), jaxkan.predict(model, x), atol=1e-3)
    assert run(model, X[:0]).shape == (0, 1)
    [names] = jaxkan.to_onnx(model).metadata_props
    assert json.loads(names.value) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([3, 4, 2], {"degree": 1, "base": "relu"}),
        ([3, (2, [2, 3]), (0, 1)], {"degree": 2, "base": "tanh", "use_bias": False}),
        ([3, 4, 1], {"monotone": (1, 0, -1), "curvature": "convex"}),
        ([3, 2], {"degree": 4, "grid": 1, "base": "zero"}),
        ([3, 2], {"degree": 5, "grid": 100, "base": "linear"}),
    ],
)
def test_every_kind_of_layer(widths, options):
    model = jaxkan.update_grid(jaxkan.KAN(widths, rngs=nnx.Rngs(0), **options), 0.7 * X)
    assert jaxkan.outside_grid(model, X).mean() > 0.5
    assert_agrees(model)


def test_a_single_layer_in_float64_on_its_knots(x64):
    layer = jaxkan.KANLayer(3, 2, param_dtype=np.float64, rngs=nnx.Rngs(0))
    assert_agrees(layer, np.vstack([X, np.asarray(layer.knots[...]).T]), 1e-12)


def test_every_named_function_and_those_of_a_user():
    own = [
        jaxkan.Function("softplus", lambda m, x: m.log(1 + m.exp(x))),
        jaxkan.Function("hinge", lambda m, x: m.where(x > 0.5, x, m.clip(x, 0.3, None))),
    ]
    assert_agrees(with_terms([*FUNCTIONS.values(), *own]))
    assert_agrees(jaxkan.from_pykan(Path(__file__).parent / "data/pykan/symbolic"), X / 3)


def test_an_estimator_of_a_heavy_tailed_column_with_gaps():
    income = np.where(X[:, 1] > 1.8, np.nan, np.exp(6 * X[:, 0]))
    table = np.column_stack([income, X[:, 2]])
    estimator = KANRegressor(hidden=()).fit(table, X[:, 0] + X[:, 2] ** 2)
    outputs = run(estimator.model_, estimator.model_inputs(table))
    np.testing.assert_allclose(outputs[:, 0], estimator.predict(table), atol=1e-4)


def test_a_function_that_onnx_lacks_is_refused_by_name():
    with pytest.raises(ValueError, match="`sinc`, which to_onnx cannot write"):
        jaxkan.to_onnx(with_terms([jaxkan.Function("wave", lambda m, x: m.sinc(x))]))
