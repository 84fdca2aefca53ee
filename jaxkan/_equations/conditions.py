"""What users hand to `solve`, and the checks on it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import Array
from jaxkan._model.network import Network

# Every point is evaluated after every round, which takes seconds at this many.
MAX_POINTS = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Condition:
    """An equation, a boundary condition or measurements: `residual(u, p)` is to equal `values` at `points`.

    Args:
        residual: A JAX function of `u` and one row `p` of `points`, which returns a number or a vector.
            `u` maps one point (in,) to (out,), in your units, and may be differentiated, or called at
            other points. If `solve` is given unknowns, their dict is a third argument.
        points: (n, in). Further columns, such as a boundary's normals, reach `p` too.
        values: One row for each point, or one value for all.
        weight: Multiplies the weight that `solve` gives the squared residuals: one number, or one a point.

    Example:
        >>> decay = Condition(lambda u, t: jax.jacfwd(u)(t)[0, 0] + u(t)[0], np.linspace(0, 5, 100))
        >>> start = Condition(lambda u, t: u(t), [0.0], [1.0])
    """

    residual: Callable[..., Any]
    points: ArrayLike
    values: ArrayLike = 0.0
    weight: ArrayLike = 1.0


class Unknowns(NamedTuple):
    """The names and shapes of the unknown constants, which training holds as one vector."""

    shapes: dict[str, tuple[int, ...]] | None  # None if residuals take no third argument
    guess: np.ndarray

    @classmethod
    def of(cls, unknowns: object) -> "Unknowns":
        if unknowns is None:
            return cls(None, np.zeros(0))
        if not isinstance(unknowns, Mapping):
            raise TypeError(
                f"unknowns must map names to guesses, as in {{'d': 1.0}}, but is {unknowns!r:.60}."
            )
        arrays = {name: _checks.numbers(f"unknowns[{name!r}]", value) for name, value in unknowns.items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"unknowns[{name!r}] must be a finite guess, but is {array}.")
        guess = np.concatenate([np.zeros(0), *(array.ravel() for array in arrays.values())])
        return cls({name: array.shape for name, array in arrays.items()}, guess)

    def named(self, vector: Array) -> dict[str, Array]:
        """The vector's entries under their names, in their shapes."""
        found, at = {}, 0
        for name, shape in (self.shapes or {}).items():
            found[name] = vector[at : (at := at + math.prod(shape))].reshape(shape)
        return found


class Checked(NamedTuple):
    """A `Condition` after its checks, with arrays of fixed shapes. Its residual has k components."""

    number: int  # in the user's list
    residual: Callable[[Callable[[Array], Array], Array, Array], Array]  # (u, p, unknowns' vector) to (k,)
    points: np.ndarray  # (n, columns)
    values: np.ndarray  # (n, k)
    weight: np.ndarray  # (n,)

    @property
    def name(self) -> str:
        return f"conditions[{self.number}]"


def is_small(condition: Checked, conditions: Sequence[Checked]) -> bool:
    """Whether it has under half the points of the largest, as boundary and initial conditions do."""
    return 2 * len(condition.points) < max(len(other.points) for other in conditions)


def _residual(name: str, condition: Condition, inputs: int, unknowns: Unknowns) -> Callable[..., Array]:
    """The user's residual as a function of u, a point and the unknowns' vector, which returns a vector."""

    def residual(at_point: Callable[[Array], Array], p: Array, constants: Array) -> Array:
        def u(point: Array) -> Array:
            point = jnp.atleast_1d(jnp.asarray(point, jnp.float64))
            _checks.feature_count(point.shape, inputs, f"The point that {name} passes to u")
            return at_point(point) if point.ndim == 1 else jax.vmap(u)(point)

        more = () if unknowns.shapes is None else (unknowns.named(constants),)
        result = condition.residual(u, p, *more)
        for shape in map(jnp.shape, jax.tree.leaves(result)):
            if sum(size > 1 for size in shape) > 1:
                raise ValueError(
                    f"The residual of {name} must be a number or a vector, but has shape {shape}. "
                    "A derivative of u has an axis for the inputs: index it, as in jax.jacfwd(u)(p)[:, 0]. "
                    "If a matrix is meant, return its .ravel()."
                )
        parts = [jnp.ravel(part) for part in jax.tree.leaves(result)]
        if not sum(map(len, parts)) or not all(jnp.issubdtype(part.dtype, jnp.floating) for part in parts):
            raise TypeError(
                f"The residual of {name} must return real numbers, but returns {result!r:.80}: return the "
                "difference of the equation's sides, and a complex one as two components."
            )
        return jnp.concatenate(parts).astype(jnp.float64)

    return residual


