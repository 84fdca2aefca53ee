"""The schedule of a minibatch run: its length, its checks, and the sources of all its members."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxkan import _sharding
from jaxkan._arrays import cast
from jaxkan._fit.loop import Run, Snapshot, Team, play
from jaxkan._fit.options import Options
from jaxkan._fit.result import Recipe
from jaxkan._fit.sources import Epochs, Stream
from jaxkan._fit.start import Member
from jaxkan._fit.tables import Table
from jaxkan._model.network import Network
from jaxkan._problems.batches import Batches, Schedule, put_feed
from jaxkan._problems.feeds import Feed, Plan, Source
from jaxkan._problems.problem import Round
from jaxkan._solvers import optimizers
from jaxkan._solvers.descent import Descent

# The size of the batches that go to the device in one transfer. Two such feeds are there at a time.
_FEED_BYTES = 8 << 20
# Validation needs no gradient, so its batches can be large. This many rows go to each device.
_VALIDATION_BATCH = 2048
# A default run trains on about this many rows in all. A small network takes about as long for them as it
# takes to compile, so a shorter run would save little time. A small table still gets the fewest steps.
_DEFAULT_ROWS, _FEWEST_STEPS = 7_000_000, 2000
# A loss this many times its initial value counts as diverged, even if it is still finite.
_BLOW_UP = 1000
# When held-out rows choose the smoothness, its weight falls geometrically from the first of these to the
# last, each divided by the number of rows. Like a prior, it then counts for less against more data.
_FIRST_SMOOTHNESS, _LAST_SMOOTHNESS = 3000, 0.3


def default_batch_size(rows: int) -> int:
    """A power of two that gives about 100 steps an epoch. Under 32 rows, a step's overhead dominates."""
    return 1 << min(max(round(math.log2(rows / 100)), 5), 10)


