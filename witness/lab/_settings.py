"""From a row's labels to what was measured: the qubits, their analysers' axes, and which detectors fired."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from witness.lab._cells import number, quoted
from witness.lab._entries import Entry
from witness.lab._names import PHOTONS, is_label

# A Bloch vector; zero stands for the identity.
Axis = tuple[float, ...]
AXES: dict[str, Axis] = {"I": (0, 0, 0), "X": (1, 0, 0), "Y": (0, 1, 0), "Z": (0, 0, 1)}

_SIDES = ("first", "second")
_LETTERS = re.compile("[IXYZ]{2,}")
_PYQUIL = re.compile(r"(?i)(?:(.{0,500})(?:→|->))? ?\((-?)1(?:\.0)?[-+]0j\)\s*\*\s*((?:[XYZ]\d{1,4})+|I)")


class Setting(NamedTuple):
    """What one entry measures.

    Attributes:
        axes: The Bloch vector of each qubit's analyser.
        signs: Which detector fired on each side, +1 or -1.
        projector: Whether the label itself gives the signs, as "HV" does.
        factor: The sign that pyQuil writes before an operator.
    """

    axes: tuple[Axis, ...]
    signs: tuple[int, ...] = (1, 1)
    projector: bool = False
    factor: int = 1


def bit_order(name: str) -> str:
    if (order := name.lower()) not in ("left", "right", "qiskit"):
        raise ValueError(f"the bit order is {quoted(name)}, but it must be left, right or qiskit.")
    return order


def preparation(label: str) -> str:
    """The input state of a pyQuil setting such as "Z0_0 * Z0_1→(1+0j)*X0Y1"."""
    return (match[1] or "").strip() if (match := _PYQUIL.fullmatch(label)) else ""


class Reader:
    """Reads the labels of one state, and notes the conventions that it had to use."""

    def __init__(
        self, entries: Sequence[Entry], qubits: tuple[int, ...], order: str | None, flip_r: bool
    ) -> None:
        self.qubits, self.order, self.flip_r = qubits, order, flip_r
        self.notes: dict[str, None] = {}
        self.unsure = False  # Whether the bits might belong to the letters the other way round.
        terms = [match[3] for entry in entries if (match := _PYQUIL.fullmatch(entry.setting))]
        self.pyquil = qubits or sorted({int(n) for term in terms for n in re.findall(r"\d+", term)})
        angles = [abs(self._angle(e, side) or 0) for e in entries if ";" in e.setting for side in _SIDES]
        if 0 < max(angles, default=0) <= 2 * np.pi:
            raise ValueError("such small angles may be radians: write (rad) after their names.")

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    def setting(self, entry: Entry) -> Setting | None:
        """What the entry measures; None if it is the value of an operator on other qubits too."""
        label, where = entry.label, entry.number.where
        photons = entry.outcome is None and len(label) == 2 and label[0] in PHOTONS and label[1] in PHOTONS
        if self.qubits and (photons or ";" in label):
            raise ValueError("--qubits picks from a register, but these are two analysers: leave it out.")
        if photons:
            return self._photons(label)
        found = self._analysers(entry) if ";" in label else self._paulis(entry, label, where)
        if found is None or entry.outcome is None:
            return found
        if AXES["I"] in found.axes:
            raise ValueError(f"{where}: outcomes need X, Y or Z on both qubits, but found {label}.")
        return found._replace(signs=self._signs(entry.outcome, len(label) if is_label(label) else 2, where))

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

    def _paulis(self, entry: Entry, label: str, where: str) -> Setting | None:
        """The pair's letters, from a plain label or from one of pyQuil's."""
        factor = 1
        pair: tuple[int, ...] = (0, 1)
        if _LETTERS.fullmatch(label):
            # Two letters in a larger register are the pair's own, in the order of `qubits`.
            if self.qubits and (len(label) > 2 or max(self.qubits) == 1):
                pair, side = self.qubits, "right" if self.order == "qiskit" else "left"
                label = label[::-1] if side == "right" else label
                self.note(f"The qubits are {[*pair]}, with a label's 0 on the {side}.")
            if max(pair) >= len(label):
                raise ValueError(f"{where}: --qubits names {max(pair)}, but the last is {len(label) - 1}.")
            paulis, size = dict(enumerate(label)), 2 if self.qubits else len(label)
        elif match := _PYQUIL.fullmatch(entry.setting):
            self.note(f"The qubits are pyQuil's {' and '.join(map(str, self.pyquil))}, in that order.")
            paulis = {int(k): letter for letter, k in re.findall(r"([XYZ])(\d+)", match[3].upper())}
            pair, size, factor = (*self.pyquil, -1, -1)[:2], len(self.pyquil), -1 if match[2] else 1
        else:
            expected = "two of I X Y Z" + ("" if entry.outcome else ", or two of H V D A R L")
            raise ValueError(f"{where}: unknown label {quoted(entry.setting)}: expected {expected}.")
        if size > 2:
            count = "three" if size == 3 else size
            raise ValueError(f"{where}: this is on {count} qubits: pick two, from 0, with --qubits 0,1.")
        axes = tuple([AXES[paulis.pop(k, "I")] for k in pair])
        return Setting(axes, factor=factor) if entry.outcome or {*paulis.values()} <= {"I"} else None

    def _signs(self, outcome: str, width: int, where: str) -> tuple[int, ...]:
        """The pair's two results. A spreadsheet turns 01 into 1, and Qiskit may say 0x1, or 1."""
        pair = self.qubits or (0, 1)
        cell = re.sub(r"(?<=[-+])1|[ _,()|<>]", "", outcome.lower()).translate(str.maketrans("pm", "+-"))
        if re.fullmatch(r"0x[\da-f]{1,40}|[0-3]", cell):
            size = max(width, 1 + max(pair))
            if (len(cell) == 1 and size > 2) or (self.order == "left" and size > width):
                raise ValueError(f"{where}: write the outcome {quoted(outcome)} with all its bits.")
            cell = f"{int(cell, 16):0{size}b}"
        fits = len(cell) > max(pair) and (len(cell) == width or (width == 2 and self.qubits))
        if not fits or not re.fullmatch("[01]+|[-+]+", cell):
            raise ValueError(
                f"{where}: unknown outcome {quoted(outcome)}: expected two bits or two signs, "
                "or one for each qubit of a register with --qubits."
            )
        backwards = self.order == "qiskit" and bool(self.qubits)
        if cell.isdigit():
            if self.qubits and not self.order:
                raise ValueError("--qubits needs the place of bit 0: pass --bit-order left, right or qiskit.")
            backwards = self.order in ("right", "qiskit")
            self.unsure |= self.order in (None, "qiskit") and width == 2 and set(self.qubits) != {0, 1}
            if not self.unsure:
                self.note(f"Bits are counted from the {'right' if backwards else 'left'}.")
        return tuple(1 if cell[~k if backwards else k] in "0+" else -1 for k in pair)
