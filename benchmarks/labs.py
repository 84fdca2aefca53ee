"""A simulator of labs with faults. `benchmarks.lab_files` writes its data.

The physics shares no code with `witness`: outcomes come from kets and density matrices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Generator = np.random.Generator
Options = dict[str, Any]

FAULTS = (
    "few shots",
    "unequal detectors",
    "stated efficiencies",
    "flicker",
    "drift",
    "accidentals",
    "readout error",
    "stated readout error",
    "unknown column",
)
KETS: dict[str, Any] = {"H": [1, 0], "V": [0, 1], "D": [1, 1], "A": [1, -1], "R": [1, 1j], "L": [1, -1j]}
PHOTONS = {"Z": "HV", "X": "DA", "Y": "RL"}
_OUTCOMES = ((0, 0), (0, 1), (1, 0), (1, 1))
JAMES = "HH HV VV VH RH RV DV DH DR DD RD HD VD VL HL RL".split()  # noqa: SIM905
NINE = tuple(a + b for a in "ZXY" for b in "ZXY")


def projector(ket: Any) -> np.ndarray:
    return np.outer(ket, np.conj(ket)) / np.vdot(ket, ket).real


def werner(visibility: float) -> np.ndarray:
    return visibility * projector([1, 0, 0, 1]) + (1 - visibility) * np.eye(4) / 4


def separable(rng: Generator) -> np.ndarray:
    """A state on the boundary of the separable ones: aligned with the analysers, or turned at random."""

    def ket(size: int) -> np.ndarray:
        return rng.normal(size=(size, 2)) @ [1, 1j]

    def dephased(first: str, second: str) -> np.ndarray:
        return np.mean([projector(np.kron(KETS[a], KETS[b])) for a, b in zip(first, second, strict=True)], 0)

    kind, weights = rng.integers(6), rng.dirichlet(np.ones(3))
    pairs = np.array([dephased("HV", "HV"), dephased("DA", "DA"), dephased("RL", "LR")])
    if kind == 0:
        rho = pairs[rng.integers(3)]
    elif kind == 1:
        rho = np.tensordot(weights, pairs, 1)
    elif kind == 2:
        rho = np.tensordot(weights[:2] / weights[:2].sum(), pairs[:2], 1)
    elif kind == 3:
        return projector(np.kron(ket(2), ket(2)))
    elif kind == 4:
        share = rng.uniform(0.5, 1)
        return share * projector(np.kron(ket(2), ket(2))) + (1 - share) * projector(np.kron(ket(2), ket(2)))
    else:
        rho = projector(ket(4))
        least = np.linalg.eigvalsh(rho.reshape(2, 2, 2, 2).swapaxes(1, 3).reshape(4, 4))[0]
        return (rho - least * np.eye(4)) / (1 - 4 * least)
    turn = np.kron(*(np.linalg.qr(ket(4).reshape(2, 2))[0] for _ in range(2)))
    return turn @ rho @ turn.conj().T if rng.random() < 0.3 else rho


class Count(NamedTuple):
    """One pair of detectors' record. `a` and `b` are the settings, and `outcome` which detectors fired."""

    a: Any
    b: Any
    outcome: tuple[int, int]
    pairs: int
    efficiency: float
    accidentals: int
    seconds: float

    @property
    def label(self) -> str:
        return PHOTONS[self.a][self.outcome[0]] + PHOTONS[self.b][self.outcome[1]]

    @property
    def bits(self) -> str:
        return "".join(map(str, self.outcome))


def analyser(setting: str | float, outcome: int) -> Any:
    if isinstance(setting, str):
        return KETS[PHOTONS[setting][outcome]]
    angle = np.radians(setting + 90 * outcome)
    return [np.cos(angle), np.sin(angle)]


class Lab:
    """A source and one fault, at a size drawn at random. A lab has `pairs` pairs for each basis."""

    def __init__(self, rho: np.ndarray, fault: str, rng: Generator, fewest: int) -> None:
        self.rho, self.fault, self.rng = rho, fault, rng
        self.pairs = fewest * rng.uniform(1, 3) if fault == "few shots" else 10 ** rng.uniform(3.3, 5.5)
        self.efficiency, self.readout = np.ones((2, 2)), np.zeros((2, 2))
        if fault in ("unequal detectors", "stated efficiencies"):
            self.efficiency[[0, 1], rng.integers(2, size=2)] = rng.uniform(0.6, 1, 2)
        if "readout" in fault:
            self.readout = rng.uniform([0, 0.02], [0.03, 0.08], (2, 2))
        self.size = rng.uniform(0.01, 0.1)

    def count(self, settings: Sequence[Any], together: bool) -> list[Count]:
        """The four outcomes of each setting, counted together or one after another."""
        rng, records = self.rng, []
        steps = np.arange(4 * len(settings)) // (4 if together else 1)
        brightness = np.ones(len(steps))
        if self.fault == "flicker":
            brightness += self.size * rng.normal(size=len(steps))[steps]
        if self.fault == "drift":
            brightness += rng.choice([-1, 1]) * self.size * steps / steps.max()
        seconds = (
            rng.integers(1, 3, len(steps))[steps] if self.fault == "unknown column" else np.ones(len(steps))
        )
        background = (self.fault == "accidentals") * 3 * self.size * self.pairs
        confusion = np.kron(*([[1 - p, q], [p, 1 - q]] for p, q in self.readout))
        for n, (a, b) in enumerate(settings):
            ideal = [
                np.trace(projector(np.kron(analyser(a, i), analyser(b, j))) @ self.rho).real
                for i, j in _OUTCOMES
            ]
            for k, (share, (i, j)) in enumerate(
                zip(confusion @ np.maximum(ideal, 0), _OUTCOMES, strict=True)
            ):
                efficiency, time = self.efficiency[0, i] * self.efficiency[1, j], float(seconds[4 * n + k])
                mean = self.pairs * share * efficiency * brightness[4 * n + k] * time + background
                pairs, delayed = int(rng.poisson(mean)), int(rng.poisson(background))
                records.append(Count(a, b, (i, j), pairs, efficiency, delayed, time))
        return records

    def options(self) -> Options:
        """What the lab knows and no file holds. Calibrations are noisy, and come with their errors."""
        if self.fault == "stated efficiencies":
            return {"efficiency": [f"{x:.5f}±0.005" for x in self.rng.normal(self.efficiency.ravel(), 0.005)]}
        if self.fault == "stated readout error":
            found = np.abs(self.rng.normal(self.readout.ravel(), 0.002))
            return {"readout": [f"{x:.5f}±0.002" for x in found]}
        return {}

    def extras(self, record: Count, per: float = 1) -> dict[str, Any]:
        """The further columns of a count's row."""
        if self.fault == "accidentals":
            return {"accidentals": record.accidentals / per}
        return {"gate": record.seconds} if self.fault == "unknown column" else {}
