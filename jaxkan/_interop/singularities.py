"""The library's functions as pykan evaluates them with `singularity_avoiding=True`.

They are capped near `y_th`, and mirrored to negative arguments. Each is written with `sign` and `abs`
alone, so that it serves SymPy too, and no branch is infinite where it is not taken.
"""

import functools
import math
from typing import Any

from jaxkan._model.functions import FUNCTIONS, Function

_SUFFIX = " with y_th="
_POWERS = {"1/x": 1, "1/x^2": 2, "1/x^3": 3, "1/x^4": 4, "1/x^5": 5, "1/sqrt": 0.5}
# pykan's own versions of tan and x^1.5 fail. That of arcsin clamps its argument, as every model here does.
_CAPPED = {*_POWERS, "log", "sqrt", "exp", "arctanh"}


def _step(m: Any, x: Any) -> Any:
    return (1 + m.sign(x)) / 2


def _larger(m: Any, a: Any, b: Any) -> Any:
    return a * _step(m, a - b) + b * _step(m, b - a)


def _formula(name: str, cap: float, m: Any, x: Any) -> Any:
    if name in _POWERS:
        # Within the cap, an even power is constant, and an odd one is a line through 0.
        size = _larger(m, abs(x), cap ** (-1 / _POWERS[name]))
        return size ** -_POWERS[name] * (x / size if _POWERS[name] % 2 == 1 else 1)
    if name == "log":
        # The floor keeps a large cap from underflowing in float32.
        return m.log(_larger(m, abs(x), max(math.exp(-cap), 1e-30)))
    if name == "sqrt":
        beyond = _step(m, abs(x) - cap**-2)
        return beyond * m.sign(x) * m.sqrt(_larger(m, abs(x), cap**-2)) + (1 - beyond) * x * cap**-3
    if name == "exp":
        return m.exp(-_larger(m, -x, -math.log(cap)))
    beyond = _step(m, abs(x) - (math.tanh(cap) - 1e-4))
    return FUNCTIONS["arctanh"].formula(m, x * (1 - beyond)) + beyond * cap * m.sign(x)


@functools.cache
def capped(function: Function, cap: float) -> Function:
    """The function as pykan evaluates it at `y_th = cap`, or the function itself if it has no singularity."""
    if function.name not in _CAPPED or function != FUNCTIONS[function.name]:
        return function
    formula = functools.partial(_formula, function.name, cap)
    return Function(f"{function.name}{_SUFFIX}{cap!r}", formula, function.complexity)


def capped_by_name(name: str) -> Function | None:
    """The function to which `capped` gave this name, if any. A model file holds only names."""
    plain, _, cap = name.partition(_SUFFIX)
    return capped(FUNCTIONS[plain], float(cap)) if cap and plain in _CAPPED else None
