"""From a network's snapped nodes to a short formula: choosing branches, their terms and their digits.

Branches are added one at a time, and each is then chosen again beside the others. A change must pay for
its characters, at a price that falls, so that the room goes to the terms that detect most.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from witness.convex._formula import Branch, ConvexFormula, Terms, fits
from witness.convex._polish import mean_rewards, polish, thresholds
from witness.convex._proof import expected_threshold
from witness.quantum._products import letters

STATES = 16_384
_CANDIDATES = 32
# The share of the detected states that a character has to add.
_PRICES = 3e-3, 1e-3, 5e-4, 3e-4
# Weights are rounded to whole multiples of 1 over each of these, with the largest at 1.
_ROUNDINGS = 1, 10, 100
_FEWEST_TERMS, _MOST_TERMS = 2, 7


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
        """A branch with each form at random an absolute value or under the root. No small step does that."""
        linear, absolute, squared = (weights[part] for part in self.terms.parts)
        stays = self.rng.random(len(linear)) < self.rng.choice((0, 0.5))
        sizes = absolute + squared + np.pad(abs(linear) * ~stays, (0, len(absolute) - len(linear)))
        under = self.rng.random(len(sizes)) < self.rng.choice((0, 0.5, 0.8))
        return np.concatenate([linear * stays, sizes * ~under, sizes * under])

    def _varied(self, weights: np.ndarray) -> tuple[np.ndarray, int]:
        """A branch with other terms to choose from, and about as many to keep."""
        weights = self._regrouped(weights) if self.rng.random() < 0.5 else weights
        offered = self.rng.random(len(weights)) < self.rng.choice((0, 0.15, 0.5))
        count = np.count_nonzero(weights) + self.rng.choice((-1, 0, 1) if offered.any() else (-1, 0))
        return np.where(weights != 0, weights, 0.2 * offered * self.rng.random(len(weights))), max(count, 1)

    def _starts(self, others: list[Branch], old: np.ndarray | None) -> list[tuple[np.ndarray, int]]:
        """The weights that candidates begin with, and how many terms each may keep."""
        starts = [self._varied(old) for _ in range(_CANDIDATES // 3)] if old is not None else []
        for branch in itertools.islice(itertools.cycle(others), _CANDIDATES // 4):
            mirrored = self._mirrored(branch.weights)
            starts.append(
                (mirrored, int(np.count_nonzero(mirrored))) if len(starts) % 2 else self._varied(mirrored)
            )
        for node in self.rng.choice(self.snapped, _CANDIDATES - len(starts)):
            # Lines, absolute values and roots can stand in for each other, so some candidates get only some.
            weights = node.copy()
            for part in self.rng.permutation(3)[: self.rng.integers(3)]:
                weights[self.terms.parts[part]] = 0
            weights = self._regrouped(weights) if self.rng.random() < 0.5 else weights
            starts.append((weights, int(self.rng.integers(_FEWEST_TERMS, _MOST_TERMS + 1))))
        return starts

    def _tuned(self, starts: list[tuple[np.ndarray, int]], others: np.ndarray) -> list[tuple[Branch, float]]:
        """Each start polished, in each of its roundings, with the mean reward beside the other branches."""
        weights, most_terms = map(np.array, zip(*starts, strict=True))
        weights = polish(self.terms, weights, most_terms, self.values, others, self.rng)
        weights /= abs(weights).max(1, keepdims=True) + 1e-300
        found: list[tuple[Branch, float]] = []
        for steps in _ROUNDINGS:
            rounded = np.round(weights * steps) / steps
            tops = expected_threshold(thresholds(self.terms, rounded, self.rng))
            rewards = mean_rewards(self.terms, np.float32(rounded / tops[:, None]), self.values, others)
            found += zip(map(Branch, rounded, tops.tolist()), np.asarray(rewards).tolist(), strict=True)
        return [(branch, worth) for branch, worth in found if branch.weights.any() and math.isfinite(worth)]

    def _score(self, branches: list[Branch], price: float, worth: float | None = None) -> float:
        if not branches:
            return -math.inf
        formula = ConvexFormula(self.terms, branches)
        if worth is None:
            # The shape of the candidates, whose program is already compiled.
            nothing = np.zeros((_CANDIDATES, self.terms.size), np.float32)
            rewards = mean_rewards(self.terms, nothing, self.values, formula.ratio(self.values))
            worth = np.asarray(rewards).item(0)
        lines = formula.lines()
        return math.log(worth + 1e-30) - price * sum(map(len, lines)) if fits(lines) else -math.inf

    def _improved(self, branches: list[Branch], old: list[Branch], price: float) -> list[Branch]:
        """The best of the branches as they are, without the `old` ones, and with a new one in their place."""
        others = [branch for branch in branches if not any(branch is one for one in old)]
        starts = self._starts(others, _envelope(old) if old else None)
        options = [(one, self._score(one, price)) for one in (branches, others)]
        for branch, worth in self._tuned(starts, ConvexFormula(self.terms, others).ratio(self.values)):
            options.append(([*others, branch], self._score([*others, branch], price, worth)))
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
        found = self._tuned([(row, count) for row in rows], np.zeros(STATES, np.float32))
        return ConvexFormula(self.terms, [max(found, key=lambda option: option[1])[0]])
