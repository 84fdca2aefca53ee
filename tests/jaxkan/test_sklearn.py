import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxkan
from jaxkan._estimators import jumps, warps
from jaxkan.sklearn import KANClassifier, KANRegressor


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [KANRegressor, KANClassifier])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(restarts=1, epochs=12, grid=2))
    assert sum(result["status"] == "passed" for result in results) > 50


def test_a_search_over_a_pipeline_on_a_data_frame_pickles():
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    names = pd.Series(np.array(["barolo", "grignolino", "barbera"])[y])
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), KANClassifier(hidden=()))
    search = GridSearchCV(pipeline, {"kanclassifier__grid": [1, 3]}, cv=3).fit(x, names)
    assert search.best_score_ > 0.94 and search.best_estimator_[-1].feature_names_in_[0] == "alcohol"
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(search)).predict_proba(x), search.predict_proba(x)
    )


def test_the_default_finds_an_interaction_and_ignores_noise():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    assert KANRegressor().fit(x[:200], x[:200].prod(1)).score(x[200:], x[200:].prod(1)) > 0.999
    assert (
        cross_val_score(KANRegressor(restarts=1), *datasets.load_diabetes(return_X_y=True), cv=3).mean()
        > 0.46
    )


def test_timestamps_and_a_large_offset_cost_no_accuracy():
    u = np.random.default_rng(0).uniform(-1, 1, (300, 1))
    x, y = 1.7e9 + 20 * u, 1e8 + u[:, 0] ** 2
    estimator = pickle.loads(pickle.dumps(KANRegressor().fit(x[:200], y[:200])))
    assert estimator.score(x[200:], y[200:]) > 0.9999


def test_a_missing_extra_is_named_and_imports_stay_light(python):
    script = """
import sys, jaxkan
print([name for name in ("sympy", "matplotlib", "sklearn", "orbax", "scipy.linalg") if name in sys.modules])
sys.modules["sklearn"] = None
try:
    import jaxkan.sklearn
except ImportError as error:
    print(error)
"""
    loaded, message = python("-c", script).splitlines()[-2:]
    assert loaded == "[]" and '"sklearn" extra' in message


def noisy(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, np.sin(3 * x[:, 0]) + x[:, 1] ** 2 + 0.1 * rng.normal(size=rows)


def test_uniform_weights_and_copies_of_rows_change_nothing():
    x, y = noisy(60)
    once = KANRegressor(hidden=()).fit(x, y).predict(x)
    for rows in ((x, y, np.full(60, 5)), (x, y, 0.3), (np.tile(x, (2, 1)), np.tile(y, 2))):
        np.testing.assert_array_equal(KANRegressor(hidden=()).fit(*rows).predict(x), once)
    drawn = np.random.default_rng(0).integers(60, size=240)
    assert KANRegressor(hidden=()).fit(x[drawn], y[drawn]).score(*noisy(500, 1)) > 0.93


def test_a_discrete_table_keeps_its_repeats_as_evidence():
    x = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (40, 1))
    assert KANClassifier(restarts=2).fit(x, x[:, 0] ^ x[:, 1]).score(x, x[:, 0] ^ x[:, 1]) == 1
    rates = np.random.default_rng(0).uniform(0.1, 0.9, 30)
    counts = np.concatenate([200 * (1 - rates), 200 * rates]).round()
    levels, y = np.tile(np.arange(30), 2)[:, None], np.repeat([0, 1], 30)
    tally = KANClassifier(categorical_features=[0]).fit(levels, y, counts)
    np.testing.assert_allclose(tally.predict_proba(levels[:30])[:, 1], rates, atol=0.06)


def test_gaps_and_categories_in_a_data_frame():
    rng, rows = np.random.default_rng(0), 900
    size, shop, effects = rng.normal(size=rows), rng.integers(25, size=rows), rng.normal(size=25)
    colour, gap = rng.choice(["red", "blue", None], rows), rng.random(rows) < 0.2
    y = np.where(gap, 3, size) + 2 * (colour == "red") - pd.isna(colour) + effects[shop]
    frame = pd.DataFrame(
        {
            "size": pd.array(np.where(gap, None, size), "Float64"),
            "colour": colour,
            "shop": pd.Categorical(shop),
            "id": [f"row {n}" for n in range(rows)],
        }
    )
    estimator = pickle.loads(pickle.dumps(KANRegressor(hidden=()).fit(frame[:700], y[:700])))
    # Categories go by their values, whatever their order in the frame's type.
    test = frame[700:].assign(shop=pd.Categorical(shop[700:], range(25)[::-1]))
    assert estimator.score(test, y[700:]) > 0.95
    assert np.abs(estimator.predict(test.assign(colour="green", shop=99, size=np.nan)) - 2).max() < 1
    assert jaxkan.attribute(estimator.model_, estimator.model_inputs(test)).inputs[-1] < 0.02
    with pytest.raises(ValueError, match="holds numbers, but also 'n/a'"):
        KANRegressor().fit(frame.assign(size=["n/a", *map(str, size[1:])]), y)
    with pytest.raises(ValueError, match="'shoe', which is no column"):
        KANRegressor(categorical_features=["shoe"]).fit(frame, y)


