import itertools
import math
import pickle

import numpy as np
import pytest
import sympy
from scipy.optimize import curve_fit

import jaxkan
from jaxkan._expressions.arrange import arranged
from jaxkan._expressions.notations import Latex, Text
from jaxkan._expressions.origins import suited
from jaxkan._expressions.refit import Sample, refit, standard_errors
from jaxkan._expressions.rewrites import as_written, equivalents, shortened
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import count_free, simplify
from jaxkan._expressions.tree import (
    COS,
    EXP,
    SIN,
    Call,
    Factor,
    Number,
    Term,
    alone,
    free,
    outline,
    slots,
    sums,
    total,
    with_numbers,
)
from jaxkan._expressions.values import Program, evaluate
from jaxkan._expressions.writing import with_error
from jaxkan._model.functions import FUNCTIONS
from tests.jaxkan.trees import POSITIVE, as_formula, cases, values_of


def assert_same(found, expected, tree):
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7, equal_nan=False, err_msg=outline(tree))


def constants(tree):
    return np.array([slot.number.value for slot in slots(tree)])


def at(tree, values):
    return with_numbers(tree, map(free, values))


def formula_of(tree, x, names=None, noise=0.0):
    y = evaluate(tree, x) + noise * np.random.default_rng(0).normal(size=x.shape[1])
    sample = Sample(x, y, np.ones(len(y)))
    names = names or list("abcd"[: len(x)])
    return as_formula(tree, names=names, sample=sample, error=sample.loss(tree) ** 0.5)


def test_simplify_keeps_values_adds_no_constant_and_settles():
    for tree, x, values in cases(1000):
        assert_same(evaluate(tree, x), values, tree)
        simple = simplify(tree, POSITIVE)
        assert_same(evaluate(simple, x), values, tree)
        # `(2*x)**p` becomes `c*x**p`, so a free power may free a coefficient.
        assert count_free(simple) <= count_free(tree) + sum(bool(slot.factor) for slot in slots(tree))
        for _ in range(3):
            simple = simplify(simple, POSITIVE)
        assert outline(simplify(simple, POSITIVE)) == outline(simple), outline(tree)


def test_the_written_forms_keep_values():
    for tree, x, values in cases(1000, seed=1):
        written = as_written(simplify(tree, POSITIVE), POSITIVE)
        assert_same(evaluate(written, x), values, tree)
        assert_same(evaluate(arranged(written), x), values, tree)


def test_equivalents_keep_values_unless_they_round_a_ratio():
    def ratios_are_plain(tree):
        pairs = (pair for _, inner in sums(tree) for pair in itertools.permutations(inner.terms, 2))
        ratios = [abs(a.coefficient.value / b.coefficient.value) for a, b in pairs]
        return not any(0 < abs(ratio / near - 1) < 0.1 for ratio in ratios for near in (1, 2, 0.5, 3, 1 / 3))

    tried = 0
    for tree, x, values in cases(1000, seed=2):
        tree, rows = simplify(tree, POSITIVE), x[2] != 0
        for other in equivalents(tree) if ratios_are_plain(tree) else ():
            assert_same(evaluate(simplify(other, POSITIVE), x)[rows], values[rows], tree)
            tried += 1
    assert tried > 100


