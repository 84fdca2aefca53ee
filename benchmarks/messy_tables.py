"""Synthetic tables with the faults of real ones: heavy tails, gaps, categories and idle columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class MessyTable(NamedTuple):
    x: np.ndarray  # NaN marks a gap, and a category is a whole number
    y: np.ndarray
    classes: bool
    categories: tuple[int, ...]  # the categorical columns


def _with_gaps(rng: np.random.Generator, values: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    return np.where(rng.random(len(values)) < share, np.nan, values)


def _levels(rng: np.random.Generator, count: int, rows: int) -> np.ndarray:
    """Levels whose frequencies follow Zipf's law."""
    shares = 1 / np.arange(1, count + 1)
    return rng.choice(count, rows, p=shares / shares.sum())


def customers(rng: np.random.Generator, rows: int) -> MessyTable:
    """Spending, from lognormal and Pareto columns, with Student noise of three degrees of freedom."""
    income, balance = rng.lognormal(10, 1.5, rows), rng.pareto(1.1, rows) * (rng.random(rows) < 0.7)
    age, visits = rng.uniform(18, 80, rows).round(), rng.negative_binomial(1, 0.1, rows)
    plan, city = _levels(rng, 4, rows), _levels(rng, 60, rows)
    y = (
        0.7 * np.log(income)
        + np.log1p(balance)
        + np.sin(age / 9)
        + 1.2 * (visits > 10)
        + np.array([0, 1, -1, 0.5])[plan] * (1 + (age > 50))
        + rng.normal(0, 0.7, 60)[city]
        + 0.4 * rng.standard_t(3, rows)
    )
    known = _with_gaps(rng, income, 0.05 + 0.25 * (income > 1e5)), balance, _with_gaps(rng, age, 0.1)
    idle = rng.standard_cauchy(rows), rng.normal(size=rows), rng.lognormal(0, 3, rows)
    return MessyTable(np.column_stack([plan, city, *known, visits, *idle]), y, False, (0, 1))


def loans(rng: np.random.Generator, rows: int) -> MessyTable:
    """Default on a loan, from a ratio of lognormal columns and a score that is -9999 where it is unknown."""
    income = rng.lognormal(10, 1, rows)
    debt, score, late = income * rng.lognormal(-1, 1, rows), rng.normal(650, 70, rows), rng.poisson(0.5, rows)
    purpose, branch = _levels(rng, 6, rows), _levels(rng, 30, rows)
    logit = (
        1.3 * np.log(debt / income)
        - (score - 650) / 50
        + 1.5 * (late > 1)
        + rng.normal(0, 0.8, 6)[purpose]
        + rng.normal(0, 0.5, 30)[branch]
    )
    recorded = np.where(rng.random(rows) < 0.05, -9999, score.round())
    columns = _with_gaps(rng, purpose, 0.05), branch, _with_gaps(rng, income, 0.1), debt, recorded, late
    x = np.column_stack([*columns, rng.standard_t(1.5, (rows, 3))])
    return MessyTable(x, (rng.logistic(size=rows) < logit).astype(int), True, (0, 1))


TABLES: dict[str, Callable[[np.random.Generator, int], MessyTable]] = {
    "messy-customers": customers,
    "messy-loans": loans,
}
