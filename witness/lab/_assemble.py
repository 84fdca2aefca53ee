"""From a sheet's entries to one `Measurements` for each state."""

import dataclasses
import itertools
import re
from collections import defaultdict
from typing import Any

import numpy as np

from witness.lab._cells import check_range, decimal_marks, quoted
from witness.lab._counting import from_counted
from witness.lab._counts import misread, product
from witness.lab._entries import Entry, Sheet
from witness.lab._measurements import MAX_VALUE, Measurements
from witness.lab._settings import AXES, Setting, preparation
from witness.lab._state import State

MAX_STATES = 100_000


def assemble(sheet: Sheet, qubits: tuple[int, ...], flip_r: bool) -> list[Measurements]:
    """One `Measurements` for each state of the sheet."""
    sheet.refuse_unknown()
    states: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    for name, entries in sheet.states.items():
        for entry in entries:
            states[*name, preparation(entry.setting)].append(entry)
    if not states:
        keys = quoted(*sheet.keys) or "the header"
        seen = " ".join([f"no measurements found under {keys}.", *sheet.notes[:2]])
        raise ValueError(f"{seen} Say which names hold them with --columns setting=NAME,counts=NAME.")
    if len(states) > MAX_STATES:
        raise ValueError(f"{len(states):,} states exceed the limit of {MAX_STATES:,}: split the file.")
    marks = decimal_marks(field.text for field in sheet.fields if not field.option)
    results = [_measurements(State(entries, sheet, marks, qubits, flip_r)) for entries in states.values()]
    notes = tuple(sheet.account(counted=any(data.counts for data in results)))
    # Drop the parts that all the states' names share, except for a sweep's parameters.
    shared = set.intersection(*(set(enumerate(name)) for name in states))
    shared = {(k, part) for k, part in shared if not (sheet.sweep and re.search("=|^row |^matrix ", part))}
    names = [", ".join(part for k, part in enumerate(n) if part and (k, part) not in shared) for n in states]
    named = len(states) > 1 or sheet.sweep
    return [_noted(data, notes, name=n if named else None) for data, n in zip(results, names, strict=True)]


def _noted(data: Measurements, notes: tuple[str, ...], **details: Any) -> Measurements:
    rival = data.rival and _noted(data.rival, notes, **details)
    return dataclasses.replace(data, notes=(*notes, *data.notes), rival=rival, **details)


def _kind(entry: Entry, setting: Setting) -> str:
    """The kind of number in the entry. With angles, it is an expectation only if its column says so."""
    named = ("visibility", "value") if ";" in entry.setting else ("visibility",)
    valued = not setting.projector or entry.number.name.role in named
    return "outcomes" if entry.outcome else "values" if valued else "photon counts"


def _measurements(state: State) -> Measurements:
    kind, *others = map(_kind, state.entries, state.settings)
    for entry, other in zip(state.entries[1:], others, strict=True):
        if other != kind:
            raise ValueError(f"{entry.number.where}: {entry.setting} mixes {other} with {kind}: give one.")
    readout, errors = state.four("readout")
    data = _values(state, readout) if kind == "values" else from_counted(state, readout)
    if errors.any() and not data.determined[0]:
        raise ValueError("an uncertain readout error needs projectors that fix the total rate.")
    if readout.any() and not errors.any():
        state.assumptions.append("the stated readout errors")
    # An error e in a qubit's readout moves any expectation by at most 2 e.
    calibration = data.calibration + 2 * float(errors.max(1).sum())
    notes, assumptions = tuple(state.reader.notes), tuple(state.assumptions)
    return _noted(data, notes, calibration=calibration, assumptions=assumptions)


def _values(state: State, readout: np.ndarray) -> Measurements:
    main, label = state.entries[0].number, state.entries[0].setting
    if main.name.role not in (None, "value", "visibility") or main.name.per_second:
        raise ValueError(f"{main.where}: {main.source} of {label} need a column named outcome.")
    values, errors = state.numbers([entry.number for entry in state.entries])
    axes = np.array([setting.axes for setting in state.settings], float)
    if main.name.role == "visibility":
        values = _correlators(state, axes, values)
    else:
        values = values * [setting.factor * setting.signs[0] * setting.signs[1] for setting in state.settings]
    keep = np.asarray(axes.any((1, 2)))
    for (field, _, label, *_), value, kept in zip(state.entries, values.tolist(), keep.tolist(), strict=True):
        field.used = kept
        check_range(field.where, label, value, -MAX_VALUE, MAX_VALUE)
        if not kept and (abs(value - 1) > 1e-3 or not keep.any()):
            raise ValueError(f"{field.where}: II is {value:g}, but it must be 1, beside other observables.")
    state.keep(list(itertools.compress(state.entries, keep)))
    errors = np.maximum(errors[keep], state.in_measured_unit("error", shares=True)[0][0])
    shots = state.column("shots")[0]
    check_range(main.where, "the largest error", errors.max(), 0, MAX_VALUE)
    operators = product(misread(axes, readout))[keep]
    kinds = ["the shots"] * bool(shots.any()) + ["the errors, taken as Gaussian"] * bool(errors.any())
    state.note(f"Statistics: {'the wider of ' * (len(kinds) > 1)}{' and '.join(kinds) or 'none'}.")
    order = np.argsort(np.abs(operators[:, 1:]).argmax(1), kind="stable")
    return Measurements(operators[order], values[keep][order], errors[order], shots[order])


def _correlators(state: State, axes: np.ndarray, visibilities: np.ndarray) -> np.ndarray:
    """Visibilities with the signs of phi+. The bound |XX| + |YY| + |ZZ| <= 1 holds for any signs."""
    for entry, (first, second), value in zip(state.entries, np.abs(axes), visibilities, strict=True):
        if value < 0 or tuple(first) not in [AXES[name] for name in "XYZ"] or (first != second).any():
            raise ValueError(f"{entry.number.where}: a visibility is at least 0, and for HV, DA or RL.")
    if len(np.unique(np.abs(axes), axis=0)) < len(axes):
        raise ValueError("two visibilities are for the same basis: keep one.")
    state.assumptions.append("visibilities of |same - different| / total in one basis on both sides")
    state.note("Visibilities have no sign, so they are shown with those of the Bell state phi+.")
    return np.where(axes[:, 0, 1], -visibilities, visibilities)
