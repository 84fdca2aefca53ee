"""From nested keys and values to entries, with an account of everything that the file holds.

Every format comes here as objects: a table's row is one, and so is a JSON object. Each measured number
becomes an `Entry`. Every other cell is a `Field` that qualifies the entries beside and below it. A field that
no entry takes is reported, so nothing can be dropped in silence.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from witness.lab._cells import is_number, quoted, text
from witness.lab._names import (
    CORRECTIONS,
    LABELS,
    MEASURED,
    STATISTICS,
    Columns,
    Name,
    is_label,
    letters,
    suspicious,
)

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 200_000, 1000, 5_000_000

# Roles that may name the states of a sweep, and correct their counts too.
_SWEPT_CORRECTIONS = ("time", "intensity")
_IGNORED = ("ignore", "note")
# Roles that several fields of one object may share.
_REPEATABLE = (None, "unknown", *_IGNORED, "state", "index")
_WHY = {
    "ignore": "by --columns",
    "note": "remarks, or steps towards the values",
    "index": "row numbers",
    "singles1": "accidentals need --window and times",
    "singles2": "accidentals need --window and times",
    None: "only a name",
}


@dataclasses.dataclass(eq=False, slots=True)
class Field:
    """One cell: its text, what its name says, that name as written, and its place."""

    text: str
    name: Name
    source: str
    where: str
    used: bool = False

    @property
    def option(self) -> bool:
        return self.where == "options"

    @property
    def percent(self) -> bool:
        return self.name.unit in ("%", "percent") or "%" in self.text


class Row(NamedTuple):
    """A row of a table, or an object in a list."""

    where: str
    items: Sequence[tuple[str, Any]]


Scope = dict[tuple[str | None, str | None, str | None], Field]


class Entry(NamedTuple):
    """A measured number, with the fields in its scope by role, setting and outcome."""

    number: Field
    scope: Scope
    setting: str  # As written. Two angles, or two Bloch vectors, have a semicolon between them.
    label: str  # The same without its decoration.
    outcome: str | None

    @property
    def repeat(self) -> str:
        """The entry's place in the file if its setting is two Bloch vectors, and otherwise empty.

        KwiatLab's rows of kets may repeat a setting, and their counts then add up. This tells them apart.
        """
        return self.number.where * (self.setting.count(" ") == 4)

    def take(self, role: str) -> Field | None:
        """The most specific field of this role, which then counts as used."""
        for setting in (self.label, None):
            for outcome in (self.outcome, None):
                if field := self.scope.get((role, setting, outcome)):
                    field.used = True
                    return field
        return None


class Place(NamedTuple):
    """What an object inherits: fields, a state's name, and what the keys above it say.

    `chosen` is whether `--columns` names one of those keys, and `position` counts from 1 within a list.
    """

    scope: Scope
    state: tuple[str, ...] = ()
    name: Name = Name()
    chosen: bool = False
    position: int = 0


class _Inner(NamedTuple):
    """An object, or a list of them, that lies within another.

    Attributes:
        title: Its key, where that adds to the name of a state.
        name: What the keys above it say.
        chosen: Whether `--columns` names one of those keys.
        rows: Its objects.
        listed: Whether they came in a list.
    """

    title: str
    name: Name
    chosen: bool
    rows: list[Row]
    listed: bool


def _scope(fields: list[Field]) -> Scope:
    """One object's fields that are not blank. Beside a value, counts are its shots."""
    valued = {field.name[1:3] for field in fields if field.name.role == "value"}
    scope: Scope = {}
    for field in fields:
        if field.name.role == "counts" and field.name[1:3] in valued:
            field.name = field.name._replace(role="shots")
        key = ("value" if field.name.measured else field.name.role, *field.name[1:3])
        if key[0] not in _REPEATABLE and (other := scope.setdefault(key, field)) is not field:
            remedy = "rename one" if other.source == field.source else f"pass --columns ignore={field.source}"
            raise ValueError(f"{field.where}: {quoted(other.source, field.source)} mean the same: {remedy}.")
    return {key: field for key, field in scope.items() if field.text}


