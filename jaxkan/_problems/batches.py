"""Data that comes in minibatches, for one member or several."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._model.network import Network
from jaxkan._problems.feeds import Draws, Plan
from jaxkan._problems.penalties import Penalty, penalties
from jaxkan._problems.problem import Round
from jaxkan._surgery.grids import follow

# Steps keep their size when a hidden node's values shrink, and would throw it far off a narrow grid.
_LEAST_RANGE = 2.0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Nothing here but `capacity` depends on the number of devices, so a run can resume on another."""

    batch_size: int
    total: int | None  # steps, as far as they are known
    end: float  # the step to stop at; infinite where the data says when
    period: int  # steps between checks
    capacity: int  # steps in a feed
    stages: int

    def stage(self, step: int) -> int:
        return 0 if self.total is None else min(((step + 1) * self.stages - 1) // self.total, self.stages - 1)

    def stage_span(self, step: int) -> tuple[int, float]:
        """The first step of this step's stage, and of the next."""
        stage, total = self.stage(step), self.total or 0
        last = stage + 1 == self.stages
        return stage * total // self.stages, self.end if last else (stage + 1) * total // self.stages

    def next_check(self, step: int) -> int:
        first, end = self.stage_span(step)
        return int(min(step + self.period - (step - first) % self.period, end))

    def moves_knots(self, step: int) -> bool:
        """Whether knots follow the hidden values at this check: often at first, and never late in a stage."""
        check, beyond = divmod(since := step - self.stage_span(step)[0], self.period)
        # Checks 1 to 6, 8, 10, 12, 16, 20, 24 and so on: three in every doubling.
        odd_part = check // (check & -check) if check else 1
        early = since <= 0.7 * (self.total or math.inf) / self.stages
        return step > 0 and not beyond and odd_part in (1, 3, 5) and early


def _stacked(plan: Plan, trees: Sequence[Any]) -> Any:
    """Trees with a member axis, joined along it. The last is repeated until the devices divide them."""
    spare = -len(trees) % plan.mesh.size if plan.mesh is not None and plan.split_members else 0
    trees = [*trees, *[trees[-1]] * spare]
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def put_feed(plan: Plan, feeds: Sequence[Any]) -> Any:
    """The members' feeds as one, on the devices."""
    feed = _stacked(plan, feeds)
    if plan.row_mesh is None or isinstance(feed, Draws):
        return _sharding.place(feed, plan.mesh, lambda _: _sharding.along(0 if plan.split_members else None))
    return jax.tree.map(lambda rows: _sharding.put_rows(rows, plan.mesh, axis=2), feed)


@dataclasses.dataclass
class Batches:
    """A `Problem` for `Descent`. It reads its sources as it goes, one feed ahead, so it serves one run."""

    plan: Plan
    schedule: Schedule
    sources: Sequence[Any]  # each member's, with `feed(first, count, capacity)`
    points: Sequence[np.ndarray]  # each member's rows on which knots follow the hidden values
    units: Sequence[np.ndarray]
    validation: Iterable[Any]  # feeds
    sparsity: float
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.unit = self.stack(self.units)
        self._ahead: tuple[int, Any, int] = -1, None, 0
        self._placed: tuple[Sequence[Network], Any] = (), None

    def place(self, tree: Any) -> Any:
        return _sharding.place(tree, self.plan.mesh, self.plan.spec)

    def stack(self, trees: Sequence[Any]) -> Any:
        """One host tree for each member, as one tree on the devices."""
        own = [jax.tree.map(lambda array: array[None], cast(tree, self.dtype)) for tree in trees]
        return self.place(_stacked(self.plan, own))

    def put(self, networks: Sequence[Network]) -> Network:
        """`stack`, unless these are the very networks that `take` gave, which are still on the devices."""
        known, placed = self._placed
        return placed if known and all(map(operator.is_, known, networks)) else self.stack(networks)

    def take(self, stacked: Network) -> list[Network]:
        """Each member's network, copied to the host, since the next step overwrites it on the devices."""
        leaves, structure = jax.tree.flatten(_sharding.fetch(stacked))
        networks = [
            jax.tree.unflatten(structure, [a[n].copy() for a in leaves]) for n in range(len(self.sources))
        ]
        self._placed = networks, stacked
        return networks

    def renew(self, member: int, network: Network, round_: Round) -> tuple[Network, list[Penalty]]:
        inputs: list[np.ndarray] = []
        if self.sparsity or round_.move or round_.grid not in (None, network.layers[0].shape.grid):
            network, inputs = follow(
                to_host(network), self.points[member], round_.grid, round_.move, _LEAST_RANGE
            )
        host = to_host(network) if round_.smoothness else network
        return network, penalties(host, inputs, self.sparsity, round_.smoothness)[0]

    def load(self, step: int) -> int:
        """Have the feed that begins at `step` on the devices, and return its number of steps."""
        if self._ahead[0] != step:
            capacity, feed, count = self.schedule.capacity, None, 0
            if wanted := min(self.schedule.next_check(step) - step, capacity):
                feeds, counts = zip(*(one.feed(step, wanted, capacity) for one in self.sources), strict=True)
                feed, count = put_feed(self.plan, feeds), max(counts)
            self._ahead = step, feed, count
        return self._ahead[2]

    def feeds(self, step: int, end: int) -> Iterator[tuple[Any, int]]:
        """The feeds from `step` to the check at `end`, each with its number of steps."""
        while (count := self.load(step)) and step < end:
            yield self._ahead[1], count
            step += count
