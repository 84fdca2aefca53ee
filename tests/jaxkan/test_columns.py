"""A DataFrame's columns are matched by name, or refused, by everything that takes rows."""

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxkan

X = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [1, 2, 5]
Y = X[:, 0] ** 2 + X[:, 2]
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
SHUFFLED = FRAME[["c", "a", "b"]].assign(note="text")


def fitted(frame):
    return jaxkan.fit(jaxkan.KAN([3, 1], rngs=nnx.Rngs(0)), frame, Y).model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    jaxkan.save(fitted(FRAME), path := tmp_path_factory.mktemp("columns") / "model")
    return jaxkan.load(path)


CALLS = {
    "call": lambda model, x: model(x),
    "one row": lambda model, x: model(x.iloc[0]),
    "predict": jaxkan.predict,
    "outside_grid": jaxkan.outside_grid,
    "prune": lambda model, x: jaxkan.prune(model, x)(x),
    "refine": lambda model, x: jaxkan.refine(model, x, 7)(x),
    "fix_edge": lambda model, x: jaxkan.fix_edge(model, x, (0, 0, 0), "x^2")(x),
    "candidates": lambda model, x: jaxkan.candidates(model, x, (0, 0, 0), ["linear"])[0].r2,
    "fit": lambda model, x: jaxkan.fit(model, x, Y, validation=(x, Y), steps=2).model(x),
    "to_formula": lambda model, x: jaxkan.to_formula(model, x, Y, library=["linear", "x^2"])(x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_another_order_gives_the_same_and_a_missing_column_is_named(model, call):
    np.testing.assert_allclose(call(model, SHUFFLED), call(model, FRAME), atol=1e-6)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        call(model, FRAME.rename(columns={"b": "B"}))


def test_a_list_with_an_entry_for_each_column_needs_the_models_order(model):
    assert jaxkan.attribute(model, FRAME).inputs.argmax() == 2
    with pytest.raises(ValueError, match="feature_names"):
        jaxkan.attribute(model, FRAME[["c", "a", "b"]])
    with pytest.raises(ValueError, match="feature_names"):
        jaxkan.to_formula(model, SHUFFLED, Y, names=["p", "q", "r"])
    assert [text.get_text() for text in jaxkan.plot(model, SHUFFLED).axes[0].texts[-3:]] == ["a", "b", "c"]


def test_a_formula_knows_its_columns_however_it_learnt_their_names(model):
    library, unnamed = ["linear", "x^2"], fitted(X)
    assert jaxkan.to_formula(model, X, Y, library=library).text() == "a**2 + c"
    for formula in (
        jaxkan.to_formula(unnamed, FRAME, Y, library=library),
        jaxkan.to_formula(unnamed, X, Y, library=library, names=["a", "b", "c"]),
    ):
        np.testing.assert_allclose(formula(SHUFFLED)[:, 0], Y, atol=1e-5)
        np.testing.assert_allclose(formula.model(SHUFFLED)[:, 0], Y, atol=1e-5)
    renamed = jaxkan.to_formula(model, FRAME, Y, library=library, names=["p", "q", "r"])
    for frame in (SHUFFLED, SHUFFLED.set_axis(["r", "p", "q", "note"], axis=1)):
        np.testing.assert_allclose(renamed(frame)[:, 0], Y, atol=1e-5)


def test_numbers_as_labels_no_labels_and_repeated_labels(model):
    years = FRAME.set_axis([2019, 2020, 2021], axis=1)
    np.testing.assert_allclose(fitted(years)(years[[2021, 2019, 2020]])[:, 0], Y, atol=1e-3)
    np.testing.assert_array_equal(model(pd.DataFrame(X)), model(X))
    with pytest.raises(ValueError, match="'a' is used twice"):
        model(FRAME[["a", "b", "c", "a"]])
