"""`to_formula`: snapping every edge of a model, and shortening the formula that results."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._model.modules import KAN, to_model, to_network
from jaxkan._model.network import Network
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Loss, Rows, find_loss
from jaxkan._solvers import marquardt
from jaxkan._surgery.grids import finite_inputs
from jaxkan._symbolic.choice import Search, sample_rows, step_work
from jaxkan._symbolic.conversion import to_forest
from jaxkan._symbolic.curves import fit_curves
from jaxkan._symbolic.edges import Library, read_library, sample_edges
from jaxkan._symbolic.exponents import fit_power, with_exponents_of
from jaxkan._symbolic.forest import Forest
from jaxkan._symbolic.formula import Formula, Snapped
from jaxkan._symbolic.orientation import upright
from jaxkan._symbolic.precision import Evidence, of_classifier, of_regression
from jaxkan._symbolic.shortening import MOST_TERMS, Shortener, without_rounding_errors

# The refit of all constants together takes a time that grows as the cube of the number of edges.
MAX_EDGES = 1000
NAMES = "mse", "binary", "multiclass"
# Fits are chosen on a sample of about this many rows. The final refit uses as many as its budget allows.
_SEARCH_ROWS = 2000
_FINAL_WORK = 1e9  # the budget of the final refit, in the units of `step_work`


def _error(forest: Forest, rows: Rows, loss: Loss) -> float:
    error = float(loss.per_row(forest.on_rows(rows.x), rows.y).mean())
    return error**0.5 if loss.kind == "mse" else error


def _evidence(forest: Forest, rows: Rows, loss: Loss) -> Evidence:
    if loss.kind == "mse":
        return of_regression(forest, rows.x.T, rows.y.T, np.ones(len(rows.x)))
    # The loss is the mean over independent outputs, where their likelihood is the sum.
    root = loss.gauss_newton(forest.on_rows(rows.x), rows.y)[0]
    return of_classifier(rows.x.T, root * loss.freedom(len(forest.outputs)) ** 0.5)


def _refitted_to(search: Search, network: Network, forest: Forest, evidence: Evidence) -> Network | None:
    """The network refitted to the formula's values, or None if its edges cannot take them."""
    rows = search.rows._replace(y=forest.on_rows(search.rows.x))
    unit = np.where(rows.y.std(0) > 0, rows.y.std(0), 1)
    exact = dataclasses.replace(search, rows=rows, loss=find_loss("mse"), unit=unit, floor=1e-24)
    network = exact.drop_terms(
        exact.judge(with_exponents_of(network, forest), [], 100), idle_only=True
    ).network
    apart = (to_forest(network)(evidence.columns) - forest(evidence.columns)) / evidence.slack
    return network if (apart**2).mean(1).max() <= 1 else None


def _written(
    search: Search, starts: list[Network], rows: Rows, every: Rows, evidence: float
) -> tuple[Forest, Network]:
    """Shorten each network's formula, and return the best one with a network that computes it.

    A short formula is taken only if the network's edges can be refitted to its values, so that
    `Formula.model` agrees with it. If none can, the result is the plain formula of the first network.
    """
    positive = set(np.flatnonzero(every.x.min(0) > 0).tolist())
    if search.loss.kind == "mse":
        shorten = Shortener.of_values(rows.x, rows.y, positive, evidence, search.floor * search.unit**2)
    else:
        logits = starts[0].trace(rows.x).outputs
        shorten = Shortener.of_logits(rows.x, logits, positive, evidence, search.loss.kind == "multiclass")
    for _, forest, start in sorted(filter(None, map(shorten, starts)), key=lambda one: one.score):
        defined = math.isfinite(_error(forest, every, search.loss))
        if followed := defined and _refitted_to(search, start, forest, _evidence(forest, rows, search.loss)):
            return forest, followed
    forest = to_forest(starts[0])
    if search.loss.kind == "mse":
        rounding = search.floor**0.5 * search.unit
        if _error(forest, rows, search.loss) < rounding.max():
            forest = without_rounding_errors(forest, rows.x, rounding)
    return forest, starts[0]


