"""A tree's values on rows, and their derivatives with respect to its free constants, in NumPy."""

from collections.abc import Callable

import numpy as np

from jaxkan._expressions.tree import COS, Base, Call, Number, Sum, Term, with_numbers
from jaxkan._model.functions import FUNCTIONS, Function

Values = np.ndarray | float

# Each takes the argument and the function's value there. Other functions are differenced.
_SLOPES: dict[Function, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    FUNCTIONS["exp"]: lambda x, y: y,
    FUNCTIONS["log"]: lambda x, y: 1 / x,
    FUNCTIONS["sin"]: lambda x, y: np.cos(x),
    COS: lambda x, y: -np.sin(x),
    FUNCTIONS["tan"]: lambda x, y: 1 + y * y,
    FUNCTIONS["tanh"]: lambda x, y: 1 - y * y,
    FUNCTIONS["arctan"]: lambda x, y: 1 / (1 + x * x),
    FUNCTIONS["arcsin"]: lambda x, y: 1 / np.sqrt(1 - x * x),
    FUNCTIONS["abs"]: lambda x, y: np.sign(x),
}


def _raised(base: np.ndarray, power: float) -> np.ndarray:
    """`base ** power`. NumPy's general power is slow for negative bases, so small integers multiply."""
    if power == 1:
        return base
    if power in (-4, -3, -2):
        return 1 / _raised(base, -power)
    if power in (3, 4):
        return base * base * (base if power == 3 else base * base)
    return base**power


def _value(base: Base, x: np.ndarray) -> np.ndarray:
    if isinstance(base, int):
        return x[base]
    if isinstance(base, Call):
        return base.function.formula(np, _value(base.argument, x))
    result = np.zeros(x.shape[1])
    for coefficient, factors in base.terms:
        product: Values = coefficient.value
        for inner, power in factors:
            product = product * _raised(_value(inner, x), power.value)
        result += product
    return result


@np.errstate(all="ignore")
def evaluate(base: Base, x: np.ndarray) -> np.ndarray:
    """The values (n,) on columns x (in_features, n). They are NaN or infinite where it is not defined."""
    return _value(base, x)


class _Varying:
    """A factor whose base or power has free constants, with the values of the last forward pass."""

    __slots__ = "argument", "base", "function", "inner", "power", "slope", "slot", "value"

    def __init__(self, inner: "list[_Product]", function: Function | None, base: np.ndarray) -> None:
        self.inner, self.function = inner, function
        self.slope = function and _SLOPES.get(function)
        self.argument = self.base = self.value = base
        self.power, self.slot = 1.0, -1

    def forward(self, point: np.ndarray) -> np.ndarray:
        if self.inner:
            self.base = self.argument = _add([term.forward(point) for term in self.inner])
            if self.function:
                self.base = self.function.formula(np, self.argument)
        if self.slot >= 0:
            self.power = point[self.slot]
        self.value = _raised(self.base, self.power)
        return self.value

    def backward(self, adjoint: np.ndarray, jacobian: np.ndarray) -> None:
        if self.slot >= 0:
            jacobian[self.slot] = adjoint * self.value * np.log(np.where(self.base > 0, self.base, 1))
        if self.inner:
            if self.power != 1:
                adjoint = adjoint * self.power * _raised(self.base, self.power - 1)
            if self.slope:
                adjoint = adjoint * self.slope(self.argument, self.base)
            elif self.function:
                adjoint = adjoint * self.function.slope(self.argument)
            for term in self.inner:
                term.backward(adjoint, jacobian)


def _add(parts: list[np.ndarray]) -> np.ndarray:
    return sum(parts[1:], parts[0])


