"""What every kind of edit needs: the rows, a tree to first order, and good starting constants."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._discovery.features import Product, product_values
from jaxkan._discovery.screening import Addition
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.simplify import is_call
from jaxkan._expressions.tree import (
    EXP,
    Base,
    Call,
    Factor,
    Number,
    Path,
    Sum,
    Term,
    free,
    map_terms,
    slots,
    sum_at,
    sums,
    total,
    with_sum,
)
from jaxkan._expressions.values import Program, evaluate
from jaxkan._model.functions import Function

# A new constant term starts here, since the normal form drops one that is exactly 0.
NEARLY_ZERO = Term(free(1e-30))


class Edit(NamedTuple):
    score: float  # a forecast, of which lower is better
    tree: Sum


class Linearised(NamedTuple):
    residual: np.ndarray
    adjoints: dict[Path, np.ndarray]  # for each sum, how the weighted values answer to a change in it
    jacobian: np.ndarray  # (free constants, n)


class Workbench:
    """The rows on which edits are screened, and the work that this has taken, in the units of `Judge`."""

    def __init__(self, sample: Sample, atoms: Sequence[Base], library: Sequence[Function]) -> None:
        self.sample, self.atoms, self.library, self.work = sample, atoms, library, 0.0
        self.positive = [n for n in atoms if isinstance(n, int) and sample.x[n].min() > 0]
        self.logs = np.log(sample.x[self.positive])

    def values(self, term: Term) -> np.ndarray:
        return evaluate(total(term), self.sample.x)

    def linearised(self, tree: Sum) -> Linearised:
        """The adjoint of a sum is the derivative with respect to a constant of 0 that is added to it."""
        marks = {path: Term(free(0)) for path, _ in sums(tree)}
        for path, mark in marks.items():
            tree = with_sum(tree, path, total(*sum_at(tree, path).terms, mark))
        program, paths = Program(tree, self.sample.x), {id(mark): path for path, mark in marks.items()}
        residual = self.sample.weight * (self.sample.y - program(program.start))
        jacobian, places = program.jacobian(self.sample.weight), [paths.get(id(s.term)) for s in slots(tree)]
        adjoints = {path: row for path, row in zip(places, jacobian, strict=True) if path is not None}
        return Linearised(residual, adjoints, jacobian[[path is None for path in places]])

    def _takes_any_power(self, base: Base) -> bool:
        """An exponential is left out: its rate does the work of a power."""
        return bool(evaluate(base, self.sample.x).min() >= 0) and not is_call(base, EXP)

    def power_of(self, addition: Addition) -> Factor:
        """The factor whose logarithm is this multiple of a feature's logarithm."""
        ((base, power),) = addition.feature.factors()
        wanted = float(np.clip(np.nan_to_num(power.value * addition.coefficient), -6, 6))
        return Factor(
            base, free(wanted) if self._takes_any_power(base) else Number(float(round(wanted) or 1))
        )

    def relaxed(self, tree: Sum, *, powers: bool = False, columns: bool = False) -> Sum:
        """With every coefficient free, and a constant in each function's argument.

        With `powers`, so is every power that can be. With `columns`, each term also gets a free power of
        every positive column that it lacks.
        """

        def relax(term: Term) -> Term:
            factors = []
            for base, power in term.factors:
                if isinstance(base, Call) and base.function is not EXP and base.argument.terms[-1].factors:
                    base = Call(base.function, total(*base.argument.terms, NEARLY_ZERO))
                factors.append(
                    Factor(base, free(power.value) if powers and self._takes_any_power(base) else power)
                )
            if columns and factors:
                factors += [Factor(n, free(0)) for n in self.positive if all(n != f.base for f in factors)]
            return Term(free(term.coefficient.value), tuple(factors))

        return map_terms(tree, relax)

    def matched(self, old: np.ndarray, factors: Product, adjoint: np.ndarray) -> Term:
        """The term with these factors whose coefficient, and powers of positive columns, best keep `old`."""
        new = product_values(factors, self.sample.x)
        ratio, weight = old / new, abs(adjoint * old)
        powers = np.zeros(len(self.positive))
        if np.isfinite(ratio * weight).all() and (ratio.min() > 0 or ratio.max() < 0):
            design = np.vstack([np.ones(len(old)), self.logs]) * weight
            powers = np.linalg.lstsq(design.T, np.log(abs(ratio)) * weight)[0][1:]
            new = new * np.exp(powers @ self.logs)
        scale = (adjoint * new) @ (adjoint * old) / ((adjoint * new) @ (adjoint * new))
        extra = (Factor(n, free(p)) for n, p in zip(self.positive, powers.tolist(), strict=True))
        return Term(free(scale or 1e-3), (*factors, *extra))

    def power_law(self) -> Sum:
        """The product of powers of the positive columns that fits the logarithm of the targets."""
        _, y, weight = self.sample
        sign = np.sign(np.sum(weight**2 * y)) or 1.0
        # Rows on the wrong side of zero have no logarithm, and stand in as small values.
        return total(self.matched(sign * np.maximum(sign * y, 0.1 * np.median(abs(y)) + 1e-300), (), weight))
