"""Shortening a snapped network's formula as a tree."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.length import coefficients, length
from jaxkan._expressions.refit import Fitted, Sample, refit
from jaxkan._expressions.rewrites import as_written, shortened
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import count_free, simplify
from jaxkan._expressions.tree import (
    LOG,
    ONE,
    Call,
    Factor,
    Number,
    Sum,
    Term,
    alone,
    free,
    terms,
    with_numbers,
    with_term,
)
from jaxkan._expressions.values import evaluate
from jaxkan._model.network import Network
from jaxkan._surgery.grids import spread_rows
from jaxkan._symbolic.conversion import to_forest, written_terms
from jaxkan._symbolic.forest import Forest

# A longer formula is an approximation, with no round constants to find, and the work grows as the cube.
MOST_TERMS = 40
_MOST_CONSTANTS = 30
# The budget for shortening one output, in the units of `Judge.work`.
_WORK = 2e5
# With more rows than this, a tree is shortened on a sample of half this many, and then refitted on all.
_FEW_ROWS = 1500


class Shortened(NamedTuple):
    score: float
    forest: Forest
    network: Network  # the one that the trees were read from


def _monomials(term: Term, highest: int = 2) -> Iterator[Term]:
    """The term with its brackets multiplied out, up to this power."""
    options = []
    for base, exponent in term.factors:
        if isinstance(base, Sum) and not exponent.free and exponent.value in range(1, highest + 1):
            options += [base.terms] * int(exponent.value)
        else:
            options.append((Term(ONE, (Factor(base, exponent),)),))
    for parts in itertools.islice(itertools.product(*options), 10 * _MOST_CONSTANTS):
        size = term.coefficient.value * math.prod(part.coefficient.value for part in parts)
        yield Term(free(size), tuple(factor for part in parts for factor in part.factors))


def _forms(tree: Sum, positive: Container[int]) -> Iterator[Sum]:
    """Yield the tree, and equivalent forms that no network's layout would produce."""
    yield tree
    # A network multiplies by a difference of squares. Expanding them reveals the product.
    opened = simplify(Sum(tuple(part for term in tree.terms for part in _monomials(term))), positive)
    if length(opened) != length(tree):
        yield opened
    # c log(u) + d is c log(k u).
    for n, (c, factors) in enumerate(tree.terms if tree.terms and not tree.terms[-1].factors else ()):
        base, shift = factors and factors[0].base, tree.terms[-1].coefficient.value / c.value
        if isinstance(base, Call) and base.function is LOG and factors == (Factor(base),) and abs(shift) < 10:
            scaled = alone(Call(LOG, base.argument.scaled(free(math.exp(shift)))), ONE, c)
            yield Sum((*tree.terms[:n], scaled, *tree.terms[n + 1 : -1]))
            return


