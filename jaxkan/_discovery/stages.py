"""The course of a discovery: read the KAN, search on few rows, then on more, and finish on all."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxkan._discovery import noise, structure
from jaxkan._discovery.leftovers import completions
from jaxkan._discovery.reading import Reader
from jaxkan._discovery.search import LONG, Search
from jaxkan._discovery.surrogate import fit_surrogate
from jaxkan._discovery.transforms import transforms
from jaxkan._expressions.length import length
from jaxkan._expressions.refit import Fitted, Sample
from jaxkan._expressions.simplify import simplify
from jaxkan._expressions.tree import Base, Sum, Term, alone, free, total
from jaxkan._model.functions import Function

KAN_ROWS = 40
"""With fewer rows than this, a KAN can tell nothing that the search would not try anyway."""

MOST_COLUMNS = 12
"""The most columns that a law may use. Of more, the KAN picks those that matter most."""

# Few rows find a structure as well as many do, unless noise hides it. Then the search on few stalls,
# and that on more takes over.
_FEW_ROWS, _MORE_ROWS = 300, 2000
# Budgets in the units of `Judge.work`, set for about 15 s on a problem that is never solved: before
# transforms of y are tried, for each transform in each round, on few rows, on more, and on all.
_OPENING, _ROUNDS, _FEW_WORK, _MORE_WORK, _FINISH_WORK = 2e6, (5e5, 1e6, 2e6), 20e6, 10e6, 1.5e6
# How long a search on few and on more rows waits for an improvement.
_FEW_PATIENCE, _MORE_PATIENCE = 1.6e6, 3e6
# The most peaks and waves that are added to what the search found, and the search after each.
_MOST_PIECES, _PIECE_WORK = 3, 2e6


def distinct_columns(x: np.ndarray) -> list[int]:
    """Those that vary, less any that equals an earlier one."""
    return [n for n, column in enumerate(x) if np.ptp(column) and not (x[:n] == column).all(1).any()]


class Course:
    """One discovery, on rows in random order.

    Args:
        sample: The rows, with the user's weights if `weighted`. Otherwise weights follow the best fit.
        rounding: The relative error that is only rounding.
        report: Is given the share of the work that is done, and the best tree.
    """

    def __init__(
        self,
        sample: Sample,
        weighted: bool,
        library: Sequence[Function],
        rounding: float,
        effort: float,
        seed: int,
        report: Callable[[float, Fitted], None],
    ) -> None:
        self._given, self._weighted, self._rounding = sample, weighted, rounding
        self._library, self._effort, self._seed, self._report = library, effort, seed, report
        self._sample = sample._replace(weight=sample.weight / (np.linalg.norm(sample.weight * sample.y) or 1))
        self.columns = distinct_columns(sample.x)  # those that a law may use
        self._atoms: list[Base] = list(self.columns)  # those, and the sums of them that the KAN points to

    @property
    def _floor(self) -> float:
        return noise.floor(self._sample, self._rounding)

    def _reweigh(self, fits: list[noise.Fit]) -> None:
        self._sample = self._given._replace(weight=noise.weights(self._given, fits, self._weighted).values)

    def _on(self, columns: list[int]) -> Sample:
        return self._sample._replace(x=self._sample.x[columns])

    def _useful_columns(self) -> list[int]:
        """Those that move a KAN by enough, against its own error, to be of help in reading it."""
        surrogate = fit_surrogate(self._on(self.columns), self._seed)
        self._reweigh([noise.Fit(surrogate(self._sample.x[self.columns]))])
        narrow = self._on(self.columns)
        effects = structure.effects(surrogate, narrow)
        if len(self.columns) > MOST_COLUMNS:
            self.columns = sorted(self.columns[n] for n in np.argsort(-effects)[:MOST_COLUMNS])
            return self._useful_columns()
        least = min(0.03 * np.mean((narrow.weight * (surrogate(narrow.x) - narrow.y)) ** 2), effects.max())
        return [column for column, effect in zip(self.columns, effects, strict=True) if not effect < least]

    def _read(self) -> list[Sum]:
        """The KAN's own formulas."""
        if len(self._sample.y) < KAN_ROWS or not self.columns:
            return []
        useful = self._useful_columns()
        reader = Reader(self._library, self._seed, self._effort, self._floor)
        trees = reader.read(fit_surrogate(self._on(useful), self._seed), self._on(useful), useful)
        sums = [simplify(total(alone(atom)), self._sample.positive) for atom in reader.atoms]
        self._atoms = [*self.columns, *[atom for atom in sums if len(atom.terms) > 1][:4]]
        return trees

    def _search(self, sample: Sample, seeds: Sequence[Sum] = (), relax: bool = False) -> Search:
        search = Search(sample, self._library, self._atoms, self._floor)
        search.add(seeds, relax)
        return search

    def _try_transforms(self, search: Search) -> None:
        """Give `search` what short searches find on transforms of y. Half of them drop out each round."""
        rivals = [(one, self._search(one.sample)) for one in transforms(search.judge.sample, self._library)]
        for work in _ROUNDS:
            for one, inner in rivals:
                inner.run(work * self._effort)
                search.add([one.wrap(inner.best(evidence).tree) for evidence in (100, 15)])
                if search.exact:
                    return
            rivals = sorted(rivals, key=lambda rival: rival[1].rough_score)[: math.ceil(len(rivals) / 2)]

    def _run(self, search: Search, work: float, patience: float, before: float) -> bool:
        whole, start = _OPENING + _FEW_WORK + _MORE_WORK, search.work

        def report() -> None:
            self._report((before + (search.work - start) / self._effort) / whole, search.best())

        return search.run(work * self._effort, patience * self._effort, report)

    def _leaders(self, search: Search, others: Sequence[Sum] = ()) -> list[Sum]:
        trees = [*(fitted.tree for fitted in search.leaders(12)), *others]
        self._reweigh(noise.fits_of(trees, self._sample))
        return trees

    def _completions(self, trees: Sequence[Sum]) -> tuple[Sample, list[Sum]]:
        """The rows with neighbouring outliers at full weight, and trees with a peak or a wave for them."""
        weights = noise.weights(self._given, noise.fits_of(trees, self._given), self._weighted)
        sample = self._given._replace(weight=weights.trusting)
        level = total(Term(free(np.average(sample.y, weights=sample.weight**2))))
        hosts = dict.fromkeys([level, *trees])
        return sample, [
            new for host in hosts for new in completions(host, sample, self.columns, self._library)
        ]

    def _completed(self, search: Search) -> list[Sum]:
        """The leaders, and those of further searches for as long as a peak or a wave improves on them."""
        trees = self._leaders(search)
        for _ in range(_MOST_PIECES):
            hosts = [search.best(evidence).tree for evidence in (math.inf, 15)]
            if self._sample.loss(hosts[0]) < 100 * self._floor:
                break
            sample, seeds = self._completions(hosts)
            if not seeds:
                break
            search = self._search(sample, hosts)
            record = search.judge.score(search.best())
            search.add(seeds, relax=True)
            if search.judge.score(search.best()) > record - 1:
                break
            search.run(_PIECE_WORK * self._effort, _FEW_PATIENCE * self._effort)
            trees = self._leaders(search, trees)
        return trees

    def run(self) -> list[Fitted]:
        """The best trees and the front, fitted to all the rows."""
        seeds = self._read() + self._completions([total(Term(free(np.median(self._given.y))))])[1]
        search = self._search(self._sample.pick(slice(_FEW_ROWS)), seeds, relax=True)
        if not self._run(search, _OPENING, _FEW_PATIENCE, 0):
            if length(search.best().tree) > LONG / 2:
                self._try_transforms(search)
            self._run(search, _FEW_WORK, _FEW_PATIENCE, _OPENING)
        # A formula can be exact on few rows, and undefined or wrong on the next.
        if self._sample.loss(search.best().tree) > 100 * self._floor:
            trees = self._leaders(search)
            search = self._search(self._sample.pick(slice(_MORE_ROWS)), trees)
            self._run(search, _MORE_WORK, _MORE_PATIENCE, _OPENING + _FEW_WORK)
        trees = self._completed(search)
        last = self._search(self._sample, trees)
        last.polish(_FINISH_WORK * self._effort)
        return last.leaders(10)
