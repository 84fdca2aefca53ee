"""Minibatch training as a `Problem`: when to check, when to move knots, and how batches reach the devices.

A "member" is one of several models that train side by side. A "feed" holds the batches of many steps. A
"check" is a pause between rounds, at which the weights come to the host.
"""

import dataclasses
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._model.network import Network
from jaxkan._problems.feeds import Draws, Feed, Plan, Source
from jaxkan._problems.penalties import Penalty, penalties
from jaxkan._problems.problem import Round
from jaxkan._surgery.grids import follow

# The least range of a hidden node's knots, which is that of a new layer. Adam's steps keep their size when
# the node's values shrink, and would throw those values far outside narrower knots.
_LEAST_RANGE = 2.0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The timing of a minibatch run. A stage is the part of the run that is spent on one grid.

    Only `capacity` depends on the number of devices, so a run can resume on a different number.
    """

    batch_size: int
    total: int | None  # steps, as far as they are known
    end: float  # the step to stop at; infinite where the data says when
    period: int  # steps between checks
    capacity: int  # steps in a feed
    stages: int  # the number of grids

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
        """Whether knots follow the hidden values at this check.

        They move often at the start of a stage, when the values change most. They rest for its last 30%,
        because a move changes the function a little and training needs time to recover.
        """
        check, beyond = divmod(since := step - self.stage_span(step)[0], self.period)
        # Checks 1 to 6, 8, 10, 12, 16, 20, 24 and so on: three in every doubling.
        odd_part = check // (check & -check) if check else 1
        early = since <= 0.7 * (self.total or math.inf) / self.stages
        return step > 0 and not beyond and odd_part in (1, 3, 5) and early


def _stacked(plan: Plan, trees: Sequence[_sharding.Tree]) -> _sharding.Tree:
    """Concatenate the members' trees along their leading axis.

    If the mesh splits the members, the last one is repeated until each device has equally many.
    """
    spare = -len(trees) % plan.mesh.size if plan.mesh is not None and plan.split_members else 0
    trees = [*trees, *[trees[-1]] * spare]
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def put_feed(plan: Plan, feeds: Sequence[Feed]) -> Feed:
    """Stack the members' feeds, and put the result on the devices."""
    feed = _stacked(plan, feeds)
    if plan.row_mesh is None or isinstance(feed, Draws):
        return _sharding.place(feed, plan.mesh, lambda _: _sharding.along(0 if plan.split_members else None))
    return jax.tree.map(lambda rows: _sharding.put_rows(rows, plan.mesh, axis=2), feed)


class _Loaded(NamedTuple):
    """A feed that has been sent to the devices."""

    first: int  # its first step
    feed: Feed | None
    steps: int


@dataclasses.dataclass
class Batches:
    """The `Problem` that `Descent` solves. It consumes its sources, one feed ahead, so it serves one run."""

    plan: Plan
    schedule: Schedule
    sources: Sequence[Source]  # one for each member
    points: Sequence[np.ndarray]  # each member's rows on which knots follow the hidden values
    units: Sequence[np.ndarray]
    validation: Iterable[Feed]
    sparsity: float
    dtype: np.dtype

    def __post_init__(self) -> None:
        self.unit = self.stack(self.units)
        self._ahead = _Loaded(-1, None, 0)
        self._placed: tuple[Sequence[Network], Network | None] = (), None

    def place(self, tree: _sharding.Tree) -> _sharding.Tree:
        return _sharding.place(tree, self.plan.mesh, self.plan.spec)

    def stack(self, trees: Sequence[_sharding.Tree]) -> _sharding.Tree:
        """Combine one host tree for each member into one tree on the devices, with a leading member axis."""
        own = [jax.tree.map(lambda array: array[None], cast(tree, self.dtype)) for tree in trees]
        return self.place(_stacked(self.plan, own))

    def put(self, networks: Sequence[Network]) -> Network:
        """`stack` for networks.

        If they are those that `take` last gave, their copy on the devices is reused.
        """
        known, placed = self._placed
        return placed if placed and all(map(operator.is_, known, networks)) else self.stack(networks)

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
        return network, penalties(host, inputs, self.sparsity, round_.smoothness).layers

    def load(self, step: int) -> int:
        """Send the feed that begins at `step` to the devices, if it is not there, and return its length."""
        if self._ahead.first != step:
            capacity, feed, count = self.schedule.capacity, None, 0
            if wanted := min(self.schedule.next_check(step) - step, capacity):
                feeds, counts = zip(*(one.feed(step, wanted, capacity) for one in self.sources), strict=True)
                feed, count = put_feed(self.plan, feeds), max(counts)
            self._ahead = _Loaded(step, feed, count)
        return self._ahead.steps

    def feeds(self, step: int, end: int) -> Iterator[tuple[Feed | None, int]]:
        """The feeds from `step` to the check at `end`, each with its number of steps."""
        while (count := self.load(step)) and step < end:
            yield self._ahead.feed, count
            step += count
