"""Training a classifier on a stream of random states."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

import jaxkan
from witness.learning._classifier import Classifier
from witness.learning._families import MOST_STATES, StatesLike, read_family
from witness.quantum._pauli import OBSERVABLES, check_family, columns
from witness.quantum._states import sample

Batch = tuple[jax.Array, jax.Array]  # Values and labels.
Width = int | tuple[int, int | Sequence[int]]  # As in `jaxkan.KAN`.


class Recipe(NamedTuple):
    """A default network, and how long and how fast it is trained."""

    hidden: tuple[int, ...]
    grid: int
    degree: int
    steps: int
    learning_rate: float


WIDE = Recipe((48, 24), 3, 3, 60_000, 0.06)
# With all 15 values the label is the sign of a quartic, which two layers of parabolas can form exactly.
QUARTIC = Recipe((144, 64), 1, 2, 400_000, 0.03)
# Small enough to be written out as a formula.
NARROW = Recipe((6, 3), 5, 3, 40_000, 0.06)
# The user's states are finite, and more passes than this only learn them by heart.
_OWN_EPOCHS, _FEWEST_STEPS = 200, 2000


@functools.cache
def stream(observables: tuple[str, ...], family: str, noise: float, rows: int) -> Callable[..., Batch]:
    """A function of a key, and of a mask on the values, for `jaxkan.fit`. Cached to compile once."""

    def batch(key: jax.Array, mask: jax.Array | int = 1) -> Batch:
        states = sample(key, rows, family, noise)
        return states.values(observables) * mask, states.entangled

    return batch


def _resampled(rows: int, noise: float, values: jax.Array, entangled: jax.Array, key: jax.Array) -> Batch:
    """A batch of the user's states, with new noise each time."""
    choice_key, noise_key = jax.random.split(key)
    chosen = jax.random.randint(choice_key, (rows,), 0, len(values))
    batch = jax.numpy.take(values, chosen, axis=0)
    return batch + noise * jax.random.normal(noise_key, batch.shape), jax.numpy.take(entangled, chosen)


def _default_device() -> jax.Device:
    """Where new arrays go. Unlike `jax.default_backend`, this follows `jax.default_device`."""
    return jax.device_put(np.zeros(())).device


def default_batch() -> int:
    """The states in a step. It asks for the default device, so call it outside traced functions."""
    return 512 if _default_device().platform == "cpu" else 8192


def local_mesh() -> jax.sharding.Mesh | None:
    """All of this host's devices of the default device's kind, or None if it has one."""
    devices = jax.local_devices(backend=_default_device().platform)
    return jax.sharding.Mesh(np.array(devices), ("devices",)) if len(devices) > 1 else None


def train(
    observables: str | Iterable[str] | None = None,
    *,
    family: str = "general",
    states: StatesLike | None = None,
    noise: float = 0.0,
    widths: Sequence[Width] | None = None,
    small: bool = False,
    grid: int | None = None,
    degree: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Classifier:
    """Train a KAN on states that are drawn as it goes, on all local devices.

    Args:
        observables: The inputs, in order. The default is all that vary in the family.
        family: As in `sample`.
        states: Your own states in place of a family, as in `derive`. Training takes 70% of them, and the
            model that does best on another 10% is returned.
        noise: The standard deviation of Gaussian noise on the inputs.
        widths: As in `jaxkan.KAN`, from the number of observables to 1.
        small: Without `widths`, take a network that is small enough for a formula.
        grid, degree: As in `jaxkan.KAN`.
        steps, batch_size, checkpoint, seed, progress: As in `jaxkan.fit`.

    Returns:
        A `Classifier`, whose `.model` maps raw values to a logit that is positive for entangled.
    """
    check_family(family)
    if states is not None and family != "general":
        raise ValueError(f"family is {family!r}, but states is given too: pass one of them.")
    if not 0 <= noise < math.inf:
        raise ValueError(
            f"noise is {noise}, but it is a standard deviation: pass a finite number, 0 or more."
        )
    source, key = read_family(family if states is None else states, seed), jax.random.key(seed)
    family, own = source.name, None if source.own is None else source.draw("training", key, MOST_STATES)
    if own is not None and own.entangled.all() == own.entangled.any():
        raise ValueError(
            f"All of the training states are {'entangled' if own.entangled.any() else 'separable'}, but a "
            "classifier needs both kinds. `witness derive` needs only entangled ones."
        )
    chosen = columns(source.varying if observables is None else observables)
    names = tuple(OBSERVABLES[index] for index in chosen)
    if not set(names) & set(source.varying):
        raise ValueError(
            f"{', '.join(names)} is 0 in the {family} family: choose from {' '.join(source.varying)}."
        )
    if small:
        recipe = NARROW._replace(hidden=(4,)) if len(names) < 7 else NARROW
    else:
        recipe = QUARTIC if len(names) == len(source.varying) == len(OBSERVABLES) and not widths else WIDE
    widths = list(widths or (len(names), *recipe.hidden, 1))
    if widths[0] != len(names) or widths[-1] != 1:
        raise ValueError(
            f"widths run from {widths[0]} to {widths[-1]}, but must run from {len(names)}, the number of "
            f"observables, to 1, as in {len(names)},48,24,1."
        )
    (values, labels), rows = source.draw("validation", key, 20_000, noise), batch_size or default_batch()
    if own is None:
        batches, length = stream(names, family, noise, rows), recipe.steps
    else:
        batches = jax.tree_util.Partial(
            functools.partial(_resampled, rows, noise), own.values[:, chosen], own.entangled
        )
        length = min(recipe.steps, max(_OWN_EPOCHS * len(own.values) // rows, _FEWEST_STEPS))
    result = jaxkan.fit(
        jaxkan.KAN(widths, grid or recipe.grid, degree or recipe.degree, rngs=nnx.Rngs(seed)),
        batches,
        loss="binary",
        steps=steps or length,
        learning_rate=recipe.learning_rate,
        validation=(values[:, chosen], labels),
        mesh=local_mesh(),
        checkpoint=checkpoint,
        seed=seed,
        progress=progress,
    )
    return Classifier(result.model, names, family, noise)
