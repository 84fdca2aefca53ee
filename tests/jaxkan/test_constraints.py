"""Monotone, convex and concave networks."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.optimize import isotonic_regression

import jaxkan
from jaxkan._arrays import to_host
from jaxkan._model.modules import to_network

X = np.random.default_rng(0).uniform(-1, 1, (400, 3)) ** 3 * [1, 5, 20]


def assert_shaped(model, monotone, curvature):
    """By differences along random chords, most of which reach beyond the knots."""
    network, rng = to_host(to_network(model)), np.random.default_rng(1)
    a, b = rng.normal(size=(2, 2000, 3)) * X.std(0) * rng.uniform(0, 4, (2, 2000, 1))
    at_a, at_b, between = (network.trace(rows)[0] for rows in (a, b, (a + b) / 2))
    slack = 1e-9 * abs(at_a).max()
    assert np.ptp(at_a) > 0.01
    assert (network.trace(a + abs(b) * monotone)[0] >= at_a - slack).all()
    bend = {"convex": 1, "concave": -1, None: 0}[curvature]
    assert (bend * (at_a + at_b - 2 * between) >= -slack).all()


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
@pytest.mark.parametrize("curvature", [None, "convex", "concave"])
def test_any_weights_keep_the_shape_through_surgery_and_files(tmp_path, degree, curvature):
    monotone, options = (1, 0, -1), {"kernel_init": nnx.initializers.normal(0.5), "rngs": nnx.Rngs(degree)}
    model = jaxkan.KAN([3, 4, 4, 2], 4, degree, monotone=monotone, curvature=curvature, **options)
    moved = jaxkan.update_grid(model, X)
    finer = jaxkan.refine(moved, X, 24)
    jaxkan.save(finer, tmp_path / "model")
    loaded = jaxkan.load(tmp_path / "model")
    for one in (model, moved, loaded, jaxkan.prune(finer, X, 0.1, inputs=True)):
        assert all(layer.constraint for layer in one.layers[1:])
        assert_shaped(one, monotone, curvature)
    plain = jaxkan.unconstrained(loaded)
    before, after, same = (to_host(to_network(one)).trace(X)[0] for one in (moved, finer, plain))
    assert (after - before).std() < 0.03 * before.std()
    np.testing.assert_allclose(same, after, atol=1e-4 * after.std())


def test_a_monotone_fit_of_a_curve_that_dips_is_its_isotonic_regression():
    x = np.column_stack([np.linspace(0, 7, 500), np.full(500, 3.0)])  # and a column that never varies
    y = 100 * (x[:, 0] + 2 * np.sin(x[:, 0]))
    result = jaxkan.fit(jaxkan.KANLayer(2, 1, grid=30, monotone=1, rngs=nnx.Rngs(0)), x, y, steps=2000)
    fitted = jaxkan.predict(result.model, x)[:, 0]
    assert np.diff(fitted).min() > -1e-3 and (fitted - isotonic_regression(y).x).std() < 0.02 * y.std()


@pytest.mark.slow
def test_a_convex_network_learns_a_convex_function_over_several_grids():
    x = X / X.std(0)
    y = np.logaddexp(x[:, 0] + x[:, 1] ** 2 / 4, -x[:, 2])
    result = jaxkan.fit(jaxkan.KAN([3, 6, 1], curvature="convex", rngs=nnx.Rngs(0)), X, y, grids=(4, 8))
    assert (jaxkan.predict(result.model, X)[:, 0] - y).std() < 0.08 * y.std()
    assert_shaped(result.model, 0, "convex")


def test_a_loop_of_ones_own_cannot_leave_the_constraint():
    layer = jaxkan.KANLayer(3, 1, curvature="concave", rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adam(0.3), wrt=nnx.Param)
    x = jax.numpy.asarray(X / X.std(0))

    @nnx.jit
    def step(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: ((layer(x) - x[:, :1] ** 2) ** 2).mean())(layer))

    for _ in range(10):
        step(layer, optimizer)
    assert_shaped(layer, 0, "concave")


def test_what_cannot_keep_a_constraint_says_so():
    model, y = jaxkan.KAN([3, 2, 1], monotone=1, rngs=nnx.Rngs(0)), X[:, 0]
    for verb in (
        lambda: jaxkan.fit(model, X, y, optimizer="lm"),
        lambda: jaxkan.to_formula(model, X, y),
        lambda: jaxkan.fix_edge(model, X, (0, 0, 0), "sin"),
        lambda: jaxkan.solve(model, [jaxkan.Condition(lambda u, p: u(p), X)]),
    ):
        with pytest.raises(ValueError, match="unconstrained"):
            verb()
    for widths, options, message in (
        ([3, 1], {"monotone": (1, 0)}, "each of the 3 inputs"),
        ([3, 1], {"monotone": "increasing"}, "monotone must be 1"),
        ([3, 1], {"curvature": True}, "curvature must be"),
        ([3, (1, 1), 1], {"curvature": "convex"}, "product node"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxkan.KAN(widths, rngs=None, **options)
