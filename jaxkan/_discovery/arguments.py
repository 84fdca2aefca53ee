"""Checking what users pass to `discover`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxkan import _checks
from jaxkan._expressions.definitions import definition
from jaxkan._expressions.refit import Sample
from jaxkan._expressions.tree import COS, EXP, LOG, SIN, Call, terms
from jaxkan._model.functions import FUNCTIONS, Function, find_function
from jaxkan._symbolic.edges import Library

FEWEST_ROWS, MOST_COLUMNS = 4, 100
_DEFAULT = [EXP, LOG, SIN, COS, *(FUNCTIONS[name] for name in ("tanh", "arctan", "arcsin", "tan", "abs"))]


class Table(NamedTuple):
    """The distinct rows that have weight, shuffled. A repeat would pass for more evidence than it is."""

    sample: Sample
    rows: np.ndarray  # the user's number for each
    weighted: bool  # whether the user gave weights or error bars
    has_bars: bool
    rounding: float  # the relative error of the numbers as they were stored


def read_table(
    x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, errors: ArrayLike | None, seed: int
) -> Table:
    inputs, target = _checks.numbers("x", x), _checks.numbers("y", y)
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    if inputs.ndim != 2 or not 0 < inputs.shape[1] <= MOST_COLUMNS:
        raise ValueError(
            f"x has shape {inputs.shape}: pass (rows, columns), with 1 to {MOST_COLUMNS} columns."
        )
    if target.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(
            f"y has shape {target.shape}, but x has {len(inputs):,} rows: pass one value for each. "
            "For several targets, call discover once for each."
        )
    if sample_weight is not None and errors is not None:
        raise ValueError("Pass errors or sample_weight, not both: a row's weight is 1 / error**2.")
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight = np.sqrt(_checks.weights(sample_weight, len(inputs)))
    if errors is not None:
        sizes = _checks.numbers("errors", errors)
        if sizes.shape not in ((), (len(inputs),), (len(inputs), 1)) or not (sizes > 0).all():
            raise ValueError(
                f"errors must be one positive number, or one for each of the {len(inputs):,} rows, but has "
                f"shape {sizes.shape} and the least value {sizes.min(initial=np.inf)}."
            )
        weight = weight / _checks.finite("errors", sizes.ravel(), np.float64)
    stored = [np.finfo(a.dtype).eps for a in (inputs, target) if a.dtype.kind == "f"]
    live = np.flatnonzero(weight)
    parts = (
        _checks.finite("x", inputs[live], np.float64, live),
        _checks.finite("y", target.ravel()[live], np.float64, live),
    )
    table, first, owner = np.unique(np.column_stack(parts), axis=0, return_index=True, return_inverse=True)
    if len(table) < FEWEST_ROWS:
        raise ValueError(f"discover needs at least {FEWEST_ROWS} different rows, but has {len(table)}.")
    merged = np.sqrt(np.bincount(owner.ravel(), weight[live] ** 2) / np.bincount(owner.ravel()))
    sample = Sample(np.ascontiguousarray(table[:, :-1].T), table[:, -1], merged)
    # A float64 target has been through some arithmetic, and a refit loses digits of its own.
    rounding = max(1e-12, 2 * float(max(stored, default=0)))
    order, weighted = (
        np.random.default_rng(seed).permutation(len(table)),
        sample_weight is not None or errors is not None,
    )
    return Table(sample.pick(order), live[first][order], weighted, errors is not None, rounding)


def read_library(library: Library) -> list[Function]:
    """The functions that a law may call. Powers are always allowed, and a sine brings the cosine."""
    if library is None:
        return _DEFAULT
    found: list[Function] = []
    for entry in [library] if isinstance(library, str | Function) else library:
        function = find_function(entry, [COS])
        if FUNCTIONS.get(function.name) is function and (tree := definition(function)):
            # A built-in name stands for the calls in it: none for "1/x", and an exponential for "gaussian".
            found += [b.function for _, term in terms(tree) for b, _ in term.factors if isinstance(b, Call)]
        else:
            found.append(function)
    return list(dict.fromkeys(found + ([SIN, COS] if {SIN, COS} & set(found) else [])))
