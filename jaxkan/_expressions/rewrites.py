"""Other ways to write a tree, and smaller trees near it. A refit and the score say which are better."""

import itertools
import math
from collections.abc import Container, Iterator

from jaxkan._expressions.refit import Fitted
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import is_positive, pivot, shifted, simplify
from jaxkan._expressions.tree import (
    COS,
    LOG,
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
    outline,
    sums,
    terms,
    total,
    with_sum,
    with_term,
)
from jaxkan._expressions.values import evaluate

# Pairs of terms are regrouped only in sums this short, since their number grows as the square.
_MOST_TERMS = 6


def _freed(term: Term) -> Term:
    return Term(free(term.coefficient.value), term.factors)


def _regrouped(inner: Sum) -> Iterator[Sum]:
    """With two terms in a bracket, so that they can share factors or a coefficient, or make a square."""
    for (i, first), (j, second) in itertools.permutations(enumerate(inner.terms), 2):
        rest = [term for n, term in enumerate(inner.terms) if n not in (i, j)]
        ratio = second.coefficient.value / first.coefficient.value
        if i < j:
            # The exact ratios that are worth a refit are those of small integers.
            near = [r for r in (1, 2, 0.5, 3, 1 / 3) if abs(abs(ratio) / r - 1) < 0.1]
            shared = [f for f in first.factors if any(f.base == g.base for g in second.factors)]
            ratios = [Number(math.copysign(r, ratio)) for r in near] + [free(ratio)] * bool(shared)
            for number in ratios:
                pair = total(Term(ONE, first.factors), Term(number, second.factors))
                yield total(*rest, alone(pair, ONE, first.coefficient))
        root = tuple(Factor(b, Number(p.value / 2)) for b, p in first.factors)
        if root and all(not p.free and p.value % 2 == 0 for _, p in first.factors) and second.factors:
            # a A^2 + b A B = a (A + b B / 2a)^2 - b^2 B^2 / 4a
            other = simplify(
                total(Term(ONE, second.factors + tuple(Factor(b, Number(-p.value)) for b, p in root)))
            )
            if {b for b, _ in root} & {b for b, _ in second.factors} and len(other.terms) == 1:
                a, factors = first.coefficient.value, other.terms[0].factors
                square = alone(total(Term(ONE, root), Term(free(ratio / 2), factors)), Number(2.0), free(a))
                yield total(*rest, square, Term(free(-a * ratio**2 / 4), factors + factors))


def _expanded(term: Term) -> Iterator[tuple[Term, ...]]:
    """With one bracket, or the square of one, multiplied out."""
    for n, (base, power) in enumerate(term.factors):
        if isinstance(base, Sum) and power in (ONE, Number(2.0)):
            parts = [term.without(n)]
            for _ in range(int(power.value)):
                parts = [part.times(*t.factors).scaled(t.coefficient) for part in parts for t in base.terms]
            yield tuple(map(_freed, parts))


def _common_denominator(inner: Sum) -> Iterator[Sum]:
    """`a + b / (c + d)` as `(a c + a d + b) / (c + d)`, where terms may then cancel."""
    for t, term in enumerate(inner.terms):
        for n, (base, power) in enumerate(term.factors):
            if isinstance(base, Sum) and power == Number(-1.0) and len(inner.terms) > 1:
                others = inner.terms[:t] + inner.terms[t + 1 :]
                above = [o.times(*b.factors).scaled(b.coefficient) for o in others for b in base.terms]
                numerator = Sum(tuple(map(_freed, [*above, term.without(n)])))
                yield total(alone(numerator).times(Factor(base, power)))


def equivalents(tree: Sum) -> Iterator[Sum]:
    """Trees with the same values, or nearly, whose constants may round where this one's do not."""
    yield map_terms(tree, _freed)
    for path, inner in sums(tree):
        if len(inner.terms) <= _MOST_TERMS:
            for other in itertools.chain(_regrouped(inner), _common_denominator(inner)):
                yield with_sum(tree, path, other)
    for path, term in terms(tree):
        for parts in _expanded(term):
            yield with_term(tree, path, *parts)


def unrounded(tree: Sum, positive: Container[int]) -> Sum:
    """With every coefficient free, and every fractional power but a square root."""

    def loosened(term: Term) -> Term:
        factors = []
        for base, power in term.factors:
            if isinstance(base, Call) and base.function is LOG:
                # A scale within a logarithm would only repeat a constant beside it.
                first, *rest = base.argument.terms
                if abs(first.coefficient.value) == 1:
                    base = Call(LOG, total(Term(Number(first.coefficient.value), first.factors), *rest))
            plain = power.value % 1 == 0 or abs(power.value) == 0.5
            factors.append(Factor(base, power if plain else free(power.value)))
        return Term(free(term.coefficient.value), tuple(factors))

    return simplify(map_terms(tree, loosened), positive)