@pytest.mark.parametrize("centred", [False, True])
def test_the_jacobian_is_that_of_finite_differences(centred):
    for tree, x, values in cases(300, seed=3):
        program, weight = Program(tree, x, centred=centred), np.linspace(1, 2, len(values))
        with np.errstate(all="ignore"):
            steps = 1e-6 * np.eye(len(program.start))
            slopes = [
                [
                    (program(program.start + k * step) - program(program.start - k * step)) / (2e-6 * k)
                    for step in steps
                ]
                for k in (1, 10)
            ]
            assert_same(program(program.start), values, tree)
            jacobian = program.jacobian(weight)
        fine, coarse = np.reshape(slopes, (2, *jacobian.shape))
        smooth = np.isclose(fine, coarse, rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(
            jacobian[smooth], (fine * weight)[smooth], 1e-4, 1e-4, err_msg=outline(tree)
        )
        assert_same(evaluate(program.tree_at(program.start), x), values, tree)


def linear(column, slope, offset):
    return total(alone(column, coefficient=free(slope)), Term(free(offset)))


LAWS = {
    "saturation": total(Term(free(7.2), (Factor(0), Factor(total(alone(0), Term(free(1.9))), Number(-1.0))))),
    "power": total(Term(free(0.7), (Factor(0, free(-0.8)), Factor(1, free(1.3)))), Term(free(0.1))),
    "ringing": total(
        Term(
            free(3.0),
            (
                Factor(Call(EXP, total(alone(0, coefficient=free(-0.4))))),
                Factor(Call(SIN, linear(0, 2.2, 0.5))),
            ),
        )
    ),
    "exact coefficient": total(alone(linear(1, 1.5, 2.0), free(0.6))),
}


@pytest.mark.parametrize("truth", LAWS.values(), ids=LAWS)
def test_refit_and_standard_errors_are_those_of_scipy(truth):
    rng = np.random.default_rng(0)
    x, sigma = rng.uniform(0.2, 5, (2, 200)), rng.uniform(0.01, 0.05, 200)
    y = values_of(truth, x) + sigma * rng.normal(size=200)
    expected, covariance = curve_fit(lambda x, *c: values_of(at(truth, c), x), x, y, constants(truth), sigma)
    sample, errors = Sample(x, y, 1 / sigma), np.sqrt(covariance.diagonal())
    fitted = refit(at(truth, constants(truth) * 1.15), sample)
    assert (abs(constants(fitted.tree) - expected) < 0.01 * errors).all()
    assert fitted.loss == pytest.approx(sample.loss(fitted.tree))
    np.testing.assert_allclose(standard_errors(fitted.tree, sample), errors, rtol=1e-3)
    formula = as_formula(fitted.tree, names="ab", sample=sample, error=0)
    np.testing.assert_allclose(
        sorted(formula.constants), sorted(zip(expected, errors, strict=True)), rtol=1e-3
    )


def test_shortening_random_trees_never_raises_the_score():
    for tree, x, values in cases(40, seed=4, depth=1):
        y = values + 1e-3 * np.random.default_rng(0).normal(size=len(values))
        judge = Judge(Sample(x, y, np.ones(len(y))), POSITIVE, len(y), 1e-24)
        fitted = judge.fit(tree)
        found = shortened(fitted, judge, 3e4)
        assert found.loss == pytest.approx(judge.sample.loss(found.tree)) and found.loss < 1e-4, outline(tree)
        assert judge.score(found) <= judge.score(fitted)


def test_every_printed_form_agrees_with_the_call():
    numpy = vars(np) | {"asin": np.arcsin, "atan": np.arctan}
    for n, (tree, x, values) in enumerate(cases(300, seed=5)):
        formula = pickle.loads(pickle.dumps(formula_of(simplify(tree, POSITIVE) if n % 2 else tree, x)))
        assert_same(formula(x.T)[:, 0], values, tree)
        scope = numpy | dict(zip("abcd", x, strict=True))
        with np.errstate(all="ignore"):
            assert_same(eval(formula.text(17), scope) + 0 * values, values, tree)
            assert np.std(eval(formula.text(), scope) - values) <= 1e-6 * values.std() + 1e-12
            exec(formula.source("f"), scope)
            assert_same(scope["f"](*x), values, tree)
            if n < 60:
                assert_same(
                    sympy.lambdify(formula.symbols, formula.expressions[0])(*x) + 0 * values, values, tree
                )


def quotient(above, below, coefficient=1.0):
    factors = [
        Factor(base, Number(float(sign * p))) for sign, part in ((1, above), (-1, below)) for base, p in part
    ]
    return Term(coefficient if isinstance(coefficient, Number) else Number(coefficient), tuple(factors))


ONE = Term(Number(1.0))
WRITTEN = {
    "7.2*a/(a + 1.9)": quotient([], [(total(ONE, quotient([], [(0, 1)], free(1.9))), 1)], free(7.2)),
    "a*b/(4*pi*c*d**2)": quotient([(1, 1), (0, 1)], [(3, 2), (2, 1)], 1 / (4 * math.pi)),
    "a*b/sqrt(1 - b**2/d**2)": quotient(
        [(0, 1), (1, 1)], [(total(quotient([(1, 2)], [(3, 2)], -1.0), ONE), 0.5)]
    ),
    "sqrt(a*b/c)": quotient([(0, 0.5), (1, 0.5)], [(2, 0.5)]),
    "sqrt(2*a*b)": quotient([(0, 0.5), (1, 0.5)], [], 2**0.5),
    "2*pi*sqrt(a**3/b)": quotient([(0, 1.5)], [(1, 0.5)], 2 * math.pi),
    "3*a**(3/2)/2": quotient([(0, 1.5)], [], 1.5),
    "c*(b - a)": quotient([(total(alone(0), quotient([(1, 1)], [], -1.0)), 1), (2, 1)], [], -1.0),
    "exp(-a**2/2)/sqrt(2*pi)": quotient(
        [(Call(EXP, total(quotient([(0, 2)], [], -0.5))), 1)], [], (2 * math.pi) ** -0.5
    ),
    "6.67e-11*a**-0.2": alone(0, free(-0.2), free(6.67e-11)),
    "sin(a + 2.0)": alone(Call(COS, total(alone(0), Term(free(2 - math.pi / 2))))),
}


@pytest.mark.parametrize(("text", "term"), WRITTEN.items(), ids=WRITTEN)
def test_laws_come_out_as_a_person_writes_them(text, term):
    x = np.random.default_rng(0).uniform(1, 2, (4, 50)) + np.array([[0], [0], [0], [2]])
    assert formula_of(as_written(simplify(total(term), range(4)), range(4)), x).text() == text


def growth(size, rate):
    return alone(Call(EXP, total(alone(0, coefficient=free(rate)))), coefficient=free(size))


SUITED = {
    "830/(1 + exp(0.15*(1986 - a)))": alone(
        total(growth(math.exp(0.15 * 1986), -0.15), Term(Number(1.0))), Number(-1.0), free(830)
    ),
    "5.3*exp(0.02*(a - 1950))": growth(5.3 * math.exp(-0.02 * 1950), 0.02),
    "2.5*b/(1 - 0.00125*b)": quotient([(1, 1)], [(total(alone(1), Term(free(-800))), 1)], -2000.0)._replace(
        coefficient=free(-2000)
    ),
    "3.1*exp(0.0001*b)": alone(Call(EXP, total(alone(1, coefficient=free(1e-4)))), coefficient=free(3.1)),
}


@pytest.mark.parametrize(("text", "term"), SUITED.items(), ids=SUITED)
def test_constants_suit_the_range_of_the_rows(text, term):
    x = np.array([np.linspace(1950, 2024, 50), np.linspace(0, 20, 50)])
    tree = suited(total(term), x)
    np.testing.assert_allclose(evaluate(tree, x), evaluate(total(term), x), rtol=1e-11)
    assert formula_of(tree, x).text() == text


def test_a_value_and_its_error_share_their_power_of_ten():
    figures = with_error(6.674e-11, 1.2e-14)
    assert Text().number(figures).text == "(6.6740 ± 0.0012)e-11"
    assert Latex().number(figures).text == r"\left(6.6740 \pm 0.0012\right) \cdot 10^{-11}"
    assert Text().number(with_error(17200, 530)).text == "(1.720 ± 0.053)e4"


def test_latex_and_standard_errors_in_print():
    x = np.random.default_rng(0).uniform(1, 9, (2, 400))
    tree = total(*LAWS["saturation"].terms, alone(1, Number(1.5), free(-2.5e-9)))
    formula = formula_of(tree, x, ["theta1", "flow"], noise=0.1)
    assert (
        formula.latex()
        == r"\frac{7.2\,\theta_{1}}{\theta_{1} + 1.9} - 2.5 \cdot 10^{-9}\,\mathrm{flow}^{3/2}"
    )
    assert [constant.value for constant in formula.constants] == [7.2, 1.9, -2.5e-9]
    first, second, _ = (f"{constant.standard_error:.3f}" for constant in formula.constants)
    assert formula.text(errors=True).startswith(f"(7.200 ± {first})*theta1/(theta1 + (1.900 ± {second})) - (")
    assert formula.size == 13 and formula.held_out_error is None
    with pytest.raises(AttributeError, match="to_formula"):
        _ = formula.model


def test_odd_names_stay_distinct_and_stay_text():
    names = ["a+b", "medical", "float", "lambda", "E", "pi", "x1", "x_1", "numpy", "x0", "`\n"]
    x = np.random.default_rng(0).uniform(1, 2, (len(names), 50))
    tree = total(*(alone(n, Number(2.0), Number(math.pi * (n + 1))) for n in range(len(names))))
    formula = formula_of(tree, x, names)
    assert formula.text().startswith("pi*`a+b`**2 + 2*pi*medical**2 + 3*pi*float**2 + 4*pi*`lambda`**2")
    assert "6*pi*`pi`**2" in formula.text() and "\n" not in formula.text() + formula.latex()
    assert all(
        part in formula.latex() for part in (r"\mathrm{medical}", r"\text{x1}", r"\text{x\_1}", r"\lambda")
    )
    assert {symbol.name for symbol in formula.expressions[0].free_symbols} == set(names)
    exec(formula.source(), scope := {})
    for function in (scope["formula"], sympy.lambdify(formula.symbols, formula.expressions[0], dummify=True)):
        assert_same(function(*x), values_of(tree, x), tree)


def test_derivatives_of_abs_can_be_evaluated():
    x = np.linspace(0.1, 3, 40)[None]
    size = Call(FUNCTIONS["abs"], total(alone(Call(FUNCTIONS["log"], total(alone(0)))), Term(free(-0.2))))
    (expression,), a = formula_of(total(alone(size)), x).expressions, sympy.Symbol("a")
    for order, expected in ((1, 1 / x[0]), (2, -1 / x[0] ** 2)):
        slope = sympy.lambdify(a, pickle.loads(pickle.dumps(expression)).diff(a, order))
        np.testing.assert_allclose(slope(x[0]), np.sign(np.log(x[0]) - 0.2) * expected)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda m, x: m.log1p(m.exp(x)), "log1p(exp(a - 0.3))"),
        (lambda m, x: 1 / (1 + m.exp(-x)), "1/(1 + exp(-(a - 0.3)))"),
        (lambda m, x: m.cbrt(x) * m.arcsinh(x), "asinh(a - 0.3)*cbrt(a - 0.3)"),
        (lambda m, x: m.logaddexp(x, 0) + m.minimum(x, 1) * (x > 0) + 2**x, None),
        (lambda m, x: m.where(x > 0, x, x / 10), "`my own`(a - 0.3)"),
    ],
)
def test_a_users_function_prints_in_every_form(body, text):
    x = np.linspace(-2, 2, 40)[None]
    own = Call(jaxkan.Function("my own", body), total(alone(0), Term(free(-0.3))))
    formula, expected = formula_of(total(alone(own)), x), body(np, x[0] - 0.3)
    assert formula.text() == (text or formula.text()) and "0.3" in formula.latex()
    np.testing.assert_allclose(sympy.lambdify(formula.symbols, formula.expressions[0])(x[0]), expected)
    if "my own" in formula.text():
        with pytest.raises(ValueError, match="'my own' cannot be written as source"):
            formula.source()
    else:
        exec(formula.source(), scope := {})
        np.testing.assert_allclose(scope["formula"](x[0]), expected)
