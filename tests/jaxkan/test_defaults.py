"""What `fit` must get right with its default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxkan
from jaxkan._arrays import to_host
from jaxkan._fit import detail
from jaxkan._model.modules import origin, to_network
from jaxkan._problems.losses import Rows
from jaxkan._problems.losses.squared import Squared
from jaxkan._problems.supervised import Supervised

RNG = np.random.default_rng


def new(*widths, seed=0, **options):
    return jaxkan.KAN(list(widths), rngs=nnx.Rngs(seed), **options)


def r2(model, x, y):
    return 1 - np.mean((np.asarray(model(x))[:, 0] - y) ** 2) / np.var(y)


def table(rows, columns=2, seed=0):
    return RNG(seed).uniform(-1, 1, (rows, columns))


def wave(x):
    return np.sin(3 * x[:, 0]) + x[:, 0] * x[:, 1]


TEST = table(500, seed=99)


@pytest.mark.parametrize("move", [jaxkan.update_grid, lambda model, x: jaxkan.refine(model, x, 6)])
def test_a_new_model_stays_new_when_its_knots_move(move):
    x = 500 + 500 * table(600)
    result = jaxkan.fit(move(new(2, 3, 1), x), x, x[:, 0] * x[:, 1] / 1e6, restarts=1)
    assert r2(result.model, x, x[:, 0] * x[:, 1] / 1e6) > 0.999


def test_whether_a_model_is_new_is_recorded(tmp_path):
    model = new(2, 3, 1)
    jaxkan.save(model, tmp_path / "model")
    copies = nnx.clone(model), jaxkan.load(tmp_path / "model"), nnx.jit(lambda: new(2, 3, 1))()
    assert all(origin(copy) == (True, False) for copy in copies)
    assert origin(new(2, 1, grid_range=(-1, 1))) == (True, True)
    model.layers[1].weight[...] *= -1
    jaxkan.save(model, tmp_path / "model")
    assert not origin(model).new and not origin(jaxkan.load(tmp_path / "model")).new
    x = 3 * TEST
    kept = jaxkan.fit(model, x, model(x), steps=1).model
    np.testing.assert_allclose(kept(x), model(x), atol=1e-4)


def test_bumps_that_are_learnt_in_turn_on_fixed_knots_all_stay():
    def bumps(x):
        return np.exp(-300 * (x - np.linspace(-0.8, 0.8, 5)) ** 2).sum(1)

    model = new(1, 1, grid=100, grid_range=(-1, 1), base="zero", use_bias=False)
    knots, x = np.array(model.layers[0].knots[...]), np.linspace(-1, 1, 500)[:, None]
    for part in np.split(x, 5):
        model = jaxkan.fit(model, part, bumps(part), update_grids=False).model
    assert r2(model, x, bumps(x)) > 0.99 and model.layers[0].bias is None
    np.testing.assert_array_equal(model.layers[0].knots[...], knots)


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("optimizer", ["auto", "adam"])
def test_no_model_comes_back_worse_than_it_went_in(trained, toy, optimizer, validated):
    result = jaxkan.fit(trained, *toy, steps=10, optimizer=optimizer, validation=toy if validated else None)
    assert r2(result.model, *toy) >= r2(trained, *toy) - 1e-9
    assert optimizer == "auto" or result.status == "unimproved"


def test_a_model_worse_than_a_constant_is_no_success():
    result = jaxkan.fit(new(2, 3, 1), TEST, wave(TEST), optimizer=optax.sgd(0.0), steps=1)
    assert result.status == "poor" and r2(result.model, TEST, wave(TEST)) < 0


def test_copies_of_rows_and_the_size_of_the_weights_change_nothing():
    x = table(60)
    y = wave(x) + 0.2 * RNG(1).normal(size=60)
    once = jaxkan.fit(new(2, 3, 1), x, y, restarts=2)
    twice = jaxkan.fit(new(2, 3, 1), np.tile(x, (2, 1)), np.tile(y, 2), sample_weight=5, restarts=2)
    assert r2(once.model, TEST, wave(TEST)) > 0.7 and twice.recipe == once.recipe
    np.testing.assert_allclose(twice.model(TEST), once.model(TEST), atol=1e-3)


def test_rows_that_are_equal_by_chance_all_count():
    x = RNG(0).integers(2, size=(400, 3))
    assert jaxkan.fit(new(3, 1), x, x.sum(1) > 1, loss="binary").recipe.rows == 400


def test_fine_grids_do_not_interpolate_noise():
    x = table(1200, 3)
    y = np.sin(np.pi * x[:, 0]) + x[:, 1] * x[:, 2]
    noisy = y[:150] + 0.02 * RNG(1).normal(size=150)
    model = jaxkan.fit(new(3, 3, 1), x[:150], noisy, grids=(3, 5, 10, 20), restarts=3).model
    errors = np.asarray(model(x))[:, 0] - y
    assert (errors[:150] + y[:150] - noisy).std() > 0.005 and errors[150:].std() < 0.04


def test_noise_that_grows_with_the_target_is_not_learnt():
    x = RNG(0).normal(size=(3000, 4))
    mean = np.exp(0.6 * x[:, 0] + 0.4 * np.sin(2 * x[:, 1]))
    model = jaxkan.fit(new(4, 4, 1), x[:1500], mean[:1500] * RNG(1).exponential(size=1500), restarts=1).model
    assert r2(model, x[1500:], mean[1500:]) > 0.7


@pytest.mark.parametrize("wrong", [1e6, -9999])
def test_one_wild_input_does_not_cost_the_other_rows(wrong):
    x, y = table(1000), wave(table(1000))
    x[7, 0] = wrong
    assert r2(jaxkan.fit(new(2, 4, 1), x, y, restarts=2).model, TEST, wave(TEST)) > 0.98


@pytest.mark.parametrize("sigma", [2, 3])
def test_lognormal_inputs(sigma):
    x = RNG(0).lognormal(0, sigma, (2000, 2))
    y = np.log(x[:, 0]) / sigma + x[:, 1] / (1 + x[:, 1])
    model = jaxkan.fit(new(2, 4, 1), x[:1000], y[:1000], restarts=2).model
    inside = ((x >= x[:1000].min(0)) & (x <= x[:1000].max(0))).all(1) & (np.arange(2000) >= 1000)
    assert r2(model, x[inside], y[inside]) > 0.98


@pytest.mark.parametrize(("loss", "least"), [("mse", 0.9), ("huber", 0.99)])
def test_one_wild_target_does_not_cost_the_other_rows(loss, least):
    x, y = table(1000), wave(table(1000))
    y[7] = 100
    result = jaxkan.fit(new(2, 4, 1), x, y, loss=loss, restarts=2)
    assert r2(result.model, TEST, wave(TEST)) > least and result.recipe.far_targets == (loss == "mse")
    assert loss == "huber" or result.history["loss"][-1] == pytest.approx(
        y.var() * (1 - r2(result.model, x, y))
    )


def test_sentinels_and_a_wild_validation_target_are_limited_too():
    x, y, wrong = table(300), wave(table(300)), wave(TEST[:100])
    y[:20], wrong[0] = -9999, 500
    result = jaxkan.fit(new(2, 3, 1), x, y, validation=(TEST[:100], wrong), restarts=2)
    assert r2(result.model, TEST, wave(TEST)) > 0.99 and result.status != "poor"


def test_huber_resists_outliers_where_most_targets_are_zero():
    y, truth = (np.maximum(wave(x) - 0.8, 0) for x in (table(300), TEST))
    y[:6] = 50
    assert r2(jaxkan.fit(new(2, 3, 1), table(300), y, loss="huber", restarts=2).model, TEST, truth) > 0.7


def test_inverse_variance_weights_help():
    x, sizes = table(300), np.where(np.arange(300) < 10, 0.01, 0.1)
    y = wave(x) + sizes * RNG(1).normal(size=300)
    model = jaxkan.fit(new(2, 3, 1), x, y, sample_weight=sizes**-2, restarts=2).model
    assert r2(model, TEST, wave(TEST)) > 0.99


def test_a_constant_column_has_no_effect():
    model = jaxkan.fit(new(3, 2, 1), np.c_[TEST, np.zeros(500)], wave(TEST), restarts=1).model
    zeros, fives = (model(np.c_[TEST, np.full(500, value)]) for value in (0, 5))
    np.testing.assert_allclose(zeros, fives, atol=1e-4)


def test_a_fitted_model_follows_a_change_of_units_and_survives_a_few_rows():
    y = wave(TEST) + 0.02 * RNG(1).normal(size=500)
    model = jaxkan.fit(new(2, 3, 1), TEST, y, restarts=1).model
    assert r2(jaxkan.fit(model, TEST * [1000, 1], 1e6 * y).model, TEST * [1000, 1], 1e6 * y) > 0.99
    assert r2(jaxkan.fit(model, TEST[:20], y[:20]).model, TEST, y) > 0.99


def test_frames_within_one_call_are_matched_by_name():
    x, y = pd.DataFrame(TEST, columns=["u", "v"]), pd.DataFrame(TEST * [1, 3], columns=["a", "b"])
    parts = [(x[:250], y[:250]), (x[250:][["v", "u"]], y[250:][["b", "a"]])]
    result = jaxkan.fit(new(2, 2), parts, epochs=200, validation=parts[1])
    assert result.model.feature_names == ("u", "v") and result.history["validation_loss"][-1] < 1e-3


def test_a_loss_that_is_written_for_flat_targets_gets_them():
    result = jaxkan.fit(new(2, 1), TEST, TEST[:, 0], loss=lambda out, y: jnp.mean((out[:, 0] - y) ** 2))
    assert r2(result.model, TEST, TEST[:, 0]) > 0.999


def test_the_additive_baseline_is_not_thrown_by_idle_heavy_columns():
    x = np.c_[table(540), RNG(1).lognormal(0, 2.5, (540, 50))]
    y = np.sin(2 * x[:, 0]) + x[:, 1]
    model = jaxkan.fit(new(52, 1), x[:40], y[:40] + 0.1 * RNG(2).normal(size=40)).model
    assert r2(model, x[40:], y[40:]) > 0.8


def test_two_columns_are_found_among_more_than_there_are_rows():
    x = table(600, 400)
    y = np.sin(3 * x[:, 0]) + x[:, 1] ** 2
    result = jaxkan.fit(new(400, (1, 1), 3, 1), x[:100], y[:100] + 0.1 * RNG(1).normal(size=100))
    assert r2(result.model, x[100:], y[100:]) > 0.8 and result.recipe.additive
    assert result.model.widths == [400, (1, (2,)), 3, 1]


@pytest.mark.parametrize("options", [{"optimizer": "lm", "steps": 24}, {"optimizer": "adam", "steps": 600}])
def test_twelve_layers_train(options):
    x = table(400)
    result = jaxkan.fit(new(2, *[3] * 11, 1, grid=3), x, wave(x), restarts=1, **options)
    assert r2(result.model, x, wave(x)) > 0.95


def test_a_grid_finer_than_the_rows_is_reached_by_refining():
    x = table(24)
    result = jaxkan.fit(new(2, 2, 1, grid=500), x, x[:, 0] * x[:, 1], restarts=1)
    assert result.recipe.grids == (24,) and [layer.grid for layer in result.model.layers] == [500, 500]
    assert result.status in ("finished", "converged")


@pytest.mark.parametrize("options", [{"restarts": 1, "steps": 5}, {"learning_rate": 0, "epochs": 2}])
def test_the_history_is_in_the_units_of_the_data(options):
    y = np.column_stack([1000 * TEST[:, 0], wave(TEST)])
    model = jaxkan.fit(new(2, 2), TEST, y, steps=3).model
    result = jaxkan.fit(model, TEST, y, validation=(TEST, y), **options)
    error = np.mean((np.asarray(result.model(TEST)) - y) ** 2)
    assert [result.history[name][-1] for name in ("loss", "validation_loss")] == pytest.approx(
        [error] * 2, 0.02
    )


def test_a_loss_is_traced_anew_and_sees_jax_arrays():
    y, q = np.linspace(0, 1, 101), None

    def pinball(outputs, targets):
        error = (targets - outputs).at[:].multiply(2)
        return jnp.maximum(q * error, (q - 1) * error)

    for q in (0.1, 0.9):
        model = jaxkan.fit(new(1, 1), np.zeros(101), y, loss=pinball, epochs=30).model
        assert model(np.zeros(1)) == pytest.approx(q, abs=0.03)


def test_a_function_of_a_key_is_traced_anew():
    slope = None

    def draw(key):
        x = jax.random.uniform(key, (512, 1), minval=-1)
        return x, x * slope

    for slope in (jnp.ones(1), -jnp.ones(1)):
        assert jaxkan.fit(new(1, 1), draw, steps=200).model(np.ones(1)) == pytest.approx(
            float(slope[0]), abs=0.1
        )


def test_compiled_programs_are_shared_by_equal_losses_and_bounded():
    from jaxkan._programs import _jitted

    def run():
        jaxkan.fit(new(2, 1), TEST, TEST[:, 0], loss=lambda a, b: (a - b) ** 2, steps=2, batch_size=500)
        return _jitted.cache_info()

    assert run().misses == (info := run()).misses and info.maxsize


def test_column_names_are_recorded_and_saved(tmp_path):
    frame = pd.DataFrame(TEST, columns=["mass", "speed"])
    for model in (new(2, 1), jaxkan.KANLayer(2, 1, rngs=nnx.Rngs(0))):
        model = jaxkan.fit(model, frame, TEST[:, 0]).model
        jaxkan.save(jaxkan.refine(model, frame, 7), tmp_path / "model")
        loaded, swapped = jaxkan.load(tmp_path / "model"), frame[["speed", "mass"]]
        again = jaxkan.fit(loaded, swapped, TEST[:, 0], validation=(swapped, TEST[:, 0])).model
        assert again.feature_names == ("mass", "speed") and r2(again, swapped, TEST[:, 0]) > 0.999


def test_initialisers_and_layers_without_a_bias():
    options = {"kernel_init": nnx.initializers.constant(2.0), "use_bias": False, "base": "zero"}
    layer = jaxkan.KANLayer(2, 1, rngs=nnx.Rngs(0), **options)
    np.testing.assert_allclose(layer(TEST), 4, rtol=1e-5)  # B-splines add up to 1.
    assert len(jax.tree.leaves(nnx.state(layer, nnx.Param))) == 1
    for optimizer in ("lm", "adam"):
        model = jaxkan.fit(layer, TEST, 1 + TEST[:, 0], optimizer=optimizer).model
        assert model.bias is None and r2(model, TEST, 1 + TEST[:, 0]) > 0.999


def test_the_implementation_can_be_switched_and_survives_a_fit():
    model = new(2, 2, 1)
    model.set_attributes(implementation="xla")
    model = jaxkan.fit(model, TEST, TEST[:, 0], steps=1).model
    assert [layer.settings.implementation for layer in model.layers] == ["xla", "xla"]
    with pytest.raises(ValueError, match="implementation"):
        model.set_attributes(implementation="fast")


def batches(sizes):
    x = table(sum(sizes))
    return [(part, wave(part)) for part in np.split(x, np.cumsum(sizes)[:-1])]


class Loader:
    """It knows its number of batches, but not of rows."""

    def __init__(self, parts):
        self.parts = parts

    def __iter__(self):
        return iter(self.parts)

    def __len__(self):
        return len(self.parts)


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize("sizes", [[1] + [100] * 9, [100] * 90 + [1000] * 2])
def test_every_row_of_uneven_batches_is_used_in_every_epoch(kind, sizes):
    result = jaxkan.fit(new(2, 1), kind(batches(sizes)), epochs=5)
    assert (result.history["step"][-1], result.status) == (5 * -(-sum(sizes) // 100), "finished")


def test_a_stream_that_ends_or_fails_early_says_so_and_keeps_its_progress(tmp_path):
    result = jaxkan.fit(new(2, 1), iter(batches([500] * 40)), steps=2000)
    assert (result.history["step"][-1], result.status) == (40, "exhausted")

    def failing():
        yield from batches([500] * 45)
        raise OSError("The disk is gone.")

    with pytest.raises(OSError, match="disk is gone") as stop:
        jaxkan.fit(new(2, 1), failing(), steps=2000, checkpoint=tmp_path)
    result = stop.value.result
    assert (result.history["step"][-1], result.status) == (45, "interrupted")
    assert r2(result.model, TEST, wave(TEST)) > 0.3 and (tmp_path / "jaxkan_45").is_dir()


@pytest.mark.parametrize("finest", [400, 1000])
def test_a_very_fine_last_grid_keeps_the_accuracy_of_the_coarser_ones(finest):
    x, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 8))
    model = jaxkan.KAN([8, 1], grid=5, rngs=nnx.Rngs(0))
    result = jaxkan.fit(model, x, np.sin(2 * x).sum(1), grids=(5, 20, finest))
    assert result.optimizer == "lm" and result.model.layers[0].grid == finest
    np.testing.assert_allclose(result.model(0.95 * fresh)[:, 0], np.sin(1.9 * fresh).sum(1), atol=1e-3)


def test_a_jump_to_a_very_fine_grid_still_learns_what_the_first_cannot():
    x, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 8))
    result = jaxkan.fit(jaxkan.KAN([8, 1], rngs=nnx.Rngs(0)), x, np.sin(15 * x[:, 0]), grids=(5, 400))
    np.testing.assert_allclose(result.model(0.95 * fresh)[:, 0], np.sin(14.25 * fresh[:, 0]), atol=0.02)


@pytest.mark.parametrize(("noise", "most"), [(0, 0.02), (0.2, 0.1)])
def test_one_rough_curve_among_idle_columns_does_not_pass_for_noise(noise, most):
    x = RNG(0).uniform(-1, 1, (1500, 5))
    y = np.sin(40 * x[:, 0]) + x[:, 1]
    result = jaxkan.fit(new(5, 1, grid=70), x[:500], y[:500] + noise * RNG(1).normal(size=500))
    assert np.std(jaxkan.predict(result.model, x[500:])[:, 0] - y[500:]) < most
    assert (np.diff(result.history["step"]) >= 0).all()


def test_a_node_that_shrinks_for_many_rounds_keeps_its_digits_in_float32():
    rng = RNG(0)
    x = rng.uniform(-1, 1, (3800, 4))[:800]
    y = np.sin(25 * x[:, 0]) + x[:, 1] + 0.1 * rng.normal(size=800)
    result = jaxkan.fit(new(4, 2, 1, grid=40), x, y)
    error = np.mean((jaxkan.predict(result.model, x)[:, 0] - y) ** 2)
    assert error == pytest.approx(result.history["loss"][-1], rel=0.02)


def test_pure_noise_gets_no_second_try():
    x, network = RNG(0).uniform(-1, 1, (300, 40)), to_host(to_network(jaxkan.KAN([40, 1], 100, rngs=None)))
    problem = Supervised(Rows(x, RNG(1).normal(size=(300, 1)), np.full(300, 1 / 300)), Squared(), np.ones(1))
    assert not detail._missed(problem, network)
