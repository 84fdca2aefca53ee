"""A `Function` as a tree of NumPy's own functions, found by calling it on a symbolic argument."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkan._expressions.simplify import simplify
from jaxkan._expressions.tree import COS, EXP, LOG, MINUS_ONE, ONE, Call, Factor, Number, Sum, Term, alone
from jaxkan._model.functions import FUNCTIONS, Function

_ABS, _SIGN = FUNCTIONS["abs"], FUNCTIONS["sign"]


@functools.cache
def elementary(name: str) -> Function:
    """NumPy's function of this name."""
    known = FUNCTIONS | {"cos": COS, "absolute": _ABS, "fabs": _ABS}
    return known.get(name) or Function(name, lambda m, x: getattr(m, name)(x))


def _call(function: Function, argument: Sum) -> "_Symbolic":
    return _Symbolic(alone(Call(function, argument)))


def _power(base: "_Symbolic", exponent: "_Symbolic") -> "_Symbolic":
    terms = simplify(exponent.tree).terms
    if any(term.factors for term in terms):
        return _call(EXP, (exponent * _call(LOG, base.tree)).tree)
    return _Symbolic(alone(base.tree, Number(sum(term.coefficient.value for term in terms))))


def _exceeds(a: "_Symbolic", b: "_Symbolic") -> Any:
    side = _call(_SIGN, (a - b).tree)
    return (side + side**2) / 2


# The operations that a tree has no call for.
_OPERATIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: lambda a, b: _Symbolic(*a.tree.terms, *b.tree.terms),
    np.subtract: lambda a, b: a + -b,
    np.negative: lambda a: _Symbolic(*a.tree.scaled(MINUS_ONE).terms),
    np.positive: lambda a: a,
    np.multiply: lambda a, b: _Symbolic(Term(ONE, (Factor(a.tree), Factor(b.tree)))),
    np.divide: lambda a, b: a * b**-1,
    np.power: _power,
    np.reciprocal: lambda a: a**-1,
    np.square: lambda a: a**2,
    np.sqrt: lambda a: a**0.5,
    np.hypot: lambda a, b: (a**2 + b**2) ** 0.5,
    np.maximum: lambda a, b: (a + b + abs(a - b)) / 2,
    np.minimum: lambda a, b: (a + b - abs(a - b)) / 2,
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
    np.greater: _exceeds,
    np.less: lambda a, b: _exceeds(b, a),
    np.greater_equal: lambda a, b: 1 - _exceeds(b, a),
    np.less_equal: lambda a, b: 1 - _exceeds(a, b),
}


class _Symbolic(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for an array, and records as a tree what NumPy is asked to do with it."""

    def __init__(self, *terms: Term) -> None:
        self.tree = Sum(terms)

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value is neither true nor false.")

    def __array_function__(self, *_: Any) -> Any:
        return NotImplemented

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **_: Any) -> Any:
        values = [v if isinstance(v, _Symbolic) else _Symbolic(Term(Number(float(v)))) for v in inputs]
        if method == "__call__" and ufunc in _OPERATIONS:
            return _OPERATIONS[ufunc](*values)
        if method == "__call__" and ufunc.nin == 1 and getattr(np, ufunc.__name__, None) is ufunc:
            return _call(elementary(ufunc.__name__), values[0].tree)
        return NotImplemented


@functools.lru_cache(maxsize=256)
def definition(function: Function) -> Sum | None:
    """The function as a tree of column 0, or None if it needs more than arithmetic and such functions."""
    try:
        tree = simplify(function.formula(np, _Symbolic(alone(0))).tree)
    except (TypeError, AttributeError, ValueError):
        return None
    return tree if all(math.isfinite(term.coefficient.value) for term in tree.terms) else None


def is_elementary(function: Function) -> bool:
    """Whether it is the function that NumPy has under its name."""
    return definition(function) == Sum((alone(Call(function, Sum((alone(0),)))),))
