from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from scipy.optimize import least_squares

import jaxkan
from jaxkan._arrays import to_host
from jaxkan._fit import sources, tables
from jaxkan._model.forward import forward
from jaxkan._model.modules import to_network
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Rows, find_loss
from jaxkan._problems.penalties import penalties
from jaxkan._solvers import levenberg, optimizers

# One shape and one schedule, so that most tests share a compiled program.
ADAM = {"optimizer": "adam", "batch_size": 100, "steps": 600}

JACOBIAN = jax.jit(jax.jacrev(lambda params, network, x: forward(network.with_params(params), x)))


def new(widths=(2, 3, 1), seed=0, **options):
    return jaxkan.KAN(list(widths), rngs=nnx.Rngs(seed), **options)


def outputs(model, x):
    return to_host(to_network(model)).trace(np.asarray(x, float))[0]


def rmse(model, x, y):
    return np.sqrt(np.mean((outputs(model, x).reshape(np.shape(y)) - y) ** 2))


def same(first, second):
    return all(map(np.array_equal, *(jax.tree.leaves(to_network(model)) for model in (first, second))))


def test_levenberg_marquardt_gains_digits_with_each_grid(x64, toy):
    model = new((2, 1, 1), param_dtype=jnp.float64)
    result = jaxkan.fit(model, *toy, grids=(3, 5, 10, 20))
    assert (result.optimizer, result.model.layers[1].grid) == ("lm", 20) and same(
        model, new((2, 1, 1), param_dtype=float)
    )
    x = np.random.default_rng(1).uniform(-0.99, 0.99, (500, 2))
    assert rmse(result.model, x, np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)) < 1e-4
    assert result.history["loss"][-1] == pytest.approx(rmse(result.model, *toy) ** 2)


@pytest.mark.parametrize(
    ("options", "error"),
    [(ADAM, 0.1), (ADAM | {"grids": (3, 8)}, 0.1), ({"optimizer": "lbfgs", "epochs": 200}, 0.05)],
)
def test_other_optimizers_learn_and_repeat(toy, options, error):
    first, second = (jaxkan.fit(new(), *toy, **options).model for _ in range(2))
    assert rmse(first, *toy) < error and same(first, second)


@pytest.mark.parametrize("kind", ["mse", "huber", "binary", "multiclass"])
def test_the_gradient_and_the_gauss_newton_matrix_match_autodiff(x64, kind):
    rng, loss = np.random.default_rng(0), find_loss(kind)
    x, y = rng.uniform(-1, 1, (30, 2)), np.eye(2)[rng.integers(2, size=30)]
    model = jaxkan.fix_edge(new((2, (1, [3]), 2), grid=2, param_dtype=float), x, (1, 0, 1), "sin")
    network, weight = to_host(to_network(model)), rng.dirichlet(np.ones(30))
    problem = Linearization(network, Rows(x, y, weight), loss, 1)
    gradient, matrix = problem.linearize(problem.pack(network))
    by_params = to_host(JACOBIAN(network.params, network, x))
    rows = [jax.tree.map(lambda a, at=at: a[at], by_params) for at in np.ndindex(y.shape)]
    jacobian, at = np.array([problem.pack(network.with_params(row)) for row in rows]), outputs(model, x)

    def total(flat):
        return weight @ loss.per_row(flat.reshape(y.shape), y)

    slope, bend = jax.jit(lambda flat: (jax.grad(total)(flat), jax.hessian(total)(flat)))(at.ravel())
    if kind == "huber":  # The parabola that touches it, in place of its own curvature.
        bend = np.diag(slope / (at - y).ravel())
    np.testing.assert_allclose(gradient, slope @ jacobian, atol=1e-7)
    np.testing.assert_allclose(matrix, jacobian.T @ bend @ jacobian, atol=1e-6)


@pytest.mark.parametrize(("optimizer", "loss"), [("lm", "mse"), ("lm", "huber"), ("lbfgs", "huber")])
def test_solvers_reach_scipys_minimum(x64, optimizer, loss):
    x = np.linspace(-1, 1, 200)
    y = np.sin(4 * x) + 0.3 * np.random.default_rng(0).standard_t(2, 200)
    model = new((1, 1), base="zero", param_dtype=float)
    model = jaxkan.fit(model, x, y, loss=loss, optimizer=optimizer, smoothness=0).model
    basis = BSpline.design_matrix(x, jaxkan.to_bspline(model, (0, 0, 0)).t, 3).toarray()
    reach = 0.5 * np.ptp(np.quantile(y, [0.25, 0.75], method="inverted_cdf")) / 1.349
    options = {"loss": "huber", "f_scale": reach} if loss == "huber" else {}
    best = least_squares(lambda c: basis @ c - y, np.zeros(8), **options)
    np.testing.assert_allclose(model(x[:, None])[:, 0], basis @ best.x, atol=2e-3)


