"""Tables: one measurement per row, one setting per row, or one state per row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from witness.lab import _cells
from witness.lab._cells import is_label, is_number, letters, quoted, role
from witness.lab._entries import MAX_STATES, Entry, Sheet, read_outcome

MAX_ROWS = 2 * MAX_STATES
MAX_COLUMNS = 1000
MAX_CELLS = 5_000_000


class Row(NamedTuple):
    where: str
    cells: list[str]


def split(text: str) -> list[Row]:
    """The non-empty rows, under the separator that makes most cells meaningful."""

    def sense(separator: str) -> int:
        cells = [cell for row in _rows(text[:20_000], separator) for cell in row.cells]
        return sum(
            is_label(cell) or bool(role(cell)) or bool(re.fullmatch(r"[-+\d.eij]*,?[-+\d.eij]+", cell[:50]))
            for cell in cells
        )

    rows = []
    for row in _rows(text, max(";\t,|=: ", key=sense)):
        rows.append(row)
        check_size(len(rows), len(row.cells))
    return rows


def check_size(rows: int, columns: int) -> None:
    """Refuse a table past the limits."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"the limits are {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells."
        )


def _rows(text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        text = re.sub(r" ?(±|\+/-) ?", "±", re.sub(r"[ \t]+", " ", text))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [_cells.clean(cell) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(f"line {reader.line_num}", cells)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}: check for an unclosed quotation mark.") from None


def has_labels(rows: list[Row]) -> bool:
    """Whether an observable or a pair of polarisations is named near the top."""
    return any(_column(cell.lstrip("# ")) for row in rows[:200] for cell in row.cells)


def read(rows: list[Row]) -> Sheet:
    """Find the header below any title, and read the rows in the layout that it shows."""
    shots = None
    for index, (where, cells) in enumerate(rows):
        names = cells[1:] if cells[0] == "#" else [cells[0].lstrip("# "), *cells[1:]]
        later = [row for row in rows[index + 1 : index + 20] if not row.cells[0].startswith("#")]
        if _is_header(names, later):
            body = [
                row
                for row in rows[index + 1 :]
                if [c.lower() for c in row.cells] != [c.lower() for c in cells]
            ]
            return read_body(Row(where, names), body, shots)
        if stated := re.fullmatch(r"#? ?shots[ :=]+(\S+)", " ".join(filter(None, cells)), re.IGNORECASE):
            shots = _cells.number(stated[1], where, set())
        elif _is_data(cells):
            if (width := len([cell for cell in cells if cell])) > 2:
                raise ValueError(
                    f"{where}: {width} columns need a header that names them, such as observable,value,error "
                    "or observable,value,shots or setting,outcome,counts."
                )
            return read_body(
                Row(where, [*[""] * (len(cells) - 2), "observable", "value"]), rows[index:], shots
            )
    return Sheet()


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    if (
        len(filled) < 2
        or filled[0].startswith("#")
        or not re.match(r"[-+.,]*(\d|nan|inf)", filled[-1].lower())
    ):
        return False
    # A mistyped first label must be reported, not skipped as a title.
    return is_label(filled[0]) or bool(
        re.fullmatch(r"[IXYZHVDARL].|.[XYZHV]|[IXYZ]{1,3}", letters(filled[0]))
    )


def _is_header(names: list[str], later: list[Row]) -> bool:
    roles = {role(name) for name in names}
    if ("label" in roles or {"first", "second"} <= roles) and roles & {"value", "count", "rate", "shots"}:
        return True
    if _is_grid(names) or len(_outcome_columns(names)) == 4:
        return True
    labels = [index for index, name in enumerate(names) if _column(name)]
    if not labels or not later or any(re.fullmatch(r"[-+.,]*\d[^a-df-z]*", name.lower()) for name in names):
        return False
    # Numbers below it tell a header from a title that mentions an observable.
    below = [row.cells[index].lower() for row in later[:2] for index in labels if index < len(row.cells)]
    return any(re.match(r"[-+.,]*(\d|nan|inf)", cell) for cell in below)


def _is_grid(names: list[str]) -> bool:
    return (
        len(names) > 2
        and not is_label(names[0])
        and all(name.upper() in [*"IXYZHVDARL"] for name in names[1:])
    )


def _outcome_columns(names: list[str]) -> dict[int, str]:
    if role(next(filter(None, names), "")) is None and "label" not in map(role, names):
        return {}
    bare = (re.sub(r"^(counts?|n|c)[ _]?", "", name.lower()) for name in names)
    return {index: name for index, name in enumerate(bare) if read_outcome(name)}


def _column(name: str) -> tuple[str, str] | None:
    """The observable and the role of a sweep's column: "XX", "XX_error" or "shots XX"."""
    if is_label(name) and role(name) is None:
        return letters(name), "value"
    if match := re.fullmatch(r"[dsΔδ]([IXYZ]{2})", name):
        return match[1], "error"
    words = re.split(r"[\W_]+", name.replace("±", " error ").strip())
    labels = [word for word in words if is_label(word) and role(word) is None]
    kind = role("".join(word for word in words if word not in labels))
    return (letters(labels[0]), kind) if len(labels) == 1 and kind in ("value", "error", "shots") else None


def read_body(header: Row, rows: list[Row], shots: float | None = None) -> Sheet:
    """Read the rows under a header. `shots` applies to the rows that give none."""
    names = header.cells
    check_size(len(rows), len(names))
    body: list[Row] = []
    for where, cells in rows:
        # "#3" numbers a row, and "#N/A" is a spreadsheet's failed formula.
        if cells[0].startswith("#") and not re.fullmatch(r"#(\d+|N/A|[A-Z/0]+[!?])", cells[0]):
            continue
        units = not body and not any(is_label(cell) or re.search(r"\d", cell) for cell in cells)
        if units or next(filter(None, cells), "").lower().rstrip(":") in ("total", "totals", "sum"):
            continue
        if any(not cell.startswith("#") for cell in cells[len(names) : len(names) + 1]):
            raise ValueError(
                f"{where}: found {len(cells)} cells, but expected {len(names)}: name each one in a header, "
                "and use semicolons between numbers that contain commas."
            )
        body.append(Row(where, (cells + [""] * len(names))[: len(names)]))
    marks = _cells.decimal_marks(cell for row in body for cell in row.cells)
    roles = {role(name) for name in names}
    by_row = "label" in roles or {"first", "second"} <= roles
    if _is_grid(names):
        sheet = Sheet([
            _entry(where, cells[0] + name, {"value": cell}, marks)
            for where, cells in body
            for name, cell in zip(names[1:], cells[1:], strict=True)
            if cell
        ])  # fmt: skip
    elif any(map(_column, names)) and not (by_row and roles & {"value", "count", "rate"}):
        sheet = _sweep(header, body, marks)
    else:
        sheet = _long(header, body, marks)
    sheet.entries = [entry._replace(shots=shots) if entry.shots is None else entry for entry in sheet.entries]
    return sheet


def _entry(where: str, label: str, cells: dict[str, str], marks: set[str], state: str | None = None) -> Entry:
    entry = Entry(where, label, 0, cells.get("outcome"), state=state)
    if not is_label(label):
        return entry  # `assemble` names the label, which is the first thing wrong.
    number, error = (
        _cells.value_and_error(cells["value"], where)
        if entry.is_value
        else (_cells.number(cells["value"], where, marks), None)
    )
    return entry._replace(
        number=number,
        error=_cells.number(cells["error"], where) if cells.get("error") else error,
        shots=_cells.number(cells["shots"], where, marks) if cells.get("shots") else None,
        time=_cells.number(cells["time"], where) if cells.get("time") and not entry.is_value else None,
    )


def _long(header: Row, body: list[Row], marks: set[str]) -> Sheet:
    names = header.cells
    outcomes = _outcome_columns(names)
    at: dict[str, int] = {}
    for index, name in enumerate(names):
        if (kind := role(name)) and at.setdefault(kind, index) != index and kind != "state":
            raise ValueError(
                f"{header.where}: {quoted(names[at[kind]])} and {quoted(name)} mean the same: keep one."
            )
    sheet = Sheet(default_bit_order="left", rates="rate" in at and not {"value", "count"} & set(at))
    if "value" in at and "count" in at and "shots" not in at:
        at["shots"] = at.pop("count")
    source = next((kind for kind in ("value", "count", "rate", "shots") if kind in at), None)
    if not ("label" in at or {"first", "second"} <= set(at)) or not (source or outcomes):
        raise ValueError(f"{header.where}: expected the columns observable and value, or setting and counts.")
    if source and not outcomes:
        at["value"] = at.pop(source)

    records = [(where, {kind: cells[index] for kind, index in at.items()}, cells) for where, cells in body]
    labels = [
        (record["label"] if "label" in at else record["first"] + record["second"]) for _, record, _ in records
    ]
    labels, states = _translate_pyquil(labels)
    if "state" in at:
        named = [record["state"] for _, record, _ in records]
        # A column that differs on every row numbers the rows; it does not tell states apart.
        if len(set(named)) < len(named) or len(set(labels)) < len(labels):
            states = _fill_down(named)
    if outcomes or "outcome" in at:
        labels = _fill_down(labels)
    for (where, record, cells), label, state in zip(records, labels, states, strict=True):
        if outcomes:
            for index, outcome in outcomes.items():
                count = {**record, "outcome": outcome, "value": cells[index]}
                sheet.entries.append(_entry(where, label, count, marks, state))
        elif record["value"] or "outcome" in at or not is_label(label):
            sheet.entries.append(_entry(where, label, record, marks, state))
        else:
            sheet.notes.append(f"{letters(label)} at {where} has no value, and is taken as not measured.")
    if len(set(states)) == 1:
        sheet.entries = [entry._replace(state=None) for entry in sheet.entries]

    values = [entry for entry in sheet.entries if entry.is_value and is_label(entry.label)]
    if values and source != "value":
        raise ValueError(
            f"{values[0].where}: counts of {letters(values[0].label)} need a column named outcome."
        )
    if values and all(entry.error is None and entry.shots is None for entry in values):
        # Dropping a column of errors for its unfamiliar name would pass noisy values off as exact.
        for index, name in enumerate(names):
            column = [cells[index] for _, cells in body if cells[index]]
            counting = column in ([str(n + start) for n in range(len(column))] for start in (0, 1))
            if index not in at.values() and not counting and all(map(is_number, column)):
                raise ValueError(
                    f"{header.where}: unknown column {quoted(name)}: name it error or shots, or remove it."
                )
    return sheet


def _fill_down(cells: list[str]) -> list[str]:
    """A merged cell is saved once, with blanks below."""
    filled: list[str] = []
    for cell in cells:
        filled.append(cell or (filled[-1] if filled else ""))
    return filled


def _translate_pyquil(labels: list[str]) -> tuple[list[str], list[str]]:
    """Two-letter labels, with the lower-numbered qubit first, and the input state of each row."""
    parsed = [_cells.pyquil(label) for label in labels]
    qubits = sorted({qubit for setting in parsed if setting for qubit in setting[1]})
    if len(qubits) > 2:
        raise ValueError(f"the settings act on {len(qubits)} qubits, but only two are supported.")
    return (
        [
            "".join(setting[1].get(qubit, "I") for qubit in qubits).ljust(2, "I") if setting else label
            for setting, label in zip(parsed, labels, strict=True)
        ],
        [setting[0] if setting else "" for setting in parsed],
    )


def _sweep(header: Row, body: list[Row], marks: set[str]) -> Sheet:
    at: dict[tuple[str, str], int] = {}
    naming = []
    for index, name in enumerate(header.cells):
        kind = role(name)
        if column := _column(name) or (
            ("", kind) if kind in ("error", "shots") and name.lower() != "n" else None
        ):
            if at.setdefault(column, index) != index:
                raise ValueError(f"{header.where}: column {quoted(name)} is a duplicate: keep one.")
        elif re.fullmatch(r"[XYZ].|.[XYZ]", letters(name)) or re.search(r"XX|XY|XZ|YX|YY|YZ|ZX|ZY|ZZ", name):
            raise ValueError(
                f"{header.where}: unknown label {quoted(name)}: expected XX, XX_error or XX_shots."
            )
        else:
            naming.append(index)
    if all(kind == "value" for _, kind in at):
        for name in filter(_cells.hints_at_statistics, header.cells):
            raise ValueError(
                f"{header.where}: unknown column {quoted(name)}: name it error or shots, or remove it."
            )
    sheet = Sheet()
    seen: Counter[str] = Counter()
    for where, cells in body:
        parts = [f"{header.cells[i]}={cells[i]}".removeprefix("=") for i in naming if cells[i]]
        name = ", ".join(parts) or f"row {len(seen) + 1}"
        seen[name] += 1
        if seen[name] > 1:
            seen[name := f"{name} ({where})"] += 1
        before = len(sheet.entries)
        for (label, kind), index in at.items():
            if kind == "value" and cells[index]:
                record = {
                    k: cells[i]
                    for own in ("", label)
                    for (one, k), i in at.items()
                    if one == own and cells[i]
                }
                sheet.entries.append(_entry(where, label, record, marks, name))
        if len(sheet.entries) == before:
            raise ValueError(f"{where}: this row holds no values: fill it in or remove it.")
    return sheet
