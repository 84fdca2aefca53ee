"""Training a classifier on a stream of random states."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

import jaxkan
from witness.learning._classifier import Classifier
from witness.learning._scores import draw
from witness.quantum._pauli import FAMILIES, OBSERVABLES, check_family, columns
from witness.quantum._states import sample


class Recipe(NamedTuple):
    hidden: tuple[Any, ...]
    grid: int
    degree: int
    steps: int
    learning_rate: float


WIDE = Recipe((48, 24), 3, 3, 60_000, 0.06)
# With all 15 values the label is the sign of a quartic, which two layers of parabolas can form exactly.
QUARTIC = Recipe((144, 64), 1, 2, 400_000, 0.03)
# Small enough to be written out as a formula.
NARROW = Recipe((6, 3), 5, 3, 40_000, 0.06)


@functools.cache
def stream(observables: tuple[str, ...], family: str, noise: float, rows: int) -> Callable[..., Any]:
    """A function of a key, and of a mask on the values, for `jaxkan.fit`. Cached to compile once."""

    def batch(key: jax.Array, mask: Any = 1) -> tuple[jax.Array, jax.Array]:
        states = sample(key, rows, family, noise)
        return states.values(observables) * mask, states.entangled

    return batch


def default_batch() -> int:
    return 512 if jax.default_backend() == "cpu" else 8192


def local_mesh() -> Any:
    """All of this host's devices, or None if it has one."""
    devices = jax.local_devices()
    return jax.sharding.Mesh(np.array(devices), ("devices",)) if len(devices) > 1 else None


def train(
    observables: str | Iterable[str] | None = None,
    *,
    family: str = "general",
    noise: float = 0.0,
    widths: Sequence[Any] | None = None,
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
        noise: The standard deviation of Gaussian noise on the inputs.
        widths: As in `jaxkan.KAN`, from the number of observables to 1.
        small: Without `widths`, take a network that is small enough for a formula.
        grid, degree: As in `jaxkan.KAN`.
        steps, batch_size, checkpoint, seed, progress: As in `jaxkan.fit`.

    Returns:
        A `Classifier`, whose `.model` maps raw values to a logit that is positive for entangled.
    """
    check_family(family)
    chosen = columns(FAMILIES[family] if observables is None else observables)
    names = tuple(OBSERVABLES[index] for index in chosen)
    if not set(names) & set(FAMILIES[family]):
        raise ValueError(
            f"{', '.join(names)} is 0 in the {family} family: choose from {' '.join(FAMILIES[family])}."
        )
    if small:
        recipe = NARROW._replace(hidden=(4,)) if len(names) < 7 else NARROW
    else:
        recipe = QUARTIC if len(names) == len(FAMILIES[family]) == len(OBSERVABLES) and not widths else WIDE
    widths = list(widths or (len(names), *recipe.hidden, 1))
    if widths[0] != len(names) or widths[-1] != 1:
        raise ValueError(
            f"widths run from {widths[0]} to {widths[-1]}, but must run from {len(names)}, the number of "
            f"observables, to 1, as in {len(names)},48,24,1."
        )
    values, labels = draw(jax.random.key(seed), 20_000, family, noise)
    result = jaxkan.fit(
        jaxkan.KAN(widths, grid or recipe.grid, degree or recipe.degree, rngs=nnx.Rngs(seed)),
        stream(names, family, noise, batch_size or default_batch()),
        loss="binary",
        steps=steps or recipe.steps,
        learning_rate=recipe.learning_rate,
        validation=(values[:, chosen], labels),
        mesh=local_mesh(),
        checkpoint=checkpoint,
        seed=seed,
        progress=progress,
    )
    return Classifier(result.model, names, family, noise)
