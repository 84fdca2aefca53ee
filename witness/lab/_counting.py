"""From one state's counts, rates or probabilities to `Counts`: their statistics and corrections."""

import dataclasses
import re
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy as np

from witness.lab._cells import check_range, last_place, quoted
from witness.lab._counts import MAX_PROJECTORS, PORTS, Counts
from witness.lab._measurements import MAX_COUNT, Measurements
from witness.lab._redundancy import refutes
from witness.lab._state import State

# Four probabilities rounded to two decimals can miss 1 by this much.
_ROUNDING = 0.021


class _Scale(NamedTuple):
    """How the file's numbers become counts.

    Attributes:
        kind: What the numbers are.
        factor: The exposure or the shots that multiply them, or 1.
        time: (2, n) the seconds counted, and their errors.
        known: Whether the product is the true number of events. With no exposure or shots it is not.
    """

    kind: Literal["counts", "rates", "probabilities"]
    factor: np.ndarray | float
    time: np.ndarray
    known: bool


def from_counted(state: State, readout: np.ndarray) -> Measurements:
    """The measurements of a state whose numbers are counts, rates or probabilities."""
    read, scale = _rows(state, readout)
    pooled = _outcomes(state, read, scale) if state.entries[0].outcome else read
    if (size := len(pooled.counts)) > MAX_PROJECTORS:
        raise ValueError(f"{size:,} counts for one state exceed the limit of {MAX_PROJECTORS:,}.")
    counts = _by_detector(state, pooled)
    if not counts.signal.max() > 0 or not len(counts.rows):
        raise ValueError("every count is zero or below its accidentals, so nothing was measured.")
    if not counts.exposure_errors.any() and {field.text for field in state.fields("efficiency")} - {"1"}:
        state.assumptions.append("the stated efficiencies")
    lacks = None if scale.known or counts.errors.any() else "exposure" if scale.kind == "rates" else "shots"
    _describe(state, counts, scale)
    details: dict[str, Any] = {"lacks": lacks, "calibration": _rounding(state, read.counts, scale)}
    if not state.reader.unsure:
        return Measurements.of(counts, **details)
    return _ordered(state, (counts, _by_detector(state, pooled.swapped())), details)


def _by_detector(state: State, counts: Counts) -> Counts:
    """The counts, with the corrections that depend on which detectors fired."""
    exposure, errors, crosstalk = counts.exposure, counts.exposure_errors, state.sheet.crosstalk
    if _four_efficiencies(state):
        values, own = state.four("efficiency")[:, [0, 1], (counts.signs < 0) * 1]
        exposure, errors = exposure * values.prod(1), errors + (own / values).sum(1)
    if crosstalk is not None:
        # Scale the rows so that the four operators sum to the identity. The scales then act as efficiencies.
        scales = np.linalg.lstsq(crosstalk.T, np.ones(4))[0]
        check_range("crosstalk", "the weight of an outcome", scales.min(), 0.01, 100)
        crosstalk, exposure = scales[:, None] * crosstalk, exposure / scales[counts.outcome % 4]
    return dataclasses.replace(counts, exposure=exposure, exposure_errors=errors, crosstalk=crosstalk)


def _rounding(state: State, counts: np.ndarray, scale: _Scale) -> float:
    """The standard error that rounded numbers add to an estimate: rates, probabilities, or counts as 4.5E+06.

    A long exposure multiplies their rounding, but not their noise. Each is uniform within its last place, and
    four make up an estimate. Round rates and probabilities such as 0.5 are taken to have two digits.
    """
    numbers = np.abs(counts / scale.factor / state.entries[0].number.name.scale(""))
    places = (10.0**-n for n in range(9) if np.allclose(numbers.round(n), numbers, rtol=1e-12, atol=0))
    place = 0 if scale.kind == "counts" else min(next(places, 0), numbers.max() / 50)
    written = (last_place(entry.number.text) for entry, n in zip(state.entries, numbers, strict=True) if n)
    if (place := max([place, *written])) > 1:
        state.note(f"The numbers are taken as rounded to {place:g}.")
    return float(place / 3**0.5 / (4 * numbers.mean() or 1))


def _together(state: State) -> bool:
    """Whether each setting's outcomes were counted at once. Single projectors or unequal times mean not."""
    times = {(e.setting, time.text) for e, time in zip(state.entries, state.fields("time"), strict=False)}
    return (state.sheet.simultaneous or bool(state.entries[0].outcome)) and len(times) == len(dict(times))


def _four_efficiencies(state: State) -> bool:
    """Whether the efficiency is four numbers for the detectors, and not one for each row's pair of them."""
    fields = state.fields("efficiency")
    return bool(fields) and (fields[0].option or len(re.split("[,; ]+", fields[0].text)) > 3)


