"""A simulated lab's data, written in each format that `witness check` reads."""

import csv
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import witness
from benchmarks.labs import FAULTS, JAMES, KETS, NINE, PHOTONS, Count, Lab, Options, analyser, projector


def _csv(path: Path, rows: list[dict[str, Any]], separator: str = ",", encoding: str = "utf-8") -> None:
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)


def _bases(records: list[Count]) -> list[list[Count]]:
    return [records[n : n + 4] for n in range(0, len(records), 4)]


def _correlator(basis: list[Count]) -> tuple[float, int]:
    total = max(sum(record.pairs for record in basis), 1)
    return float(np.dot([1, -1, -1, 1], [record.pairs for record in basis]) / total), total


def _outcome_table(lab: Lab, path: Path, settings: Sequence[str] = NINE) -> Options:
    rows = [
        {"setting": r.a + r.b, "outcome": r.bits, "counts": r.pairs} | lab.extras(r)
        for r in lab.count(settings, True)
    ]
    _csv(path, rows)
    return {}


def _probabilities(lab: Lab, path: Path) -> Options:
    rows = []
    for basis in _bases(lab.count(NINE, True)):
        total = _correlator(basis)[1]
        shares = {f"p{r.bits}": f"{r.pairs / total:.6f}" for r in basis}
        rows.append({"basis": basis[0].a + basis[0].b, **shares, "shots": total})
    _csv(path, rows, "\t", "utf-16")
    return {"bit_order": "left"}


def _qiskit(lab: Lab, path: Path, filler: str = "") -> Options:
    """Counts under Qiskit's own Pauli labels, with qubit 0 on the right. `filler` is an idle qubit."""
    counts = {
        basis[0].b + filler + basis[0].a: {
            r.bits[1] + "0" * len(filler) + r.bits[0]: r.pairs for r in basis if r.pairs
        }
        for basis in _bases(lab.count(NINE, True))
    }
    path.write_text(json.dumps({"bit_order": "qiskit", "counts": counts}))
    return {"qubits": (0, 1 + len(filler))}


def _dictionary(lab: Lab, path: Path) -> Options:
    """Counts with no word of their bit order, which is either."""
    step = lab.rng.choice([1, -1])
    counts = {
        b[0].a + b[0].b: {r.bits[::step]: r.pairs for r in b if r.pairs}
        for b in _bases(lab.count(NINE, True))
    }
    path.write_text(json.dumps(counts))
    return {"bit_order": "left" if step > 0 else "right"} if "stated" in lab.fault else {}


def _qiskit_experiments(lab: Lab, path: Path) -> Options:
    circuits: list[dict[str, Any]] = []
    for basis in _bases(lab.count(NINE, True)):
        about = {
            "clbits": [0, 1],
            "cond_clbits": None,
            "m_idx": ["ZXY".index(s) for s in (basis[0].a, basis[0].b)],
        }
        circuits.append({"counts": {r.bits[::-1]: r.pairs for r in basis if r.pairs}, "metadata": about})
    if lab.fault == "stated readout error":  # As `MitigatedStateTomography` calibrates it.
        confusion = np.kron(*([[1 - p, q], [p, 1 - q]] for p, q in lab.readout))
        for state, shares in (("00", confusion[:, 0]), ("11", confusion[:, 3])):
            counts = dict(
                zip(
                    ("00", "10", "01", "11"),
                    lab.rng.multinomial(int(lab.pairs), shares).tolist(),
                    strict=True,
                )
            )
            circuits.insert(
                0, {"counts": counts, "metadata": {"composite_metadata": [{"state_label": state}]}}
            )
    path.write_text(json.dumps(circuits))
    return {"readout": None}


def _photons(lab: Lab, path: Path, settings: Sequence[str] = NINE, labels: Sequence[str] = ()) -> Options:
    records = [r for r in lab.count(settings, False) if r.label in labels or not labels]
    _csv(path, [{"setting": r.label, "counts": r.pairs} | lab.extras(r) for r in records], ";", "cp1252")
    return {}


