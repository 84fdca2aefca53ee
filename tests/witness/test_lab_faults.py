"""Corrections, and the tests of the data's own redundancy, against simulated labs."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import witness
from benchmarks import lab_files, labs
from witness.lab._redundancy import examine
from witness.proofs import _region as region

LABELS = ("HH", "HV", "VH", "VV", "DD", "DA", "AD", "AA")


def simulated(name, rho, fault, seed, folder, pairs=None):
    lab = labs.Lab(rho, fault, np.random.default_rng(seed), lab_files.FORMATS[name].fewest)
    lab.pairs = pairs or lab.pairs
    return lab_files.read(name, lab, folder)


@pytest.mark.parametrize("name", lab_files.FORMATS)
def test_each_format_proves_a_werner_state_and_no_separable_one(name, tmp_path):
    for seed, fault in enumerate(lab_files.FORMATS[name].shown):
        rho = labs.werner(0.8) if seed % 2 else labs.separable(np.random.default_rng(seed))
        verdict = witness.certify(simulated(name, rho, fault, seed, tmp_path))
        assert (verdict.status == "entangled") == bool(seed % 2), fault


@pytest.mark.parametrize(
    "fault", ["stated efficiencies", "stated readout error", "accidentals", "unknown column"]
)
@pytest.mark.parametrize("name", ["outcomes, 9 settings", "36 projectors", "KwiatLab matrix and conf"])
def test_corrections_recover_the_state_within_their_intervals(name, fault, tmp_path):
    ket = np.array([0.8, 0.2j, -0.3, 0.48]) / np.linalg.norm([0.8, 0.2, 0.3, 0.48])
    rho = np.outer(ket, ket.conj())
    truth = witness.certify(rho).values
    data = simulated(name, rho, fault, 1, tmp_path, pairs=10**6)
    assert data.values == pytest.approx(truth, abs=0.015)
    down, up = data.widths(0.01 / 30)
    expected = data.operators @ [1, *truth.values()]
    assert ((data.estimates - down <= expected) & (expected <= data.estimates + up)).all()


@pytest.mark.parametrize(("pairs", "background"), [(3, 0), (10, 5), (100, 300), (10_000, 100)])
def test_intervals_on_corrected_counts_cover(pairs, background):
    rng, truth = np.random.default_rng(pairs), np.array([0.7, 0.1, 0.0, 0.2])
    data = witness.from_counts(
        {"ZZ": dict.fromkeys(("++", "+-", "-+", "--"), 9)}, efficiency=(1, 0.6, 1, 0.8)
    )
    counts, missed, runs = data.counts, np.zeros(2), 400
    for _ in range(runs):
        drawn = rng.poisson(pairs * truth * counts.exposure + background), rng.poisson(background, 4)
        one = dataclasses.replace(counts, counts=drawn[0] * 1.0, accidentals=drawn[1] * 1.0)
        if len(one.rows):
            (down, *_), (up, *_) = one.widths(0.05)
            missed += one.estimates()[0] - down > 0.8, one.estimates()[0] + up < 0.8
    assert (missed <= stats.binom.isf(0.001, runs, 0.05)).all()


@pytest.mark.parametrize("pairs", [3, 100, 10**5])
def test_the_ellipsoid_covers_the_means_of_projectors(pairs):
    rng, runs = np.random.default_rng(pairs), 300
    data = witness.from_counts({a + b: 9 for a in "HVDR" for b in "HVDR"})
    means, missed = pairs * np.linspace(0, 0.5, 16), 0
    for _ in range(runs):
        counts = dataclasses.replace(data.counts, counts=rng.poisson(means) * 1.0)
        one = witness.Measurements.of(counts)
        tests = region.Tests((), ellipsoid=1, box=1e-6)
        found = region.NestedRegions(one, tests, examine(one, 0.2, 0.01), 0).at(0.2)
        misses = (found.normals @ counts.rows @ (means * counts.weights) - found.limits)[32:]
        missed += np.linalg.norm(np.maximum(misses, 0) / (found.radii[32:].sum(1) + 1e-12)) > 1
    assert missed <= stats.binom.isf(0.001, runs, 0.2)
    assert missed > 0.1 * runs or pairs < 10**5  # With many counts it is tight.


def test_sixteen_projectors_need_few_pairs_and_survive_a_little_flicker(tmp_path):
    for seed in range(5):
        data = simulated("16 projectors", labs.werner(0.8), "few shots", seed, tmp_path, pairs=1200)
        assert witness.certify(data).status == "entangled"
    # A Werner state on the boundary, with DD counted while the source was 3% brighter.
    shares = {"HH": 4, "VV": 4, "DD": 4 * 1.03, "RR": 2, "HV": 2, "VH": 2}
    counts = {a + b: round(shares.get(a + b, 3) * 10**7) for a in "HVDR" for b in "HVDR"}
    verdict = witness.certify(witness.from_counts(counts))
    assert verdict.status == "undecided" and "--flicker" in verdict.advice
    assert witness.certify(witness.from_counts(counts, flicker=0)).status == "entangled"


def test_a_calibration_error_widens_the_intervals():
    counts = {name: {"00": 4000, "01": 1000, "10": 1000, "11": 4000} for name in ("XX", "ZZ")}
    for option, sure, unsure in (
        ("efficiency", "1,1,1,1", "1±0.3,1±0.3,1,1"),
        ("readout", "0,0,0,0", "0±0.03,0,0,0"),
    ):
        statuses = [
            witness.certify(witness.from_counts(counts, **{option: one})).status for one in (sure, unsure)
        ]
        assert statuses == ["entangled", "undecided"]


def test_unequal_detectors_are_named_and_are_no_evidence(tmp_path):
    lab = labs.Lab(labs.werner(1 / 3), "drift", np.random.default_rng(0), 0)
    lab.pairs, lab.efficiency = 10**7, np.array([[1, 0.6], [1, 0.7]])
    verdict = witness.certify(lab_files.read("outcomes, 9 settings", lab, tmp_path))
    assert verdict.status == "undecided" and "60% and 70%" in verdict.faults[0]
    # The correlators alone would have been a proof.
    assert verdict.values["XX"] - verdict.values["YY"] + verdict.values["ZZ"] > 1.03


def test_a_state_that_changes_between_settings_is_named():
    def counts(bias):
        return {"00": 2500 + bias, "01": 2500 + bias, "10": 2500 - bias, "11": 2500 - bias}

    table = {setting: counts(300 * (setting == "ZX")) for setting in labs.NINE}
    verdict = witness.certify(witness.from_counts(table, bit_order="left"))
    assert "drift between settings" in verdict.faults[-1]


def test_flicker_is_no_evidence_even_when_two_totals_agree_by_luck():
    # A dephased pair, with the four counts of DA off by 5%.
    counts = dict(zip(LABELS, (50_000, 0, 0, 50_000, 26_250, 23_750, 23_750, 26_250), strict=True))
    lucky = witness.certify(witness.from_counts({**counts, "HH": 50_100}))
    assert lucky.status == "undecided" and "--flicker" in lucky.advice
    stated = witness.certify(witness.from_counts(counts, flicker=0))
    assert stated.status == "entangled"
    uneven = witness.certify(witness.from_counts({**counts, "HH": 60_000}, flicker=0))
    assert uneven.status == "undecided" and "flickers or drifts" in uneven.faults[0]


def test_flicker_that_shows_only_as_an_unphysical_state_is_no_evidence():
    rng = np.random.default_rng(0)
    shares = {"HH": 4, "HV": 0, "VH": 0, "VV": 4}
    for _ in range(25):
        counts = {
            a + b: int(shares.get(a + b, 2) * 1e6 * rng.normal(1, 0.05)) for a in "HVDR" for b in "HVDR"
        }
        verdict = witness.certify(witness.from_counts(counts))
        assert verdict.status != "entangled" and "No quantum state fits" in verdict.faults[0]


def test_efficiencies_follow_the_bit_order_that_the_marginals_choose(tmp_path):
    lab = labs.Lab(np.diag([0.5, 0.3, 0.1, 0.1]), "drift", np.random.default_rng(0), 0)
    lab.pairs, lab.efficiency = 10**6, np.array([[1, 0.6], [1, 1]])
    for step in (1, -1):
        counts = {setting: {} for setting in labs.NINE}
        for record in lab.count(labs.NINE, True):
            counts[record.a + record.b][record.bits[::step]] = record.pairs
        values = witness.from_counts(counts, bit_order="qiskit", efficiency=(1, 0.6, 1, 1)).values
        assert [values[name] for name in ("ZI", "IZ", "XI")] == pytest.approx([0.6, 0.2, 0], abs=0.01)


def test_rounded_probabilities_are_no_evidence_however_many_the_shots():
    # XX + ZZ is 1.016 here, but the rounding allows 1.
    shares = {"XX": (0.36, 0.14, 0.14, 0.36), "ZZ": (0.39, 0.11, 0.10, 0.39)}
    table = {name: dict(zip(("++", "+-", "-+", "--"), one, strict=True)) for name, one in shares.items()}
    assert witness.certify(witness.from_counts({**table, "shots": 10**8})).status == "undecided"


def test_a_verdict_names_what_its_data_cannot_test(tmp_path):
    def reason(name, rho=None):
        rho = labs.werner(0.9) if rho is None else rho
        return witness.certify(simulated(name, rho, "few shots", 0, tmp_path, pairs=10**5)).reason

    assert "assuming equal detectors and a steady source" in reason("16 projectors")
    assert "equal detectors" in reason("outcomes, 3 settings")
    assert "equal detectors" not in reason("outcomes, 9 settings")
    assert "as these detectors saw it" in reason("36 projectors", labs.werner(0.1))
