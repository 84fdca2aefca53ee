"""Carrying out a recipe: its solver and schedule, from any checkpoint, and then the additive baseline."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkan._arrays import to_host
from jaxkan._fit import additive, race, start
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

# A column has a long tail if one of its intervals is this many times another. Rows lie far apart there, and
# even on exact data only a prior keeps the hidden values from swinging between them. A single layer has
# none, and its evidence is exact.
_UNEVEN, _TAIL_SMOOTHNESS = 100, 3e-5


def _race(members: Sequence[Member], options: Options, recipe: Recipe) -> race.Race:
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


def run_course(
    course: Any, members: Sequence[Member], options: Options, recipe: Recipe, folder: Any
) -> Ending:
    """Run a `Race` or a `Minibatch`, from where the folder has it."""
    at = course.first()
    with contextlib.closing(folder) if folder else contextlib.nullcontext():
        if folder:
            at = folder.resume(
                fingerprint(members, options, recipe, folder.version), at, members[0].scales.unit
            )
        return drive(course.snapshots(at), options.progress, folder, options.mesh)


def _best_run(member: Member, options: Options, recipe: Recipe, folder: Any) -> tuple[Run, Recipe, Any]:
    """The best of the recipe's starts, the recipe with its lengths, and any error that cut it short."""
    rng, grid = np.random.default_rng(member.seed), recipe.grids[0] if recipe.grids else None
    starts = [member.given, *(start.redraw(member.given, rng) for _ in range(recipe.restarts - 1))]
    members = [member.prepared(one, grid, options) for one in starts]
    if recipe.optimizer in FULL_BATCH:
        at, error = run_course(_race(members, options, recipe), members, options, recipe, folder)
        return race.winner(at, member.given), recipe, error
    course = Minibatch(members, options, recipe)
    at, error = run_course(course, members, options, course.recipe, folder)
    return min(at.runs, key=lambda run: (run.status == "diverged", run.kept.score)), course.recipe, error


def train(member: Member, options: Options, recipe: Recipe, folder: Any) -> tuple[Run, Recipe, Any]:
    """The run to return, the recipe as it turned out, and any error that cut it short."""
    grid = options.grids[-1] if options.grids else member.given.grid
    if recipe.optimizer == "additive":
        return additive.fitted(member, grid, recipe).run, recipe, None
    run, recipe, error = _best_run(member, options, recipe, folder)
    if error or not recipe.additive:
        return run, recipe.replace(additive=False), error
    try:
        if baseline := additive.challenge(member, run, grid, recipe):
            return baseline, recipe, None
    except KeyboardInterrupt as stop:
        error = stop
    if recipe.grids != options.grids:
        finer = follow(to_host(run.kept.network), member.sample.x, grid, False)[0]
        run = run.replace(best=run.kept._replace(network=finer))
    return run, recipe.replace(additive=False), error
