"""`update_grids`, on KAN layers within other modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxkan

X = np.random.default_rng(0).uniform(2, 6, (200, 3)).astype(np.float32)


def assert_on(knots, values):
    """The knots (in, grid + 1) span the values (rows, in), with a margin of 5% at each end."""
    low, high = np.min(values, 0), np.max(values, 0)
    ends = np.stack([low - 0.05 * (high - low), high + 0.05 * (high - low)], 1)
    np.testing.assert_allclose(np.asarray(knots)[:, [0, -1]], ends, atol=1e-3)


def stack(count, axis=0):
    make = nnx.vmap(lambda key: jaxkan.KANLayer(3, 3, rngs=nnx.Rngs(key)), out_axes=axis)
    return make(jax.random.split(jax.random.key(0), count))


def test_only_knots_and_splines_change_and_the_function_stays():
    class Doubling(jaxkan.KANLayer):
        def __call__(self, x):
            return super().__call__(2 * x)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.parts = nnx.Dict(a=Doubling(3, 3, 20, rngs=rngs), b=jaxkan.KAN([3, 2, 1], 20, rngs=rngs))
            self.unused = jaxkan.KANLayer(3, 3, rngs=rngs)

        @nnx.jit
        def __call__(self, x, *, shift):
            self.drop(self.norm(x))
            return self.parts["a"](x) + self.parts["a"](x + shift) + self.parts["b"](x)

    model = Model(nnx.Rngs(0))
    for shift in (1.0, 3.0):
        before = model(X, shift=shift)
        others = lambda: jax.tree.leaves(nnx.state((model.norm, model.drop.rngs.count, model.unused)))  # noqa: E731
        kept = others()
        jaxkan.update_grids(model, X, shift=shift)
        assert all((old == new).all() for old, new in zip(kept, others(), strict=True))
        assert_on(model.parts["a"].knots[...], 2 * np.vstack([X, X + shift]))
        np.testing.assert_allclose(model(X, shift=shift), before, atol=0.01 * before.std())
    first, second = model.parts["b"].layers
    assert_on(first.knots[...], X)
    assert (second.knots[:, 0] < first(X).min(0)).all() and (second.knots[:, -1] > first(X).max(0)).all()
    assert type(model.parts["a"]) is Doubling


def test_each_scanned_layer_gets_knots_of_its_own():
    layers = stack(3)
    run = nnx.scan(
        lambda layer, x: (3 * x + 0.1 * layer(x), x), in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0)
    )
    before, inputs = run(layers, X)
    jaxkan.update_grids(layers, X, forward=run)
    for knots, values in zip(layers.knots[...], inputs, strict=True):
        assert_on(knots, values)
    np.testing.assert_allclose(run(layers, X)[0], before, rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_ensemble_that_is_mapped_over_rows_too_and_differentiated(axis):
    layers, x = stack(2, axis), np.stack([X, -5 * X])
    slopes = nnx.vmap(lambda layer, rows: jax.vmap(jax.jacfwd(layer))(rows), in_axes=(axis, 0))
    before = slopes(layers, x)
    jaxkan.update_grids(layers, x, forward=slopes)
    for knots, values in zip(np.moveaxis(layers.knots[...], axis, 0), x, strict=True):
        assert_on(knots, values)
    np.testing.assert_allclose(slopes(layers, x), before, atol=1e-3)


def test_members_that_share_their_knots_get_knots_for_all():
    layers, x = jaxkan.KANLayer(3, 3, rngs=nnx.Rngs(0)), np.stack([X, 2 * X])
    layers.weight, layers.bias = (
        nnx.Param(jnp.stack([p[...], -p[...]])) for p in (layers.weight, layers.bias)
    )
    run = nnx.vmap(lambda layer, rows: layer(rows), in_axes=(nnx.StateAxes({nnx.Param: 0, ...: None}), 0))
    before = run(layers, x)
    jaxkan.update_grids(layers, x, forward=run)
    assert_on(layers.knots[...], np.vstack(x))
    np.testing.assert_allclose(run(layers, x), before, atol=1e-4)


def test_the_optimiser_and_the_compiled_step_carry_on():
    model, traces = jaxkan.KANLayer(3, 1, grid=8, rngs=nnx.Rngs(0)), []
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X) - np.sin(2 * X[:, :1])) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    before = [step(model, optimizer) for _ in range(100)][-1]
    jaxkan.update_grids(model, X)
    assert [step(model, optimizer) for _ in range(200)][-1] < 0.02 * before and len(traces) == 1


def test_an_input_that_hardly_varies_keeps_room():
    layer = jaxkan.KANLayer(3, 1, rngs=nnx.Rngs(0))
    jaxkan.update_grids(layer, X * [1, 1e-4, 0])
    assert (np.ptp(layer.knots[...], axis=1) > 1).all()
    jaxkan.update_grids(layer, X * 1e-3)
    assert_on(1e3 * layer.knots[...], X)


def test_without_a_refit_a_new_model_starts_at_unit_size_on_large_inputs():
    # An input of this size is also one that JAX would copy on another thread, were it given to a callback.
    model, x = jaxkan.KAN([3, 4, 4, 1], rngs=nnx.Rngs(0)), 1000 * np.tile(X, (60, 1))
    jaxkan.update_grids(model, x, refit=False)
    assert 0.01 < abs(model(x)).max() < 10 and not jaxkan.outside_grid(model, x).any()


def test_a_call_that_cannot_work_says_why_and_changes_nothing():
    layer = jaxkan.KANLayer(3, 1, rngs=nnx.Rngs(0))
    for call, message in {
        (lambda: jaxkan.update_grids(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), X)): "holds no",
        (lambda: jaxkan.update_grids(layer, X, forward=lambda _, x: layer(x))): "reached no",
        (lambda: jaxkan.update_grids(layer, X * np.nan)): "not finite",
        (lambda: nnx.jit(jaxkan.update_grids, static_argnames="forward")(layer, X)): "outside jit",
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert layer.knots[0, 0] == -1
