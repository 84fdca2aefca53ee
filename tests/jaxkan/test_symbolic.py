import pickle

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import sympy
from flax import nnx
from scipy.optimize import curve_fit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxkan
from jaxkan._expressions.tree import ONE, SIN, Call, Number, alone, free, total
from jaxkan._symbolic.forest import Forest
from jaxkan._symbolic.precision import of_regression


def by_sympy(formula, x):
    return np.column_stack(
        [sympy.lambdify(formula.symbols, e, dummify=True)(*x.T) for e in formula.expressions]
    )


def by_source(formula, x):
    exec(formula.source("f"), scope := {})
    return np.transpose(scope["f"](*x.T)).reshape(len(x), -1)


def additive(x, y, grid=12):
    return jaxkan.fit(jaxkan.KAN([x.shape[1], 1], grid=grid, rngs=nnx.Rngs(0)), x, y).model


def test_fit_prune_and_snap_recover_the_exact_formula_twice_alike(x64, toy):
    def steps():
        model = jaxkan.KAN([2, 5, 1], param_dtype=jnp.float64, rngs=nnx.Rngs(0))
        model = jaxkan.prune(jaxkan.fit(model, *toy, sparsity=1e-3).model, toy[0])
        return jaxkan.fit(model, *toy, grids=(5, 10)).model

    formula, other = jaxkan.to_formula(steps(), *toy, names=("x", "y")), steps()
    other(100 * toy[0])
    assert formula.text() == "exp(y**2 + sin(pi*x))" and formula.error < 1e-9
    assert jaxkan.to_formula(other, *toy, names=("x", "y")).expressions == formula.expressions
    assert formula.latex(3) == r"\exp\left(y^{2} + \sin\left(\pi\,x\right)\right)"


@pytest.mark.parametrize(
    "truth",
    [
        "2*log(x + 0.3)",
        "sqrt(3.5 - x)",
        "1/(x + 1)",
        "tanh(2*x - 3)",
        "atan(3*x - 4)",
        "exp(-2*(x - 1)**2)",
        "Abs(x - 1.2)",
        "(x - 1)**3",
        "x + sin(5*x)",
    ],
)
def test_each_kind_of_function_is_found_and_extrapolates(truth):
    function = sympy.lambdify(sympy.Symbol("x"), sympy.sympify(truth))
    x, wider = np.linspace(0.1, 3, 300)[:, None], np.linspace(-0.1, 3.3, 50)[:, None]
    formula = jaxkan.to_formula(additive(x, function(x), 20), x, function(x))
    for values in (formula(wider), by_sympy(formula, wider), by_source(formula, wider)):
        np.testing.assert_allclose(values, function(wider), atol=1e-8)


def test_a_small_library_gives_a_measured_error_near_the_models(trained, toy):
    formula = jaxkan.to_formula(trained, *toy, library=("linear", "sin"))
    assert {term.function for term in formula.terms} <= {"linear", "sin"}
    assert formula.error == pytest.approx(np.sqrt(np.mean((by_sympy(formula, toy[0])[:, 0] - toy[1]) ** 2)))
    assert 0 < formula.error < 0.01


def test_noise_buys_no_terms_and_a_classifier_gets_logits():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    labels = rng.logistic(size=3000) < 2 * x[:, 0] - 1
    model = jaxkan.fit(jaxkan.KAN([2, 1], rngs=nnx.Rngs(0)), x, labels, loss="binary").model
    formula = jaxkan.to_formula(model, x, labels, loss="binary")
    assert [term[1:4:2] for term in formula.terms] == [(0, "linear")]
    np.testing.assert_allclose(formula([[0, 0], [1, 0]])[:, 0], [-1, 1], atol=0.2)


def test_edges_that_cancel_do_not_spoil_the_refit():
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 1))
    labels = np.random.default_rng(1).logistic(size=3000) < 4 * np.cos(3 * x[:, 0])
    model = jaxkan.KAN([2, 1], grid=12, rngs=nnx.Rngs(0))
    x = np.hstack([x, x])
    model = jaxkan.fit(model, x, labels, loss="binary").model
    curve = 300 * np.sin(np.linspace(0, 3, 16))
    model.layers[0].weight[...] += np.array([[curve, -curve]], np.float32)
    formula = jaxkan.to_formula(model, x, labels, loss="binary", library=("linear", "sin"))
    assert np.mean((formula(x)[:, 0] > 0) == labels) > np.mean((model(x)[:, 0] > 0) == labels) - 0.01


