"""The tree of a formula: a sum of terms, each a coefficient times powers of columns, calls and sums.

`7.2 * s / (s + 1.9)` is one term, with the coefficient 7.2 and the factors `s ** 1` and `(s + 1.9) ** -1`.
Trees are immutable and hashable, and an edit returns a new one.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from jaxkan._model.functions import FUNCTIONS, Function

EXP, LOG, SIN = FUNCTIONS["exp"], FUNCTIONS["log"], FUNCTIONS["sin"]


class _Cosine(Function):
    def __reduce__(self) -> str:  # type: ignore[override]
        """Pickled by name, since trees tell their functions apart by identity."""
        return "COS"


COS: Function = _Cosine("cos", lambda m, x: m.cos(x), SIN.complexity)


class Number(NamedTuple):
    """A constant. A free one is fitted to the data, and any other is exact."""

    value: float
    free: bool = False

    def times(self, other: "Number") -> "Number":
        return Number(self.value * other.value, self.free or other.free)

    def plus(self, other: "Number") -> "Number":
        return Number(self.value + other.value, self.free or other.free)


ZERO, ONE, MINUS_ONE = Number(0.0), Number(1.0), Number(-1.0)


class Call(NamedTuple):
    function: Function
    argument: "Sum"


class Factor(NamedTuple):
    base: "Base"
    power: Number = ONE


class Term(NamedTuple):
    coefficient: Number
    factors: tuple[Factor, ...] = ()

    def times(self, *factors: Factor) -> "Term":
        return Term(self.coefficient, self.factors + factors)

    def without(self, n: int) -> "Term":
        """Less its factor number n."""
        return Term(self.coefficient, self.factors[:n] + self.factors[n + 1 :])

    def scaled(self, number: Number) -> "Term":
        return Term(self.coefficient.times(number), self.factors)


class Sum(NamedTuple):
    terms: tuple[Term, ...]

    def scaled(self, number: Number) -> "Sum":
        return Sum(tuple(term.scaled(number) for term in self.terms))


Base: TypeAlias = int | Call | Sum
"""What a factor raises to its power. An integer is the number of a column."""

Path: TypeAlias = tuple[int, ...]
"""The way to a sum or a term: a term's number, the number of a factor in it, a term in that, and so on."""


def free(value: float) -> Number:
    return Number(float(value), True)


def total(*terms: Term) -> Sum:
    return Sum(terms)


def alone(base: Base, power: Number = ONE, coefficient: Number = ONE) -> Term:
    """The term `coefficient * base ** power`."""
    return Term(coefficient, (Factor(base, power),))


def inside(base: Base) -> Sum | None:
    """The sum that a base holds: itself, or a call's argument."""
    return None if isinstance(base, int) else base.argument if isinstance(base, Call) else base


def _holding(base: Base, inner: Sum) -> Base:
    return Call(base.function, inner) if isinstance(base, Call) else inner


def sums(tree: Sum, path: Path = ()) -> Iterator[tuple[Path, Sum]]:
    """The tree and every sum within it, outermost first."""
    yield path, tree
    for t, term in enumerate(tree.terms):
        for f, factor in enumerate(term.factors):
            if (inner := inside(factor.base)) is not None:
                yield from sums(inner, (*path, t, f))


def terms(tree: Sum) -> Iterator[tuple[Path, Term]]:
    """Every term at every depth."""
    return (((*path, t), term) for path, inner in sums(tree) for t, term in enumerate(inner.terms))


def with_sum(tree: Sum, path: Path, new: Sum) -> Sum:
    """The tree with `new` in place of the sum at `path`."""
    if not path:
        return new
    t, f = path[:2]
    term = tree.terms[t]
    base, power = term.factors[f]
    inner = inside(base)
    assert inner is not None
    factor = Factor(_holding(base, with_sum(inner, path[2:], new)), power)
    changed = Term(term.coefficient, (*term.factors[:f], factor, *term.factors[f + 1 :]))
    return Sum((*tree.terms[:t], changed, *tree.terms[t + 1 :]))


def sum_at(tree: Sum, path: Path) -> Sum:
    for t, f in zip(path[::2], path[1::2], strict=True):
        inner = inside(tree.terms[t].factors[f].base)
        assert inner is not None
        tree = inner
    return tree


def with_term(tree: Sum, path: Path, *new: Term) -> Sum:
    """The tree with any number of terms in place of the one at `path`."""
    old, t = sum_at(tree, path[:-1]).terms, path[-1]
    return with_sum(tree, path[:-1], Sum((*old[:t], *new, *old[t + 1 :])))


class Slot(NamedTuple):
    """A constant and where it stands: as the power of `factor`, or else as the coefficient of `term`."""

    number: Number
    term: Term
    factor: Factor | None
    only: bool = False  # whether it is the coefficient of a sum's only term


def slots(tree: Sum) -> Iterator[Slot]:
    """The free constants, in the order of the vector of constants."""
    for term in tree.terms:
        if term.coefficient.free:
            yield Slot(term.coefficient, term, None, len(tree.terms) == 1)
        for factor in term.factors:
            if (inner := inside(factor.base)) is not None:
                yield from slots(inner)
            if factor.power.free:
                yield Slot(factor.power, term, factor)


def with_numbers(tree: Sum, numbers: Iterable[Number]) -> Sum:
    """The tree with these in place of its free constants, in the order of `slots`."""
    supply = iter(numbers)

    def factor(base: Base, power: Number) -> Factor:
        if (inner := inside(base)) is not None:
            base = _holding(base, with_numbers(inner, supply))
        return Factor(base, next(supply) if power.free else power)

    return Sum(
        tuple(
            Term(next(supply) if coefficient.free else coefficient, tuple(factor(*f) for f in factors))
            for coefficient, factors in tree.terms
        )
    )


def map_terms(tree: Sum, change: Callable[[Term], Term]) -> Sum:
    """The tree with `change` applied to every term, innermost first."""

    def factor(base: Base, power: Number) -> Factor:
        inner = inside(base)
        return Factor(base if inner is None else _holding(base, map_terms(inner, change)), power)

    return Sum(tuple(change(Term(c, tuple(factor(*f) for f in factors))) for c, factors in tree.terms))


def substitute(tree: Sum, column: Callable[[int], Base]) -> Sum:
    """The tree with `column(n)` in place of each column n."""
    return map_terms(
        tree,
        lambda term: Term(
            term.coefficient,
            tuple(Factor(column(b) if isinstance(b, int) else b, p) for b, p in term.factors),
        ),
    )


def columns(tree: Sum) -> set[int]:
    """The columns that the tree reads."""
    return {base for _, term in terms(tree) for base, _ in term.factors if isinstance(base, int)}


def outline(base: Base) -> str:
    """The structure as text, with `?` for each free constant. Trees that differ only in those share it."""
    if isinstance(base, int):
        return f"#{base:04}"
    if isinstance(base, Call):
        return base.function.name + outline(base.argument)
    return "(" + "+".join(f"{_mark(c)}{product_outline(factors)}" for c, factors in base.terms) + ")"


def product_outline(factors: Iterable[Factor]) -> str:
    return "".join([f"*{outline(base)}^{_mark(power)}" for base, power in factors])


def _mark(number: Number) -> str:
    return "?" if number.free else f"{number.value:.10g}"
