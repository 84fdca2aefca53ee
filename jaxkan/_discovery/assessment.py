"""The search's trees on all the rows: which is best, whether it is a law, and how well each predicts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._discovery import noise
from jaxkan._discovery.arguments import Table
from jaxkan._discovery.search import LONG
from jaxkan._discovery.stages import KAN_ROWS
from jaxkan._discovery.surrogate import fit_surrogate
from jaxkan._expressions.length import COLUMN, length
from jaxkan._expressions.refit import Fitted, Sample, refit
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import count_free
from jaxkan._expressions.tree import Sum, columns
from jaxkan._expressions.values import evaluate

# Where no short law fits, the best formula is chosen as if there were this few rows: halving the loss is
# then worth one more term. With all the rows it would always be the longest.
_APPROXIMATION_ROWS = 40
# A formula within this many nats of the best is at least a twentieth as likely.
_NEARLY = 3.0


class Candidate(NamedTuple):
    fitted: Fitted  # to all the rows
    held_out: np.ndarray  # its predictions of the last rows, made without them


class _Ranking(NamedTuple):
    cost: float  # the description length of the data by the best tree, comparable between weights
    judge: Judge
    outliers: np.ndarray
    trees: list[tuple[Sum, Fitted]]  # as they came and refitted, the best first


def _ranking(trees: Sequence[Sum], table: Table, weights: noise.Weights) -> _Ranking:
    sample = table.sample._replace(weight=weights.values)
    judge = Judge(sample, sample.positive, len(sample.y), noise.floor(sample, table.rounding))
    fits = [(tree, fitted) for tree in trees if (fitted := judge.fit(tree, 30, 1e-8)).loss < math.inf]
    fits.sort(key=lambda pair: judge.refined_score(pair[1]))
    return _Ranking(
        judge.refined_score(fits[0][1]) - np.log(weights.values).sum(), judge, weights.outliers, fits
    )


class Assessment:
    """Of trees that were found on the first `trained` rows of the table, and on the columns `used`."""

    def __init__(self, trees: Sequence[Sum], table: Table, trained: int, used: list[int], seed: int) -> None:
        self._table, self._given, self._trained = table, table.sample, trained
        fits = noise.fits_of(trees, self._given)
        # On few rows the kind of noise is as uncertain as the formula, so the two are chosen together.
        groups = [fits] if len(self._given.y) >= KAN_ROWS else [[fit] for fit in fits]
        rankings = [_ranking(trees, table, noise.weights(self._given, one, table.weighted)) for one in groups]
        _, judge, self.outliers, ranked = min(rankings, key=lambda ranking: ranking.cost)
        self.sample = judge.sample
        self.candidates = [Candidate(fitted, self._held_out(tree)) for tree, fitted in ranked]
        self.best = self.candidates[0]
        tree, exact = self.best.fitted.tree, self.best.fitted.loss < judge.floor
        pattern = 0.0 if exact else self._pattern(tree, used, seed)
        too_long = length(tree) > LONG + COLUMN * len(columns(tree))
        self.noise = 0.0 if exact and not too_long else self.error(tree) * math.sqrt(1 - pattern)
        self.rivals = [] if exact or pattern or too_long else self._rivals(judge)
        if pattern or too_long:
            judge.evidence = min(judge.evidence, _APPROXIMATION_ROWS)
            self.best = min(self.candidates, key=lambda one: judge.score(one.fitted))
            # Rows that lie far off an approximation are its own failures.
            self.outliers = np.zeros_like(self.outliers)
        self.is_law, self.verdict = self._verdict(exact, pattern, too_long)

    def _held_out(self, tree: Sum) -> np.ndarray:
        """If no rows were held out, each row is left out of a refit in turn."""
        x, rows = self.sample.x, np.arange(len(self.sample.y))
        if self._trained < len(rows):
            return evaluate(tree, x[:, self._trained :])
        return np.array([evaluate(refit(tree, self.sample.pick(rows != n), 10).tree, x)[n] for n in rows])

    def _rivals(self, judge: Judge) -> list[Candidate]:
        """Other functions that are nearly as likely as the best. Another way to write one is no rival."""
        limit, kept = judge.refined_score(self.best.fitted) + _NEARLY, [self.best]
        for one in self.candidates[1:]:
            new = all(abs(one.fitted.loss / other.fitted.loss - 1) > 1e-7 for other in kept)
            if new and judge.refined_score(one.fitted) < limit:
                kept.append(one)
        return kept[1:4]

    def _pattern(self, tree: Sum, used: list[int], seed: int) -> float:
        """The share of the squared residuals that a KAN predicts on new rows, if it is more than chance.

        On m new rows, chance gains about z**2 / m for a normal z. They are a fifth, and z is held to 3.5.
        """
        x, y, weight = self.sample.pick(~self.outliers)
        if len(y) < KAN_ROWS or not used:
            return 0.0
        residuals = Sample(x[used], weight * (y - evaluate(tree, x)), np.ones(len(y)))
        share = fit_surrogate(residuals, seed, logarithmic=False).gain
        return share if share > min(max(0.03, 60 / len(y)), 0.8) else 0.0

    def _verdict(self, exact: bool, pattern: float, too_long: bool) -> tuple[bool, str]:
        from scipy.special import chdtrc

        tree, kept = self.best.fitted.tree, self._given.pick(~self.outliers)
        if pattern:
            return False, "No short law fits: a KAN can still predict what the closest formula leaves."
        if too_long:
            return False, "No short law fits: only a long formula comes near the noise."
        if exact:
            return True, "It is exact, to rounding."
        freedom = max(len(kept.y) - count_free(tree), 1)
        reduced = kept.loss(tree) * len(kept.y) / freedom
        # Error bars are seldom right to a tenth, so a smaller excess is no fault of the formula.
        if self._table.has_bars and reduced > 1.2 and chdtrc(freedom, reduced * freedom) < 1e-4:
            return False, f"No short law fits within the error bars: reduced chi-square is {reduced:.3g}."
        if not columns(tree):
            return False, "No law was found: no formula predicts y better than a constant does."
        if len(kept.y) < KAN_ROWS:
            return (
                True,
                f"It is the shortest that fits. {len(kept.y)} rows are too few to check what it leaves.",
            )
        return True, "What it leaves looks like noise."

    def _rms(self, predicted: np.ndarray) -> float:
        """Of the errors on the last rows, under the user's weights and without the outliers."""
        rows = slice(len(self.outliers) - len(predicted), None)
        weight = (self._given.weight * ~self.outliers)[rows]
        found = float(np.linalg.norm(weight * (predicted - self._given.y[rows])) / np.linalg.norm(weight))
        return found if math.isfinite(found) else math.inf

    def error(self, tree: Sum) -> float:
        return self._rms(evaluate(tree, self._given.x))

    def held_out_error(self, candidate: Candidate) -> float:
        return self._rms(candidate.held_out)
