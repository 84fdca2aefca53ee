"""The two ways in: a file, or counts in Python."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from witness.lab import _json, _kwiat, _table
from witness.lab._assemble import MAX_STATES, assemble
from witness.lab._cells import check_range, quoted, text
from witness.lab._entries import Field, Sheet
from witness.lab._measurements import Measurements, values_of
from witness.lab._names import Columns, Name

MAX_BYTES = 20_000_000

Correction = float | str | Sequence[float | str] | None


def read_measurements(
    path: str | os.PathLike[str],
    *,
    columns: str | Mapping[str, str] | None = None,
    qubits: str | Sequence[int] | None = None,
    shots: float | None = None,
    error: float | None = None,
    exposure: float | None = None,
    bit_order: str | None = None,
    flip_r: bool = False,
    accidentals: Correction = None,
    window: float | None = None,
    efficiency: Correction = None,
    readout: Correction = None,
    flicker: float | None = None,
    conf: str | os.PathLike[str] | None = None,
) -> list[Measurements]:
    """Read a table, workbook, matrix, JSON or KwiatLab file.

    Its content decides the format, and it is never executed. Statistics and corrections apply where the file
    gives none. A correction may carry its standard error, as in "0.70±0.01".

    Args:
        path: A file of at most 20 MB.
        columns: What the file's columns or keys are, as in "setting=comment,counts=pairs".
        qubits: The pair to take from a larger register, counted from 0 as the bit order counts.
        shots: Shots per setting, for values or probabilities.
        error: The standard error of each number.
        exposure: Seconds per setting, for rates.
        bit_order: Which end of an outcome such as "01" belongs to the first letter of its setting: "left",
            "right", or "qiskit".
        flip_r: Take the label R as -Y and L as +Y, as James et al. do.
        accidentals: The background in each count, in the unit of the counts or rates.
        window: The coincidence window in nanoseconds, to compute accidentals from the singles.
        efficiency: Of the first qubit's + and - detectors, then the second's.
        readout: P(1 | 0) and P(0 | 1) for the first qubit, then for the second.
        flicker: The source's relative variation from one count to the next.
        conf: KwiatLab's conf file. By default it is the one named as `path` is, with "conf" for "data".

    Returns:
        One `Measurements` per state.
    """
    statistics = {"shots": shots, "error": error, "exposure": exposure, "flicker": flicker}
    corrections = {"accidentals": accidentals, "window": window, "efficiency": efficiency, "readout": readout}
    sheet = _sheet(columns, bit_order=bit_order, **statistics, **corrections)
    pair, content = _pair(qubits), _bytes(Path(path))
    with _named(f"{path}: "):
        if assigned := _read(content, sheet):
            _kwiat.read_matrix(_conf(Path(path), conf, sheet) | assigned, sheet)
        elif conf:
            raise ValueError("--conf goes with KwiatLab's matrix, and this file is none.")
        sheet.columns.check(sheet.keys)
        return assemble(sheet, pair, flip_r)


def _read(content: bytes, sheet: Sheet) -> dict[str, Any] | None:
    """Add a file's entries to the sheet. KwiatLab's assignments need its conf file, so they are returned."""
    pages: dict[str, list[_table.Line]] = {}
    if content.startswith(b"\x93NUMPY"):
        _add_matrices(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False), sheet)
    elif content.startswith(b"PK\x03\x04"):
        pages = _table.from_workbook(content, sheet)
    elif _json.matches(words := _decode(content)):
        pages = _from_json(_json.load(words), sheet)
    elif _kwiat.matches(words):
        return _kwiat.assignments(words)
    else:
        pages = {"": _table.from_text(words, sheet.columns)}
    for title, rows in pages.items():
        if len(pages) > 1:
            with _named(f"sheet {quoted(title)}, which --columns ignore={title} would skip: "):
                _table.read(rows, sheet, (title,))
        elif (numbers := _table.bare_numbers(rows, sheet)) is None:
            _table.read(rows, sheet)
        elif numbers.shape[1] == 4 or (len(numbers) == 8 and abs(np.trace(numbers) - 1) < 0.1):
            _add_matrices(numbers, sheet)
        else:
            return {"tomoinput": numbers}
    return None


def _conf(path: Path, conf: str | os.PathLike[str] | None, sheet: Sheet) -> dict[str, Any]:
    """KwiatLab's settings: from the file given, or the one that it saves beside its data."""
    beside = path.with_name(re.sub("(?i)data", "conf", path.name))
    if conf := conf or (beside if beside != path and beside.exists() else None):
        sheet.notes.append(f"The settings come from {conf}.")
    return _kwiat.assignments(_decode(_bytes(Path(conf)))) if conf else {}


