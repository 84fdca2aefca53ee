"""Carrying out a recipe: its solver and schedule, from any checkpoint, and then the additive baseline."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._arrays import to_host
from jaxkan._fit import additive, detail, race, start
from jaxkan._fit.checkpoints import Checkpoints
from jaxkan._fit.fingerprints import fingerprint
from jaxkan._fit.loop import Ending, Run, drive
from jaxkan._fit.minibatch import Minibatch
from jaxkan._fit.options import Options
from jaxkan._fit.result import Recipe
from jaxkan._fit.start import Member
from jaxkan._fit.tables import Table
from jaxkan._problems.supervised import Supervised
from jaxkan._solvers import FULL_BATCH
from jaxkan._solvers.solver import Request
from jaxkan._surgery.grids import follow, representative

# A column has a long tail if its longest interval is `_UNEVEN` times its shortest. Rows lie far apart there,
# and hidden values can swing between them even on exact data. So the smoothness gets a floor. A single layer
# has no hidden values, and needs none.
_UNEVEN, _TAIL_SMOOTHNESS = 100, 3e-5


class Outcome(NamedTuple):
    """How training has ended."""

    run: Run  # the one whose network is returned
    recipe: Recipe  # with what was settled only during training
    error: BaseException | None  # what cut it short


def _race(members: Sequence[Member], options: Options, recipe: Recipe) -> race.Race:
    """Set up the problem and the full-batch solver, with each member as one start."""
    first = members[0]
    assert isinstance(first.data, Table) and recipe.steps
    held_out = None if first.validation is None else first.validation.whole()
    problem = Supervised(first.data.whole(), first.loss, first.scales.unit, options.sparsity, held_out)
    # On knots that the user has fixed, a region that the rows do not reach keeps what it has learnt.
    local = not options.update_grids and (first.origin.own_knots or not first.origin.new)
    gaps = np.diff(first.start.layers[0].knots)
    long_tail = len(first.start.layers) > 1 and bool((gaps.max(1) > _UNEVEN * gaps.min(1)).any())
    least, falling = _TAIL_SMOOTHNESS * long_tail, recipe.smoothness == "falling"
    request = Request(first.given.dtype, options.smoothness, options.sparsity, least, local, falling)
    solver = FULL_BATCH[recipe.optimizer].of(request)
    sparse_on = representative(problem.rows.x, race.SEARCH_ROWS) if options.sparsity else None
    starts, stages = [member.start for member in members], recipe.grids or (None,)
    return race.Race(problem, solver, starts, stages, recipe.steps, options.update_grids, sparse_on, falling)


def run_schedule(
    schedule: race.Race | Minibatch,
    members: Sequence[Member],
    options: Options,
    recipe: Recipe,
    folder: Checkpoints | None,
) -> Ending:
    """Run a schedule to its end, from the latest checkpoint in `folder` if there is one."""
    at = schedule.first()
    with contextlib.closing(folder) if folder else contextlib.nullcontext():
        if folder:
            at = folder.resume(
                fingerprint(members, options, recipe, folder.version), at, members[0].scales.unit
            )
        return drive(schedule.snapshots(at), options.progress, folder, options.mesh)


def _raced(
    members: Sequence[Member], options: Options, recipe: Recipe, folder: Checkpoints | None
) -> Outcome:
    """Race the starts with a full-batch solver. A regression that has missed a curve gets a second try."""
    schedule, given = _race(members, options, recipe), members[0].given
    at, error = run_schedule(schedule, members, options, recipe, folder)
    run = race.winner(at, given)
    own_choice = recipe.smoothness == "evidence" and not (options.steps or options.epochs or options.sparsity)
    if error or run.status == "diverged" or not (own_choice and options.loss.regression):
        return Outcome(run, recipe, error)
    # The second try is not saved. A run that resumes from the last checkpoint makes it again.
    if again := detail.second_try(schedule, run, at.teams[0].state.smoothness):
        at, error = drive(again[0].snapshots(again[1]), options.progress)
        if (second := race.winner(at, given)).status != "diverged" and second.kept.score < run.kept.score:
            run = second
    return Outcome(run, recipe, error)


def _best_run(member: Member, options: Options, recipe: Recipe, folder: Checkpoints | None) -> Outcome:
    """Train from each of the recipe's starts, and keep the best."""
    rng, grid = np.random.default_rng(member.seed), recipe.grids[0] if recipe.grids else None
    starts = [member.given, *(start.redraw(member.given, rng) for _ in range(recipe.restarts - 1))]
    members = [member.prepared(one, grid, options) for one in starts]
    if recipe.optimizer in FULL_BATCH:
        return _raced(members, options, recipe, folder)
    schedule = Minibatch(members, options, recipe)
    at, error = run_schedule(schedule, members, options, schedule.recipe, folder)
    best = min(at.runs, key=lambda run: (run.status == "diverged", run.kept.score))
    return Outcome(best, schedule.recipe, error)


def train(member: Member, options: Options, recipe: Recipe, folder: Checkpoints | None) -> Outcome:
    """Train the network, and then compare it with the additive baseline if the recipe has one."""
    grid = options.grids[-1] if options.grids else member.given.grid
    if recipe.optimizer == "additive":
        return Outcome(additive.fitted(member, grid, recipe).run, recipe, None)
    run, recipe, error = _best_run(member, options, recipe, folder)
    if error or not recipe.additive:
        return Outcome(run, recipe.replace(additive=False), error)
    try:
        if baseline := additive.challenge(member, run, grid, recipe):
            return Outcome(baseline, recipe, None)
    except KeyboardInterrupt as stop:
        error = stop
    # The recipe trained on a coarser grid than the user asked for, because there were few rows.
    if recipe.grids != options.grids:
        finer = follow(to_host(run.kept.network), member.sample.x, grid, False)[0]
        run = run.replace(best=run.kept._replace(network=finer))
    return Outcome(run, recipe.replace(additive=False), error)
