"""What the loop asks of a solver. A solver is frozen, and all that changes is in its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import Measure


class Guess(NamedTuple):
    """One member at the start of a round."""

    network: Network
    extras: Any
    penalties: list[Penalty]


class Report(NamedTuple):
    """One member at the end of a round."""

    network: Network
    extras: Any
    steps: int
    training: Measure
    validation: Measure | None
    expected: float  # the loss on new rows, as far as the solver can tell from the training rows


class Solver(Protocol):
    def init(self, problem: Any, networks: Sequence[Network]) -> Any:
        """The state, a tree of numbers and arrays, for members that train side by side."""

    def step(
        self, state: Any, problem: Any, guesses: Sequence[Guess], steps: int
    ) -> tuple[Any, list[Report]]:
        """Take at most `steps` steps."""


class FullBatchSolver(Solver, Protocol):
    """One that takes a member at a time, and can race. Its state has the `smoothness` for the next round."""

    @property
    def stretch(self) -> int:
        """The steps of a round."""

    def loosened(self, state: Any) -> Any:
        """A state that allows far rougher curves, or None if that is no use."""
