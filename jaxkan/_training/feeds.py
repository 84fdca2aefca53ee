"""Feeds: the batches of many steps, as one argument of the compiled training program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxkan import _sharding
from jaxkan._training.losses import Rows


class Slices(NamedTuple):
    """Batches as they are: (steps, rows, ...)."""

    x: Any
    y: Any
    weight: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        return Rows(self.x[step], self.y[step], self.weight[step])


class Lookups(NamedTuple):
    """Row numbers (steps, rows) into data that stays on an accelerator."""

    x: Any
    y: Any
    rows: Any
    weight: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        return Rows(self.x[self.rows[step]], self.y[self.rows[step]], self.weight[step])


class Draws(NamedTuple):
    """A function of a key, and the data of each step's key: (steps, 2)."""

    function: Any
    keys: Any

    def batch(self, step: jax.Array, mesh: Mesh | None, dtype: Any) -> Rows:
        x, y = self.function(jax.random.wrap_key_data(self.keys[step], impl="threefry2x32"))
        y = y.astype(dtype) if not jnp.issubdtype(y.dtype, jnp.integer) else y
        rows = Rows(
            x.reshape(len(x), -1), y[:, None] if y.ndim == 1 else y, jnp.full(len(x), 1 / len(x), dtype)
        )
        if mesh is None:
            return rows
        if spare := -len(x) % mesh.size:
            x, y = (jnp.pad(a, [(0, spare)] + [(0, 0)] * (a.ndim - 1), "wrap") for a in rows[:2])
            rows = Rows(x, y, jnp.pad(rows.weight, (0, spare)))
        return jax.lax.with_sharding_constraint(rows, NamedSharding(mesh, _sharding.SPLIT))
