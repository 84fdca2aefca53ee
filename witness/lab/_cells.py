"""Numbers as people write them."""

import ast
import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?", re.IGNORECASE)
_NUMBER_LIKE = re.compile(
    r"[-+]?(nan|inf\w*|[.,]?\d[\d.,' ]*(e[-+]?\d+)?(\s*(±|\+/?-|\().*|\s*[^\W\d]{1,3}|\s*%)?)"
)
_PLAIN = re.compile(r"-?\d{1,15}(\.\d+)?")
_UNSEEN = str.maketrans("\u2212\u2013", "--", "\ufeff\u200b")


class Uncertain(NamedTuple):
    """A number, and the standard error that was written with it, or 0."""

    value: float
    error: float


def text(cell: object) -> str:
    """Any cell as text, without what a word processor or spreadsheet adds unseen."""
    if isinstance(cell, float):  # The added zero shows that 1.234 is no grouped thousand.
        return f"{cell:.0f}" if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", str(cell))
    cell = unicodedata.normalize("NFKC", "" if cell is None else str(cell))
    return cell.translate(_UNSEEN).strip().strip("'").strip()


def quoted(*cells: str) -> str:
    """Cells for a message."""
    shown = [repr(cell[:60] + "..." * (len(cell) > 60)) for cell in cells[:60]]
    return ", ".join(shown + ["..."] * (len(cells) > 60))


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with or without an error or a unit, and not a word or a date."""
    return bool(_NUMBER_LIKE.fullmatch(cell.lower()))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells use in a way that only a decimal mark can be."""
    plain = [cell for cell in cells if _DECIMAL.fullmatch(cell) and not _GROUPED.fullmatch(cell)]
    return {mark for cell in plain for mark in ".," if mark in cell}


def number(cell: str, where: str, marks: set[str] | None = None) -> float:
    """Parse a number. Counts pass the file's `decimal_marks`, as theirs may group thousands instead."""
    digits = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))|(?<=^[+-]) | (?=%$)", "", cell.strip())
    if marks is not None and (grouped := _GROUPED.match(digits)):
        mark, tail = grouped[1], digits[grouped.end() :]
        fraction_follows = tail[:1] in {".", ","} - {mark}
        if digits.count(mark) > 1 or fraction_follows or (not tail and marks and mark not in marks):
            digits = grouped[0].replace(mark, "") + tail
        elif not tail and marks != {mark}:
            raise ValueError(
                f"{where}: {quoted(cell)} could be {digits.replace(mark, '')} or a decimal fraction: "
                "write counts with no thousands separator, or fractions with a fourth decimal."
            )
    bare = digits.removesuffix("%")
    if not _DECIMAL.fullmatch(bare) or not math.isfinite(value := float(bare.replace(",", "."))):
        raise ValueError(f"{where}: expected a finite number, but found {quoted(cell)}.")
    return value if bare == digits else value / 100


def uncertain(cell: str, where: str, marks: set[str] | None = None) -> Uncertain:
    """Parse "0.91", "0.91 ± 0.02" or "0.91(2)"."""
    if _PLAIN.fullmatch(cell) and (marks is None or "." not in cell):  # Most cells, and so worth a short cut.
        return Uncertain(float(cell), 0.0)
    if len(parts := re.split(r"±|\+/-|(?<=[\d ])\+-", cell)) == 2:
        error = check_range(where, "the error", number(parts[1], where, marks), 0, 1e15)
        percent = "%" * ("%" in parts[1] and "%" not in parts[0])
        return Uncertain(number(parts[0] + percent, where, marks), error)
    if match := re.fullmatch(r"([+-]?\d*(?:[.,](\d+))?)\((\d{1,9})\)", cell):
        return Uncertain(number(match[1], where), int(match[3]) * 10.0 ** -len(match[2] or ""))
    return Uncertain(number(cell, where, marks), 0.0)


def last_place(cell: str) -> float:
    """One unit in the last place of scientific notation, such as 1e5 for "4.5E+06"; 0 for other notations."""
    match = re.fullmatch(r"(?i)[+-]?\d*[.,]?(\d*)e([+-]?\d+)", cell)
    return 10.0 ** min(int(match[2]) - len(match[1]), 15) if match else 0.0


def complex_array(item: Any, what: str) -> np.ndarray:
    """Numbers from nested lists, or from their parsed Python literal. MATLAB's i is j."""
    with contextlib.suppress(ValueError, TypeError):
        cells = np.array(ast.literal_eval(item) if isinstance(item, ast.expr) else item, object)
        spelling = str.maketrans("i,", "j.", " *")
        numbers = [complex(text(cell).lower().translate(spelling)) for cell in cells.flat]
        if np.isfinite(numbers).all():
            return np.reshape(numbers, cells.shape)
    raise ValueError(f"{what} must be plain, finite numbers in rows of one length; it is never executed.")


def check_range(where: str, what: str, number: float, least: float, most: float) -> float:
    """Refuse a number outside its range, naming its place."""
    if not least <= number <= most:
        fault = "cannot be negative" if number < 0 <= least else f"must lie between {least:g} and {most:g}"
        raise ValueError(f"{where}: {what} is {number:g}, but it {fault}.")
    return number