def _rows(state: State, readout: np.ndarray) -> tuple[Counts, _Scale]:
    """One count for each entry, with the corrections of its row."""
    fields = [entry.number for entry in state.entries]
    if len({field.name.per_second for field in fields}) > 1:
        raise ValueError("rates are mixed with counts: give one kind per state.")
    # Among numbers that are all at most 1, a point is a decimal mark. Among counts it may group thousands.
    small = all(re.match(r"0|[.,]|1([.,]0*)?$|.*%", field.text) for field in fields)
    named = fields[0].name.role == "probability"
    numbers, written = state.numbers(fields, whole=not (small or named))
    (errors, _), errors_are_rates = state.in_measured_unit("error", shares=named or fields[0].percent)
    with_errors = bool(errors.any() or written.any())
    scale = _scale(state, numbers, with_errors, named or fields[0].percent)
    counts = numbers * scale.factor
    errors = np.maximum(
        written * scale.factor, errors * (scale.time[0] if errors_are_rates else scale.factor)
    )
    if with_errors and scale.known:  # No stated error undercuts the noise of the events that were counted.
        errors = np.maximum(errors, np.sqrt(np.abs(counts)))
    # The shots of a projector are its trials. A subtraction, with its errors, may leave less than 0.
    trials = state.column("shots")[0] * (not state.entries[0].outcome)
    for field, count, most in zip(fields, counts, trials, strict=True):
        check_range(field.where, "the count", count, -MAX_COUNT * with_errors, most or MAX_COUNT)
    gains = [scale.time, state.column("intensity", 1)]
    gains += [] if _four_efficiencies(state) else [state.column("efficiency", 1)]
    accidentals, accidental_errors = _accidentals(state, scale)
    flicker = float(state.column("flicker")[0].max()) if state.fields("flicker") else None
    return Counts(
        axes=np.array([setting.axes for setting in state.settings], float),
        signs=np.array([setting.signs for setting in state.settings]),
        counts=counts,
        errors=errors,
        exposure=np.prod([value for value, _ in gains], 0) * np.maximum(trials, 1),
        exposure_errors=np.sum([error / value for value, error in gains], 0),
        accidentals=accidentals,
        accidental_errors=accidental_errors,
        readout=readout,
        crosstalk=None,
        simultaneous=_together(state) and not flicker,
        flicker=flicker,
    ), scale


def _scale(state: State, numbers: np.ndarray, with_errors: bool, shares: bool) -> _Scale:
    """Tell counts, rates and probabilities apart. Only whole numbers can be plain counts."""
    main, times, given = state.entries[0].number, state.fields("time"), state.fields("exposure")
    shots, time, fractions = state.column("shots")[0], state.column("time", 1), bool((numbers % 1).any())
    if len(times) > 3 and (np.diff(time[0]) > 0).all():
        clock = times[0].source
        raise ValueError(f"{quoted(clock)} rises on every row, like a clock: pass --columns ignore={clock}.")
    # Four outcomes of at most one count each cannot make up more than four shots.
    small = numbers.max() <= 1 and (fractions or shots.max() > 4) and not (times or given)
    if shares or (small and not main.name.per_second):
        check_range(main.where, "the largest probability", numbers.max(), 0, 1)
        return _Scale("probabilities", np.maximum(shots, 1), time, bool(shots.any()))
    if not (main.name.per_second or given or (fractions and not with_errors)):
        return _Scale("counts", 1.0, time, not fractions)
    # A time of 1 is what files hold that record rates, so --exposure may replace it.
    counted = main.name.role == "counts" and not (main.name.per_second or fractions)
    timed, remedy = (time[0] != 1).any(), f"or pass --columns rate={main.source}"
    if given and (counted or timed):
        problem = "--exposure turns rates into counts, but the file has counts or times"
        raise ValueError(f"{problem}: leave it out, {remedy}.")
    if timed and not main.name.per_second:
        problem = f"{quoted(main.source)} are not whole numbers"
        raise ValueError(f"{problem}: give their errors, {remedy},time={times[0].source} if they are rates.")
    if times and not given and not times[0].name.unit:
        state.assumptions.append("times in seconds")
    time = state.column("exposure") if given else time
    return _Scale("rates", time[0], time, bool(times or given))


def _accidentals(state: State, scale: _Scale) -> np.ndarray:
    """(2, n) each count's background and its error: as stated, or singles x singles x window / time."""
    seconds, timed = scale.time[0], bool(state.fields("time") or state.fields("exposure"))
    rates = scale.kind == "rates"
    if stated := state.fields("accidentals"):
        background, per_second = state.in_measured_unit("accidentals", shares=scale.kind == "probabilities")
        if per_second and not (rates or timed):
            raise ValueError("the accidentals are a rate, but the counts have no time: give one.")
        background = background * (seconds if per_second else scale.factor)
        if stated[0] is stated[-1] and not background[1].any():  # All rows share one count, and its noise.
            background[1] = np.sqrt(background[0]) + (background[0] > 0)
        return background
    if not (window := state.fields("window")):
        return np.zeros((2, len(seconds)))
    singles = state.fields("singles1"), state.fields("singles2")
    if not (timed and window[0].name.unit and all(singles)):
        remedy = "leave it out" if window[0].option else f"pass --columns ignore={window[0].source}"
        raise ValueError(f"a window needs its unit, a time, singles1 and singles2: give those, or {remedy}.")
    a, b = (
        state.numbers(one)[0] * (seconds if one[0].name.per_second or (rates and not one[0].name.unit) else 1)
        for one in singles
    )
    return np.array([a * b, np.sqrt(a * b * (a + b))]) * state.column("window")[0] / seconds


