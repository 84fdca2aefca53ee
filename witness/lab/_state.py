"""The entries of one state, read a role at a time, in plain units."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from witness.lab._cells import check_range, quoted, uncertain
from witness.lab._entries import Entry, Field, Sheet
from witness.lab._measurements import MAX_COUNT
from witness.lab._names import Name
from witness.lab._settings import Reader, Setting, bit_order

_RANGES = {
    "shots": (1, MAX_COUNT),
    "efficiency": (1e-9, 100),
    "readout": (0, 0.49),
    "flicker": (0, 1),
    **dict.fromkeys(("time", "exposure", "intensity"), (1e-9, 1e9)),
}
_WHOLE = ("shots", "accidentals", "singles1", "singles2")  # They may group thousands.
# The corrections that may be written with a standard error, as in 0.70+-0.01.
_UNCERTAIN = ("time", "efficiency", "intensity", "readout", "accidentals")


class State:
    """The entries of one state, each with its setting, and the notes and assumptions of their reading."""

    def __init__(
        self, entries: list[Entry], sheet: Sheet, marks: set[str], qubits: tuple[int, ...], flip_r: bool
    ) -> None:
        self.sheet, self.marks = sheet, marks
        self.entries, self._fields = entries, dict[str, list[Field]]()
        self._roles = {key[0] for scope in {id(e.scope): e.scope for e in entries}.values() for key in scope}
        option = sheet.top.scope.get(("bit_order", None, None))
        fields = [option, *self._take("bit_order")]
        orders = list(dict.fromkeys(bit_order(field.text) for field in fields if field))
        # A file's "qiskit" leaves the order of its labels open, and the option may settle that.
        if orders[1:] not in ([], ["qiskit"] * bool(option)):
            raise ValueError(f"the bit order is given as both {orders[0]} and {orders[1]}.")
        if option:
            option.used = True
        self.reader = Reader(entries, qubits, orders[0] if orders else None, flip_r)
        self.note = self.reader.note
        self.assumptions: list[str] = []
        self.entries = []
        self.settings: list[Setting] = []
        seen: dict[object, Entry] = {}
        for entry in entries:
            label, where = entry.label, entry.number.where
            first = seen.setdefault((label, entry.outcome, entry.repeat), entry)
            if first is entry and (setting := self.reader.setting(entry)):
                self.entries.append(entry)
                self.settings.append(setting)
            elif first is entry:
                self.note(f"Not used: {label} (it acts on other qubits too).")
            elif _cells(first) == _cells(entry):
                self.note(f"Not used: {where} (it repeats {first.number.where}).")
            else:
                raise ValueError(
                    f"{where}: {label} conflicts with its duplicate at {first.number.where}: keep one, or "
                    "tell the states apart with --columns state=NAME."
                )
        if not self.entries:
            raise ValueError(f"nothing was measured on the qubits {qubits} alone.")

    def keep(self, entries: list[Entry]) -> None:
        """Go on with these entries alone."""
        self.entries, self._fields = entries, {}

    def numbers(self, fields: Sequence[Field], whole: bool = False) -> np.ndarray:
        """(2, n) the numbers of these fields, in plain units, and the errors written with them."""
        parsed = {field: self._number(field, whole) for field in dict.fromkeys(fields)}  # Rows share fields.
        return np.array([parsed[field] for field in fields]).T

    def _number(self, field: Field, whole: bool) -> tuple[float, float]:
        field.used, role, measured, where = True, field.name.role or "", field.name.measured, field.where
        marks = {"."} if field.option else self.marks
        if role == "shots":  # They are whole, so the file's decimal mark does not explain 4.000.
            marks = marks - set(field.text)
        if not (measured or field.option):
            where += f", {quoted(field.source)} (--columns ignore={field.source} skips it)"
        value, error = uncertain(field.text, where, marks if whole or role in _WHOLE else None)
        if error and not (measured or role in _UNCERTAIN):
            raise ValueError(f"{field.where}: {quoted(field.source)} cannot have an error of its own.")
        check_range(where, "the error", error, 0, MAX_COUNT if measured or role in _WHOLE else abs(value) + 1)
        unit = 1 if "%" in field.text else field.name.scale(field.source)
        least, most = (-MAX_COUNT, MAX_COUNT) if measured else _RANGES.get(role, (0, MAX_COUNT))
        return check_range(where, field.source, value * unit, least, most), error * unit

    def _take(self, role: str) -> list[Field | None]:
        return [entry.take(role) for entry in self.entries] if role in self._roles else []

    def fields(self, role: str) -> list[Field]:
        """The field of this role for every entry, or for none."""
        if role not in self._fields:
            found = self._take(role)
            for k, (number, _, setting, *_) in enumerate(self.entries * any(found)):
                if not found[k] and role == "error" and re.search(r"[±(]|\d ?\+", number.text):
                    found[k] = Field("0", number.name._replace(role=role), role, "")  # It has its own.
                elif not found[k]:
                    raise ValueError(f"{number.where}: {setting} has no {role}, but others do: fill it in.")
            self._fields[role] = [field for field in found if field]
        return self._fields[role]

    def column(self, role: str, default: float = 0.0) -> np.ndarray:
        """(2, n) each entry's number of this role, and its error from the same cell or its own column."""
        if not (fields := self.fields(role)):
            return np.array([[default], [0.0]]).repeat(len(self.entries), 1)
        result = self.numbers(fields)
        if errors := self.fields(f"{role}_error"):
            unit = Name(unit=fields[0].name.unit)
            result[1] += self.numbers([dataclasses.replace(f, name=f.name.within(unit)) for f in errors])[0]
        return result

    def four(self, role: str) -> np.ndarray:
        """(2, 2, 2) values and errors, by qubit and outcome, from one cell of four numbers; or zeros."""
        if not (fields := self.fields(role)):
            return np.zeros((2, 2, 2))
        field = fields[0]
        parts = re.split(r"[,;\s]+", re.sub(r" ?(±|\+/?-) ?", "±", field.text))
        if len(parts) != 4 or len({one.text for one in fields}) > 1:
            raise ValueError(
                f"{field.where}: {field.source} is {quoted(field.text)}, but it needs four numbers for "
                "the whole state: for + and - (or 0 and 1) of the first qubit, then of the second."
            )
        self.note(f"Corrected for the {role} {', '.join(parts)}.")
        return self.numbers([dataclasses.replace(field, text=part) for part in parts]).reshape(2, 2, 2)

    def in_measured_unit(self, role: str, shares: bool) -> tuple[np.ndarray, bool]:
        """A column in the unit of the measured numbers, such as their errors; and whether it is a rate.

        It may be in percent only if the measured numbers are `shares`. Beside counts, a percentage would be
        a relative error, and is refused.
        """
        main, own = self.entries[0].number, next(iter(self.fields(role)), None)
        if own and not shares and own.percent:
            raise ValueError(f"{quoted(own.source)} is in percent: use the unit of {quoted(main.source)}.")
        if own and not (own.name.unit or own.percent) and main.name.scale(main.source) != 1:
            if not own.option:
                remedy = f"needs one, as in --columns '{role}({main.name.unit})={own.source}'"
                raise ValueError(f"{quoted(main.source)} has a unit, so {quoted(own.source)} {remedy}.")
            own.name = own.name._replace(unit=main.name.unit)
        return self.column(role), (own if own and own.name.unit else main).name.per_second


def _cells(entry: Entry) -> list[object]:
    """What two rows must share to be one row pasted twice."""
    others = {key: field.text for key, field in entry.scope.items() if key[0] not in ("setting", "value")}
    return [entry.number.text, others]
