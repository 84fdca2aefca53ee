"""Short sums of plain products, and quotients of two such sums, by sparse linear regression.

Adding one term at a time goes wrong when each true term alone fits worse than an impostor. Here a set
grows past the size that is wanted, and then shrinks with exchanges, so that impostors drop out again
(floating search: Pudil, Novovicova and Kittler 1994).
"""

from collections.abc import Iterator

import numpy as np

from jaxkan._discovery.features import Product, product_length, product_values
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import MINUS_ONE, ONE, Factor, Sum, Term, alone, free

_GROWN, _KEPT = 14, 6
# Only the shortest products take part, and fewer still in a denominator.
_ABOVE, _BELOW = 600, 80


class _Regression:
    """Least squares of `target` on subsets of `columns` (features, n), which have length 1."""

    def __init__(self, columns: np.ndarray, target: np.ndarray, lengths: np.ndarray) -> None:
        self.columns, self.target, self.lengths = columns, target, lengths

    def _residual(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray]:
        basis = np.linalg.qr(self.columns[chosen].T)[0]
        return self.target - basis @ (self.target @ basis), basis

    def loss(self, chosen: list[int]) -> float:
        return float(np.sum(self._residual(chosen)[0] ** 2))

    def grown(self, chosen: list[int]) -> list[int]:
        """With the column that lowers the loss most. A nat of length must buy a tenth of the loss."""
        residual, basis = self._residual(chosen)
        novel = 1 - ((self.columns @ basis) ** 2).sum(1)
        gains = (self.columns @ residual) ** 2 / np.maximum(novel, 1e-12) / (residual @ residual + 1e-300)
        scores = np.log(np.maximum(1 - gains, 1e-6)) + 0.1 * self.lengths
        scores[chosen] = np.inf
        return [*chosen, int(scores.argmin())]

    def subsets(self, floor: float) -> Iterator[list[int]]:
        """Good subsets of each size from `_KEPT` down to 2."""
        chosen: list[int] = []
        while (
            len(chosen) < min(_GROWN, len(self.columns), len(self.target) // 3) and self.loss(chosen) > floor
        ):
            chosen = self.grown(chosen)
        while len(chosen) > 1:
            if len(chosen) <= _KEPT:
                for _ in range(2 * len(chosen)):
                    other = self.grown(chosen[1:])
                    chosen = other if self.loss(other) < self.loss(chosen) else [*chosen[1:], chosen[0]]
                yield chosen
            chosen = min(([n for n in chosen if n != gone] for gone in chosen), key=self.loss)


@np.errstate(all="ignore")
def sparse_trees(products: list[Product], sample: Sample, floor: float) -> Iterator[Sum]:
    """Sums P, and quotients P / (1 + Q). The second are linear too, in the form y = P - y Q."""
    products = sorted(products, key=product_length)[:_ABOVE]
    above = np.array([product_values(product, sample.x) for product in products]) * sample.weight
    target = sample.weight * sample.y
    for below in [], [n for n, product in enumerate(products[:_BELOW]) if product]:
        columns, owners = (
            np.vstack([above, -sample.y * above[below]]),
            products + [products[n] for n in below],
        )
        sizes = np.linalg.norm(columns, axis=1)
        sizes[~(np.isfinite(sizes) & (sizes > 0))] = np.inf
        columns = np.nan_to_num(columns / sizes[:, None])
        regression = _Regression(columns, target, np.array(list(map(product_length, owners))))
        for chosen in regression.subsets(floor * len(target)):
            found = np.linalg.lstsq(columns[chosen].T, target)[0] / sizes[chosen]
            terms = [
                (n < len(products), Term(free(c), owners[n])) for n, c in zip(chosen, found, strict=True)
            ]
            numerator = Sum(tuple(term for upper, term in terms if upper))
            denominator = Sum((*(term for upper, term in terms if not upper), Term(ONE)))
            yield Sum((alone(numerator).times(Factor(denominator, MINUS_ONE)),))
