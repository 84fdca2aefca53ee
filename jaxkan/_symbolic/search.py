"""`to_formula`: choosing a fit for every edge by the whole model's error against its complexity."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkan import _checks
from jaxkan._arrays import to_host
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.rewrites import as_written
from jaxkan._expressions.rounding import Judge
from jaxkan._model.functions import FUNCTIONS
from jaxkan._model.modules import KAN, to_model, to_network
from jaxkan._model.network import Network
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Loss, Rows, find_loss
from jaxkan._solvers import marquardt
from jaxkan._surgery.attribution import edge_moments
from jaxkan._surgery.grids import finite_inputs, spread_rows
from jaxkan._surgery.pruning import keep_edges
from jaxkan._symbolic.conversion import to_forest
from jaxkan._symbolic.curves import Fit, fit_curves
from jaxkan._symbolic.edges import Edge, Library, read_library, sample_edges, snap
from jaxkan._symbolic.formula import Formula, Snapped
from jaxkan._symbolic.precision import of_classifier, of_regression

MAX_EDGES = 1000
NAMES = "mse", "binary", "multiclass"
_SEARCH_ROWS = 2000
# Budgets in the units of `_work`, about 1 ns each. The clock is not used, so that results repeat.
_SWAP_WORK, _FINAL_WORK = 4e8, 1e9


class _Choice(NamedTuple):
    score: float
    loss: float
    network: Network
    fits: list[Fit]


def _work(network: Network, rows: int) -> float:
    """Of one Levenberg-Marquardt step."""
    return 3e5 + rows * network.size * (12 + network.out_features * network.size / 70)


@dataclasses.dataclass
class _Search:
    network: Network
    edges: list[Edge]
    rows: Rows
    loss: Loss
    unit: np.ndarray
    floor: float  # a loss that is only rounding
    price: float  # of a unit of complexity

    def misfit(self, loss: float) -> float:
        """Twice the negative log-likelihood per row, up to a constant."""
        return math.log(loss + self.floor) if self.loss.kind == "mse" else 2 * loss

    def cooled(self, network: Network, rows: Rows) -> Network:
        """With its logits scaled down if that helps: confident mistakes have no curvature to steer by."""
        logits, factors = network.trace(rows.x)[0], 0.5 ** np.arange(10)
        losses = [rows.weight @ self.loss.per_row(factor * logits, rows.y) for factor in factors]
        return network.replace(scaling=network.scaling * factors[np.argmin(losses)])

    def refit(self, network: Network, rows: Rows, steps: int) -> tuple[Network, float]:
        """All constants together. The loss is infinite if a term is not defined on some row."""
        if self.loss.kind != "mse":
            network = self.cooled(network, rows)
        problem = Linearization(network, rows, self.loss, self.unit, strict=True)
        # A gain of less than `least` in the misfit is no more than one idle constant would give.
        point, damping, least = problem.pack(network), 1e-3, 4 / len(rows.x)
        loss = problem.value(point)
        # Two sines of nearly one frequency can cancel at any amplitude, so amplitude has a small price.
        # It is relative to the node, or to the first amplitude if edges cancel there already.
        sines, best = np.zeros(problem.size), (loss, point)
        for layer, parts, sizes in zip(network.layers, problem.parts, problem.sum_variances(), strict=True):
            sines[parts[2]][2::3] = [
                (f == FUNCTIONS["sin"]) / (sizes[o] + layer.constants[n, 2] ** 2 / 10 + 1e-12)
                for n, (_, o, f) in enumerate(layer.terms)
            ]

        def linearize(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradient, matrix = problem.linearize(point)
            return gradient + 2 * ridge * point, matrix + np.diag(2 * ridge)

        for done in range(0, steps if np.isfinite(loss) else 0, 10):
            ridge, before = 1e-4 * loss * sines, loss
            point, _, damping, _, stuck = marquardt.minimize(
                lambda point: problem.value(point) + ridge @ point**2,  # noqa: B023
                linearize,
                point,
                min(10, steps - done),
                damping=damping,
                tolerance=least / 10,
                scaled=True,
            )
            loss = problem.value(point)
            best = (loss, point) if loss < best[0] else best
            if self.misfit(before) - self.misfit(loss) < (0.7 if stuck else 5 * least):
                break
        return problem.unpack(best[1]), best[0] if np.isfinite(best[0]) else math.inf

    def attempt(self, fits: list[Fit], steps: int) -> _Choice:
        return self.judge(snap(self.network, self.edges, fits), fits, steps)

    def judge(self, network: Network, fits: list[Fit], steps: int) -> _Choice:
        network, loss = self.refit(_without_dead_ends(network, self.rows.x), self.rows, steps)
        complexity = sum(term.function.complexity for layer in network.layers for term in layer.terms)
        return _Choice(self.misfit(loss) + self.price * complexity, loss, network, fits)

    def stakes(self, network: Network) -> list[tuple[float, int, int, float]]:
        """For each term, least first: the loss's rise without it, its layer and number, and its mean."""
        problem = Linearization(network, self.rows, self.loss, self.unit)
        parts = problem.sensitivities(problem.pack(network)), finite_inputs(network, self.rows.x)
        found = []
        for index, (layer, importance, z) in enumerate(zip(network.layers, *parts, strict=True)):
            for n, values in enumerate(layer.term_values(z) if layer.terms else ()):
                stake = importance[layer.terms[n].output] @ (values - values.mean()) ** 2
                found.append((stake, index, n, values.mean()))
        return sorted(found)

    def thin(self, best: _Choice) -> _Choice:
        """Drop the terms that the refit has left idle, then others whose work the rest can take over."""
        budget, kept = _SWAP_WORK / 2, 0
        while np.isfinite(best.loss) and budget > 0:
            stakes = self.stakes(best.network)
            idle = [s for s in stakes if self.misfit(best.loss + s[0]) < self.misfit(best.loss) + self.price]
            if not idle and (kept == len(stakes) or (kept > 3 and best.loss < self.floor)):
                break
            trial = self.judge(
                _without(best.network, (not kept and idle) or stakes[kept : kept + 1]), best.fits, 30
            )
            budget -= 15 * _work(best.network, len(self.rows.x))
            best, kept = (trial, 0) if trial.score < best.score else (best, min(kept + 1, len(stakes)))
        return best

    def ranked(self, options: list[list[Fit]], base: float, price: float) -> list[list[Fit]]:
        """Each edge's fits, best first by the loss that each should add to `base`, at this price."""
        return [
            sorted(fits, key=lambda fit: self.misfit(base + edge.stake * fit.error) + price * fit.complexity)
            for edge, fits in zip(self.edges, options, strict=True)
        ]

    def swap(self, best: _Choice, ranked: list[list[Fit]]) -> _Choice:
        """Try the runners-up, one edge at a time, for as long as the budget lasts."""
        budget = _SWAP_WORK
        for rank in range(6):
            for n, fits in enumerate(ranked):
                exact = best.loss < self.floor
                if rank >= len(fits) or fits[rank] is best.fits[n]:
                    continue
                if exact and (fits[rank].complexity >= best.fits[n].complexity or fits[rank].error > 1e-3):
                    continue
                if (budget := budget - 15 * _work(best.network, len(self.rows.x))) < 0:
                    return best
                trial = self.attempt([*best.fits[:n], fits[rank], *best.fits[n + 1 :]], 40)
                best = min(best, trial, key=lambda choice: choice.score)
        return best

    def choose(self, options: list[list[Fit]], base: float) -> _Choice:
        """A spline's own wiggles favour complex fits, so plain formulas get the first chance to be exact."""
        longest = snap(self.network, self.edges, [fits[-1] for fits in options])
        steps = int(np.clip(_SWAP_WORK / _work(longest, len(self.rows.x)), 10, 100))
        single = [[fit for fit in fits if len(fit.functions) < 2] for fits in options]
        tried: list[_Choice] = []
        plans = (
            [(single, 0.5), (single, 0.03), (options, 0.03)] if self.loss.kind == "mse" else [(options, 0)]
        )
        for fits, price in [*plans, (options, self.price)]:
            ranked = self.ranked(fits, base, max(price, self.price) if price else self.price / 30)
            first = [fits[0] for fits in ranked]
            if not any(all(a is b for a, b in zip(first, old.fits, strict=True)) for old in tried):
                tried.append(self.attempt(first, steps))
            best = min(tried, key=lambda choice: choice.score)
            if fits is single and (price < 0.5 or best.loss < self.floor):
                tried.append(best := self.swap(best, ranked))
            if best.loss < self.floor:
                break
        return self.thin(best)


