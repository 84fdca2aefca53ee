"""From one state's counts, rates or probabilities to `Counts`: their statistics and corrections."""

import dataclasses
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from witness.lab._cells import check_range, quoted
from witness.lab._counts import MAX_PROJECTORS, PORTS, Counts
from witness.lab._measurements import MAX_COUNT, Measurements
from witness.lab._names import letters
from witness.lab._redundancy import refutes
from witness.lab._settings import Setting
from witness.lab._state import State

# Four probabilities rounded to two decimals can miss 1 by this much.
_ROUNDING = 0.021


class _Scale(NamedTuple):
    """What turns the file's numbers into counts, the (2, n) seconds and errors, and what is unknown."""

    factor: np.ndarray | float
    time: np.ndarray
    lacks: Any = None
    rates: bool = False
    probabilities: bool = False


class _Columns(NamedTuple):
    """The arrays of `Counts` that are read row by row. The first four add up over other qubits' outcomes."""

    counts: np.ndarray
    variances: np.ndarray
    accidentals: np.ndarray
    accidental_errors: np.ndarray
    exposure: np.ndarray
    exposure_errors: np.ndarray


def from_counted(state: State, readout: np.ndarray) -> Measurements:
    """The measurements of a state whose numbers are counts, rates or probabilities."""
    columns, scale = _columns(state)
    rounding = _rounding(state, columns.counts / scale.factor) if scale.rates or scale.probabilities else 0.0
    settings, columns = _outcomes(state, columns, scale.probabilities)
    if len(settings) > MAX_PROJECTORS:
        raise ValueError(f"{len(settings):,} counts for one state exceed the limit of {MAX_PROJECTORS:,}.")
    signs = np.array([setting.signs for setting in settings])
    counts = _counts(state, settings, signs, columns, readout)
    if not counts.signal.max() > 0 or not len(counts.rows):
        raise ValueError("every count is zero or below its accidentals, so nothing was measured.")
    if not counts.exposure_errors.any() and {field.text for field in state.fields("efficiency")} - {"1"}:
        state.assumptions.append("the stated efficiencies")
    _describe(state, counts, scale)
    details = {"lacks": scale.lacks, "calibration": rounding}
    if not state.reader.unsure:
        return Measurements.of(counts, **details)
    return _ordered(state, (counts, _counts(state, settings, signs[:, ::-1], columns, readout)), details)


def _counts(
    state: State, settings: list[Setting], signs: np.ndarray, columns: _Columns, readout: np.ndarray
) -> Counts:
    """The counts, with the corrections that depend on which detectors fired."""
    exposure, exposure_errors = columns.exposure, columns.exposure_errors
    if _by_detector(state):
        values, errors = state.four("efficiency")[:, [0, 1], (signs < 0) * 1]
        exposure, exposure_errors = exposure * values.prod(1), exposure_errors + (errors / values).sum(1)
    if (crosstalk := state.sheet.crosstalk) is not None:
        # Scaled so, the four operators sum to the identity. The scales act as efficiencies.
        scales = np.linalg.lstsq(crosstalk.T, np.ones(4))[0]
        check_range("crosstalk", "the weight of an outcome", scales.min(), 0.01, 100)
        crosstalk, exposure = scales[:, None] * crosstalk, exposure / scales[(signs < 0) @ [2, 1]]
    flicker = float(state.column("flicker")[0].max()) if state.fields("flicker") else None
    return Counts(
        axes=np.array([setting.axes for setting in settings], float),
        signs=signs,
        counts=columns.counts,
        errors=np.sqrt(columns.variances),
        exposure=exposure,
        exposure_errors=exposure_errors,
        accidentals=columns.accidentals,
        accidental_errors=columns.accidental_errors,
        readout=readout,
        crosstalk=crosstalk,
        simultaneous=_together(state) and not flicker,
        flicker=flicker,
    )


def _rounding(state: State, numbers: np.ndarray) -> float:
    """The standard error that rounded rates or probabilities add to an estimate.

    A long exposure multiplies their rounding, but not their noise. Each is uniform within its last place, and
    four make up an estimate. Round numbers such as 0.5 are taken to have two digits.
    """
    numbers = np.abs(numbers / state.entries[0].number.name.scale(""))
    place = next(
        (10.0**-n for n in range(9) if np.allclose(numbers.round(n), numbers, rtol=1e-12, atol=0)), 0
    )
    return float(min(place, numbers.max() / 50) / 3**0.5 / (4 * numbers.mean() or 1))


def _together(state: State) -> bool:
    """Whether a setting's outcomes were counted at once. Projectors are not, nor rows of unequal time."""
    times = {
        (entry.setting, field.text) for entry, field in zip(state.entries, state.fields("time"), strict=False)
    }
    return (state.sheet.simultaneous or bool(state.entries[0].outcome)) and len(times) == len(dict(times))


