"""Making exact those constants that the data cannot tell from 0, a small fraction or a multiple of pi."""

import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from jaxkan._expressions import length as lengths
from jaxkan._expressions.refit import Fitted, Sample, refit, sensitivity
from jaxkan._expressions.simplify import count_free, simplify
from jaxkan._expressions.tree import Number, Slot, Sum, slots, with_numbers

# A constant of unknown size is spread over about four orders of magnitude, or 10 in its logarithm.
_LOG_RANGE = 10.0
# Even a constant that is barely determined costs this many nats, so that it is never worth adding.
_FEWEST_DIGITS = 5.0
# A constant whose error is over this share of its size is ill determined. Its formula is near a limit in
# which it is a simpler one, as (x + c)**-p is near an exponential, and it pays these nats on top.
_VAGUE, _VAGUENESS = 1 / 3, 3.0
# `length` prices the symbols that are written, but not each choice to write none: no coefficient, no
# power, no further factor. Those add about this share, which matters when thousands of trees compete.
_UNPRICED = 0.35
# How often `Judge.rounded` refits in vain before it gives up.
_FAILURES = 3


class _Option(NamedTuple):
    gain: float
    slot: int
    value: float


def _digits(slot: Slot, size: float, error: float) -> float:
    """The nats that it takes to write a constant to within its standard error."""
    size = max(size, error, slot.factor is not None)
    return math.log(_LOG_RANGE * size / (math.sqrt(2 * math.pi) * error + 1e-300))


def _symbols(tree: Sum) -> float:
    """The tree's length without its free constants."""
    return lengths.length(tree) - lengths.FREE * count_free(tree)


def rough_length(tree: Sum) -> float:
    """The least that `Judge.refined_score` charges for a tree of this form."""
    return (1 + _UNPRICED) * _symbols(tree) + _FEWEST_DIGITS * count_free(tree)


