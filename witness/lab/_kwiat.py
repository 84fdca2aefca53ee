"""KwiatLab's tomography matrix, in Python syntax or as a table without a header.

A row is time, 2 singles, 1 coincidence, ket A, ket B with one detector per photon, and time, 4 singles,
4 coincidences (++, +-, -+, --), ket A, ket B with two.
"""

import ast
import cmath
import itertools
import re
import warnings
from typing import Any

import numpy as np

from witness.lab._cells import quoted
from witness.lab._counts import Axis, Count, flip
from witness.lab._entries import Options, check_range, gather
from witness.lab._headers import has_labels
from witness.lab._measurements import MAX_COUNT, Measurements
from witness.lab._rows import Row

MAX_CHARACTERS = 1_000_000

Matrix = list[tuple[str, list[complex]]]


def matches(text: str) -> bool:
    return bool(re.search(r"^[ \t]*tomo_input[ \t]*=", text, re.MULTILINE))


def read_script(text: str, options: Options) -> Measurements:
    """Take the literal values out of the assignments. Nothing is executed."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a KwiatLab file may hold up to {MAX_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(re.sub(r"(?m)^[ \t]+", "", text)).body
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno}: this is not a KwiatLab file: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise ValueError("the file is nested too deeply to be a KwiatLab file.") from None
    settings: dict[str, ast.expr] = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name) | ast.Subscript(slice=ast.Constant(str(name)))], value):
                match value:
                    case ast.Call(ast.Attribute(attr="array") | ast.Name("array"), [inner]):
                        value = inner
                settings[name.lower()] = value
    rows = settings.get("tomo_input")
    if not isinstance(rows, ast.List) or not rows.elts:
        raise ValueError("tomo_input must be a list of rows of plain numbers; it is read, never executed.")
    matrix = [(f"line {row.lineno}, row {n}", _numbers(row)) for n, row in enumerate(rows.elts, 1)]
    lists = {
        name: [number.real for number in _numbers(settings[name])]
        for name in ("intensity", "efficiency", "window", "crosstalk")
        if name in settings
    }
    notes = []
    if any(lists.get("window", ())) or set(lists.get("crosstalk", ())) - {0, 1}:
        notes.append("Accidentals and crosstalk are not corrected for: the verdict is on the raw counts.")
    return read_matrix(matrix, options, lists.get("intensity"), lists.get("efficiency"), notes)


def _numbers(node: ast.expr) -> list[complex]:
    try:
        array: Any = np.array(ast.literal_eval(node))
        if array.dtype.kind in "iufc" and np.isfinite(array).all():
            return array.astype(complex).ravel().tolist()
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    raise ValueError(f"line {node.lineno}: expected plain, finite numbers; expressions are never executed.")


def _complex(cell: str) -> complex | None:
    try:
        number = complex(cell.lower().replace(" ", "").replace("i", "j").replace(",", "."))
    except ValueError:
        return None
    return number if cmath.isfinite(number) else None


def matrix_in(rows: list[Row]) -> Matrix:
    """The matrix, if below any title the table is only numbers in 8 or 13 columns; otherwise empty."""
    if has_labels(rows):
        return []
    rows = [Row(where, list(itertools.dropwhile(lambda cell: not cell, cells))) for where, cells in rows]
    rows = list(itertools.dropwhile(lambda row: len(row.cells) < 5 or _complex(row.cells[0]) is None, rows))
    if not rows or len(rows[0].cells) not in (8, 13):
        return []
    matrix = []
    for where, cells in rows:
        if not cells[0].startswith("#"):
            numbers = [_complex(cell) for cell in cells]
            if None in numbers:
                raise ValueError(
                    f"{where}: expected a finite number, but found {quoted(cells[numbers.index(None)])}."
                )
            matrix.append((where, [number for number in numbers if number is not None]))
    return matrix


def read_matrix(
    matrix: Matrix,
    options: Options,
    intensity: list[float] | None = None,
    efficiency: list[float] | None = None,
    notes: list[str] | None = None,
) -> Measurements:
    """Counts behind each pair of kets. Time, intensity and efficiency make up a count's exposure."""
    width = len(matrix[0][1])
    intensity = intensity or [1.0] * len(matrix)
    efficiency = efficiency if efficiency and width == 13 else [1.0] * 4
    if len(intensity) != len(matrix) or len(efficiency) != 4:
        raise ValueError(f"intensity needs {len(matrix)} numbers, one per row, and Efficiency needs 4.")
    if len(set(intensity)) > 1 and len({row[0] for _, row in matrix if row}) > 1:
        raise ValueError(
            "both the times and intensity vary, and may stand for the same thing: make one constant."
        )
    counts = []
    for (where, row), brightness in zip(matrix, intensity, strict=True):
        if len(row) != width or width not in (8, 13):
            raise ValueError(f"{where}: found {len(row)} numbers, but two-qubit rows all hold 8, or all 13.")
        if any(number.imag for number in row[:-4]):
            raise ValueError(f"{where}: times and counts must be real; only the last four numbers are kets.")
        a, b = _bloch(row[-4:-2], where), _bloch(row[-2:], where)
        coincidences = row[3:4] if width == 8 else row[5:9]
        pairs = itertools.product((a, flip(a)), (b, flip(b)))
        for (first, second), count, share in zip(pairs, coincidences, efficiency, strict=False):
            check_range(where, "the count", count.real, 0, MAX_COUNT)
            # Files that do not record the time hold 0 there throughout.
            time = row[0].real if any(other[0] for _, other in matrix[:2] if other) else 1
            for what, factor in (("the time", time), ("intensity", brightness), ("Efficiency", share)):
                check_range(where, what, factor, 1e-9, 1e9)
            counts.append(Count(first, second, count.real, time * brightness * share))
    return gather(counts, options, notes or [])


def _bloch(ket: list[complex], where: str) -> Axis:
    size = max(max(abs(part.real), abs(part.imag)) for part in ket)
    if not size > 1e-9:
        raise ValueError(f"{where}: a ket is zero: expected its two amplitudes, on H and V.")
    h, v = (part / size for part in ket)
    overlap = 2 * h.conjugate() * v
    vector = np.array([overlap.real, overlap.imag, abs(h) ** 2 - abs(v) ** 2])
    # Rounding lets kets typed to different precision, and orthogonal pairs, be recognised.
    vector = (vector / np.linalg.norm(vector)).round(5)
    return tuple((vector / np.linalg.norm(vector)).tolist())