def test_products_of_four_and_two_outputs_agree_with_the_forward_pass():
    x = np.random.default_rng(0).uniform(0.5, 1.5, (300, 4))
    y = np.column_stack([x.prod(1), x[:, 0]])
    model = jaxkan.fit(
        jaxkan.KAN([4, (1, [4]), 2], grid=2, rngs=nnx.Rngs(0)), x, y, restarts=1, epochs=30
    ).model
    formula = jaxkan.to_formula(
        jaxkan.fix_edge(model, x, (1, 1, 0), "linear"), x, y, library=("linear", "x^2")
    )
    for values in (by_sympy(formula, x), by_source(formula, x), formula.model(x)):
        np.testing.assert_allclose(values, formula(x), atol=2e-3)
    texts = [text.get_text() for text in jaxkan.plot(formula.model, x).axes[0].texts]
    plt.close("all")
    assert "\N{MULTIPLICATION SIGN}" in texts and "linear" in texts


def test_small_coefficients_survive_rounding():
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    y = 1.2345e-4 * x[:, 0] + 2 * x[:, 1]
    assert jaxkan.to_formula(additive(x, y), x, y, names=("a", "b")).text(3) == "0.000123*a + 2*b"


def by_text(formula, x):
    scope = vars(np) | dict(zip(formula.names, x.T, strict=True))
    return np.column_stack([eval(line, scope) for line in formula.text().splitlines()])


def uniform(low, high, rows=300, columns=1):
    return np.random.default_rng(0).uniform(low, high, (rows, columns))


def assert_all_forms_agree(formula, x, y):
    """The unrounded forms give the call's values, and the printed one has the reported error."""
    y = np.reshape(y, (len(x), -1))
    for values in (by_sympy(formula, x), by_source(formula, x)):
        np.testing.assert_allclose(values, formula(x), rtol=1e-9, atol=1e-9 * y.std())
    assert formula.error == pytest.approx(np.sqrt(np.mean((formula(x) - y) ** 2)))
    assert np.sqrt(np.mean((by_text(formula, x) - y) ** 2)) <= 1.1 * formula.error + 1e-6 * y.std()
    assert "infty" not in formula.latex()


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize(
    ("truth", "low", "high", "text"),
    [
        ("exp(-(x - 1550.12)**2/0.02)", 1549.8, 1550.5, "exp(-50.0*(x - 1550.12)**2)"),
        ("exp(0.1234*(x - 1990))", 1990, 2020, None),
        ("exp(0.9*(x - 1990))", 1990, 1995, None),
        ("101325 + 20*sin(x)", 0, 7, "20.0*sin(x) + 101325"),
        ("1/x", 0, 100, "1/x"),
        ("0.7*x**-0.2 + 0.1", 0.1, 10, "0.7*x**-0.2 + 0.1"),
        ("1.7*abs(x - 0.37)", -1, 1, "1.7*abs(x - 0.37)"),
        ("log(3*x + 1)", 0.1, 10, "log(3*x + 1)"),
        ("7.2*x/(x + 1.7)", 0.1, 10, "7.2*x/(x + 1.7)"),
    ],
)
def test_curves_print_with_the_digits_that_they_need(truth, low, high, text, noise):
    x = uniform(low, high)
    y = eval(truth, vars(np) | {"x": x[:, 0]})
    y = y + noise * y.std() * np.random.default_rng(1).normal(size=len(y))
    formula = jaxkan.to_formula(additive(x, y), x, y, names=["x"])
    assert_all_forms_agree(formula, x, y)
    assert formula.error <= (1.1 * noise + 1e-9) * y.std() and len(formula.text()) < 45
    assert noise or formula.text() == (text or formula.text())