class _Judge(Judge):
    """A `Judge` whose score also penalises cancellation between large terms.

    A network's terms are often nearly redundant. An unconstrained fit then drifts towards a limit such as `c
    - c*cos(x/sqrt(c))`, whose constants are huge and need many digits.
    """

    def _digits_lost(self, tree: Sum) -> float:
        """The precision lost to cancellation, in nats: log(size / (10 std(y))), summed over large terms."""
        x, y, _ = self.sample.pick(slice(None, None, len(self.sample.y) // 32 + 1))
        parts = (part for term in tree.terms for part in _monomials(term, highest=1))
        sizes = [abs(evaluate(Sum((part,)), x)).mean() for part in parts if part.factors and y.std()]
        return sum(math.log(size / (10 * y.std())) for size in sizes if size > 10 * y.std())

    def score(self, fitted: Fitted) -> float:
        # The constants inside a term lose those digits too.
        return super().score(fitted) + 3 * self._digits_lost(fitted.tree)

    def fit(self, tree: Sum, steps: int = 30, tolerance: float = 1e-3) -> Fitted:
        """Refit the tree. If that adds cancellation, also try with the outermost coefficients held fixed."""
        found = super().fit(tree, steps, tolerance)
        if self._digits_lost(found.tree) <= self._digits_lost(tree):
            return found
        held = refit(
            Sum(tuple(Term(Number(c.value, c.free and not f), f) for c, f in tree.terms)), self.sample, steps
        )
        pairs = zip(held.tree.terms, tree.terms, strict=True)
        released = Sum(tuple(Term(Number(c.value, old.coefficient.free), f) for (c, f), old in pairs))
        return min(found, Fitted(simplify(released, self.positive), held.loss), key=self.score)


def _without_idle_terms(fitted: Fitted, judge: Judge) -> Fitted:
    """Drop the terms whose removal improves the score without a refit, such as phases near 0.

    They are tried from the last to the first, so that the paths of the others stay valid.
    """
    tree, score = fitted.tree, judge.score(fitted)
    for path in sorted((path for path, _ in terms(tree)), reverse=True):
        trial = with_term(tree, path)
        if (lower := judge.score(Fitted(trial, judge.sample.loss(trial)))) < score:
            tree, score = trial, lower
    return fitted if tree is fitted.tree else judge.fit(simplify(tree, judge.positive))


@dataclasses.dataclass
class Shortener:
    """Shortens the formulas of networks for one problem.

    Attributes:
        samples: The rows, for each output.
        positive: The columns that are positive on every row.
        evidence: How many rows the loss counts for.
        floors: For each output, the loss that no formula could remove.
    """

    samples: list[Sample]
    positive: Container[int]
    evidence: float
    floors: np.ndarray

    @classmethod
    def of_values(
        cls, x: np.ndarray, y: np.ndarray, positive: Container[int], evidence: float, floors: np.ndarray
    ) -> "Shortener":
        columns = x.T.copy()
        return cls([Sample(columns, one, np.ones(len(x))) for one in y.T.copy()], positive, evidence, floors)

    @classmethod
    def of_logits(
        cls, x: np.ndarray, logits: np.ndarray, positive: Container[int], evidence: float, exclusive: bool
    ) -> "Shortener":
        """For formulas that are to stay near these logits. `exclusive` classes are each set against the rest.

        A change d in a logit L adds at most `tanh(L / 2) / (4 L) * d**2` to the expected cross-entropy
        (Jaakkola and Jordan 2000). With such weights and a floor of 1, that is `Judge`'s score.
        """
        columns, targets = x.T.copy(), logits.T.copy()
        samples = []
        for n, target in enumerate(targets):
            rest = np.logaddexp.reduce(np.delete(targets, n, 0)) if exclusive else 0
            odds = np.maximum(abs(target - rest), 1e-6)
            samples.append(Sample(columns, target, np.sqrt(np.tanh(odds / 2) / (2 * odds))))
        return cls(samples, positive, evidence, np.ones(len(samples)))

    def _shortest(self, tree: Sum, judge: Judge, most: int) -> Fitted:
        """The best shortening of any of the tree's forms.

        Those with over `most` free constants are skipped.
        """
        found, rows = [], len(judge.sample.y)
        for start in _forms(tree, self.positive):
            if count_free(start) > most or (fitted := judge.fit(start, 60)).loss == math.inf:
                continue
            if rows <= _FEW_ROWS:
                best = shortened(_without_idle_terms(fitted, judge), judge, _WORK)
            else:
                # Near a least-squares fit, the loss rises by the mean squared change in the fitted values.
                # Those values have no noise, so a few rows are enough to measure that.
                few = judge.sample.pick(spread_rows(rows, _FEW_ROWS // 2, judge.sample.x.T))
                few = few._replace(y=evaluate(fitted.tree, few.x))
                quick = dataclasses.replace(judge, sample=few, floor=judge.floor + fitted.loss)
                best = shortened(_without_idle_terms(fitted._replace(loss=0.0), quick), quick, _WORK)
            found.append(judge.fit(best.tree, 30, 1e-5))
        return min(found, key=judge.score, default=Fitted(tree, math.inf))

    def __call__(self, network: Network) -> Shortened | None:
        """None if the formula is too long for it."""
        if written_terms(network) > MOST_TERMS:
            return None
        # The terms of a single layer are not redundant, so that many more of them can be rounded quickly.
        most = _MOST_CONSTANTS if len(network.layers) > 1 else 4 * MOST_TERMS
        score, trees, outputs = 0.0, [], to_forest(network, share=False).outputs
        for tree, sample, floor in zip(outputs, self.samples, self.floors, strict=True):
            judge = _Judge(sample, self.positive, self.evidence, float(floor))
            best = self._shortest(simplify(tree, self.positive), judge, most)
            if best.loss == math.inf:
                return None
            score += judge.score(best)
            trees.append(as_written(best.tree, self.positive))
        return Shortened(score, Forest((), tuple(trees)), network)


def without_rounding_errors(forest: Forest, x: np.ndarray, rounding: np.ndarray) -> Forest:
    """For an exact formula of any length: constants become exact if no output moves by its `rounding`."""
    some, table = x[:: len(x) // 256 + 1].T, np.append(coefficients().values, 0)
    effects = np.sqrt(((forest.jacobian(some) / rounding[:, None]) ** 2).mean(2).max(1))
    numbers = []
    for value, effect in zip(forest.constants, effects, strict=True):
        nearest = math.copysign(table[abs(table - abs(value)).argmin()], value)
        numbers.append(Number(nearest) if effect > 0 and abs(value - nearest) * effect < 1 else free(value))
    if all(number.free for number in numbers):
        return forest
    supply = iter(numbers)
    return Forest(*(tuple(simplify(with_numbers(tree, supply)) for tree in trees) for trees in forest))