def _items(item: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    # Qiskit's integer outcomes are not bit strings: 10 is ten.
    return [(hex(key) if isinstance(key, int) else text(key), value) for key, value in item.items()]


def _objects(items: list[Any]) -> list[Row]:
    """The rows of a list of objects; none for any other list."""
    objects = all(isinstance(item, Mapping) for item in items)
    return [Row(f"entry {n}", _items(item)) for n, item in enumerate(items * objects, 1)]


class Sheet:
    """The entries of a file by state, and all of its fields."""

    def __init__(self, columns: Columns, options: Mapping[str, Field]) -> None:
        self.columns = columns
        self.top = Place({(role, None, None): field for role, field in options.items()})
        self.states: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        self.fields: list[Field] = list(options.values())
        self.notes: list[str] = []
        self.omits_zeros = False  # True of dictionaries keyed by bit strings, as quantum computers return.
        self.sweep = False  # Whether the file has one state a row.
        self.simultaneous = False  # Whether the file says that two detectors on each side counted together.
        self.crosstalk: np.ndarray | None = None
        self.keys: dict[str, None] = {}  # Every name seen.
        self._seen: Counter[tuple[str, ...]] = Counter()

    def add_object(self, content: Mapping[Any, Any] | list[Any], state: tuple[str, ...] = ()) -> None:
        """Take in a dictionary, or a list of them."""
        row = Row("the top level", [("", content)] if isinstance(content, list) else _items(content))
        self.add(row, self.top._replace(state=state))

    def skip(self, what: str, why: str) -> None:
        self.notes.append(f"Not used: {what} ({why}).")

    def add(self, row: Row, place: Place) -> int:
        """Take in an object and those within it, and return how many entries they hold."""
        fields: list[Field] = []
        inner: list[_Inner] = []
        self._flatten(row, place.name, "", place.chosen, fields, inner)
        self.fields += fields
        # Where the settings are keys, a row is a whole state, so its other cells can only describe it.
        # So is an item of a list that holds its measurements further down.
        roles = {field.name.role for field in fields}
        keyed = any(field.name.setting and field.name.measured for field in fields)
        holder = bool(inner) and roles.isdisjoint(LABELS) and not any(field.name.measured for field in fields)
        wide = bool(place.position) and (holder or (keyed and "outcome" not in roles))
        labelled = not wide and not roles.isdisjoint(LABELS)
        names = [self._name(field, wide, labelled, field is fields[0]) for field in fields if field.text]
        state = place.state + tuple(filter(None, names))
        fields = [field for field in fields if field.text or not wide or any(field.name[1:3])]
        scope = place.scope | _scope(fields)
        numbers = [field for field in fields if field.name.measured]
        if wide:
            self.sweep |= keyed
            state = state if state != place.state else (*state, f"row {place.position}")
            self._seen[state] += 1
            state += (row.where,) * (self._seen[state] > 1)
        found = sum(self._enter(number, scope, state) for number in numbers)
        if wide and keyed and not found:
            raise ValueError(f"{row.where}: this row holds no values: fill it in or remove it.")

        for title, name, chosen, rows, listed in inner:
            check_size(len(rows), 1)
            start, below = len(self.fields), Place(scope, state + (title,) * bool(title), name, chosen)
            more = sum(self.add(one, below._replace(position=n * listed)) for n, one in enumerate(rows, 1))
            # Numbers under an unknown key are another state only if this object has none of its own.
            numeric = (field for field in self.fields[start:] if title and is_number(field.text))
            stray = next((field for field in numeric if field.name.role not in _IGNORED), None)
            if stray and (numbers if more else not self.columns.roles):
                raise _unknown(dataclasses.replace(stray, source=title))
            found += more
        return found

    def _name(self, field: Field, wide: bool, labelled: bool, first: bool) -> str:
        """What the field adds to its state's name, if anything. An unknown field also gets its role here."""
        role, unknown = field.name.role, not field.name.known
        if unknown and suspicious(field.source) and is_number(field.text):
            raise _unknown(field)
        # A sweep's parameter may be called p or alpha. A time or an intensity may be one, and correct it too.
        swept = role in (None, "index", *LABELS, *MEASURED, *_SWEPT_CORRECTIONS) or (role == "note" and first)
        if role == "state" or (wide and swept and not any(field.name[1:3])):
            field.used, field.name = True, field.name if role in _SWEPT_CORRECTIONS else Name("state")
            return field.text if labelled else f"{field.source}={field.text}".removeprefix("=")
        if (unknown or role == "unknown") and self.columns.roles:
            field.name = Name("ignore")
        elif unknown and labelled:
            field.name = Name("unknown")
        return ""

    def _flatten(
        self, row: Row, outer: Name, path: str, chosen: bool, fields: list[Field], inner: list[_Inner]
    ) -> None:
        """Sort items into fields and inner objects. Known keys combine, as in {"errors": {"XX": 0.1}}."""
        lists = {key: item for key, item in row.items if isinstance(item, list) and not _objects(item)}
        if any(self.columns.meaning(key).measured for key in lists):  # They are a table's columns.
            if len({len(item) for item in lists.values()}) > 1:
                raise ValueError(f"the lists {quoted(*lists)} differ in length, so they are no table.")
            if all(len(item) == 2 and self.columns.meaning(key).setting for key, item in lists.items()):
                raise ValueError(
                    f"{quoted(*lists)} could hold a value and its error, or two states: write each as "
                    '"0.9 +- 0.1", or add a list of names under "state".'
                )
            rows = [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
            inner.append(_Inner("", outer, chosen, _objects(rows), True))
            row = Row(row.where, [(key, item) for key, item in row.items if key not in lists])
        placed = row.where.startswith(("line", "entry", "row"))
        for key, item in row.items:
            self.keys[key] = None
            own, named = self.columns.meaning(key), chosen or bool(self.columns.given(key))
            nested = not isinstance(item, str) and isinstance(item, Mapping) and own.role not in _IGNORED
            if nested and own.role in (*LABELS, "state", "index"):
                own = Name()  # As in {"a": {...}, "b": {...}}, it only names what it holds.
            name = own.within(outer) if own.known else outer
            where = row.where if placed else f"key {quoted(key)}"
            if nested and (own.known or ("entry" in row.where and self._qualifies(item))):
                source = path or key * bool(own.role)
                self._flatten(Row(where, _items(item)), name, source, named, fields, inner)
            elif nested:
                inner.append(_Inner(key, outer, named, [Row(where, _items(item))], False))
            elif isinstance(item, list) and own.role not in _IGNORED and (objects := _objects(item)):
                title = key * (not own.known)
                inner.append(_Inner(title, name if name.measured else outer, named, objects, True))
            else:
                if not own.known:
                    name = Name("unknown" if outer.known or isinstance(item, list) else None, unit=own.unit)
                self.omits_zeros |= (own.outcome or "")[:1].isdigit() and not where.startswith("line")
                cell = " ".join(map(text, item)) if isinstance(item, list) else text(item)
                fields.append(field := Field(cell, name, path if path and own.known else key, where))
                if self.columns.roles and not named and self.columns.leaves_out(name):
                    # To drop a time could fake a proof, and so could subtracting accidentals twice.
                    if name.role in {*CORRECTIONS, *STATISTICS} - self.columns.named and is_number(cell):
                        raise _unknown(field, "--columns leaves out")
                    field.name = Name("ignore")

    def _qualifies(self, item: Mapping[Any, Any]) -> bool:
        """Whether --columns finds only qualifiers in this inner object, as in {"meta": {"basis": "XX"}}."""
        given = [name for key in item if (name := self.columns.given(text(key)))]
        return bool(given) and not any(name.measured for name in given)

    def _enter(self, number: Field, scope: Scope, state: tuple[str, ...]) -> bool:
        """Make the number an entry of its state, unless it is blank."""

        def cell(role: str) -> str:
            if field := scope.get((role, None, None)):
                field.used = True
            return field.text if field else ""

        first, second = cell("first"), cell("second")
        setting = number.name.setting or cell("setting") or (first and second and f"{first};{second}")
        setting = first + second if len(first + second) == 2 and is_label(first + second) else setting
        outcome = number.name.outcome or cell("outcome") or None
        if not setting:
            raise ValueError(
                f"{number.where}: {number.source} has no setting: fill it in, or pass --columns setting=NAME "
                f"with one of {quoted(*self.keys)}."
            )
        if not number.text and not outcome and (is_label(setting) or re.search(r"[;*]", setting)):
            self.skip(f"{quoted(setting)} at {number.where}", "it is blank")
            return False
        label = setting if ";" in setting else letters(setting)
        self.states[state].append(Entry(number, scope, setting, label, outcome))
        return True

    def refuse_unknown(self) -> None:
        """Refuse unknown columns, which may hold a correction or tell states apart. Constant text passes."""
        columns = defaultdict(list)
        for field in self.fields:
            if field.name.role in ("unknown", "index") and field.text:
                columns[field.source].append(field)
        for source, fields in columns.items():
            cells = [field.text for field in fields]
            plain = len(set(cells)) == 1 and not re.match(r"[-+.\[]*\d(?!\d*[-:/]\d)", cells[0])  # Or a date.
            if fields[0].name.role == "index" or not source:
                plain |= len(cells) == 1 or cells in ([str(n + k) for n in range(len(cells))] for k in (0, 1))
            if not plain:
                raise _unknown(fields[0])
            for field in fields:
                field.name = Name("index" if is_number(cells[0]) else None)

    def account(self, counted: bool) -> list[str]:
        """Sentences that say how each name was read, and why any was not. Counts admit no stray number."""
        read: dict[str, dict[str, None]] = defaultdict(dict)
        unused: dict[str, dict[str, None]] = defaultdict(dict)
        taken = {field.name.role for field in self.fields if field.used}
        partly = {field.source for field in self.fields if field.used}
        for field in self.fields:
            role = field.name.role
            if field.used:
                unit = field.name.unit and f" in {field.name.unit.replace('mhz', 'MHz').replace('hz', 'Hz')}"
                read[(role or "measurements").replace("_", " ") + unit][field.source] = None
            elif counted and not field.name.known and is_number(field.text):
                raise _unknown(field)
            elif field.text and role not in taken and (role in CORRECTIONS or field.option):
                remedy = f"pass --columns ignore={field.source}" if not field.option else "leave it out"
                raise ValueError(f"{quoted(field.source)} does not apply to data of this kind: {remedy}.")
            elif field.text:
                why = "overridden, or for no row in use" if role in taken else "not needed for such data"
                name = f"{field.source} at {field.where}" if field.source in partly else field.source
                unused[why if field.name.measured else _WHY.get(role, why)][name] = None
        roles = "; ".join(f"{role} from {quoted(*names)}" for role, names in read.items())
        left = [f"Not used: {quoted(*names)} ({why})." for why, names in unused.items()]
        return [f"Took {roles}."] * bool(roles) + left + self.notes[:100]


def _unknown(field: Field, what: str = "unknown column or key") -> ValueError:
    where = "" if field.where.startswith("key") else f"{field.where}: "
    return ValueError(
        f"{where}{what} {quoted(field.source)}, which holds {quoted(field.text)}. It may be a correction, or "
        f"tell states apart. Say what it is with --columns ROLE={field.source or repr('')}, where ROLE is "
        "such as counts, error, shots, time, efficiency, accidentals, state or ignore."
    )


def check_size(rows: int, columns: int) -> None:
    """Refuse a table past the limits."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(f"the limits are {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns, {MAX_CELLS:,} cells.")
