"""The paper's experiments. Each returns plain data for results.json."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

import jaxkan
from witness.learning._formulas import cycled, short_formula, sine_formula
from witness.learning._scores import draw, score
from witness.learning._train import train
from witness.quantum._pauli import CORRELATORS, FAMILIES, columns
from witness.study import _paper

# Models train in groups of this many, so that all groups of one shape share a compiled program.
GROUP = 4
# Reduced models of these sizes take columns of zeros too, and so share a larger one's compiled program.
# A constant column only adds to the biases, so the network can form the same functions.
_SPARE_COLUMNS = {1: 4, 2: 3, 3: 1, 7: 1}

_Classifier = TypeVar("_Classifier", jaxkan.KAN, jaxkan.Formula)


@dataclasses.dataclass(frozen=True)
class Size:
    """How large the study is.

    Attributes:
        rows: The states of a data set, before its split.
        fresh: The states on which every model is scored.
        epochs: For the general family's main model. The others take `short_epochs`.
        restart_groups: For that model and the four-observable one, in groups of `GROUP` restarts.
        data_sets: The independent models of Figure 3.
        formula_rows: The states to which a formula is fitted.
        wide_steps: For the large network on noisy states. With 0 it is left out.
    """

    rows: int = 100_000
    fresh: int = 1_000_000
    epochs: int = 100
    short_epochs: int = 30
    restart_groups: int = 2
    data_sets: int = 20
    formula_rows: int = 20_000
    wide_steps: int = 5000


QUICK = Size(25_000, 25_000, 10, 10, 1, 4, 4000, 0)


class Task(NamedTuple):
    """What a model is to learn from: one of the numbered data sets, and some of its columns."""

    observables: tuple[str, ...]
    family: str = "general"
    noise: float = 0.0
    data_set: int = 0
    spare: int = 0  # columns of zeros after the observables


class Study:
    def __init__(self, size: Size, seed: int) -> None:
        self.size, self.seed = size, seed
        self._states = functools.lru_cache(10)(self._draw)

    def _draw(self, family: str, noise: float, data_set: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        values, labels = draw(jax.random.fold_in(jax.random.key(self.seed), data_set), rows, family, noise)
        return np.ascontiguousarray(values[:, : len(CORRELATORS)]), labels

    def rows(self, task: Task, part: str) -> tuple[np.ndarray, np.ndarray]:
        """The "train", "validation" or "test" rows, split 70/20/10; or "fresh" states, new to all."""
        n = self.size.rows
        parts = {
            "train": (0, 7 * n // 10),
            "validation": (7 * n // 10, 9 * n // 10),
            "test": (9 * n // 10, n),
        }
        source = (1000, self.size.fresh) if part == "fresh" else (task.data_set, n)
        x, y = (
            array[slice(*parts.get(part, (None,)))]
            for array in self._states(task.family, task.noise, *source)
        )
        return np.pad(x[:, columns(task.observables)], ((0, 0), (0, task.spare))), y

    def scores(self, function: Callable[[np.ndarray], ArrayLike], task: Task) -> dict[str, Any]:
        """The `Score` of these logits on the "test" rows, and on the "fresh" states."""
        (test, test_labels), (fresh, labels) = self.rows(task, "test"), self.rows(task, "fresh")
        logits = np.asarray(function(np.concatenate([test, fresh])))
        return {"test": score(logits[: len(test)], test_labels), "fresh": score(logits[len(test) :], labels)}

    def fit(
        self, tasks: Sequence[Task], widths: Sequence[int], epochs: int, first: int = 0
    ) -> list[jaxkan.FitResult]:
        seeds = [1000 * self.seed + first + n for n in range(len(tasks))]
        return jaxkan.fit_many(
            [jaxkan.KAN(list(widths), rngs=nnx.Rngs(seed)) for seed in seeds],
            *zip(*(self.rows(task, "train") for task in tasks), strict=True),
            seeds=seeds,
            loss="binary",
            epochs=epochs,
            progress=False,
        )

    def ranked(self, functions: Sequence[_Classifier], task: Task) -> list[_Classifier]:
        """Models or formulas, the one with the lowest loss on the validation rows first."""
        x, y = self.rows(task, "validation")

        def loss(function: jaxkan.KAN | jaxkan.Formula) -> float:
            logits = function(x) if isinstance(function, jaxkan.Formula) else jaxkan.predict(function, x)
            return float(np.logaddexp(0, logits[:, 0] * (1 - 2 * y)).mean())

        return sorted(functions, key=loss)

    def best(self, results: Sequence[jaxkan.FitResult], task: Task) -> tuple[jaxkan.KAN, dict[str, Any]]:
        """The best restart, and its figures."""
        model = self.ranked([result.model for result in results], task)[0]
        widths = [len(task.observables), *model.widths[1:]]
        about = {"observables": task.observables, "widths": widths, "restarts": len(results)}
        return model, about | self.scores(functools.partial(jaxkan.predict, model), task)

    def formula(self, model: jaxkan.KAN, task: Task, rows: int, **options: Any) -> jaxkan.Formula:
        x, y = self.rows(task, "train")
        return sine_formula(model, x[:rows], y[:rows], task.observables, **options)

    def main_model(self, family: str, noise: float) -> tuple[jaxkan.KAN, dict[str, Any]]:
        """Tables I and II. Without noise, also the model's formula."""
        task, widths = Task(FAMILIES[family], family, noise), _paper.WIDTHS[family]
        hard = family == "general" and not noise
        epochs = self.size.epochs if hard else self.size.short_epochs
        groups = range(self.size.restart_groups if hard else 1)
        results = [result for n in groups for result in self.fit([task] * GROUP, widths, epochs, GROUP * n)]
        model, figures = self.best(results, task)
        if not noise:
            formula = self.formula(model, task, self.size.formula_rows // 2, terms=2, simplicity=0.2)
            figures["formula"] = {"terms": len(formula.terms), "coefficients": coefficients(formula)}
            figures["formula"] |= self.scores(formula, task)
        return model, figures

    def independent_models(self, first: int) -> list[dict[str, Any]]:
        """Figure 3: a group of models, each on a data set of its own."""
        tasks = [Task(CORRELATORS, data_set=1 + first + n) for n in range(GROUP)]
        found = []
        for task, result in zip(
            tasks, self.fit(tasks, _paper.WIDTHS["general"], self.size.short_epochs, 100 + first), strict=True
        ):
            x, y = self.rows(task, "validation")
            formula = self.formula(result.model, task, self.size.formula_rows // 5, terms=1, simplicity=0.3)
            found.append(
                {
                    "accuracy": score(jaxkan.predict(result.model, x), y)["accuracy"],
                    "coefficients": coefficients(formula),
                    "attribution": jaxkan.attribute(result.model, x).inputs.tolist(),
                }
            )
        return found

    def reduced_models(self, ours: Sequence[str]) -> dict[str, Any]:
        """Table III and Figure 4, for one number of observables: the paper's set and ours."""
        (theirs, hidden), spare = _paper.REDUCED[len(ours)], _SPARE_COLUMNS.get(len(ours), 0)
        tasks, half = [Task(tuple(names), spare=spare) for names in (theirs.split(), ours)], GROUP // 2
        widths = len(ours) + spare, *hidden, 1
        results = self.fit([task for task in tasks for _ in range(half)], widths, self.size.short_epochs)
        return {
            "paper": self.best(results[:half], tasks[0])[1],
            "ours": self.best(results[half:], tasks[1])[1],
        }

    def four_observables(self) -> tuple[jaxkan.Formula, dict[str, Any]]:
        """The 4-2-1 classifier, its formula, its cyclic variants, and Equation (11) as printed."""
        task = Task(_paper.FOUR)
        groups = (
            self.fit([task] * GROUP, (4, 2, 1), self.size.short_epochs, GROUP * n)
            for n in range(self.size.restart_groups)
        )
        results = [result for group in groups for result in group]
        models, spline = self.ranked([result.model for result in results], task), self.best(results, task)[1]
        x, y = (array[: self.size.formula_rows] for array in self.rows(task, "train"))
        snapped = [short_formula(model, x, y, task.observables) for model in models[: len(models) // 2]]
        formula = self.ranked(snapped, task)[0]
        variants = [Task(tuple(cycled(task.observables, turns))) for turns in (1, 2)]
        x, y = self.rows(task, "validation")
        values = _paper.equation_11(x)
        threshold = float(max(np.linspace(1, 2, 101), key=lambda t: np.mean((values > t) == y)))
        printed = _paper.equation_11(self.rows(task, "fresh")[0])
        return formula, {
            "spline": spline,
            "formula": {"text": formula.text(), "latex": formula.latex(), "terms": len(formula.terms)}
            | self.scores(formula, task),
            "variants": [{"observables": v.observables} | self.scores(formula, v) for v in variants],
            "equation_11": {
                "text": _paper.TEXT,
                "range": [float(printed.min()), float(printed.max())],
                "as_printed": self.scores(lambda x: _paper.equation_11(x) - _paper.THRESHOLD, task),
                "best_threshold": {"threshold": threshold}
                | self.scores(lambda x: _paper.equation_11(x) - threshold, task),
            },
        }

    def baselines(self) -> dict[str, Any]:
        """The trace-norm rule, which needs no training; and a far larger KAN on noisy states."""
        found: dict[str, Any] = {}
        for name, noise in (("trace_norm", 0.0), ("trace_norm_noisy", _paper.NOISE)):
            x, y = (array[:100_000] for array in self.rows(Task(CORRELATORS, noise=noise), "fresh"))
            found[name] = score(np.linalg.norm(x.reshape(-1, 3, 3).astype(float), "nuc", axis=(1, 2)) - 1, y)
        if self.size.wide_steps:
            model = train(
                noise=_paper.NOISE, steps=self.size.wide_steps, seed=self.seed, progress=False
            ).model
            x, y = self.rows(Task(CORRELATORS, noise=_paper.NOISE), "fresh")
            found["wide_noisy"] = {"widths": model.widths, **score(jaxkan.predict(model, x), y)}
        return found


def coefficients(formula: jaxkan.Formula) -> list[float]:
    """Each observable's summed amplitude in the first layer. A line's is its slope, as values reach 1."""
    totals = [0.0] * len(formula.names)
    for term in formula.terms:
        if term.layer == 0:
            totals[term.input] += abs(term.c * (term.a if term.function == "linear" else 1))
    return totals


def ranking(measures: Sequence[Sequence[float]]) -> dict[str, Any]:
    """The paper's Top-k groups, from each model's measure of each observable."""
    from scipy.stats import friedmanchisquare

    shares = np.array(measures) / np.maximum(np.sum(measures, axis=1, keepdims=True), 1e-300)
    ranks = (-shares).argsort(1).argsort(1)
    counts = {k: (ranks < k).sum(0) for k in _paper.REDUCED}
    chosen = {k: sorted(np.lexsort((-shares.mean(0), -count))[:k]) for k, count in counts.items()}
    return {
        "top_counts": {k: count.tolist() for k, count in counts.items()},
        "sets": {k: [CORRELATORS[index] for index in indices] for k, indices in chosen.items()},
        "mean_share": shares.mean(0).tolist(),
        "share_error": (shares.std(0, ddof=1) / np.sqrt(len(shares))).tolist(),
        "friedman_p": float(friedmanchisquare(*shares.T).pvalue),
    }
