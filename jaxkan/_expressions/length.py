"""The description length of a tree, in nats: what a formula pays for its symbols and its constants.

The prices are those of a code in which what people write often is short. A choice among k things costs
about log k, so a column, an operation or a small integer costs 1 to 3.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxkan._expressions.tree import Base, Call, Factor, Number, Sum, Term

COLUMN, ADDITION, BRACKETS, CALL = 2.0, 1.5, 0.5, 1.0
FREE = 8.0
"""A fitted constant: about three digits and a decimal point."""


class Exact(NamedTuple):
    """The positive number `numerator / denominator * unit`, where the unit is `(under * pi) ** order`."""

    numerator: int
    denominator: int
    order: float
    under: int
    length: float

    @property
    def value(self) -> float:
        return self.numerator / self.denominator * (self.under * math.pi) ** self.order


class Table(NamedTuple):
    """Exact numbers in increasing order."""

    entries: list[Exact]
    values: np.ndarray
    lengths: np.ndarray


def _table(entries: list[Exact]) -> Table:
    entries = sorted(entries, key=lambda entry: entry.value)
    return Table(entries, np.array([e.value for e in entries]), np.array([e.length for e in entries]))


def _integer_length(n: int) -> float:
    """Grows as log n, and faster for large prime factors: 8 and 10 are written more often than 7 or 11."""
    largest = max(p for p in range(1, n + 1) if n % p == 0 and all(p % q for q in range(2, p)))
    return 0.0 if n == 1 else 1 + math.log(n) + math.log(largest)


@functools.cache
def coefficients() -> Table:
    """The small fractions, and their multiples of pi, of its square and of sqrt(2 pi), or the inverses."""
    units = [(0, 1, 0.0), (1, 1, 4.5), (-1, 1, 5.0), (2, 1, 7.0), (-2, 1, 7.0), (0.5, 2, 7.0), (-0.5, 2, 7.0)]
    integers = {n: _integer_length(n) for n in (*range(1, 13), 16, 32)}
    return _table(
        [
            # Pi mostly comes doubled or quadrupled, so factors of two are cheap beside it.
            Exact(p, q, order, under, price + a + b - (1.5 if order and p * q in (2, 4, 8) else 0))
            for order, under, price in units
            for p, a in integers.items()
            for q, b in integers.items()
            if math.gcd(p, q) == 1 and min(p, q) <= 5 and (under == 1 or p * q <= 2)
        ]
    )


def large_power_length(size: float) -> float:
    """What a power pays for being over 1."""
    return 1.7 * math.log(max(size, 1))


@functools.cache
def powers() -> Table:
    whole = [Exact(p, 1, 0, 1, large_power_length(p)) for p in range(1, 13)]
    halves = [Exact(p, 2, 0, 1, 1.5 + 2 * math.log(p)) for p in (1, 3, 5, 7)]
    others = [(1, 3), (2, 3), (4, 3), (5, 3), (1, 4), (3, 4)]
    return _table([*whole, *halves, *(Exact(p, q, 0, 1, 3.5 + math.log(p * q)) for p, q in others)])


@functools.lru_cache(maxsize=4096)
def recognise(size: float, power: bool = False) -> Exact | None:
    """The table's entry that equals this positive number to rounding, if there is one."""
    table = powers() if power else coefficients()
    nearest = int(abs(table.values - size).argmin())
    return table.entries[nearest] if abs(table.values[nearest] - size) < 1e-13 * size else None


def number_length(number: Number, power: bool = False) -> float:
    """An exact number never costs as much as a free one."""
    if number.free:
        return FREE
    exact = recognise(abs(number.value), power)
    return min(exact.length if exact else FREE, FREE - 0.5) + 0.3 * (power and number.value < 0)


def factor_length(factor: Factor) -> float:
    return length(factor.base) + number_length(factor.power, True)


def term_length(term: Term) -> float:
    return number_length(term.coefficient) + sum(map(factor_length, term.factors))


def length(base: Base) -> float:
    if isinstance(base, int):
        return COLUMN
    if isinstance(base, Call):
        return CALL + base.function.complexity + length(base.argument)
    return BRACKETS + ADDITION * max(len(base.terms) - 1, 0) + sum(map(term_length, base.terms))


def nodes(tree: Sum) -> int:
    """How many columns, constants, operations and functions the written formula has."""

    def of_factor(base: Base, power: Number) -> int:
        size = 1 if isinstance(base, int) else nodes(base) if isinstance(base, Sum) else 1 + nodes(base[1])
        return size + (2 if power.free or abs(power.value) not in (0.5, 1) else abs(power.value) == 0.5)

    def of_term(coefficient: Number, factors: tuple[Factor, ...]) -> int:
        shown = coefficient.free or abs(coefficient.value) != 1 or all(p.value < 0 for _, p in factors)
        return sum(of_factor(*factor) + 1 for factor in factors) + 2 * shown - 1

    return max(sum(of_term(*term) + 1 for term in tree.terms) - 1, 1)
