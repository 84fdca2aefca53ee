import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.interpolate import BSpline

import jaxkan
from jaxkan import _kernels
from jaxkan._kernels import cpu, routes
from jaxkan._model.forward import forward
from jaxkan._model.modules import to_network


def random_arrays(seed, grid, degree, inputs=2, outputs=3):
    rng = np.random.default_rng(seed)
    knots = np.cumsum(rng.uniform(0.3, 1, (inputs, grid + 1)), axis=1) - grid / 3
    return rng.normal(size=(outputs, inputs, grid + degree + 1)), knots, rng


def by_scipy(weight, knots, x, degree, order=0):
    """Each edge's spline, or a derivative of it: (out, in, batch)."""
    padded = np.pad(knots, ((0, 0), (degree, degree)), mode="edge")
    return np.array(
        [
            [BSpline(t, w[:-1], degree)(at, order) for w, t, at in zip(row, padded, x, strict=True)]
            for row in weight
        ]
    )


@pytest.mark.parametrize("degree", [1, 2, 3, 4, 5])
def test_values_and_derivatives_match_scipy(x64, degree):
    weight, knots, rng = random_arrays(degree, 7, degree)
    layer = jaxkan.KANLayer(2, 3, 7, degree, rngs=None, base="zero", param_dtype=jnp.float64)
    layer.weight[...], layer.knots[...] = jnp.asarray(weight), jnp.asarray(knots)
    x = rng.uniform(knots[:, :1], knots[:, -1:], (2, 40))
    np.testing.assert_allclose(layer(knots.T).T, by_scipy(weight, knots, knots, degree).sum(1), atol=1e-12)
    each_row = jax.jit(jax.vmap(lambda row: (layer(row), jax.jacfwd(layer)(row), jax.hessian(layer)(row))))
    value, slope, bend = each_row(x.T)
    np.testing.assert_allclose(value.T, by_scipy(weight, knots, x, degree).sum(1), atol=1e-12)
    np.testing.assert_allclose(np.moveaxis(slope, 0, -1), by_scipy(weight, knots, x, degree, 1), atol=1e-12)
    np.testing.assert_allclose(
        np.einsum("boii->oib", bend), by_scipy(weight, knots, x, degree, 2), atol=1e-12
    )


@given(st.integers(0, 1000), st.integers(1, 80), st.integers(1, 5))
def test_the_host_basis_matches_scipy_and_continues_along_its_tangent(seed, grid, degree):
    weight, knots, rng = random_arrays(seed, grid, degree)
    x = np.hstack([knots, rng.uniform(knots[:, :1] - 3, knots[:, -1:] + 3, (2, 30))])
    inside = np.clip(x, knots[:, :1], knots[:, -1:])
    values, slopes = _kernels.host_features(x, knots, _kernels.Settings(degree, "zero"), slopes=True)
    value, slope = (by_scipy(weight, knots, inside, degree, order) for order in (0, 1))
    np.testing.assert_allclose(
        np.einsum("oif,ifb->oib", weight, values), value + (x - inside) * slope, atol=1e-11
    )
    np.testing.assert_allclose(np.einsum("oif,ifb->oib", weight, slopes), slope, atol=1e-11)


@pytest.mark.parametrize(
    ("route", "grid", "degree"),
    [
        (routes.MIXED, 4, 3),
        (routes.LOCAL, 20, 1),
        (routes.LOCAL, 40, 4),
        (routes.LOCAL, 150, 3),
    ],
)
def test_routes_agree_to_second_derivatives_inside_and_outside_the_knots(x64, route, grid, degree):
    weight, knots, rng = random_arrays(0, grid, degree)
    x = rng.uniform(knots[:, :1] - 1, knots[:, -1:] + 1, (2, 50))
    directions = rng.normal(size=weight.shape), rng.normal(size=x.shape)

    @jax.jit(static_argnums=0)
    def derivatives(route):
        def total(weight, x):
            return jnp.sin(routes.evaluate(weight, knots, x, _kernels.Settings(degree), route)).sum()

        return total(weight, x), jax.jvp(jax.value_and_grad(total, (0, 1)), (weight, x), directions)

    for ours, dense in zip(
        *(jax.tree.leaves(derivatives(way)) for way in (route, routes.DENSE)), strict=True
    ):
        np.testing.assert_allclose(ours, dense, rtol=1e-9, atol=1e-9)


