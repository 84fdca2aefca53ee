"""Choosing one of its candidate fits for every edge, by the whole model's error against its complexity.

To "snap" an edge is to replace its spline by a fit. Each snapped network is refitted, and then scored by

    misfit(loss) + price * (the summed complexity of its functions).

With a price of log(n) / n for n rows, that is the Bayesian information criterion (Schwarz 1978) over n.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._model.functions import FUNCTIONS
from jaxkan._model.network import Network, Term
from jaxkan._model.powers import exponent_of
from jaxkan._problems.linearization import Linearization
from jaxkan._problems.losses import Loss, Rows
from jaxkan._solvers import marquardt
from jaxkan._surgery.attribution import edge_moments
from jaxkan._surgery.grids import finite_inputs, spread_rows
from jaxkan._surgery.pruning import keep_edges
from jaxkan._symbolic.curves import Fit
from jaxkan._symbolic.edges import Edge, snap

# The budget for trying other fits, in the units of `step_work`. It is counted and not timed, so that results
# repeat.
_SWAP_WORK = 4e8
# A line is tried in place of a term if it leaves less than this share of the term's variance. That is a
# deviation of 1%.
_STRAIGHT = 1e-4


class Choice(NamedTuple):
    """A snapped and refitted network, with the fit that it took for each edge. A lower score is better."""

    score: float
    loss: float
    network: Network
    fits: list[Fit]


class _Plan(NamedTuple):
    """A first choice for each edge among its `options`, at this price of complexity."""

    options: list[list[Fit]]
    price: float
    swaps: bool = False  # whether to try the runners-up


class _Saliency(NamedTuple):
    """What it would cost to replace one term by its mean. Records sort by that cost."""

    increase: float  # in the loss
    layer: int
    term: int
    mean: float


def step_work(network: Network, rows: int) -> float:
    """The estimated cost of one Levenberg-Marquardt step, in units of about 1 ns.

    Its terms are a fixed overhead, building the Jacobian, and J^T J.
    """
    return 3e5 + rows * network.size * (12 + network.out_features * network.size / 70)


@dataclasses.dataclass
class Search:
    """Scores snapped networks by their misfit on `rows` plus the price of their functions' complexity."""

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

    def temperature_scaled(self, network: Network, rows: Rows) -> Network:
        """The classifier with its logits scaled by the best of 1, 1/2, 1/4 and so on.

        Snapping can make confident mistakes, where the cross-entropy has no curvature for Gauss-Newton to
        use.
        """
        logits, factors = network.trace(rows.x).outputs, 0.5 ** np.arange(10)
        losses = [rows.weight @ self.loss.per_row(factor * logits, rows.y) for factor in factors]
        return network.replace(scaling=network.scaling * factors[np.argmin(losses)])

    def refit(self, network: Network, rows: Rows, steps: int) -> tuple[Network, float]:
        """Fit all constants together, by up to `steps` steps of Levenberg-Marquardt.

        Return the network and loss.
        The loss is infinite if a term is not defined on some row.
        """
        if self.loss.kind != "mse":
            network = self.temperature_scaled(network, rows)
        problem = Linearization(network, rows, self.loss, self.unit, strict=True)
        # A useless constant lowers the misfit by about 1 / rows. A gain of a few times that is not worth more
        # steps.
        point, damping, least = problem.pack(network), 1e-3, 4 / len(rows.x)
        loss = problem.value(point)
        # Two sines of nearly one frequency can cancel at any amplitude, so amplitudes get a small ridge
        # penalty. It is relative to the node's variance, or to the initial amplitude if edges cancel there
        # already.
        sines, best = np.zeros(problem.size), (loss, point)
        for layer, parts, sizes in zip(network.layers, problem.parts, problem.sum_variances(), strict=True):
            sines[parts.terms][2::3] = [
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

    def attempt(self, fits: list[Fit], steps: int) -> Choice:
        """Snap the edges to these fits, refit, and score the result."""
        return self.judge(snap(self.network, self.edges, fits), fits, steps)

    def judge(self, network: Network, fits: list[Fit], steps: int) -> Choice:
        """Refit a snapped network, and score it."""
        network, loss = self.refit(_without_dead_ends(network, self.rows.x), self.rows, steps)
        complexity = sum(term.function.complexity for layer in network.layers for term in layer.terms)
        return Choice(self.misfit(loss) + self.price * complexity, loss, network, fits)

    def saliencies(self, network: Network) -> list[_Saliency]:
        """For each term, the loss's increase if it were replaced by its mean, with the least first.

        It is a second-order estimate, like the saliency of Optimal Brain Damage (LeCun, Denker and Solla
        1990).
        """
        problem = Linearization(network, self.rows, self.loss, self.unit)
        parts = problem.sensitivities(problem.pack(network)), finite_inputs(network, self.rows.x)
        found = []
        for index, (layer, importance, z) in enumerate(zip(network.layers, *parts, strict=True)):
            for n, values in enumerate(layer.term_values(z) if layer.terms else ()):
                saliency = importance[layer.terms[n].output] @ (values - values.mean()) ** 2
                found.append(_Saliency(saliency, index, n, values.mean()))
        return sorted(found)

    def drop_terms(self, best: Choice, idle_only: bool = False) -> Choice:
        """Drop terms for as long as the score improves and the budget lasts.

        The "idle" terms go first, all at once: those whose saliency is under the price of one unit of
        complexity. Unless `idle_only`, the others are then tried one at a time, since a refit may make up for
        them.
        """
        budget, kept = _SWAP_WORK / 2, 0
        while np.isfinite(best.loss) and budget > 0:
            saliencies = self.saliencies(best.network)
            idle = [
                s
                for s in saliencies
                if self.misfit(best.loss + s.increase) < self.misfit(best.loss) + self.price
            ]
            exhausted = kept == len(saliencies) or (kept > 3 and best.loss < self.floor)
            if (idle_only and (kept or not idle)) or (exhausted and not idle):
                break
            trial = self.judge(
                _without(best.network, (not kept and idle) or saliencies[kept : kept + 1]), best.fits, 30
            )
            budget -= 15 * step_work(best.network, len(self.rows.x))
            best, kept = (trial, 0) if trial.score < best.score else (best, min(kept + 1, len(saliencies)))
        return best

    def ranked(self, options: list[list[Fit]], base: float, price: float) -> list[list[Fit]]:
        """Sort each edge's fits by the score that they should give, if the splines' loss is `base`."""
        return [
            sorted(
                fits, key=lambda fit: self.misfit(base + edge.saliency * fit.error) + price * fit.complexity
            )
            for edge, fits in zip(self.edges, options, strict=True)
        ]

    def swap(self, best: Choice, ranked: list[list[Fit]]) -> Choice:
        """Try the runners-up, one edge at a time, for as long as the budget lasts."""
        budget = _SWAP_WORK
        for rank in range(6):
            for n, fits in enumerate(ranked):
                exact = best.loss < self.floor
                if rank >= len(fits) or fits[rank] is best.fits[n]:
                    continue
                if exact and (fits[rank].complexity >= best.fits[n].complexity or fits[rank].error > 1e-3):
                    continue
                if (budget := budget - 15 * step_work(best.network, len(self.rows.x))) < 0:
                    return best
                trial = self.attempt([*best.fits[:n], fits[rank], *best.fits[n + 1 :]], 40)
                best = min(best, trial, key=lambda choice: choice.score)
        return best

    def straightened(self, best: Choice) -> Choice:
        """Try lines in place of terms that the refit has made almost straight, like a small angle's sine."""
        line, layers = FUNCTIONS["linear"], []
        inputs = finite_inputs(best.network, self.rows.x)
        for layer, old, z in zip(best.network.layers, self.network.layers, inputs, strict=True):
            terms, constants, bias = list(layer.terms), np.copy(layer.constants), layer.bias.copy()
            for n, values in enumerate(layer.term_values(z) if terms else ()):
                (i, o, _), centred = terms[n], z[terms[n].input] - z[terms[n].input].mean()
                slope = centred @ values / (centred @ centred)
                if old.splines[o, i] and np.var(values - slope * centred) < _STRAIGHT * values.var():
                    terms[n], constants[n] = Term(i, o, line), (1, 0, slope)
                    bias[o] += np.mean(values - slope * z[i])
            layers.append(
                layer.replace(terms=tuple(terms), constants=constants, bias=bias) if terms else layer
            )
        if all(new.terms == old.terms for new, old in zip(layers, best.network.layers, strict=True)):
            return best
        trial = self.judge(best.network.replace(layers=tuple(layers)), best.fits, 40)
        return trial if trial.score < best.score else best

    def _only(self, options: list[list[Fit]], last: str, others: str | None = None) -> list[list[Fit]]:
        """Narrow each edge's options to the function `last` in the last layer, and to `others` elsewhere.

        An edge that has no such fit keeps all its options.
        """
        names = (last if edge.layer == len(self.network.layers) - 1 else others for edge in self.edges)
        return [
            [fit for fit in fits if name and fit.functions == (FUNCTIONS[name],)] or fits
            for name, fits in zip(names, options, strict=True)
        ]

    def _plans(self, options: list[list[Fit]]) -> list[_Plan]:
        """The first choices to try, from the simplest to the most accurate.

        Complex fits follow a spline's own small errors best. So simple formulas get the first chance to be
        exact.
        """
        if self.loss.kind != "mse":
            return [_Plan(options, self.price / 30), _Plan(options, self.price)]
        single = [[fit for fit in fits if len(fit.functions) < 2] for fits in options]
        high, low = max(0.5, self.price), max(0.03, self.price)
        # A network without product nodes multiplies by (a + b)^2 - (a - b)^2. Training seldom leaves its
        # edges looking like those squares, so they are tried explicitly.
        products = [self._only(single, "x^2", "linear"), self._only(single, "x^2")]
        return [
            _Plan(single, high),
            _Plan(single, low, swaps=True),
            *(_Plan(fits, high) for fits in products if len(self.network.layers) > 1),
            _Plan(options, low),
            _Plan(options, self.price),
        ]

    def choose(self, options: list[list[Fit]], base: float) -> Choice:
        """Try the plans in turn until one is exact, and return the best choice.

        `base` is the splines' loss.
        """
        longest = [max(fits, key=lambda fit: len(fit.functions)) for fits in options]
        work = step_work(snap(self.network, self.edges, longest), len(self.rows.x))
        tried: list[Choice] = []
        for n, plan in enumerate(self._plans(options)):
            ranked = self.ranked(plan.options, base, plan.price)
            first = [fits[0] for fits in ranked]
            if not any(all(a is b for a, b in zip(first, old.fits, strict=True)) for old in tried):
                tried.append(self.straightened(self.attempt(first, int(np.clip(_SWAP_WORK / work, 10, 100)))))
            best = min(tried, key=lambda choice: choice.score)
            # A first choice that is exact may have a simpler equal.
            if plan.swaps or (not n and best.loss < self.floor):
                tried.append(best := self.swap(best, ranked))
            if best.loss < self.floor:
                break
        return self.drop_terms(self.straightened(best))

    def with_powers(self, options: list[list[Fit]]) -> Network | None:
        """A network with one term on each edge, which prefers powers with a fitted exponent.

        It is None if no edge takes such a power.
        """

        def error(fit: Fit) -> float:
            return fit.error * (1 if any(map(exponent_of, fit.functions)) else 3**fit.complexity)

        fits = [min((fit for fit in fits if len(fit.functions) < 2), key=error) for fits in options]
        powers = any(exponent_of(function) for fit in fits for function in fit.functions)
        return self.drop_terms(self.attempt(fits, 30), idle_only=True).network if powers else None


def _without(network: Network, saliencies: Sequence[_Saliency]) -> Network:
    """The network with these terms replaced by their means."""
    for index, layer in enumerate(network.layers):
        means, bias = {n: mean for _, at, n, mean in saliencies if at == index}, layer.bias.copy()
        for n, mean in means.items():
            bias[layer.terms[n].output] += mean
        kept = [n for n in range(len(layer.terms)) if n not in means]
        rest = [layer.terms[n] for n in kept], [layer.constants[n] for n in kept]
        network = network.with_layer(index, layer.with_terms(~layer.splines, *rest).replace(bias=bias))
    return network


def _without_dead_ends(network: Network, x: np.ndarray) -> Network:
    """The network without the nodes that no longer lie on a path of terms to an output."""
    keep = [np.zeros_like(layer.splines) for layer in network.layers]
    for kept, layer in zip(keep, network.layers, strict=True):
        for term in layer.terms:
            kept[term.output, term.input] = True
    return keep_edges(network, keep, [moments.edge_mean for moments in edge_moments(network, x[:8])])


def sample_rows(network: Network, rows: Rows, count: int) -> Rows:
    """About `count` rows, with those at the extremes of every node: a term must be defined on them."""
    if len(rows.x) <= count:
        return rows
    return rows.pick(spread_rows(len(rows.x), count, *(z.T for z in finite_inputs(network, rows.x))))
