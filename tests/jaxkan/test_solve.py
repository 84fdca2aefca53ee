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
from jaxkan._equations import conditions, gaps, knots, plans, problem, programs, sampling
from jaxkan._equations.jacobian import Block, Jacobian, tiled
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
    lengths = np.diff(result.model.layers[0].knots[0])
    assert lengths[1] < lengths[-2] / 1.5


def test_unknowns_from_noisy_values_and_a_second_solve_from_the_first():
    """Logistic growth, written with 1 / u, which has no value at the usual first guess of 0."""
    exact = 50 / (1 + 9 * np.exp(-6 * LINE))
    noisy = exact + 0.01 * exact.std() * np.random.default_rng(0).standard_normal(len(LINE))

    def growth(u, p, unknowns):
        return slope(u, p) / u(p) - unknowns["terms"] @ jnp.array([1, -u(p)[0]])

    given_ = [Condition(growth, LINE), Condition(value, LINE, noisy)]
    result = solve(new(1, 1), given_, unknowns={"terms": [1, 0.01]})
    np.testing.assert_allclose(result.unknowns["terms"], [6, 0.12], rtol=0.01)
    assert result.status == "converged" and result.residuals[0] < 0.005 < result.residuals[1] < 0.02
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


@pytest.mark.parametrize(("capacity", "start"), [(1, 1e-3), (np.inf, 1)])
def test_growth_from_a_small_start_does_not_stay_at_rest(capacity, start):
    t = np.linspace(0, 12, 300)
    growth = Condition(lambda u, p: slope(u, p) - u(p) * (1 - u(p) / capacity), t)
    result = solve(new(1, 1), [growth, Condition(value, [0], start)])
    exact = 1 / (1 / capacity + (1 / start - 1 / capacity) * np.exp(-t))
    assert result.status == "converged" and (np.diff(result.history["step"]) >= 0).all()
    np.testing.assert_allclose(result.model(t[:, None])[:, 0], exact, atol=1e-4 * exact.max())


@pytest.mark.parametrize(("end", "status"), [(0.8, "poor"), (0.38, "stalled"), (np.exp(-1), "converged")])
def test_the_status_says_how_far_conditions_conflict(end, status):
    decay = Condition(lambda u, p: slope(u, p) + u(p), np.linspace(0, 1, 100))
    unused = Condition(value, [0.5], weight=0)
    result = solve(new(1, 1), [decay, unused, Condition(value, [0, 1], [1, end])])
    assert result.status == status and np.isnan(result.residuals[1])


def test_a_solution_that_fails_between_the_points_is_undersampled():
    """A source that is narrower than the points are apart, where only a held-out point sees it."""
    x = np.linspace(0, 1, 256)
    points = conditions.Checked(0, value, x[:, None], np.zeros((256, 1)), np.ones(256))
    unseen = np.delete(x, sampling.training_rows([points])[0])[5]
    source = Condition(lambda u, p: slope(u, p) - 1 - 50 * jnp.exp(-(((p - unseen) / 5e-4) ** 2)), x)
    assert solve(new(1, 1), [source, Condition(value, [0])]).status == "undersampled"


def test_unknowns_that_are_not_determined_are_named():
    def decay(u, p, unknowns):
        return slope(u, p) + unknowns["a"] * unknowns["b"] * u(p) - unknowns["source"]

    given_ = [Condition(decay, LINE), Condition(value, LINE, 1 + np.exp(-2 * LINE))]
    with pytest.warns(RuntimeWarning, match=r"unknowns \['a', 'b', 'idle'\]"):
        found = solve(new(1, 1), given_, unknowns={"a": 1, "b": 1, "source": 1, "idle": 5}).unknowns
    np.testing.assert_allclose(
        [found["a"] * found["b"], found["source"], found["idle"]], [2, 2, 5], rtol=1e-4
    )


def test_an_output_that_float32_cannot_resolve_is_named():
    pressure = Condition(lambda u, p: slope(u, p) + u(p), 5 * LINE, 101325)
    with pytest.warns(RuntimeWarning, match="float64 model"):
        solve(new(1, 1), [pressure, Condition(value, [0], 101325.05)])


