"""`discover`: from a table to its law."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._discovery.arguments import read_library, read_table
from jaxkan._discovery.assessment import Assessment, Candidate
from jaxkan._discovery.result import Discovery
from jaxkan._discovery.stages import KAN_ROWS, Course
from jaxkan._expressions.length import nodes
from jaxkan._expressions.origins import suited
from jaxkan._expressions.refit import Fitted
from jaxkan._expressions.rewrites import as_written
from jaxkan._expressions.tree import columns
from jaxkan._progress import progress_bar
from jaxkan._solvers import marquardt
from jaxkan._symbolic.edges import Library
from jaxkan._symbolic.forest import Forest
from jaxkan._symbolic.formula import Columns, Formula
from jaxkan._symbolic.precision import of_regression

_MOST_TRAINING_ROWS = 20_000


@np.errstate(all="ignore")
def discover(
    x: ArrayLike,
    y: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    errors: ArrayLike | None = None,
    library: Library = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool | None = None,
) -> Discovery:
    """Find the formula that gives y from x.

    A KAN is fitted to the data and shows their structure. A search then edits and refits formulas that
    start from it. All of it runs on the CPU in float64, whatever JAX's settings.

    Args:
        x: (n, in_features) or (n,): an array or a DataFrame, in any units.
        y: (n,).
        names: A name for each column. The default is a DataFrame's own, or x0, x1 and so on.
        sample_weight: (n,), the relative weight of each row's squared error.
        errors: The standard deviation of y: one number, or one for each row. With neither this nor
            weights, the noise is estimated: a fixed amount, plus a part that grows as y or as its root.
        library: Names and `Function`s that a formula may call. Arithmetic and powers are always allowed.
            The default is exp, log, sin, cos, tan, tanh, arcsin, arctan and abs.
        effort: How long to search, relative to the default.
        seed: Of the held-out rows and the KANs' first weights. The same seed gives the same answer.
        progress: Whether to show a progress bar. The default is on a terminal only.

    Returns:
        A `Discovery`, with `.best`, `.front` and `.is_law`. Print it for a table.

    Example:
        >>> s = np.linspace(0.1, 20, 50)
        >>> print(discover(s, 7.2 * s / (s + 1.9), ["s"]).best)
        7.2*s/(s + 1.9)
    """
    if isinstance(effort, bool) or not isinstance(effort, int | float | np.number) or not 0 < effort <= 1000:
        raise ValueError(f"effort must be a number above 0 and at most 1,000, but is {effort!r}.")
    seed = _checks.integer("seed", seed, 0)
    table, functions = read_table(x, y, sample_weight, errors, seed), read_library(library)
    named = _own_name(x) if names is None else names
    labels = _checks.feature_names(Columns(len(table.sample.x), None), named, x)
    known = _checks.column_names(x) or (None if names is None else tuple(labels))
    rows = len(table.rows)
    trained = rows if rows < KAN_ROWS else min(rows * 4 // 5, _MOST_TRAINING_ROWS)

    with marquardt.threads_for(0), progress_bar(progress, "Fitting a KAN") as show:

        def report(done: float, best: Fitted) -> None:
            show(done, f"Searching: the best has size {nodes(best.tree)}")

        sample = table.sample.pick(slice(trained))
        course = Course(sample, table.weighted, functions, table.rounding, effort, seed, report)
        found = Assessment([one.tree for one in course.run()], table, trained, course.columns, seed)

    inputs, target, weight = found.sample.pick(~found.outliers)
    least_noise = found.least_noise()[~found.outliers]

    def formula(one: Candidate) -> Formula:
        forest = Forest((), (suited(as_written(one.fitted.tree, found.sample.positive), inputs),))
        evidence = of_regression(forest, inputs, target[None], weight)
        return Formula.of_forest(
            forest,
            evidence._replace(root=np.minimum(evidence.root, 1 / least_noise[:, None, None])),
            names=labels,
            columns=known,
            error=found.error(one.fitted.tree),
            held_out_error=found.held_out_error(one),
        )

    best = formula(found.best)
    front = _front([formula(one) for one in found.candidates if one is not found.best], best)
    outliers = tuple(sorted(table.rows[found.outliers].tolist()))
    rivals = tuple(map(formula, found.rivals))
    verdict = " ".join([found.verdict, *_twins(table.sample.x, columns(found.best.fitted.tree), labels)])
    unrounded = formula(found.unrounded())
    return Discovery(best, unrounded, front, rivals, found.is_law, verdict, found.noise, outliers)


def _twins(x: np.ndarray, used: set[int], names: Sequence[str]) -> list[str]:
    """A sentence for each column that the search left out because it equals one of those `used`."""
    return [
        f"The columns {names[first]} and {names[other]} are equal, so either may be the one that matters."
        for first in sorted(used)
        for other in range(first + 1, len(x))
        if np.array_equal(x[first], x[other])
    ]


def _own_name(x: object) -> list[str] | None:
    """A pandas Series has one name, where a DataFrame has columns."""
    name = getattr(x, "name", None) if getattr(x, "ndim", 0) == 1 else None
    return [name] if isinstance(name, str) else None


def _front(others: list[Formula], best: Formula) -> tuple[Formula, ...]:
    """By size, with each more accurate than the last. One that only seems to beat `best` is left out."""
    shorter = [one for one in others if one.size < best.size and one.error > best.error]
    longer = [one for one in others if one.size > best.size]
    front: list[Formula] = []
    for one in sorted([*shorter, best, *longer], key=lambda one: (one.size, one.error)):
        if not front or one is best or one.error < 0.98 * front[-1].error:
            front.append(one)
    return tuple(front)
