"""The one loop for Optax optimisers: compiled stretches of steps, with a check after each."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkan import _sharding
from jaxkan._arrays import cast, to_host
from jaxkan._model.network import Network
from jaxkan._training import optimizers, start, step
from jaxkan._training.checkpoints import Checkpoints, Record, Snapshot, fingerprint
from jaxkan._training.losses import Rows
from jaxkan._training.options import Options
from jaxkan._training.penalties import Penalty, penalties
from jaxkan._training.progress import Report
from jaxkan._training.result import Check, Outcome
from jaxkan._training.schedule import Data, Validation, schedule, stack
from jaxkan._training.step import Plan, State, compiled
from jaxkan._training.tables import Table

# A loss this many times its first size has blown up, even if it is still finite.
_BLOW_UP = 1000
# Steps keep their size when a hidden node's values shrink, and would throw it far off a narrow grid.
_LEAST_RANGE = 2.0
# Under guard, the first and the last smoothness, times the number of rows.
_STIFF, _SUPPLE = 3000, 0.3


@dataclasses.dataclass(frozen=True)
class Member:
    """One model of a run, with all that is its own."""

    model: Network  # as it was given
    network: Network  # on the host, ready to train
    unit: np.ndarray
    data: Data
    sample: Rows
    validation: Table | None
    seed: int
    ceiling: float = math.inf

    @property
    def kind(self) -> Any:
        """What members must have in common to share a program."""
        arrays, structure = jax.tree.flatten(self.network)
        data = type(self.data), self.sample.y.shape[1:], self.validation is None
        return structure, [array.shape for array in arrays], self.model.dtype, data


def _as_member(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array[None], cast(tree, dtype))


def _member(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda array: array[index], tree)


class _Loop:
    def __init__(self, members: Sequence[Member], dtype: Any, options: Options, guarded: bool) -> None:
        self.members, self.dtype, self.options, self.guarded = members, dtype, options, guarded
        optimizer, network = optimizers.Optimizer.of(options.optimizer), cast(members[0].network, dtype)
        self.plan = Plan(options.loss, optimizer, options.mesh, len(members) > 1, options.shard_parameters)
        tables = [member.validation for member in members if member.validation is not None]
        self.validation = Validation(self.plan, network, tables) if tables else None
        data, seeds = [member.data for member in members], [member.seed for member in members]
        held_out = self.validation.rows if self.validation else 0
        self.fresh = all(start.is_fresh(member.model) for member in members)
        # On few rows a rougher model often wins by luck, so under guard it has to win clearly.
        self.margin = 1 - min(6 / held_out, 0.25) if guarded else 1.0
        self.schedule = schedule(self.plan, network, data, seeds, options, held_out)

    def place(self, tree: Any) -> Any:
        return _sharding.place(tree, self.plan.mesh, self.plan.spec)

    def moment_shapes(self, network: Network) -> Any:
        return jax.eval_shape(jax.vmap(self.plan.optimizer.init), network.params)

    def first(self) -> Snapshot:
        own = [_as_member((member.network, member.unit), self.dtype) for member in self.members]
        network, unit = self.place(stack(own))
        if self.plan.optimizer.key is None:
            # Adam starts from zeros, which need no program.
            moments = self.place(
                jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self.moment_shapes(network))
            )
        else:
            moments = compiled(step.initial_moments, 1)(self.plan, network)
        state = State(network, moments, unit)
        scores = np.full(len(own), math.inf) if self.fresh else np.fmin(self.validate(state), math.inf)
        return Snapshot(0, state, [Record(network, n, score) for n, score in enumerate(scores.tolist())])

    def validate(self, state: State) -> np.ndarray:
        if self.validation is None:
            return np.full(len(self.members), math.nan)
        measure = compiled(step.measure, 1)
        sums = [measure(self.plan, state.network, state.unit, feed) for feed in self.validation]
        return np.sum(_sharding.fetch(sums), axis=0, dtype=float) / self.validation.steps

    def smoothness(self, step: int) -> float:
        """Under guard it starts high and falls, so that the validation sees ever less smooth models."""
        data, total = self.members[0].data, self.schedule.total
        if not (self.guarded and isinstance(data, Table) and total) or self.options.smoothness is not None:
            return self.options.smoothness or 0.0
        if not self.fresh:
            return _SUPPLE / len(data)
        return _STIFF / len(data) * (_SUPPLE / _STIFF) ** min(step / (0.7 * total), 1)

    def renew(self, at: Snapshot) -> tuple[State, list[Penalty]]:
        """The state with its knots moved, if it is time, and the penalties for the next stretch."""
        options, state = self.options, at.state
        grid = options.stages[self.schedule.stage(at.step)]
        opens = 0 < at.step == self.schedule.stage_span(at.step)[0]
        move = at.step > 0 and options.update_grids and self.schedule.moves_knots(at.step)
        smoothness, looks = self.smoothness(at.step), options.sparsity or move or opens
        if not (looks or smoothness):
            return state, [Penalty()] * len(state.network.layers)
        stacked, renewed = to_host(_sharding.fetch(state.network)), []
        for n, member in enumerate(self.members):
            network, x = _member(stacked, n), member.sample.x
            try:
                network, seen = start.follow(network, x, grid, move, _LEAST_RANGE) if looks else (network, [])
            except ValueError:
                # It has diverged, which the next check will find if the last did not. Its place stays filled.
                network, seen = start.follow(member.network, x, grid, move)
                network = network.replace(scaling=network.scaling * math.nan)
            terms = penalties(network, seen, options.sparsity, smoothness)[0]
            renewed.append(_as_member((network, terms), self.dtype))
        network, terms = self.place(stack(renewed))
        moments = state.moments
        if opens:
            like = self.moment_shapes(network)
            moments = self.place(optimizers.carry_moments(_sharding.fetch(moments), like))
        return State(network, moments, state.unit), terms

    def judge(self, at: Snapshot, before: State, state: State, end: int, losses: np.ndarray) -> Snapshot:
        """The snapshot at step `end`, after a stretch from the state `before` with these mean losses."""
        records, grid = [], state.network.layers[0].shape.grid
        for n, (record, loss, held_out) in enumerate(
            zip(at.records, losses, self.validate(state), strict=True)
        ):
            if record.status == "finished":
                checks = (*record.checks, Check(end, grid, float(loss), float(held_out)))
                record = record._replace(checks=checks)
                if not abs(loss) < self.members[n].ceiling:
                    record = record._replace(status="diverged")
                elif self.validation is None:
                    # Only the network that a good stretch began with is known to be good.
                    record = record._replace(kept=before.network, place=n, score=float(loss))
                elif held_out < (self.margin * record.score if record.score > 0 else record.score):
                    record = record._replace(kept=state.network, place=n, score=float(held_out))
            records.append(record)
        return Snapshot(end, state, records)

    def outcomes(self, at: Snapshot, interrupted: bool) -> list[Outcome]:
        fetched: dict[int, Network] = {}
        results = []
        for n, record in enumerate(at.records):
            latest = self.validation is None and record.status == "finished"
            stacked, place = (at.state.network, n) if latest else (record.kept, record.place)
            if id(stacked) not in fetched:
                fetched[id(stacked)] = _sharding.fetch(stacked)
            status = "interrupted" if interrupted and record.status == "finished" else record.status
            results.append(Outcome(_member(fetched[id(stacked)], place), record.checks, status, record.score))
        return results

    def stretches(self, at: Snapshot) -> Iterator[Snapshot]:
        """The snapshot after each check from `at` on."""
        feeds = self.schedule.feeds(self.plan, at.step)
        upcoming = next(feeds, None)
        if (peak := self.options.learning_rate) is None:
            peak = optimizers.FRESH_RATE if self.fresh else optimizers.TRAINED_RATE
        while upcoming and any(record.status == "finished" for record in at.records):
            (before, terms), now, totals = self.renew(at), at.step, np.zeros((len(self.members), 2))
            state = before
            while upcoming and now < self.schedule.next_check(at.step):
                feed, count = upcoming
                rates = optimizers.rates(peak, now + np.arange(self.schedule.capacity), self.schedule.total)
                state, sums = compiled(step.train, 1)(
                    self.plan, state, terms, feed, rates.astype(self.dtype), count
                )
                # The call above has only been queued, so the next feed loads while it runs.
                upcoming, now = next(feeds, None), now + count
                totals += _sharding.fetch(sums)
            at = self.judge(at, before, state, now, totals[:, 0] / np.maximum(totals[:, 1], 1e-300))
            yield at


def _with_ceiling(member: Member, options: Options, dtype: Any) -> Member:
    with np.errstate(all="ignore"):
        x, y, _ = (array[:256] for array in member.sample)
        first = np.mean(
            np.asarray(options.loss.per_row(member.network.trace(x)[0].astype(dtype), y, member.unit))
        )
    return dataclasses.replace(member, ceiling=_BLOW_UP * max(1.0, abs(float(first))))


def train(
    members: Sequence[Member], dtype: Any, options: Options, guarded: bool, report: Report
) -> list[Outcome]:
    """Train the members side by side. `guarded` ones have had rows held out against overfitting."""
    count = len(members)
    members = [_with_ceiling(member, options, dtype) for member in members]
    if count > 1 and options.mesh is not None:
        members += members[-1:] * (-count % options.mesh.size)
    loop = _Loop(members, dtype, options, guarded)
    at, total, interrupted = loop.first(), loop.schedule.total, False
    with contextlib.ExitStack() as cleanup:
        folder = None
        if options.checkpoint is not None:
            settings = fingerprint(members[:count], options, loop.plan, loop.schedule, dtype)
            folder = cleanup.enter_context(Checkpoints(options, settings, count))
            at = folder.resume(at, loop.place)
        try:
            for at in loop.stretches(at):  # noqa: B020
                report(
                    total and at.step / total, at.records[0].checks[-1].loss * np.mean(members[0].unit ** 2)
                )
                if folder:
                    folder.save_if_due(at)
        except KeyboardInterrupt:
            # Hosts are stopped at different steps, so none of them can save or gather for the others.
            if _sharding.host_count(options.mesh) > 1:
                raise
            interrupted = True
        if folder:
            folder.save(at)
    return loop.outcomes(at, interrupted)[:count]
