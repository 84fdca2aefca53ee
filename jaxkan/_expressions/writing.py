"""Writing an arranged tree out. One walk decides the layout, and a notation spells each part."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Generic, NamedTuple, Protocol, TypeVar

from jaxkan._expressions.arrange import arranged, is_below
from jaxkan._expressions.definitions import definition, is_elementary
from jaxkan._expressions.length import recognise
from jaxkan._expressions.tree import Base, Call, Factor, Number, Sum, Term
from jaxkan._model.functions import Function

T = TypeVar("T")


class Figures(NamedTuple):
    """A number without its sign, as decimal text, and perhaps its standard error."""

    value: str
    error: str | None = None

    def factored(self) -> tuple["Figures", str]:
        """Without the power of ten that a value and its error share, and that power, as in `e-11`."""
        value, mark, exponent = self.value.partition("e")
        if self.error and mark and self.error.endswith(mark + exponent):
            return Figures(value, self.error.partition("e")[0]), mark + exponent
        return self, ""


class Notation(Protocol[T]):
    def number(self, figures: Figures) -> T: ...
    def whole(self, value: int) -> T: ...
    def pi(self) -> T: ...
    def sum(self, terms: Sequence[tuple[bool, T]]) -> T:
        """Each term comes after whether it is subtracted."""

    def quotient(self, above: Sequence[T], below: Sequence[T]) -> T: ...
    def power(self, base: T, exponent: T) -> T: ...
    def root(self, inner: T) -> T: ...
    def call(self, function: Function, argument: T) -> T: ...


def decimal(value: float, digits: int | None = None) -> str:
    """The size of a number to this many significant digits, or to as many as tell it from its neighbours."""
    text = repr(abs(value)) if digits is None or digits > 16 else f"{abs(value):.{digits}g}"
    mantissa, _, exponent = text.partition("e")
    if exponent:
        return f"{mantissa}e{int(exponent)}"
    # A fitted 2.0 is not an exact 2.
    return text + ".0" if len(text) < 3 and text.isdigit() else text


def with_error(value: float, error: float) -> Figures:
    """The standard error to two digits, and the value to the same place."""
    if not 0 < error < math.inf or not value:
        return Figures(decimal(value, 4 if error else None), decimal(error, 2))
    place = math.floor(math.log10(error)) - 1
    digits = math.floor(math.log10(abs(value))) - place + 1
    if -7 <= place <= 0 and digits <= 17:
        return Figures(f"{abs(value):.{-place}f}", f"{error:.{-place}f}")
    # The two share a power of ten, so that their digits line up.
    exponent = math.floor(math.log10(max(abs(value), error)))
    places, unit = min(exponent - place, 16), 10.0**exponent
    return Figures(*(f"{size / unit:.{places}f}e{exponent}" for size in (abs(value), error)))


def _fraction(size: float) -> Fraction | None:
    found = Fraction(size).limit_denominator(1000)
    return found if found.numerator < 10**6 and abs(found - size) <= 1e-14 * size else None


class Writer(Generic[T]):
    """Writes trees, given how their columns are written and their free constants in the order of `slots`."""

    def __init__(self, notation: Notation[T], columns: Sequence[T], constants: Iterator[Figures]) -> None:
        self.notation, self.columns, self.constants = notation, columns, constants

    def sum(self, tree: Sum) -> T:
        terms = [(term.coefficient.value < 0, self._term(term)) for term in tree.terms]
        return self.notation.sum(terms or [(False, self.notation.whole(0))])

    def _size(self, number: Number, among_decimals: bool = False) -> tuple[list[T], list[T]]:
        """What a number puts above the line and below it. An exact one is a fraction, perhaps of pi."""
        notation, size = self.notation, abs(number.value)
        if number.free:
            return [notation.number(next(self.constants))], []
        if not 0 < size < 1e100:
            return [notation.number(Figures(decimal(size)))], []
        if (fraction := _fraction(size)) and fraction.denominator in (
            (2, 4, 5, 10) if among_decimals else (10,)
        ):
            return [notation.number(Figures(decimal(float(fraction))))], []
        exact = recognise(size)
        for order in (exact.order,) if exact else (0, 1, -1, 2, -2, 3, -3):
            under = exact.under if exact else 1
            if fraction := _fraction(size / (under * math.pi) ** order):
                above, below = ([notation.whole(n)] * (n != 1) for n in fraction.as_integer_ratio())
                if order:
                    unit = notation.quotient([notation.whole(under)] * (under != 1) + [notation.pi()], [])
                    (above if order > 0 else below).append(self._raised(unit, Number(abs(order))))
                return above, below
        if square := _fraction(size**2):
            return [notation.root(notation.quotient(*self._size(Number(float(square)))))], []
        return [notation.number(Figures(decimal(size)))], []

    def _term(self, term: Term) -> T:
        """Without its sign."""
        above, below = self._size(term.coefficient, any(power.free for _, power in term.factors))
        for factor in term.factors:
            if is_below(factor):
                below.append(self._factor(Factor(factor.base, Number(-factor.power.value))))
            else:
                above.append(self._factor(factor))
        return self.notation.quotient(above or [self.notation.whole(1)], below)

    def _factor(self, factor: Factor) -> T:
        return self._raised(self._base(factor.base), factor.power)

    def _raised(self, base: T, power: Number) -> T:
        if power == Number(1.0):
            return base
        if power == Number(0.5):
            return self.notation.root(base)
        return self.notation.power(base, self.sum(Sum((Term(power),))))

    def _base(self, base: Base) -> T:
        if isinstance(base, int):
            return self.columns[base]
        if not isinstance(base, Call):
            return self.sum(base)
        argument, body = self.sum(base.argument), definition(base.function)
        if body is None or is_elementary(base.function):
            return self.notation.call(base.function, argument)
        return Writer(self.notation, [argument], iter(())).sum(arranged(body))
