"""Formulas as SymPy expressions. Importing this imports SymPy, which takes longer than printing does."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.codegen import cfunctions
from sympy.utilities.lambdify import implemented_function

from jaxkan._expressions.definitions import is_elementary
from jaxkan._expressions.notations import short_name
from jaxkan._expressions.tree import EXP
from jaxkan._expressions.writing import Figures
from jaxkan._model.functions import Function


# SymPy takes a plain symbol to be complex, and then differentiates these two into forms that cannot be
# evaluated. Symbols declared real would not equal a user's own `Symbol("x")`. Printers go by class names.
class sign(sympy.sign):
    """The sign of a real argument."""

    def _eval_derivative(self, symbol: sympy.Symbol) -> sympy.Expr:
        return sympy.S.Zero


class Abs(sympy.Abs):
    """The size of a real argument."""

    @classmethod
    def eval(cls, argument: sympy.Expr) -> sympy.Expr | None:
        return sympy.Abs(argument) if argument.is_number else None

    def _eval_derivative(self, symbol: sympy.Symbol) -> sympy.Expr:
        return sign(self.args[0]) * self.args[0].diff(symbol)


_FUNCTIONS: dict[str, Any] = {
    "abs": Abs,
    "sign": sign,
    "ceil": sympy.ceiling,
    "cbrt": lambda x: sign(x) * Abs(x) ** sympy.Rational(1, 3),
    "floor": sympy.floor,
    **{name: getattr(cfunctions, name) for name in ("log1p", "expm1", "log2", "log10", "exp2")},
    **{name: getattr(sympy, name) for name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(sympy, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
}


class Expressions:
    def __init__(self, names: Sequence[str]) -> None:
        # `lambdify` would take the constant for a column of the same name.
        self._pi = sympy.Float(math.pi, 17) if "pi" in names else sympy.pi

    def number(self, figures: Figures) -> sympy.Expr:
        digits = figures.value.partition("e")[0].replace(".", "").lstrip("0")
        return sympy.Float(figures.value, max(len(digits), 15))

    def whole(self, value: int) -> sympy.Expr:
        return sympy.Integer(value)

    def pi(self) -> sympy.Expr:
        return self._pi

    def sum(self, terms: Sequence[tuple[bool, sympy.Expr]]) -> sympy.Expr:
        return sympy.Add(*(-term if minus else term for minus, term in terms))

    def quotient(self, above: Sequence[sympy.Expr], below: Sequence[sympy.Expr]) -> sympy.Expr:
        return sympy.Mul(*above, *(1 / factor for factor in below))

    def power(self, base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
        return base**exponent

    def root(self, inner: sympy.Expr) -> sympy.Expr:
        return sympy.sqrt(inner)

    def call(self, function: Function, argument: sympy.Expr) -> sympy.Expr:
        name = short_name(function)
        if not is_elementary(function) or name not in _FUNCTIONS:
            # `lambdify` writes the name into source, so it must be an identifier of no other meaning.
            safe = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
            return implemented_function(f"f_{safe}", function)(argument)
        shift, varying = argument.as_coeff_Add()
        if function is EXP and abs(shift) > 30:
            # SymPy moves a float out of an exponential, where it may overflow. It leaves a fraction.
            argument = varying + sympy.Rational(str(shift))
        if name != "cbrt" and len(varying.args) > 3:
            # SymPy would search each long argument for identities that fitted constants never meet.
            return _FUNCTIONS[name](argument, evaluate=False)
        return _FUNCTIONS[name](argument)
