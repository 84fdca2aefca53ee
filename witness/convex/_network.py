"""A convex KAN that tells a family from the separable states, and its hidden nodes snapped to branches."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.optimize import nnls

import jaxkan
from witness.convex._formula import Terms
from witness.quantum._products import letters, random_pure

NODES = 16
_ROWS, _STEPS, _BATCH = 16_384, 1200, 256
# The weight of a false alarm in the loss. A witness may raise none, whereas it may miss states.
_FALSE_ALARM = 8


def _loss(logits: jax.Array, entangled: jax.Array) -> jax.Array:
    """The logistic loss, flattened for missed states, many of which no witness on these values can reach."""
    missed, false_alarm = jax.nn.softplus(-logits), jax.nn.softplus(logits)
    return jnp.where(entangled > 0, jnp.log1p(missed), _FALSE_ALARM * false_alarm)


def train_convex(terms: Terms, values: np.ndarray, rng: np.random.Generator) -> jaxkan.KAN:
    """A KAN that is high on these values and low on separable states. Its inputs are `terms.forms`.

    Since it is convex, pure product states are the only separable ones that it has to see.
    """
    (first, second), (a, b) = letters(terms.observables), random_pure(rng, 2, _ROWS)
    rows = np.concatenate([a[:, first] * b[:, second], rng.choice(values, _ROWS)])
    seed = int(rng.integers(2**31))
    return jaxkan.fit(
        jaxkan.KAN([len(terms.forms), NODES, 1], grid=4, degree=2, curvature="convex", rngs=nnx.Rngs(seed)),
        rows @ terms.forms.T,
        np.repeat([[0.0], [1.0]], _ROWS, axis=0),
        loss=_loss,
        steps=_STEPS,
        batch_size=_BATCH,
        seed=seed,
        progress=False,
    ).model


def snap(model: jaxkan.KAN, terms: Terms, values: np.ndarray) -> np.ndarray:
    """A branch's weights for each hidden node: (NODES, terms.size).

    Each edge becomes l u + a |u| + q u^2 with a, q >= 0. A node's squares, whose sum is Q, then go under one
    root, as 2 sqrt(Q0 Q). That has the same slope as Q at Q = Q0, the mean over the tenth of the states on
    which the node is highest.
    """
    forms, branches = values[:2048] @ terms.forms.T, []
    for node in range(NODES):
        fits, level = [], np.zeros(len(forms))
        for index, column in enumerate(forms.T):
            edge = jaxkan.to_bspline(model, (0, index, node))
            u = np.linspace(edge.t[0], edge.t[-1], 33)
            shapes, curve = np.column_stack([u, -u, abs(u), u**2]), edge(u)
            fits.append(nnls(shapes - shapes.mean(0), curve - curve.mean())[0])
            level += np.interp(column, u, curve)
        rising, falling, absolute, squared = np.transpose(fits)
        typical = (forms[level >= np.quantile(level, 0.9)] ** 2 @ squared).mean()
        branches.append([*(rising - falling) @ terms.forms, *absolute, *2 * np.sqrt(typical * squared)])
    return np.array(branches)
