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
    """The rows that have weight, shuffled, and without those that are only copies."""

    sample: Sample
    rows: np.ndarray  # the user's number for each
    weighted: bool  # whether the user gave weights or error bars
    has_bars: bool
    rounding: float  # the relative error of the numbers as they were stored


def _require_one_index(**arguments: object) -> None:
    """Refuse pandas objects whose rows have different labels. Either order could be the one that is meant."""
    labelled = [(name, getattr(value, "index", None)) for name, value in arguments.items()]
    indexes = [(name, index) for name, index in labelled if index is not None and hasattr(index, "equals")]
    for name, index in indexes[1:]:
        first, wanted = indexes[0]
        if len(index) == len(wanted) and not index.equals(wanted):
            raise ValueError(
                f"{name} has another index than {first}, or the same labels in another order: pass "
                f"{name}.loc[{first}.index] to match rows by label, or {name}.to_numpy() to go by position."
            )


def _error_bars(errors: ArrayLike, rows: int) -> np.ndarray:
    sizes = _checks.numbers("errors", errors)
    if sizes.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(
            f"errors has shape {sizes.shape}, but x has {rows:,} rows: pass one number, or one for each."
        )
    sizes = _checks.finite("errors", sizes.ravel(), np.float64)
    if (sizes <= 0).any():
        row = int(np.argmax(sizes <= 0))
        raise ValueError(
            f"errors must be positive, but has {sizes[row]:g} at row {row}. For counts, leave errors out: "
            "sqrt(y) is 0 for an empty bin, and biases a fit."
        )
    return sizes


def _observations(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How many independent observations each of the sorted, distinct rows (x, y) stands for.

    A copy of a row is no new evidence, and would be found among the held-out rows too. But counts, 0/1
    outcomes and rounded readings repeat by chance, and how often they do is the evidence. They show as
    different readings at one x, whose least difference comes up more than once.
    """
    gaps = np.diff(distinct[:, -1])[(distinct[1:, :-1] == distinct[:-1, :-1]).all(1)]
    if np.sum(gaps < 1.01 * gaps.min(initial=np.inf)) < 2:
        return np.ones_like(counts)
    # A common factor is the whole table, copied.
    return counts // np.gcd.reduce(counts)


def read_table(
    x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, errors: ArrayLike | None, seed: int
) -> Table:
    _require_one_index(x=x, y=y, sample_weight=sample_weight, errors=errors)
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
        weight = weight / _error_bars(errors, len(inputs))
    stored = [np.finfo(a.dtype).eps for a in (inputs, target) if a.dtype.kind == "f"]
    live = np.flatnonzero(weight)
    parts = (
        _checks.finite("x", inputs[live], np.float64, live),
        _checks.finite("y", target.ravel()[live], np.float64, live),
    )
    table, owner = np.unique(np.column_stack(parts), axis=0, return_inverse=True)
    if len(table) < FEWEST_ROWS:
        raise ValueError(f"discover needs at least {FEWEST_ROWS} different rows, but has {len(table)}.")
    counts = np.bincount(owner.ravel())
    merged = np.sqrt(np.bincount(owner.ravel(), weight[live] ** 2) / counts)
    # The user's rows, grouped by the distinct row that they equal, and the first few of each group.
    grouped, places = np.argsort(owner.ravel(), kind="stable"), np.repeat(np.arange(len(table)), counts)
    rank = np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
    kept = np.random.default_rng(seed).permutation(
        np.flatnonzero(rank < _observations(table, counts)[places])
    )
    sample = Sample(np.ascontiguousarray(table[:, :-1].T), table[:, -1], merged)
    # A float64 target has been through some arithmetic, and a refit loses digits of its own.
    rounding = max(1e-12, 2 * float(max(stored, default=0)))
    weighted = sample_weight is not None or errors is not None
    return Table(sample.pick(places[kept]), live[grouped[kept]], weighted, errors is not None, rounding)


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
