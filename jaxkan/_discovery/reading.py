"""From a KAN's structure to first formulas: merge symmetric columns, split separable ones, and recurse."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxkan._discovery import structure
from jaxkan._discovery.search import Search
from jaxkan._discovery.surrogate import Surrogate, fit_surrogate
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import ONE, Base, Factor, Sum, Term, alone, free, substitute, total
from jaxkan._expressions.values import evaluate
from jaxkan._model.functions import Function

# The search on a reduced problem is short: what needs more is left to the search on the whole.
_WORK, _ROWS = 3e5, 300
# A part is known only as well as the surrogate, so its fit counts as that of a few rows.
_PART_EVIDENCE = 30


@dataclasses.dataclass
class Reader:
    """Collects formulas, and the combinations of columns that the law seems to be built from."""

    library: Sequence[Function]
    seed: int
    effort: float
    floor: float
    atoms: list[Base] = dataclasses.field(default_factory=list)

    def _searched(self, sample: Sample, seeds: list[Sum], floor: float, evidence: float) -> list[Sum]:
        search = Search(sample.pick(slice(_ROWS)), self.library, list(range(len(sample.x))), floor)
        search.add(seeds, relax=True)
        search.run(_WORK * self.effort * len(sample.x))
        return [search.best(evidence).tree, search.best(evidence / 3).tree]

    def _separated(self, surrogate: Surrogate, sample: Sample) -> list[Sum]:
        """The sum or the product of the parts' own formulas, if the columns separate."""
        found = structure.separation(surrogate, sample) if len(sample.x) > 1 else None
        if found is None:
            return []
        # The share of the surrogate's values that is error, which no formula for a part should chase.
        error = surrogate.loss / np.mean((sample.weight * sample.y) ** 2)
        choices = []
        for group in found.groups:
            part = structure.part(surrogate, sample, group, found.product)
            floor = 0.1 * error * float(np.mean((part.weight * part.y) ** 2))
            trees = self._searched(part, [], floor, _PART_EVIDENCE)
            choices.append([substitute(tree, group.__getitem__) for tree in trees])
        if found.product:
            return [total(Term(free(1), tuple(map(Factor, parts)))) for parts in zip(*choices, strict=True)]
        return [
            total(Term(free(1)), *(Term(free(c.value), f) for tree in parts for c, f in tree.terms))
            for parts in zip(*choices, strict=True)
        ]

    def read(self, surrogate: Surrogate, sample: Sample, names: Sequence[Base]) -> list[Sum]:
        """Formulas in the user's columns. Column n of the sample is `names[n]` in those."""
        trees: list[Sum] = []
        merges = structure.symmetries(surrogate, sample)
        if merges:
            gone = {n for merge in merges for n in (merge.first, merge.second)}
            kept = [total(alone(n, ONE)) for n in range(len(names)) if n not in gone]
            combinations = kept + [merge.combination for merge in merges]
            reduced = sample._replace(x=np.array([evaluate(c, sample.x) for c in combinations]))
            inner = [substitute(c, names.__getitem__) for c in combinations]
            self.atoms += inner[len(kept) :]
            if np.isfinite(reduced.x).all():
                # With fewer columns a new KAN is more accurate, unless the symmetry was false.
                closer = fit_surrogate(reduced, self.seed)
                if closer.loss < 2 * surrogate.loss:
                    trees = self.read(closer, reduced, inner)
        if not trees:
            trees = self._searched(sample, self._separated(surrogate, sample), self.floor, 100)
            trees = [substitute(tree, names.__getitem__) for tree in trees]
        return trees
