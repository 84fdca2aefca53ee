"""Writing a fitted tree so that its constants suit the range of its rows. Its values stay the same."""

import math

import numpy as np

from jaxkan._expressions.simplify import is_call
from jaxkan._expressions.tree import (
    COS,
    EXP,
    MINUS_ONE,
    ONE,
    SIN,
    Call,
    Factor,
    Number,
    Sum,
    Term,
    alone,
    free,
    map_terms,
    total,
)
from jaxkan._expressions.values import evaluate

# A column is measured from an origin of its own where it lies this many of its spans from 0.
_FAR = 3.0
# A bracket is written as a correction to 1 where it stays this near to its constant.
_SLIGHT = 0.1


def _recentred(term: Term, n: int, x: np.ndarray) -> Term:
    """`exp(-0.15*(year - 1986))` for `2.4e129*exp(-0.15*year)`, and likewise in a call that has a shift."""
    call, power = term.factors[n]
    if not isinstance(call, Call) or call.function in (SIN, COS):
        return term
    (rate, factors), *rest = call.argument.terms
    if len(factors) != 1 or any(other.factors for other in rest):
        return term
    ((column, degree),) = factors
    if not isinstance(column, int) or degree != ONE or abs(x[column]).min() < _FAR * np.ptp(x[column]):
        return term
    coefficient, shift = term.coefficient, rest[0].coefficient if rest else Number(0.0)
    movable = is_call(call, EXP) and power == ONE and coefficient.value != 0
    if movable and (coefficient.free or shift.free):
        shift = free(shift.value + math.log(abs(coefficient.value)))
        coefficient = Number(math.copysign(1, coefficient.value))
    if not shift.free or abs(rate.value) == 1:
        return term
    origin, low, span = free(-shift.value / rate.value), x[column].min(), np.ptp(x[column])
    if not low <= origin.value <= low + span:
        if not movable:
            return term
        # The exponential is 1 nowhere among the rows, so a round number near their start serves instead.
        start = round(float(low), -math.floor(math.log10(span)))
        coefficient = free(coefficient.value * np.exp(rate.value * (start - origin.value)))
        origin = Number(start)
    inner = total(alone(total(alone(column), Term(origin.times(MINUS_ONE))), ONE, rate))
    new = Factor(Call(call.function, inner), power)
    return Term(coefficient, (*term.factors[:n], new, *term.factors[n + 1 :]))


def _as_correction(term: Term, n: int, x: np.ndarray) -> Term:
    """`2.36*x/(1 - 0.00137*x)` for `1720*x/(730 - x)`, where x stays far below 730."""
    inner, power = term.factors[n]
    if not (isinstance(inner, Sum) and len(inner.terms) == 2 and term.coefficient.free):
        return term
    (slope, factors), (constant, others) = inner.terms
    if others or slope.free or not constant.free or len(term.factors) == 1:
        return term
    scale = np.float64(constant.value) ** power.value
    if not (abs(evaluate(inner, x) / constant.value - 1).max() < _SLIGHT and 0 < abs(scale) < math.inf):
        return term
    new = Factor(total(Term(ONE), Term(free(slope.value / constant.value), factors)), power)
    return Term(free(term.coefficient.value * scale), (*term.factors[:n], new, *term.factors[n + 1 :]))


@np.errstate(all="ignore")
def suited(tree: Sum, x: np.ndarray) -> Sum:
    """The same function with no more free constants, for columns x (in_features, n)."""

    def rewrite(term: Term) -> Term:
        for n in range(len(term.factors)):
            term = _as_correction(_recentred(term, n, x), n, x)
        return term

    return map_terms(tree, rewrite)