@dataclasses.dataclass
class Judge:
    """Fits trees to rows, and scores them by minimum description length (Rissanen 1978).

    The score is `evidence / 2 * log(loss + floor) + length(tree)`, in nats, and lower is better.

    Attributes:
        sample: The rows.
        positive: The columns that are positive on every row.
        evidence: How many independent rows the loss counts for. Fewer than there are favour short trees.
        floor: The loss that rounding alone would leave.
        work: The work of the fits so far, in about microseconds. No clock is read, so that results repeat.
    """

    sample: Sample
    positive: Container[int]
    evidence: float
    floor: float
    work: float = 0.0

    def score(self, fitted: Fitted) -> float:
        return self.evidence / 2 * math.log(fitted.loss + self.floor) + lengths.length(fitted.tree)

    @np.errstate(all="ignore")
    def refined_score(self, fitted: Fitted) -> float:
        """The score with each free constant paying for its own digits, as in Laplace's approximation.

        At one price for all, a formula whose rough constants happen to be fractions would beat the law,
        and on few rows a formula could buy a close fit with precise constants. Constants that make up for
        one another are each vague, but must be written to match, so each pays given those after it.
        """
        score = self.score(fitted) + _UNPRICED * _symbols(fitted.tree)
        covariance = sensitivity(fitted.tree, self.sample) * (fitted.loss + self.floor)
        errors = np.sqrt(covariance.diagonal())
        for n, slot in reversed(list(enumerate(slots(fitted.tree)))):
            size = abs(slot.number.value)
            if slot.factor:
                score += lengths.large_power_length(size)
            # A coefficient is vague whenever its term's other constants are, and they have paid for that.
            if errors[n] > _VAGUE * size and (slot.factor or count_free(Sum((slot.term,))) == 1):
                score += _VAGUENESS
            if 0 < covariance[n, n] < math.inf:
                score += max(_digits(slot, size, math.sqrt(covariance[n, n])), _FEWEST_DIGITS) - lengths.FREE
                covariance = covariance - np.outer(covariance[n] / covariance[n, n], covariance[n])
        return score

    def fit(self, tree: Sum, steps: int = 30, tolerance: float = 1e-3) -> Fitted:
        """The tree refitted, in its normal form."""
        found = refit(tree, self.sample, steps, tolerance)
        self.work += (found.passes + 4) * (30 + lengths.length(tree) * (1 + len(self.sample.y) / 1500))
        if found.loss == math.inf:
            return found
        tree = simplify(found.tree, self.positive)
        # The loss is of the tree as written, whose constants may overflow where the centred ones did not.
        return Fitted(tree, self.sample.loss(tree))

    def _option(self, n: int, slot: Slot, value: float, spread: float, squares: float) -> _Option:
        """The best exact value for one constant, by the quadratic model of the loss around the fit.

        Fixing it at t raises the sum of squares by (value - t)**2 / spread, once the others have adapted.
        """
        power, size = slot.factor is not None, abs(value)
        table = lengths.powers() if power else lengths.coefficients()
        error = math.sqrt(spread * squares / self.evidence)
        # A roughly known constant is short to write, and lies near some fraction or other by chance.
        digits = _digits(slot, size, error)
        rise = self.evidence / 2 * np.log1p((table.values - size) ** 2 / (spread * squares))
        gains = (
            np.minimum(digits - table.lengths, lengths.FREE - np.minimum(table.lengths, lengths.FREE - 0.5))
            - rise
        )
        best = int(gains.argmax())
        saved = (
            lengths.factor_length(slot.factor)
            if slot.factor
            else lengths.term_length(slot.term) + lengths.ADDITION
        )
        at_zero = saved - self.evidence / 2 * math.log1p(size**2 / (spread * squares))
        if at_zero > gains[best] and not slot.only:
            return _Option(at_zero, n, 0.0)
        return _Option(float(gains[best]), n, math.copysign(table.values[best], value))

    @np.errstate(all="ignore")
    def _roundings(self, fitted: Fitted, refused: Container[tuple[int, float]]) -> list[tuple[_Option, Sum]]:
        """Trees with one more exact constant each, the surest first, and the rest moved to make up for it.

        This is sequential conditional rounding, as in the integer bootstrapping of satellite positioning.
        """
        found, rows = list(slots(fitted.tree)), len(self.sample.y)
        self.work += 200 + len(found) ** 2 * 8 + lengths.length(fitted.tree) * rows / 500
        values = np.array([slot.number.value for slot in found])
        matrix, squares = sensitivity(fitted.tree, self.sample), (fitted.loss + self.floor) * rows
        loose = np.ones(len(found), bool)
        steps: list[tuple[_Option, Sum]] = []
        while True:
            options = [
                self._option(n, found[n], values[n], matrix[n, n], squares)
                for n in np.flatnonzero(loose).tolist()
                if 1e-250 < matrix[n, n] * squares < 1e250 and abs(values[n]) < 1e100
            ]
            best = max((o for o in options if (o.slot, o.value) not in refused), default=None)
            if best is None or not best.gain > 0:
                return steps
            column, change = matrix[best.slot] / matrix[best.slot, best.slot], best.value - values[best.slot]
            squares += change**2 / matrix[best.slot, best.slot]
            values[loose] += column[loose] * change
            matrix = matrix - np.outer(column, matrix[best.slot])
            values[best.slot], loose[best.slot] = best.value, False
            # A coefficient follows a power far from linearly, so the refit finds the free ones afresh.
            numbers = [
                Number(s.number.value if free and not 0.5 < v / (s.number.value or 1) < 2 else v, free)
                for s, v, free in zip(found, values.tolist(), loose.tolist(), strict=True)
            ]
            steps.append((best, with_numbers(fitted.tree, numbers)))

    def rounded(self, fitted: Fitted, failures: int = _FAILURES) -> Fitted:
        """With as many constants made exact as lower the score. Every rounding is confirmed by a refit."""
        refused: set[tuple[int, float]] = set()
        while fitted.loss < math.inf and len(refused) < failures:
            steps = self._roundings(fitted, refused)
            if not steps:
                break
            for count in sorted({len(steps), (len(steps) + 1) // 2, 1}, reverse=True):
                trial = self.fit(simplify(steps[count - 1][1], self.positive), 12)
                if self.score(trial) < self.score(fitted):
                    fitted, refused = trial, set()
                    break
            else:
                refused.add(steps[0][0][1:])
        return fitted
