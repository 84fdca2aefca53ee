"""The search's trees on all the rows: which is best, whether it is a law, and how well each predicts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._discovery import doubts, noise
from jaxkan._discovery.arguments import FEWEST_ROWS, Table
from jaxkan._discovery.search import LONG
from jaxkan._discovery.stages import KAN_ROWS
from jaxkan._expressions.length import COLUMN, length
from jaxkan._expressions.refit import Fitted, refit
from jaxkan._expressions.rewrites import unrounded
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import count_free
from jaxkan._expressions.tree import Sum, columns, outline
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
    weights: noise.Weights
    fits: list[Fitted]  # the best first


def _ranking(trees: Sequence[Sum], table: Table, weights: noise.Weights) -> _Ranking:
    sample = table.sample._replace(weight=weights.values)
    judge = Judge(sample, sample.positive, len(sample.y), noise.floor(sample, table.rounding))
    fits = [fitted for tree in trees if (fitted := judge.fit(tree, 30, 1e-8)).loss < math.inf]
    fits.sort(key=judge.refined_score)
    return _Ranking(judge.refined_score(fits[0]) - np.log(weights.values).sum(), judge, weights, fits)


class Assessment:
    """Of trees that were found on the first `trained` rows of the table, and on the columns `used`."""

    def __init__(self, trees: Sequence[Sum], table: Table, trained: int, used: list[int], seed: int) -> None:
        self._table, self._given, self._trained = table, table.sample, trained
        fits = noise.fits_of(trees, self._given)
        # On few rows the kind of noise is as uncertain as the formula, so the two are chosen together.
        groups = [fits] if len(self._given.y) >= KAN_ROWS else [[fit] for fit in fits]
        rankings = [_ranking(trees, table, noise.weights(self._given, one, table.weighted)) for one in groups]
        _, judge, weights, ranked = min(rankings, key=lambda ranking: ranking.cost)
        self._judge, self.sample, self.outliers = judge, judge.sample, weights.outliers
        self._together = int(weights.together.sum())
        self.candidates = list(map(self._candidate, ranked))
        self.best = self.candidates[0]
        tree, exact = self.best.fitted.tree, self.best.fitted.loss < judge.floor
        pattern = 0.0 if exact else doubts.pattern(tree, self.sample.pick(~self.outliers), used, seed)
        too_long = length(tree) > LONG + COLUMN * len(columns(tree))
        self.noise = 0.0 if exact and not too_long else self.error(tree) * math.sqrt(1 - pattern)
        self.rivals = [] if exact or pattern or too_long else self._rivals()
        if pattern or too_long:
            judge.evidence = min(judge.evidence, _APPROXIMATION_ROWS)
            self.best = min(self.candidates, key=lambda one: judge.score(one.fitted))
            # Rows that lie far off an approximation are its own failures.
            self.outliers = np.zeros_like(self.outliers)
        self.is_law, self.verdict = self._verdict(exact, pattern, too_long)

    def _candidate(self, fitted: Fitted) -> Candidate:
        """If no rows were held out, each row is left out of a refit in turn."""
        x, rows = self.sample.x, np.arange(len(self.sample.y))

        def without(out: np.ndarray) -> np.ndarray:
            return evaluate(refit(fitted.tree, self.sample.pick(~out), 10).tree, x[:, out])

        outs = [rows >= self._trained] if self._trained < len(rows) else [rows == n for n in rows]
        return Candidate(fitted, np.concatenate(list(map(without, outs))))

    def unrounded(self) -> Candidate:
        """The best formula with its exact numbers fitted too."""
        found = self._judge.fit(unrounded(self.best.fitted.tree, self._judge.positive), 30, 1e-8)
        return self._candidate(found) if found.loss < math.inf else self.best

    def _rivals(self) -> list[Candidate]:
        """Other functions that are nearly as likely as the best, if it is no constant.

        A constant is no rival, nor is another way to write a formula, or to round its coefficients.
        """
        judge, kept = self._judge, [self.best]
        limit = judge.refined_score(self.best.fitted) + _NEARLY

        def differ(first: Fitted, second: Fitted) -> bool:
            forms = {outline(unrounded(one.tree, judge.positive)) for one in (first, second)}
            return len(forms) > 1 and not math.isclose(first.loss, second.loss, rel_tol=1e-7)

        for one in self.candidates[1:] if columns(self.best.fitted.tree) else ():
            likely = columns(one.fitted.tree) and judge.refined_score(one.fitted) < limit
            if likely and all(differ(one.fitted, other.fitted) for other in kept):
                kept.append(one)
        return kept[1:4]

    def _verdict(self, exact: bool, pattern: float, too_long: bool) -> tuple[bool, str]:
        from scipy.special import chdtrc

        tree, kept = self.best.fitted.tree, self._given.pick(~self.outliers)
        if pattern:
            return False, "No short law fits: what the closest formula leaves can still be predicted."
        if too_long:
            return False, "No short law fits: only a long formula comes near the noise."
        if self._together:
            return False, (
                f"No short law fits all the rows: {self._together:,} of the outliers lie side by side, "
                "so they may be a feature that it misses."
            )
        used = sorted(columns(tree))
        # A formula must predict two settings more than its constants could be tuned to.
        count = len(doubts.settings(kept.x[used])[0]) if used else math.inf
        if count < max(FEWEST_ROWS, count_free(tree) + 2):
            return False, f"No law was shown: {count} different values of its inputs are too few to test it."
        if exact:
            return True, "It is exact, to rounding."
        freedom = max(len(kept.y) - count_free(tree), 1)
        reduced = kept.loss(tree) * len(kept.y) / freedom
        # Error bars are seldom right to a tenth, so a smaller excess is no fault of the formula.
        if self._table.has_bars and reduced > 1.2 and chdtrc(freedom, reduced * freedom) < 1e-4:
            return False, f"No short law fits within the error bars: reduced chi-square is {reduced:.3g}."
        if not used:
            return False, "No law was found: no formula predicts y better than a constant does."
        walk = doubts.walk_score(self.sample._replace(x=self.sample.x[used]))
        if walk < self._judge.refined_score(self.best.fitted):
            return False, "No law was shown: a random walk describes these rows as briefly as any formula."
        if len(kept.y) < KAN_ROWS:
            return True, f"It is the shortest that fits. {len(kept.y)} rows are too few to be sure of it."
        return True, "What it leaves looks like noise."

    def least_noise(self) -> np.ndarray:
        """The standard deviation that each row has however small its residual: its error bar, or rounding."""
        rounding = math.sqrt(self._judge.floor) / self.sample.weight
        return np.maximum(rounding, 1 / self._given.weight) if self._table.has_bars else rounding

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