def to_formula(
    model: KAN,
    x: ArrayLike,
    y: ArrayLike,
    *,
    library: Library = None,
    names: Sequence[str] | None = None,
    loss: str = "mse",
    terms: int = 3,
    simplicity: float = 1.0,
) -> Formula:
    """Snap every spline to library functions, then refit all constants together on the data.

    A short formula is then tidied: constants become 0, fractions or multiples of pi where the data allow.
    Edges that were fixed by hand keep their functions. For a short formula, `prune` first. For a law
    whose structure the model does not have, use `discover`.

    Args:
        model: A trained model. It is left as it was.
        x: (n, in_features).
        y: The targets, as in `fit`.
        library: Names and `Function`s. The default is all the built-in ones, and powers with any exponent.
        names: A name for each column. The default is the model's own or a DataFrame's, or x0, x1 and so on.
        loss: "mse", "binary" or "multiclass". With the last two, the expressions are logits.
        terms: The most terms on an edge. Those after the first are lines and sines.
        simplicity: The price of complexity, where 1 is the Bayesian information criterion's.
            Raise it for a shorter, less accurate formula.

    Returns:
        A `Formula`, with `.expressions`, `.constants`, `.model` and the measured `.error`.
    """
    if not isinstance(model, KAN):
        raise TypeError(f"to_formula takes a jaxkan.KAN, but model is a {type(model).__name__}.")
    if loss not in NAMES:
        raise ValueError(f"loss must be one of {', '.join(NAMES)}, but is {loss!r}.")
    if not 0 <= simplicity < math.inf:
        raise ValueError(f"simplicity must be a finite number of 0 or more, but is {simplicity!r}.")
    dtype, network, kind = to_network(model).dtype, to_host(to_network(model)), find_loss(loss)
    network.refuse_constraints("to_formula")
    functions, labels = read_library(library), _checks.feature_names(network, names, x)
    if (count := sum(int(layer.splines.sum()) for layer in network.layers)) > MAX_EDGES:
        raise ValueError(
            f"The model has {count:,} splines, over the limit of {MAX_EDGES:,} for a formula: prune it."
        )
    # The formula matches later DataFrames to the names that its columns are known by.
    known = network.feature_names or _checks.column_names(x) or (None if names is None else tuple(labels))
    x = _checks.by_name(network, x)
    narrow = np.float32 in (np.asarray(x).dtype, np.asarray(y).dtype)
    x = _checks.rows(network, x)
    y = kind.targets(y, len(x), network.out_features, np.float64)
    every = Rows(x, y, np.full(len(x), 1 / len(x)))
    unit = np.where(y.std(0) > 0, y.std(0), 1) if loss == "mse" else np.ones(1)
    rounding = (3e-7 if narrow else 1e-13) * max(np.max(abs(y).max(0) / unit), 1)
    # The price of the Bayesian information criterion, log(n) / n. The rows are capped, since more would
    # mostly justify terms that are too small to be worth reading.
    price = simplicity * math.log(evidence := min(max(len(x), 8), 10 * _SEARCH_ROWS)) / evidence

    with marquardt.threads_for(count * 6), np.errstate(all="ignore"):
        # A class label carries far less information than a value, so a classifier gets three times the rows.
        rows = sample_rows(network, every, max(_SEARCH_ROWS, 20 * count) * (1 if loss == "mse" else 3))
        problem = Linearization(network, rows, kind, unit)
        base, importance = problem.value(point := problem.pack(network)), problem.sensitivities(point)
        splines = [layer.splines for layer in network.layers]
        edges, curves = sample_edges(network, finite_inputs(network, rows.x), splines, importance)
        enough = (
            (base if loss == "mse" else 0.5)
            * price
            / np.array([max(edge.saliency, 1e-300) for edge in edges])
        )
        curves = curves._replace(ridge=np.clip(1e-3 * enough, 1e-12, 1e-4))
        options = (
            fit_curves(curves, functions, _checks.integer("terms", terms, 1, 8), enough) if edges else []
        )
        if library is None and len(edges) <= MOST_TERMS:
            options = [fits + fit_power(curves, n, fits) for n, fits in enumerate(options)]
        search = Search(network, edges, rows, kind, unit, rounding**2, price)
        best = search.choose(options, base)
        affordable = int(_FINAL_WORK / 10 / step_work(best.network, 1000) * 1000)
        more = sample_rows(best.network, every, max(affordable, len(rows.x)))
        steps = int(np.clip(_FINAL_WORK / step_work(best.network, len(more.x)), 10, 150))
        snapped = search.refit(best.network, more, steps)[0]

        # A network's refit cannot change exponents. So a second start with powers goes to the shortener,
        # which can.
        exact = best.loss < search.floor
        starts = [snapped, *filter(None, [None if exact else search.with_powers(options)])]
        forest, snapped = _written(search, starts, more, every, evidence / max(simplicity, 1e-9))
        error, information = _error(forest, every, kind), _evidence(forest, more, kind)
        snapped = upright(snapped, finite_inputs(snapped, rows.x)).replace(feature_names=known)
    result = Snapped(snapped, to_model(snapped, dtype))
    return Formula.of_forest(forest, information, names=labels, columns=known, error=error, snapped=result)