def _points(name: str, points: ArrayLike, inputs: int, names: Sequence[str] | None) -> np.ndarray:
    """The points as rows, with the model's named columns first."""
    array, found = _checks.numbers(name, points), _checks.column_names(points)
    if names and found and not _checks.are_numbered(found):
        if missing := [label for label in names if label not in found]:
            raise ValueError(f"{name} lacks the columns {missing}, and has {list(found)}: rename them.")
        array = array[:, [*map(found.index, names), *(n for n, c in enumerate(found) if c not in names)]]
    if array.ndim < 2:
        array = array.reshape((-1, 1) if inputs == 1 else (1, -1))
    if array.ndim > 2:
        _checks.feature_count(array.shape, inputs, name)
        array = array.reshape(-1, inputs)
    if not array.size or len(array) > MAX_POINTS:
        raise ValueError(
            f"{name} has shape {array.shape}: pass 1 to {MAX_POINTS:,} rows of {inputs} numbers."
        )
    return _checks.finite(name, array, np.float64)


def _values(name: str, values: ArrayLike, count: int, components: int) -> np.ndarray:
    """The values as (count, components), from one number, one row for all, or one row a point."""
    array = _checks.numbers(name, 0.0 if values is None else values)
    if array.size not in (1, count * components) and array.shape != (components,):
        array = array.ravel()[:0]
    if array.size in (1, components):
        array = np.broadcast_to(array.reshape(1, -1), (count, components))
    elif not array.size or count not in (len(array), math.prod(array.shape[:-1]), array.size):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but there are {count:,} points and the residual returns "
            f"{components} number{'s' * (components > 1)}: pass shape ({count}, {components})."
        )
    return _checks.finite(name, array.reshape(count, components), np.float64)


def _weight(name: str, weight: ArrayLike, count: int) -> np.ndarray:
    array = _checks.numbers(name, weight)
    if array.shape not in ((), (count,)) or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(
            f"{name} must be a number of 0 or more, or one for each of the {count:,} points, "
            f"but is {weight!r:.60}."
        )
    return np.broadcast_to(array.astype(np.float64), count)


def input_names(network: Network, conditions: Sequence[Condition]) -> tuple[str, ...] | None:
    """The model's names for its inputs; else those of the first DataFrame, by which the others are read."""
    labels = (_checks.column_names(condition.points) for condition in conditions)
    named = (names[: network.in_features] for names in labels if names and not _checks.are_numbered(names))
    return network.feature_names or next((n for n in named if len(set(n)) == network.in_features), None)


def listed(conditions: Sequence[Condition] | Condition) -> list[Condition]:
    found: list[Any] = list(conditions) if isinstance(conditions, list | tuple) else [conditions]
    if not found or not all(isinstance(one, Condition) and callable(one.residual) for one in found):
        raise TypeError(
            f"conditions must be a list of jaxkan.Condition(residual, points), but is {conditions!r:.80}."
        )
    return found


def check(network: Network, conditions: Sequence[Condition], unknowns: Unknowns) -> list[Checked]:
    """Check the conditions, and trace each residual for its size. Points of weight 0 are dropped."""
    checked, inputs = [], network.in_features
    for index, condition in enumerate(conditions):
        name = f"conditions[{index}]"
        points = _points(f"{name}.points", condition.points, inputs, network.feature_names)
        residual = _residual(name, condition, inputs, unknowns)

        def on_stand_in(p: Array, constants: Array, residual: Callable[..., Array] = residual) -> Array:
            return residual(lambda point: jnp.full(network.out_features, point.sum()), p, constants)

        try:
            (components,) = jax.eval_shape(on_stand_in, points[0], unknowns.guess).shape
        except Exception as error:
            arguments = "u, p" if unknowns.shapes is None else "u, p, unknowns"
            error.add_note(f"JAX traced {name} as residual({arguments}), with p of shape {points[0].shape}.")
            raise
        values = _values(f"{name}.values", condition.values, len(points), components)
        weight = _weight(f"{name}.weight", condition.weight, len(points))
        if weight.any():
            checked.append(
                Checked(index, residual, *(array[weight > 0] for array in (points, values, weight)))
            )
    if not checked:
        raise ValueError("Every condition has a weight of 0: give one a positive weight.")
    return checked
