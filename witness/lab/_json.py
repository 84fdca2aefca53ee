"""JSON, and the results of Qiskit Experiments' state tomography within it."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from witness.lab._cells import check_range, number, quoted, text
from witness.lab._entries import Sheet

_USED = {"counts", "shots", "metadata", "m_idx", "clbits", "cond_clbits", "state_label"}


def matches(content: str) -> bool:
    """Whether the text starts as JSON does; a title such as "[run 3]" does not, nor a printed matrix."""
    return bool(re.match(r'\s*(//.*\s+)?(\{|\[\s*(\{|\]|\[\s*("|[-\d.eE+]+\s*,)))', content))


def load(content: str) -> Any:
    """Parse JSON. One object a line, as loggers append them, is a list."""
    joined, lines = re.subn(r"\}(?=[ \t\r]*\n\s*\{)", "},", content)
    content = f"[{joined}]" if lines and content.lstrip().startswith("{") else content
    try:
        return json.loads(content, object_pairs_hook=_without_conflicts, parse_int=float)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: this is not valid JSON: {error.msg}.") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"key {quoted(key)} conflicts with its duplicate: keep one.")
    return result


def is_tomography(content: Any) -> bool:
    """Whether this is `ExperimentData.data()` of a `StateTomography` or `MitigatedStateTomography`."""
    return isinstance(content, list) and '"m_idx"' in json.dumps(content[:3])


def from_tomography(circuits: list[Any], sheet: Sheet) -> dict[str, Any]:
    """The circuits as a plain object. Qubit 0 is first in `m_idx`, and last in an outcome."""
    rows, calibration, others = [], {}, set()
    for circuit in circuits:
        about = circuit["metadata"]
        while "composite_metadata" in about:
            (about,) = about["composite_metadata"]
        others |= {*circuit, *about} - _USED
        if "state_label" in about:
            calibration[about["state_label"]] = circuit["counts"]
            continue
        bases, bits = ([number(text(one), key) for one in about[key]] for key in ("m_idx", "clbits"))
        plain = bits == [*range(len(bases))] and not about.get("cond_clbits") and "p_idx" not in about
        if not plain or not {*bases} <= {0, 1, 2}:
            raise ValueError("only unconditional Pauli tomography of a state is read, with no other bits.")
        setting = "".join("ZXY"[int(index)] for index in bases)
        rows.append({"setting": setting, "counts": circuit["counts"], "shots": circuit.get("shots")})
    if others:
        sheet.skip(quoted(*sorted(others)), "Qiskit's record of the job")
    sheet.notes.append("Qiskit Experiments' m_idx is read as 0 = Z, 1 = X and 2 = Y, with qubit 0 first.")
    readout = _readout(calibration) if calibration else None
    return {"bit_order": "right", "circuits": rows, "readout": readout}


def _readout(calibration: Mapping[str, Mapping[str, float]]) -> list[str]:
    """How often each qubit is misread, from the counts after preparing 00 and 11."""
    if sorted(calibration) != ["00", "11"]:
        raise ValueError(f"the readout calibration has {quoted(*calibration)}, but expected 00 and 11.")
    errors = []
    for bit in (-1, -2):
        for state in ("00", "11"):
            counts = calibration[state]
            check_range(state, "a count", min(counts.values()), 0, 1e15)
            wrong, total = sum(n for key, n in counts.items() if key[bit] != state[bit]), sum(counts.values())
            # z (sqrt(k) + 3) exceeds the Poisson bound on k events, even on none, for z up to 5.
            errors.append(f"{wrong / total:.6g}±{(math.sqrt(wrong) + 3) / total:.2g}")
    return errors
