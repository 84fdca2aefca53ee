"""`solve`, against closed forms and autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxkan
from jaxkan import KAN, Condition, solve
from jaxkan._arrays import to_host
from jaxkan._equations import conditions, knots, plans, problem, programs
from jaxkan._kernels import routes
from jaxkan._model.modules import to_network
from jaxkan._solvers import marquardt

LINE = np.linspace(0, 1, 200)


def new(*widths, **options):
    return KAN(list(widths), rngs=nnx.Rngs(0), **options)


def value(u, p, *unknowns):
    return u(p)


def slope(u, p):
    return jax.jacfwd(u)(p)[:, 0]


def curvature(u, p):
    return jax.hessian(u)(p)[:, 0, 0]


def test_a_system_in_the_users_units_and_offsets():
    """A spring, with position and velocity eight orders of magnitude apart, late in the day."""
    start, rate, rest = 5e4, 1e-3, 300.0
    t = start + LINE * 1e4

    def spring(u, p):
        (x, v), (dx, dv) = u(p), slope(u, p)
        return dx - 1e5 * v, dv + rate**2 * (x - rest) / 1e5

    result = solve(new(1, 2), [Condition(spring, t), Condition(value, [start], [[rest + 2, 0]])])
    x, v = np.asarray(result.model(t[:, None])).T
    assert result.status == "converged" and result.optimizer == "lm" and result.unknowns == {}
    assert x.dtype == np.float32 and not jax.config.jax_enable_x64
    np.testing.assert_allclose(x, rest + 2 * np.cos(rate * (t - start)), atol=2e-4)
    np.testing.assert_allclose(v * 1e5 / rate, -2 * np.sin(rate * (t - start)), atol=2e-4)


def test_a_thin_layer_gathers_the_knots(x64):
    width, x = 0.005, np.linspace(0, 1, 2000)
    layer = Condition(lambda u, p: width * curvature(u, p) + slope(u, p), x)
    result = solve(new(1, 1, param_dtype=jnp.float64), [layer, Condition(value, [0, 1], [0, 1])])
    np.testing.assert_allclose(result.model(x[:, None])[:, 0], 1 - np.exp(-x / width), atol=1e-4)
    gaps = np.diff(result.model.layers[0].knots[0])
    assert gaps[1] < gaps[-2] / 1.5


def test_unknowns_from_noisy_values_and_a_second_solve_from_the_first():
    """Logistic growth, written with 1 / u, which has no value at the usual first guess of 0."""
    exact = 50 / (1 + 9 * np.exp(-6 * LINE))
    noisy = exact + 0.01 * exact.std() * np.random.default_rng(0).standard_normal(len(LINE))

    def growth(u, p, unknowns):
        return slope(u, p) / u(p) - unknowns["terms"] @ jnp.array([1, -u(p)[0]])

    given_ = [Condition(growth, LINE), Condition(value, LINE, noisy)]
    result = solve(new(1, 1), given_, unknowns={"terms": [1, 0.01], "idle": 2})
    np.testing.assert_allclose(result.unknowns["terms"], [6, 0.12], rtol=0.01)
    assert result.unknowns["idle"] == 2
    again = solve(result.model, given_, unknowns=result.unknowns, steps=3)
    assert again.history["step"][-1] <= 3
    assert abs(again.model(LINE[:, None])[:, 0] - exact).max() < 0.01 * exact.std()


def test_u_is_fitted_wherever_a_residual_calls_it():
    """The points are the left ends of windows, and carry each window's length as a second column."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    windows = np.random.default_rng(0).uniform(0.01, 1, (600, 2))

    def integral(u, p):
        return p[1] / 2 * weights @ u(p[0] + p[1] * (nodes[:, None] + 1) / 2)

    result = solve(new(1, 1), Condition(integral, windows, np.sin(windows.sum(1)) - np.sin(windows[:, 0])))
    x = np.linspace(0.1, 1.8)[:, None]
    assert not jaxkan.outside_grid(result.model, x).any()
    np.testing.assert_allclose(result.model(x), np.cos(x), atol=1e-4)


