"""`discover` finds laws that are known, and says so when there is none."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sympy
from scipy import optimize, special

import jaxkan
from jaxkan._discovery import doubts, features, noise, structure
from jaxkan._discovery.arguments import read_table
from jaxkan._discovery.leftovers import completions
from jaxkan._discovery.screening import Screen, orthonormal
from jaxkan._discovery.surrogate import fit_surrogate
from jaxkan._discovery.transforms import transforms
from jaxkan._expressions.refit import Sample, refit
from jaxkan._expressions.tree import COS, EXP, LOG, SIN, Term, alone, free, total
from jaxkan._expressions.values import evaluate
from jaxkan._model.functions import FUNCTIONS

QUICK = {"effort": 0.2}


def table(seed, rows, *ranges):
    rng = np.random.default_rng(seed)
    return rng, np.column_stack([rng.uniform(low, high, rows) for low, high in ranges])


@pytest.mark.parametrize(
    ("law", "ranges"),
    [
        ("a*b", [(-2, 2), (-2, 2)]),
        ("1/a", [(0, 100)]),
        ("7.2*a/(a + 1.9)", [(0.1, 20)]),
        ("0.7*a**-0.2 + 0.13", [(0.01, 5)]),
        ("b*sin(2*a)", [(-2, 2), (-1, 3)]),
        ("a*b/(4*pi*c**2)", [(1, 5)] * 3),
        ("a/sqrt(1 - b**2/c**2)", [(1, 5), (1, 2), (3, 10)]),
        ("101325 + 20*sin(a)", [(0, 10)]),
        ("exp(-50*(a - 1550.12)**2)", [(1549.6, 1550.6)]),
        ("exp(0.1234*(a - 1990))", [(1990, 2025)]),
        ("6.674e-11*a/b**2", [(1e22, 1e25), (1e6, 1e8)]),
        ("2.7*a**2 - 1.3*a", [(-9, -1)]),
    ],
)
def test_an_exact_law_is_found_and_holds_beyond_the_rows(law, ranges):
    names = "abc"[: len(ranges)]
    truth = sympy.lambdify(sympy.symbols(list(names)), sympy.sympify(law))
    _, x = table(0, 300, *ranges)
    found = jaxkan.discover(x, truth(*x.T), list(names))
    wider = x + 0.2 * np.ptp(x, axis=0)
    np.testing.assert_allclose(found.best(wider)[:, 0], truth(*wider.T), rtol=1e-6, atol=1e-12)
    assert found.is_law and found.noise == 0 and len(found.best.text()) <= len(law) + 12


def test_keplers_law_from_the_eight_planets():
    axis = [0.387, 0.723, 1.0, 1.524, 5.203, 9.537, 19.19, 30.07]
    days = [87.97, 224.7, 365.26, 686.98, 4332.6, 10759, 30687, 60190]
    found = jaxkan.discover(pd.Series(axis, name="a"), days, **QUICK)
    (year,) = found.best.constants
    assert found.best.text().endswith("*a**(3/2)") and "too few" in found.verdict
    assert abs(year.value - 365.256) < 4 * year.standard_error < 1


def test_a_noisy_law_ignores_an_idle_column_and_reads_later_frames_by_name():
    rng, x = table(1, 300, (1, 10), (-1, 1), (1, 10))
    frame = pd.DataFrame(x, columns=["m", "idle", "a"])
    found = jaxkan.discover(frame, frame.m * frame.a * rng.normal(1, 0.02, 300), **QUICK)
    assert found.best.text() == "m*a" and found.is_law and found.outliers == ()
    assert found.noise == pytest.approx(0.02 * np.sqrt(np.mean((frame.m * frame.a) ** 2)), rel=0.25)
    np.testing.assert_allclose(found.best(frame[["a", "m", "idle"]])[:, 0], frame.m * frame.a)
    sizes, errors = zip(*((one.size, one.error) for one in found.front), strict=True)
    assert list(sizes) == sorted(set(sizes)) and list(errors) == sorted(errors, reverse=True)
    assert all(one.text() in str(found) and one.held_out_error > 0 for one in found.front)
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


def test_constants_and_their_errors_match_scipy_under_error_bars():
    rng, x = table(2, 120, (0.1, 20))
    s, bars = x[:, 0], rng.uniform(0.005, 0.1, 120)
    y = 7.2 * s / (s + 1.9) + bars * rng.normal(size=120)
    found = jaxkan.discover(s, y, ["s"], errors=bars, **QUICK)
    values, covariance = optimize.curve_fit(lambda s, a, b: a * s / (s + b), s, y, [7, 2], bars)
    scatter = np.sum(((y - values[0] * s / (s + values[1])) / bars) ** 2) / 118
    assert found.best.text(2) == "7.2*s/(s + 1.9)" and found.is_law
    # The bars set the errors, unless the scatter is larger.
    expected = np.sqrt(covariance.diagonal() * max(1, 1 / scatter))
    np.testing.assert_allclose(found.best.constants, np.c_[values, expected], rtol=1e-3)
    strict = jaxkan.discover(s, y, errors=bars / 3, **QUICK)
    assert not strict.is_law and "error bars" in strict.verdict


def test_an_exact_fit_has_the_errors_of_its_bars_or_of_rounding():
    x = np.arange(1.0, 11)
    (slope,) = jaxkan.discover(x, 2.37 * x, errors=0.5).best.constants
    assert slope.standard_error == pytest.approx(0.5 / np.linalg.norm(x))
    (slope,) = jaxkan.discover(x, 2.37 * x).best.constants
    assert np.spacing(2.37) < slope.standard_error < 1e-11


def test_a_rounded_constant_keeps_its_error_in_the_unrounded_fit():
    rng, x = table(12, 30, (0.2, 2))
    y = 2 * np.pi * np.sqrt(x[:, 0]) + rng.normal(0, 0.02, 30)
    found = jaxkan.discover(np.c_[x, x], y, ["L", "twin"], **QUICK)
    values, covariance = optimize.curve_fit(lambda x, a: a * np.sqrt(x), x[:, 0], y)
    assert found.best.text() == "2*pi*sqrt(L)" and "L and twin are equal" in found.verdict
    np.testing.assert_allclose(found.unrounded.constants, [[*values, covariance[0, 0] ** 0.5]], rtol=1e-3)
    assert f"Unrounded: {found.unrounded.text(errors=True)}" in str(found)


@pytest.mark.parametrize("kind", ["outcomes", "counts", "rounded"])
def test_readings_that_repeat_by_chance_keep_their_frequencies(kind):
    rng, x = np.random.default_rng(0), np.repeat(np.arange(1.0, 6), 40)
    y = {
        "outcomes": rng.random(200) < x / 6,
        "counts": rng.poisson(x),
        "rounded": np.round(37 * x + rng.normal(0, 0.05, 200), 1),
    }[kind]
    for copies in 1, 3:
        found = read_table(np.tile(x, copies), np.tile(y, copies), None, None, 0)
        assert sorted(zip(found.sample.x[0], found.sample.y, strict=True)) == sorted(zip(x, y, strict=True))
        assert len(set(found.rows)) == 200 and (np.tile(y, copies)[found.rows] == found.sample.y).all()


def test_copies_of_a_reading_count_once_among_replicates():
    x, y = np.repeat(np.arange(5.0), 8), np.random.default_rng(0).normal(size=40)
    rows = np.r_[np.arange(40), [3] * 500, 9, 9]
    assert sorted(read_table(x[rows], y[rows], None, None, 0).rows) == list(range(40))


def test_low_counts_are_no_outliers_and_weigh_as_poissons_law_says():
    x = np.linspace(0, 60, 400)
    mean = 200 * np.exp(-0.13 * x)
    for seed in range(20):
        y = np.random.default_rng(seed).poisson(mean).astype(float)
        y[300] = 60
        found = noise.weights(Sample(x[None], y, np.ones(400)), [noise.Fit(mean)], False)
        assert np.flatnonzero(found.outliers).tolist() == [300]
        scaled = (found.values * np.sqrt(mean))[mean > 2]
        assert scaled.max() < 2 * scaled.min()


def test_scattered_outliers_stay_apart_and_neighbours_do_not():
    rng, x = table(13, 400, (0, 1), (0, 1))
    for rows, together in (np.arange(0, 400, 20), 0), (np.argsort(x[:, 1])[100:104], 4):
        y = rng.normal(size=400)
        y[rows] = -9999
        found = noise.weights(Sample(x.T, y, np.ones(400)), [noise.Fit(np.zeros(400))], False)
        assert set(np.flatnonzero(found.outliers)) == set(rows) and found.together.sum() == together


def test_a_narrow_peak_is_fitted_or_else_there_is_no_law():
    x = np.linspace(0, 10, 400)
    smooth = 2 + 0.53 * x + np.random.default_rng(0).normal(0, 0.05, 400)
    found = jaxkan.discover(x, smooth + 3 * np.exp(-200 * (x - 6.2) ** 2), **QUICK)
    assert found.is_law and found.outliers == ()
    np.testing.assert_allclose(found.best([[6.2], [5.0]])[:, 0], [8.286, 4.65], atol=0.1)
    smooth[200:212] += 5 * (-1) ** np.arange(12) * np.random.default_rng(0).uniform(0.5, 3, 12)
    found = jaxkan.discover(x, smooth, library=[], effort=0.05)
    assert not found.is_law and "side by side" in found.verdict and str(found).endswith(" and 2 more.")


@pytest.mark.parametrize("unit", [1, 1e3, 1e-6])
@pytest.mark.parametrize("span", [0.005, 0.02])
def test_a_fast_damped_wave_is_seen_in_any_units(unit, span):
    rng, t = table(14, 500, (0, span))
    truth = 3 * np.exp(-600 * t[:, 0]) * np.cos(7000 * t[:, 0] + 0.4)
    sample = Sample(unit * t.T, truth + rng.normal(0, 0.03, 500), np.ones(500))
    seeds = completions(total(Term(free(0))), sample, [0], [EXP, SIN, COS])
    assert min(refit(tree, sample).loss for tree in seeds) < 0.033**2
    assert not completions(total(Term(free(0))), sample._replace(y=sample.y - truth), [0], [EXP, SIN, COS])


def test_a_damped_oscillator_is_found():
    t = table(14, 300, (0, 0.02))[1][:, 0]
    found = jaxkan.discover(t, 3 * np.exp(-600 * t) * np.cos(7000 * t + 0.43), ["t"])
    assert found.is_law and found.best.text(5) == "3*sin(7000*t + 2.0008)*exp(-600*t)"


def test_an_exponential_beats_the_high_power_that_imitates_it():
    t = np.linspace(0, 10, 25)
    found = jaxkan.discover(t, 80 * np.exp(-0.6 * t) * np.random.default_rng(0).normal(1, 0.05, 25), **QUICK)
    assert found.best.text(1) == "8e1*exp(-0.6*x0)" and found.is_law and not found.rivals


def test_growth_over_calendar_years_is_an_exponential_from_a_near_year():
    year = np.arange(1950, 1985)
    y = 5.3 * np.exp(0.037 * (year - 1950)) * np.random.default_rng(0).normal(1, 0.01, 35)
    assert jaxkan.discover(year, y, ["year"], **QUICK).best.text(2) == "5.3*exp(0.037*(year - 1950))"


def test_what_a_line_leaves_of_a_walk_is_a_pattern_and_what_it_leaves_of_a_line_is_seldom_one():
    rng, x = np.random.default_rng(0), np.arange(30.0)[None]
    line = total(alone(0, coefficient=free(1)), Term(free(1)))

    def has_pattern(y):
        sample = Sample(x, y, np.ones(30))
        return doubts.pattern(refit(line, sample).tree, sample, [0], 0) > 0

    assert sum(has_pattern(np.cumsum(rng.normal(size=30))) for _ in range(200)) > 150
    assert sum(has_pattern(x[0] + rng.normal(size=30)) for _ in range(200)) < 5


@pytest.mark.slow
def test_an_exponential_is_completed_to_plancks_law():
    x = np.linspace(0.1, 12, 200)
    y = 2.3 * x**3 / np.expm1(0.8 * x) * np.random.default_rng(0).normal(1, 0.01, 200)
    assert jaxkan.discover(x, y, ["x"]).best.text(2) == "2.3*x**3/(exp(0.8*x) - 1)"


def test_no_law_is_claimed_for_a_short_random_walk_or_for_three_settings():
    rng = np.random.default_rng(0)
    walk = jaxkan.discover(np.arange(30), np.cumsum(rng.normal(size=30)), **QUICK)
    assert not walk.is_law
    x = np.repeat([1.0, 2, 4], 10)
    few = jaxkan.discover(x, 7.7 / (x + 0.6) + rng.normal(0, 0.05, 30), effort=0.05)
    assert not few.is_law and "3 different values" in few.verdict


def test_the_walks_score_is_the_likelihood_of_its_steps():
    rng = np.random.default_rng(0)
    x = np.sort(rng.integers(0, 20, 30)).astype(float)
    y = np.cumsum(rng.normal(size=20))[x.astype(int)] + rng.normal(0, 0.3, 30)
    # Steps between neighbouring rows are independent, but for the noise that they share.
    differences, steps = np.diff(np.eye(30), axis=0), np.diff(y)

    def cost(log_ratio):
        shared = differences @ differences.T
        covariance = np.diag(np.exp(log_ratio) * np.diff(x)) + shared
        volume = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(shared)[1]
        return 15 * np.log(steps @ np.linalg.solve(covariance, steps) / 30) + volume / 2

    least = optimize.minimize_scalar(cost, bounds=(-5, 9)).fun
    score = doubts.walk_score(Sample(x[None], y, np.ones(30)))
    assert score - doubts._WALK_PRICE == pytest.approx(least, abs=0.2)


def test_a_slow_misfit_is_a_pattern_and_rounding_is_none():
    rng, x = table(15, 39, (0, 10))
    line, ones = total(alone(0)), np.ones(39)
    assert doubts.pattern(line, Sample(x.T, x[:, 0] + 0.1 * np.sin(x[:, 0]), ones), [0], 0) > 0.8
    assert doubts.pattern(line, Sample(x.T, x[:, 0] + rng.normal(0, 0.1, 39), ones), [0], 0) == 0
    x = np.linspace(0, 10, 300)
    assert doubts.pattern(line, Sample(x[None], np.round(x), np.ones(300)), [0], 0) == 0


@pytest.mark.parametrize("name", ["y", "errors", "sample_weight"])
def test_a_series_in_another_order_is_refused(name):
    x = pd.Series(np.arange(1.0, 11))
    with pytest.raises(ValueError, match=rf"{name}\.loc\[x\.index\]"):
        jaxkan.discover(**{"x": x, "y": x, name: x[::-1]})


def test_order_repeats_and_rows_without_weight_change_nothing():
    rng, x = table(3, 30, (1, 4))
    y = 2.3 * np.exp(-0.7 * x[:, 0]) + rng.normal(0, 0.002, 30)
    once = jaxkan.discover(x, y, sample_weight=1, **QUICK)
    x, y, weight = np.r_[x[::-1], x, [[np.nan]]], np.r_[y[::-1], y, 99], np.r_[np.ones(60), 0]
    assert str(jaxkan.discover(x, y, sample_weight=weight, **QUICK)) == str(once)
    assert once.best.text(2) == "2.3*exp(-0.7*x0)"


def test_rivals_show_only_where_the_data_cannot_decide():
    rng, x = table(11, 12, (1, 1.3))
    narrow = jaxkan.discover(x, 3.1 * x[:, 0] + 1.7 + rng.normal(0, 0.05, 12), **QUICK)
    assert narrow.rivals and f"Nearly as likely: {narrow.rivals[0]}" in str(narrow)
    assert jaxkan.discover(x, 3.1 * x[:, 0] + 1.7).rivals == ()


def test_an_outlier_is_named_and_leaves_the_law_alone():
    rng, x = table(4, 200, (-2, 2))
    y = 3.3 * x[:, 0] ** 2 + rng.normal(0, 0.05, 200)
    y[17] = -9999
    found = jaxkan.discover(x, y, **QUICK)
    assert found.outliers == (17,) and found.best.text(2) == "3.3*x0**2" and "17" in str(found)


def test_no_law_is_claimed_for_noise_or_for_a_bessel_function():
    rng, x = table(5, 400, (0, 15))
    flat = jaxkan.discover(x, 3.7 + rng.normal(size=400), **QUICK)
    assert not flat.is_law and flat.best.size == 1 and flat.noise == pytest.approx(1, rel=0.1)
    assert flat.rivals == () and flat.best.held_out_error == pytest.approx(1, rel=0.2)
    bessel = jaxkan.discover(x, special.j0(x[:, 0]), effort=0.1)
    assert not bessel.is_law and bessel.verdict.startswith("No short law fits")


def test_float32_rounding_is_not_taken_for_structure():
    x = table(6, 200, (1, 3))[1].astype(np.float32)
    assert jaxkan.discover(x, np.float32(np.pi) * x[:, 0] ** 2, ["r"]).best.text() == "pi*r**2"


def test_the_library_limits_the_functions_and_takes_your_own():
    x = table(7, 200, (-3, 3))[1][:, 0]
    assert "sin" not in str(jaxkan.discover(x, np.sin(x), library=["x^2"], effort=0.05))
    own = jaxkan.Function("sinh", lambda m, u: m.sinh(u))
    assert jaxkan.discover(x, 1.7 * np.sinh(0.83 * x), library=[own]).best.text() == "1.7*sinh(0.83*x0)"


def test_two_columns_of_thirty_are_picked_out():
    _, x = table(8, 600, *[(1, 3)] * 30)
    assert jaxkan.discover(x, x[:, 7] / x[:, 22] ** 2).best.text() == "x7/x22**2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones((10, 2))}, "once for each"),
        ({"y": np.r_[np.ones(9), np.nan]}, "NaN at row 9"),
        ({"x": np.ones((10, 101))}, "1 to 100 columns"),
        ({"x": np.ones(10), "y": np.ones(10)}, "4 different rows"),
        ({"errors": np.arange(10.0)[::-1]}, "positive, but has 0 at row 9"),
        ({"errors": np.ones(3)}, "x has 10 rows"),
        ({"errors": 1, "sample_weight": 1}, "not both"),
        ({"names": ["a", "b"]}, "1 different names"),
        ({"library": ["sine"]}, "not a known function"),
        ({"effort": 0}, "effort"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        jaxkan.discover(**{"x": np.arange(10.0), "y": np.arange(10.0)} | change)


def test_the_kan_shows_idle_columns_symmetries_and_separations():
    x = table(9, 1000, *[(1, 3)] * 4)[1].T
    sample = Sample(x, np.exp(x[2]) * (1.5 + np.sin(x[0] - x[1])), np.ones(1000))
    effects = structure.effects(fit_surrogate(sample, 0), sample)
    assert effects[3] < 1e-3 * effects[:3].min()
    sample = sample._replace(x=x[:3])
    surrogate = fit_surrogate(sample, 0)
    (symmetry,) = structure.symmetries(surrogate, sample)
    np.testing.assert_allclose(evaluate(symmetry.combination, x), x[0] - x[1])
    assert structure.separation(surrogate, sample)[1:] == (True, [[0, 1], [2]])


def test_the_screens_coefficient_is_that_of_least_squares():
    rng, x = table(10, 200, (1, 3), (1, 3))
    adjoint, residual, spanned = rng.normal(size=200), rng.normal(size=200), rng.normal(size=(3, 200))
    dictionary = features.standard([0, 1], x.T, [EXP, SIN, COS, FUNCTIONS["tanh"]])
    found = Screen(adjoint, residual, orthonormal(spanned), 1.0).best(dictionary, 2)
    assert len(found) == 8
    for addition, _ in found:
        column = adjoint * features.product_values(addition.feature.factors(), x.T)
        expected = np.linalg.lstsq(np.c_[column, spanned.T], residual)[0][0]
        assert addition.coefficient == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("scale", [0.9, -0.9, 1.4, 7])
@pytest.mark.parametrize("low", [-1, 0.1])
def test_each_transform_undoes_its_function_and_carries_its_slope(scale, low):
    y = scale * np.linspace(low, 1, 50)
    library = [EXP, LOG, SIN, *(FUNCTIONS[name] for name in ("tanh", "arcsin", "arctan"))]
    found = transforms(Sample(y[None], y, np.ones(50)), library)
    assert len(found) >= 3
    for one in found:
        outer, inner = one.wrap(total(alone(0))), one.sample.y[None]
        np.testing.assert_allclose(evaluate(outer, inner), one.sample.x[0])
        slope = (evaluate(outer, inner * (1 + 1e-7)) - evaluate(outer, inner * (1 - 1e-7))) / (
            2e-7 * inner[0]
        )
        np.testing.assert_allclose(abs(slope), one.sample.weight, rtol=1e-3)
