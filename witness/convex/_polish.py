"""Tuning the weights of many candidate branches at once, each against its own threshold.

The threshold here is only an estimate: the branch's largest value on a few pure product states that climb
it by the see-saw method. That replaces the branch by its tangent, which is bilinear in the two Bloch
vectors, and takes the best vector for each qubit in turn.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from witness.convex._formula import Terms
from witness.quantum._products import letters

BATCH = 1024
_PHASES, _STEPS, _RATE = 10, 24, 0.05
# The share of the phases over which a candidate is pruned to its number of terms.
_PRUNING = 0.6
_CLIMBERS, _LIFETIME = 32, 16
_FINAL_CLIMBERS, _FINAL_STEPS = 96, 16
# The best branches touch the separable states in several places at once. Product states within about this
# much of the highest all steer a step, which would otherwise zigzag between them.
_TIE = 0.004
# The width of the soft step at the threshold: at first, at last, and when candidates are compared.
_WIDE, _NARROW, _SHARP = 0.05, 0.01, 0.004
# What a state's tolerance of white noise is worth, against its being detected. It decides between formulas
# that detect all of a family.
_ROBUSTNESS = 0.5
# Short memories, since a run has only a few hundred steps.
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


def reward(ratio: jax.Array, width: float | jax.Array) -> jax.Array:
    """What a state is worth on which a formula is `ratio` times its threshold."""
    return jax.nn.sigmoid((ratio - 1) / width) + _ROBUSTNESS * (1 - 1 / jnp.maximum(ratio, 1))


class _Climbers(NamedTuple):
    """For each branch, product states as the two qubits' 1, x, y, z: (branches, 4, climbers)."""

    first: jax.Array
    second: jax.Array


def _pure(vectors: jax.Array) -> jax.Array:
    """Vectors (..., 3, n) at length 1, with a 1 before them. One that is 0 points along (1, 1, 1)."""
    vectors = vectors + 1e-12
    unit = vectors / jnp.linalg.norm(vectors, axis=-2, keepdims=True)
    return jnp.concatenate([jnp.ones_like(unit[..., :1, :]), unit], -2)


def _values(terms: Terms, climbers: _Climbers) -> jax.Array:
    first, second = letters(terms.observables)
    return climbers.first[:, first] * climbers.second[:, second]


def _heights(terms: Terms, weights: jax.Array, values: jax.Array) -> jax.Array:
    """`Terms.evaluate` in JAX, on values (observables, n) or (branches, observables, n)."""
    linear, absolute, squared = (weights[:, part] for part in terms.parts)
    forms = terms.forms.astype(values.dtype) @ values
    dot = functools.partial(jnp.einsum, "bf,bfn->bn" if values.ndim == 3 else "bf,fn->bn")
    return dot(linear, values) + dot(absolute, abs(forms)) + jnp.sqrt(dot(squared**2, forms**2) + 1e-12)


def _climb(terms: Terms, weights: jax.Array, climbers: _Climbers) -> _Climbers:
    slopes = jax.grad(lambda values: _heights(terms, weights, values).sum())(_values(terms, climbers))
    (first, second), axes = letters(terms.observables), np.eye(4, dtype=weights.dtype)[1:]
    a = _pure(axes[:, first] @ (slopes * climbers.second[:, second]))
    return _Climbers(a, _pure(axes[:, second] @ (slopes * a[:, first])))


def _scattered(noise: jax.Array, branches: int) -> _Climbers:
    """The same random product states for each branch, from Gaussian noise (2, 3, climbers)."""
    return _Climbers(*jnp.repeat(_pure(noise)[:, None], branches, 1))


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _thresholds(terms: Terms, weights: jax.Array, noise: jax.Array) -> jax.Array:
    start = _scattered(noise, len(weights))
    climbers = jax.lax.fori_loop(0, _FINAL_STEPS, lambda _, old: _climb(terms, weights, old), start)
    return _heights(terms, weights, _values(terms, climbers)).max(1)