def test_class_weights_shift_the_odds_by_their_ratio():
    rng = np.random.default_rng(0)
    y = rng.random(1500) < 0.1
    x = rng.normal(y, 1)[:, None]
    plain, tripled, balanced = (
        KANClassifier(class_weight=weights).fit(x, y).decision_function([[0.5]])[0]
        for weights in (None, {True: 3}, "balanced")
    )
    np.testing.assert_allclose([tripled - plain, balanced], [np.log(3), 0], atol=0.25)


def test_estimators_pickled_by_the_first_release_open_and_fit_again():
    stored = pickle.loads((Path(__file__).parent / "data/estimators-0.1.0.pickle").read_bytes())
    frame = pd.DataFrame(x := stored["x"], columns=["a", "b"])
    np.testing.assert_allclose(stored["regressor"].predict(frame), stored["values"], atol=1e-9)
    np.testing.assert_allclose(stored["classifier"].predict_proba(x), stored["probabilities"], atol=1e-9)
    assert clone(stored["classifier"]).fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) > 0.95
    with pytest.raises(ValueError, match="NaN"):
        stored["classifier"].predict([[0, np.nan]])


def test_heavy_tails_are_tamed_in_a_model_that_takes_the_raw_columns():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(0, 3, 1400), rng.standard_cauchy(1400), rng.normal(size=1400)])
    y = np.sin(np.log(x[:, 0]) / 2) + np.arctan(x[:, 1]) + x[:, 2] + 0.1 * rng.normal(size=1400)
    estimator = KANRegressor(hidden=()).fit(x[:400], y[:400])
    assert estimator.score(x[400:], y[400:]) > 0.97
    np.testing.assert_allclose(estimator.model_(x)[:, 0], estimator.predict(x), atol=1e-3)
    assert abs(estimator.predict([[1e12, -1e12, 0]])) < 5
    # A line in the raw column is better served without the warp.
    y = x[:, 0] + x[:, 2]
    assert KANRegressor(hidden=()).fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.999


def test_the_rewritten_first_layer_is_the_warp_and_then_the_layer():
    x = np.random.default_rng(0).normal(size=(500, 2))
    x = np.column_stack([np.where(x[:, 1] > 1.5, -9999, np.exp(2 * x[:, 0])), x[:, 1]])
    found, new = warps.find_warps(x), x * [1.5, 3]
    model = jaxkan.update_grid(jaxkan.KAN([2, 3, 1], rngs=nnx.Rngs(0)), warps.warped(x, found))
    assert list(found) == [0]
    np.testing.assert_allclose(
        warps.on_raw_columns(model, found)(new), model(warps.warped(new, found)), rtol=1e-3, atol=5e-3
    )


def test_thresholds_are_found_and_built_into_the_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 2))
    y = 2 * (x[:, 0] > 0.3) + np.sin(x[:, 1]) + 0.2 * rng.normal(size=1600)
    estimator = KANRegressor(restarts=1).fit(x[:600], y[:600])
    assert np.diff(estimator.predict([[0.25, 0], [0.35, 0]]))[0] == pytest.approx(2, abs=0.2)
    assert not jumps.find_jumps(x, rng.standard_t(3, (1600, 1)))


def test_dates_and_levels_mean_the_same_however_they_are_stored():
    levels = np.random.default_rng(0).integers(20, size=400)
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=400, unit="s"), "shop": levels})
    y = np.sin(np.arange(400) / 60) + 2 * np.sin(7 * levels)
    estimator = KANRegressor((), categorical_features=["shop"]).fit(frame, np.append(-9999, y[1:]))
    assert estimator.score(frame.astype({"day": "datetime64[ns]", "shop": str}), y) > 0.95


@pytest.mark.slow
def test_huber_and_a_loss_of_ones_own():
    x, y = noisy(300)
    spoilt = np.where(np.arange(300) % 50, y, 100)
    assert KANRegressor(loss="huber", restarts=1).fit(x, spoilt).score(*noisy(500, 1)) > 0.96

    def pinball(outputs, targets):
        return jnp.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))

    assert np.mean(KANRegressor(loss=pinball, restarts=1).fit(x, y).predict(x) > y) == pytest.approx(
        0.9, abs=0.06
    )
    with pytest.raises(ValueError, match="loss must be one of auto, log_loss"):
        KANClassifier(loss="huber").fit(x, y > 0)