def _workbook(lab: Lab, path: Path) -> Options:
    import openpyxl

    rows = [
        {"Alice": r.label[0], "Bob": r.label[1], "Coincidences": r.pairs} | lab.extras(r)
        for r in lab.count(NINE, False)
    ]
    book = openpyxl.Workbook()
    for row in (["Tomography"], list(rows[0]), *(list(row.values()) for row in rows)):
        book.worksheets[0].append(row)
    book.save(path)
    return {}


def _rates(lab: Lab, path: Path) -> Options:
    rows = [
        {"setting": r.label, "rate (Hz)": 50 * r.pairs / r.seconds, "time (ms)": 20 * r.seconds}
        | ({"accidentals (Hz)": 50 * r.accidentals} if lab.fault == "accidentals" else {})
        for r in lab.count(NINE, False)
    ]
    _csv(path, rows)
    return {}


def _logger(lab: Lab, path: Path) -> Options:
    """Rates less their accidentals, with errors by the square root, under a logger's own names."""
    rows = [
        {
            "clock": n,
            "pairs": (r.pairs - r.accidentals) / r.seconds / 8,
            "u": (r.pairs + r.accidentals) ** 0.5 / r.seconds / 8,
            "tag": r.label,
        }
        for n, r in enumerate(lab.count(NINE, False))
    ]
    _csv(path, rows)
    return {"columns": "setting=tag,rate=pairs,error=u"}


def _angles(lab: Lab, path: Path) -> Options:
    records = lab.count(list(itertools.product((0.0, 45.0), (22.5, 67.5))), False)
    rows = [
        {"alpha": r.a + 90 * r.outcome[0], "beta": r.b + 90 * r.outcome[1], "counts": r.pairs} | lab.extras(r)
        for r in records
    ]
    _csv(path, rows)
    return {}


def _kwiat(lab: Lab, path: Path) -> Options:
    """Two detectors a side. Singles and the window of its conf file give the accidentals."""
    singles = round((3 * lab.size * lab.pairs / 1e-9) ** 0.5) * (lab.fault == "accidentals")
    rows = [
        [b[0].seconds, *[singles] * 4, *(r.pairs for r in b), *analyser(b[0].a, 0), *analyser(b[0].b, 0)]
        for b in _bases(lab.count(NINE, True))
    ]
    path.write_text(f"tomo_input={rows}\n")
    stated = np.kron(*lab.efficiency).tolist() if lab.fault == "stated efficiencies" else 0
    path.with_name("conf").write_text(f"conf.Efficiency={stated};\nconf['Window'] = [1, 1, 1, 1]\n")
    return {"efficiency": None}


def _kwiat_json(lab: Lab, path: Path) -> Options:
    singles = round((3 * lab.size * lab.pairs / 1e-9) ** 0.5) * (lab.fault == "accidentals")
    data = [
        {"basis": list(r.label), "integration_time": r.seconds, "counts": [singles, singles, r.pairs]}
        for r in lab.count(NINE, False)
    ]
    kets = {name: list(map(str, ket)) for name, ket in KETS.items()}
    path.write_text(
        json.dumps({"n_qubits": 2, "coincidence_window": [1], "measurement_states": kets, "data": data})
    )
    return {}


def _values(lab: Lab, path: Path) -> Options:
    """Correlators alone, with the errors that sqrt(variance / n) gives: 0 when all shots agree."""
    found = {b[0].a + b[0].b: _correlator(b) for b in _bases(lab.count(NINE, True))}
    _csv(
        path,
        [
            {"observable": name, "value": v, "error": ((1 - v * v) / n) ** 0.5}
            for name, (v, n) in found.items()
        ],
    )
    return {}


def _pyquil(lab: Lab, path: Path) -> Options:
    found = {f"Z0_0 * Z0_1→(-1+0j)*{b[0].a}0{b[0].b}1": _correlator(b) for b in _bases(lab.count(NINE, True))}
    _csv(path, [{"setting": name, "expectation": -v, "total_counts": n} for name, (v, n) in found.items()])
    return {}


