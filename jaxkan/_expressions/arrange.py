"""The order and the signs in which a person writes a tree. Its values stay the same."""

import math

from jaxkan._expressions.length import recognise
from jaxkan._expressions.tree import (
    MINUS_ONE,
    ONE,
    SIN,
    Call,
    Factor,
    Number,
    Sum,
    Term,
    inside,
)


def _is_negative(term: Term) -> bool:
    return term.coefficient.value < 0


def _under_one_root(term: Term) -> Term:
    """`sqrt(2*g*h)` for `sqrt(2)*sqrt(g)*sqrt(h)`."""
    roots = [f for f in term.factors if not f.power.free and f.power.value % 1 == 0.5]
    coefficient, within = term.coefficient, ONE
    size = abs(coefficient.value)
    if not coefficient.free and size < 1e100 and not recognise(size) and recognise(size**2):
        coefficient, within = Number(math.copysign(1, coefficient.value)), Number(size**2)
    if len(roots) < (2 if within == ONE else 1):
        return term
    power = 0.5 if any(f.power.value > 0 for f in roots) else -0.5
    factors = _factors_in_order([Factor(base, Number(p.value / power)) for base, p in roots])
    root = Factor(Sum((Term(Number(within.value ** (2 * power)), factors),)), Number(power))
    return Term(coefficient, (*(f for f in term.factors if f not in roots), root))


def is_below(factor: Factor) -> bool:
    """Whether it is written in the denominator. A fitted power keeps its sign, as in `x**-0.2`."""
    return factor.power.value < 0 and not factor.power.free


def _factors_in_order(factors: list[Factor] | tuple[Factor, ...]) -> tuple[Factor, ...]:
    """The numerator and then the denominator, each with its columns, then its brackets, then its calls."""
    return tuple(sorted(factors, key=lambda f: (is_below(f), isinstance(f.base, Call), type(f.base) is Sum)))


def _rank(term: Term) -> tuple[int, float]:
    """Polynomial terms come first, the highest degree leading, and a constant comes last."""
    if not term.factors:
        return 2, 0
    if all(isinstance(base, int) and power.value > 0 for base, power in term.factors):
        return 0, -sum(power.value for _, power in term.factors)
    return 1, 0


def _without_minus(term: Term) -> Term:
    """`(b - a)*c` for `-(a - b)*c`, if the term has such a difference."""
    for n, (base, power) in enumerate(term.factors):
        inner = inside(base)
        odd = not power.free and power.value % 2 == 1 and (not isinstance(base, Call) or base.function is SIN)
        if odd and inner is not None and any(map(_is_negative, inner.terms)):
            inner = _terms_in_order(inner.scaled(MINUS_ONE).terms)
            turned = Factor(Call(SIN, inner) if isinstance(base, Call) else inner, power)
            return Term(
                term.coefficient.times(MINUS_ONE), (*term.factors[:n], turned, *term.factors[n + 1 :])
            )
    return term


def _terms_in_order(terms: list[Term] | tuple[Term, ...]) -> Sum:
    terms = sorted(terms, key=_rank)
    if terms and terms[-1] == Term(ONE) and _rank(terms[0])[0]:
        # People write `x**2 + 1`, but `1 + v/c` and `1 + exp(x)`.
        terms.insert(0, terms.pop())
    if all(map(_is_negative, terms)):
        terms = [_without_minus(term) for term in terms]
    lead = next((n for n, term in enumerate(terms) if not _is_negative(term)), 0)
    return Sum((*terms[lead : lead + 1], *terms[:lead], *terms[lead + 1 :]))


def arranged(tree: Sum) -> Sum:
    """The tree in the order in which it is printed, with its roots joined, and no needless leading minus."""

    def factor(old: Factor) -> Factor:
        base = old.base
        if isinstance(base, Call):
            return Factor(Call(base.function, arranged(base.argument)), old.power)
        return old if isinstance(base, int) else Factor(arranged(base), old.power)

    terms = (_under_one_root(Term(c, tuple(map(factor, factors)))) for c, factors in tree.terms)
    return _terms_in_order([Term(c, _factors_in_order(factors)) for c, factors in terms])
