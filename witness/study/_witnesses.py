"""The paper's kind of formula beside proven ones, on the states that tell a classifier from a witness."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from witness.learning._scores import draw
from witness.quantum._measures import BELL, projector
from witness.quantum._pauli import OBSERVABLES, columns, to_paulis
from witness.quantum._products import letters, random_pure

_STATES = 100_000


class Contender(NamedTuple):
    label: str
    observables: Sequence[str]
    function: Callable[[np.ndarray], np.ndarray]  # of rows of the observables; positive for "entangled"
    proven: bool


class Calls(NamedTuple):
    """What a formula calls entangled: shares of three kinds of state, and some of the four Bell states."""

    label: str
    observables: Sequence[str]
    proven: bool
    entangled: float  # of the general family
    separable: float  # of the general family
    product: float  # of random pure product states
    bell: list[str]


def compare(contenders: Sequence[Contender], seed: int) -> list[Calls]:
    family, entangled = draw(jax.random.fold_in(jax.random.key(seed), 2000), _STATES)
    (first, second), (a, b) = letters(OBSERVABLES), random_pure(np.random.default_rng(seed), 2, _STATES)
    kinds = family[entangled], family[~entangled], a[:, first] * b[:, second]
    bell = to_paulis([projector(ket) for ket in BELL.values()])
    found = []
    for label, observables, function, proven in contenders:
        *calls, on_bell = (np.ravel(function(rows[:, columns(observables)])) > 0 for rows in (*kinds, bell))
        hits, false_alarms, products = (float(called.mean()) for called in calls)
        names = [name for name, called in zip(BELL, on_bell, strict=True) if called]
        found.append(Calls(label, observables, proven, hits, false_alarms, products, names))
    return found
