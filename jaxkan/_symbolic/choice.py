"""Choosing a fit for every edge by the whole model's error against its complexity."""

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

# A budget in the units of `step_work`, about 1 ns each. The clock is not used, so that results repeat.
_SWAP_WORK = 4e8
# A line is tried for a term if it leaves less than this share of its variance: a bend of 1% or so.
_STRAIGHT = 1e-4


class Choice(NamedTuple):
    score: float
    loss: float
    network: Network
    fits: list[Fit]


class _Plan(NamedTuple):
    """A first choice for each edge among its `options`, at this price of complexity."""

    options: list[list[Fit]]
    price: float
    swaps: bool = False  # whether to try the runners-up


def step_work(network: Network, rows: int) -> float:
    """Of one Levenberg-Marquardt step."""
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

    def attempt(self, fits: list[Fit], steps: int) -> Choice:
        return self.judge(snap(self.network, self.edges, fits), fits, steps)

    def judge(self, network: Network, fits: list[Fit], steps: int) -> Choice:
        network, loss = self.refit(_without_dead_ends(network, self.rows.x), self.rows, steps)
        complexity = sum(term.function.complexity for layer in network.layers for term in layer.terms)
        return Choice(self.misfit(loss) + self.price * complexity, loss, network, fits)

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

    def thin(self, best: Choice, idle_only: bool = False) -> Choice:
        """Drop the terms that the refit has left idle, then others whose work the rest can take over."""
        budget, kept = _SWAP_WORK / 2, 0
        while np.isfinite(best.loss) and budget > 0:
            stakes = self.stakes(best.network)
            idle = [s for s in stakes if self.misfit(best.loss + s[0]) < self.misfit(best.loss) + self.price]
            exhausted = kept == len(stakes) or (kept > 3 and best.loss < self.floor)
            if (idle_only and (kept or not idle)) or (exhausted and not idle):
                break
            trial = self.judge(
                _without(best.network, (not kept and idle) or stakes[kept : kept + 1]), best.fits, 30
            )
            budget -= 15 * step_work(best.network, len(self.rows.x))
            best, kept = (trial, 0) if trial.score < best.score else (best, min(kept + 1, len(stakes)))
        return best

    def ranked(self, options: list[list[Fit]], base: float, price: float) -> list[list[Fit]]:
        """Each edge's fits, best first by the loss that each should add to `base`, at this price."""
        return [
            sorted(fits, key=lambda fit: self.misfit(base + edge.stake * fit.error) + price * fit.complexity)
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
        """With lines for the terms that the refit has made all but straight, like a small angle's sine."""
        line, layers = FUNCTIONS["linear"], []
        seen = finite_inputs(best.network, self.rows.x)
        for layer, old, z in zip(best.network.layers, self.network.layers, seen, strict=True):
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
        """The fits with this one function in the last layer, and that one elsewhere, where there are any."""
        names = (last if edge.layer == len(self.network.layers) - 1 else others for edge in self.edges)
        return [
            [fit for fit in fits if name and fit.functions == (FUNCTIONS[name],)] or fits
            for name, fits in zip(names, options, strict=True)
        ]

    def _plans(self, options: list[list[Fit]]) -> list[_Plan]:
        """A spline's own wiggles favour complex fits, so plain formulas get the first chance to be exact."""
        if self.loss.kind != "mse":
            return [_Plan(options, self.price / 30), _Plan(options, self.price)]
        single = [[fit for fit in fits if len(fit.functions) < 2] for fits in options]
        high, low = max(0.5, self.price), max(0.03, self.price)
        # A network of sums multiplies by (a + b)**2 - (a - b)**2, which training finds only in disguise.
        products = [self._only(single, "x^2", "linear"), self._only(single, "x^2")]
        return [
            _Plan(single, high),
            _Plan(single, low, swaps=True),
            *(_Plan(fits, high) for fits in products if len(self.network.layers) > 1),
            _Plan(options, low),
            _Plan(options, self.price),
        ]

    def choose(self, options: list[list[Fit]], base: float) -> Choice:
        """Follows the plans in turn, until one is exact. `base` is the loss of the splines."""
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
        return self.thin(self.straightened(best))

    def with_powers(self, options: list[list[Fit]]) -> Network | None:
        """With one term an edge, which is a power with a fitted exponent wherever that fits about as well."""

        def error(fit: Fit) -> float:
            return fit.error * (1 if any(map(exponent_of, fit.functions)) else 3**fit.complexity)

        fits = [min((fit for fit in fits if len(fit.functions) < 2), key=error) for fits in options]
        powers = any(exponent_of(function) for fit in fits for function in fit.functions)
        return self.thin(self.attempt(fits, 30), idle_only=True).network if powers else None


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


def sample_rows(network: Network, rows: Rows, count: int) -> Rows:
    """About `count` rows, with those at the extremes of every node: a term must be defined on them."""
    if len(rows.x) <= count:
        return rows
    return rows.pick(spread_rows(len(rows.x), count, *(z.T for z in finite_inputs(network, rows.x))))
