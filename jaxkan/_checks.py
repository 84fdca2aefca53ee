"""Checks on what users pass in, and the size limits."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxkan._model.network import Network

# These limits turn a mistyped argument or a damaged file into an error, before it can exhaust the memory.
MAX_WIDTH = 1 << 20
MAX_GRID = 2000
MAX_DEPTH = 1000
MAX_LAYER_WEIGHTS = 1 << 31


class Inputs(Protocol):
    """The columns that a network or a formula takes."""

    @property
    def in_features(self) -> int: ...
    @property
    def feature_names(self) -> tuple[str, ...] | None: ...


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """`value` as an int within its bounds."""
    valid = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not valid or value < low or (high is not None and value > high):
        bounds = f"of {low} or more" if high is None else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {bounds}, but is {value!r}.")
    return operator.index(value)


def layer_size(inputs: int, outputs: int, grid: object, degree: object) -> None:
    """Refuse a grid or a degree that is out of bounds, and a layer with too many weights."""
    features = integer("grid", grid, 1, MAX_GRID) + integer("degree", degree, 1, 5) + 1
    if inputs * outputs * features > MAX_LAYER_WEIGHTS:
        raise ValueError(
            f"A layer of {inputs:,} by {outputs:,} edges with grid {grid} has more weights than "
            f"the limit of {MAX_LAYER_WEIGHTS:,}: use narrower layers or a coarser grid."
        )


def feature_count(shape: tuple[int, ...], expected: int, name: str = "x") -> None:
    """Refuse an array of this shape unless its last axis has the `expected` size."""
    if not shape or shape[-1] != expected:
        raise ValueError(
            f"{name} has shape {shape}, but this model takes {expected} feature{'s' * (expected != 1)}: "
            f"pass shape (..., {expected})."
        )


def numbers(name: str, values: Any) -> np.ndarray:
    """An array, a DataFrame or nested lists as a real NumPy array, copied only if it must be."""
    try:
        array = np.asanyarray(values)
        if array.dtype.kind in "OV":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a table of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but has dtype {array.dtype}: convert it first.")
    return np.ma.filled(array.astype(np.float64), np.nan) if np.ma.is_masked(array) else array


def finite(
    name: str, array: np.ndarray, dtype: DTypeLike, rows: np.ndarray | range | None = None
) -> np.ndarray:
    """`array` converted to `dtype`. A value that is not finite then raises an error that names its row.

    If `array` is a part of the user's table, `rows` gives the number of each row in that table.
    """
    with np.errstate(over="ignore"):
        converted = np.asarray(array, dtype)
    if not np.isfinite(converted).all():
        at = np.argwhere(~np.isfinite(converted))[0]
        row = at[0] if rows is None else rows[at[0]]
        place = f"row {row}, column {at[-1]}" if len(at) > 1 else f"row {row}"
        value = array[tuple(at)]
        remedy = f"that is too large for {np.dtype(dtype)}" if np.isfinite(value) else "drop or fill it"
        raise ValueError(f"{name} has {'NaN' if np.isnan(value) else value} at {place}: {remedy}.")
    return converted


@np.errstate(all="ignore")
def resolution(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """For each column, the number of `dtype` values that lie within its range, judged on a sample of rows.

    It is infinite for a column that `dtype` holds exactly.
    """
    # Up to 4,096 rows, and fewer of a wide table, so that the sample has about 4 million values at most.
    rows = max(min(4096, (1 << 22) * len(array) // array.size), 64)
    some = array[:: max(len(array) // rows, 1)]
    some = some.reshape(len(some), -1).astype(np.float64)
    size, span = abs(some).max(0), np.ptp(some, axis=0)
    # A constant column can vary by the rounding of float64 itself.
    lossy = (some != some.astype(dtype)).any(0) & (span > 1e-13 * size)
    return np.where(lossy, span / np.spacing(size.astype(dtype)), np.inf)


def resolved(name: str, array: np.ndarray, dtype: DTypeLike) -> None:
    """Refuse a column, such as a timestamp, whose offset leaves `dtype` under 5 bits for its variation."""
    if (steps := resolution(array, dtype)).min() < 32:
        raise ValueError(
            f"Column {steps.argmin()} of {name} varies too little for its size: {np.dtype(dtype)} would "
            f"round it to about {steps.min() + 1:.0f} values. Subtract its offset, or use a float64 model."
        )


def column_names(x: Any) -> tuple[str, ...] | None:
    """The column labels of a pandas or Polars DataFrame or an Arrow table, as text. An array has none."""
    labels = getattr(x, "column_names" if hasattr(type(x), "column_names") else "columns", None)
    return None if labels is None else tuple(map(str, labels))


def are_numbered(names: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2 and so on, which pandas gives to columns that have no names."""
    return all(name == str(n) for n, name in enumerate(names))