def test_the_public_penalties_are_those_of_fit_and_have_gradients(toy):
    model, x = jaxkan.fix_edge(new((2, (1, 1), 1)), toy[0], (0, 0, 0), "sin"), toy[0]
    network = to_host(to_network(model))
    terms, sparsity = penalties(network, network.trace(x)[1], 1, 1)
    pairs = zip(terms, network.layers, strict=True)
    rough = sum(term._replace(variance=None)(layer.live_weight) for term, layer in pairs)
    found = jaxkan.sparsity_penalty(model, x), jaxkan.smoothness_penalty(model)
    np.testing.assert_allclose(found, (sparsity, rough), rtol=2e-3)
    slopes = nnx.grad(lambda model: jaxkan.sparsity_penalty(model, x) + jaxkan.smoothness_penalty(model))(
        model
    )
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))
    # The spline z, on knots 2 long, has a first derivative of 2 in units of their range, and no other.
    line = jaxkan.KANLayer(1, 1, grid=4, degree=1, rngs=None)
    line.weight[...] = jnp.array([[[-1, -0.5, 0, 0.5, 1, 0]]])
    assert jaxkan.smoothness_penalty(line) == pytest.approx(4e-3, rel=1e-4)


def test_the_sparsity_sees_each_edges_standard_deviation(toy):
    network = to_host(to_network(new()))
    seen = network.trace(toy[0])[1]
    for term, layer, z in zip(penalties(network, seen, 1, 0)[0], network.layers, seen, strict=True):
        np.testing.assert_allclose(term.deviations(layer.weight)[0], layer.edge_values(z).std(-1), atol=1e-4)


@pytest.mark.parametrize("options", [{"restarts": 2}, ADAM])
def test_scales_and_odd_columns_do_not_matter(toy, options):
    x, y = toy
    plain = rmse(jaxkan.fit(new(), x, y, **options).model, x, y)
    wild = pd.DataFrame({"big": 1e6 * x[:, 0] + 3e6, "small": 1e-6 * x[:, 1]})
    assert rmse(jaxkan.fit(new(), wild, 1e5 + 1e3 * y, **options).model, wild, 1e5 + 1e3 * y) < 2e3 * plain


def test_constant_and_discrete_columns_train():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.full(200, 7), rng.integers(2, size=200), rng.choice([1, 2, 50], 200)])
    y = x[:, 1] + np.log(x[:, 2])
    model = jaxkan.fit(new((3, 2, 1)), x, y, restarts=1).model
    assert rmse(model, x, y) < 1e-3 and all((np.diff(layer.knots[...]) > 0).all() for layer in model.layers)
    assert (
        rmse(jaxkan.fit(new((3, 2, 1)), x, np.full(200, 4.0), restarts=1).model, x, np.full(200, 4.0)) < 1e-4
    )


def test_fine_detail_and_tiny_tables_are_not_taken_for_noise():
    x = np.linspace(-1, 1, 400)[:, None]
    for sparsity in (0, 1e-3):
        model = jaxkan.fit(new((1, 1), grid=40), x, np.sin(20 * x), sparsity=sparsity).model
        assert rmse(model, x, np.sin(20 * x)) < 0.01
    corners, xor = [[0, 0], [0, 1], [1, 0], [1, 1]], np.array([0, 1, 1, 0])
    assert rmse(jaxkan.fit(new(), corners, xor).model, corners, xor) < 0.01


def test_noise_is_not_learned_by_default():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1200, 3))
    for widths in ((3, 4, 1), (3, 24, 24, 1)):
        model = jaxkan.fit(new(widths), x[:200], x[:200, 0] + rng.normal(size=200)).model
        assert rmse(model, x[200:], x[200:, 0]) < 0.45


@pytest.mark.parametrize("options", [{"restarts": 1}, ADAM])
def test_classifiers_and_several_outputs(toy, options):
    x, y = toy
    labels = np.digitize(y, [1, 2])
    logits = outputs(jaxkan.fit(new((2, 3, 3)), x, labels, loss="multiclass", **options).model, x)
    assert np.mean(logits.argmax(1) == labels) > 0.95
    assert (
        np.mean(
            (outputs(jaxkan.fit(new(), x, y > 1, loss="binary", **options).model, x)[:, 0] > 0) == (y > 1)
        )
        > 0.95
    )


