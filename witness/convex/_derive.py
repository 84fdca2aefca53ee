"""`derive`: train, snap, prove and score."""

from collections.abc import Iterable

import jax
import numpy as np

from witness.convex._formula import Branch, ConvexFormula, Terms
from witness.convex._network import snap, train_convex
from witness.convex._proof import proven_threshold
from witness.convex._result import DerivedWitness, Spread
from witness.convex._search import STATES, Search
from witness.learning._families import Family, Part, StatesLike, read_family
from witness.proofs._provable import provable
from witness.quantum._pauli import CORRELATORS, OBSERVABLES, columns

# States for training, and again for the score. Half of the general family then gives a share to 0.2 points.
_DRAWN = 100_000


def _refuse_one_axis(names: tuple[str, ...]) -> None:
    for side, qubit in enumerate(("first", "second")):
        if len(axes := {name[side] for name in names} - {"I"}) < 2:
            raise ValueError(
                f"No witness exists on {' '.join(names)}: the {qubit} qubit is "
                f"{f'measured only along {axes.pop()}' if axes else 'not measured'}, so a separable state "
                "gives the same values as any state. Measure two axes of each qubit, as in XX,ZZ."
            )


def _entangled(family: Family, part: Part, key: jax.Array) -> np.ndarray:
    values, entangled = family.draw(part, key, _DRAWN)
    return values[entangled]


def _proven(formula: ConvexFormula) -> ConvexFormula:
    """The formula with proved thresholds in place of the search's estimates."""
    branches = [Branch(one.weights, proven_threshold(formula.terms, one.weights)) for one in formula.branches]
    return ConvexFormula(formula.terms, branches)


def derive(
    observables: str | Iterable[str] | None = None, *, states: StatesLike = "general", seed: int = 0
) -> DerivedWitness:
    """A short formula of these observables that is positive only for entangled states, with a proof.

    A convex KAN learns to tell the family from the product states. Its hidden nodes are snapped to norms,
    and those are pruned and tuned to detect as much of the family as three lines can. A finite check then
    bounds the formula on all separable states. The family affects what is detected, and never the proof.

    Args:
        observables: The measured values, such as "XX,YY,ZZ". The default is all that vary in the family.
        states: The family to detect: a name as in `sample`, (n, 4, 4) density matrices, a .npy or .npz file
            of them, or a function from a JAX key to one or many. A fifth of yours are held out for the score.
        seed: Of the states, the network and the search.

    Returns:
        A `DerivedWitness`, which is callable, and has `source()`, `latex()` and the share `detected`.

    Raises:
        ValueError: Also if nothing can be proved, as for one row of correlators or a separable family.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise ValueError(f"seed is {seed!r}, but it must be an integer from 0 to 2**31 - 1.")
    if observables is not None:
        observables = tuple(OBSERVABLES[index] for index in columns(observables))
        _refuse_one_axis(observables)
    family = read_family(states, seed)
    chosen = columns(family.varying or OBSERVABLES if observables is None else observables)
    names, keys = tuple(OBSERVABLES[index] for index in chosen), jax.random.split(jax.random.key(seed))
    training, test = _entangled(family, "training", keys[0]), _entangled(family, "test", keys[1])
    tested_on = family.tested_on
    if not (len(training) and len(test)) and family.own is not None:
        training = test = family.own.values[family.own.entangled]
        tested_on = "training"
    if not len(training):
        raise ValueError("All of these states are separable, so no witness can detect any of them.")
    advice = "Other observables, or more of them, may; `witness check` tells for a single state."
    # Keep the states with sum |values| > 1. For the others, a separable state has the same values.
    values = training[:, chosen][abs(training[:, chosen]).sum(1) > 1 + 1e-6].astype(np.float32)
    if not len(values):
        raise ValueError(
            f"No witness on {' '.join(names)} detects any of the {len(training):,} entangled states of the "
            f"{family.name} family: a separable state gives the same values as each. {advice}"
        )

    terms, rng = Terms(names), np.random.default_rng(seed)
    values = np.resize(values, (STATES, len(names)))
    model = train_convex(terms, values, rng)
    search = Search(terms, values, snap(model, terms, values), rng)
    linear = _proven(search.linear())
    # A family that lies in one direction can need more terms than the search gives a branch.
    formula = max(_proven(search.formula()), linear, key=lambda one: (one.ratio(values) > 1).mean())
    if not (formula.ratio(values) > 1).any():
        raise ValueError(
            f"No formula on {' '.join(names)} was found that detects any of the {len(training):,} entangled "
            f"states of the {family.name} family. {advice}"
        )

    measured = test[:, chosen].astype(float)
    ratio = formula.ratio(measured)
    found = ratio > 1
    return DerivedWitness(
        formula,
        family=family.name,
        states=len(test),
        tested_on=tested_on,
        detected=float(found.mean()),
        linear=float((linear.ratio(measured) > 1).mean()),
        provable=float(provable(test[:, :9], names).mean()) if set(names) <= set(CORRELATORS) else None,
        noise_tolerance=_spread(1 - 1 / ratio[found]),
        error_margin=_spread(formula(measured[found]) / formula.sensitivity()),
    )


def _spread(values: np.ndarray) -> Spread:
    return Spread(float(np.median(values)), float(values.max())) if len(values) else Spread(0.0, 0.0)
