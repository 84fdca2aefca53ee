"""Grids, attribution, pruning and edge export."""

import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline

import jaxkan
from jaxkan._arrays import to_host
from jaxkan._model.modules import to_network
from jaxkan._surgery import attribution
from jaxkan._surgery.grids import place_knots


def outputs(model, x):
    return to_host(to_network(model)).trace(np.asarray(x, float))[0]


@given(
    st.lists(st.sampled_from([0.0, 1.0, 1e-7, -3e6, 1 + 1e-7]), min_size=1, max_size=50), st.integers(1, 200)
)
def test_knots_increase_strictly_in_float32_and_cover_the_data(values, grid):
    (knots,) = place_knots(np.array([values]), grid, 0.01).astype(np.float32)
    assert (np.diff(knots) > 0).all() and knots[0] <= min(values) and knots[-1] >= max(values)


def test_twenty_rows_on_a_deep_fine_model_are_kept():
    x = np.random.default_rng(0).normal(size=(20, 3))
    model = jaxkan.KAN([3, 4, 4, 4, 1], grid=50, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(outputs(jaxkan.update_grid(model, x), x), outputs(model, x), atol=1e-4)


def test_refining_to_200_keeps_new_rows_and_leaves_the_model(toy):
    model = jaxkan.fit(jaxkan.KAN([2, 2, 1], rngs=nnx.Rngs(0)), *toy, restarts=1, epochs=20).model
    new = np.random.default_rng(1).uniform(-0.98, 0.98, (500, 2))
    fine = jaxkan.refine(model, toy[0], grid=200)
    assert (model.layers[0].grid, fine.layers[1].grid) == (5, 200)
    np.testing.assert_allclose(outputs(fine, new), outputs(model, new), atol=1e-3)


def test_a_layer_gets_knots_where_its_data_is_dense():
    x = np.random.default_rng(0).exponential(size=(2000, 1))
    layer = jaxkan.update_grid(jaxkan.KANLayer(1, 2, grid=10, rngs=nnx.Rngs(0)), x)
    gaps = np.diff(layer.knots[...][0])
    assert isinstance(layer, jaxkan.KANLayer) and gaps[0] < gaps[-1] / 2


@pytest.mark.parametrize("on_host", [True, False])
def test_attribution_of_a_line_is_its_scaled_slopes(monkeypatch, on_host):
    x = np.random.default_rng(0).normal(size=(9000, 3))
    y = 3 * x[:, 0] - x[:, 1]
    model = jaxkan.fit(jaxkan.KAN([3, 1], rngs=nnx.Rngs(0)), x, y).model
    monkeypatch.setattr(attribution, "fits_host", lambda *_: on_host)
    found = jaxkan.attribute(model, x)
    np.testing.assert_allclose(found.inputs, np.array([3, 1, 0]) * x.std(0) / y.std(), atol=1e-3)
    assert found.edges[0].shape == (3, 1) and found.nodes[-1] == [1]


def test_pruning_drops_idle_inputs_but_takes_all_columns():
    x = np.random.default_rng(0).uniform(-1, 1, (500, 4))
    y = x[:, 3] ** 3 + x[:, 1] ** 2
    model = jaxkan.fit(jaxkan.KAN([4, 3, 1], rngs=nnx.Rngs(0)), x, y, sparsity=1e-3, restarts=2).model
    small = jaxkan.prune(model, x)
    assert (small.widths, small.columns, small.in_features) == ([2, 1, 1], (1, 3), 4)
    assert np.std(jaxkan.predict(small, x)[:, 0] - y) < 0.02
    assert jaxkan.attribute(small, x).inputs[[0, 2]].tolist() == [0, 0]


def test_the_sparsity_finds_the_one_node_that_a_sum_needs(toy):
    x = toy[0]
    y = np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2
    model = jaxkan.fit(jaxkan.KAN([2, 5, 1], rngs=nnx.Rngs(1)), x, y, sparsity=1e-3).model
    assert model.layers[1].mask is None and jaxkan.prune(model, x).widths == [2, 1, 1]


def test_a_harsh_threshold_leaves_a_path_and_folds_in_the_means():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    y = x[:, 0] ** 3 + x[:, 1] ** 2
    model = jaxkan.fit(jaxkan.KAN([2, 5, 1], rngs=nnx.Rngs(0)), x, y, restarts=1, epochs=20).model
    small = jaxkan.prune(model, x, threshold=100)
    assert small.widths == [1, 1, 1] and abs(outputs(small, x).mean() - y.mean()) < 0.2
    assert jaxkan.fit(small, x, y).history["loss"][-1] < y.var()


def test_an_edge_exports_to_scipy():
    x = np.linspace(100, 103, 200)
    model = jaxkan.fit(jaxkan.KAN([1, 1], grid=8, rngs=nnx.Rngs(0)), x, 50 * np.sin(x)).model
    edge, wide = jaxkan.to_bspline(model, (0, 0, 0)), np.linspace(98, 105, 50)
    assert np.ptp(edge(wide) - outputs(model, wide[:, None])[:, 0]) < 1e-9
    z = (x - edge.center) * edge.gain
    by_hand = BSpline(edge.t, edge.c, edge.k)(x) + edge.base_weight * z / (1 + np.exp(-z))
    assert np.ptp(by_hand - 50 * np.sin(x)) < 0.02
    with pytest.raises(ValueError, match="edge's input"):
        jaxkan.to_bspline(model, (0, 1, 0))


@pytest.mark.slow
def test_a_wide_model_on_30000_rows_stays_under_1500_mb(python):
    script = """
import sys, numpy as np, jaxkan
from flax import nnx
x = np.random.default_rng(0).normal(size=(30_000, 12))
model = jaxkan.KAN([12, 84, 42, 2], grid=11, rngs=nnx.Rngs(0))
model = jaxkan.fit(model, x, x[:, :2] ** 2, epochs=1, sparsity=1e-4).model
assert jaxkan.attribute(model, x).inputs.argmax() < 2 and jaxkan.prune(model, x).in_features == 12
import psutil
print(psutil.Process().memory_info().rss if sys.platform != "linux" else
      1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]))
"""
    assert int(python("-c", script).split()[-1]) < 1.5e9