def test_outputs_of_unlike_scales_are_all_learned_by_a_layer(toy):
    x, y = toy[0], toy[0] ** 2 * [1e-4, 1e4]
    layer = jaxkan.fit(jaxkan.KANLayer(2, 2, rngs=nnx.Rngs(0)), x, y).model
    assert isinstance(layer, jaxkan.KANLayer) and ((outputs(layer, x) - y).std(0) < 1e-4 * y.std(0)).all()


def test_weights_and_custom_losses_find_the_right_statistic():
    x, y = np.zeros(300), np.tile([0.0, 10, 110], 100)
    for options in ({}, ADAM):
        weighted = jaxkan.fit(new((1, 1)), x, y, sample_weight=np.tile([1, 3, 0], 100), **options)
        assert outputs(weighted.model, [[0]]) == pytest.approx(7.5, abs=0.1)
    median = jaxkan.fit(new((1, 1)), x, y, loss=lambda out, y: jnp.abs(out - y).mean(), epochs=50)
    assert median.optimizer == "lbfgs" and outputs(median.model, [[0]]) == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize("options", [{"restarts": 1, "smoothness": 0}, ADAM])
def test_validation_keeps_the_best_model(toy, options):
    x, y = toy
    result = jaxkan.fit(new(), x, y, validation=(x, 0.5 * y + 1), **options)
    losses = result.history["validation_loss"]
    assert rmse(result.model, x, 0.5 * y + 1) ** 2 == pytest.approx(losses.min(), rel=1e-4)
    assert jaxkan.plot_loss(result).axes[0].get_lines()[1].get_ydata().tolist() == losses.tolist()


def test_a_diverging_run_says_so_and_returns_a_good_model(toy):
    optimizer = optax.sgd(lambda step: jnp.where(step < 300, 0.02, 1e4))
    with pytest.warns(RuntimeWarning, match="diverged"):
        result = jaxkan.fit(new(), *toy, **ADAM | {"optimizer": optimizer})
    assert result.status == "diverged" and rmse(result.model, *toy) < 0.5 * toy[1].std()