def test_the_penalties_between_points_estimate_the_loss_there_and_are_capped(x64):
    rng = np.random.default_rng(0)
    inside, edge = rng.random((2000, 2)), np.stack([rng.random(40), np.zeros(40)], axis=1)
    network = plans.straight(to_network(new(2, 2, 1, param_dtype=jnp.float64)), inside, (12, 4))
    network = network.with_params([(rng.normal(size=w.shape) / 4, *rest) for w, *rest in network.params])
    network, unknowns = knots.covered(network, inside), conditions.Unknowns.of(None)
    checked = conditions.check(network, [Condition(value, inside, 3.0), Condition(value, edge)], unknowns)
    compiled, rows = programs.Programs(checked, 200, 16), [np.arange(2000), np.arange(40)]
    equations = problem.Equations(compiled, inside, unknowns.guess, rows, [np.full(1, 2.0)] * 2)
    at, between = (
        equations.objective(network, problem.Extras(unknowns.guess)),
        gaps.Gaps(compiled, rows, np.ones(2), 1),
    )

    def interior(loss):
        (term,) = between.interior(network, at.start, at.tables, loss, equations.units, rng)
        return (term.residuals(at.start, at.tables) ** 2).sum()

    expected = ((network.trace(rng.random((4000, 2)))[0] - 3) ** 2).mean() / 2**2 / 2
    np.testing.assert_allclose([interior(1e9), interior(1e-9)], [expected, 1e-9], rtol=0.05)
    (term,) = between.boundary(network, at.start, at.tables, 1e9)
    x = np.sort(edge[:, 0])
    along = np.stack([np.linspace(x[:-1], x[1:], 5), np.zeros((5, 39))], axis=-1).reshape(-1, 2)
    bumps = np.diff(network.trace(along)[0].reshape(5, 39), 4, axis=0)
    np.testing.assert_allclose((term.residuals(at.start, at.tables) ** 2).sum(), (bumps**2).mean())


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_blocks_multiply_as_the_dense_jacobian_does(x64, array):
    rng = np.random.default_rng(0)
    points, centers, scale = rng.random((100, 2)), rng.random((30, 2)), rng.random(100)
    order = tiled(points, np.arange(100), 16)
    dense = np.maximum(0.2 - np.linalg.norm(points[order, None] - centers, axis=2), 0)
    blocks = [Block.of(array(dense[at : at + 16]), scale[at : at + 16]) for at in range(0, 100, 16)]
    found, dense, move = Jacobian(blocks, 30), dense * scale[:, None], rng.normal(size=30)
    assert sorted(order) == list(range(100))
    assert array is jnp.asarray or np.mean([len(block.columns) for block in blocks]) < 15
    np.testing.assert_allclose(found.gram(), dense.T @ dense)
    np.testing.assert_allclose(found.times(move), dense @ move)
    np.testing.assert_allclose(found.transposed_times(scale), scale @ dense)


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
    network = knots.covered(network, x)

    def residual(u, p, unknowns):
        return unknowns["d"] * slope(u, p) + u(p) ** 2

    unknowns = conditions.Unknowns.of({"d": 0.7})
    checked = conditions.check(network, [Condition(residual, x, y)], unknowns)
    compiled = programs.Programs(checked, network.size + 20, 8)
    equations = problem.Equations(compiled, x, unknowns.guess, [np.arange(9)], [np.ones(2)])
    at = equations.objective(network, problem.Extras(unknowns.guess))
    loss, (gradient, matrix) = at.value(at.start), at.linearize(at.start)

    def plain(params, d):
        def u(p):
            return network.with_params(params).trace(p[None])[0][0]

        return (jax.vmap(lambda p: residual(u, p, {"d": d}))(x) - y).ravel() / y.size**0.5

    r, (by_params, by_d) = jax.jit(lambda *a: (plain(*a), jax.jacfwd(plain, (0, 1))(*a)))(network.params, 0.7)
    rows = [jax.tree.map(lambda a, n=n: np.asarray(a)[n], by_params) for n in range(len(r))]
    slopes = np.column_stack([[at.layout.pack(network.with_params(row)) for row in rows], by_d])
    kept = [*np.flatnonzero(~at.layout.fixed), -1]
    np.testing.assert_allclose(loss, r @ r, rtol=1e-10)
    np.testing.assert_allclose(gradient[kept], 2 * r @ slopes[:, kept], atol=1e-9)
    np.testing.assert_allclose(matrix[np.ix_(kept, kept)], 2 * slopes[:, kept].T @ slopes[:, kept], atol=1e-9)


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
        for rows, chance in (sampling.draw(needs + 1, 200, rng) for _ in range(400))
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
        ([Condition(lambda u, p: jnp.ones((2, 1)) * u(p) - jnp.ones(2), LINE)], {}, r"shape \(2, 2\)"),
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
