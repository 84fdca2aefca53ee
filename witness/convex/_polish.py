"""Tuning the weights of many candidate branches at once, each against its own threshold.

A branch's threshold is its maximum over the pure product states. Here that is only estimated, by see-saw
ascent from a few of them, the probes. A see-saw step replaces the branch by its tangent, which is bilinear in
the two Bloch vectors, and then takes the best vector for each qubit in turn. No proof rests on this file, so
its constants affect only how much a formula detects.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from witness.convex._formula import Terms
from witness.quantum._products import letters

_Array = jax.Array | np.ndarray

BATCH = 1024
# Terms are pruned between phases. Each phase is one compiled run of Adam, from this peak learning rate.
_PHASES, _STEPS, _RATE = 10, 24, 0.05
# The share of the phases over which a candidate is pruned to its number of terms.
_PRUNING = 0.6
# The probes of each branch while it is tuned, and the steps after which one starts afresh.
_PROBES, _LIFETIME = 32, 16
# The probes and the see-saw steps that estimate the threshold of a finished branch.
_FINAL_PROBES, _FINAL_STEPS = 96, 16
# The best branches touch the separable states in several places at once, and the gradient of a plain maximum
# would zigzag between them. So the gradient is that of a log-sum-exp over the probes, at this temperature.
_TEMPERATURE = 0.004
# The width of the sigmoid in `reward`: at first, at last, and when candidates are compared.
_WIDE, _NARROW, _SHARP = 0.05, 0.01, 0.004
# What a state's tolerance of white noise is worth, against its being detected. It decides between formulas
# that detect all of a family.
_ROBUSTNESS = 0.5
# Short memories, since a run has only a few hundred steps.
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95)


def reward(ratio: jax.Array, width: float | _Array) -> jax.Array:
    """A smooth count of a detected state, on which a formula is `ratio` times its threshold.

    It is sigmoid((ratio - 1) / width), plus a bonus for its tolerance of white noise, 1 - 1 / ratio.
    """
    return jax.nn.sigmoid((ratio - 1) / width) + _ROBUSTNESS * (1 - 1 / jnp.maximum(ratio, 1))


class _Probes(NamedTuple):
    """For each branch, product states as the two qubits' 1, x, y, z: (branches, 4, probes)."""

    first: jax.Array
    second: jax.Array


def _pure(vectors: _Array) -> jax.Array:
    """Vectors (..., 3, n) at length 1, with a 1 before them. One that is 0 points along (1, 1, 1)."""
    vectors = vectors + 1e-12
    unit = vectors / jnp.linalg.norm(vectors, axis=-2, keepdims=True)
    return jnp.concatenate([jnp.ones_like(unit[..., :1, :]), unit], -2)


def _values(terms: Terms, probes: _Probes) -> jax.Array:
    """(branches, observables, probes) the values a_i b_j of the product states."""
    first, second = letters(terms.observables)
    return probes.first[:, first] * probes.second[:, second]


def _evaluate(terms: Terms, weights: jax.Array, values: _Array) -> jax.Array:
    """`Terms.evaluate` in JAX, on values (observables, n) or (branches, observables, n)."""
    linear, absolute, squared = (weights[:, part] for part in terms.parts)
    forms = terms.forms.astype(values.dtype) @ values
    dot = functools.partial(jnp.einsum, "bf,bfn->bn" if values.ndim == 3 else "bf,fn->bn")
    return dot(linear, values) + dot(absolute, abs(forms)) + jnp.sqrt(dot(squared**2, forms**2) + 1e-12)


def _seesaw_step(terms: Terms, weights: jax.Array, probes: _Probes) -> _Probes:
    """Turn the first qubit's Bloch vector along the branch's gradient, then the second's."""
    slopes = jax.grad(lambda values: _evaluate(terms, weights, values).sum())(_values(terms, probes))
    (first, second), axes = letters(terms.observables), np.eye(4, dtype=weights.dtype)[1:]
    a = _pure(axes[:, first] @ (slopes * probes.second[:, second]))
    return _Probes(a, _pure(axes[:, second] @ (slopes * a[:, first])))


def _random_probes(noise: _Array, branches: int) -> _Probes:
    """The same random product states for each branch, from Gaussian noise (2, 3, probes)."""
    return _Probes(*jnp.repeat(_pure(noise)[:, None], branches, 1))


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _thresholds(terms: Terms, weights: jax.Array, noise: jax.Array) -> jax.Array:
    start = _random_probes(noise, len(weights))
    probes = jax.lax.fori_loop(0, _FINAL_STEPS, lambda _, old: _seesaw_step(terms, weights, old), start)
    return _evaluate(terms, weights, _values(terms, probes)).max(1)


