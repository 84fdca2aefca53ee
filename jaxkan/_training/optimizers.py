"""The built-in Adam, and users' Optax transformations as keys to compiled programs."""

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

# The peak rates for a new model, and for one that has a function to lose.
FRESH_RATE, TRAINED_RATE = 0.06, 0.01
_ADAM = optax.scale_by_adam(b2=0.99)


def _by_value(thing: Any, depth: int = 0) -> Any:
    """A key that is equal for two calls of `optax.adam(0.01)`. Anything but Optax's own goes by identity."""
    if isinstance(thing, int | float | str | None):
        return type(thing), thing
    if isinstance(thing, tuple | list) and depth < 20:
        return type(thing), *(_by_value(item, depth + 1) for item in thing)
    if (
        isinstance(thing, types.FunctionType)
        and thing.__globals__["__name__"].startswith("optax.")
        and depth < 20
    ):
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return thing.__code__, _by_value([cells, thing.__defaults__, thing.__kwdefaults__], depth + 1)
    return id(thing)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A transformation that compares by `key`. That of the built-in Adam is None."""

    transformation: Any = dataclasses.field(default=_ADAM, compare=False)
    key: Hashable = None

    @classmethod
    def of(cls, optimizer: Any) -> "Optimizer":
        return cls() if isinstance(optimizer, str) else cls(optimizer, _by_value(optimizer))

    def update(self, grad: Any, moments: Any, params: Any, rate: Any, **extras: Any) -> tuple[Any, Any]:
        """The built-in Adam's `rate` is an argument, so that no schedule compiles a program of its own."""
        transformation = optax.with_extra_args_support(self.transformation)
        updates, moments = transformation.update(grad, moments, params, grad=grad, **extras)
        if self.key is not None:
            return updates, moments
        # Adam moves every weight by about the rate, and a node adds up the moves of all its edges.
        return [
            optax.tree.scale(-rate * min(1, (6 / layer[0].shape[1]) ** 0.8), layer) for layer in updates
        ], moments


def rates(peak: float, steps: np.ndarray, total: int | None) -> np.ndarray:
    """A short warm-up, then a cosine to zero; or the inverse square root, when the end is unknown."""
    if total is None:
        return peak * np.minimum((steps + 1) / 20, 1) / np.sqrt(1 + steps / 100)
    return (
        peak * np.minimum((steps + 1) / min(1 + total / 50, 200), 1) * np.cos(np.pi / 2 * steps / total) ** 2
    )


def carry_moments(old: Any, like: Any) -> Any:
    """An optimiser's state in the shapes of `like`. A new coefficient takes the nearest old one's."""

    def resample(array: np.ndarray, target: Any) -> np.ndarray:
        for axis, (have, want) in enumerate(zip(array.shape, target.shape, strict=True)):
            if have != want:
                array = array.take(np.linspace(0, have - 1, want).round().astype(int), axis)
        return array

    return jax.tree.map(resample, old, like)


def behaviour(optimizer: Optimizer, params: Any, total: int) -> list[float]:
    """Numbers that tell optimisers and schedules apart: the sizes of updates on made-up gradients."""

    def probe(params: Any, step: jax.Array) -> jax.Array:
        def at_step(array: jax.Array) -> jax.Array:
            return step.astype(array.dtype) if array.ndim == 0 and array.dtype == jnp.int32 else array

        moments, size = jax.tree.map(at_step, optimizer.transformation.init(params)), jnp.zeros(())
        for value in (0.3, -0.1):
            grad = optax.tree.full_like(params, value)
            updates, moments = optimizer.update(grad, moments, params, 1, value=1.0, value_fn=optax.tree.norm)
            size += optax.tree.norm(updates)
        return size

    run = jax.jit(probe)
    return [float(run(params, min(total * quarter // 4, 2**31 - 3))) for quarter in range(4)]