def _by_detector(state: State) -> bool:
    """Whether the efficiency is four numbers for the detectors, and not one for each row's pair of them."""
    fields = state.fields("efficiency")
    return bool(fields) and (fields[0].where == "options" or len(re.split("[,; ]+", fields[0].text)) > 3)


def _columns(state: State) -> tuple[_Columns, _Scale]:
    fields = [entry.number for entry in state.entries]
    if len({field.name.per_second for field in fields}) > 1:
        raise ValueError("rates are mixed with counts: give one kind per state.")
    # Among numbers that are all at most 1, a point is a decimal mark. Among counts it may group thousands.
    small = all(re.match(r"0|[.,]|1([.,]0*)?$|.*%", field.text) for field in fields)
    numbers, written = state.numbers(fields, whole=not small and fields[0].name.role != "probability")
    (errors, _), errors_are_rates = state.beside(
        "error", shares=fields[0].percent or fields[0].name.role == "probability"
    )
    with_errors = bool(errors.any() or written.any())
    for field, count in zip(
        fields, numbers, strict=True
    ):  # A subtraction, with its errors, may leave less than 0.
        check_range(field.where, "the count", count, -MAX_COUNT * with_errors, MAX_COUNT)
    scale = _scale(state, numbers, with_errors)
    errors = np.maximum(
        written * scale.factor, errors * (scale.time[0] if errors_are_rates else scale.factor)
    )
    gains = [scale.time, state.column("intensity", 1)]
    gains += [] if _by_detector(state) else [state.column("efficiency", 1)]
    exposure, counts = np.prod([gain[0] for gain in gains], 0), numbers * scale.factor
    if (
        not state.entries[0].outcome and (shots := state.column("shots")[0]).any()
    ):  # Trials of each projector.
        for field, count, most in zip(fields, counts, shots, strict=True):
            check_range(field.where, "the count", count, 0, most)
        exposure = exposure * shots
    check_range(fields[0].where, "the largest count", counts.max(), -MAX_COUNT, MAX_COUNT)
    accidentals, accidental_errors = _accidentals(state, scale)
    relative = np.sum([gain[1] / gain[0] for gain in gains], 0)
    return _Columns(counts, errors**2, accidentals, accidental_errors, exposure, relative), scale


def _scale(state: State, numbers: np.ndarray, with_errors: bool) -> _Scale:
    """Tell counts, rates and probabilities apart. Only whole numbers can be plain counts."""
    main, times, given = state.entries[0].number, state.fields("time"), state.fields("exposure")
    shots, time, fractions = state.column("shots")[0], state.column("time", 1), bool((numbers % 1).any())
    if len(times) > 3 and (np.diff(time[0]) > 0).all():
        clock = times[0].source
        raise ValueError(f"{quoted(clock)} rises on every row, like a clock: pass --columns ignore={clock}.")
    named = main.name.role == "probability" or main.percent
    # Four outcomes of at most one count each cannot make up more than four shots.
    small = numbers.max() <= 1 and (fractions or shots.max() > 4) and not (times or given)
    if named or (small and not main.name.per_second):
        check_range(main.where, "the largest probability", numbers.max(), 0, 1)
        return _Scale(
            np.maximum(shots, 1), time, None if with_errors or shots.any() else "shots", False, True
        )
    if not (main.name.per_second or given or (fractions and not with_errors)):
        return _Scale(1.0, time)
    # A time of 1 is what files hold that record rates, so --exposure may replace it.
    counted = main.name.role == "counts" and not (main.name.per_second or fractions)
    if given and (counted or (time[0] != 1).any()):
        raise ValueError(
            "--exposure turns rates into counts, but the file has counts or times: leave it out, or pass "
            f"--columns rate={main.source}."
        )
    if not main.name.per_second and (time[0] != 1).any():
        raise ValueError(
            f"{quoted(main.source)} are not whole numbers: give their errors, or pass --columns "
            f"rate={main.source},time={times[0].source} if they are rates."
        )
    if times and not given and not times[0].name.unit:
        state.assumptions.append("times in seconds")
    time = state.column("exposure") if given else time
    return _Scale(time[0], time, None if with_errors or times or given else "exposure", True)


