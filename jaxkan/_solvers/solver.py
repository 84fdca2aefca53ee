"""What the loop asks of a solver. A solver is frozen, and all that changes is in its state."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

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


class Request(NamedTuple):
    """What a call of `fit` asks of a full-batch solver."""

    dtype: np.dtype
    smoothness: float | None  # None leaves it to the solver
    sparsity: float
    least_smoothness: float  # the lowest that the solver may choose
    keep_untouched: bool  # whether weights that no row depends on must stay as they are
    falling: bool  # whether the smoothness should start high and fall, while held-out rows choose the best


class FullBatchSolver(Solver, Protocol):
    """One that takes all rows and one member at a time. Its state has the next round's `smoothness`."""

    most_parameters: ClassVar[float]
    most_steps: ClassVar[int]  # on a grid, by default
    second_order: ClassVar[bool]  # whether it needs a loss's `gauss_newton`, and can set the smoothness

    @classmethod
    def of(cls, request: Request) -> Self: ...

    @property
    def round_steps(self) -> int:
        """How many steps it takes before knots and penalties are renewed."""

    def loosened(self, state: Any) -> Any:
        """A state with far less smoothness, for a second try; or None if the smoothness is not its own."""