def test_gradients_match_finite_differences_through_products(x64):
    model = jaxkan.KAN([2, (1, [2, 3]), 1], rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    network, x = to_network(model), jnp.asarray(np.random.default_rng(0).uniform(-1.5, 1.5, (5, 2)))
    function = jax.jit(lambda params, x: forward(network.with_params(params), x))
    check_grads(function, (network.params, x), order=1, eps=1e-6)


@pytest.mark.parametrize("rows", [1, 40, 2000])
def test_a_fine_grid_matches_scipy_on_any_number_of_rows(x64, rows):
    weight, knots, rng = random_arrays(rows, 90, 3)
    layer = jaxkan.KANLayer(2, 3, 90, rngs=None, base="zero", param_dtype=jnp.float64)
    layer.weight[...], layer.knots[...] = jnp.asarray(weight), jnp.asarray(knots)
    x = np.hstack([knots[:, -1:], knots[:, :9], rng.uniform(knots[:, :1], knots[:, -1:], (2, rows))])[
        :, :rows
    ]
    np.testing.assert_allclose(layer(x.T).T, by_scipy(weight, knots, x, 3).sum(1), atol=1e-12)


@pytest.mark.parametrize(
    ("widths", "grid", "dtype"), [([3, 2, 2], 5, "float32"), ([30, 9, 2], 70, "float64")]
)
def test_chunks_change_no_value_or_gradient(request, monkeypatch, widths, grid, dtype):
    if dtype == "float64":
        request.getfixturevalue("x64")
    network = to_network(jaxkan.KAN(widths, grid, rngs=nnx.Rngs(0), param_dtype=dtype))
    x = np.random.default_rng(0).normal(size=(1001, widths[0])).astype(dtype)

    def run():
        def loss(params, x):
            return jnp.sum(forward.__wrapped__(network.with_params(params), x) ** 2 * x[:, :1])

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(network.params, x))

    whole = run()
    monkeypatch.setattr(cpu, "chunk_rows", lambda *_: 96)
    for a, b in zip(run(), whole, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-3)