def test_a_fitted_exponent_has_its_standard_error_and_its_model_is_saved(tmp_path):
    x = uniform(0.1, 10)
    y = 2.7 * x[:, 0] ** 0.62 + 0.05 * np.random.default_rng(1).normal(size=len(x))
    formula = pickle.loads(pickle.dumps(jaxkan.to_formula(additive(x, y), x, y)))
    values, covariance = curve_fit(lambda x, c, p: c * x**p, x[:, 0], y)
    np.testing.assert_allclose(
        formula.constants, np.column_stack([values, covariance.diagonal() ** 0.5]), 1e-4
    )
    jaxkan.save(formula.model, tmp_path / "power")
    np.testing.assert_allclose(jaxkan.predict(jaxkan.load(tmp_path / "power"), x), formula(x), 1e-5)


@pytest.mark.parametrize(
    ("text", "widths", "low", "noise"),
    [("x*y", [2, 2, 1], -2, 0), ("x*y", [2, 1, 1], 0.5, 0.02), ("y*sin(2*x)", [2, (0, 1), 1], -2, 0)],
)
def test_products_come_out_as_products(text, widths, low, noise):
    x = uniform(low, 2, 400, 2)
    y = eval(text, vars(np) | {"x": x[:, 0], "y": x[:, 1]})
    y = y + noise * np.random.default_rng(1).normal(size=len(y))
    model = jaxkan.fit(jaxkan.KAN(widths, rngs=nnx.Rngs(0)), x, y).model
    formula = jaxkan.to_formula(model, x, y, names=("x", "y"))
    assert formula.text() == text
    np.testing.assert_allclose(jaxkan.predict(formula.model, x), formula(x), atol=1e-4)


@pytest.mark.slow
def test_a_long_approximation_is_finite_in_every_form():
    x = uniform([2.3, 0], [10, np.pi], 500, 2)
    q = 1.117 / x[:, 0] ** 2
    y = 1 + q + (1 - q) * np.cos(x[:, 1]) ** 2
    model = jaxkan.fit(jaxkan.KAN([2, (2, 1), 1], rngs=nnx.Rngs(0)), x, y).model
    formula = jaxkan.to_formula(model, x, y)
    assert_all_forms_agree(formula, x, y)
    assert formula.error < 0.01


def test_a_wide_exact_sum_is_tidy():
    x = uniform(-1, 1, 600, 45)
    y = np.sin(2 * x).sum(1)
    formula = jaxkan.to_formula(additive(x, y, 5), x, y, library=("linear", "sin"))
    assert formula.text() == " + ".join(f"sin(2*x{n})" for n in range(45))


@pytest.mark.parametrize("loss", ["binary", "multiclass"])
def test_a_classifiers_constants_are_those_of_logistic_regression(loss):
    x = uniform(-2, 2, 2000, 2)
    labels = np.random.default_rng(1).logistic(size=2000) < 2.37 * x[:, 0] - 0.83 * x[:, 1] + 1.19
    model = jaxkan.KAN([2, 1 + (loss == "multiclass")], grid=3, rngs=nnx.Rngs(0))
    model = jaxkan.fit(model, x, labels.astype(int), loss=loss).model
    formula = jaxkan.to_formula(model, x, labels.astype(int), loss=loss, library=["linear"], simplicity=0)
    # Such weights outweigh the penalty, whose option differs between releases of scikit-learn.
    reference = LogisticRegression(tol=1e-8).fit(x, labels, sample_weight=np.full(2000, 1e9))
    logits = formula(x) @ ([1] if loss == "binary" else [-1, 1])
    np.testing.assert_allclose(logits, reference.decision_function(x), atol=0.05)
    assert formula.error == pytest.approx(log_loss(labels, reference.predict_proba(x)), rel=1e-3)
    if loss == "binary":
        design, p = np.column_stack([x, np.ones(2000)]), reference.predict_proba(x)[:, 1]
        errors = np.linalg.inv(design.T * p * (1 - p) @ design).diagonal() ** 0.5
        np.testing.assert_allclose(
            [error for _, error in formula.constants], errors, 0.02, err_msg=formula.text()
        )


