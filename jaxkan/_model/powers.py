"""Powers with any exponent, as functions that an edge can have and that a model file can name."""

import functools
import math
from typing import Any

from jaxkan._model.functions import FUNCTIONS, Function

_PREFIX = "x^"


def _formula(exponent: float, m: Any, x: Any) -> Any:
    return x**exponent


@functools.lru_cache(maxsize=1024)
def power(exponent: float) -> Function:
    """`x ** exponent`, for positive x."""
    formula = functools.partial(_formula, exponent)
    return Function(f"{_PREFIX}{exponent:+}", formula, 4.5, FUNCTIONS["sqrt"].domain)


def exponent_of(function: Function) -> float | None:
    """The exponent of a function that `power` made, and None for any other."""
    formula = function.formula
    return formula.args[0] if isinstance(formula, functools.partial) and formula.func is _formula else None


def power_by_name(name: str) -> Function | None:
    """The function to which `power` gave this name, if any."""
    try:
        exponent = float(name.removeprefix(_PREFIX))
    except ValueError:
        return None
    return power(exponent) if math.isfinite(exponent) and power(exponent).name == name else None
