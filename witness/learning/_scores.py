"""How well logits tell entangled states from separable ones."""

import math
from typing import TypedDict

import jax
import numpy as np
from numpy.typing import ArrayLike

from witness.quantum._states import sample

_CHUNK = 100_000


class ClassScore(TypedDict):
    precision: float
    recall: float
    f1: float


class Score(TypedDict):
    """A classifier's figures, as results.json holds them. `error` is the accuracy's standard error."""

    states: int
    accuracy: float
    error: float
    false_positive_rate: float
    separable: ClassScore
    entangled: ClassScore


def draw(
    key: jax.Array, n: int, family: str = "general", noise: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """(n, 15) values and (n,) labels on the host. All but small draws share one compiled program."""
    size = min(n, _CHUNK)
    parts = [sample(jax.random.fold_in(key, at), size, family, noise) for at in range(-(-n // size))]
    return np.concatenate([p.paulis for p in parts])[:n], np.concatenate([p.entangled for p in parts])[:n]


def score(logits: ArrayLike, entangled: np.ndarray) -> Score:
    """Accuracy, its standard error, the false-positive rate, and each class's precision, recall and F1."""
    called = np.ravel(logits) > 0
    accuracy = float(np.mean(called == entangled))

    def of_class(truth: np.ndarray, guess: np.ndarray) -> ClassScore:
        hits, members, guesses = (int(mask.sum()) for mask in (truth & guess, truth, guess))
        f1 = 2 * hits / max(members + guesses, 1)
        return {"precision": hits / max(guesses, 1), "recall": hits / max(members, 1), "f1": f1}

    separable = of_class(~entangled, ~called)
    return {
        "states": len(called),
        "accuracy": accuracy,
        "error": math.sqrt(accuracy * (1 - accuracy) / len(called)),
        "false_positive_rate": 1 - separable["recall"],
        "separable": separable,
        "entangled": of_class(entangled, called),
    }