def test_a_node_that_is_read_twice_has_its_constants_once():
    def part(*values):
        return total(alone(0), alone(Call(SIN, total(alone(1, ONE, free(values[0])))), ONE, free(values[1])))

    def law(x, a, b, c, d):
        node = x[0] + b * np.sin(a * x[1])
        return np.concatenate([c * node**2, np.sin(d * node)])

    x, truth = uniform(-1, 1, 200, 2).T, (2.3, 0.7, 1.9, 1.3)
    y = law(x, *truth) + 0.01 * np.random.default_rng(1).normal(size=400)
    (a, b, c, d), covariance = curve_fit(law, x, y, truth)
    outputs = total(alone(2, Number(2.0), free(c))), total(alone(Call(SIN, total(alone(2, ONE, free(d))))))
    forest = Forest((part(a, b),), outputs)
    evidence = of_regression(forest, x, y.reshape(2, -1), np.ones(200))
    formula = jaxkan.Formula.of_forest(forest, evidence, names="xy", columns=None, error=0.01)
    expected = np.column_stack([(a, b, c, d), covariance.diagonal() ** 0.5])[[1, 0, 2, 3]]
    np.testing.assert_allclose(formula.constants, expected, rtol=0.15)
    assert formula.text(2) == "1.9*(x + 0.7*sin(2.3*y))**2\nsin(1.3*(x + 0.7*sin(2.3*y)))"
    np.testing.assert_allclose(by_source(formula, x.T).T.ravel(), law(x, a, b, c, d))


def test_names_are_data(trained, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(toy[0], columns=["open('made', 'w')\n$\\bad{", "lambda"])
    formula = jaxkan.to_formula(trained, frame, toy[1])
    assert [symbol.name for symbol in formula.symbols] == list(frame.columns)
    np.testing.assert_allclose(by_source(formula, toy[0]), formula(frame), atol=1e-10)
    assert r"\$\textbackslash{}bad\{" in formula.latex()
    jaxkan.plot(trained, frame).savefig("plot.png")
    plt.close("all")
    assert [path.name for path in tmp_path.iterdir()] == ["plot.png"]


def test_fixing_freeing_and_training_on(trained, toy):
    x, y = toy
    assert jaxkan.candidates(trained, x, (0, 0, 0))[0].name == "sin"
    assert jaxkan.candidates(trained, x, (1, 0, 0), ("linear", "exp"))[0].r2 > 0.99999
    fixed = jaxkan.fit(jaxkan.fix_edge(trained, x, (0, 1, 0), "x^2"), x, y).model
    assert [term.function.name for term in fixed.layers[0].terms] == ["x^2"]
    freed = jaxkan.free_edge(pickle.loads(pickle.dumps(fixed)), x, (0, 1, 0))
    assert not freed.layers[0].terms
    np.testing.assert_allclose(jaxkan.predict(freed, x)[:, 0], y, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.3, "steps": 200}])
def test_training_on_after_snapping_to_roots_and_logs_gives_no_nan(options):
    x = np.random.default_rng(0).uniform(1e-3, 1, (300, 2))
    y = np.log(x[:, 0]) + np.sqrt(x[:, 1])
    formula = jaxkan.to_formula(additive(x, y), x, y, library=("log", "sqrt"))
    result = jaxkan.fit(formula.model, x, y, **options)
    assert formula.error < 1e-9 and result.status != "diverged" and np.isfinite(result.model(x)).all()


def test_a_users_own_function_is_used_and_saved_by_name(tmp_path):
    own = jaxkan.Function("softplus", lambda m, x: m.log(1 + m.exp(x)))
    x = np.linspace(-3, 3, 200)[:, None]
    formula = jaxkan.to_formula(additive(x, own(2 * x)), x, own(2 * x), library=("sin", own))
    assert formula.error < 1e-9
    jaxkan.save(formula.model, tmp_path / "own")
    with pytest.raises(ValueError, match="softplus"):
        jaxkan.load(tmp_path / "own")
    np.testing.assert_array_equal(jaxkan.load(tmp_path / "own", functions=[own])(x), formula.model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"library": ["sine"]}, "not a known function"),
        ({"library": []}, "empty"),
        ({"names": ["a", "a"]}, "different names"),
        ({"loss": "l1"}, "loss"),
    ],
)
def test_bad_arguments_are_named(trained, toy, options, message):
    with pytest.raises(ValueError, match=message):
        jaxkan.to_formula(trained, *toy, **options)