def reductions(tree: Sum, judge: Judge) -> Iterator[Sum]:
    """Trees with one term less, a factor replaced by its mean, or a call by its argument."""
    for path, inner in sums(tree):
        for t, term in enumerate(inner.terms):
            if len(inner.terms) > 1:
                yield with_sum(tree, path, Sum(tuple(map(_freed, inner.terms[:t] + inner.terms[t + 1 :]))))
            for n, factor in enumerate(term.factors):
                if not isinstance(factor.base, int):
                    mean = float(evaluate(total(Term(ONE, (factor,))), judge.sample.x).mean())
                    yield with_term(tree, (*path, t), term.without(n).scaled(free(mean)))
                if isinstance(factor.base, Call):
                    bare = term.without(n).times(Factor(factor.base.argument, factor.power))
                    yield with_term(tree, (*path, t), _freed(bare))


def shortened(fitted: Fitted, judge: Judge, work: float = math.inf) -> Fitted:
    """The best tree that rounding, rewriting and dropping parts reach, one improvement at a time."""
    best, limit = judge.rounded(fitted), judge.work + work
    tried = {outline(best.tree)}
    while best.loss < math.inf:
        for tree in itertools.chain(equivalents(best.tree), reductions(best.tree, judge)):
            if judge.work > limit:
                return best
            if (key := outline(tree := simplify(tree, judge.positive))) in tried:
                continue
            tried.add(key)
            trial = judge.fit(tree, 12)
            # Rounding does not lower the loss, so a tree that fits far worse is not worth it.
            if judge.score(Fitted(total(), trial.loss)) < judge.score(best):
                trial = judge.rounded(trial, 1)
                if judge.score(trial) < judge.score(best) - 1e-6:
                    best = trial
                    break
        else:
            break
    return best


def as_written(tree: Sum, positive: Container[int]) -> Sum:
    """The same formula as a person writes it: `s / (s + 2)` for `1 / (1 + 2 / s)`, and phases in sines."""

    def is_reciprocal(term: Term) -> bool:
        return bool(term.factors) and all(
            isinstance(b, int) and b in positive and p.value < 0 and not p.free for b, p in term.factors
        )

    def rewrite(term: Term) -> Term:
        coefficient, factors = term.coefficient, []
        for base, power in term.factors:
            if isinstance(base, Call) and base.function is COS:
                *varying, last = base.argument.terms
                if not last.factors and last.coefficient.free:
                    base = Call(SIN, total(*varying, Term(free(last.coefficient.value + math.pi / 2))))
            elif isinstance(base, Sum) and power == Number(-1.0):
                for inner in base.terms:
                    if all(isinstance(b, int) and p.value < 0 and not p.free for b, p in inner.factors):
                        for column, _ in inner.factors:
                            by = min(dict(t.factors).get(column, Number(0.0)) for t in base.terms)
                            if (
                                by.value < 0
                                and not by.free
                                and (by.value.is_integer() or is_positive(column, positive))
                            ):
                                base = shifted(base, column, by)
                                factors.append(Factor(column, by.times(power)))
                base = Sum(tuple(sorted(base.terms, key=lambda t: not t.factors)))
                lead = pivot(base)
                if (
                    lead.coefficient.free
                    and coefficient.free
                    and sum(not t.coefficient.free for t in base.terms) == 1
                ):
                    size = lead.coefficient.value
                    coefficient = free(coefficient.value / size)
                    base = Sum(
                        tuple(
                            Term(Number(t.coefficient.value / size, t is not lead), t.factors)
                            for t in base.terms
                        )
                    )
            elif isinstance(base, Sum) and not power.free and all(map(is_reciprocal, base.terms)):
                # 1/sqrt(1/v**2 - 1/c**2) is v/sqrt(1 - v**2/c**2).
                for column, by in max(base.terms, key=lambda t: t.coefficient.value > 0).factors:
                    base = shifted(base, column, by)
                    factors.append(Factor(column, by.times(power)))
            factors.append(Factor(base, power))
        joined: dict[object, Factor] = {}
        for base, power in factors:
            joined[base] = Factor(base, joined[base].power.plus(power) if base in joined else power)
        return Term(coefficient, tuple(f for f in joined.values() if f.power.value))

    return map_terms(tree, rewrite)
