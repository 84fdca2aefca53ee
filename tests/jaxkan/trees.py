"""Random trees, and their values by a plain recursion that shares nothing with the library's."""

import math

import numpy as np

import jaxkan
from jaxkan._expressions.tree import COS, EXP, LOG, SIN, Call, Factor, Number, Sum, Term
from jaxkan._model.functions import FUNCTIONS
from jaxkan._symbolic.forest import Forest
from jaxkan._symbolic.precision import of_regression

CALLS = [EXP, EXP, LOG, SIN, COS, *(FUNCTIONS[name] for name in ("tanh", "abs", "arctan", "arcsin"))]
EXACT = [1, 1, 1, -1, -1, 2, -2, 0.5, 3, math.pi, -1 / (4 * math.pi), 1 / math.sqrt(2 * math.pi), 2**0.5]
POWERS = [1, 1, 1, 1, -1, -1, 2, -2, 3, 0.5, 0.5, -0.5, 1.5, 1 / 3]
POSITIVE = {0, 1}


def as_formula(tree, sample, **known):
    """The `Formula` of a tree that was fitted to `sample`."""
    forest = Forest((), (tree,))
    evidence = of_regression(forest, sample.x, sample.y[None], sample.weight)
    return jaxkan.Formula.of_forest(forest, evidence, columns=None, **known)


def random_columns(rows=60):
    """Two positive columns, one of either sign with zeros, and one that is negative."""
    x = np.random.default_rng(0).uniform([[0.2], [0.5], [-2], [-3]], [[2], [3], [2], [-0.3]], (4, rows))
    x[2, :3] = 0
    return x


def random_tree(rng, depth=2):
    def number(exact, share_free):
        if rng.random() < share_free:
            return Number(float(rng.choice([-1, 1]) * rng.uniform(0.2, 2.5)), True)
        return Number(float(rng.choice(exact)))

    def factor():
        kind = rng.random() if depth else 0
        base = int(rng.integers(4)) if kind < 0.55 else random_tree(rng, depth - 1)
        return Factor(
            Call(CALLS[rng.integers(len(CALLS))], base) if kind > 0.78 else base, number(POWERS, 0.08)
        )

    counts = [rng.choice([1, 1, 2, 3]), *rng.choice([0, 0, 1, 1, 2], rng.choice([0, 1, 1, 2]))]
    return Sum(tuple(Term(number(EXACT, 0.5), tuple(factor() for _ in range(n))) for n in counts))


@np.errstate(all="ignore")
def values_of(base, x):
    """NaN on a row where any part is not finite, or so large that rounding would decide the rest."""
    if isinstance(base, int):
        return x[base]
    if isinstance(base, Call):
        found = getattr(np, base.function.name)(values_of(base.argument, x))
    else:
        found = np.zeros(x.shape[1], x.dtype)
        for coefficient, factors in base.terms:
            powers = [values_of(inner, x) ** power.value for inner, power in factors]
            found = found + coefficient.value * math.prod(powers)
    return np.where(abs(found) < 1e4, found, np.nan)


def cases(count, seed=0, depth=2):
    """Trees with the rows on which they are defined, and their values there."""
    rng, x = np.random.default_rng(seed), random_columns()
    while count:
        tree = random_tree(rng, depth)
        values = values_of(tree, x)
        if (rows := np.isfinite(values)).sum() >= 10:
            count -= 1
            yield tree, x[:, rows], values[rows]
