"""The two ways in: a file, or counts in Python."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from witness.lab import _json, _kwiat, _rows, _table
from witness.lab._entries import Options, assemble
from witness.lab._measurements import Measurements

MAX_BYTES = 20_000_000


def read_measurements(
    path: str | os.PathLike[str],
    *,
    shots: float | None = None,
    error: float | None = None,
    exposure: float | None = None,
    bit_order: str | None = None,
    flip_r: bool = False,
) -> list[Measurements]:
    """Read a table, JSON, KwiatLab or pyQuil file. Its content decides the format, and it is never executed.

    Args:
        path: A UTF-8 text file of at most 20 MB.
        shots: Shots per observable, for Pauli values that the file gives none for.
        error: The standard error of each value, likewise.
        exposure: Seconds per setting, when the file holds rates instead of counts.
        bit_order: Which end of an outcome such as "01" belongs to the first letter of its setting:
            "left", or "right" as in Qiskit.
        flip_r: Take the label R as -Y and L as +Y, as James et al. do.

    Returns:
        One `Measurements` per state.
    """
    options = Options(shots, error, exposure, bit_order, flip_r)
    with Path(path).open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"the file exceeds the limit of {MAX_BYTES // 10**6} MB: split it.")
        text = re.sub(r"(?m)^```\w*", "", content.decode("utf-8-sig"))  # Code fences come with pasted text.
        if _json.matches(text):
            return assemble(_json.read(text), options)
        if _kwiat.matches(text):
            return [_kwiat.read_script(text, options)]
        rows = _rows.split(text)
        if matrix := _kwiat.matrix_in(rows):
            return [_kwiat.read_matrix(matrix, options)]
        return assemble(_table.read(rows), options)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text: save it as CSV UTF-8.") from None
    except ValueError as problem:
        raise ValueError(f"{path}: {problem}") from None


def from_counts(
    counts: Mapping[str, Any],
    *,
    exposure: float | None = None,
    bit_order: str | None = None,
    flip_r: bool = False,
) -> Measurements:
    """Measurements from counts by setting and outcome, or by photon labels.

    Args:
        counts: Like {"XX": {"00": 480, "11": 470, "01": 50}, ...} or {"HH": 34749, "HV": 324, ...}.
        exposure: As for `read_measurements`.
        bit_order: Likewise. Without it only the correlators are used, as they do not depend on it.
        flip_r: Likewise.

    Example:
        >>> from_counts({"ZX": {"10": 100}}, bit_order="right").values
        {'ZX': -1.0, 'ZI': 1.0, 'IX': -1.0}
    """
    sheet = _json.from_object(counts)
    if any(entry.is_value for entry in sheet.entries):
        raise ValueError(
            "counts gives one number for a Pauli setting: give its outcomes, or call certify on values."
        )
    return assemble(sheet, Options(None, None, exposure, bit_order, flip_r))[0]
