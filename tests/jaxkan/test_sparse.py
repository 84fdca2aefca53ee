"""The sparse route of a CPU, against SciPy and against the dense route."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline

import jaxkan
from jaxkan._kernels import Settings, Shape, cpu, local, routes, scatter, sparse


def by_scipy(knots, x, degree):
    """The basis and its slope, continued along the tangent: (in, grid + degree, batch) each."""
    values, slopes = [], []
    for t, row in zip(knots, x, strict=True):
        basis = BSpline(np.pad(t, degree, mode="edge"), np.eye(len(t) - 1 + degree), degree)
        inside = np.clip(row, t[0], t[-1])
        slopes.append(basis(inside, 1).T)
        values.append(basis(inside).T + (row - inside) * slopes[-1])
    return np.array(values), np.array(slopes)


# Between them these have every width of row, both ways to the basis, and every kind of search.
@pytest.mark.parametrize(
    ("outputs", "grid", "degree", "batch"),
    [(1, 1, 1, 9), (3, 70, 3, 30), (5, 6, 2, 40), (17, 130, 3, 400), (24, 9, 5, 50), (50, 20, 4, 25)],
)
def test_values_and_gradients_match_scipy_inside_on_and_outside_the_knots(x64, outputs, grid, degree, batch):
    rng = np.random.default_rng(outputs)
    knots = np.cumsum(rng.uniform(0.01, 1, (3, grid + 1)), axis=1) - grid / 3
    weight, g = rng.normal(size=(outputs, 3, grid + degree + 1)), rng.normal(size=(outputs, batch))
    x = rng.uniform(knots[:, :1] - 2, knots[:, -1:] + 2, (3, batch))
    x[:, :3] = knots[:, [0, grid // 2, grid]]

    @jax.jit
    def run(weight, knots, x):
        value, pull = jax.vjp(lambda w, x: sparse.evaluate(w, knots, x, Settings(degree, "tanh")), weight, x)
        return value, *pull(g)

    values, slopes = by_scipy(knots, x, degree)
    values = np.concatenate([values, np.tanh(x)[:, None]], axis=1)
    slopes = np.concatenate([slopes, np.cosh(x)[:, None] ** -2], axis=1)
    expected = (
        np.einsum("oif,ifb->ob", weight, values),
        np.einsum("ob,ifb->oif", g, values),
        np.einsum("ob,oif,ifb->ib", g, weight, slopes),
    )
    for ours, true in zip(run(weight, knots, x), expected, strict=True):
        np.testing.assert_allclose(ours, true, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("grid", "unroll"), [(1, 0), (33, 1), (64, 0), (65, 0), (129, 1), (1000, 0)])
def test_the_search_agrees_with_numpy(grid, unroll):
    rng = np.random.default_rng(grid)
    knots = np.cumsum(rng.uniform(0.01, 1, (2, grid + 1)), axis=1).astype(np.float32)
    x = np.hstack([knots, np.nextafter(knots, -np.inf), [[-np.inf, np.inf]] * 2]).astype(np.float32)
    expected = [np.searchsorted(t[1:-1], row, "right") for t, row in zip(knots, x, strict=True)]
    np.testing.assert_array_equal(jax.jit(local.search, static_argnums=2)(x, knots, bool(unroll)), expected)


def fine_model():
    model = jaxkan.KAN([6, 20, 2], 80, rngs=nnx.Rngs(0))
    assert cpu.is_sparse(Shape(6, 20, 80, 3), 600, False) and cpu.is_sparse(Shape(20, 2, 80, 3), 600, True)
    return model, np.random.default_rng(0).normal(size=(600, 6)).astype(np.float32)


def test_a_bad_row_spoils_no_other():
    model, x = fine_model()
    spoiled = x.copy()
    spoiled[[3, 4, 5], 1] = np.nan, np.inf, -np.inf
    clean, got = np.asarray(model(x)), np.asarray(model(jnp.asarray(spoiled)))
    assert not np.isfinite(got[3:6]).any()
    np.testing.assert_array_equal(np.delete(got, [3, 4, 5], 0), np.delete(clean, [3, 4, 5], 0))


@pytest.mark.parametrize("transform", ["hessian", "ensemble", "rows"])
def test_every_transformation_gives_what_the_dense_route_does(monkeypatch, transform):
    model, x = fine_model()

    def loss(model, x):
        return jnp.sum(jnp.sin(model(x)))

    def run():
        jax.clear_caches()
        function = {
            "hessian": jax.grad(lambda x: jnp.sum(jax.grad(loss, 1)(model, x) ** 2)),
            "ensemble": lambda x: jax.vmap(jax.grad(loss, 1), (None, 0))(model, jnp.stack([x, -x])),
            "rows": jax.grad(lambda x: loss(jax.vmap(model), x)),
        }[transform]
        return np.asarray(jax.jit(function)(x))

    ours = run()
    monkeypatch.setattr(cpu, "evaluate", lambda _, *arguments: routes.dense(*arguments))
    dense = run()
    jax.clear_caches()
    np.testing.assert_allclose(ours, dense, atol=2e-3 * np.abs(dense).max())


@pytest.mark.parametrize("outputs", [1, 16, 64])
def test_the_loop_takes_constants(outputs):
    rng = np.random.default_rng(outputs)
    first, factors = rng.integers(0, 6, (2, 5), np.uint32), rng.normal(size=(2, 5, 4)).astype(np.float32)
    vectors, expected = rng.normal(size=(5, outputs)).astype(np.float32), np.zeros((9, outputs))
    np.add.at(expected, first[..., None] + np.arange(4), factors[..., None] * vectors[:, None])
    found = jax.jit(lambda: scatter.add_outer_products(9, first, factors, vectors))()
    np.testing.assert_allclose(found.reshape(9, -1), expected, atol=1e-5)


def test_the_route_that_stands_in_for_forward_mode_is_bounded_in_memory_too():
    model, rows = jaxkan.KAN([16, 64], 200, rngs=None), jax.ShapeDtypeStruct((16384, 16), jnp.float32)
    program = jax.jit(lambda model, x: jax.jvp(model, (x,), (x,))[1]).lower(model, rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < 60 << 20


def test_xla_compiles_the_loop_into_one_kernel():
    arguments = np.zeros((2, 5), np.uint32), np.ones((2, 5, 4), np.float32), np.ones((5, 256), np.float32)
    program = jax.jit(scatter.add_outer_products, static_argnums=0).lower(9, *arguments).compile().as_text()
    entry = program[program.index("ENTRY") :]
    assert 'xla_cpu_small_call="true"' in entry and " while(" not in entry


@given(st.integers(1, 1000))
def test_rows_are_padded_by_little(outputs):
    assert outputs <= sparse.row_width(outputs) <= max(outputs + 7, 16)
