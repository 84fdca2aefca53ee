"""KwiatLab's formats: its matrix in Python syntax or as a bare table, its conf file, and its JSON.

A row of the matrix is time, 2 singles, 1 coincidence, ket A, ket B with one detector per photon, and time,
4 singles, 4 coincidences (++, +-, -+, --), ket A, ket B with two. Windows are in nanoseconds.
"""

import ast
import functools
import re
import warnings
from typing import Any

import numpy as np

from witness.lab._cells import complex_array, quoted, text
from witness.lab._entries import Row, Sheet

MAX_CHARACTERS = 1_000_000

_OUTCOMES = ("++", "+-", "-+", "--")
_USED = ("tomoinput", "intensity", "efficiency", "window", "crosstalk", "doaccidentalcorrection")
_KEYS = ("measurement_states", "data", "crosstalk", "n_detectors_per_qubit")
_TABLES = ("relative_efficiency", "coincidence_window")  # By pair of detectors.


def matches(content: str) -> bool:
    return bool(re.search(r"^[ \t]*tomo_input[ \t]*=", content, re.MULTILINE))


def assignments(content: str) -> dict[str, ast.expr]:
    """What a data or conf file assigns, by name in lower case. Nothing is executed."""
    if len(content) > MAX_CHARACTERS:
        raise ValueError(f"a KwiatLab file may hold up to {MAX_CHARACTERS:,} characters.")
    content = re.sub(r"(?m)^[ \t]+", "", content)
    content = re.sub(r"\bi([\d.]+)|([\d.]+)i\b", r"\1\2j", content)  # Its web page writes i0.7.
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(content).body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(f"this is not a KwiatLab file: {error}.") from None
    found: dict[str, ast.expr] = {}
    for statement in statements:
        match statement:
            case ast.Assign(
                [ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name)))],
                value,
            ):
                match value:
                    case ast.Call(ast.Attribute(attr="array") | ast.Name("array"), [inner]):
                        value = inner
                found[name.lower().replace("_", "")] = value
            case _ if not isinstance(statement, ast.Import):
                raise ValueError(f"line {statement.lineno}: expected an assignment; it is never executed.")
    return found


def _each(settings: dict[str, Any], name: str, size: int, neutral: float) -> np.ndarray:
    """A setting as `size` real numbers. KwiatLab writes 0, or -1, for one that is not set."""
    numbers = complex_array(settings.get(name, 0), name).ravel()
    if numbers.imag.any() or (len(set(numbers)) > 1 and len(numbers) != size):
        raise ValueError(f"{name} has {len(numbers)} numbers, but it needs {size} real ones.")
    return np.resize(numbers.real, size) if set(numbers) - {0, -1} else np.full(size, neutral)


