"""Tables with missing values and categories, as the numbers that a KAN takes. For the estimators.

A table is read in two steps. `coded` gives one number a cell: NaN if it is missing, and for a category
its place among the column's levels. An `Encoding` then turns each such column into model inputs.
Fitted estimators are pickled with their levels and encodings, so these hold only arrays and built-in types.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing, check_array

from jaxkan._problems.losses.tempered import Tempered

# A category with up to this many levels is one-hot encoded. One with more is target encoded, since an input
# for each level would add more weights than most tables can determine.
MOST_INDICATORS = 8
# For target encoding. Each training row is encoded from the other folds, which hold 90% of the rows.
_FOLDS = 10
_TYPES = {
    "category": ("categor", "enum"),
    "time": ("date", "timestamp", "timedelta", "duration"),
    "unknown": ("object", "str", "<u", "large_string"),
}

Levels = dict[int, list[Any]]
"""The levels of each categorical column, by the column's number."""


def _is_missing(cell: Any) -> bool:
    # NaN differs from itself, and a comparison with pandas' NA gives NA.
    same = cell == cell
    return not (isinstance(same, bool | np.bool_) and same)


def _cells(table: Any, column: int) -> np.ndarray:
    """A column as objects, with None for a missing value."""
    values = _safe_indexing(table, column, axis=1)
    cells = np.fromiter(values.to_list() if hasattr(values, "to_list") else values.tolist(), object)
    cells[np.fromiter(map(_is_missing, cells), bool)] = None
    return cells


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _kinds(table: Any) -> list[str]:
    """For each column, "category", "time", "number", or "unknown" if only its values can tell.

    Types go by their names, which are alike in NumPy, pandas and Polars.
    """
    types = list(table.dtypes) if hasattr(table, "dtypes") else [table.dtype] * table.shape[1]
    kinds = []
    for name in (str(dtype).lower() for dtype in types):
        kinds.append(next((kind for kind, starts in _TYPES.items() if name.startswith(starts)), "number"))
    return kinds


def as_table(x: Any) -> Any:
    """A DataFrame as it is, and anything else as a dense matrix whose cells keep their types."""
    if hasattr(x, "columns") and hasattr(x, "dtypes"):
        return x
    # NumPy would turn the numbers in a list into text, if there were any text beside them.
    cells = np.array(x, object) if isinstance(x, list | tuple) else x
    return check_array(cells, dtype=None, ensure_all_finite=False, input_name="X")


def _chosen(features: Iterable[str | int | bool] | None, names: list[str]) -> set[int]:
    """The column numbers that `categorical_features` gives as names, numbers or a mask."""
    listed = [] if features is None else [features] if isinstance(features, str) else list(features)
    if len(listed) == len(names) and all(isinstance(entry, bool | np.bool_) for entry in listed):
        return set(np.flatnonzero(listed).tolist())
    places: dict[Any, int] = {name: n for n, name in enumerate(names)} | {n: n for n in range(len(names))}
    if wrong := [entry for entry in listed if entry not in places or isinstance(entry, bool | np.bool_)]:
        raise ValueError(
            f"categorical_features has {wrong[0]!r}, which is no column of X: "
            "pass column names, column numbers, or one boolean for each column."
        )
    return {places[entry] for entry in listed}


def find_levels(table: Any, features: Iterable[str | int | bool] | None, names: list[str]) -> Levels:
    """The levels of the columns that are named in `features`, are of a category type, or hold text."""
    chosen, levels = _chosen(features, names), {}
    for column, kind in enumerate(_kinds(table)):
        if kind in ("number", "time") and column not in chosen:
            continue
        cells = _cells(table, column).tolist()
        if kind == "unknown" and column not in chosen:
            if not (words := [cell for cell in cells if cell is not None and not _is_number(cell)]):
                continue
            distinct = set(cells) - {None}
            if len(distinct) - len(set(words)) > max(len(set(words)), MOST_INDICATORS):
                raise ValueError(
                    f"Column {names[column]!r} holds numbers, but also {words[0]!r}: write a missing value "
                    "as NaN, or name the column in categorical_features."
                )
        levels[column] = sorted(set(cells) - {None}, key=str)
    return levels


def _codes(cells: np.ndarray, levels: list[Any]) -> np.ndarray:
    """Each cell's place among the levels. A number matches a level that reads as it, and so does its text."""

    def number(cell: Any) -> Any:
        return float(cell) if isinstance(cell, str) and _is_number(cell) else cell

    codes: dict[Any, float] = {number(level): code for code, level in enumerate(levels)}
    codes |= {level: code for code, level in enumerate(levels)} | {None: np.nan}
    return np.array([codes[cell] if cell in codes else codes.get(number(cell), -1) for cell in cells], float)


def _nanoseconds(values: Any) -> np.ndarray:
    """Times since 1970 in UTC, or durations, whatever unit they are stored in."""
    duration = str(values.dtype).lower().startswith(("timedelta", "duration"))
    times = np.asarray(values, "timedelta64[us]" if duration else "datetime64[us]")
    return np.where(np.isnat(times), np.nan, 1e3 * times.view(np.int64))


