"""A normal form for trees. It keeps their values, and never adds a free constant."""

import math
from collections.abc import Container, Iterable

import numpy as np

from jaxkan._expressions.length import factor_length
from jaxkan._expressions.tree import (
    COS,
    EXP,
    LOG,
    MINUS_ONE,
    ONE,
    SIN,
    ZERO,
    Base,
    Call,
    Factor,
    Number,
    Sum,
    Term,
    alone,
    outline,
    product_outline,
    slots,
)
from jaxkan._model.functions import FUNCTIONS, Function

_ODD = {SIN, *(FUNCTIONS[name] for name in ("tan", "tanh", "arctan", "arcsin", "arctanh", "sign"))}
_ABS = FUNCTIONS["abs"]
_EVEN = {COS, _ABS}
# A constant leaves an exponential only if the coefficient stays within 13 orders of magnitude.
_LARGEST_SHIFT = 30.0


def is_positive(base: Base, positive: Container[int]) -> bool:
    """Whether its form shows that it is positive, given the columns that are."""
    if isinstance(base, int):
        return base in positive
    if isinstance(base, Call):
        return base.function is EXP
    return all(c.value > 0 and all(is_positive(b, positive) for b, _ in factors) for c, factors in base.terms)


def _is_whole(number: Number) -> bool:
    return not number.free and number.value % 1 == 0


def _raised(number: Number, power: Number) -> Number:
    if number == ONE:
        return ONE
    return Number(float(np.float64(number.value) ** power.value), number.free or power.free)


def _call(call: Call, positive: Container[int]) -> Term:
    """The call as a term: a sign or a constant that can leave its argument becomes the coefficient."""
    function, argument, coefficient = call.function, _sum(call.argument.terms, positive), ONE
    varying = Sum(tuple(term for term in argument.terms if term.factors))
    shift = next((term.coefficient for term in argument.terms if not term.factors), ZERO)
    if not varying.terms:
        return Term(Number(float(function.formula(np, np.float64(shift.value))), shift.free))
    if function is EXP:
        logs = [t for t in varying.terms if len(t.factors) == 1 and _is_log(t.factors[0])]
        rest = [t for t in argument.terms if t not in logs]
        if shift != ZERO and abs(shift.value) < _LARGEST_SHIFT:
            coefficient, rest = Number(math.exp(shift.value), shift.free), [t for t in rest if t.factors]
        powers = [Factor(b.argument, c) for c, ((b, _),) in logs if isinstance(b, Call)]
        return Term(coefficient, (*powers, *([Factor(Call(EXP, Sum(tuple(rest))))] if rest else [])))
    if function is _ABS and len(argument.terms) == 1:
        ((size, factors),) = argument.terms
        stay = tuple(f for f in factors if not is_positive(f.base, positive))
        kept = (Factor(Call(_ABS, Sum((Term(ONE, stay),)))),) if stay else ()
        return Term(Number(abs(size.value), size.free), tuple(f for f in factors if f not in stay) + kept)
    if (function in _ODD or function in _EVEN) and varying.terms[0].coefficient.value < 0:
        argument, varying, shift = (
            argument.scaled(MINUS_ONE),
            varying.scaled(MINUS_ONE),
            shift.times(MINUS_ONE),
        )
        coefficient = MINUS_ONE if function in _ODD else ONE
    if function in (SIN, COS) and shift.free and math.isfinite(shift.value):
        # Quarter turns change a sine into a cosine or flip its sign, which leaves the phase nearest to 0.
        turns = round(shift.value / (math.pi / 2))
        argument = Sum((*varying.terms, Term(Number(shift.value - turns * math.pi / 2, True))))
        turns += function is COS
        function = COS if turns % 2 else SIN
        coefficient = coefficient.times(MINUS_ONE if turns % 4 >= 2 else ONE)
    return alone(Call(function, argument), ONE, coefficient)


def is_call(base: Base, function: Function) -> bool:
    return isinstance(base, Call) and base.function is function


def _is_log(factor: Factor) -> bool:
    return is_call(factor.base, LOG) and factor.power == ONE


def pivot(inner: Sum) -> Term:
    """The term whose coefficient a person makes 1: `x` in `x + 1.9`, and else a constant or the first."""
    first, last = inner.terms[0], inner.terms[-1]
    plain = len(inner.terms) == 2 and len(first.factors) == 1 and isinstance(first.factors[0].base, int)
    return first if last.factors or (plain and first.factors[0].power.value > 0) else last


def _bracket(inner: Sum, power: Number, positive: Container[int]) -> Term:
    """`inner ** power` as a term, with what can leave the brackets outside them."""
    whole = _is_whole(power)
    if not inner.terms:
        return Term(_raised(ZERO, power))
    if len(inner.terms) == 1:
        ((coefficient, factors),) = inner.terms
        # Under a root, a factor of unknown sign stays: the root of x**2 is not x.
        stay = tuple(f for f in factors if not (whole or is_positive(f.base, positive)))
        if len(stay) == 1 and (coefficient.value > 0 or stay[0].power.value % 2 == 1):
            # One such factor can leave if it takes the sign with it, or as its size if its power is even.
            ((base, own),) = stay
            if coefficient.value < 0 and isinstance(base, Sum) and len(base.terms) > 1:
                base, coefficient = base.scaled(MINUS_ONE), coefficient.times(MINUS_ONE)
            elif own.value % 2 == 0 and not is_call(base, _ABS):
                base = Call(_ABS, Sum(_opened(alone(base))))
            if coefficient.value > 0:
                factors, stay = tuple(Factor(base, own) if f in stay else f for f in factors), ()
        sign = Number(math.copysign(1, coefficient.value)) if stay else ONE
        leave = tuple(Factor(f.base, f.power.times(power)) for f in factors if f not in stay)
        kept = (Factor(Sum((Term(sign, stay),)), power),) if stay else ()
        return Term(_raised(coefficient.times(sign), power), leave + kept)
    scale = ONE
    if all(term.coefficient.free for term in inner.terms):
        lead = pivot(inner)
        size = lead.coefficient.value if whole else abs(lead.coefficient.value)
        inner = Sum(
            tuple(
                Term(Number(term.coefficient.value / size, term is not lead), term.factors)
                for term in inner.terms
            )
        )
        scale = _raised(Number(size, True), power)
    if whole and pivot(inner).coefficient.value < 0:
        inner, scale = inner.scaled(MINUS_ONE), scale.times(_raised(MINUS_ONE, power))
    return alone(inner, power, scale)


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    powers: dict[Base, Number] = {}
    for base, power in factors:
        powers[base] = powers[base].plus(power) if base in powers else power
    kept = [Factor(base, power) for base, power in powers.items() if power != ZERO]
    return tuple(sorted(kept, key=lambda factor: outline(factor.base)) if len(kept) > 1 else kept)


