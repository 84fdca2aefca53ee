"""What GPUs and TPUs get from XLA. Their routes run here on whatever device there is."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads
from scipy.interpolate import BSpline

import jaxkan
from jaxkan._kernels import Settings, choice, deferred, evaluate, memory, routes
from jaxkan._kernels.deferred import Target
from jaxkan._model import splines
from jaxkan._model.modules import to_network
from jaxkan._surgery import attribution


def arrays(inputs, outputs, grid, degree, rows):
    """Weights, uneven knots, and x on the knots, between them and outside."""
    rng = np.random.default_rng(grid)
    knots = np.cumsum(rng.uniform(0.3, 1, (inputs, grid + 1)), axis=1) - grid / 3
    x = np.hstack([knots, rng.uniform(knots[:, :1] - 1, knots[:, -1:] + 1, (inputs, rows))])
    return (
        jnp.asarray(rng.normal(size=(outputs, inputs, grid + degree + 1))),
        jnp.asarray(knots),
        jnp.asarray(x),
    )


def gradient_of(model):
    return jax.grad(lambda model, x: (model(x) ** 2).sum()), model


def exported(function, model, shape, platform):
    rows = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.export.export(jax.jit(function), platforms=[platform])(model, rows).mlir_module()


@pytest.mark.parametrize(
    ("platform", "outputs", "grid", "degree", "budget"),
    [
        ("cuda", 3, 1, 1, None),
        ("cuda", 2, 7, 5, None),
        ("cuda", 3, 40, 3, 10_000),
        ("cuda", 20, 4, 2, None),
        ("cuda", 20, 4, 3, 10_000),
        ("tpu", 2, 6, 3, 10_000),
    ],
)
def test_an_accelerators_route_matches_the_dense_one(
    x64, monkeypatch, platform, outputs, grid, degree, budget
):
    weight, knots, x = arrays(2, outputs, grid, degree, 150)
    monkeypatch.setattr(memory, "layer_budget", lambda _: budget or 1 << 30)

    def derivatives(layer):
        def total(weight, x):
            return jnp.sin(layer(weight, knots, x, Settings(degree))).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(weight, x))

    ours = derivatives(functools.partial(choice._by_xla, Target(platform, partitioned=grid > 5)))
    for found, dense in zip(ours, derivatives(routes.dense), strict=True):
        np.testing.assert_allclose(found, dense, rtol=1e-9, atol=1e-9)


def test_a_deferred_layer_has_derivatives_in_every_order_of_modes(x64):
    weight, knots, x = arrays(2, 2, 3, 4, 3)
    x = x[:, 4:]

    def layer(weight, x):
        return evaluate(weight, knots, x, Settings(4))

    check_grads(jax.jit(layer), (weight, x), order=2, eps=1e-6, atol=1e-4, rtol=1e-4)
    # The transpose of a mapped tangent, which neither mode gives by itself.
    tangent = jax.vmap(jax.linearize(functools.partial(layer, weight), x)[1])
    g = jnp.arange(12.0).reshape(2, 2, 3)
    pull = jax.vjp(lambda x: routes.dense(weight, knots, x, Settings(4)), x)[1]
    np.testing.assert_allclose(jax.linear_transpose(tangent, g)(g)[0], jax.vmap(pull)(g)[0], atol=1e-12)


def test_the_last_knot_is_evaluated_exactly():
    # Far from 0, a step of one rounding error below the knot is a good share of the interval.
    knots = np.array([[4096, 4096.002, 4096.004]], np.float32)
    for order in (0, 1):
        found = splines.basis(jnp.asarray(knots[:, -1:]), jnp.asarray(knots), 3, order)[0, :-1, 0]
        truth = BSpline(np.pad(knots[0].astype(float), 3, "edge"), np.eye(5), 3)(knots[0, -1], order)
        np.testing.assert_allclose(found, truth, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rows", [64, 100_000])
def test_the_route_follows_the_platform_that_a_program_is_exported_for(rows):
    program = gradient_of(jaxkan.KAN([2, 5, 1], grid=20, rngs=nnx.Rngs(0)))
    cpu, cuda, tpu = (exported(*program, (rows, 2), platform) for platform in ("cpu", "cuda", "tpu"))
    barrier = r"compare +EQ, (%\w+), \1\b"
    assert re.search(barrier, cpu) and ("small_call" in cpu) == (rows > 64)
    for text in (cuda, tpu):
        assert "scatter" not in text and "stablehlo.while" not in text and not re.search(barrier, text)
    assert "dot_general" in tpu and "dot_general" not in cuda


@pytest.mark.parametrize("implementation", ["auto", "fused"])
def test_every_transformation_lowers_for_a_gpu(implementation):
    if implementation == "fused" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("The fused kernels need JAX 0.11.2.")
    model = jaxkan.KAN([2, 4, 64], grid=1, degree=2, rngs=nnx.Rngs(0), implementation=implementation)
    gradient = gradient_of(model)[0]

    def everything(model, x):
        pair = jax.tree.map(lambda a: jnp.stack([a, a]), model)
        return (
            jax.hessian(model)(x[0]),
            jax.vmap(gradient, (None, 0))(model, x),
            jax.vmap(gradient, (0, None))(pair, jnp.tile(x, (32, 1))),
        )

    lowered = jax.jit(everything).trace(model, jnp.ones((4, 2))).lower(lowering_platforms=("cuda",))
    assert "scatter" not in lowered.as_text()
    assert ("mosaic_gpu" in lowered.as_text()) == (implementation == "fused")


def test_the_memory_budget_follows_the_device_and_counts_mapped_members(monkeypatch):
    class Device:
        device_kind = "a GPU"

        def memory_stats(self):
            return {"bytes_limit": size}

    def chunked(members):
        many = jax.tree.map(lambda a: jnp.stack([a] * members), jaxkan.KAN([64, 64], rngs=None))
        function = jax.vmap(lambda model, x: model(x), (0, None))
        return "stablehlo.while" in exported(function, many, (100_000, 64), "cuda")

    monkeypatch.setattr(memory, "local_device", lambda _: Device())
    size = 16 << 30
    assert not chunked(4) and chunked(5)
    size = 80 << 30
    assert not chunked(6)


def test_mapped_members_go_in_groups_that_fit_the_memory(x64, monkeypatch):
    weight, knots, x = arrays(2, 2, 2, 2, 4)
    weights = jnp.stack([weight * n for n in range(5)])
    monkeypatch.setattr(memory, "layer_budget", lambda _: 2500)
    layers = deferred._Mapped(choice._Layer(Settings(2), 1000), (0, None, None), 5)
    call = jax.jit(functools.partial(layers, Target("tpu")))
    assert "while" in call.lower(weights, knots, x).as_text()
    truth = np.arange(5)[:, None, None] * routes.dense(weight, knots, x, Settings(2))
    np.testing.assert_allclose(call(weights, knots, x)[0], truth, atol=1e-12)


def test_gradients_of_each_row_export_for_any_batch():
    def slopes(model, x):
        return jax.vmap(jax.grad(lambda row: model(row).sum()))(x)

    shape = jax.export.symbolic_shape("rows, 2")
    assert "?x2" in exported(slopes, jaxkan.KAN([2, 1], grid=1, rngs=None), shape, "cuda")


def test_attribution_of_a_fine_grid_plans_little_memory():
    network = to_network(jaxkan.KAN([100, 1], grid=200, rngs=None))
    block = jax.ShapeDtypeStruct((100, attribution.block_rows(network)), jnp.float32)
    plan = attribution._device_moments.lower(network.layers[0], block).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 1 << 30


def test_a_callers_matmul_precision_reaches_the_layer():
    def call(model, x):
        with jax.default_matmul_precision("highest"):
            return model(x)

    assert "HIGHEST" in exported(call, jaxkan.KAN([2, 40], rngs=None, precision=None), (8, 2), "cuda")


def test_a_model_runs_where_the_default_device_is_and_without_jit():
    model, x = jaxkan.KAN([2, 3, 1], rngs=nnx.Rngs(0)), np.random.default_rng(0).normal(size=(9, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        there = model(x)
    with jax.disable_jit():
        np.testing.assert_allclose(model(x), there, atol=1e-5)
    assert there.device.platform == "cpu"


def test_the_implementation_is_checked_and_is_not_saved(tmp_path, monkeypatch):
    jaxkan.save(jaxkan.KAN([2, 1], rngs=None, implementation="xla"), tmp_path / "model")
    assert jaxkan.load(tmp_path / "model").layers[0].settings.implementation == "auto"
    with pytest.raises(ValueError, match="one of auto, xla, fused"):
        jaxkan.KAN([2, 1], rngs=None, implementation="triton")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"needs JAX 0\.11\.2"):
        jaxkan.KANLayer(2, 1, rngs=None, implementation="fused")
