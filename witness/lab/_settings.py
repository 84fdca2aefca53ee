"""From a row's labels to what was measured: the qubits, their analysers' axes, and which detectors fired."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from witness.lab._cells import number, quoted
from witness.lab._entries import Entry
from witness.lab._names import PHOTONS, is_label, letters

# A Bloch vector; zero stands for the identity.
Axis = tuple[float, ...]
AXES: dict[str, Axis] = {"I": (0, 0, 0), "X": (1, 0, 0), "Y": (0, 1, 0), "Z": (0, 0, 1)}

_SIDES = ("first", "second")
_ORDERS = {"left": "left", "big": "left", "right": "right", "little": "right", "qiskit": "qiskit"}
_PYQUIL = re.compile(r"(?i)(?:(.*)(?:→|->))?\s*\((-?)1(?:\.0)?[-+]0j\)\s*\*\s*((?:[XYZ]\d{1,4})+|I)")


class Setting(NamedTuple):
    """Two axes, the outcome's signs, whether the label itself gives those, and pyQuil's coefficient."""

    axes: tuple[Axis, ...]
    signs: tuple[int, ...] = (1, 1)
    projector: bool = False
    factor: int = 1


def bit_order(name: str) -> str:
    if not (order := _ORDERS.get(name.lower().removesuffix("endian").rstrip("-_ "))):
        raise ValueError(f"the bit order is {quoted(name)}, but it must be left, right or qiskit.")
    return order


def preparation(label: str) -> str:
    """The input state of a pyQuil setting such as "Z0_0 * Z0_1→(1+0j)*X0Y1"."""
    return (match[1] or "").strip() if len(label) < 500 and (match := _PYQUIL.fullmatch(label)) else ""


class Reader:
    """Reads the labels of one state, and notes the conventions that it had to use."""

    def __init__(
        self, entries: Sequence[Entry], qubits: tuple[int, ...], order: str | None, flip_r: bool
    ) -> None:
        self.qubits, self.order, self.flip_r = qubits, order, flip_r
        self.notes: dict[str, None] = {}
        self.unsure = False  # Whether the bits might belong to the letters the other way round.
        terms = [match[3] for entry in entries if (match := _PYQUIL.fullmatch(entry.setting[:500]))]
        self.pyquil = qubits or sorted({int(n) for term in terms for n in re.findall(r"\d+", term)})
        angles = [
            self._angle(entry, side) or 0 for entry in entries if ";" in entry.setting for side in _SIDES
        ]
        if 0 < np.abs(angles).max(initial=0) <= 2 * np.pi:
            raise ValueError(
                "the angles are so small that they may be radians: write (rad) after their names."
            )

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    def setting(self, entry: Entry) -> Setting | None:
        """What the entry measures; None if it is the value of an operator on other qubits too."""
        label = letters(entry.setting)
        photons = entry.outcome is None and len(label) == 2 and set(label) <= set(PHOTONS)
        if self.qubits and (photons or ";" in entry.setting):
            raise ValueError("--qubits picks from a register, but these are two analysers: leave it out.")
        if photons:
            return self._photons(label)
        found = self._analysers(entry) if ";" in entry.setting else self._paulis(entry, label)
        if found is None or entry.outcome is None:
            return found
        if AXES["I"] in found.axes:
            raise ValueError(
                f"{entry.number.where}: outcomes need X, Y or Z on both qubits, but found {label}."
            )
        return found._replace(signs=self._signs(entry, len(label) if is_label(label) else 2))

    def _photons(self, label: str) -> Setting:
        if set(label) & set("RL"):
            self.note("R is taken as -Y." if self.flip_r else "R is taken as +Y; --flip-r makes it -Y.")
        axes = AXES["Z"], AXES["X"], (0, -1 if self.flip_r else 1, 0)
        places = [PHOTONS.index(letter) for letter in label]
        return Setting(tuple(axes[k // 2] for k in places), tuple(1 - 2 * (k % 2) for k in places), True)

    def _analysers(self, entry: Entry) -> Setting:
        """Two angles, or two Bloch vectors."""
        axes, signs = [], []
        for side, cell in zip(_SIDES, entry.setting.split(";"), strict=False):
            if (angle := self._angle(entry, side)) is None:
                vector = np.array([number(part, entry.number.where) for part in cell.split()])
            else:
                vector = np.array([np.sin(np.radians(2 * angle)), 0, np.cos(np.radians(2 * angle))])
            # Rounding lets settings typed to different precision, and orthogonal pairs, be recognised.
            vector = (vector / np.linalg.norm(vector)).round(4)
            # Orthogonal projectors are the two outcomes of one setting.
            signs.append(1 if entry.outcome or tuple(vector) > (0, 0, 0) else -1)
            axes.append(tuple((signs[-1] * vector / np.linalg.norm(vector) + 0).tolist()))
        return Setting(tuple(axes), tuple(signs), projector=entry.outcome is None)

    def _angle(self, entry: Entry, side: str) -> float | None:
        """A polariser's angle in degrees, or None if the cell is a Bloch vector."""
        if (field := entry.take(side)) is None:
            raise ValueError(f"{entry.number.where}: unknown label {quoted(entry.setting)}.")
        if entry.repeat:
            return None
        self.note("Angles are those of linear polarisation from H, in degrees unless a unit says otherwise.")
        return number(field.text.rstrip("° "), field.where) * field.name.scale(field.source)

    def _paulis(self, entry: Entry, label: str) -> Setting | None:
        where, factor = entry.number.where, 1
        if match := _PYQUIL.fullmatch(entry.setting[:500]):
            self.note(f"The qubits are pyQuil's {' and '.join(map(str, self.pyquil))}, in that order.")
            paulis = {int(k): letter for letter, k in re.findall(r"([XYZ])(\d+)", match[3].upper())}
            pair, size, factor = [*self.pyquil, -1, -1][:2], len(self.pyquil), -1 if match[2] else 1
        elif re.fullmatch("[IXYZ]{2,}", label):
            # Two letters in a larger register are the pair's own, in the order of `qubits`.
            register = bool(self.qubits) and (len(label) > 2 or max(self.qubits) == 1)
            backwards = register and self.order == "qiskit"
            paulis, pair = (
                dict(enumerate(label[:: -1 if backwards else 1])),
                [*(self.qubits if register else (0, 1))],
            )
            size = 2 if register and max(pair) < len(label) else len(label)
            if register:
                self.note(
                    f"The qubits are {pair}, with a label's 0 on the {'right' if backwards else 'left'}."
                )
        else:
            photons = "" if entry.outcome else ", or two of H V D A R L"
            raise ValueError(
                f"{where}: unknown label {quoted(entry.setting)}: expected two of I X Y Z{photons}."
            )
        if size > 2:
            count = {3: "three", 4: "four", 5: "five"}.get(size, size)
            raise ValueError(
                f"{where}: this is on {count} qubits: pick two, counting from 0, with --qubits 0,1."
            )
        if entry.outcome is None and any(letter != "I" for k, letter in paulis.items() if k not in pair):
            return None
        return Setting(tuple(AXES[paulis.get(k, "I")] for k in pair), factor=factor)

    def _signs(self, entry: Entry, width: int) -> tuple[int, ...]:
        """The pair's two results. A spreadsheet turns 01 into 1, and Qiskit may say 0x1, or 1."""
        pair, written = self.qubits or (0, 1), entry.outcome or ""
        cell = re.sub(r"(?<=[-+])1|[ _,()|<>]", "", written.lower()).translate(str.maketrans("pm", "+-"))
        if re.fullmatch(r"0x[\da-f]{1,40}|[0-3]", cell):
            if (len(cell) == 1 and max(width - 1, *pair) > 1) or (
                self.order == "left" and max(pair) >= width
            ):
                raise ValueError(
                    f"{entry.number.where}: write the outcome {quoted(written)} with all its bits."
                )
            cell = f"{int(cell, 16):0{max(width, 1 + max(pair))}b}"
        fits = len(cell) == width > max(pair) or (width == 2 and bool(self.qubits) and len(cell) > max(pair))
        if not fits or not re.fullmatch("[01]+|[-+]+", cell):
            raise ValueError(
                f"{entry.number.where}: unknown outcome {quoted(written)}: expected two bits or two signs, "
                "or one for each qubit of a register with --qubits."
            )
        bits = cell.isdigit()
        if bits and self.qubits and not self.order:
            raise ValueError("--qubits needs to know where bit 0 is: pass --bit-order left, right or qiskit.")
        backwards = (
            self.order in ("right", "qiskit") if bits else self.order == "qiskit" and bool(self.qubits)
        )
        self.unsure |= bits and self.order in (None, "qiskit") and width == 2 and set(self.qubits) != {0, 1}
        if bits and not self.unsure:
            self.note(f"Bits are counted from the {'right' if backwards else 'left'}.")
        return tuple(1 if cell[~k if backwards else k] in "0+" else -1 for k in pair)
