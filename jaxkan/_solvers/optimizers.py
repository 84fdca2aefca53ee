"""The built-in Adam (Kingma and Ba 2015), and users' Optax transformations. None stands for Adam."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkan._model.initial import SHALLOW
from jaxkan._programs import Traced

# Gradients shrink by orders of magnitude in a few thousand steps, which b2=0.999 would be slow to follow.
_ADAM = optax.scale_by_adam(b2=0.99)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_keys(moments: Any) -> Any:
    """Random keys, as in `optax.noisy_sgd`, as plain numbers, which the host can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, moments)


def init(optimizer: Traced | None, params: Any) -> Any:
    moments = (_ADAM if optimizer is None else optimizer.value).init(params)
    if isinstance(moments, optax.LookaheadState):
        raise ValueError("optax.lookahead needs a second set of weights, which fit does not keep.")
    return _without_keys(moments)


def update(optimizer: Traced | None, grad: Any, moments: Any, params: Any, rate: Any, **extras: Any) -> Any:
    """The built-in Adam's `rate` is an argument, so that no schedule compiles a program of its own."""
    if optimizer is None:
        updates, moments = _ADAM.update(grad, moments)
        # Adam moves every weight by about the rate, and a node adds up the moves of its n edges: to
        # sqrt(n) times as much if they are independent, and n times if they agree. Any power between
        # does about equally well on images, on Friedman's function and on ridge functions, at n of 40 to 200.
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


def _update_sizes(optimizer: Traced, params: Any, step: jax.Array) -> jax.Array:
    """The summed size of two updates on made-up gradients, from this step on."""

    def at_step(array: jax.Array) -> jax.Array:
        return step.astype(array.dtype) if array.ndim == 0 and array.dtype == jnp.int32 else array

    moments, size = jax.tree.map(at_step, init(optimizer, params)), jnp.zeros(())
    for value in (0.3, -0.1):
        grad = optax.tree.full_like(params, value)
        updates, moments = update(optimizer, grad, moments, params, 1, value=1.0, value_fn=optax.tree.norm)
        size += optax.tree.norm(updates)
    return size


def traced(optimizer: Any, params: Any) -> Traced:
    """An Optax transformation as a key to compiled programs."""

    def use(params: Any, grad: Any, moments: Any, value: Any) -> Any:
        plain, extras = Traced(optimizer), {"value": value, "value_fn": optax.tree.norm}
        return init(plain, params), update(plain, grad, moments, params, 1, **extras)

    moments = jax.eval_shape(lambda params: init(Traced(optimizer), params), params)
    return Traced.of(optimizer, use, params, params, moments, np.ones((), params[0][0].dtype))


def behaviour(optimizer: Traced, params: Any, total: int) -> list[float]:
    """Numbers that tell optimisers and schedules apart, on any machine and with any release of JAX."""
    run = jax.jit(lambda params, step: _update_sizes(optimizer, params, step))
    return [float(run(params, min(total * quarter // 4, 2**31 - 3))) for quarter in range(4)]


def rates(peak: float, steps: np.ndarray, total: int | None) -> np.ndarray:
    """A short warm-up, then a cosine to zero; or the inverse square root, when the end is unknown."""
    if total is None:
        return peak * np.minimum((steps + 1) / 20, 1) / np.sqrt(1 + steps / 100)
    warm = np.minimum((steps + 1) / min(1 + total / 50, 200), 1)
    # A loader can hold more rows than its length promised, and they are learnt at a low rate.
    return peak * np.where(steps < total, warm * np.cos(np.pi / 2 * steps / total) ** 2, 0.02)
