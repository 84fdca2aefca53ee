"""The settings of one call of `fit`, checked."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxkan import _checks, _sharding
from jaxkan._problems.losses import find_loss
from jaxkan._solvers import FULL_BATCH
from jaxkan._solvers.solver import FullBatchSolver

OPTIMIZERS = "auto", *FULL_BATCH, "adam"


@dataclasses.dataclass
class Options:
    """See `fit`. None leaves a choice to the solver."""

    loss: Any = "mse"
    optimizer: Any = "auto"
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    grids: Sequence[int] | None = None
    update_grids: bool = True
    sparsity: float = 0.0
    smoothness: float | None = None
    restarts: int | None = None
    mesh: Mesh | None = None
    shard_parameters: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: float = 10.0
    progress: bool | None = None

    def __post_init__(self) -> None:
        self.loss = find_loss(self.loss)
        self.mesh = _sharding.flat_mesh(self.mesh)
        named = isinstance(self.optimizer, str)
        if not (self.optimizer in OPTIMIZERS if named else hasattr(self.optimizer, "update")):
            raise ValueError(
                f"optimizer must be one of {', '.join(OPTIMIZERS)} or an Optax transformation such as "
                f"optax.adam(1e-2), but is {self.optimizer!r}."
            )
        for name in ("epochs", "steps", "batch_size", "restarts"):
            if getattr(self, name) is not None:
                setattr(self, name, _checks.integer(name, getattr(self, name), 1, 1 << 40))
        for name in ("learning_rate", "sparsity", "smoothness", "checkpoint_every"):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, int | float | np.number) and 0 <= value < math.inf
            ):
                raise ValueError(f"{name} must be a finite number of 0 or more, but is {value!r}.")
        if self.epochs and self.steps:
            raise ValueError("epochs and steps both set the length of the run: pass one of them.")
        if self.grids is not None:
            if not np.ndim(self.grids) or not len(self.grids):
                raise ValueError(f"grids must list grid sizes, as in (3, 5, 10), but is {self.grids!r}.")
            self.grids = tuple(_checks.integer("A grid", size, 1, _checks.MAX_GRID) for size in self.grids)
        if self.learning_rate is not None and not named:
            raise ValueError("learning_rate is for the built-in Adam: give your optimizer its own rate.")
        if self.shard_parameters and self.mesh is None:
            raise ValueError("shard_parameters needs devices to shard over: pass mesh= too.")
        if self.full_batch and self.minibatch_options:
            raise ValueError(
                f"optimizer={self.optimizer!r} takes all rows at once on one device, so it has no "
                f"{self.minibatch_options[0]}: leave that out, or use 'adam'."
            )
        if self.full_batch and self.full_batch.second_order and self.loss.kind == "custom":
            raise ValueError(
                f"optimizer={self.optimizer!r} needs one of the named losses: use 'lbfgs' for your own."
            )

    @property
    def full_batch(self) -> type[FullBatchSolver] | None:
        """The full-batch solver that the user has named, if any."""
        return FULL_BATCH.get(self.optimizer) if isinstance(self.optimizer, str) else None

    @property
    def minibatch_options(self) -> list[str]:
        """The names of the given options that only Adam and other Optax optimisers take."""
        names = "mesh", "batch_size", "learning_rate"
        return [name for name in names if getattr(self, name) is not None]
