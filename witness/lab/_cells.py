"""Labels, column names and numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

from witness.quantum._pauli import OBSERVABLES

PHOTONS = "HVDARL"

_ROLES = {
    "label": "observable observables setting settings basis bases operator pauli label measurement projector "
    "projection correlator polarization polarisation paulistring",
    "first": "a alice first basisa settinga basis1 setting1 photon1 photona qubit1 qubita signal",
    "second": "b bob second basisb settingb basis2 setting2 photon2 photonb qubit2 qubitb idler",
    "outcome": "outcome outcomes bitstring bits",
    "value": "value values expectation expectations expectationvalue expval ev mean average estimate "
    "correlation",
    "count": "count counts coincidence coincidences coincidencecounts cc",
    "rate": "rate rates countrate coincidencerate cps",
    "error": "error errors err stderr stderror standarderror sigma \N{GREEK SMALL LETTER SIGMA} "
    "uncertainty unc se sem std stds stddev stdev sd errorbar ±",
    "shots": "shots shot nshots numshots totalcounts samples repetitions trials n",
    "time": "time t duration exposure seconds integrationtime acquisitiontime exposuretime measurementtime",
    "state": "state name run sample id",
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}

_PYQUIL = re.compile(r"(?:(.*)(?:→|->))?\s*\(1\+0j\)\s*\*\s*((?:[XYZ]\d{1,4}){1,2}|I)", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?", re.IGNORECASE)


def clean(cell: str) -> str:
    """Drop what a word processor or spreadsheet adds without the typist seeing it."""
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    return cell.replace("\ufeff", "").replace("\u200b", "").strip().strip("'").strip()


def quoted(cell: str) -> str:
    """A cell for an error message."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")


def role(name: str) -> str | None:
    """What a column of this name holds. Case, spacing and a unit in brackets do not matter."""
    bare = re.sub(r"\([^()]*\)|\[[^\[\]]*\]|[\s_.#-]", "", name.lower().replace("+/-", "±"))
    return _ROLE_OF.get(bare)


def hints_at_statistics(name: str) -> bool:
    """Whether an unknown name may mean errors or shots, without which noisy values would pass as exact."""
    return bool(re.search(r"err|shot|std|sigma|uncert|varian", name.lower()))


def letters(cell: str) -> str:
    """A label without its decoration: "<x x>" and "X⊗X" are "XX"."""
    return re.sub(r"[\s<>⟨⟩|⊗*_,]", "", cell).upper()


def is_label(cell: str) -> bool:
    """Whether the cell names a Pauli observable or a pair of polarisations."""
    name = letters(cell)
    return name in OBSERVABLES or name == "II" or (len(name) == 2 and all(one in PHOTONS for one in name))


def pyquil(cell: str) -> tuple[str, dict[int, str]] | None:
    """The input state, and the Pauli on each qubit, of a setting like "Z0_0 * Z0_1→(1+0j)*X0Y1"."""
    if len(cell) > 200 or not (match := _PYQUIL.fullmatch(cell)):
        return None
    factors = re.findall(r"([XYZ])(\d+)", match[2].upper())
    return (match[1] or "").strip(), {int(qubit): axis for axis, qubit in factors}


def is_number(cell: str) -> bool:
    """Whether the cell is a plain number, with either decimal mark."""
    return bool(_DECIMAL.fullmatch(cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells use in a way that only a decimal mark can be."""
    return {
        mark
        for cell in cells
        if is_number(cell) and not _GROUPED.fullmatch(cell)
        for mark in ".,"
        if mark in cell
    }


def number(cell: str, where: str, marks: set[str] | None = None) -> float:
    """Parse a number. Counts pass the file's `decimal_marks`, as theirs may group thousands instead."""
    text = re.sub(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))|(?<=^[+-]) | (?=%$)", "", cell)
    if marks is not None and (grouped := _GROUPED.match(text)):
        mark, tail = grouped[1], text[grouped.end() :]
        if (
            text.count(mark) > 1
            or tail[:1] in {".", ","} - {mark}
            or (not tail and marks and mark not in marks)
        ):
            text = grouped[0].replace(mark, "") + tail
        elif not tail and marks != {mark}:
            raise ValueError(
                f"{where}: {quoted(cell)} could be {text.replace(mark, '')} or a decimal fraction: "
                "write counts with no thousands separator, or fractions with a fourth decimal."
            )
    scale = 100 if text.endswith("%") and marks is None else 1
    text = text.removesuffix("%") if scale > 1 else text
    if not is_number(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise ValueError(f"{where}: expected a finite number, but found {quoted(cell)}.")
    return value / scale


def value_and_error(cell: str, where: str) -> tuple[float, float | None]:
    """Parse "0.91", "0.91 ± 0.02" or "0.91(2)"."""
    if len(parts := re.split(r"±|\+/-|(?<=[\d ])\+-", cell)) == 2:
        return number(parts[0].strip(), where), number(parts[1].strip(), where)
    if match := re.fullmatch(r"([+-]?\d*[.,](\d+))\((\d{1,9})\)", cell):
        return number(match[1], where), int(match[3]) * 10.0 ** -len(match[2])
    return number(cell, where), None
