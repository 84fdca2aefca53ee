"""Labelled numbers from any file, checked and gathered into `Measurements`."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from witness.lab._cells import PHOTONS, is_label, letters, quoted
from witness.lab._counts import AXES, Count, flip, reduce_counts
from witness.lab._measurements import MAX_COUNT, MAX_VALUE, Measurements, from_values

MAX_STATES = 100_000

_BIT_ORDERS = {"left": "left", "big": "left", "right": "right", "little": "right", "qiskit": "right"}
_POLARISATIONS = {
    label: axis
    for pair, name in (("HV", "Z"), ("DA", "X"), ("RL", "Y"))
    for label, axis in zip(pair, (AXES[name], flip(AXES[name])), strict=True)
}


class Entry(NamedTuple):
    """One number of a file: a Pauli value, the count of an outcome, or a photon count."""

    where: str
    label: str
    number: float
    outcome: str | None = None
    error: float | None = None
    shots: float | None = None
    time: float | None = None
    state: str | None = None

    @property
    def is_value(self) -> bool:
        return self.outcome is None and not set(letters(self.label)) <= set(PHOTONS)


@dataclasses.dataclass
class Sheet:
    """The entries of a file, and what it says about all of them."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    bit_order: str | None = None
    default_bit_order: str | None = None
    rates: bool = False


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user says about a file; see `read_measurements`."""

    shots: float | None
    error: float | None
    exposure: float | None
    bit_order: str | None
    flip_r: bool

    def __post_init__(self) -> None:
        for name, least, most in (("shots", 1, MAX_COUNT), ("error", 0, MAX_VALUE), ("exposure", 1e-9, 1e9)):
            if getattr(self, name) is not None:
                check_range("options", name, getattr(self, name), least, most)
        _side(self.bit_order)


def check_range(where: str, what: str, number: float, least: float, most: float) -> None:
    """Refuse a number outside its range, naming its place."""
    if not least <= number <= most:
        fault = "cannot be negative" if number < 0 <= least else f"must lie between {least:g} and {most:g}"
        raise ValueError(f"{where}: {what} is {number:g}, but it {fault}.")


def _side(bit_order: str | None) -> str | None:
    if bit_order is None:
        return None
    if not (side := _BIT_ORDERS.get(bit_order.lower().removesuffix("endian").rstrip("-_ "))):
        raise ValueError(f"the bit order is {quoted(bit_order)}, but it must be left, or right as in Qiskit.")
    return side


def assemble(sheet: Sheet, options: Options) -> list[Measurements]:
    """One `Measurements` for each state of the sheet."""
    states: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in sheet.entries:
        if not is_label(entry.label):
            raise ValueError(
                f"{entry.where}: unknown label {quoted(entry.label)}: expected two letters of I X Y Z, "
                "such as XX, or two of H V D A R L."
            )
        states[entry.state].append(entry._replace(label=letters(entry.label)))
    if not states:
        raise ValueError(
            "no measurements found: expected rows such as XX,0.9 under the header observable,value."
        )
    if len(states) > MAX_STATES:
        raise ValueError(f"{len(states):,} states exceed the limit of {MAX_STATES:,}: split the file.")
    results = []
    for name, entries in states.items():
        kinds = [entry.is_value for entry in entries]
        if len(set(kinds)) > 1:
            odd = entries[kinds.index(not kinds[0])]
            raise ValueError(
                f"{odd.where}: {odd.label} mixes Pauli values with counts: give one kind per state."
            )
        data = _values(entries, options) if kinds[0] else _counts(entries, sheet, options)
        results.append(dataclasses.replace(data, name=name, notes=(*sheet.notes, *data.notes)))
    exact = [data.exact for data in results]
    if any(exact) and not all(exact):
        entry = list(states.values())[exact.index(True)][0]
        if entry.error is None and options.error is None:
            raise ValueError(f"{entry.where}: this state has no shots or error, but others do: fill them in.")
    return results


def _distinct(entries: Sequence[Entry]) -> list[Entry]:
    """A row pasted twice counts once."""
    seen: dict[tuple[str, str | None], Entry] = {}
    for entry in entries:
        first = seen.setdefault((entry.label, entry.outcome), entry)
        if first[1:] != entry[1:]:
            raise ValueError(
                f"{entry.where}: {entry.label} conflicts with its duplicate at {first.where}: keep one, "
                "or tell the states apart in a column named state."
            )
    return list(seen.values())


def _values(entries: list[Entry], options: Options) -> Measurements:
    if options.exposure is not None:
        raise ValueError(
            "an exposure applies to count rates, but these are Pauli values: give shots or an error."
        )
    for entry in entries:
        if entry.label == "II" and abs(entry.number - 1) > 1e-3:
            raise ValueError(
                f"{entry.where}: II is {entry.number:g}, but it must be 1: normalise the values."
            )
    if not (measured := [entry for entry in _distinct(entries) if entry.label != "II"]):
        raise ValueError(f"{entries[0].where}: II alone says nothing: add other observables.")
    statistics = []
    for what, least, most in (("shots", 1, MAX_COUNT), ("error", 0, MAX_VALUE)):
        given = {}
        for entry in measured:
            check_range(entry.where, entry.label, entry.number, -MAX_VALUE, MAX_VALUE)
            own = getattr(entry, what)
            if (number := getattr(options, what) if own is None else own) is not None:
                check_range(entry.where, what, number, least, most)
                given[entry.label] = number
        if given and (bare := [entry for entry in measured if entry.label not in given]):
            raise ValueError(f"{bare[0].where}: {bare[0].label} has no {what}, but others do: fill it in.")
        statistics.append(given or None)
    return from_values({entry.label: entry.number for entry in measured}, *statistics)


def _outcomes(entry: Entry, side: str | None) -> Entry:
    """The entry with its outcome as two signs, in the order of the setting's letters."""
    if not set(entry.label) <= set("XYZ"):
        raise ValueError(f"{entry.where}: outcomes need a setting of two of X Y Z, but found {entry.label}.")
    if not (outcome := read_outcome(entry.outcome or "")):
        raise ValueError(
            f"{entry.where}: unknown outcome {quoted(entry.outcome or '')}: expected two bits or two signs."
        )
    if outcome.isdigit() and side == "right":
        outcome = outcome[::-1]
    return entry._replace(outcome=outcome.translate(str.maketrans("01", "+-")))


