"""The one table of named functions: base activations, and the forms that edges snap to."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxkan._arrays import Array, namespace


@dataclasses.dataclass(frozen=True)
class Function:
    """A function of one variable that an edge can snap to, as `c * f(a * x + b)`.

    Args:
        name: What libraries, model files and plots call it.
        formula: `formula(m, x)`, written with the functions of the module `m`, which is NumPy,
            `jax.numpy` or SymPy.
        complexity: Its price when a formula is chosen; a straight line costs 1 and a sine 3.
        domain: The range in which it is finite. A model holds arguments within it, so that
            training cannot step into NaN.

    Example:
        >>> softplus = Function("softplus", lambda m, x: m.log(1 + m.exp(x)), complexity=4)
    """

    name: str
    formula: Callable[[Any, Any], Any]
    complexity: float = 4
    domain: tuple[float, float] | None = None

    def __call__(self, x: Array) -> Array:
        return self.formula(namespace(x), x)

    def __reduce__(self) -> tuple[Any, ...]:
        built_in = FUNCTIONS.get(self.name) is self
        return (find_function, (self.name,)) if built_in else (Function, dataclasses.astuple(self))

    def clamped(self, x: Array) -> Array:
        return self(x if self.domain is None else namespace(x).clip(x, *self.domain))

    def slope(self, x: np.ndarray) -> np.ndarray:
        """The derivative on the host, by central differences: good to about 1e-10."""
        step = 4e-6 * (np.abs(x) + 0.01)
        return (self(x + step) - self(x - step)) / (2 * step)


def _inverse(name: str) -> Callable[[Any, Any], Any]:
    return lambda m, x: (getattr(m, f"arc{name}", None) or getattr(m, f"a{name}"))(x)


# Domains stop short of their ends, where the function or its slope is infinite. float32 can still tell 1 -
# 1e-7 from 1.
_POSITIVE, _UNIT = (1e-12, np.inf), (-1 + 1e-7, 1 - 1e-7)

FUNCTIONS = {
    function.name: function
    for function in (
        Function("linear", lambda m, x: x, 1),
        Function("x^2", lambda m, x: x**2, 2),
        Function("x^3", lambda m, x: x**3, 3),
        Function("x^4", lambda m, x: x**4, 3.5),
        Function("x^5", lambda m, x: x**5, 4),
        Function("1/x", lambda m, x: 1 / x, 2.5),
        Function("1/x^2", lambda m, x: 1 / x**2, 3),
        Function("1/x^3", lambda m, x: 1 / x**3, 4),
        Function("1/x^4", lambda m, x: 1 / x**4, 4.5),
        Function("1/x^5", lambda m, x: 1 / x**5, 5),
        Function("sqrt", lambda m, x: m.sqrt(x), 2.5, _POSITIVE),
        Function("x^1.5", lambda m, x: m.sqrt(x) ** 3, 4, _POSITIVE),
        Function("1/sqrt", lambda m, x: 1 / m.sqrt(x), 3, _POSITIVE),
        Function("exp", lambda m, x: m.exp(x), 2.5),
        Function("log", lambda m, x: m.log(x), 2.5, _POSITIVE),
        Function("abs", lambda m, x: abs(x), 3),
        Function("sign", lambda m, x: m.sign(x), 4),
        Function("sin", lambda m, x: m.sin(x), 3),
        Function("tan", lambda m, x: m.tan(x), 4),
        Function("tanh", lambda m, x: m.tanh(x), 3.5),
        Function("arcsin", _inverse("sin"), 4.5, _UNIT),
        Function("arctan", _inverse("tan"), 4),
        Function("arctanh", _inverse("tanh"), 4.5, _UNIT),
        Function("gaussian", lambda m, x: m.exp(-(x**2)), 3.5),
    )
}

BASES = {
    function.name: function
    for function in (
        # As a tanh, it cannot overflow in its value or in any derivative.
        Function("silu", lambda m, x: x * (1 + m.tanh(x / 2)) / 2),
        Function("relu", lambda m, x: x * (x > 0)),
        Function("zero", lambda m, x: 0 * x),
        FUNCTIONS["linear"],
        FUNCTIONS["tanh"],
    )
}


def find_function(function: str | Function, extra: Iterable[Function] = ()) -> Function:
    """The function of this name, from `extra` or the built-in table."""
    if isinstance(function, Function):
        return function
    table = FUNCTIONS | {f.name: f for f in extra}
    if function not in table:
        raise ValueError(
            f"{function!r} is not a known function: choose from {', '.join(table)}, or pass a Function."
        )
    return table[function]
