"""What the name of a column, or a key, says about the cells under it."""

import functools
import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from witness.lab._cells import quoted

PHOTONS = "HVDARL"

# The first word of each entry is the role's name in `--columns`.
_ROLES = """
setting settings observable observables basis bases operator pauli label measurement projector projection
    correlator polarization polarisation paulistring
first a alice basisa settinga basis1 setting1 photon1 photona qubit1 qubita signal alpha \u03b1 anglea angle1
    thetaa theta1 analyser1 analyzer1 polariser1 polarizer1
second b bob basisb settingb basis2 setting2 photon2 photonb qubit2 qubitb idler beta \u03b2 angleb angle2
    thetab theta2 analyser2 analyzer2 polariser2 polarizer2
outcome outcomes bitstring bits
value values expectation expectations expectationvalue expval ev mean average estimate correlation e
counts count coincidence coincidences coincidencecounts coinc cc
rate rates countrate coincidencerate
probability probabilities prob probs p
visibility visibilities vis
error errors err stderr stderror standarderror sigma \u03c3 uncertainty unc se sem std stds stddev stdev sd
    errorbar ± counterror countserror rateerror valueerror
shots shot nshots numshots totalcounts samples repetitions trials n shotspersetting shotsperobservable
time t duration exposure dwell dwelltime seconds integrationtime acquisitiontime exposuretime measurementtime
accidentals accidental acc accidentalcounts accidentalcoincidences accidentalrate
accidentals_error accidentalerror accidentalserr
efficiency_error efficiencyerr
singles1 singlesa
singles2 singlesb
window coincidencewindow
efficiency efficiencies eff detectorefficiency
intensity relativeintensity
readout readouterror readouterrors
flicker
bit_order
state name run sample
index id row no
note notes comment comments remark remarks title description date when timestamp type
    rawexpectation rawstderr calibrationexpectation calibrationstderr calibrationcounts
ignore
"""
_ROLE_OF = {
    word.replace("_", ""): entry.split()[0]
    for entry in re.split(r"\n(?=\S)", _ROLES)
    for word in entry.split()
}
MEASURED = ("value", "counts", "rate", "probability", "visibility")
LABELS = ("setting", "first", "second", "outcome")
# Ignoring these would leave the data uncorrected. Ignoring the others would misstate its statistics.
CORRECTIONS = ("efficiency", "accidentals", "readout", "intensity")
STATISTICS = ("time", "shots", "error", "flicker", "accidentals_error", "efficiency_error")

_RATES = {"hz": 1, "khz": 1e3, "mhz": 1e6, "cps": 1, "kcps": 1e3, "/s": 1, "1/s": 1, "s-1": 1, "persecond": 1}
_SECONDS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9, "ps": 1e-12}
_SECONDS |= {"min": 60, "h": 3600}
# A half-wave plate turns the polarisation by twice its own angle.
_DEGREES = {"deg": 1, "degrees": 1, "°": 1, "rad": 180 / math.pi, "hwp": 2}
_PLAIN = {"%": 0.01, "percent": 0.01, "counts": 1, "pairs": 1}
_UNITS: dict[str | None, Any] = {"time": _SECONDS, "window": _SECONDS, "first": _DEGREES, "second": _DEGREES}
_ANY_UNIT = {*_RATES, *_SECONDS, *_DEGREES, "%", "percent"} - {"h", "seconds"}

_OUTCOME = r"[01]{2}|[-+]{2}|[pm]{2}|[-+]1,? ?[-+]1"


class Name(NamedTuple):
    """What a name says: a role, the setting or outcome that it belongs to, and a unit. Each may be absent."""

    role: str | None = None
    setting: str | None = None
    outcome: str | None = None
    unit: str = ""

    def within(self, outer: "Name") -> "Name":
        """This name, completed by that of an enclosing key."""
        return Name(*(own or other for own, other in zip(self, outer, strict=True)))  # type: ignore[arg-type]

    @property
    def known(self) -> bool:
        return any(self[:3])

    @property
    def measured(self) -> bool:
        """Whether the cells are the measurement itself, as under "counts" or "XX"."""
        return self.role in MEASURED or (self.known and not self.role)

    @property
    def per_second(self) -> bool:
        return self.unit in _RATES or self.role == "rate"

    def scale(self, source: str) -> float:
        """The unit, in seconds, degrees, hertz or plain numbers."""
        units = _UNITS.get(self.role, _RATES | _PLAIN)
        if self.unit and self.unit not in units:
            expected = ", ".join(units)
            raise ValueError(f"{quoted(source)} has the unknown unit {self.unit!r}: expected {expected}.")
        return units.get(self.unit, 1)


@functools.lru_cache(maxsize=4096)
def letters(cell: str) -> str:
    """A label without its decoration: "<x x>", "X⊗X" and "H810V1310" are "XX", "XX" and "HV"."""
    name = re.sub(r"[\s<>⟨⟩|⊗*_,/]", "", cell).upper()
    return re.sub(rf"^([{PHOTONS}])\d+([{PHOTONS}])\d+$", r"\1\2", name)