def _outcomes(state: State, read: Counts, scale: _Scale) -> Counts:
    """Check each setting's outcomes against its shots, sum them over other qubits, and add implied zeros."""
    shots = state.column("shots")[0]
    sums = np.column_stack([read.counts, read.errors**2, read.accidentals, read.accidental_errors])
    corrections = np.column_stack([sums[:, 2:], read.exposure, read.exposure_errors])
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for k, entry in enumerate(state.entries):
        groups[entry.label, entry.repeat].append(k)
    rows, sources, signs = [], [], []  # By outcome: its sums, the entry with its setting, and its signs.
    for (label, _), members in groups.items():
        where, total = state.entries[members[0]].number.where, read.counts[members].sum()
        stated = shots[members][np.abs(total - shots[members]).argmax()]
        if stated and abs(total - stated) > (_ROUNDING * stated if scale.kind == "probabilities" else 0.5):
            raise ValueError(
                f"{where}: {label}'s outcomes add up to {total:g}, but its shots are {stated:g}."
            )
        for port in map(tuple, PORTS.tolist()):
            own = [k for k in members if state.settings[k].signs == port]
            if len(own) > 1 and not state.reader.qubits:
                raise ValueError(f"{where}: {label} lists one outcome twice: keep one.")
            if own:
                rows.append(sums[own].sum(0))
            elif state.sheet.omits_zeros or (stated and abs(total - stated) <= 0.5):
                if np.ptp(corrections[members], axis=0).any():
                    raise ValueError(f"{where}: {label} omits an outcome and its correction: list it with 0.")
                rows.append(sums[members[0]] * [0, 0, 1, 1])
                state.note("An outcome that is not listed has no counts.")
            else:
                state.note("An outcome that is not listed was not measured. Write 0 if it was.")
                continue
            sources.append((own or members)[0])
            signs.append(port)
    counts, variances, accidentals, accidental_errors = np.transpose(rows)
    copied = {name: getattr(read, name)[sources] for name in ("axes", "exposure", "exposure_errors")}
    summed = {"counts": counts, "accidentals": accidentals, "accidental_errors": accidental_errors}
    return dataclasses.replace(read, signs=np.array(signs), errors=np.sqrt(variances), **copied, **summed)


def _describe(state: State, counts: Counts, scale: _Scale) -> None:
    if scale.kind == "rates" and scale.known:
        low, high = scale.time[0].min(), scale.time[0].max()
        state.note(f"The numbers are rates, counted for {low:g}{f' to {high:g}' * int(high > low)} s.")
    if counts.accidentals.any():
        state.note("Accidentals are subtracted, and their noise is counted.")
    kinds = ["counting noise"] * scale.known + ["the stated errors"] * bool(counts.errors.any())
    noise = "the wider of " * (len(kinds) > 1) + " and ".join(kinds) or "none"
    shape = "Each basis has its own total" if counts.complete else "The projectors share one unknown rate"
    order = "were counted together" if counts.simultaneous and counts.complete else "were counted in turn"
    state.note(f"Statistics: {noise}. {shape}, and the outcomes {order}.")
    two_by_two = counts.complete and counts.sides.max() == 1 and len(counts.rows) == 8
    if two_by_two and ";" in state.entries[0].setting:
        values = counts.estimates()[:4]
        state.note(f"These are CHSH settings, with S = {np.abs(values.sum() - 2 * values).max():.3f}.")


def _ordered(state: State, both: tuple[Counts, Counts], details: dict[str, Any]) -> Measurements:
    """Settle a doubtful bit order by the marginals if they can, and otherwise keep both."""
    sides = ("right", "left") if state.reader.order else ("left", "right")
    said = [f"A setting's first letter goes with the {side} bit" for side in sides]
    # Probabilities with no shots are compared as if they were precise, since no proof rests on them.
    compared = [one.scaled(1e4 / one.counts.max()) if details["lacks"] else one for one in both]
    for k in (0, 1):
        if refutes(compared[k], compared[1 - k]):
            state.note(f"{said[k]}: the marginals rule out the other.")
            return Measurements.of(both[k], **details)
    either = ", but a proof must hold for the other bit too. --bit-order left or right settles it."
    data, rival = (Measurements.of(both[k], notes=(said[k] + either,), **details) for k in (0, 1))
    ordered = bool(state.reader.order) or not state.sheet.omits_zeros
    return dataclasses.replace(data, rival=rival, ordered=ordered)
