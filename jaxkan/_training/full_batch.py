"""The schedule that Levenberg-Marquardt and L-BFGS share: restarts, grids, and when to stop."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxkan._model.network import Network
from jaxkan._surgery.attribution import edge_moments, scores
from jaxkan._surgery.grids import finite_inputs, representative
from jaxkan._training import start
from jaxkan._training.lbfgs import Lbfgs
from jaxkan._training.levenberg import Levenberg
from jaxkan._training.losses import Rows
from jaxkan._training.options import Options
from jaxkan._training.penalties import penalties
from jaxkan._training.progress import Report
from jaxkan._training.result import Check, Outcome

SEARCH_ROWS = 2000
# This many starts go on from the first grid, since the best on a coarse grid need not be best on a fine one.
_SURVIVORS = 3


@dataclasses.dataclass
class _Run:
    """One start, and what has become of it."""

    network: Network
    solver: Levenberg | Lbfgs
    checks: list[Check] = dataclasses.field(default_factory=list)
    score: float = math.inf
    best: tuple[float, Network] | None = None
    steps_on_grid: int = 0
    status: str = "finished"

    def advance(
        self, options: Options, rows: Rows, validation: Rows | None, grid: int | None, steps: int
    ) -> None:
        """Train on this grid until it has had `steps` steps, or stops gaining."""
        x, slow = representative(rows.x, 4 * SEARCH_ROWS), 0
        while self.steps_on_grid < steps and slow < 2 and self.status != "diverged":
            network, seen = start.follow(self.network, x, grid, options.update_grids)
            network = start.normalize_hidden(network, seen)
            terms = penalties(network, seen, options.sparsity, self.solver.smoothness)[0]
            most = min(self.solver.stretch, steps - self.steps_on_grid)
            network, loss, score, taken = self.solver.advance(network, rows, terms, most)
            if not np.isfinite(loss):
                self.status, self.score = "diverged", math.inf
                return
            held_out = math.nan if validation is None else self.solver.measure(network, validation)
            extra = 0.0
            if options.sparsity:
                extra = penalties(network, finite_inputs(network, x), options.sparsity, 0)[1]
            # The sparsity is most of the score, and falls slowly.
            least = (0.002 if options.sparsity else 0.02) * abs(score + extra) + 1e-28
            slow = slow + 1 if abs(score + extra - self.score) <= least else 0
            self.network, self.score, self.steps_on_grid = network, score + extra, self.steps_on_grid + most
            self.status = "converged" if slow == 2 else "finished"
            step = taken + (self.checks[-1].step if self.checks else 0)
            self.checks.append(Check(step, network.layers[0].shape.grid, loss, held_out))
            if np.isfinite(held_out) and (self.best is None or held_out + extra < self.best[0]):
                self.best = held_out + extra, network

    def loosened(self, options: Options, rows: Rows, validation: Rows | None, steps: int) -> "_Run":
        """The run after a second try with rougher curves, if that is clearly better."""
        if self.status != "diverged" and (solver := self.solver.loosened()):
            trial = _Run(self.network, solver, list(self.checks), best=self.best)
            trial.advance(options, rows, validation, None, min(2 * solver.stretch, steps))
            if trial.score < 0.5 * self.score:
                trial.advance(options, rows, validation, None, steps)
                return trial
        return self

    def thinned(
        self, options: Options, rows: Rows, validation: Rows | None, steps: int, tries: int = 8
    ) -> "_Run":
        """The run with hidden nodes silenced for as long as that pays.

        Two nodes that share one node's work are a local minimum of the sparsity, which no small step leaves.
        """
        if tries and (smaller := _without_weakest(self.network, representative(rows.x, SEARCH_ROWS))):
            trial = _Run(smaller, copy.copy(self.solver), list(self.checks))
            trial.advance(options, rows, validation, None, steps)
            if trial.outcome().score < 1.2 * self.outcome().score:
                further = trial.thinned(options, rows, validation, steps, tries - 1)
                return min(self, further, key=lambda run: run.outcome().score)
        return self

    def outcome(self) -> Outcome:
        score, network = self.best or (self.score, self.network)
        return Outcome(network, self.checks, self.status, score)


def _without_weakest(network: Network, x: np.ndarray) -> Network | None:
    """The network with its weakest working hidden node silenced, if any layer has more than one."""
    moments = edge_moments(network, x)
    found = scores(network, moments).nodes[1:-1]
    working = [np.where(nodes > 1e-3, nodes, np.inf) for nodes in found]
    spare = [
        (nodes.min(), index, nodes.argmin())
        for index, nodes in enumerate(working)
        if np.isfinite(nodes).sum() > 1
    ]
    if not spare:
        return None
    _, index, node = min(spare)
    after = network.layers[index + 1]
    if any(term.input == node for term in after.terms):
        return None
    # Idle nodes are masked too, or one of them would take the work over.
    stays = np.isfinite(working[index]) & (np.arange(after.shape.inputs) != node)
    splines = after.splines & stays
    bias = after.bias + (moments[index + 1].edge_mean * (after.splines & ~stays)).sum(1)
    after = after.replace(weight=after.weight * splines[..., None], bias=bias, mask=splines)
    return network.with_layer(index + 1, after)


def _narrowed(network: Network) -> Network:
    """A fresh network with all but the first node of each hidden layer masked."""
    for index, layer in enumerate(network.layers[1:], 1):
        mask = layer.splines & (np.arange(layer.shape.inputs) == 0)
        network = network.with_layer(index, layer.replace(weight=layer.weight * mask[..., None], mask=mask))
    return network


def train(
    starts: Sequence[Network],
    solver: Levenberg | Lbfgs,
    rows: Rows,
    validation: Rows | None,
    options: Options,
    report: Report,
) -> Outcome:
    """Race the host networks `starts`, dropping the worse ones as they go, and finish the best."""
    runs = [_Run(network, copy.copy(solver)) for network in starts]
    # Every third start is of another kind: as narrow as can be under the sparsity, and else rough.
    for run in runs[2::3]:
        if options.sparsity:
            run.network = _narrowed(run.network)
        else:
            run.solver = run.solver.loosened() or run.solver
    finite_inputs(starts[0], rows.x)
    stretch = solver.stretch
    most = options.epochs or options.steps or stretch * solver.stretches
    # Starts are compared on a few rows, which tell a good basin from a bad one as well as all do.
    count = max(SEARCH_ROWS, 10 * starts[0].size)
    few = rows
    if len(rows.x) > count:
        few = rows.pick(np.random.default_rng(0).permutation(len(rows.x))[:count])

    def race(keep: int, rows: Rows, grid: int | None, steps: int, done: float, thin: bool = False) -> None:
        for n, run in enumerate(runs):
            run.advance(options, rows, validation, grid, min(steps, most))
            if thin and options.sparsity:
                runs[n] = run.thinned(options, rows, validation, min(steps, most))
            report(done, runs[n].score)
        runs.sort(key=lambda run: run.outcome().score)
        del runs[keep:]

    try:
        steps = 2 * stretch
        while len(runs) > _SURVIVORS:
            race(max(len(runs) // 2, _SURVIVORS), few, options.stages[0], steps, 0)
            steps += stretch
        for stage, grid in enumerate(options.stages):
            done, last = stage / len(options.stages), stage + 1 == len(options.stages)
            if raced := len(runs) > 1:
                keep = 1 if last else len(runs) - 1
                race(keep, few, grid, most // 2 + 1 if stage else most, done, thin=not stage)
            if len(runs) == 1:
                if raced and few is not rows:
                    runs[0].steps_on_grid, runs[0].score = 0, math.inf
                race(1, rows, grid, most, done, thin=last and (stage > 0 or not raced))
                runs[0] = runs[0].loosened(options, rows, validation, most)
            for run in runs:
                run.steps_on_grid = 0
        outcome = runs[0].outcome()
    except KeyboardInterrupt:
        outcome = min((run.outcome() for run in runs), key=lambda found: found.score)
        outcome = outcome._replace(status="interrupted")
    # Silenced nodes are the user's to prune.
    pairs = zip(outcome.network.layers, starts[0].layers, strict=True)
    layers = tuple(layer.replace(mask=first.mask) for layer, first in pairs)
    return outcome._replace(network=outcome.network.replace(layers=layers))