@given(st.lists(st.integers(1, 800), min_size=2, max_size=4), st.integers(1, 200), st.integers(1, 10**6))
def test_the_plan_is_sound_for_any_shape(widths, grid, batch):
    shapes = [_kernels.Shape(a, b, grid, 3) for a, b in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    assert 1 <= cpu.chunk_rows(shapes, batch, 4) <= batch


@pytest.mark.parametrize("in_axes", [(0, 0), (1, None), (None, 1)])
def test_mapped_derivatives_equal_those_taken_one_at_a_time(x64, in_axes):
    model = jaxkan.KAN([3, 2, 2], rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    network, members = to_network(model), np.random.default_rng(0).normal(size=(2, 4, 5, 3))

    @jax.jit
    def derivatives(x, direction):
        def total(params, x):
            return jnp.sin(forward(network.with_params(params), x)).sum()

        slope = functools.partial(jax.grad(total, 1), network.params)
        return jax.jvp(slope, (x,), (direction,)), jax.jacfwd(model)(x), jax.grad(total)(network.params, x)

    pairs = list(zip(members, in_axes, strict=True))
    mapped = jax.vmap(derivatives, in_axes)(*(a[0] if n is None else np.moveaxis(a, 0, n) for a, n in pairs))
    for member in range(4):
        alone = derivatives(*(a[0 if n is None else member] for a, n in pairs))
        for ours, true in zip(jax.tree.leaves(mapped), jax.tree.leaves(alone), strict=True):
            np.testing.assert_allclose(ours[member], true, atol=1e-10)


def test_a_batch_that_vmap_hides_still_goes_in_chunks():
    model = jaxkan.KAN([64, 8], rngs=nnx.Rngs(0))
    rows = jax.ShapeDtypeStruct((200_000, 64), jnp.float32)
    scratch = jax.jit(jax.vmap(model)).lower(rows).compile().memory_analysis().temp_size_in_bytes
    # The whole basis would be nine times the size of the rows.
    assert scratch < 4 * rows.size * 4


def test_leading_axes_input_types_and_empty_batches():
    model = jaxkan.KAN([3, 2], rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).integers(-2, 3, (6, 4, 3))
    assert model(x).shape == (6, 4, 2) and model(x).dtype == jnp.float32
    assert model(np.zeros((0, 3))).shape == jaxkan.predict(model, np.zeros((0, 3))).shape == (0, 2)
    np.testing.assert_allclose(jaxkan.predict(model, x), model(x.astype(float)), atol=1e-6)
    assert jaxkan.KANLayer(256, 5, rngs=nnx.Rngs(0))(jnp.ones((60, 42, 256))).shape == (60, 42, 5)
    assert not jax.config.jax_enable_x64


def test_far_outside_is_finite_has_no_cliff_and_is_reported(trained, toy):
    line = np.column_stack([np.linspace(0.9, 1.3, 400), np.zeros(400)])
    assert np.abs(np.diff(jaxkan.predict(trained, line)[:, 0])).max() < 0.01
    assert np.isfinite(jaxkan.predict(trained, [[1e6, -1e6]])).all()
    assert jaxkan.outside_grid(trained, [[0, 0], [3, 0], [0, -3]]).tolist() == [False, True, True]
    assert not jaxkan.outside_grid(trained, toy[0]).any()


def test_hidden_values_outside_their_knots_are_reported():
    model = jaxkan.KAN([1, 1, 1], rngs=None, base="linear")
    model.layers[0].weight[..., -1] = 4.0
    assert jaxkan.outside_grid(model, [[0.2], [0.3], [-0.3]]).tolist() == [False, True, True]


def test_inside_a_users_network_under_strict_promotion():
    class Own(nnx.Module):
        def __init__(self, rngs):
            self.first, self.kan = nnx.Linear(3, 4, rngs=rngs), jaxkan.KANLayer(4, 1, rngs=rngs)

        def __call__(self, x):
            return self.kan(self.first(x))

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x)[:, 0] - x[:, 0] ** 2) ** 2))(
            model
        )
        optimizer.update(model, grads)
        return loss

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        model, x = Own(nnx.Rngs(0)), jax.random.uniform(jax.random.key(0), (64, 3), minval=-1)
        knots, optimizer = model.kan.knots[...], nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, x) for _ in range(150)]
    assert losses[-1] < 0.02 * losses[0]
    np.testing.assert_array_equal(model.kan.knots[...], knots)


@pytest.mark.parametrize("grid", [4, 60])
def test_an_exported_model_takes_any_batch(grid):
    model = jaxkan.KAN([2, 8, 1], grid, rngs=nnx.Rngs(0))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), jnp.float32)
    exported = jax.export.export(jax.jit(model.__call__))(rows)
    x = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)
    np.testing.assert_allclose(exported.call(x), model(x), atol=1e-5)


def test_bfloat16_touches_only_the_matmul():
    full, mixed = (jaxkan.KAN([16, 16, 8], rngs=nnx.Rngs(0), dtype=dtype) for dtype in (None, jnp.bfloat16))
    x = np.random.default_rng(0).normal(size=(64, 16))
    assert mixed(x).dtype == mixed.layers[0].weight[...].dtype == jnp.float32
    assert 1e-5 < np.abs(mixed(x) - full(x)).max() / np.abs(full(x)).max() < 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxkan.KAN([1, 1], rngs=None)(np.ones((5, 2))), r"shape \(5, 2\).*takes 1 feature"),
        (lambda: jaxkan.KAN([2], rngs=None), "widths must list"),
        (lambda: jaxkan.KAN([2, 1], rngs=None, precision=("high", "high")), "precision must be"),
        (lambda: jaxkan.KAN([2, 0, 1], rngs=None), r"widths\[1\]"),
        (lambda: jaxkan.KAN([2, 1], degree=6, rngs=None), "degree"),
        (lambda: jaxkan.KAN([2, 1], grid=10**6, rngs=None), "grid"),
        (lambda: jaxkan.KAN([10**5, 10**5], rngs=None), "than the limit"),
        (lambda: jaxkan.KAN([2, 1], rngs=None, param_dtype=jnp.float64), "x64"),
        (lambda: jaxkan.predict(jaxkan.KAN([2, 1], rngs=None), [[0, 0], [0, np.nan]]), "row 1, column 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
