"""Files from outside the project, where they are present."""

import json
from pathlib import Path

import pytest

import witness
from benchmarks import verdicts as figures

SHARED = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "lab-cases").exists(), reason="the lab files are not here")

PUBLISHED = {
    "james-2001": "james2001_counts.csv",
    "kwiat-two-detectors": "bell_psi_data.txt",
    "kwiat-16-settings": "pythoneval_video.txt",
    "twin-photons": "counts.csv",
    "rigetti": "bell-state-tomography.csv",
}


def check(name, **options):
    return [
        witness.certify(data) for data in witness.read_measurements(SHARED / "lab-cases" / name, **options)
    ]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_data(name):
    folder = SHARED / "lab-data"
    (data,) = witness.read_measurements(folder / name / PUBLISHED[name], flip_r=name == "james-2001")
    verdict = witness.certify(data)
    assert verdict.status == "entangled"
    expected = json.loads((folder / "expected.json").read_text())[name]["pauli"]
    assert verdict.values == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("name", ["2n_detector", "bell_state", "crosstalk_inefficiency"])
def test_kwiats_json_examples(name):
    (verdict,) = check(f"../lab-data/kwiat-json/{name}_example.json")
    assert verdict.status == "entangled"
    # That example's counts are a perfect Bell state's, which its own corrections contradict.
    assert bool(verdict.faults) == (name == "crosstalk_inefficiency")


@pytest.mark.parametrize(
    ("name", "options", "statuses", "words"),
    [
        ("two-states.csv", {}, "undecided undecided", ""),
        ("dwell.csv", {}, "undecided", "time from 'dwell'"),
        ("efficiencies.csv", {}, "undecided", "efficiency from 'efficiency'"),
        ("milliseconds.csv", {}, "undecided", "0.01 s"),
        ("rates.csv", {}, "undecided", "entangled if each setting was counted for"),
        ("sweep-shots.csv", {}, "undecided undecided", "shots from 'N'"),
        ("shots-in-title.csv", {}, "undecided", "shots from"),
        ("no-statistics.csv", {}, "undecided", "entangled if every value is right to 0.016"),
        ("two-outcomes.csv", {}, "undecided", "was not measured"),
        ("unequal-detectors.json", {}, "undecided", "70% and 70%"),
        ("accidentals.csv", {}, "entangled", "Accidentals are subtracted"),
        ("qiskit-labels.json", {}, "undecided", "ZI=+1.000  IX=+1.000"),
        ("unphysical.csv", {}, "entangled", "entangled: no quantum state fits"),
        ("probabilities.csv", {}, "entangled", ""),
        ("kwiat.json", {}, "entangled", "XX=+0.900"),
        ("rates-with-errors.csv", {}, "entangled", "the stated errors"),
        ("subtracted.csv", {}, "entangled", "the stated errors"),
        (
            "logger.csv",
            {"columns": "setting=comment,counts=pairs,error=pairs_sem"},
            "entangled",
            "'plate_deg'",
        ),
        ("wide.csv", {"columns": "state=QX"}, "entangled", ""),
        ("nested.json", {}, "entangled undecided", ""),
        ("chsh-angles.csv", {}, "entangled", "S = 2.54"),
        ("visibilities.csv", {}, "entangled", ""),
        ("matrix.npy", {"error": 0.01}, "entangled", ""),
        ("matrix.txt", {"error": 0.01}, "entangled", ""),
        ("register.json", {"qubits": "1,3"}, "entangled", ""),
    ],
)
def test_a_case(name, options, statuses, words):
    verdicts = check(name, **options)
    assert [verdict.status for verdict in verdicts] == statuses.split()
    assert words in str(verdicts[0])


def test_estimates_agree_with_qiskit_experiments_and_rigetti():
    assert {one.verdict for one in figures.published(SHARED)} == {"met"}


def test_qiskit_experiments_agrees_with_the_same_counts_by_label():
    assert check("qiskit-experiments.json")[0].values == pytest.approx(check("device.json")[0].values)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("logger.csv", "'pairs_sem'.*--columns"),
        ("wide.csv", "'QX'.*--columns"),
        ("three-qubits.csv", "three qubits.*--qubits"),
    ],
)
def test_a_refusal_shows_what_was_seen_and_the_option(name, message):
    with pytest.raises(ValueError, match=message):
        check(name)