def _visibilities(lab: Lab, path: Path) -> Options:
    found = {PHOTONS[b[0].a]: _correlator(b) for b in _bases(lab.count(("ZZ", "XX", "YY"), True))}
    _csv(
        path, [{"basis": name, "visibility (%)": 100 * abs(v), "shots": n} for name, (v, n) in found.items()]
    )
    return {}


def _matrix(lab: Lab, path: Path) -> Options:
    """The density matrix by linear inversion."""
    bases = _bases(lab.count(NINE, True))
    totals = [_correlator(basis)[1] for basis in bases]
    rho = sum(
        r.pairs
        / total
        * np.kron(*(projector(analyser(s, k)) - np.eye(2) / 3 for s, k in zip(r[:2], r.outcome, strict=True)))
        for basis, total in zip(bases, totals, strict=True)
        for r in basis
    )
    with path.open("wb") as file:
        np.save(file, rho / np.trace(rho))
    return {"shots": min(totals)}


class Format(NamedTuple):
    """A writer, which returns the options that its file needs, and the faults that it is tried with.

    The file holds evidence of the faults in `shown`, and none of those in `hidden`. With `fewest` pairs a
    basis, a Werner state of visibility 0.8 is still expected to be proved.
    """

    write: Callable[[Lab, Path], Options]
    shown: tuple[str, ...]
    hidden: tuple[str, ...] = ("readout error",)
    fewest: int = 300


_EVIDENT = tuple(fault for fault in FAULTS if fault != "readout error")
_BARE = ("few shots", "flicker", "drift", "accidentals")
_UNSEEN = ("unequal detectors", "readout error")
FORMATS = {
    "outcomes, 9 settings": Format(_outcome_table, _EVIDENT),
    "outcomes, 3 settings": Format(
        lambda lab, path: _outcome_table(lab, path, ("ZZ", "XX", "YY")),
        tuple(fault for fault in _EVIDENT if fault not in _UNSEEN),
        _UNSEEN,
    ),
    "probabilities": Format(_probabilities, _EVIDENT[:-1]),
    "Qiskit's labels": Format(_qiskit, _EVIDENT[:-1]),
    "Qiskit register": Format(lambda lab, path: _qiskit(lab, path, "I"), _EVIDENT[:-1]),
    "counts of no stated bit order": Format(_dictionary, _EVIDENT[:-1]),
    "Qiskit Experiments": Format(_qiskit_experiments, _EVIDENT[:-1]),
    "36 projectors": Format(_photons, _EVIDENT),
    "12 projectors": Format(lambda lab, path: _photons(lab, path, ("ZZ", "XX", "YY")), _EVIDENT),
    "8 projectors": Format(lambda lab, path: _photons(lab, path, ("ZZ", "XX")), _EVIDENT, fewest=1000),
    "16 projectors": Format(
        lambda lab, path: _photons(lab, path, labels=JAMES),
        tuple(fault for fault in _EVIDENT if fault not in _UNSEEN),
        _UNSEEN,
        fewest=10_000,
    ),
    "workbook": Format(_workbook, _EVIDENT),
    "rates and times": Format(_rates, _EVIDENT),
    "a logger's rates and errors": Format(_logger, _EVIDENT),
    "CHSH angles": Format(_angles, _EVIDENT, fewest=1000),
    "KwiatLab matrix and conf": Format(_kwiat, _EVIDENT),
    "KwiatLab JSON": Format(_kwiat_json, _EVIDENT),
    "values and errors": Format(_values, _BARE, _UNSEEN),
    "pyQuil": Format(_pyquil, _BARE, _UNSEEN),
    "visibilities": Format(_visibilities, _BARE, _UNSEEN),
    "density matrix": Format(_matrix, _BARE, _UNSEEN),
}


def read(name: str, lab: Lab, folder: Path) -> witness.Measurements:
    """Write the lab's data in the named format, and read it as its user would.

    A user whose column is refused by name says what it is. If it were dropped instead, nobody would.
    """
    path = folder / "data"
    options = lab.options() | FORMATS[name].write(lab, path)
    try:
        return witness.read_measurements(path, **options)[0]
    except ValueError as refusal:
        if "'gate'" not in str(refusal):
            raise
    return witness.read_measurements(path, columns="time=gate", **options)[0]