def _accidentals(state: State, scale: _Scale) -> np.ndarray:
    """(2, n) each count's background and its error: as stated, or singles x singles x window / time."""
    seconds, timed = scale.time[0], bool(state.fields("time") or state.fields("exposure"))
    if stated := state.fields("accidentals"):
        background, per_second = state.beside("accidentals", shares=scale.probabilities)
        if per_second and not (scale.rates or timed):
            raise ValueError("the accidentals are a rate, but the counts have no time: give one.")
        background = background * (seconds if per_second else scale.factor)
        if (
            stated[0] is stated[-1] and not background[1].any()
        ):  # One count serves all rows, and so does its noise.
            background[1] = np.sqrt(background[0]) + (background[0] > 0)
        return background
    if not (window := state.fields("window")):
        return np.zeros((2, len(seconds)))
    if not (timed and window[0].name.unit and state.fields("singles1") and state.fields("singles2")):
        raise ValueError(
            "a window needs its unit, as in window (ns), a time, and the columns singles1 and singles2."
        )
    singles = []
    for role in ("singles1", "singles2"):
        name = state.fields(role)[0].name
        singles.append(
            state.column(role)[0] * (seconds if name.per_second or (scale.rates and not name.unit) else 1)
        )
    a, b = singles
    return np.array([a * b, np.sqrt(a * b * (a + b))]) * state.column("window")[0] / seconds


def _outcomes(state: State, columns: _Columns, probabilities: bool) -> tuple[list[Setting], _Columns]:
    """Check each setting's outcomes against its shots, sum them over other qubits, and add implied zeros."""
    if not state.entries[0].outcome:
        return state.settings, columns
    table, shots = np.column_stack(columns), state.column("shots")[0]
    groups: dict[Any, list[int]] = defaultdict(list)
    for k, entry in enumerate(state.entries):
        groups[entry.setting if ";" in entry.setting else letters(entry.setting), entry.repeat].append(k)
    settings, rows = [], []
    for (label, _), members in groups.items():
        where, total = state.entries[members[0]].number.where, table[members, 0].sum()
        stated = shots[members][np.abs(total - shots[members]).argmax()]
        if stated and abs(total - stated) > (_ROUNDING * stated if probabilities else 0.5):
            raise ValueError(
                f"{where}: the outcomes of {label} add up to {total:g}, but its shots are {stated:g}."
            )
        for port in map(tuple, PORTS.tolist()):
            own = [k for k in members if state.settings[k].signs == port]
            if len(own) > 1 and not state.reader.qubits:
                raise ValueError(f"{where}: {label} lists one outcome twice: keep one.")
            if own:
                rows.append([*table[own, :4].sum(0), *table[own[0], 4:]])
            elif state.sheet.omits_zeros or (stated and abs(total - stated) <= 0.5):
                if np.ptp(table[members, 2:], axis=0).any():
                    raise ValueError(
                        f"{where}: {label} omits an outcome, and so its correction: list it with 0."
                    )
                rows.append([0, 0, *table[members[0], 2:]])
                state.note("An outcome that is not listed has no counts.")
            else:
                state.note("An outcome that is not listed was not measured. Write 0 if it was.")
                continue
            settings.append(state.settings[members[0]]._replace(signs=port))
    return settings, _Columns(*np.transpose(rows))


def _describe(state: State, counts: Counts, scale: _Scale) -> None:
    if scale.rates and (state.fields("time") or state.fields("exposure")):
        low, high = scale.time[0].min(), scale.time[0].max()
        state.note(f"The numbers are rates, counted for {low:g}{f' to {high:g}' * int(high > low)} s.")
    if counts.accidentals.any():
        state.note("Accidentals are subtracted, and their noise is counted.")
    noise = "none" if scale.lacks else "the stated errors" if counts.errors.any() else "counting noise"
    shape = "Each basis has its own total" if counts.complete else "The projectors share one unknown rate"
    order = "were counted together" if counts.simultaneous and counts.complete else "were counted in turn"
    state.note(f"Statistics: {noise}. {shape}, and the outcomes {order}.")
    if (
        ";" in state.entries[0].setting
        and counts.complete
        and counts.sides.max() == 1
        and len(counts.rows) == 8
    ):
        correlators = counts.estimates()[:4]
        state.note(
            f"These are CHSH settings, with S = {np.abs(correlators.sum() - 2 * correlators).max():.3f}."
        )


def _ordered(state: State, both: tuple[Counts, Counts], details: dict[str, Any]) -> Measurements:
    """Settle a doubtful bit order by the marginals if they can, and otherwise keep both."""
    sides = ("right", "left") if state.reader.order else ("left", "right")
    said = [f"A setting's first letter goes with the {side} bit" for side in sides]
    # Probabilities with no shots are compared as if they were precise, since no proof rests on them.
    compared = [one.scaled(1e4 / one.counts.max()) if details["lacks"] else one for one in both]
    for k in (0, 1):
        if refutes(compared[k], compared[1 - k]):
            return Measurements.of(
                both[k], notes=(f"{said[k]}: the marginals rule out the other.",), **details
            )
    either = ", but a proof must hold for the other bit too. --bit-order left or right settles it."
    data, rival = (Measurements.of(both[k], notes=(said[k] + either,), **details) for k in (0, 1))
    return dataclasses.replace(
        data, rival=rival, ordered=bool(state.reader.order) or not state.sheet.omits_zeros
    )
