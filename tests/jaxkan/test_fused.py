"""The Pallas kernels against XLA: on a GPU if there is one, else interpreted with the race detector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkan
from jaxkan._kernels import Settings, choice, memory, routes

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("The fused kernels need JAX 0.11.2.", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkan._kernels.fused import common, narrow, wide

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="The interpreter would take too long.")


@pytest.fixture
def device(capfd):
    if jax.default_backend() == "gpu":
        yield
        return
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    assert "RACE DETECTED" not in capfd.readouterr().out


def error(found, truth):
    return float(np.abs(np.asarray(found) - truth).max() / np.abs(truth).max())


def check(kernels, inputs, outputs, grid, rows, settings, tolerance):
    """The value and both gradients, against XLA in float64, on the knots, between them and outside."""
    rng = np.random.default_rng(rows)
    knots = np.cumsum(rng.uniform(0.3, 1, (inputs, grid + 1)), axis=1) - grid / 3
    x = np.hstack([knots, rng.uniform(knots[:, :1] - 1, knots[:, -1:] + 1, (inputs, rows))])[:, :rows]
    weight, g = (
        rng.normal(size=(outputs, inputs, grid + settings.degree + 1)),
        rng.normal(size=(outputs, rows)),
    )
    weight, knots, x, g = given = [a.astype(np.float32) for a in (weight, knots, x, g)]

    @jax.jit
    def by_xla(weight, knots, x, g):
        exact = Settings(settings.degree, settings.base)
        value, pull = jax.vjp(lambda weight, x: routes.dense(weight, knots, x, exact), weight, x)
        return value, *pull(g)

    with jax.enable_x64():
        truths = jax.device_get(by_xla(*(a.astype(float) for a in given)))
    functions = kernels.value, kernels.weight_gradient, kernels.input_gradient
    for function, arguments, truth in zip(functions, (given[:3], given, given), truths, strict=True):
        found = jax.jit(function, static_argnames="settings")(*arguments, settings=settings)
        assert found.shape == truth.shape and error(found, truth) < tolerance, function.__name__


@pytest.mark.parametrize(
    ("kernels", "inputs", "outputs", "grid", "rows", "settings", "blocks", "tolerance"),
    [
        # Several groups of functions, and unequal numbers of inputs in the blocks.
        (narrow, 3, 1, 6, 130, Settings(5, "tanh"), 4, 2e-6),
        # Several tiles of outputs, the last of them short.
        (narrow, 1, 13, 1, 9, Settings(1, "relu"), 396, 2e-6),
        # Slabs of unequal length, and the inputs shared out among blocks.
        (narrow, 2, 2, 2, 2100, Settings(2), 396, 2e-6),
        (wide, 65, 129, 1, 70, Settings(2), 1, 2e-6),
        (wide, 3, 5, 1, 520, Settings(1, "linear", "bfloat16"), 396, 1e-2),
        (wide, 5, 2, 3, 20, Settings(4, "zero", precision="default"), 396, 2e-4),
    ],
)
def test_values_and_gradients_match_xla(
    device, monkeypatch, kernels, inputs, outputs, grid, rows, settings, blocks, tolerance
):
    monkeypatch.setattr(common, "BLOCKS", blocks)
    check(kernels, inputs, outputs, grid, rows, settings, tolerance)


@on_gpu
@pytest.mark.parametrize("degree", [1, 3, 5])
@pytest.mark.parametrize(("kernels", "inputs", "outputs", "grid"), [(narrow, 9, 25, 21), (wide, 500, 300, 5)])
def test_large_batches_keep_float32_accuracy(kernels, inputs, outputs, grid, degree):
    check(kernels, inputs, outputs, grid, 70_001, Settings(degree), 1e-5)


def models(*arguments, seed=0):
    return [jaxkan.KAN(*arguments, rngs=nnx.Rngs(seed), implementation=way) for way in ("fused", "xla")]


def test_a_model_with_products_has_the_same_gradient(device):
    x = np.random.default_rng(0).normal(size=(3, 7, 2))
    fused, xla = (jax.grad(lambda m: (m(x) ** 2).sum())(model) for model in models([2, (0, 1), 1], 1, 2))
    for found, truth in zip(jax.tree.leaves(fused), jax.tree.leaves(xla), strict=True):
        np.testing.assert_allclose(found, truth, rtol=1e-4, atol=1e-5)


@on_gpu
@pytest.mark.parametrize("widths", [[9, 6, 3, 1], [9, 128, 128, 1]])
def test_models_train_side_by_side_as_with_xla(widths):
    x = np.random.default_rng(0).uniform(-1, 1, (5000, 9))
    y = np.sin(x).sum(1)
    fused, xla = (
        jaxkan.fit_many(list(pair), [x] * 2, [y] * 2, steps=30, batch_size=1000, learning_rate=1e-3)
        for pair in zip(models(widths), models(widths, seed=1), strict=True)
    )
    for found, truth in zip(fused, xla, strict=True):
        np.testing.assert_allclose(found.history["loss"], truth.history["loss"], rtol=1e-2)


def test_the_gradient_lowers_within_shard_map():
    def total(model, x):
        mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
        return jax.shard_map(lambda model, x: model(x), mesh=mesh, **specs)(model, x).sum()

    traced = jax.jit(jax.grad(total, (0, 1))).trace(models([2, 1], 1, 1)[0], jnp.ones((8, 2)))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_auto_takes_the_kernels_only_on_a_device_that_is_listed(monkeypatch):
    def is_fused(widths):
        call = jax.jit(lambda model, x: model(x)).trace(jaxkan.KAN(widths, rngs=None), jnp.ones((8, 2)))
        return "mosaic_gpu" in call.lower(lowering_platforms=("cuda",)).as_text()

    class Device:
        device_kind, memory_stats = "a new GPU", dict

    monkeypatch.setattr(memory, "local_device", lambda _: Device)
    assert not is_fused([2, 1])
    monkeypatch.setattr(choice, "FUSED_DEVICES", {"a new GPU"})
    assert is_fused([2, 2])


def test_what_the_kernels_cannot_do_is_refused(x64):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match="needs an NVIDIA Hopper"):
        jaxkan.KAN([2, 1], grid=50, rngs=None, implementation="fused")(np.ones((3, 2)))
    with pytest.raises(ValueError, match="for float32 parameters"):
        jaxkan.KAN([2, 1], rngs=None, implementation="fused", param_dtype=jnp.float64)(np.ones((3, 2)))