class _Product:
    """A term. Its exact factors are multiplied once, and its free powers of fixed bases are one matmul."""

    __slots__ = "fixed", "logs", "means", "monomial", "powers", "scale", "slot", "unscaled", "varying"

    def __init__(self, term: Term, x: np.ndarray, start: list[float], centred: bool) -> None:
        def claim(number: Number) -> int:
            start.append(number.value)
            return len(start) - 1

        self.slot = claim(term.coefficient) if term.coefficient.free else -1
        self.scale = term.coefficient.value
        self.fixed = np.ones(x.shape[1])
        self.varying: list[_Varying] = []
        logs, powers = [], []
        for base, power in term.factors:
            inner = [] if isinstance(base, int) or not _has_free(base) else _terms_of(base)
            values = self.fixed if inner else _value(base, x)
            if not inner and not power.free:
                self.fixed = self.fixed * _raised(values, power.value)
            elif not inner and values.min() > 0:
                logs.append(np.log(values))
                powers.append(claim(power))
            else:
                products = [_Product(t, x, start, centred) for t in inner]
                factor = _Varying(products, base.function if isinstance(base, Call) else None, values)
                factor.power, factor.slot = power.value, claim(power) if power.free else -1
                self.varying.append(factor)
        self.powers, self.logs = np.array(powers, int), np.array(logs)
        self.means = None
        if centred and logs and self.slot >= 0:
            self.means = self.logs.mean(1)
            self.logs -= self.means[:, None]
            start[self.slot] *= np.exp(self.means @ [start[n] for n in powers])
        self.monomial = self.unscaled = self.fixed

    def product(self, point: np.ndarray) -> np.ndarray:
        """The term's values without its coefficient."""
        if len(self.powers):
            self.monomial = self.fixed * np.exp(point[self.powers] @ self.logs)
        self.unscaled = self.monomial
        for factor in self.varying:
            self.unscaled = self.unscaled * factor.forward(point)
        return self.unscaled

    def forward(self, point: np.ndarray) -> np.ndarray:
        if self.slot >= 0:
            self.scale = point[self.slot]
        return self.scale * self.product(point)

    def backward(self, adjoint: np.ndarray, jacobian: np.ndarray) -> None:
        if self.slot >= 0:
            jacobian[self.slot] = adjoint * self.unscaled
        if len(self.powers):
            jacobian[self.powers] = self.logs * (self.scale * adjoint * self.unscaled)
        for factor in self.varying:
            # The other factors are multiplied afresh, since dividing this one out fails where it is 0.
            others = self.scale * adjoint * self.monomial
            for other in self.varying:
                if other is not factor:
                    others *= other.value
            factor.backward(others, jacobian)

    def uncentre(self, point: np.ndarray) -> None:
        if self.means is not None:
            point[self.slot] *= np.exp(-self.means @ point[self.powers])
        for factor in self.varying:
            for term in factor.inner:
                term.uncentre(point)


def _terms_of(base: Call | Sum) -> list[Term]:
    return list((base.argument if isinstance(base, Call) else base).terms)


def _has_free(base: Call | Sum) -> bool:
    return any(
        coefficient.free or any(p.free or (not isinstance(b, int) and _has_free(b)) for b, p in factors)
        for coefficient, factors in _terms_of(base)
    )


class Program:
    """A tree on fixed columns x (in_features, n), as a function of the vector of its free constants.

    With `centred`, a term `c * x**p` is held as `c' * (x / g)**p`, where g is the geometric mean of x.
    Then c' hardly depends on p, and a solver has no curved valley to follow.
    """

    def __init__(self, tree: Sum, x: np.ndarray, *, centred: bool = False) -> None:
        start: list[float] = []
        self.tree, self.rows = tree, x.shape[1]
        self.terms = [_Product(term, x, start, centred) for term in tree.terms]
        self.start = np.array(start)

    def __call__(self, point: np.ndarray) -> np.ndarray:
        return _add([term.forward(point) for term in self.terms] or [np.zeros(self.rows)])

    def jacobian(self, weight: np.ndarray) -> np.ndarray:
        """The derivatives (constants, n) of `weight` times the values of the last call, by reverse mode."""
        jacobian = np.empty((len(self.start), self.rows))
        for term in self.terms:
            term.backward(weight, jacobian)
        # A root has no finite slope where its argument is 0, as it may be on a row for any constants.
        if not np.isfinite(jacobian.sum()):
            jacobian[~np.isfinite(jacobian)] = 0
        return jacobian

    def tree_at(self, point: np.ndarray) -> Sum:
        point = point.copy()
        for term in self.terms:
            term.uncentre(point)
        return with_numbers(self.tree, [Number(value, True) for value in point.tolist()])
