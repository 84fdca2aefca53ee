"""What `derive` returns, and its forms as text, as a NumPy file and as LaTeX."""

import dataclasses
import inspect
import math
import textwrap
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from witness.convex._formula import ConvexFormula

# Noise and readout corrections take an estimate a little past 1. Past this it is in other units.
_FARTHEST = 2
_OUT_OF_RANGE = "Values are expectation values from -1 to 1, not counts or percentages."

_SOURCE = '''r"""An entanglement witness on {names}, from `witness derive`. It needs only NumPy.

{summary}

The values are Tr(rho P), and the first letter acts on the first qubit. The proof is about a state's true
values. Measured ones prove entanglement if `margin` exceeds their error.

In LaTeX, with amsmath:

{latex}
"""

import functools

import numpy as np


def witness({arguments}):
    """Positive only if the state is entangled. Zero or less says nothing. It takes numbers or arrays."""
    {arguments} = _physical({arguments})
    return (
{formula}
    )


def margin({arguments}):
    """Where positive, how far all the values may be wrong at once with the state still proved entangled."""
    return witness({arguments}) / {sensitivity}


def _physical(*values):
    """The values as floats from -1 to 1. No state has others, so an excess is error and proves nothing."""
    values = np.array(np.broadcast_arrays(*values), float)
    if (abs(values) > {farthest}).any():
        raise ValueError("{out_of_range}")
    return np.where(np.isnan(values).any(0), np.nan, values.clip(-1, 1))


def max(*branches):
    return functools.reduce(np.maximum, branches)


def hypot(*legs):
    return functools.reduce(np.hypot, legs)
'''


class Spread(NamedTuple):
    """Over the detected states."""

    median: float
    best: float


@dataclasses.dataclass(frozen=True, eq=False)
class DerivedWitness:
    """A convex formula that is negative on every separable state. `str` gives it with its figures.

    Call it with the values, by position or by name, as numbers or arrays: `w(XX, YY, ZZ)`.

    Attributes:
        family: The name of the family that it was made for, or "user-supplied".
        states: How many entangled states of the family the figures below are from.
        tested_on: Whether those were "fresh", "held-out" or, of fewer than 100 states, the "training" ones.
        detected: The share of them on which it is positive.
        linear: That share for the best single linear witness found.
        provable: The share that any witness on these observables could detect; None with marginals.
        noise_tolerance: The share of white noise that a detected state can take and still be detected.
        error_margin: How far all of a detected state's values may be wrong at once.
    """

    _formula: ConvexFormula = dataclasses.field(repr=False)
    family: str
    states: int
    tested_on: str
    detected: float
    linear: float
    provable: float | None
    noise_tolerance: Spread
    error_margin: Spread

    @property
    def observables(self) -> tuple[str, ...]:
        """The arguments, in order."""
        return self._formula.terms.observables

    def __call__(self, *values: ArrayLike, **named: ArrayLike) -> np.ndarray:
        """Positive only if entangled. Values a little outside -1 to 1 count as -1 or 1."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        given = inspect.Signature([inspect.Parameter(name, kind) for name in self.observables]).bind
        rows = np.stack(np.broadcast_arrays(*given(*values, **named).args), -1).astype(float)
        if (abs(rows) > _FARTHEST).any():
            raise ValueError(_OUT_OF_RANGE)
        return self._formula(rows.clip(-1, 1).reshape(-1, rows.shape[-1])).reshape(rows.shape[:-1])[()]

    def margin(self, *values: ArrayLike, **named: ArrayLike) -> np.ndarray:
        """Where positive, how far all the values may be wrong at once with the proof still standing."""
        return self(*values, **named) / self._sensitivity

    @property
    def _sensitivity(self) -> float:
        """Rounded up, so that the margin is not overstated."""
        return math.ceil(1000 * self._formula.sensitivity()) / 1000

    def text(self) -> str:
        """The formula, on up to three lines. Its constants are exactly those that were proved."""
        return "\n".join(self._formula.lines())

    def latex(self) -> str:
        """The formula as LaTeX, for a display with amsmath."""
        return self._formula.latex()

    def summary(self) -> list[str]:
        """What is proved and what was measured, in a few sentences."""
        ceiling = (
            ""
            if self.provable is None
            else f", and no witness on these values could pass {self.provable:.1%}"
        )
        # Wilson's interval stays honest for a few states, and at a share of 0 or 1.
        doubt = stats.binomtest(round(self.detected * self.states), self.states).proportion_ci(
            method="wilson"
        )
        tested = f"{self.states:,} {self.tested_on} state{'s' * (self.states != 1)}"
        if self.tested_on != "training":
            tested += f" ({doubt.low:.1%} to {doubt.high:.1%}, at 95% confidence)"
        noise, error = self.noise_tolerance, self.error_margin
        return [
            "It is proved negative on every separable state, so a positive value means entanglement.",
            f"It detects {self.detected:.1%} of the {self.family} family's entangled states, on {tested}. "
            f"The best linear witness found detects {self.linear:.1%}{ceiling}.",
            f"The median detected state tolerates {noise.median:.1%} of white noise, "
            f"and the best {noise.best:.1%}.",
            f"Each value may be wrong by the formula's value divided by {self._sensitivity:g}: by "
            f"{error.median:.3f} for the median detected state, and by {error.best:.3f} for the best.",
        ]

    def source(self) -> str:
        """A Python file that needs only NumPy, and defines `witness(...)` and `margin(...)`."""
        return _SOURCE.format(
            names=" ".join(self.observables),
            summary="\n".join(textwrap.fill(sentence, 106) for sentence in self.summary()),
            latex=textwrap.indent(self.latex().replace(r"\\ ", "\\\\\n"), "    "),
            arguments=", ".join(self.observables),
            formula=textwrap.indent(self.text(), " " * 8),
            sensitivity=self._sensitivity,
            farthest=_FARTHEST,
            out_of_range=_OUT_OF_RANGE,
        )

    def __str__(self) -> str:
        return "\n".join([textwrap.indent(self.text(), "    "), "", *self.summary()])