def coded(table: Any, levels: Levels, estimator: object) -> np.ndarray:
    """The table as float64, with NaN for a missing cell and -1 for a level that is not in `levels`."""

    def numbers(values: Any) -> np.ndarray:
        options = {"ensure_all_finite": "allow-nan", "estimator": estimator, "input_name": "X"}
        return check_array(values, dtype=np.float64, **options)

    kinds = _kinds(table)
    if not levels and set(kinds) <= {"number"}:
        return numbers(table)
    columns = []
    for column, kind in enumerate(kinds):
        if column in levels:
            values = _codes(_cells(table, column), levels[column])[:, None]
        elif kind == "time":
            values = _nanoseconds(_safe_indexing(table, column, axis=1))[:, None]
        elif kind == "number":
            values = _safe_indexing(table, [column], axis=1)
        else:
            values = _cells(table, column)[:, None].astype(np.float64)
        columns.append(numbers(values))
    return np.hstack(columns)


class Encoding(NamedTuple):
    """How one coded column becomes inputs of the model."""

    names: list[str]  # of the inputs
    fill: float  # stands for a missing number
    # For a category: a row of inputs for each level, then one for a missing cell and one for a new level.
    lookup: np.ndarray | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        missing = np.isnan(values)
        if self.lookup is not None:
            return self.lookup[np.where(missing, -2, values).astype(int)]
        return np.column_stack([np.where(missing, self.fill, values), missing][: len(self.names)])


def _numeric(name: str, values: np.ndarray, weight: np.ndarray) -> Encoding:
    """Fill a numeric column's gaps with its median. If it has any, add an input that marks them."""
    known = ~np.isnan(values)
    median = (
        np.quantile(values[known], 0.5, weights=weight[known], method="inverted_cdf") if known.any() else 0
    )
    return Encoding([name] if known.all() else [name, f"{name} is missing"], float(median))


def _level_means(codes: np.ndarray, targets: np.ndarray, weight: np.ndarray, count: int) -> np.ndarray:
    """Each level's mean target, less the overall mean and shrunk towards 0: (count, targets).

    This is the one-way random effects model. A level of n rows keeps the share
    n * between / (n * between + within) of its mean (Micci-Barreca, 2001), and the two variances are
    those of the analysis of variance.
    """
    weight = weight * weight.sum() / (weight @ weight)  # they now add up to the effective number of rows
    targets = targets - weight @ targets / weight.sum()
    sizes = np.bincount(codes, weight, count)[:, None]
    sums = np.column_stack([np.bincount(codes, weight * target, count) for target in targets.T])
    means, rows, groups = sums / np.where(sizes > 0, sizes, 1), weight.sum(), np.count_nonzero(sizes)
    if rows < groups + 1 or groups < 2:
        return np.zeros_like(means)
    within = weight @ (targets - means[codes]) ** 2 / (rows - groups)
    between = np.maximum((sums * means).sum(0) - (groups - 1) * within, 0) / (rows - (sizes**2).sum() / rows)
    return means * sizes * between / np.maximum(sizes * between + within, 1e-300)


def _categorical(
    name: str,
    levels: list[Any],
    values: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    folds: np.ndarray,
) -> tuple[Encoding, np.ndarray]:
    """A category's one-hot or target encoding, and its inputs for the training rows."""
    codes, count = np.where(np.isnan(values), len(levels), values).astype(int), len(levels) + 2
    sizes = np.bincount(codes, weight, count)
    present = np.flatnonzero(sizes)
    if len(present) <= max(MOST_INDICATORS, targets.shape[1]):
        # A level that training has not seen counts as missing, or else as the most common one.
        stand_in = np.where(sizes > 0, np.arange(count), len(levels) if sizes[-2] else sizes.argmax())
        shown = present[-1:] if len(present) == 2 else present
        labels = [f"{name}={levels[n]}" if n < len(levels) else f"{name} is missing" for n in shown]
        encoding = Encoding(labels, 0.0, (stand_in[:, None] == shown).astype(float))
        return encoding, encoding(values)
    # A row's own target must not reach its input, so each fold is encoded by the other folds.
    inputs = np.zeros(targets.shape)
    for fold in np.unique(folds):
        rest = folds != fold
        inputs[~rest] = _level_means(codes[rest], targets[rest], weight[rest], count)[codes[~rest]]
    labels = [f"{name} effect" + f" {n}" * (targets.shape[1] > 1) for n in range(targets.shape[1])]
    return Encoding(labels, 0.0, _level_means(codes, targets, weight, count)), inputs


def without_outliers(y: np.ndarray, robust: bool) -> np.ndarray:
    """The targets (rows, out) for target encoding, clipped so that an outlier does not spoil a mean.

    A `robust` loss expects many outliers. Targets are then clipped to the range of the middle 80%, widened by
    its own width on each side.
    """
    if not robust:
        return Tempered.of(y[:, :0], y).winsorized(y)
    low, high = np.quantile(y, [0.1, 0.9], axis=0)
    return np.where(high > low, np.clip(y, 2 * low - high, 2 * high - low), y)


def fit_encodings(
    x: np.ndarray, targets: np.ndarray, weight: np.ndarray, levels: Levels, names: list[str], seed: int
) -> tuple[list[Encoding], np.ndarray]:
    """An encoding for each coded column of `x`, and the inputs to train on. `targets` is (rows, any)."""
    folds = np.random.default_rng(seed).permutation(len(x)) % _FOLDS
    encodings, inputs = [], []
    for column, (name, values) in enumerate(zip(names, x.T, strict=True)):
        if column in levels:
            encoding, encoded = _categorical(name, levels[column], values, targets, weight, folds)
        else:
            encoded = (encoding := _numeric(name, values, weight))(values)
        encodings.append(encoding)
        inputs.append(encoded)
    return encodings, np.hstack(inputs)