def test_weights_and_an_equation_with_no_solution():
    ones = Condition(value, LINE, 1.0, weight=3)
    zeros = Condition(value, np.append(LINE, 0.5), np.append(0 * LINE, 99), weight=np.append(1 + 0 * LINE, 0))
    result = solve(new(1, 1), [ones, zeros])
    np.testing.assert_allclose(result.model(LINE[:, None]), 0.75, atol=1e-3)
    assert result.status == "poor"


def test_hidden_values_end_within_their_knots_and_columns_go_by_name():
    inside = pd.DataFrame(np.random.default_rng(0).random((600, 2)), columns=["x", "t"])
    edge = pd.DataFrame({"t": np.append(0 * LINE, LINE), "x": np.append(LINE, 0 * LINE)})
    transport = Condition(lambda u, p: jax.jacfwd(u)(p)[0] @ jnp.array([2.0, 1.0]), inside)
    given_ = [transport, Condition(value, edge, np.sin(edge.x - 2 * edge.t))]
    result = solve(new(2, 3, 1), given_, tolerance=1e-5)
    assert result.status == "converged" and result.model.feature_names == ("x", "t")
    assert not jaxkan.outside_grid(result.model, inside).any()
    np.testing.assert_allclose(result.model(inside)[:, 0], np.sin(inside.x - 2 * inside.t), atol=1e-3)


def test_the_gauss_newton_matrix_is_that_of_the_models_own_derivatives(x64):
    rng = np.random.default_rng(0)
    network = to_host(to_network(new(2, (1, 1), 2, degree=5, grid=3, param_dtype=jnp.float64)))
    mask = np.array([[True, False], [True, True]])
    network = network.with_layer(1, network.layers[1].replace(mask=mask))
    x, y = rng.uniform(-1, 1, (9, 2)), rng.normal(size=(9, 2))
    network = problem.covered(network, x)

    def residual(u, p, unknowns):
        return unknowns["d"] * slope(u, p) + u(p) ** 2

    unknowns = conditions.Unknowns.of({"d": 0.7})
    checked = conditions.check(network, [Condition(residual, x, y)], unknowns)
    compiled = programs.Programs(checked, network.size + 20, 8)
    equations = problem.Equations(compiled, x, [np.ones(2)], unknowns.guess, ())
    at = equations.objective(network, problem.Extras(unknowns.guess))
    loss, (gradient, matrix) = at.value(at.start), at.linearize(at.start)

    def plain(params, d):
        def u(p):
            return network.with_params(params).trace(p[None], routes.dense)[0][0]

        return (jax.vmap(lambda p: residual(u, p, {"d": d}))(x) - y).ravel() / y.size**0.5

    r, (by_params, by_d) = jax.jit(lambda *a: (plain(*a), jax.jacfwd(plain, (0, 1))(*a)))(network.params, 0.7)
    rows = [jax.tree.map(lambda a, n=n: np.asarray(a)[n], by_params) for n in range(len(r))]
    jacobian = np.column_stack([[at.layout.pack(network.with_params(row)) for row in rows], by_d])
    kept = [*range(at.layout.size), -1]
    np.testing.assert_allclose(loss, r @ r, rtol=1e-10)
    np.testing.assert_allclose(gradient[kept], 2 * r @ jacobian, atol=1e-9)
    np.testing.assert_allclose(matrix[np.ix_(kept, kept)], 2 * jacobian.T @ jacobian, atol=1e-9)


@given(st.integers(0, 1000), st.floats(0, 0.3))
def test_covering_values_past_an_end_knot_keeps_the_curve_and_its_second_derivative(seed, past):
    rng = np.random.default_rng(seed)
    layer = plans.straight(to_network(new(1, 2)), LINE[:, None], (8,)).layers[0]
    layer = layer.replace(weight=rng.normal(size=layer.weight.shape))
    z = np.linspace(layer.knots[0, 0], layer.knots[0, -1] + past, 50)
    covered = knots.cover(layer, z[None])
    assert covered.knots[0, 0] < z[0] and z[-1] < covered.knots[0, -1]
    for order in (0, 2):
        np.testing.assert_allclose(
            knots._curves(covered, 0, z, order), knots._curves(layer, 0, z, order), atol=1e-6
        )


