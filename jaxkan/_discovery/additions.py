"""Edits that grow a tree: a term for a sum, a factor for a term, or a denominator for the whole."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxkan._discovery import features
from jaxkan._discovery.features import Product, product_values, raised
from jaxkan._discovery.screening import Addition, Screen, Steps, orthonormal
from jaxkan._discovery.workbench import NEARLY_ZERO, Edit, Workbench
from jaxkan._expressions.simplify import simplify
from jaxkan._expressions.tree import (
    EXP,
    MINUS_ONE,
    ONE,
    Call,
    Factor,
    Path,
    Sum,
    Term,
    alone,
    free,
    outline,
    sum_at,
    sums,
    terms,
    total,
    with_sum,
    with_term,
)


class _Proposal(NamedTuple):
    """An addition at some place. Most are never looked at, so its trees are built only on demand."""

    score: float
    build: Callable[[], Iterator[Edit]]  # their scores are handicaps, to add to the proposal's


def _parts(tree: Sum) -> list[Product]:
    """What a new piece might reuse: the tree's products and factors, and its sums less their constants."""
    found: list[Product] = []
    for _, inner in sums(tree):
        varying = [term for term in inner.terms if term.factors]
        if len(varying) > 1:
            found.append((Factor(Sum(tuple(varying))),))
        for term in varying:
            found += [term.factors, tuple(f for f in term.factors if isinstance(f.base, int))]
            found += [(f,) for f in term.factors if not isinstance(f.base, int)]
    return [product for product in dict.fromkeys(found) if product]


def _term_of(addition: Addition) -> Term:
    return Term(free(addition.coefficient), addition.feature.factors() + addition.extra)


def _added(tree: Sum, path: Path, addition: Addition) -> Iterator[Edit]:
    grown = total(*sum_at(tree, path).terms, _term_of(addition), *([] if path else [NEARLY_ZERO]))
    yield Edit(0, with_sum(tree, path, grown))


def _divided(tree: Sum, addition: Addition) -> Iterator[Edit]:
    below = total(_term_of(addition).scaled(MINUS_ONE), Term(ONE))
    yield Edit(0, total(alone(tree, ONE, free(1)).times(Factor(below, MINUS_ONE))))