def read_matrix(settings: dict[str, Any], sheet: Sheet) -> None:
    """Add the counts of `settings["tomoinput"]`, with the corrections that the other settings give."""
    matrix = complex_array(settings["tomoinput"], "tomo_input")
    if matrix.ndim != 2 or matrix.shape[1] not in (8, 13) or matrix[:, :-4].imag.any():
        raise ValueError(f"tomo_input has shape {matrix.shape}: expected rows of 4 or 9 reals and two kets.")
    ports = 1 if matrix.shape[1] == 8 else 4
    intensity = _each(settings, "intensity", len(matrix), 1)
    efficiency, window = _each(settings, "efficiency", 4, 1), _each(settings, "window", 4, 0)
    switch = settings.get("doaccidentalcorrection")
    if switch is not None and ast.unparse(switch).strip("'").lower() in ("0", "no", "false", "f"):
        window = 0 * window
        sheet.skip("'window'", "DoAccidentalCorrection is off")
    if ports == 1 and "efficiency" in settings:
        sheet.skip("'efficiency'", "there is one pair of detectors")
    if len(set(intensity)) > 1 and len(set(matrix[:, 0])) > 1:
        raise ValueError("the times and intensity both vary, and may be the same thing: make one constant.")
    for n, row in enumerate(matrix):
        for k in range(ports):
            singles = row[[1, 2] if ports == 1 else [1 + k // 2, 3 + k % 2]].real
            cells = {
                "outcome": _OUTCOMES[k] if ports == 4 else None,
                "coincidences": row[k - 4 - ports].real,
                "time": row[0].real if matrix[:, 0].any() else None,  # Files that do not record it hold 0.
                "intensity": intensity[n],
                "efficiency": efficiency[k] if ports == 4 else None,
            }
            _add(sheet, f"row {n + 1}", row[-4:].reshape(2, 2), singles, window[k], cells)
    _crosstalk(settings.get("crosstalk", 0), ports == 4, sheet)
    if others := [name for name in settings if name not in _USED]:
        sheet.skip(quoted(*others), "settings of KwiatLab's own fit")
    sheet.notes.append(f"KwiatLab's rows: time, singles, coincidences ({ports}), and two kets on H and V.")


def read_json(content: dict[str, Any], sheet: Sheet) -> None:
    """Add the counts of KwiatLab's JSON: singles and coincidences behind named kets."""
    kets = {name: complex_array(ket, quoted(name)) for name, ket in content["measurement_states"].items()}
    efficiencies, windows = (complex_array(content.get(name, 0), name).real for name in _TABLES)
    sheet.simultaneous = text(content.get("n_detectors_per_qubit")) == "2"
    for n, entry in enumerate(content["data"], 1):
        cells, where = dict(entry), f"entry {n}"
        counts = complex_array(cells.pop("counts"), "counts").real
        pair = np.array([kets[name] for name in cells.pop("basis")])
        if counts.shape != (3,) or pair.shape != (2, 2):
            raise ValueError(f"{where}: expected two qubits' kets, their singles and their coincidences.")
        used = tuple(complex_array(cells.pop("detectors_used", [0, 1]), "detectors_used").real.astype(int))
        efficiency, window = (one[used] if one.size > 1 else one.sum() for one in (efficiencies, windows))
        cells |= {"coincidences": counts[2], "efficiency": efficiency if efficiencies.any() else None}
        _add(sheet, where, pair, counts[:2], window, cells)
    _crosstalk(content.get("crosstalk", 0), sheet.simultaneous, sheet)
    others = sorted({*content} - {*_TABLES, *_KEYS})
    stray = [name for name in others if not name.startswith("n_") and re.search(r"\d", str(content[name]))]
    if stray and not sheet.columns.roles:
        raise ValueError(f"the key {quoted(stray[0])} is not KwiatLab's: pass --columns ignore={stray[0]}.")
    if others:
        sheet.skip(quoted(*others), "the rows say what was measured")
    sheet.skip("'detectors_used', and the tables' other entries", "they only look up efficiency and window")


def _add(
    sheet: Sheet, where: str, kets: np.ndarray, singles: np.ndarray, window: float, cells: dict[str, Any]
) -> None:
    for side, ket in zip(("first", "second"), kets, strict=True):
        if not np.abs(ket).max() > 1e-9:
            raise ValueError(f"{where}: a ket is zero: expected its two amplitudes, on H and V.")
        h, v = ket / np.abs(ket).max()
        overlap = 2 * h.conjugate() * v
        cells[side] = f"{overlap.real} {overlap.imag} {abs(h) ** 2 - abs(v) ** 2}"  # Its Bloch vector.
    cells |= {"singles 1": singles[0], "singles 2": singles[1], "window (ns)": window or None}
    sheet.add(Row(where, [(name, cell) for name, cell in cells.items() if cell is not None]), sheet.top)


def _crosstalk(item: Any, two_detectors: bool, sheet: Sheet) -> None:
    """A 4x4 matrix, or a 2x2 for each photon. As in KwiatLab's fit, each row is scaled to sum to 1."""
    matrix = complex_array(item, "crosstalk").real
    matrix = functools.reduce(np.kron, matrix) if matrix.ndim == 3 else matrix
    if matrix.size > 1 and not np.array_equal(matrix, np.eye(len(matrix))):
        if matrix.shape != (4, 4) or matrix.min() < 0 or not matrix.sum(1).all():
            raise ValueError("crosstalk must be a 4x4 matrix of shares, or a 2x2 for each photon.")
        # With one detector a side, every projector is seen through the first row.
        matrix = matrix if two_detectors else matrix[0, np.arange(4) ^ np.arange(4)[:, None]]
        sheet.crosstalk = matrix / matrix.sum(1, keepdims=True)
        sheet.notes.append("The crosstalk matrix is applied to the projectors.")