@pytest.mark.slow
def test_a_second_fit_compiles_nothing(toy):
    events = []

    def loss(outputs, y):
        return (outputs - y) ** 2

    def run(rate, seed):
        options = ADAM | {"optimizer": optax.adam(rate), "loss": loss}
        return jaxkan.fit(new(seed=seed), *toy, validation=toy, seed=seed, **options).model

    def listen(name, _, **__):
        events.append(name)

    first = run(0.01, 0)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(0.01, 1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [name for name in events if "backend_compile" in name]
    assert not same(first, run(0.001, 0))


def test_knots_follow_the_hidden_values(toy):
    def share_outside(**options):
        network = to_host(to_network(jaxkan.fit(new(), *toy, learning_rate=0.3, **ADAM, **options).model))
        z, knots = network.trace(toy[0])[1][1], network.layers[1].knots
        return np.mean((z < knots[:, :1]) | (z > knots[:, -1:]))

    assert share_outside() < 0.03 < share_outside(update_grids=False)


def test_many_models_equal_each_alone_and_one_may_diverge(toy):
    x, y = toy
    options = ADAM | {"steps": 60, "update_grids": False}
    xs, ys = [x, x[::-1], x[:550]], [y, 2 * y, y[:550]]
    results = jaxkan.fit_many([new(seed=seed) for seed in range(3)], xs, ys, **options)
    alone = jaxkan.fit(new(seed=1), xs[1], ys[1], seed=1, **options).model
    np.testing.assert_allclose(outputs(results[1].model, x), outputs(alone, x), atol=5e-3)

    def loss(outputs, y):
        return (outputs - y) ** 2 * jnp.where(y < 0, jnp.nan, 1)

    spoiled = np.where(np.arange(len(y)) == 300, -1, y)
    with pytest.warns(RuntimeWarning, match="diverged"):
        results = jaxkan.fit_many([new()] * 3, [x] * 3, [spoiled, y, spoiled], loss=loss, **ADAM)
    assert [r.status for r in results] == ["diverged", "finished", "diverged"] and rmse(
        results[1].model, x, y
    ) < 0.1


@given(st.integers(1, 3000), st.integers(1, 400), st.integers(0, 2))
def test_an_epoch_takes_every_row_once_with_equal_weight(rows, batch, epoch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_WINDOW", 1000)
        table = tables.Table(
            tables.Columns(to_network(jaxkan.KAN([1, 1], rngs=None)), find_loss("mse")),
            *[np.arange(rows)] * 2,
        )
        steps = -(-rows // batch)
        feed, _ = sources.Epochs(table, steps, rows, 0, None).feed(epoch * steps, steps, steps + 1)
    real = feed.weight > 0
    assert sorted(feed.x[real][:, 0]) == list(range(rows)) and np.allclose(feed.weight[real], steps / rows)
    assert rows < 20 or (np.diff(feed.x[real][:, 0]) != 1).any()


def test_memory_maps_and_resident_tables_give_the_same_model(toy, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", toy[0])
    mapped, plain = np.load(tmp_path / "x.npy", "r+"), jaxkan.fit(new(), *toy, **ADAM).model
    assert same(jaxkan.fit(new(), mapped, toy[1], **ADAM).model, plain)
    mapped[17, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 17, column 1"):
        jaxkan.fit(new(), mapped, toy[1], **ADAM)
    monkeypatch.setattr(
        sources, "memory", Mock(default_platform=lambda: "gpu", layer_budget=lambda _: 1 << 30)
    )
    assert rmse(jaxkan.fit(new(), *toy, **ADAM).model, toy[0], outputs(plain, toy[0])) < 1e-3


@pytest.mark.slow
def test_iterables_and_functions_of_a_key(toy):
    x, y = toy
    batches = [(x[at : at + 100], y[at : at + 100]) for at in range(0, 550, 100)] + [(x[:7], y[:7])]
    listed = jaxkan.fit(new(), batches, epochs=100)
    assert listed.history["step"][-1] == 700 and rmse(listed.model, x, y) < 0.1
    once = jaxkan.fit(new(), (batch for _ in range(100) for batch in batches))
    assert once.history["step"][-1] == 607 and rmse(once.model, x, y) < 0.3

    def draw(key):
        x = jax.random.uniform(key, (100, 2), minval=-1)
        return x, jnp.exp(jnp.sin(jnp.pi * x[:, 0]) + x[:, 1] ** 2)

    assert rmse(jaxkan.fit(new(), draw, steps=600, restarts=2).model, x, y) < 0.1


def test_ctrl_c_hands_over_a_full_batch_run(toy, monkeypatch):
    advance, calls = levenberg.Levenberg.step, iter(range(3))

    def interrupt(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(levenberg.Levenberg, "step", interrupt)
    with pytest.raises(jaxkan.Interrupted) as stop:
        jaxkan.fit(new(), *toy, progress=True)
    assert stop.value.result.status == "interrupted" and rmse(stop.value.result.model, *toy) < 0.2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(9)}, "9 rows, but its x has 10"),
        ({"y": np.ones((10, 2))}, r"shape \(10, 2\)"),
        ({"y": None}, "y is missing"),
        ({"y": np.where(np.arange(10) == 4, np.nan, 1)}, "y has NaN at row 4"),
        ({"x": np.full((10, 2), "a")}, "real numbers"),
        ({"y": -np.ones(10), "loss": "binary"}, "labels from 0 to 1"),
        ({"loss": "mae"}, "loss must be"),
        ({"optimizer": "newton"}, "optimizer must be"),
        ({"optimizer": "lm", "batch_size": 4}, "no batch_size"),
        ({"epochs": 0}, "epochs"),
        ({"grids": 5}, "grids must list"),
        ({"sparsity": -1}, "sparsity"),
        ({"sample_weight": np.zeros(10)}, "sample_weight"),
        ({"validation": (np.ones((3, 5)), np.ones(3))}, "validation x has shape"),
        ({"x": iter([(np.ones((4, 2)), np.ones(4))]), "y": None, "epochs": 2}, "iterator"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxkan.fit(new(), **{"x": np.ones((10, 2)), "y": np.ones(10)} | change)


def test_a_column_that_float32_would_flatten_is_refused(toy):
    x, y = toy
    with pytest.raises(ValueError, match="Column 1 of x varies too little"):
        jaxkan.fit(new(), x * [1, 20] + [0, 1.7e9], y)
    with pytest.raises(ValueError, match="Column 0 of y varies too little"):
        jaxkan.fit(new(), x, y.astype(float) + 1e9)


@pytest.mark.parametrize("depth", [0, 3])
def test_optimizers_share_a_program_only_if_they_are_the_same(depth):
    def nested(rate):
        optimizer = optax.sgd(rate)
        for _ in range(depth):
            optimizer = optax.apply_if_finite(optax.chain(optimizer), 3)
        return optimizers.traced(optimizer, to_network(new()).params)

    assert nested(0.1) == nested(0.1) != nested(0.2)


def test_lookahead_is_refused_by_name(toy):
    with pytest.raises(ValueError, match="second set of weights"):
        jaxkan.fit(new(), *toy, optimizer=optax.lookahead(optax.sgd(0.1), 3, 0.5))