def read_outcome(cell: str) -> str | None:
    """Two bits or two signs, or None. A spreadsheet turns 01 into 1, and Qiskit's raw results say 0x1."""
    text = cell.lower().replace("+1", "+").replace("-1", "-").translate(str.maketrans("pm", "+-", " _,()|<>"))
    if text in ("0x0", "0x1", "0x2", "0x3", "0", "1"):
        return f"{int(text, 16):02b}"
    return text if text in ("00", "01", "10", "11", "++", "+-", "-+", "--") else None


def _counts(entries: list[Entry], sheet: Sheet, options: Options) -> Measurements:
    stated = {_side(order) for order in (options.bit_order, sheet.bit_order) if order is not None}
    if len(stated) > 1:
        raise ValueError(
            f"the file's bit order is {sheet.bit_order}, but the option says {options.bit_order}."
        )
    side = next(iter(stated), sheet.default_bit_order)
    bits = any((read_outcome(entry.outcome or "") or "").isdigit() for entry in entries)
    entries = _distinct([entry if entry.outcome is None else _outcomes(entry, side) for entry in entries])
    timed = any(entry.time is not None for entry in entries)
    counts, notes = [], []
    absent = {
        (entry.label, signs): entry
        for entry in entries
        if entry.outcome
        for signs in ("++", "+-", "-+", "--")
    }
    for entry in entries:
        check_range(entry.where, "the count", entry.number, 0, MAX_COUNT)
        if entry.error is not None:
            raise ValueError(
                f"{entry.where}: counts get their errors from the counts themselves: remove the error."
            )
        if timed:
            check_range(entry.where, "the time", entry.time or 0, 1e-9, 1e9)
        if (entry.outcome is None) != (entries[0].outcome is None):
            raise ValueError(
                f"{entry.where}: {entry.label} mixes photon labels with outcomes: give one kind."
            )
        absent.pop((entry.label, entry.outcome or ""), None)
    zeros = [entry._replace(outcome=signs, number=0) for (_, signs), entry in absent.items()]
    for entry in entries + zeros:
        if entry.outcome is None:
            label = entry.label.translate(str.maketrans("RL", "LR")) if options.flip_r else entry.label
            first, second = (_POLARISATIONS[letter] for letter in label)
        else:
            pairs = zip(entry.label, entry.outcome, strict=True)
            first, second = (AXES[axis] if sign == "+" else flip(AXES[axis]) for axis, sign in pairs)
        time = entry.time or 1
        counts.append(Count(first, second, entry.number * (time if sheet.rates else 1), time))

    if zeros:
        notes.append("Outcomes that are not listed are taken to have no counts.")
    if timed:
        notes.append("The time column is taken as the seconds for which each row was counted.")
    if any(entry.outcome is None and set(entry.label) & set("RL") for entry in entries):
        notes.append("R is taken as -Y." if options.flip_r else "R is taken as +Y; --flip-r makes it -Y.")
    if bits and not stated:
        notes.append(
            "The left bit is taken as the first qubit's; for Qiskit's order pass --bit-order right."
            if side
            else "No bit order is stated, so only the correlators are used. For the single-qubit values too, "
            "pass --bit-order right (Qiskit) or left."
        )
    # Rates with their own times have become counts already.
    rates = None if not sheet.rates else not timed
    return gather(counts, options, notes, rates=rates, marginals=not bits or side is not None)


def gather(
    counts: list[Count],
    options: Options,
    notes: list[str],
    *,
    rates: bool | None = None,
    marginals: bool = True,
) -> Measurements:
    """Reduce counts. Rates become counts through the exposure; fractions are rates unless `rates` says."""
    if options.shots is not None or options.error is not None:
        raise ValueError("these are counts, which carry their own statistics: leave out shots and error.")
    if rates is False and options.exposure is not None:
        raise ValueError("the file gives each row's time: leave out the exposure.")
    if options.exposure is not None:
        counts = [count._replace(count=count.count * options.exposure) for count in counts]
        check_range("options", "rate times exposure", max(count.count for count in counts), 0, MAX_COUNT)
        notes = [
            *notes,
            f"The numbers are taken as rates per second, counted for {options.exposure:g} s each.",
        ]
    elif rates or (rates is None and any(count.count % 1 for count in counts)):
        notes = [
            *notes,
            "The numbers are rates, not counts, and 1 s per setting is assumed. A shorter time would "
            "weaken the verdict: state it with --exposure.",
        ]
    data = reduce_counts(counts, marginals=marginals)
    return dataclasses.replace(data, notes=(*notes, *data.notes))
