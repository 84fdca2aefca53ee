"""Tables, as text or in a workbook: where the header is, and what the rows around it are."""

import contextlib
import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from witness.lab._cells import complex_array, is_number, number, quoted, text
from witness.lab._entries import Field, Row, Scope, Sheet, check_size
from witness.lab._names import PHOTONS, Columns, Name, is_label, meaning, suspicious

MAX_UNPACKED = 200_000_000

# The roles that a line above the header may state for every row, as in "shots: 1000".
_STATED = ("shots", "error", "time", "accidentals", "efficiency", "readout", "window", "flicker", "bit_order")
# A mistyped first label is to be reported, not skipped as a title.
_NEAR_LABEL = re.compile(rf"(?i)[<⟨]?([IXYZ{PHOTONS}]\W?[^\W\d]|[IXYZ]{{3,}})[>⟩]?")


class Line(NamedTuple):
    where: str
    cells: list[str]


class _Header(NamedTuple):
    """The columns' names, how many rows of title there are, and the first row of the body."""

    names: list[str]
    titles: int
    body: int


def lines(rows: Iterable[tuple[int, Iterable[object]]]) -> Iterator[Line]:
    """The numbered rows that hold anything, as text, without their empty cells on the right."""
    for count, (place, row) in enumerate(rows, 1):
        cells = [text(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        check_size(count, len(cells))
        if cells:
            yield Line(f"line {place}", cells)


def _split(content: str, separator: str) -> Iterator[Line]:
    if separator == " ":
        content = re.sub(r"(?m) ?(±|\+/-) ?", "±", re.sub(r"[ \t]+", " ", content))
        content = re.sub(r"(?<=[\d.]) ?([-+]) ?([\d.]+(e[-+]\d+)?) ?([ij])\b", r"\1\2\4", content)  # 1 + 2i
    reader = csv.reader(io.StringIO(content, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        yield from lines((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}: check for an unclosed quotation mark.") from None


def from_text(content: str, columns: Columns) -> list[Line]:
    """The rows under the first separator that shows a header, or else the one that shows most cells."""
    samples = {mark: list(itertools.islice(_split(content[:100_000], mark), 200)) for mark in "\t;,|=: "}
    headed = (mark for mark in samples if (top := _header(samples[mark], columns)) and len(top.names) > 1)
    widest = max("\t;, ", key=lambda mark: min((len(row.cells) for row in samples[mark][-3:]), default=0))
    return list(_split(content, next(headed, widest)))


def from_workbook(content: bytes, sheet: Sheet) -> dict[str, list[Line]]:
    """The rows of each sheet that has numbers. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_UNPACKED:
            raise ValueError(f"the workbook unpacks to more than {MAX_UNPACKED // 10**6} MB: split it.")
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for page in book.worksheets:
                page.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
            pages = {page.title: list(lines(enumerate(page.values, 1))) for page in book.worksheets}
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise ValueError(f"this is not an .xlsx workbook: {error}.") from None
    for title, rows in list(pages.items()):
        numeric = any(is_number(cell) for row in rows for cell in row.cells)
        if (not numeric or sheet.columns.given(title) == Name("ignore")) and pages.pop(title):
            sheet.skip(f"sheet {quoted(title)}", "by --columns" if numeric else "it holds no numbers")
    return pages


def _header(rows: list[Line], columns: Columns) -> _Header | None:
    for index, (_, cells) in enumerate(rows[:200]):
        below = [row.cells for row in rows[index + 1 : index + 20] if not row.cells[0].startswith("# ")][:3]
        # A "#" before the names starts a comment, unless the rows have a cell for it.
        numbered = cells[0] == "#" and (len(cells) == 1 or any(len(row) == len(cells) for row in below[:1]))
        names = cells if numbered else [cells[0].lstrip("# "), *cells[1:]][cells[0] == "#" :]
        if columns.roles and all(map(str.isdigit, columns.roles)):
            if any(map(is_number, cells)) and len(cells) >= max(map(int, columns.roles)):
                return _Header([str(n + 1) for n in range(len(cells))], index, index)
        elif _is_pair([cell for cell in cells if cell]):
            # Two words above two columns are their names, even if they are unknown.
            above = rows[index - 1].cells if index else []
            if len(above) == len(cells) and all(above[-2:]) and not any(map(is_number, above)):
                return _Header(above, index - 1, index)
            return _Header([""] * (len(cells) - 2) + ["setting", "value"], index, index)
        elif _is_grid(names) or _are_names(names, below, columns):
            return _Header(names, index, index + 1)
    return None


def _is_pair(cells: list[str]) -> bool:
    """Whether the row is a label and a number, and so needs no header."""
    labelled = len(cells) == 2 and _NEAR_LABEL.fullmatch(cells[0]) and not meaning(cells[0]).role
    return bool(labelled) and is_number(cells[1])


def _is_grid(names: list[str]) -> bool:
    """Whether the columns are the second qubit's letters, so that each row starts with the first's."""
    return len(names) > 2 and not is_label(names[0]) and {*map(str.upper, names[1:])} <= {*"IXYZ", *PHOTONS}


def _are_names(names: list[str], below: list[list[str]], columns: Columns) -> bool:
    meanings = [columns.meaning(name) for name in names]
    roles = {name.role for name in meanings}
    if ("setting" in roles or {"first", "second"} <= roles) and any(name.measured for name in meanings):
        return True
    # Numbers below it tell a header from a title that mentions an observable.
    under = [cell for row in below for name, cell in zip(meanings, row, strict=False) if name.setting]
    return not any(map(is_number, names)) and any(map(is_number, under))


def bare_numbers(rows: list[Line], sheet: Sheet) -> np.ndarray | None:
    """The table as a complex matrix, if below any title it is only 4, 8 or 13 columns of numbers."""
    cells = [[one for cell in row.cells if (one := cell.strip("[], "))] for row in rows]
    numeric = (k for k, row in enumerate(cells) if len(row) > 3 and re.match(r"[-+.(]*\d[^a-dk-z]*$", row[0]))
    start = None if _header(rows, sheet.columns) else next(numeric, None)
    if start is None or len(cells[start]) not in (4, 8, 13):
        return None
    for title in rows[:start]:
        _title(title, sheet, sheet.top.scope)
    return complex_array([row for row in cells[start:] if row and row[0][0] != "#"], "a table with no header")


def read(rows: list[Line], sheet: Sheet, state: tuple[str, ...] = ()) -> None:
    """Add a table to the sheet, with what the lines above its header state."""
    if not (header := _header(rows, sheet.columns)):
        widest = max(rows[:20], key=lambda row: len(row.cells), default=None)
        if widest:
            sheet.columns.check(widest.cells)
        seen = f"At {widest.where} the reader saw {quoted(*widest.cells)}. " if widest else ""
        raise ValueError(
            f"no measurements found. {seen}It needs a header such as observable,value,error or "
            "setting,counts. Name other columns, by name or number, with --columns "
            "setting=NAME,counts=NAME,error=NAME,time=NAME."
        )
    place, names = sheet.top._replace(state=state, scope=dict(sheet.top.scope)), header.names
    for title in rows[: header.titles]:
        _title(title, sheet, place.scope)
    repeated = [str(row.cells).lower() for row in rows[header.titles : header.body]]
    body = [row for row in rows[header.body :] if str(row.cells).lower() not in repeated]
    if body and not any(is_label(cell) or re.search(r"\d|^#", cell) for cell in body[0].cells):
        units = [cell.strip("()[]-") for cell in body.pop(0).cells]
        pairs = itertools.zip_longest(names, units, fillvalue="")
        names = [f"{n} ({unit})" if unit.lower() not in ("", meaning(n).unit) else n for n, unit in pairs]
    meanings = [sheet.columns.meaning(name) for name in names]
    sweep, roles = any(name.setting for name in meanings), [name.role for name in meanings]
    # A merged cell is saved once, with blanks below.
    merged = [not sweep and (role == "state" or (role == "setting" and "outcome" in roles)) for role in roles]
    row, grid = [""] * len(names), _is_grid(names)
    for position, line in enumerate(_data(body, len(names), sweep and not meanings[0].setting, sheet), 1):
        row = [new or old * keep for new, old, keep in zip(line.cells, row, merged, strict=True)]
        items = list(zip(names, row, strict=True))
        if not grid:
            sheet.add(Row(line.where, items), place._replace(position=position))
        elif is_label(row[0] + names[1]):
            sheet.add(Row(line.where, [(row[0] + second, cell) for second, cell in items[1:]]), place)
        else:
            raise ValueError(f"{line.where}: unknown label {quoted(row[0] + names[1])}.")


def _data(body: list[Line], width: int, named: bool, sheet: Sheet) -> Iterator[Line]:
    """The rows that are neither comments nor totals, at full width. If `named`, each starts with any name."""
    for index, (where, cells) in enumerate(body):
        if len(cells) > width and cells[width].startswith("#"):
            sheet.skip(f"the end of {where}", "a comment")
            cells = cells[:width]
        total = next(filter(None, cells), "").lower().rstrip(":") in ("total", "totals", "sum")
        # "#3" numbers a row, and "#N/A" is a spreadsheet's failed formula.
        if re.match(r"#(?!(\d+|N/A|[A-Z/0]+[!?])$)", cells[0]) and not (named and len(cells) == width):
            _title(Line(where, cells), sheet, None)
        elif total and (not named or _sums(cells, body[:index])):
            sheet.skip(where, "a total")
        elif len(cells) > width:
            raise ValueError(
                f"{where}: found {len(cells)} cells, {quoted(*cells)}, but expected {width}: name each one "
                "in a header, and use semicolons between numbers that contain commas."
            )
        else:
            yield Line(where, cells + [""] * (width - len(cells)))


def _sums(cells: list[str], earlier: list[Line]) -> bool:
    """Whether every number in the row is the sum of those above it."""
    with contextlib.suppress(ValueError, IndexError):
        filled = [k for k in range(1, len(cells)) if cells[k]]
        sums = {k: sum(number(row.cells[k] or "0", "") for row in earlier) for k in filled}
        return len(earlier) > 1 and all(abs(total - number(cells[k], "")) < 1e-9 for k, total in sums.items())
    return False


def _title(line: Line, sheet: Sheet, scope: Scope | None) -> None:
    """Read a line above the header, or a comment below it, for which `scope` is None.

    Above the header, "shots: 20" or "20 shots per setting" holds for every row. Other prose is only a title,
    unless it seems to say how the numbers are to be read.
    """
    words = " ".join(filter(None, line.cells)).lstrip("# ")[:500]
    turned = re.sub(r"(?i)^(\d[\d.,e ]*) (shots)( (per|each|a)\b\D*)?$", r"\2: \1", words)
    stated = re.fullmatch(r"([^\d:=]+?)[\s:=]+([\d.][^:]*?|left|right|qiskit) ?([mnpμ]?s|k?Hz)?", turned)
    name = sheet.columns.meaning(stated[1]) if stated else Name()
    hinted = re.search(r"(?i)\b(k?hz|k?cps|per second|subtracted)\b", words) or (
        suspicious(words.lower()) and re.search(r"\d", words)
    )
    divides = scope is None and meaning(re.split(r"[\s:=]", words)[0]).role == "state"
    if stated and scope is not None and name.role in _STATED and stated[1] != "T":  # That is a temperature.
        name = name.within(Name(unit=(stated[3] or "").lower()))
        scope[name[:3]] = Field(stated[2], name, stated[1], line.where)
        sheet.fields.append(scope[name[:3]])
        sheet.keys[stated[1]] = None
    elif (hinted or divides) and not sheet.columns.roles:
        raise ValueError(
            f"{line.where}: {quoted(words)} may say how to read the numbers. Give it as a column, or above "
            "the header as in shots: 1000, or pass --columns ignore=title."
        )
    else:
        sheet.skip(f"{line.where}, {quoted(words)}", "a title or comment")