def _default_epochs(rows: int, steps: int) -> int:
    """The epochs that give `_DEFAULT_ROWS`, held to between 5 and 100, or more to reach `_FEWEST_STEPS`."""
    return max(min(100, max(_DEFAULT_ROWS // rows, 5)), -(-_FEWEST_STEPS // steps))


class _Batched(NamedTuple):
    """Tables that have been cut into batches."""

    sources: list[Epochs]
    rows: int  # in an epoch, on all hosts together
    batch_size: int


class _StreamLength(NamedTuple):
    batch_size: int  # on all hosts together
    epoch: int | None  # steps in an epoch, if known
    total: int | None  # steps in the run, if known


def _epochs(plan: Plan, tables: Sequence[Any], batch: int | None, seeds: Sequence[int | None]) -> _Batched:
    """Cut each member's table into the same number of batches. A seed of None keeps the rows in order."""
    counts = _sharding.from_each_host(max(map(len, tables)), plan.row_mesh)
    rows = int(counts.sum())
    batch = min(batch or default_batch_size(rows), rows)
    steps, most, pairs = -(-rows // batch), int(counts.max()), zip(tables, seeds, strict=True)
    return _Batched([Epochs(table, steps, most, seed, plan.row_mesh) for table, seed in pairs], rows, batch)


def _capacity(network: Network, width: int, steps: int) -> int:
    """The number of steps in a feed, for batches of `width` rows.

    It is the most that fit `_FEED_BYTES`, lowered to an even part of `steps` so that few are padding.
    """
    row = (network.in_features + network.out_features + 1) * network.dtype.itemsize
    return -(-steps // -(-steps // max(_FEED_BYTES // (row * width), 1)))


def _open_streams(plan: Plan, streams: Sequence[Any], options: Options) -> _StreamLength:
    """Agree on a batch size across hosts, open each stream with it, and work out the length of the run."""
    own = max(stream.batch_rows for stream in streams), max(stream.rows or 0 for stream in streams)
    sizes, rows = _sharding.from_each_host(own, plan.row_mesh).T
    size = -(-options.batch_size // len(sizes)) if options.batch_size else int(sizes.max())
    repeats = all(stream.repeats for stream in streams)
    if (options.epochs or 1) > 1 and not repeats:
        raise ValueError(
            "x is an iterator, which gives one epoch: pass a list or a loader, or leave out epochs."
        )
    epoch = -(-int(rows.max()) // size) if rows.all() else None
    passes = options.epochs or (_default_epochs(int(rows.sum()), epoch) if epoch and repeats else 1)
    for stream in streams:
        stream.open(size, None if options.steps else passes, plan.row_mesh)
    return _StreamLength(size * len(sizes), epoch, options.steps or (epoch and epoch * passes))


class _Validation:
    """The members' validation rows as feeds, which stay on the devices unless they come from a disk."""

    def __init__(self, plan: Plan, network: Network, tables: Sequence[Table]) -> None:
        batch = _VALIDATION_BATCH * (1 if plan.row_mesh is None else plan.row_mesh.size)
        self._sources, self.rows, _ = _epochs(plan, tables, batch, [None] * len(tables))
        self._plan, self._steps = plan, self._sources[0].steps
        self._capacity = _capacity(network, self._sources[0].width, self._steps)
        self._kept = None if any(table.on_disk for table in tables) else list(self._read())

    def _read(self) -> Iterator[Feed]:
        for first in range(0, self._steps, self._capacity):
            count = min(self._capacity, self._steps - first)
            yield put_feed(self._plan, [source.feed(first, count, count)[0] for source in self._sources])

    def __iter__(self) -> Iterator[Feed]:
        return iter(self._kept or self._read())


def _schedule(
    plan: Plan, members: Sequence[Member], options: Options, held_out: int
) -> tuple[Schedule, Sequence[Source]]:
    """The schedule, and each member's source."""
    sources: Sequence[Any] = [member.data for member in members]
    network, first, epoch, total = members[0].given, sources[0], None, options.steps
    if isinstance(first, Table):
        sources, rows, batch = _epochs(plan, sources, options.batch_size, [m.seed for m in members])
        epoch = sources[0].steps
        total = total or epoch * (options.epochs or _default_epochs(rows, epoch))
        if len(sources) == 1 and plan.mesh is None:
            sources[0].stay_on_device()
    elif isinstance(first, Stream):
        batch, epoch, total = _open_streams(plan, sources, options)
    elif options.epochs or options.batch_size not in (None, batch := first.width):
        raise ValueError("A function of a key sets its own batch size and has no epochs: pass steps= alone.")
    else:
        total = total or min(max(_DEFAULT_ROWS // batch, _FEWEST_STEPS), 20_000)
    if (total or 1) < (stages := len(options.grids or [None])):
        raise ValueError("grids= needs a run of known length, with a step for each grid: pass steps=.")
    # A run has about 100 checks. They fall at the ends of epochs if those are short.
    period = 100 if total is None else -(-total // 100)
    period = (
        -(-period // epoch) * epoch if epoch and total and epoch <= max(total // 20, 50) else max(period, 20)
    )
    # Ctrl-C waits for a check, so the period is capped at a few seconds of work. The cap still allows 50
    # steps, and three training rows for each validation row.
    period = min(period, max(10**10 // (batch * network.size), 50, 3 * held_out // batch))
    capacity = min(period, total or period)
    capacity = capacity if plan.draw else _capacity(network, sources[0].width, capacity)
    end = options.steps or math.inf if isinstance(first, Stream) or total is None else total
    return Schedule(batch, total, end, period, capacity, stages), sources


class Minibatch:
    """The schedule of a minibatch run, in which all members train side by side in one program."""

    def __init__(self, members: Sequence[Member], options: Options, recipe: Recipe) -> None:
        self._members, self._options, first = members, options, members[0]
        network, many = cast(first.start, first.given.dtype), len(members) > 1
        own = optimizers.traced(options.optimizer, network.params) if recipe.optimizer == "optax" else None
        draw = getattr(first.data, "draw", None)
        plan = Plan(first.loss, options.mesh, many, options.shard_parameters and not many, draw, own)
        tables = [member.validation for member in members if member.validation is not None]
        validation = _Validation(plan, network, tables) if tables else ()
        schedule, sources = _schedule(plan, members, options, getattr(validation, "rows", 0))
        points, units = [m.sample.x for m in members], [m.scales.unit for m in members]
        self.problem = Batches(
            plan, schedule, sources, points, units, validation, options.sparsity, network.dtype
        )
        self.solver = Descent(recipe.learning_rate or 0.0)
        self.recipe = recipe.replace(steps=schedule.total, batch_size=schedule.batch_size)

    def first(self) -> Snapshot:
        # On few validation rows, an overfitted model often wins by luck. So on rows that `fit` held out
        # itself, a later model has to win by a margin, which shrinks as there are more of them.
        margin = min(6 / self.recipe.held_out, 0.25) if self.recipe.held_out else 0.0
        runs = tuple(
            Run(m.start, ceiling=_BLOW_UP * max(1.0, abs(m.first_loss())), margin=margin)
            for m in self._members
        )
        return Snapshot((0,), (Team(runs, self.solver.init(self.problem, [run.network for run in runs])),))

    def _smoothness(self, step: int) -> float:
        """The weight of the smoothness penalty at this step.

        A falling weight reaches its last value 70% into the run. The held-out rows thus choose among ever
        rougher models. A model that is trained already starts at the last value.
        """
        recipe = self.recipe
        if not isinstance(recipe.smoothness, str):
            return recipe.smoothness
        late = min(step / (0.7 * (recipe.steps or 1)), 1) if self._members[0].origin.new else 1
        return (
            _FIRST_SMOOTHNESS
            / ((recipe.rows or 1) - recipe.held_out)
            * (_LAST_SMOOTHNESS / _FIRST_SMOOTHNESS) ** late
        )

    def snapshots(self, at: Snapshot) -> Iterator[Snapshot]:
        """Yield `at`, and then a snapshot after each further round. A snapshot's position is its step."""
        yield at
        (step,), (team,), schedule = at.position, at.teams, self.problem.schedule
        while self.problem.load(step) and any(run.status != "diverged" for run in team.runs):
            grid = self.recipe.grids and self.recipe.grids[schedule.stage(step)]
            move = self._options.update_grids and schedule.moves_knots(step)
            round_ = Round(schedule.next_check(step) - step, grid or None, move, self._smoothness(step))
            team = play(self.problem, self.solver, team, round_)
            step = int(team.state.step)
            yield Snapshot((step,), (team,), schedule.total and min(step / schedule.total, 1))
        for member in self._members:
            if error := getattr(member.data, "error", None):
                raise error