def column_order(network: Inputs, x: Any, name: str = "x") -> list[int] | None:
    """Where `x` has each of the model's columns, or None if it is to be read by position."""
    wanted, found = network.feature_names, column_names(x)
    if found is None and network.in_features > 1 and getattr(x, "ndim", 0) == 1 and hasattr(x, "iloc"):
        found = tuple(map(str, x.index))  # one row of a DataFrame
    if wanted is None or found is None or wanted == found:
        return None
    places = {label: n for n, label in enumerate(found)}
    if missing := [label for label in wanted if label not in places]:
        if are_numbered(wanted) or are_numbered(found):
            return None
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} {str(missing)[1:-1]:.200}, which this model "
            f"takes, and has {list(found)!s:.200}: rename them, or pass an array to go by position."
        )
    counts = Counter(found) | Counter(wanted)
    if repeated := [label for label in wanted if counts[label] > 1]:
        raise ValueError(
            f"The column name {repeated[0]!r} is used twice, so {name} cannot be matched to the model by "
            "name: pass the columns exactly as in training, or as an array."
        )
    return [places[label] for label in wanted]


def by_name(network: Inputs, x: Any, name: str = "x") -> Any:
    """A DataFrame with just the columns that the model was fitted on, in that order. Else `x` as it is."""
    if (order := column_order(network, x, name)) is None:
        return x
    return x.take(order, axis=x.ndim - 1) if hasattr(x, "iloc") else numbers(name, x)[:, order]


def in_model_order(network: Inputs, x: Any, reason: str) -> None:
    """Refuse a DataFrame in another order, where a list with one entry a column could follow either."""
    if column_order(network, x) is not None:
        raise ValueError(
            f"x has other columns than the model, or another order, and {reason}: "
            "pass x[list(model.feature_names)]."
        )


def table(network: Inputs, x: ArrayLike, name: str = "x") -> np.ndarray:
    """`x` as (rows, in_features), with its values not yet read. One column may come as a vector."""
    array = numbers(name, by_name(network, x, name))
    if array.ndim == 1 and network.in_features == 1:
        array = array[:, None]
    feature_count(array.shape, network.in_features, name)
    return array.reshape(-1, network.in_features)


def rows(network: Network, x: ArrayLike, name: str = "x") -> np.ndarray:
    """`x` as at least one finite row in the network's dtype."""
    array = table(network, x, name)
    if not len(array):
        raise ValueError(f"{name} has no rows: pass at least one.")
    return finite(name, array, network.dtype)


def edge(network: Network, address: object) -> tuple[int, int, int]:
    """The user's address of an edge as (layer, input, output), checked against the network."""
    if not isinstance(address, tuple | list) or len(address) != 3:
        raise ValueError(f"edge must be (layer, input, output), but is {address!r}.")
    index = integer("The edge's layer", address[0], 0, len(network.layers) - 1)
    inputs, outputs = network.layers[index].shape[:2]
    start = integer("The edge's input", address[1], 0, inputs - 1)
    return index, start, integer("The edge's output", address[2], 0, outputs - 1)


def feature_names(network: Inputs, names: Sequence[str] | None, x: Any) -> list[str]:
    """One name for each of the model's columns: those given, its own, a DataFrame's, or x0, x1 and so on."""
    if names is not None:
        in_model_order(network, x, "`names` could follow either")
    else:
        known = [found for found in (network.feature_names, column_names(x)) if found]
        # A label such as 2019 would read as a number in a formula.
        names = next((found for found in known if not any(map(str.isdigit, found))), None)
    if names is None:
        return [f"x{n}" for n in range(network.in_features)]
    listed = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(listed) != network.in_features or len(set(listed)) < len(listed):
        raise ValueError(
            f"names must be {network.in_features} different names, one a column, but is {listed!r:.200}."
        )
    return listed


def weights(weight: ArrayLike, rows: int) -> np.ndarray:
    """One weight for each row. A single number counts for every row."""
    array = numbers("sample_weight", weight)
    array = array if array.ndim else np.full(rows, array)
    if array.shape != (rows,):
        raise ValueError(
            f"sample_weight has shape {array.shape}, but x has {rows:,} rows: pass one for each."
        )
    array = finite("sample_weight", array, np.float64)
    if (array < 0).any() or not array.any():
        raise ValueError("sample_weight must not be negative, nor zero for every row.")
    return array
