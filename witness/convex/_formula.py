"""The formulas that a witness is made of, in NumPy alone.

A formula is the largest of a few branches. With x the measured values, and u the linear forms of them
in `Terms.forms`, a branch is

    sum_i l_i x_i + sum_j a_j |u_j| + sqrt(sum_j (h_j u_j)^2) - threshold,    a_j, h_j >= 0.

Each part is a norm of a linear map or is linear, so the formula is convex everywhere.
"""

import dataclasses
import functools
import itertools
import operator
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

LINES, COLUMNS = 3, 88


@dataclasses.dataclass(frozen=True)
class Terms:
    """The terms that a branch on these observables can have. Its weights are l, then a, then h."""

    observables: tuple[str, ...]

    @functools.cached_property
    def forms(self) -> np.ndarray:
        """(forms, observables): each observable, then the sum and the difference of each commuting pair.

        A commuting pair has a common eigenbasis, and its sum and difference read the entries of the
        density matrix that the partial transpose exchanges.
        """
        unit = np.eye(len(self.observables))
        rows = list(unit)
        for (i, first), (j, second) in itertools.combinations(enumerate(self.observables), 2):
            clashes = sum(a != b and "I" not in (a, b) for a, b in zip(first, second, strict=True))
            rows += [unit[i] + unit[j], unit[i] - unit[j]] if clashes != 1 else []
        return np.array(rows)

    @property
    def size(self) -> int:
        return len(self.observables) + 2 * len(self.forms)

    @property
    def parts(self) -> tuple[slice, slice, slice]:
        """Where a branch's weights hold l, a and h."""
        first, second = len(self.observables), len(self.observables) + len(self.forms)
        return slice(first), slice(first, second), slice(second, None)

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """(size, observables): what each weight multiplies."""
        return np.concatenate([np.eye(len(self.observables)), self.forms, self.forms])

    def evaluate(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Branches (branches, size) on values (n, observables), before their thresholds: (branches, n)."""
        linear, absolute, squared = (weights[:, part] for part in self.parts)
        used = absolute.any(0) | squared.any(0)
        forms = self.forms[used].astype(values.dtype) @ values.T
        return linear @ values.T + absolute[:, used] @ abs(forms) + np.sqrt(squared[:, used] ** 2 @ forms**2)


class Branch(NamedTuple):
    """The weights l, a and h, and a bound on the branch over the separable states."""

    weights: np.ndarray
    threshold: float


class _Style(NamedTuple):
    """How a language writes each piece of a formula."""

    name: str
    times: str
    absolute: str
    group: str
    square: str
    join: str
    root: str
    largest: str


_TEXT = _Style("{}", "*", "abs({})", "{}", "{}", ",~", "hypot({})", "max({})")
_LATEX = _Style(
    r"\langle {}\rangle",
    r"\,",
    r"\lvert {}\rvert",
    "({})",
    "{}^2",
    " + ",
    r"\sqrt{{{}}}",
    r"\max\left\{{{}\right\}}",
)


def fits(lines: Sequence[str]) -> bool:
    return len(lines) <= LINES and max(map(len, lines)) <= COLUMNS


def _sum(parts: Iterable[str]) -> str:
    return " + ".join(parts).replace("+ -", "- ")


@dataclasses.dataclass(frozen=True, eq=False)
class ConvexFormula:
    """The largest of the branches, each less its threshold. It prints its constants without rounding."""

    terms: Terms
    branches: Sequence[Branch]

    def ratio(self, values: np.ndarray) -> np.ndarray:
        """For each row, the largest quotient of a branch and its threshold, or 0. Over 1 is detected."""
        scaled = np.reshape([one.weights / one.threshold for one in self.branches], (-1, self.terms.size))
        return self.terms.evaluate(scaled.astype(values.dtype), values).max(0, initial=0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        weights, thresholds = map(np.array, zip(*self.branches, strict=True))
        return (self.terms.evaluate(weights, values) - thresholds[:, None]).max(0)

    def sensitivity(self) -> float:
        """The most that the formula can move if each value moves by at most 1.

        A branch g is sublinear, so g(x + e) - g(x) <= g(e), which is largest at a corner of the cube.
        """
        corners = np.array(list(itertools.product((-1.0, 1.0), repeat=len(self.terms.observables))))
        return float(self.terms.evaluate(np.array([one.weights for one in self.branches]), corners).max())

    def _summands(self, branch: Branch, style: _Style) -> list[str]:
        def form(index: int) -> str:
            pairs = zip(self.terms.rows[index], self.terms.observables, strict=True)
            return "".join("+-"[int(sign < 0)] + style.name.format(name) for sign, name in pairs if sign)[1:]

        def scaled(index: int, text: str) -> str:
            weight = float(branch.weights[index])
            return {1.0: "", -1.0: "-"}.get(weight, f"{weight}{style.times}") + text

        def leg(index: int) -> str:
            unit, single = branch.weights[index] == 1, np.count_nonzero(self.terms.rows[index]) == 1
            text = scaled(index, form(index) if unit or single else f"({form(index)})")
            return style.square.format(text if unit and single else style.group.format(text))

        used = np.arange(self.terms.size)
        linear, absolute, legs = (used[part][branch.weights[part] != 0] for part in self.terms.parts)
        if len(legs) == 1:
            absolute, legs = np.append(legs, absolute), legs[:0]
        return [
            *([style.root.format(style.join.join(map(leg, legs)))] if len(legs) else []),
            *(scaled(index, style.absolute.format(form(index))) for index in absolute),
            *(scaled(index, form(index)) for index in linear),
            f"-{branch.threshold}",
        ]

    def _written(self, style: _Style, between: str) -> str:
        """The formula, with the summands that all branches share taken out of the maximum."""
        branches = [Counter(self._summands(branch, style)) for branch in self.branches]
        shared = functools.reduce(operator.and_, branches)
        own = [_sum((branch - shared).elements()) or "0" for branch in branches]
        return _sum([style.largest.format(between.join(own))] * (len(own) > 1) + list(shared.elements()))

    def lines(self) -> list[str]:
        """Python, in which `max` and `hypot` take any number of arguments.

        Lines break between branches if that fits, and else between summands.
        """
        # A tilde stands for a space at which no line may break.
        text = re.sub(r"([+-]) ", r"\1~", self._written(_TEXT, ",\n"))
        wrap = textwrap.TextWrapper(COLUMNS, break_long_words=False, break_on_hyphens=False).wrap
        lines = wrap(text.replace(" ", "~"))
        return [line.replace("~", " ") for line in (lines if fits(lines) else wrap(text))]

    def latex(self) -> str:
        """For a display, with amsmath. The branches stand one below another."""
        text = self._written(_LATEX, r",\\ ").replace(r"\left\{", r"\left\{\begin{array}{l}")
        return text.replace(r"\right\}", r"\end{array}\right\}")
