"""Edits that put something else in the place of a part of a tree."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxkan._discovery import features
from jaxkan._discovery.features import product_values, raised
from jaxkan._discovery.screening import Screen, orthonormal
from jaxkan._discovery.workbench import Edit, Workbench
from jaxkan._expressions.tree import (
    COS,
    EXP,
    LOG,
    MINUS_ONE,
    ONE,
    SIN,
    Call,
    Factor,
    Number,
    Path,
    Sum,
    Term,
    alone,
    free,
    inside,
    sums,
    terms,
    total,
    with_sum,
    with_term,
)
from jaxkan._expressions.values import evaluate

# Laws seldom have a higher power than this.
_HIGH_POWER = 6


def gaps(bench: Workbench, tree: Sum) -> Iterator[tuple[Sum, Path]]:
    """The tree with one part replaced by a constant, and the term where another part could go."""
    for path, term in terms(tree):
        if term.factors:
            yield with_term(tree, path, Term(free(bench.values(term).mean()))), path
        for n, factor in enumerate(term.factors):
            if len(term.factors) > 1 and factor.base not in bench.positive:
                size = math.sqrt(np.mean(product_values((factor,), bench.sample.x) ** 2))
                yield with_term(tree, path, term.without(n).scaled(free(size))), path
    if len(tree.terms) > 1:
        yield total(Term(free(evaluate(tree, bench.sample.x).mean()))), (0,)


def exchanges(bench: Workbench, tree: Sum, count: int) -> Iterator[Sum]:
    """Trees in which a factor gives way to a power of another function of the same argument.

    The screen works on logarithms, where a change of any power in the term is linear.
    """
    x, linear, loss, edits = bench.sample.x, bench.linearised(tree), bench.sample.loss(tree), []
    for path, term in terms(tree):
        adjoint, old = linear.adjoints[path[:-1]], bench.values(term)
        change = adjoint * old
        logs = {f: change * np.log(abs(product_values((f,), x))) for f in term.factors if inside(f.base)}
        for n, factor in enumerate(term.factors):
            if (inner := inside(factor.base)) is None or not np.isfinite(logs[factor]).all():
                continue
            varying = Sum(tuple(t for t in inner.terms if t.factors))
            u = varying.terms[0].factors if len(varying.terms) == 1 else (Factor(varying),)
            found = features.build(
                [], [(raised(u, k), True) for k in (1, -1, 2, -2, 0.5, -0.5)], x, bench.library
            )
            spanned = np.vstack([change, change * bench.logs, *(v for f, v in logs.items() if f != factor)])
            screen = Screen(change, linear.residual + logs[factor], orthonormal(spanned), loss)
            bench.work += 3000 + found.values.size / 30
            for addition, _ in screen.best(found.logarithms(), 3):
                new = bench.matched(old, (*term.without(n).factors, bench.power_of(addition)), adjoint)
                edits.append(Edit(addition.score, with_term(tree, path, new)))
    return (edit.tree for edit in sorted(edits, key=lambda edit: edit.score)[:count])


def _repowered(x: np.ndarray, inner: Sum, old: float, new: float) -> Iterator[Factor]:
    """The bracket's terms at a new power, with the coefficients that come nearest to the old values."""
    target = abs(evaluate(inner, x)) ** (old / new)
    design = np.array([product_values(term.factors, x) for term in inner.terms]) / target
    sizes = abs(design).max(1)
    if old != new and len(inner.terms) > 1 and np.isfinite(sizes).all() and sizes.all():
        found = np.linalg.lstsq(design.T / sizes, np.ones(len(target)))[0] / sizes
        pairs = zip(found.tolist(), inner.terms, strict=True)
        yield Factor(Sum(tuple(Term(free(c), term.factors) for c, term in pairs)), Number(float(new)))


def _lookalikes(bench: Workbench, factor: Factor) -> Iterator[Factor]:
    """Factors that can take much the same values as this one."""
    x, (base, power) = bench.sample.x, factor
    if isinstance(base, int):
        if base not in bench.positive or power != ONE:
            yield Factor(total(alone(base), Term(free(0.1 * x[base].std()))), power)
    elif isinstance(base, Sum) or base.function in (EXP, LOG):
        inner = base if isinstance(base, Sum) else base.argument
        if isinstance(base, Call) and base.function is EXP:
            # An exponential is the tail of 1 / (exp(-u) + c), which levels off or has a pole beyond the rows.
            turned = Call(EXP, inner.scaled(MINUS_ONE))
            values = evaluate(turned, x)
            for shift in -0.9 * values.min(), np.quantile(values, 0.1):
                yield Factor(total(alone(turned), Term(free(shift))), MINUS_ONE)
            # Near its mean, an exponential is 1 plus its argument.
            inner, power = total(*inner.terms, Term(free(1 - evaluate(inner, x).mean()))), ONE
        for new in 1, -1, 0.5, -0.5, 2, -2:
            yield from _repowered(x, inner, power.value, new)
    else:
        for function in bench.library:
            if function not in (base.function, EXP, LOG, COS, SIN):
                yield Factor(Call(function, base.argument), power)
        for wave in (SIN, COS) if base.function in (SIN, COS) else ():
            yield Factor(Call(wave, base.argument.scaled(free(0.5))), Number(2.0))


def variations(bench: Workbench, tree: Sum) -> Iterator[Sum]:
    """Trees with a column shifted, a bracket at another power, or a call of another function."""
    linear = bench.linearised(tree)
    for path, term in terms(tree):
        adjoint, old = linear.adjoints[path[:-1]], bench.values(term)
        for n, factor in enumerate(term.factors):
            for other in _lookalikes(bench, factor):
                bench.work += 200
                yield with_term(tree, path, bench.matched(old, (*term.without(n).factors, other), adjoint))


def limits(bench: Workbench, tree: Sum) -> Iterator[Sum]:
    """Trees with a high power replaced by the exponential that it imitates: u**p by exp(p u / mean(u))."""
    for path, term in terms(tree) if EXP in bench.library else ():
        for n, (base, power) in enumerate(term.factors):
            if abs(power.value) > _HIGH_POWER and not isinstance(base, Call):
                varying = Sum(tuple(t for t in (inside(base) or total(alone(base))).terms if t.factors))
                rate = free(power.value / evaluate(base, bench.sample.x).mean())
                new = term.without(n).times(Factor(Call(EXP, varying.scaled(rate))))
                ratio = np.median(bench.values(term) / bench.values(new))
                yield with_term(tree, path, new.scaled(free(ratio)))


def wraps(bench: Workbench, tree: Sum) -> Iterator[Sum]:
    """Trees in which a sum of one sign is a power of another sum of the same terms."""
    for (path, inner), power in itertools.product(sums(tree), (-1, 0.5, -0.5, 2)):
        values = evaluate(inner, bench.sample.x)
        if values.min() > 0 or values.max() < 0:
            for factor in _repowered(bench.sample.x, inner, 1, power):
                yield with_sum(tree, path, total(Term(free(np.sign(values[0])), (factor,))))
