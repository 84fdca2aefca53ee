"""The training loop that `fit` and `solve` share.

`play` runs one round of solver steps. A schedule is a generator that calls `play` and yields a `Snapshot`
after each round. `drive` runs a schedule to its end, and handles progress, checkpoints and signals.
"""

import contextlib
import dataclasses
import math
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from jax.sharding import Mesh

from jaxkan import _sharding
from jaxkan._fit.result import Check
from jaxkan._model.network import Network
from jaxkan._problems.problem import Problem, Round
from jaxkan._progress import progress_bar
from jaxkan._solvers.solver import Guess, Report, Solver

if TYPE_CHECKING:
    from jaxkan._fit.checkpoints import Checkpoints


class Kept(NamedTuple):
    """A network that the run may return. A lower score is better."""

    network: Network
    extras: Any
    score: float


@dataclasses.dataclass(frozen=True)
class Run:
    """The state of training from one set of initial weights, held on the host."""

    network: Network
    extras: Any = None  # the problem's own unknowns
    score: float = math.inf  # the expected loss on new rows after the last round, plus the sparsity penalty
    checks: tuple[Check, ...] = ()
    status: str = "finished"
    best: Kept | None = None  # the network with the lowest validation loss
    good: Kept | None = None  # the start of the last finite round, to return if the run diverges
    ceiling: float = math.inf  # a loss above this counts as diverged
    margin: float = 0.0  # the share by which a validation loss has to fall to count as a new best

    replace = dataclasses.replace

    @property
    def kept(self) -> Kept:
        """The network to return: the best on validation rows, or the last good one, or else the latest."""
        fallback = self.good if self.status == "diverged" else None
        return self.best or fallback or Kept(self.network, self.extras, self.score)

    def after(self, guess: Guess, report: Report) -> "Run":
        """The run, updated with the `report` of a round that began with `guess`."""
        training, validation = report.training, report.validation
        step, grid = report.steps + (self.checks[-1].step if self.checks else 0), guess.network.grid
        check = Check(step, grid, training.reported, validation.reported if validation else math.nan)
        if self.status == "diverged" or not abs(training.loss) < self.ceiling:
            checks = self.checks if self.status == "diverged" else (*self.checks, check)
            return self.replace(network=guess.network, checks=checks, status="diverged")
        if not report.steps and training.reported == 0 and self.checks:  # Its stream has ended.
            return self.replace(network=guess.network)
        best, score = self.best, report.expected + training.price
        if validation:
            bar = min(best.score, (1 - self.margin) * best.score) if best else math.inf
            if (held_out := validation.loss + training.price) < bar:
                best = Kept(report.network, report.extras, held_out)
        good, checks = Kept(guess.network, guess.extras, score), (*self.checks, check)
        return self.replace(
            network=report.network, extras=report.extras, score=score, checks=checks, best=best, good=good
        )


class Team(NamedTuple):
    """Runs that share one solver state: all members of a minibatch run, or one start of a race."""

    runs: tuple[Run, ...]
    state: Any
    steps: int = 0  # taken or skipped on this grid, in a race
    slow: int = 0  # rounds in a row that gained little


class Snapshot(NamedTuple):
    """All that a schedule needs in order to resume. It is what a checkpoint stores."""

    position: tuple[int, ...]  # its first entry grows with every snapshot
    teams: tuple[Team, ...]
    done: float | None = None  # the share of the whole, if that is known

    @property
    def runs(self) -> list[Run]:
        return [run for team in self.teams for run in team.runs]


def play(problem: Problem, solver: Solver, team: Team, round_: Round) -> Team:
    """Run one round: move the knots, renew the penalties, take the solver's steps, and record the losses."""
    runs, guesses = list(team.runs), []
    for n, run in enumerate(runs):
        try:
            network, terms = problem.renew(n, run.network, round_)
        except ValueError:  # The hidden values are not finite.
            if run.good is None:
                raise
            runs[n] = run.replace(status="diverged")
            network, terms = problem.renew(n, run.good.network, round_)
        guesses.append(Guess(network, run.extras, terms))
    state, reports = solver.step(team.state, problem, guesses, round_.steps)
    return team._replace(runs=tuple(map(Run.after, runs, guesses, reports)), state=state)


@contextlib.contextmanager
def _deferred(numbers: list[int]) -> Iterator[list[int]]:
    """Catch these signals and list them, so that the round can end first. A second Ctrl-C raises at once."""
    caught: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        caught.append(number)
        if caught.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    wanted = [number for number in numbers if main and signal.getsignal(number) not in (None, signal.SIG_IGN)]
    before = {number: signal.signal(number, note) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Ending(NamedTuple):
    snapshot: Snapshot
    error: BaseException | None  # what stopped it early


def drive(
    snapshots: Iterator[Snapshot],
    progress: bool | None = None,
    folder: "Checkpoints | None" = None,
    mesh: Mesh | None = None,
) -> Ending:
    """Run a schedule, which yields its starting snapshot and then one after every round.

    However it stops, the last snapshot is saved to the `folder` of checkpoints. A SIGTERM is raised again
    after that, so it has its usual effect.
    """
    at = next(snapshots)
    error: BaseException | None = None
    # A handler for Ctrl-C that the user has set stays in charge.
    signals: list[int] = [signal.SIGINT] * (signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    signals += [signal.SIGTERM] if folder else []
    with progress_bar(progress, "Training") as show, _deferred(signals) as caught:
        try:
            for at in snapshots:
                loss = min((run.checks[-1].loss for run in at.runs if run.checks), default=math.nan)
                show(at.done, f"Loss {loss:.3e}")
                if _sharding.from_each_host(bool(caught), mesh).any():
                    error = KeyboardInterrupt()
                    break
                if folder:
                    folder.save_if_due(at)
        except (Exception, KeyboardInterrupt) as raised:
            # Hosts fail at different steps, so none of them can save or gather for the others.
            if _sharding.host_count(mesh) > 1:
                raise
            error = raised
        if folder:
            folder.save(at, wait=True)
    if signal.SIGTERM in caught:
        signal.raise_signal(signal.SIGTERM)
    return Ending(at, error or (KeyboardInterrupt() if caught else None))