def is_label(cell: str) -> bool:
    """Whether the cell names a Pauli observable, on any number of qubits, or a pair of polarisations."""
    return bool(re.fullmatch(rf"[IXYZ]{{2,}}|[{PHOTONS}]{{2}}", letters(cell)))


def _role(words: str) -> str | None:
    return _ROLE_OF.get(re.sub(r"[\s_.#-]", "", words.lower().replace("+/-", "±")))


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> Name:
    """Read a name such as "time (ms)", "XX_error" or "n01". Case and spacing do not matter."""
    if len(name) > 1000:
        return Name()
    if match := re.fullmatch(rf"(?i)(?:([a-z]*?)[ _(]?)({_OUTCOME})\)?", name):
        role = {"": None, "n": "counts", "c": "counts"}.get(match[1].lower(), _role(match[1]) or "unknown")
        if role != "unknown":
            return Name(role, outcome=match[2])
    if name == "#":
        return Name("index")
    if re.fullmatch(r"[\d ]+|0x[\da-fA-F]+", name):
        return Name(outcome=name)
    unit = ""
    if (match := re.fullmatch(r"(.*?)\s*[(\[]([^()\[\]]*)[)\]]", name)) and not is_label(match[2]):
        name, unit = match[1], re.sub(r"[\s^]|^-$", "", match[2].lower())
    elif (match := re.fullmatch(r"(?i)(.*?)[ _]*(/ ?s|per[ _]s\w*|%|(?<![^ _])[^\W_]+)", name)) and (
        word := re.sub(r"(/ ?|per.)s.*", "/s", match[2].lower())
    ) in _ANY_UNIT:
        name, unit = match[1] or "rate" * (word in _RATES), word
    unit = re.sub(r"^(counts|pairs)(?=/|per)", "", unit)
    if role := _role(name):
        return Name(role, unit=unit)
    if is_label(name):
        return Name(setting=letters(name), unit=unit)
    if match := re.fullmatch(r"[dsΔδ]([IXYZ]{2})", name):
        return Name("error", match[1], unit=unit)
    words = re.split(r"[\W_]+", name.replace("±", " error ").strip())
    labels = [word for word in words if is_label(word)]
    role = _role("".join(word for word in words if word not in labels))
    if len(labels) != 1 or role not in (*MEASURED, "error", "shots", "time", "accidentals", "efficiency"):
        return Name(unit=unit)
    photons = words[0] in "Nn" and letters(labels[0])[0] in PHOTONS  # N_HH is a count.
    return Name("counts" if photons else role, letters(labels[0]), unit=unit)


@functools.lru_cache(maxsize=4096)
def suspicious(name: str) -> bool:
    """Whether an unknown name may be a mistyped label, or stand for statistics, a unit or a correction."""
    hints = r"err|shot|std|sigma|uncert|varian|effic|accid|backgr|dark|readout|expos|integrat|dwell|subtract"
    labels = rf"^([XYZ][A-Z]|[A-Z][XYZ])$|(?<![A-Z])([XYZ]{{2}}|[{PHOTONS}]{{2}})(?![A-Z])"
    return bool(re.search(hints, name.lower()) or re.search(labels, name))


class Columns:
    """The user's own description of a file, as in "setting=comment,counts=pairs,time(ms)=gate"."""

    def __init__(self, text: str | None) -> None:
        self.roles: dict[str, Name] = {}
        for part in re.split(r",(?=[^,]*=)", text) if text else ():
            role, _, name = (side.strip() for side in part.partition("="))
            if not name or not meaning(role).known:
                roles = ", ".join(dict.fromkeys(_ROLE_OF.values()))
                raise ValueError(
                    f"--columns has {quoted(part)}, but expected ROLE=NAME with a label or one of {roles}."
                )
            self.roles[name.lower()] = meaning(role)
        self.named = {name.role for name in self.roles.values()}
        # Naming the measured numbers describes the whole file. Otherwise it amends the usual names.
        self.whole = any(name.measured for name in self.roles.values())

    def given(self, name: str) -> Name | None:
        """What the user says of this name, which may be written without its unit."""
        if not self.roles:
            return None
        found = self.roles.get(name.lower()) or self.roles.get(re.sub(r"\s*[(\[].*", "", name.lower()))
        return found and found.within(Name(unit=meaning(name).unit))

    def meaning(self, name: str) -> Name:
        return self.given(name) or meaning(name)

    def check(self, names: Collection[str]) -> None:
        """Refuse a description that names something which is not among the file's `names`."""
        seen = {given[:3] for name in names if (given := self.given(name))}
        for name, role in self.roles.items():
            if role.role != "ignore" and role[:3] not in seen:
                raise ValueError(f"--columns names {quoted(name)}, but the file has {quoted(*names)}.")

    def leaves_out(self, name: Name) -> bool:
        """Whether a column that the user did not name is ignored. Labels are kept unless others are named."""
        if name.role in self.named - {None, "state"} and not (name.setting or name.outcome):
            return True
        return self.whole and name.known and name.role not in (*LABELS, "state", "bit_order")