def thresholds(terms: Terms, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An estimate from below of each branch's largest value on the separable states."""
    noise = rng.standard_normal((2, 3, _FINAL_PROBES), np.float32)
    return np.asarray(_thresholds(terms, weights.astype(np.float32), noise), float)


class _Step(NamedTuple):
    """What the steps of one phase read. Each field has the steps as its first axis.

    Attributes:
        values: (observables, BATCH) states of the family.
        others: (BATCH,) the ratio of the formula's other branches on them.
        width: That of `reward`.
        rate: The learning rate.
        noise: (2, 3, probes) Gaussian numbers for new probes.
        expired: (probes,) which probes are due to restart.
    """

    values: _Array
    others: _Array
    width: _Array
    rate: _Array
    noise: _Array
    expired: _Array


class _State(NamedTuple):
    weights: jax.Array
    moments: optax.OptState
    probes: _Probes


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _phase(terms: Terms, state: _State, used: jax.Array, steps: _Step) -> _State:
    """Steps of Adam that maximise each branch's log mean reward. Weights that are not `used` stay 0."""

    def loss(weights: jax.Array, probe_values: jax.Array, batch: _Step) -> tuple[jax.Array, jax.Array]:
        on_probes = _evaluate(terms, weights, probe_values)
        threshold = jax.lax.stop_gradient(on_probes.max(1, keepdims=True)) + 1e-9
        scale = _TEMPERATURE * threshold
        smooth = scale * jax.nn.logsumexp(on_probes / scale, 1, keepdims=True)
        # The divisor has the value of the maximum, and the gradient of its smooth form.
        ratio = _evaluate(terms, weights, batch.values) / (threshold + smooth - jax.lax.stop_gradient(smooth))
        rewards = reward(jnp.maximum(ratio, batch.others), batch.width)
        return -jnp.log(rewards.mean(1) + 1e-20).sum(), on_probes

    def step(state: _State, batch: _Step) -> tuple[_State, None]:
        weights = state.weights * used
        probes = _seesaw_step(terms, weights, state.probes)
        gradient, on_probes = jax.grad(loss, has_aux=True)(weights, _values(terms, probes), batch)
        updates, moments = _ADAM.update(gradient, state.moments)
        threshold = on_probes.max(1, keepdims=True)
        weights = (weights / (threshold + 1e-9) - batch.rate * updates) * used
        _, absolute, squared = terms.parts
        weights = weights.at[:, absolute].max(0).at[:, squared].set(abs(weights[:, squared]))
        # All probes but the highest restart in turn, so that a new local maximum is found.
        restarts, fresh = (
            (batch.expired & (on_probes < threshold))[:, None],
            _random_probes(batch.noise, len(weights)),
        )
        probes = jax.tree.map(functools.partial(jnp.where, restarts), fresh, probes)
        return _State(weights, moments, probes), None

    return jax.lax.scan(step, state, steps)[0]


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
    start = np.ones((2, len(weights), 4, _PROBES), np.float32)
    start[:, :, 1:] = rng.standard_normal((2, 1, 3, _PROBES))
    state = _State(weights, optax.ScaleByAdamState(np.int32(0), zeros, zeros), _Probes(*start))
    for phase, steps in enumerate(np.arange(_PHASES * _STEPS).reshape(_PHASES, _STEPS)):
        # The number of terms falls geometrically. Those of least weight times typical size go first.
        allowed = np.round(
            counts * (most_terms / np.maximum(counts, 1)) ** min(phase / (_PRUNING * _PHASES), 1)
        )
        ranks = np.argsort(np.argsort(np.where(used, -abs(np.asarray(state.weights)) * sizes, 1)))
        used = used & (ranks < allowed[:, None])
        rows, done = rng.integers(len(values), size=(_STEPS, BATCH)), steps / (_PHASES * _STEPS)
        schedule = _Step(
            values=values[rows].transpose(0, 2, 1),
            others=others[rows],
            width=(_WIDE * (_NARROW / _WIDE) ** done).astype(np.float32),
            # The rate warms up, and then decays.
            rate=(_RATE * np.minimum(steps / 8, (1 - done) ** 2)).astype(np.float32),
            noise=rng.standard_normal((_STEPS, 2, 3, _PROBES), np.float32),
            expired=(steps[:, None] + np.arange(_PROBES)) % _LIFETIME == 0,
        )
        state = _phase(terms, state, used, schedule)
    return np.asarray(state.weights, float)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def mean_rewards(terms: Terms, scaled: jax.Array, values: jax.Array, others: jax.Array) -> jax.Array:
    """For each branch of threshold 1, the mean reward of the states when it joins the other branches."""
    return reward(jnp.maximum(_evaluate(terms, scaled, values.T), others), _SHARP).mean(1)