def _without(network: Network, stakes: Sequence[tuple[float, int, int, float]]) -> Network:
    """The network with these terms replaced by their means."""
    for index, layer in enumerate(network.layers):
        means, bias = {n: mean for _, at, n, mean in stakes if at == index}, layer.bias.copy()
        for n, mean in means.items():
            bias[layer.terms[n].output] += mean
        kept = [n for n in range(len(layer.terms)) if n not in means]
        rest = [layer.terms[n] for n in kept], [layer.constants[n] for n in kept]
        network = network.with_layer(index, layer.with_terms(~layer.splines, *rest).replace(bias=bias))
    return network


def _without_dead_ends(network: Network, x: np.ndarray) -> Network:
    keep = [np.zeros_like(layer.splines) for layer in network.layers]
    for kept, layer in zip(keep, network.layers, strict=True):
        for term in layer.terms:
            kept[term.output, term.input] = True
    return keep_edges(network, keep, [moments.edge_mean for moments in edge_moments(network, x[:8])])


def _sample(network: Network, rows: Rows, count: int) -> Rows:
    """About `count` rows, with those at the extremes of every node: a term must be defined on them."""
    if len(rows.x) <= count:
        return rows
    return rows.pick(spread_rows(len(rows.x), count, *(z.T for z in finite_inputs(network, rows.x))))


