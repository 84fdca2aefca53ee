"""Ranking thousands of additions to a tree without fitting any, by one Gauss-Newton step each.

Adding `c * g` at a place in the tree changes the residuals by `c * adjoint * g`, to first order. With P
the projection away from all that the present constants can do, the best c removes
`(r . P(adjoint * g))**2 / |P(adjoint * g)|**2` of the sum of squares. For all g, that is one matmul.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkan._discovery.features import Dictionary, Feature, Product, product_length, product_values, single
from jaxkan._expressions.tree import Base, Factor, Number

# A feature that the present constants imitate more closely than this is lost in float32's rounding.
_NOVELTY = 2e-6
# How much a halved loss counts against a feature's length, as a number of rows.
_EVIDENCE = 12


class Addition(NamedTuple):
    """`coefficient * feature * extra`. A lower score is better."""

    score: float
    feature: Feature
    extra: Product
    coefficient: float


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """An orthonormal basis (k, n) of the span of these vectors, which may repeat one another."""
    columns = columns[np.isfinite(columns).all(1) & columns.any(1)]
    columns = columns / abs(columns).max(1, keepdims=True)
    columns /= np.linalg.norm(columns, axis=1, keepdims=True)
    sizes, vectors = np.linalg.eigh(columns @ columns.T)
    kept = sizes > 1e-11
    return (vectors[:, kept] / np.sqrt(sizes[kept])).T @ columns


class Screen:
    """Scores features for one place in a tree."""

    def __init__(self, adjoint: np.ndarray, residual: np.ndarray, basis: np.ndarray, loss: float) -> None:
        residual = residual - (basis @ residual) @ basis
        self._squares, self._before = float(residual @ residual) + 1e-300, loss * len(residual) + 1e-300
        size = math.sqrt(adjoint @ adjoint) + 1e-300
        self._unit = math.sqrt(self._squares) / size
        adjoint = adjoint / size
        self._probes = single(np.vstack([residual / math.sqrt(self._squares), basis]) * adjoint)
        self._energy = single(adjoint) ** 2

    def _scores(
        self, values: np.ndarray, squares: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's score, and its best coefficient."""
        products, whole = values @ self._probes.T, squares @ self._energy
        novel = np.maximum(whole - np.einsum("ij,ij->i", products[:, 1:], products[:, 1:]), 0)
        coefficient = products[:, 0] / (novel + _NOVELTY * whole + 1e-30)
        left = np.maximum(1 - coefficient * products[:, 0], 1e-5).astype(float) * self._squares / self._before
        return np.nan_to_num(_EVIDENCE / 2 * np.log(left) + lengths / 3, nan=np.inf), coefficient.astype(
            float
        ) * self._unit

    def best(self, dictionary: Dictionary, count: int) -> list[tuple[Addition, np.ndarray]]:
        """The best few of each kind, so that a flexible kind cannot crowd out the rest, with their values."""
        scores, coefficients = self._scores(dictionary.values, dictionary.squares, dictionary.lengths)
        found = []
        for kind in range(4):
            members = np.flatnonzero(dictionary.kinds == kind)
            seen: set[Product] = set()
            for n in members[np.argsort(scores[members])[: 8 * count]].tolist():
                feature, size = dictionary.features[n], dictionary.sizes[n]
                if feature.product not in seen and len(seen) < count:
                    seen.add(feature.product)
                    addition = Addition(scores[n], feature, (), coefficients[n] / size)
                    found.append((addition, dictionary.values[n] * size))
        return found

    def extended(self, starts: list[tuple[Addition, np.ndarray]], steps: "Steps") -> list[Addition]:
        """The additions, and each times the monomial that a greedy walk finds to improve it most."""
        found = [addition for addition, _ in starts]
        for _ in range(4):
            if not starts or not steps.factors:
                break
            values = (np.array([v for _, v in starts])[:, None] * steps.values).reshape(-1, len(self._energy))
            sizes = np.sqrt(np.einsum("ij,ij->i", values, values)) + 1e-300
            scaled = single(values / sizes[:, None])
            before = [
                product_length(a.feature.product + a.extra) + 7 * bool(a.feature.shape) for a, _ in starts
            ]
            scores, coefficients = self._scores(
                scaled, scaled**2, np.add.outer(before, steps.lengths).ravel()
            )
            better = []
            for row, (old, _) in enumerate(starts):
                step = int(scores[row * len(steps.factors) : (row + 1) * len(steps.factors)].argmin())
                n = row * len(steps.factors) + step
                if scores[n] < old.score - 0.1:
                    extra = (*old.extra, steps.factors[step])
                    better.append(
                        (Addition(scores[n], old.feature, extra, coefficients[n] / sizes[n]), values[n])
                    )
            starts = better
            found += [addition for addition, _ in better]
        return found


class Steps(NamedTuple):
    """The factors by which `Screen.extended` multiplies, with their values (factors, n)."""

    factors: list[Factor]
    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, atoms: Sequence[Base], calls: Sequence[Factor], x: np.ndarray) -> "Steps":
        factors = [Factor(atom, Number(p)) for atom in atoms for p in (1.0, -1.0, 2.0, -2.0)]
        factors += [Factor(call.base, Number(p)) for call in calls for p in (1.0, -1.0)]
        values = np.array([product_values((factor,), x) for factor in factors]).reshape(-1, x.shape[1])
        usable = np.flatnonzero(np.isfinite(values).all(1))
        return cls(
            [factors[n] for n in usable],
            values[usable],
            np.array([product_length((factors[n],)) for n in usable]),
        )
