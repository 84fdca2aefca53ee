"""From a network's snapped nodes to a short formula: choosing branches, their terms and their digits.

It is a greedy search that maximises log(mean reward) - price x characters, where the reward is a smooth count
of the detected states. Branches are added one at a time, and each is then chosen again beside the others. The
price falls from round to round, so that the three lines go first to the terms that detect most.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from witness.convex._formula import Branch, ConvexFormula, Terms, fits
from witness.convex._polish import mean_rewards, polish, thresholds
from witness.convex._proof import expected_threshold
from witness.quantum._products import letters

# The states of the family, and the branches that are tuned at once. Both are fixed, so as to compile once.
STATES, _CANDIDATES = 16_384, 32
# The share of the detected states that a character has to add.
_PRICES = 3e-3, 1e-3, 5e-4, 3e-4
# Weights are rounded to whole multiples of 1 over each of these, with the largest at 1.
_ROUNDINGS = 1, 10, 100
_FEWEST_TERMS, _MOST_TERMS = 2, 7


class _Start(NamedTuple):
    """The weights that a candidate branch begins with, and how many terms it may keep."""

    weights: np.ndarray
    most_terms: int


class _Candidate(NamedTuple):
    """A tuned branch, and the mean reward of the formula that it would join."""

    branch: Branch
    reward: float


def _envelope(branches: list[Branch]) -> np.ndarray:
    """For each term, the largest weight that any of the branches has."""
    weights = np.array([branch.weights for branch in branches])
    return np.take_along_axis(weights, abs(weights).argmax(0)[None], 0)[0]


@dataclasses.dataclass
class Search:
    """`values` (STATES, observables) are the family's, and `snapped` holds the network's nodes."""

    terms: Terms
    values: np.ndarray
    snapped: np.ndarray
    rng: np.random.Generator

    @functools.cached_property
    def _relabellings(self) -> list[list[int]]:
        """The orders that the observables take when each qubit's axes are renamed, or the qubits swapped."""
        names, found = self.terms.observables, []
        tables = [str.maketrans("XYZ", "".join(order)) for order in itertools.permutations("XYZ")]
        for first, second, way in itertools.product(tables, tables, (1, -1)):
            renamed = [(name[0].translate(first) + name[1].translate(second))[::way] for name in names]
            found += [list(map(names.index, renamed))] if set(renamed) == set(names) else []
        return found

    def _mirrored(self, weights: np.ndarray) -> np.ndarray:
        """A branch with the axes renamed and reversed at random, which keeps its threshold."""
        signs = np.column_stack([np.ones(2), self.rng.choice((-1, 1), (2, 3))])
        (first, second), forms = letters(self.terms.observables), self.terms.forms
        turn = np.diag(signs[0, first] * signs[1, second])[self.rng.choice(self._relabellings)]
        order = abs(forms @ turn.T @ forms.T / np.linalg.norm(forms, axis=1)).argmax(1)
        linear, absolute, squared = (weights[part] for part in self.terms.parts)
        return np.concatenate([linear @ turn, absolute[order], squared[order]])

    def _regrouped(self, weights: np.ndarray) -> np.ndarray:
        """A branch whose terms move at random between absolute values and the root, unlike in tuning."""
        linear, absolute, squared = (weights[part] for part in self.terms.parts)
        stays = self.rng.random(len(linear)) < self.rng.choice((0, 0.5))
        sizes = absolute + squared + np.pad(abs(linear) * ~stays, (0, len(absolute) - len(linear)))
        under = self.rng.random(len(sizes)) < self.rng.choice((0, 0.5, 0.8))
        return np.concatenate([linear * stays, sizes * ~under, sizes * under])

    def _varied(self, weights: np.ndarray) -> _Start:
        """A mutation of a branch: it gains small random terms, and may keep one more or fewer than it had."""
        weights = self._regrouped(weights) if self.rng.random() < 0.5 else weights
        offered = self.rng.random(len(weights)) < self.rng.choice((0, 0.15, 0.5))
        count = np.count_nonzero(weights) + self.rng.choice((-1, 0, 1) if offered.any() else (-1, 0))
        extended = np.where(weights != 0, weights, 0.2 * offered * self.rng.random(len(weights)))
        return _Start(extended, max(count, 1))

    def _starts(self, others: list[Branch], old: np.ndarray | None) -> list[_Start]:
        """Mutations of the `old` branch, symmetric images of the `others`, and the network's nodes."""
        starts = [self._varied(old) for _ in range(_CANDIDATES // 3)] if old is not None else []
        for branch in itertools.islice(itertools.cycle(others), _CANDIDATES // 4):
            mirrored = self._mirrored(branch.weights)
            starts.append(
                _Start(mirrored, int(np.count_nonzero(mirrored)))
                if len(starts) % 2
                else self._varied(mirrored)
            )
        for node in self.rng.choice(self.snapped, _CANDIDATES - len(starts)):
            # Lines, absolute values and roots can stand in for each other, so some candidates get only some.
            weights = node.copy()
            for part in self.rng.permutation(3)[: self.rng.integers(3)]:
                weights[self.terms.parts[part]] = 0
            weights = self._regrouped(weights) if self.rng.random() < 0.5 else weights
            starts.append(_Start(weights, int(self.rng.integers(_FEWEST_TERMS, _MOST_TERMS + 1))))
        return starts

    def _tuned(self, starts: list[_Start], others: np.ndarray) -> list[_Candidate]:
        """Each start tuned, in each of its roundings. `others` is the ratio of the other branches."""
        weights, most_terms = map(np.array, zip(*starts, strict=True))
        weights = polish(self.terms, weights, most_terms, self.values, others, self.rng)
        weights /= abs(weights).max(1, keepdims=True) + 1e-300
        found: list[_Candidate] = []
        for steps in _ROUNDINGS:
            rounded = np.round(weights * steps) / steps
            limits = expected_threshold(thresholds(self.terms, rounded, self.rng))
            rewards = mean_rewards(self.terms, np.float32(rounded / limits[:, None]), self.values, others)
            found += map(_Candidate, map(Branch, rounded, limits.tolist()), np.asarray(rewards).tolist())
        return [one for one in found if one.branch.weights.any() and math.isfinite(one.reward)]

    def _score(self, branches: list[Branch], price: float, reward: float | None = None) -> float:
        """The objective, or minus infinity for a formula over three lines. `reward` is the mean, if known."""
        if not branches:
            return -math.inf
        formula = ConvexFormula(self.terms, branches)
        if reward is None:
            # Empty candidates add nothing to the formula, and reuse the candidates' compiled program.
            nothing = np.zeros((_CANDIDATES, self.terms.size), np.float32)
            rewards = mean_rewards(self.terms, nothing, self.values, formula.ratio(self.values))
            reward = np.asarray(rewards).item(0)
        lines = formula.lines()
        return math.log(reward + 1e-30) - price * sum(map(len, lines)) if fits(lines) else -math.inf

    def _improved(self, branches: list[Branch], old: list[Branch], price: float) -> list[Branch]:
        """The best of the branches as they are, without the `old` ones, and with a new one in their place."""
        others = [branch for branch in branches if not any(branch is one for one in old)]
        starts = self._starts(others, _envelope(old) if old else None)
        options = [(one, self._score(one, price)) for one in (branches, others)]
        for branch, reward in self._tuned(starts, ConvexFormula(self.terms, others).ratio(self.values)):
            options.append(([*others, branch], self._score([*others, branch], price, reward)))
        return max(options, key=lambda option: option[1])[0]

    def _support(self, branch: Branch) -> tuple[int, ...]:
        """The observables that a branch reads."""
        return tuple(np.flatnonzero(self.terms.rows[branch.weights != 0].any(0)).tolist())

    def formula(self) -> ConvexFormula:
        """The best formula found that fits the lines, with estimated thresholds."""
        branches: list[Branch] = []
        for price in _PRICES:
            # New branches come first, since they change what the old ones are needed for.
            while len(branches) < len(branches := self._improved(branches, [], price)):
                pass
            for branch in branches:
                branches = self._improved(branches, [branch], price)
            # Branches on the same observables may be the facets of one absolute value, or of one root.
            for support in sorted({self._support(branch) for branch in branches}):
                facets = [branch for branch in branches if set(self._support(branch)) <= set(support)]
                branches = self._improved(branches, facets, price) if len(facets) > 1 else branches
        return ConvexFormula(self.terms, branches)

    def linear(self) -> ConvexFormula:
        """The best single linear witness found, from starts that point at states of the family."""
        count = len(self.terms.observables)
        rows = np.pad(
            self.rng.choice(self.values, _CANDIDATES) + 1e-3, ((0, 0), (0, self.terms.size - count))
        )
        found = self._tuned([_Start(row, count) for row in rows], np.zeros(STATES, np.float32))
        return ConvexFormula(self.terms, [max(found, key=lambda one: one.reward).branch])