def thresholds(terms: Terms, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An estimate from below of each branch's largest value on the separable states."""
    noise = rng.standard_normal((2, 3, _FINAL_CLIMBERS), np.float32)
    return np.asarray(_thresholds(terms, weights.astype(np.float32), noise), float)


class _State(NamedTuple):
    weights: jax.Array
    moments: optax.OptState
    climbers: _Climbers


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _phase(
    terms: Terms, state: _State, used: jax.Array, values: jax.Array, others: jax.Array, *schedule: jax.Array
) -> _State:
    """Steps of Adam on the logarithm of the mean reward, on batches (steps, observables, BATCH) of values.

    The `schedule` has, for each step, the soft step's width, the rate, noise for new climbers, and which
    climbers are old enough to be replaced.
    """

    def loss(weights: jax.Array, tops: jax.Array, *batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        (values, others, width), heights = batch, _heights(terms, weights, tops)
        top = jax.lax.stop_gradient(heights.max(1, keepdims=True)) + 1e-9
        smooth = _TIE * top * jax.nn.logsumexp(heights / (_TIE * top), 1, keepdims=True)
        ratio = _heights(terms, weights, values) / (top + smooth - jax.lax.stop_gradient(smooth))
        return -jnp.log(reward(jnp.maximum(ratio, others), width).mean(1) + 1e-20).sum(), heights

    def step(state: _State, inputs: tuple[jax.Array, ...]) -> tuple[_State, None]:
        (values, others, width, rate, noise, old), weights = inputs, state.weights * used
        climbers = _climb(terms, weights, state.climbers)
        gradient, heights = jax.grad(loss, has_aux=True)(
            weights, _values(terms, climbers), values, others, width
        )
        updates, moments = _ADAM.update(gradient, state.moments)
        top = heights.max(1, keepdims=True)
        weights = (weights / (top + 1e-9) - rate * updates) * used
        _, absolute, squared = terms.parts
        weights = weights.at[:, absolute].max(0).at[:, squared].set(abs(weights[:, squared]))
        # Climbers start afresh in turn, so that a peak which has newly risen is found.
        leaves, fresh = (old & (heights < top))[:, None], _scattered(noise, len(weights))
        climbers = jax.tree.map(functools.partial(jnp.where, leaves), fresh, climbers)
        return _State(weights, moments, climbers), None

    return jax.lax.scan(step, state, (values, others, *schedule))[0]


def polish(
    terms: Terms,
    weights: np.ndarray,
    most_terms: np.ndarray,
    values: np.ndarray,
    others: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Candidate branches, each pruned to its `most_terms` and tuned to add the most to the other branches.

    Args:
        terms: Of the branches.
        weights: (candidates, terms.size). Those that are 0 stay so.
        most_terms: (candidates,).
        values: (n, observables) of the family's states.
        others: (n,), the ratio of the other branches on them.
        rng: Of the batches and the product states.
    """
    weights = (weights / (abs(weights).max(1, keepdims=True) + 1e-9)).astype(np.float32)
    used, zeros = weights != 0, np.zeros_like(weights)
    counts, sizes = used.sum(1), (values[:BATCH] @ terms.rows.T).std(0) + abs(terms.rows @ values.mean(0))
    start = np.ones((2, len(weights), 4, _CLIMBERS), np.float32)
    start[:, :, 1:] = rng.standard_normal((2, 1, 3, _CLIMBERS))
    state = _State(weights, optax.ScaleByAdamState(np.int32(0), zeros, zeros), _Climbers(*start))
    for phase, steps in enumerate(np.arange(_PHASES * _STEPS).reshape(_PHASES, _STEPS)):
        allowed = np.round(
            counts * (most_terms / np.maximum(counts, 1)) ** min(phase / (_PRUNING * _PHASES), 1)
        )
        ranks = np.argsort(np.argsort(np.where(used, -abs(np.asarray(state.weights)) * sizes, 1)))
        used = used & (ranks < allowed[:, None])
        rows, done = rng.integers(len(values), size=(_STEPS, BATCH)), steps / (_PHASES * _STEPS)
        state = _phase(
            terms,
            state,
            used,
            values[rows].transpose(0, 2, 1),
            others[rows],
            np.float32(_WIDE * (_NARROW / _WIDE) ** done),
            np.float32(_RATE * np.minimum(steps / 8, (1 - done) ** 2)),
            rng.standard_normal((_STEPS, 2, 3, _CLIMBERS), np.float32),
            (steps[:, None] + np.arange(_CLIMBERS)) % _LIFETIME == 0,
        )
    return np.asarray(state.weights, float)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def mean_rewards(terms: Terms, scaled: jax.Array, values: jax.Array, others: jax.Array) -> jax.Array:
    """For each branch of threshold 1, the mean reward of the states when it joins the other branches."""
    return reward(jnp.maximum(_heights(terms, scaled, values.T), others), _SHARP).mean(1)