def from_counts(
    counts: Mapping[str, Any],
    *,
    qubits: Sequence[int] | None = None,
    exposure: float | None = None,
    bit_order: str | None = None,
    flip_r: bool = False,
    accidentals: Correction = None,
    efficiency: Correction = None,
    readout: Correction = None,
    flicker: float | None = None,
) -> Measurements:
    """Measurements from counts by setting and outcome, or by photon labels.

    The options are those of `read_measurements`.

    Args:
        counts: Like {"XX": {"00": 480, "11": 470, "01": 50}, ...} or {"HH": 34749, "HV": 324, ...}.

    Example:
        >>> from_counts({"ZX": {"10": 100}}, bit_order="right").values
        {'ZX': -1.0, 'ZI': 1.0, 'IX': -1.0}
    """
    corrections = {"accidentals": accidentals, "efficiency": efficiency, "readout": readout}
    sheet = _sheet(None, exposure=exposure, bit_order=bit_order, flicker=flicker, **corrections)
    sheet.add_object(counts)
    data, *others = assemble(sheet, _pair(qubits), flip_r)
    if data.counts is None or others:
        raise ValueError("counts must hold the outcomes of one state's settings. For values, call certify.")
    return data


def _sheet(columns: str | Mapping[str, str] | None, **options: Any) -> Sheet:
    """An empty sheet, with the options as the fields that every row inherits."""
    fields = {}
    for role, given in options.items():
        if given is not None:
            cell = " ".join(map(text, given)) if np.ndim(given) else text(given)
            name = Name(role, unit="ns" * (role == "window"))
            fields[role] = Field(cell, name, "--" + role.replace("_", "-"), "options")
    if isinstance(columns, Mapping):
        columns = ",".join(f"{role}={name}" for role, name in columns.items())
    return Sheet(Columns(columns), fields)


def _pair(qubits: str | Sequence[int] | None) -> tuple[int, ...]:
    given = qubits if isinstance(qubits, str) else ",".join(map(str, () if qubits is None else qubits))
    match = re.fullmatch(r" *(\d{1,4}) *, *(\d{1,4}) *", given)
    pair = tuple(map(int, match.groups())) if match else ()
    if given and len(set(pair)) < 2:
        raise ValueError(f"qubits is {quoted(given)}, but it must be two different numbers, such as 1,3.")
    return pair


@contextlib.contextmanager
def _named(place: str) -> Iterator[None]:
    """Put the place before a refusal. Formats with a fixed layout are indexed freely, and fail here."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}the file is nested too deeply to hold measurements.") from None
    except (LookupError, TypeError, AttributeError, ArithmeticError, MemoryError) as problem:
        raise ValueError(f"{place}the file is not laid out as its format requires: {problem!r}.") from None
    except ValueError as problem:
        raise ValueError(f"{place}{str(problem).rstrip('.')}.") from None


def _bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: the file exceeds the limit of {MAX_BYTES // 10**6} MB: split it.")
    return content


def _decode(content: bytes) -> str:
    """Text in the encodings that Excel saves: by its byte-order mark, or else UTF-8, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    words = UnicodeDammit(content or b" ", user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    return re.sub(r"(?m)^```\w*", "", words)  # Code fences come with pasted text.


def _from_json(content: Any, sheet: Sheet) -> dict[str, list[_table.Line]]:
    """Add the content to the sheet, but for a list of lists, which is a table."""
    if isinstance(content, list) and all(isinstance(row, list) for row in content):
        return {"": list(_table.lines(enumerate(content, 1)))}
    if isinstance(content, dict) and "measurement_states" in content:
        _kwiat.read_json(content, sheet)
    else:
        sheet.add_object(_json.from_tomography(content, sheet) if _json.is_tomography(content) else content)
    return {}


def _add_matrices(array: np.ndarray, sheet: Sheet) -> None:
    """Add the Pauli values of a density matrix or a ket, or of a stack of matrices as a sweep."""
    if array.shape[-2:] not in ((4, 4), (4, 1), (4,), (15,)):
        raise ValueError(f"the numbers have shape {array.shape}, but a state of two qubits is a 4x4 matrix.")
    sheet.notes.append("The values are those of a density matrix in the basis 00, 01, 10, 11.")
    sheet.sweep = array.ndim == 3
    stack = array if sheet.sweep else array[None]
    check_range("the stack", "the number of matrices", len(stack), 1, MAX_STATES)
    for n, matrix in enumerate(stack, 1):
        sheet.add_object(values_of(matrix), (f"matrix {n}",))