class Adder:
    """Screens a dictionary of pieces at every place in a tree."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, x = bench, bench.sample.x
        self.dictionary = features.standard(bench.atoms, x, bench.library)
        self._logarithms = self.dictionary.logarithms()
        self._steps = Steps.of(bench.atoms, features.plain_calls(bench.atoms, x, bench.library), x)
        bench.work += self.dictionary.values.size / 50

    def _multiplied(self, tree: Sum, path: Path, adjoint: np.ndarray, addition: Addition) -> Iterator[Edit]:
        """The ways to finish `term * (1 + c * g + ...)`, for the term at `path`. Likelier ones come first."""
        bench, term = self._bench, sum_at(tree, path[:-1]).terms[path[-1]]
        (c, _), factors = _term_of(addition)
        old, g = bench.values(term), product_values(factors, bench.sample.x)

        def bracket(c: float, power: float) -> Factor:
            # Held to this size, c leaves the bracket positive on every row.
            tame = c / max(1, -1.25 * (c * g).min(), abs(c * np.median(g)) / 2)
            return Factor(total(Term(free(tame), factors), Term(ONE)), free(power))

        def times(handicap: float, *new: Factor) -> Edit:
            return Edit(handicap, with_term(tree, path, bench.matched(old, term.factors + new, adjoint)))

        loose = Term(free(term.coefficient.value), bench.matched(old, term.factors, adjoint).factors)
        yield Edit(0, with_term(tree, path, loose.times(Factor(total(_term_of(addition), Term(ONE))))))
        yield times(1, bracket(-c, -1))
        yield times(6, bracket(c, 0.5))
        if addition.feature.shape:
            yield times(0.4, *factors)
        elif EXP in bench.library:
            yield times(2, Factor(Call(EXP, total(Term(free(c / max(1, abs(c) * g.std())), factors)))))

    def _powered(self, tree: Sum, path: Path, adjoint: np.ndarray, addition: Addition) -> Iterator[Edit]:
        """`term * g**c`, which is `term * (1 + c * log(g))` to first order."""
        bench, term = self._bench, sum_at(tree, path[:-1]).terms[path[-1]]
        new = bench.matched(bench.values(term), (*term.factors, bench.power_of(addition)), adjoint)
        yield Edit(0, with_term(tree, path, new))

    def _proposals(self, tree: Sum, source: Sum, only: Path | None) -> Iterator[_Proposal]:
        bench, parts = self._bench, _parts(source)[:12]
        linear, loss = bench.linearised(tree), bench.sample.loss(source)
        products = [raised(part, power) for power in (1, 2, -1) for part in parts]
        own = features.build(products, [(part, True) for part in parts], bench.sample.x, bench.library)
        bench.work += own.values.size / 40

        def screen(adjoint: np.ndarray, *spanned: np.ndarray) -> Screen:
            return Screen(adjoint, linear.residual, orthonormal(np.vstack([linear.jacobian, *spanned])), loss)

        def ranked(found: list[Addition], build: Callable[[Addition], Iterator[Edit]]) -> Iterator[_Proposal]:
            """Each further addition at one place pays a nat, so that other places get a turn."""
            distinct: dict[str, Addition] = {}
            for one in sorted(found, key=lambda one: one.score):
                distinct.setdefault(outline(simplify(total(Term(ONE, _term_of(one).factors)))), one)
            for rank, one in enumerate(distinct.values()):
                yield _Proposal(one.score + rank, functools.partial(build, one))

        def best(at: Screen) -> list[Addition]:
            bench.work += 1500 + (self.dictionary.values.size + own.values.size) / 2500
            return at.extended(at.best(self.dictionary, 3) + at.best(own, 2), self._steps)

        for path, _ in sums(tree):
            if only is None or path == only[:-1]:
                at = screen(linear.adjoints[path], linear.adjoints[path])
                yield from ranked(best(at), functools.partial(_added, tree, path))
        places = [(tree, path, term) for path, term in terms(tree) if only in (None, path)]
        if only is None and len(tree.terms) > 1:
            places.append((total(alone(tree)), (0,), alone(tree)))
        for host, path, term in places:
            if term.factors or len(sum_at(host, path[:-1]).terms) == 1:
                change = (adjoint := linear.adjoints[path[:-1]]) * bench.values(term)
                at = screen(change, change, change * bench.logs)
                yield from ranked(best(at), functools.partial(self._multiplied, host, path, adjoint))
                powers = [addition for addition, _ in at.best(self._logarithms, 2)]
                yield from ranked(powers, functools.partial(self._powered, host, path, adjoint))
        if only is None:
            # y (1 + c g) = f is linear in c too, and finds a denominator that has zeros among the rows.
            at = screen(bench.sample.weight * bench.sample.y, linear.adjoints[()])
            found = [one._replace(score=one.score + 1) for one in sorted(best(at), key=lambda a: a.score)[:2]]
            yield from ranked(found, functools.partial(_divided, tree))

    def additions(self, tree: Sum, source: Sum, count: int, only: Path | None = None) -> Iterator[Sum]:
        """Trees from the best `count` additions, at any place or `only` at one term.

        New pieces may reuse the parts of `source`, whose loss is the one to beat.
        """
        if self._bench.sample.loss(tree) == math.inf:
            return iter(())
        chosen = sorted(self._proposals(tree, source, only), key=lambda one: one.score)[:count]
        edits = [Edit(one.score + handicap, new) for one in chosen for handicap, new in one.build()]
        self._bench.work += 300 * len(edits)
        return (edit.tree for edit in sorted(edits, key=lambda edit: edit.score))
