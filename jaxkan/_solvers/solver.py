"""The interface of a solver. A solver object is immutable, and all that changes is in its state."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from jaxkan._model.network import Network
from jaxkan._problems.penalties import Penalty
from jaxkan._problems.problem import Measure


class Guess(NamedTuple):
    """A member's network at the start of a round. A member is one of the models that train side by side."""

    network: Network
    extras: Any  # the problem's own state, such as the unknowns of an equation
    penalties: list[Penalty]


class Report(NamedTuple):
    """A member's network and losses at the end of a round."""

    network: Network
    extras: Any
    steps: int
    training: Measure
    validation: Measure | None
    expected: float  # the loss on new rows, as far as the solver can tell from the training rows


class Solver(Protocol):
    def init(self, problem: Any, networks: Sequence[Network]) -> Any:
        """The initial state for these members: a tree of numbers and arrays, which checkpoints store."""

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
    """A solver that takes all rows in every step, and one member at a time.

    Its state has a field `smoothness`, which is the weight of that penalty in the next round.
    """

    most_parameters: ClassVar[float]
    most_steps: ClassVar[int]  # the default number of steps on each grid
    second_order: ClassVar[bool]  # whether it needs a loss's `gauss_newton`, and can set the smoothness

    @classmethod
    def of(cls, request: Request) -> Self: ...

    @property
    def round_steps(self) -> int:
        """How many steps it takes before knots and penalties are renewed."""

    def loosened(self, state: Any) -> Any:
        """The state with far less smoothness, for a second try. None if the solver may not lower it."""