def shifted(inner: Sum, base: Base, by: Number) -> Sum:
    """The sum with each term divided by `base ** by`."""
    divisor = Factor(base, by.times(MINUS_ONE))
    return Sum(tuple(Term(c, _merged((*factors, divisor))) for c, factors in inner.terms))


def _shortest_shift(term: Term, positive: Container[int]) -> Term | None:
    """The term with a power moved into or out of one of its brackets, if that makes it shorter."""
    for n, (inner, power) in enumerate(term.factors):
        if not isinstance(inner, Sum) or len(inner.terms) < 2:
            continue
        rows = [dict(factors) for _, factors in inner.terms]
        for base in dict.fromkeys(base for row in rows for base in row):
            within, outside = [row.get(base, ZERO) for row in rows], dict(term.factors).get(base, ZERO)
            if power.free or any(p.free for p in within):
                continue

            def cost(
                by: Number,
                base: Base = base,
                within: list[Number] = within,
                outside: Number = outside,
                power: Number = power,
            ) -> float:
                found = [p.plus(by.times(MINUS_ONE)) for p in within] + [outside.plus(by.times(power))]
                return sum(factor_length(Factor(base, p)) for p in found if p != ZERO)

            # A base that may be 0 or negative is never moved into a denominator, nor out of a root.
            safe = is_positive(base, positive)
            options = within if safe else [min(within)] if _is_whole(power) else []
            best = min(options, key=cost, default=ZERO)
            if cost(best) < cost(ZERO) - 1e-9:
                moved = Factor(shifted(inner, base, best), power), Factor(base, best.times(power))
                return Term(term.coefficient, (*term.factors[:n], *moved, *term.factors[n + 1 :]))
    return None


def _term(term: Term, positive: Container[int]) -> Term:
    coefficient, factors, again = term.coefficient, [], False
    exponent: list[Term] = []
    for base, power in term.factors:
        if isinstance(base, int):
            factors.append(Factor(base, power))
        elif power == ZERO:
            continue
        elif isinstance(base, Call) and base.function is EXP and not power.free:
            exponent += base.argument.scaled(power).terms
        else:
            inner = Sum((_call(base, positive),)) if isinstance(base, Call) else _sum(base.terms, positive)
            found = _bracket(inner, power, positive)
            coefficient = coefficient.times(found.coefficient)
            factors += found.factors
            # Exponentials that came out of brackets have yet to join the term's own.
            again |= isinstance(base, Sum) and any(
                isinstance(b, Call) and b.function is EXP and not p.free for b, p in found.factors
            )
    if exponent:
        found = _call(Call(EXP, Sum(tuple(exponent))), positive)
        coefficient = coefficient.times(found.coefficient)
        factors += found.factors
        again |= any(isinstance(b, Sum) for b, _ in found.factors)
    term = Term(coefficient, _merged(factors))
    shorter = term if again else _shortest_shift(term, positive)
    return _term(shorter, positive) if shorter else term


def _opened(term: Term) -> tuple[Term, ...]:
    """The terms of `c * (a + b)`, if multiplying out adds no constant. Otherwise the term as it is."""
    if (
        len(term.factors) == 1
        and term.factors[0].power == ONE
        and isinstance(inner := term.factors[0].base, Sum)
    ):
        exact = sum(not t.coefficient.free for t in inner.terms)
        if exact <= 1 or (not term.coefficient.free and abs(term.coefficient.value) == 1):
            return inner.scaled(term.coefficient).terms
    return (term,)


def _sum(terms: Iterable[Term], positive: Container[int]) -> Sum:
    found: dict[tuple[Factor, ...], Number] = {}
    for term in terms:
        for coefficient, factors in _opened(_term(term, positive)) if term.coefficient != ZERO else ():
            found[factors] = found[factors].plus(coefficient) if factors in found else coefficient
    kept = [Term(coefficient, factors) for factors, coefficient in found.items() if coefficient.value != 0]
    if len(kept) > 1:
        kept.sort(key=lambda term: product_outline(term.factors) or "~")
    return Sum(tuple(kept))


@np.errstate(all="ignore")
def simplify(tree: Sum, positive: Container[int] = ()) -> Sum:
    """The normal form, given the columns that are known to be positive.

    Like terms and factors are joined and sorted, with a sum's constant last. Each bracket has one exact
    coefficient, and shares its columns' powers with the term around it in the shortest way.
    """
    return _sum(tree.terms, positive)


def count_free(tree: Sum) -> int:
    return sum(1 for _ in slots(tree))
