"""A best-first search over trees: take a good one, fit its most promising edits, and keep the results."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxkan._discovery.additions import Adder
from jaxkan._discovery.sparse import sparse_trees
from jaxkan._discovery.substitutions import exchanges, gaps, limits, variations, wraps
from jaxkan._discovery.workbench import Workbench
from jaxkan._expressions.length import length
from jaxkan._expressions.refit import Fitted, Sample
from jaxkan._expressions.rewrites import shortened
from jaxkan._expressions.rounding import Judge
from jaxkan._expressions.simplify import count_free, simplify
from jaxkan._expressions.tree import Base, Sum, Term, free, outline, total
from jaxkan._model.functions import Function

LONGEST = 110.0
"""The longest formula that is kept, in nats: about a printed line and a half."""

LONG = 75.0
"""A best formula that is longer than this is still gaining from length, so it is only an approximation."""

# Parents are chosen in turn from the trees that are at most this much longer than a power law. So short,
# rough trees, which may be the law's skeleton, get more turns than long ones, which may only imitate it.
_ALLOWANCES = (8.0, 20.0, 32.0, math.inf, 14.0, 26.0, 45.0)
# The number of rows that a loss counts for where a rough fit is enough. Halving the loss is worth 7 nats.
_ROUGH = 20.0
# What a turn as a parent adds to a tree's score, in nats.
_FATIGUE = 3.0
# Edits are screened on at most this many rows, and at first fitted for this many steps.
_SCREEN_ROWS, _FIRST_STEPS = 1000, 7
# The additions that are fitted in a turn, and the most work on shortening an exact tree.
_BATCH, _SHORTENING = 14, 5e5
# A long formula can be exact by imitation. Each nat past this length buys this much search for a shorter one.
_SHORT, _DOUBT = 28.0, 5e4


@dataclasses.dataclass
class _Node:
    fitted: Fitted
    length: float
    turns: int = 0
    batches: Iterator[Iterable[Sum]] | None = None
    spent: bool = False


class Search:
    """A pool of fitted trees on one set of rows, one for each structure.

    It starts with a constant and a power law. `atoms` are what edits are built from: columns, and sums of
    columns. `floor` is the loss that counts as exact.
    """

    def __init__(
        self, sample: Sample, library: Sequence[Function], atoms: Sequence[Base], floor: float
    ) -> None:
        self.judge = Judge(sample, sample.positive, len(sample.y), floor)
        self._rough = Judge(sample, self.judge.positive, min(len(sample.y), 1.5 * _ROUGH), floor)
        self._bench = Workbench(sample.pick(slice(_SCREEN_ROWS)), atoms, library)
        self._adder: Adder | None = None  # its dictionary is built only if a search is run
        self._pool: dict[str, _Node] = {}
        self._tried: set[str] = set()
        self._allowances = itertools.cycle(_ALLOWANCES)
        self._plain = 4 + 2.5 * len(self._bench.positive)  # about the length of a power law
        self._keep(self.judge.fit(total(Term(free(1)))))
        self.add([self._bench.power_law()])

    @property
    def work(self) -> float:
        return self.judge.work + self._rough.work + self._bench.work

    @property
    def exact(self) -> bool:
        """Whether the best tree fits to rounding, so that no longer one can do better."""
        return self.best().loss < self.judge.floor

    @property
    def rough_score(self) -> float:
        """Of the best tree where a rough fit is enough, by which to compare searches."""
        return min(self._score(node, _ROUGH) for node in self._pool.values())

    def _score(self, node: _Node, evidence: float) -> float:
        evidence = min(evidence, self.judge.evidence)
        return evidence / 2 * math.log(node.fitted.loss + self.judge.floor) + node.length

    def best(self, evidence: float = math.inf) -> Fitted:
        """The best tree if the loss counts for this many rows."""
        return min(self._pool.values(), key=lambda node: self._score(node, evidence)).fitted

    def leaders(self, count: int) -> list[Fitted]:
        """The `count` best trees, and then those that no shorter tree comes near."""
        nodes = sorted(self._pool.values(), key=lambda node: self._score(node, math.inf))[:count]
        lowest = math.inf
        for node in sorted(self._pool.values(), key=lambda node: (node.length, node.fitted.loss)):
            if node.fitted.loss + self.judge.floor < 0.95 * lowest:
                lowest = node.fitted.loss + self.judge.floor
                nodes += [node] * all(node is not other for other in nodes)
        return [node.fitted for node in nodes]

    def _keep(self, fitted: Fitted) -> None:
        size = length(fitted.tree)
        # With a constant for every two rows, any formula would fit.
        if (
            fitted.loss < math.inf
            and size <= LONGEST
            and count_free(fitted.tree) <= len(self.judge.sample.y) / 2
        ):
            old = self._pool.get(key := outline(fitted.tree))
            if old is None or fitted.loss < 0.98 * old.fitted.loss:
                self._pool[key] = _Node(fitted, size)

    def _finish(self, tree: Sum, steps: int = 30) -> Fitted:
        """Fit it, and keep it with its constants rounded, both as far as the data allow and roughly."""
        fitted = self.judge.rounded(self.judge.fit(simplify(tree, self.judge.positive), steps), 1)
        if fitted.loss < self.judge.floor:
            fitted = shortened(fitted, self.judge, _SHORTENING)
        self._keep(fitted)
        if fitted.loss >= self.judge.floor:
            self._keep(self._rough.rounded(fitted, 1))
        return fitted

    def add(self, seeds: Iterable[Sum], relax: bool = False) -> None:
        """Fit these trees and keep them. With `relax`, their exact coefficients are fitted afresh."""
        for tree in dict.fromkeys(seeds):
            self._finish(self._bench.relaxed(simplify(tree, self.judge.positive)) if relax else tree)

    def polish(self, work: float) -> None:
        """Round the best three trees afresh on these rows, try exponentials for high powers, and shorten."""
        if not self.exact:
            self.add([fitted.tree for fitted in self.leaders(3)[:3]], relax=True)
            self.add([new for fitted in self.leaders(3)[:3] for new in limits(self._bench, fitted.tree)])
            for fitted in self.leaders(3)[:3]:
                self._keep(shortened(fitted, self.judge, work / 3))

    def _batches(self, fitted: Fitted, adder: Adder) -> Iterator[Iterable[Sum]]:
        """All of a tree's edits, in the batches that its turns take one by one."""
        tree, bench = fitted.tree, self._bench
        additions = adder.additions(tree, tree, _BATCH)
        yield itertools.islice(additions, _BATCH)
        self._keep(shortened(fitted, self.judge, _SHORTENING / 10))
        yield [
            bench.relaxed(tree, powers=True, columns=True),
            bench.relaxed(tree, powers=True),
            bench.relaxed(tree),
            *exchanges(bench, tree, 8),
            *wraps(bench, tree),
        ]
        yield itertools.islice(variations(bench, tree), 20)
        yield itertools.islice(additions, _BATCH)
        holes = gaps(bench, tree)
        while some := list(itertools.islice(holes, 3)):
            yield [
                new for host, at in some for new in itertools.islice(adder.additions(host, tree, 4, at), 5)
            ]

    def _try(self, trees: Iterable[Sum]) -> None:
        """Fit each for a few steps. Finish the two most accurate, and the three best for their length."""
        trials = []
        for tree in trees:
            tree = simplify(tree, self.judge.positive)
            # A structure may be tried again from other constants, which the first loss tells apart.
            if (key := f"{outline(tree)}{self.judge.sample.loss(tree):.1e}") not in self._tried:
                self._tried.add(key)
                trials.append(self.judge.fit(tree, _FIRST_STEPS, 1e-2))
        trials = sorted((trial for trial in trials if trial.loss < math.inf), key=lambda trial: trial.loss)
        short = sorted(
            trials[2:], key=lambda trial: self._score(_Node(trial, length(trial.tree)), _ROUGH / 4)
        )
        for trial in trials[:2] + short[:3]:
            found = self._finish(trial.tree)
            if found.loss < self.judge.floor:
                break
            if length(found.tree) < self._plain + 50:
                self._finish(self._bench.relaxed(found.tree, powers=True, columns=True), 15)

    def _parent(self) -> _Node | None:
        """The most promising tree within the next allowance of length.

        Only misfit counts, and not the noise, for which the best loss stands. The sliver that is left of
        that makes a tree near the best score as it would with the evidence of all the rows.
        """
        longest, waiting = (
            self._plain + next(self._allowances),
            [n for n in self._pool.values() if not n.spent],
        )
        lowest = self.best().loss
        sliver = lowest * min(_ROUGH / self.judge.evidence, 1)

        def promise(node: _Node) -> float:
            misfit = max(node.fitted.loss - lowest, 0) + sliver + self.judge.floor
            return _ROUGH / 2 * math.log(misfit) + node.length + _FATIGUE * node.turns

        return min([node for node in waiting if node.length <= longest] or waiting, key=promise, default=None)

    def run(self, work: float, patience: float = math.inf, report: Callable[[], None] = lambda: None) -> bool:
        """Search for this much work. Return early, with True, if it is exact or `patience` gains nothing."""
        limit, record, since = self.work + work, math.inf, self.work
        while self.work < limit:
            best = self.best()
            if (score := self.judge.score(best)) < record - 1:
                record, since = score, self.work
            if self.exact and self.work >= since + _DOUBT * (length(best.tree) - _SHORT):
                return True
            # While the best tree is nearly the longest allowed, its error is misfit and not noise.
            if self.work > since + patience and length(best.tree) < LONG:
                return True
            if self._adder is None:
                self._adder = Adder(self._bench)
                products = [one.product for one in self._adder.dictionary.features if not one.shape]
                self.add(sparse_trees(products, self._bench.sample, self.judge.floor))
                continue
            if (node := self._parent()) is None:
                return True
            node.batches, node.turns = node.batches or self._batches(node.fitted, self._adder), node.turns + 1
            batch = next(node.batches, None)
            node.spent = batch is None
            self._try(batch or ())
            report()
        return False