def test_a_sample_of_the_points_estimates_the_whole_loss():
    rng = np.random.default_rng(0)
    squares = rng.exponential(size=2000) ** 4
    needs = squares**0.5 / (squares**0.5).mean()
    sums = [
        (squares[rows] / chance).sum()
        for rows, chance in (problem._draw(needs, 200, rng) for _ in range(400))
    ]
    np.testing.assert_allclose(np.mean(sums), squares.sum(), rtol=0.01)


def test_geodesic_acceleration_follows_a_curved_valley_in_fewer_steps():
    def residuals(p):
        return np.array([1 - p[0], 100 * (p[1] - p[0] ** 2)])

    def linearize(p):
        jacobian[:] = [[-1, 0], [-200 * p[0], 100]]
        return 2 * residuals(p) @ jacobian, 2 * jacobian.T @ jacobian

    jacobian = np.zeros((2, 2))
    geometry = marquardt.Geometry(np.eye(2), lambda v: 2 * np.array([0, -200 * v[0] ** 2]) @ jacobian)
    plain, bent = (
        marquardt.minimize(
            lambda p: residuals(p) @ residuals(p), linearize, np.array([-1.2, 1]), 25, geometry=g
        )
        for g in (None, geometry)
    )
    assert bent.value < 1e-12 < plain.value


@pytest.mark.parametrize(
    ("given_", "options", "message"),
    [
        ([], {}, "list of jaxkan.Condition"),
        ([(value, LINE)], {}, "list of jaxkan.Condition"),
        ([Condition(value, [])], {}, r"conditions\[0\].points has shape"),
        ([Condition(value, [0, np.nan])], {}, "NaN at row 1"),
        ([Condition(value, np.ones((5, 2)))], {}, "passes to u has shape"),
        ([Condition(value, LINE, LINE[:-1])], {}, r"pass shape \(200, 1\)"),
        ([Condition(lambda u, p: (u(p), u(p)), LINE, np.ones((2, 200)))], {}, r"pass shape \(200, 2\)"),
        ([Condition(value, LINE, weight=-1)], {}, "weight must be"),
        ([Condition(value, LINE, weight=0)], {}, "weight of 0"),
        ([Condition(lambda u, p: u(p) == 0, LINE)], {}, "real numbers"),
        ([Condition(lambda u, p: 1j * u(p), LINE)], {}, "real numbers"),
        ([Condition(lambda u, p: p, LINE)], {}, "does not depend on u"),
        ([Condition(lambda u, p: u(p) / p, LINE, 1.0)], {}, r"not finite at the point \[0.\]"),
        ([Condition(slope, LINE)], {"unknowns": {"d": 1}}, "u, p, unknowns"),
        ([Condition(value, LINE)], {"unknowns": [1.0]}, "map names"),
        ([Condition(value, LINE)], {"unknowns": {"d": np.inf}}, "finite guess"),
        ([Condition(value, LINE)], {"steps": 0}, "steps must"),
        ([Condition(value, LINE)], {"tolerance": "low"}, "tolerance must"),
        ([Condition(value, 1.7e9 + LINE)], {}, "Subtract its offset"),
    ],
)
def test_bad_input_is_named(given_, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(new(1, 1), given_, **options)


def test_a_model_too_large_is_refused():
    with pytest.raises(ValueError, match="fewer nodes"):
        solve(new(1, 40, 40, 1), [Condition(value, LINE)])


def test_a_constant_solution():
    result = solve(new(1, 1), [Condition(slope, LINE[::4]), Condition(value, [0], [5])])
    assert result.status == "converged"
    np.testing.assert_allclose(result.model(LINE[:, None]), 5, rtol=1e-6)