def to_formula(
    model: KAN,
    x: Any,
    y: Any,
    *,
    library: Library = None,
    names: Sequence[str] | None = None,
    loss: str = "mse",
    terms: int = 3,
    simplicity: float = 1.0,
) -> Formula:
    """Snap every spline to library functions, then refit all constants together on the data.

    Edges that were fixed by hand keep their functions. For a short formula, `prune` first.

    Args:
        model: A trained model. It is left as it was.
        x: (n, in_features).
        y: The targets, as in `fit`.
        library: Names and `Function`s. The default is all the built-in ones.
        names: A name for each column. The default is the model's own or a DataFrame's, or x0, x1 and so on.
        loss: "mse", "binary" or "multiclass". With the last two, the expressions are logits.
        terms: The most terms on an edge. Those after the first are lines and sines.
        simplicity: The price of complexity, where 1 is the Bayesian information criterion's.
            Raise it for a shorter, less accurate formula.

    Returns:
        A `Formula`, with `.expressions`, `.symbols` and the measured `.error`.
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
    # Beyond a few thousand rows, more would mostly buy terms too small to read.
    price = simplicity * math.log(evidence := min(max(len(x), 8), 10 * _SEARCH_ROWS)) / evidence

    with marquardt.threads_for(count * 6):
        # A label tells far less than a value does.
        rows = _sample(network, every, max(_SEARCH_ROWS, 20 * count) * (1 if loss == "mse" else 3))
        problem = Linearization(network, rows, kind, unit)
        base, importance = problem.value(point := problem.pack(network)), problem.sensitivities(point)
        edges, curves = sample_edges(
            network, finite_inputs(network, rows.x), [n.splines for n in network.layers], importance
        )
        enough = (
            (base if loss == "mse" else 0.5) * price / np.array([max(edge.stake, 1e-300) for edge in edges])
        )
        curves = curves._replace(ridge=np.clip(1e-3 * enough, 1e-12, 1e-4))
        options = (
            fit_curves(curves, functions, _checks.integer("terms", terms, 1, 8), enough) if edges else []
        )
        search = _Search(network, edges, rows, kind, unit, rounding**2, price)
        snapped = search.choose(options, base).network
        more = _sample(snapped, every, max(int(_FINAL_WORK / 10 / _work(snapped, 1000) * 1000), len(rows.x)))
        steps = int(np.clip(_FINAL_WORK / _work(snapped, len(more.x)), 10, 150))
        snapped = search.refit(snapped, more, steps)[0]
    snapped = snapped.replace(feature_names=known)
    forest = to_forest(snapped)
    if loss == "mse" and not forest.parts and len(forest.constants) < 40:
        positive, trees = set(np.flatnonzero(x.min(0) > 0).tolist()), []
        for tree, target, size in zip(forest.outputs, rows.y.T, unit, strict=True):
            sample = Sample(rows.x.T.copy(), target, np.ones(len(target)))
            judge = Judge(sample, positive, len(target), (rounding * size) ** 2)
            trees.append(as_written(judge.rounded(judge.fit(tree)).tree, positive))
        forest = forest._replace(outputs=tuple(trees))
    outputs = forest(x.T).T
    error = float(kind.per_row(outputs, y).mean())
    if loss == "mse":
        error, seen = error**0.5, of_regression(forest, x.T, y.T, np.ones(len(x)))
    else:
        seen = of_classifier(x.T, kind.gauss_newton(outputs, y)[0])
    result = Snapped(snapped, to_model(snapped, dtype))
    return Formula.of_forest(forest, seen, names=labels, columns=known, error=error, snapped=result)
