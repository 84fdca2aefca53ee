"""The built-in Adam (Kingma and Ba 2015), and users' Optax transformations. `optimizer=None` is the first."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkan._arrays import Array
from jaxkan._model.initial import SHALLOW
from jaxkan._model.network import Params
from jaxkan._programs import Traced

# Gradients shrink by orders of magnitude in a few thousand steps, which b2=0.999 would be slow to follow.
_ADAM = optax.scale_by_adam(b2=0.99)


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_keys(moments: optax.OptState) -> optax.OptState:
    """The state with any random keys, as in `optax.noisy_sgd`, as plain numbers that NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, moments)


def init(optimizer: Traced | None, params: Params) -> optax.OptState:
    """The optimiser's initial state."""
    moments = (_ADAM if optimizer is None else optimizer.value).init(params)
    if isinstance(moments, optax.LookaheadState):
        raise ValueError("optax.lookahead needs a second set of weights, which fit does not keep.")
    return _without_keys(moments)


def update(
    optimizer: Traced | None,
    grad: Params,
    moments: optax.OptState,
    params: Params,
    rate: Array,
    **extras: Any,
) -> tuple[optax.Updates, optax.OptState]:
    """One step: the updates to the parameters, and the new state.

    Only the built-in Adam uses `rate`. It is a traced argument, so that every schedule shares one program.
    """
    if optimizer is None:
        updates, moments = _ADAM.update(grad, moments)
        # Adam moves every weight by about the rate, and a node adds up the moves of its n edges. That sum
        # grows as sqrt(n) if the moves are independent, and as n if they agree. So a layer's rate falls as a
        # power of n between those, here 0.8. Any such power does about equally well on images, on Friedman's
        # function and on ridge functions, for n from 40 to 200.
        shares = [min(1, (6 / weight.shape[1]) ** 0.8) for weight, _, _ in updates]
        # The moves of a deep network's inner layers add up too, and the layers after each magnify it.
        if (depth := len(shares)) > SHALLOW:
            shares[1:-1] = [share * (2 / depth) ** 2 for share in shares[1:-1]]
        return [optax.tree.scale(-rate * share, u) for share, u in zip(shares, updates, strict=True)], moments
    moments = jax.tree.map(
        lambda leaf, like: jax.random.wrap_key_data(leaf, dtype=like.dtype) if _is_key(like) else leaf,
        moments,
        jax.eval_shape(lambda params: optimizer.value.init(params), params),
    )
    transformation = optax.with_extra_args_support(optimizer.value)
    updates, moments = transformation.update(grad, moments, params, grad=grad, **extras)
    return updates, _without_keys(moments)


def _update_sizes(optimizer: Traced, params: Params, step: jax.Array) -> jax.Array:
    """The summed size of two updates on made-up gradients, from this step on."""

    def at_step(array: jax.Array) -> jax.Array:
        return step.astype(array.dtype) if array.ndim == 0 and array.dtype == jnp.int32 else array

    moments, size = jax.tree.map(at_step, init(optimizer, params)), jnp.zeros(())
    for value in (0.3, -0.1):
        grad = optax.tree.full_like(params, value)
        updates, moments = update(optimizer, grad, moments, params, 1, value=1.0, value_fn=optax.tree.norm)
        size += optax.tree.norm(updates)
    return size


def traced(optimizer: optax.GradientTransformation, params: Params) -> Traced:
    """Wrap a user's Optax transformation as a static argument, keyed on what its two functions trace to."""

    def use(params: Params, grad: Params, moments: optax.OptState, value: Array) -> Any:
        plain, extras = Traced(optimizer), {"value": value, "value_fn": optax.tree.norm}
        return init(plain, params), update(plain, grad, moments, params, 1, **extras)

    moments = jax.eval_shape(lambda params: init(Traced(optimizer), params), params)
    return Traced.of(optimizer, use, params, params, moments, np.ones((), params[0][0].dtype))


def behaviour(optimizer: Traced, params: Params, total: int) -> list[float]:
    """A fingerprint of an optimiser, for checkpoints: the size of its updates at four points of a run.

    Unlike the key of `traced`, it is the same on any machine and with any release of JAX.
    """
    run = jax.jit(lambda params, step: _update_sizes(optimizer, params, step))
    return [float(run(params, min(total * quarter // 4, 2**31 - 3))) for quarter in range(4)]


def rates(peak: float, steps: np.ndarray, total: int | None) -> np.ndarray:
    """The learning rate at these steps: a linear warm-up, then a cosine decay to 0 at step `total`.

    The decay is that of Loshchilov and Hutter (2017), and the warm-up takes 2% of the run or 200 steps,
    whichever is less. If `total` is unknown, the rate falls as 1 / sqrt(step) instead.
    """
    if total is None:
        return peak * np.minimum((steps + 1) / 20, 1) / np.sqrt(1 + steps / 100)
    warm = np.minimum((steps + 1) / min(1 + total / 50, 200), 1)
    # A loader can hold more rows than its length promised, and they are learnt at a low rate.
    return peak * np.where(steps < total, warm * np.cos(np.pi / 2 * steps / total) ** 2, 0.02)
