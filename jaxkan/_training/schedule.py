"""The length of a minibatch run, its checks, and the feeds of all its members."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._model.network import Network
from jaxkan._training.feeds import Draws
from jaxkan._training.options import Options
from jaxkan._training.sources import Epochs, Sampler, Stream
from jaxkan._training.step import Plan
from jaxkan._training.tables import Table

Data = Table | Stream | Sampler

_FEED_BYTES = 8 << 20
_VALIDATION_BATCH = 2048
_DEFAULT_ROWS, _FEWEST_STEPS = 7_000_000, 2000


def _default_batch(rows: int) -> int:
    return 1 << min(max(round(math.log2(rows / 100)), 5), 10)


def _default_epochs(rows: int, steps: int) -> int:
    return max(min(100, max(_DEFAULT_ROWS // rows, 5)), -(-_FEWEST_STEPS // steps))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Nothing here but `capacity` depends on the number of devices, so a run can resume on another."""

    sources: Sequence[Any]  # one for each member
    batch_size: int
    total: int | None  # steps; None until a stream runs dry
    period: int  # steps between checks
    capacity: int  # steps in a feed
    stages: int

    def stage(self, step: int) -> int:
        return 0 if self.total is None else min(((step + 1) * self.stages - 1) // self.total, self.stages - 1)

    def stage_span(self, step: int) -> tuple[int, float]:
        """The first step of this step's stage, and of the next."""
        if self.total is None:
            return 0, math.inf
        stage = self.stage(step)
        return stage * self.total // self.stages, (stage + 1) * self.total // self.stages

    def next_check(self, step: int) -> int:
        first, end = self.stage_span(step)
        return int(min(step + self.period - (step - first) % self.period, end))

    def moves_knots(self, step: int) -> bool:
        """Whether knots follow the hidden values at this check: often at first, and never late in a stage."""
        first, end = self.stage_span(step)
        check = (step - first) // self.period
        odd_part = check // (check & -check) if check else 1
        return odd_part in (1, 3, 5) and step - first <= 0.7 * (end - first)

    def feeds(self, plan: Plan, step: int) -> Iterator[tuple[Any, int]]:
        """The feeds from `step` on, on the devices, each with its number of steps. None spans a check."""
        while self.total is None or step < self.total:
            wanted = min(self.next_check(step) - step, self.capacity)
            feeds, counts = zip(
                *(source.feed(step, wanted, self.capacity) for source in self.sources), strict=True
            )
            count = max(counts)
            if isinstance(self.sources[0], Stream):
                # A host whose stream has run dry goes on with empty batches until all have.
                count = int(_sharding.from_each_host(count, plan.row_mesh).max())
            if count:
                yield _put(plan, feeds), count
            if count < wanted:
                return
            step += count


def stack(trees: Sequence[Any]) -> Any:
    """Trees with a member axis, joined along it."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _put(plan: Plan, feeds: Sequence[Any]) -> Any:
    feed = stack(feeds)
    if plan.row_mesh is None or isinstance(feed, Draws):
        return _sharding.place(
            feed, plan.mesh, lambda _: _sharding.SPLIT if plan.split_members else _sharding.WHOLE
        )
    return jax.tree.map(lambda rows: _sharding.put_rows(rows, plan.mesh, axis=2), feed)


def _epochs(
    plan: Plan, tables: Sequence[Table], batch: int | None, seeds: Sequence[Any]
) -> tuple[list[Epochs], int, int]:
    """The tables' batches, the rows of an epoch on all hosts, and the batch size."""
    counts = _sharding.from_each_host(max(map(len, tables)), plan.row_mesh)
    rows = int(counts.sum())
    batch = min(batch or _default_batch(rows), rows)
    steps, most, pairs = -(-rows // batch), int(counts.max()), zip(tables, seeds, strict=True)
    return [Epochs(table, steps, most, seed, plan.row_mesh) for table, seed in pairs], rows, batch


def _capacity(network: Network, sources: Sequence[Any], most: int) -> int:
    row = (network.in_features + network.out_features + 1) * network.dtype.itemsize
    return min(max(_FEED_BYTES // (row * sources[0].width), 1), most)


def _open_streams(plan: Plan, streams: Sequence[Any], options: Options) -> tuple[int, int | None, int | None]:
    """The batch size on all hosts, the steps of an epoch, and the steps in all."""
    first = streams[0]
    sizes, rows = _sharding.from_each_host((first.first_rows, first.rows or 0), plan.row_mesh).T
    size = -(-options.batch_size // len(sizes)) if options.batch_size else int(sizes.max())
    if (options.epochs or 1) > 1 and not first.repeats:
        raise ValueError(
            "x is an iterator, which gives one epoch: pass a list or a loader, or leave out epochs."
        )
    epoch = -(-int(rows.max()) // size) if rows.all() else None
    passes = options.epochs or (_default_epochs(int(rows.sum()), epoch) if epoch and first.repeats else 1)
    for stream in streams:
        stream.open(size, None if options.steps else passes, plan.row_mesh)
    return size * len(sizes), epoch, options.steps or (epoch and epoch * passes)


def schedule(
    plan: Plan, network: Network, data: Sequence[Any], seeds: Sequence[int], options: Options, held_out: int
) -> Schedule:
    """The schedule for one source of each member, and `held_out` validation rows."""
    sources, epoch, total = data, None, options.steps
    if isinstance(data[0], Table):
        sources, rows, batch = _epochs(plan, data, options.batch_size, seeds)
        epoch = sources[0].steps
        total = total or epoch * (options.epochs or _default_epochs(rows, epoch))
        if len(sources) == 1 and plan.mesh is None:
            sources[0].stay_on_device()
    elif isinstance(data[0], Stream):
        batch, epoch, total = _open_streams(plan, data, options)
    else:
        if options.epochs or options.batch_size not in (None, data[0].width):
            raise ValueError(
                "A function of a key sets its own batch size and has no epochs: pass steps= alone."
            )
        batch = data[0].width
        total = total or min(max(_DEFAULT_ROWS // batch, _FEWEST_STEPS), 20_000)
    if (total or 1) < len(options.stages):
        raise ValueError("grids= needs a run of known length, with a step for each grid: pass steps=.")
    # About 100 checks, at the ends of epochs if those are short, and seldom over a few seconds apart.
    period = 100 if total is None else -(-total // 100)
    if epoch and total and epoch <= max(total // 20, 50):
        period = -(-period // epoch) * epoch
    else:
        period = max(period, 20)
    period = min(period, max(10**10 // (batch * network.size), 50, 3 * held_out // batch))
    capacity = 1 << (period - 1).bit_length()
    if not isinstance(data[0], Sampler):
        capacity = _capacity(network, sources, period)
    return Schedule(sources, batch, total, period, capacity, len(options.stages))


class Validation:
    """The members' validation rows as feeds, which stay on the devices unless they come from a disk."""

    def __init__(self, plan: Plan, network: Network, tables: Sequence[Table]) -> None:
        batch = _VALIDATION_BATCH * (1 if plan.row_mesh is None else plan.row_mesh.size)
        self._sources, self.rows, _ = _epochs(plan, tables, batch, [None] * len(tables))
        self._plan, self.steps = plan, self._sources[0].steps
        self._capacity = _capacity(network, self._sources, self.steps)
        self._kept = None if any(table.on_disk for table in tables) else list(self._read())

    def _read(self) -> Iterator[Any]:
        for first in range(0, self.steps, self._capacity):
            count = min(self._capacity, self.steps - first)
            yield _put(self._plan, [source.feed(first, count, count)[0] for source in self._sources])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._kept or self._read())
