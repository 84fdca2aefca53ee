"""How many shots a proof needs, its error rate with few, and `witness plan`."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import witness
from benchmarks import labs, verdicts
from witness import certify


@pytest.mark.parametrize(("target", "allowed"), [("phi+", 1.15), (None, 1.8)])
@pytest.mark.parametrize("visibility", [0.36, 0.45, 0.65, 0.9])
def test_few_more_shots_than_the_textbook_test_suffice(visibility, target, allowed):
    shots = int(allowed * verdicts.textbook_shots(visibility))
    # Four runs in five have at least this many shots that agree with the Bell state.
    total = stats.binom.ppf(0.2, 3 * shots, (1 + visibility) / 2)
    means = 2 * ((total + np.arange(3)) // 3) / shots - 1
    values = dict(zip(verdicts.THREE, means * [1, -1, 1], strict=True))
    assert certify(values, shots=shots, target=target).status == "entangled"


def test_a_rotated_state_needs_half_the_shots_of_the_first_release():
    shots = verdicts.RELEASED[0.7] // 2
    found = [verdicts.rotated_trial(0.7, shots, np.random.default_rng(seed)) for seed in range(60)]
    assert found.count("entangled") >= 48


@pytest.mark.parametrize("shots", [1, 4, 8])
def test_the_exact_rate_of_false_proofs_is_within_the_confidence(shots):
    assert verdicts.exact_false_rate(shots, "phi+") <= 0.01


def test_a_bell_state_in_other_settings_needs_no_more_shots():
    usual = certify({"XX": 0.5, "YY": -0.5, "ZZ": 0.5}, shots=100).p_value
    assert certify({"XY": 0.5, "YX": 0.5, "ZZ": 0.5}, shots=100).p_value == pytest.approx(usual, rel=0.01)


def test_detectors_that_differ_too_little_to_show_are_no_evidence():
    # The noise-free counts of a polarised source on the boundary, with one detector a side 1.5% down.
    ket, shots = [np.cos(0.4), 0, 0, np.sin(0.4)], 10**5
    rho = (labs.projector(ket) + np.sin(0.8) / 2 * np.eye(4)) / (1 + 2 * np.sin(0.8))
    gains = np.kron([1, 0.985], [1, 0.985])
    means = {name: np.einsum("nij,ji->n", verdicts.outcomes(*name), rho).real * gains for name in labs.NINE}
    # Two standard errors of luck on top would then pass the target's test.
    means["XX"] += np.array([1, -1, -1, 1]) * 2 * (2.6 / shots) ** 0.5 / 4
    table = {
        name: dict(zip(("++", "+-", "-+", "--"), (shots * mean).round().tolist(), strict=True))
        for name, mean in means.items()
    }
    verdict = certify(witness.from_counts(table), target="phi+")
    assert (verdict.status, verdict.faults) == ("undecided", ())
    assert certify(verdict.values, shots=shots, target="phi+").status == "entangled"


def test_advice_promises_nothing_on_the_boundary():
    rng = np.random.default_rng(0)
    found = [certify(verdicts.counted(rng, labs.separable(rng), labs.NINE, 1000)) for _ in range(30)]
    assert all("no number of shots" in one.advice for one in found if not one.faults)
    assert sum(one.shots_factor is None for one in found) >= 24


def test_a_plan_has_the_power_that_it_states(run):
    plan = json.loads(run("plan psi- --visibility 0.5 --power 0.7 --json")[1])
    assert (plan["goal"], plan["settings"], plan["target"]) == ("entangled", ["XX", "YY", "ZZ"], "psi-")
    total = 3 * plan["shots"]
    exact = stats.binom.sf(stats.binom.isf(0.0085, total, 2 / 3), total, 0.75)
    assert exact == pytest.approx(0.7, abs=0.05) and exact == pytest.approx(plan["power"], abs=0.05)


def test_a_plan_picks_the_settings_that_suit_the_state(monkeypatch):
    monkeypatch.setattr("witness.proofs._plan._shots", lambda *_: (10, 0.8))
    assert witness.plan([1, 0, 0, 1j], visibility=0.6).settings == ("XY", "YX", "ZZ")
    assert witness.plan("phi+", visibility=0.7, settings="zz,xx").settings == ("XX", "ZZ")
    # A target saves shots at any confidence.
    assert witness.plan("phi+", visibility=0.8, settings="XX,ZZ", confidence=0.999999).target == "phi+"
    separable = witness.plan("phi+", visibility=0.1)
    assert (separable.goal, len(separable.settings), separable.target) == ("separable", 9, None)
    assert "would not show it" in str(witness.plan("phi+", visibility=0.45, settings="XX,ZZ"))


@pytest.mark.parametrize("state", [labs.werner(1 / 3), [0.6, 0.8j, 0, 0], np.diag([0.5, 0, 0, 0.5])])
def test_no_plan_settles_the_boundary(state):
    plan = witness.plan(state)
    assert plan.shots is None and "no number of shots" in str(plan)


def _earlier_run(rho, shots, seed):
    """Counts on all nine settings."""
    rng = np.random.default_rng(seed)
    axes = {"X": [[1, 1], [1, -1]], "Y": [[1, 1j], [1, -1j]], "Z": [[1, 0], [0, 1]]}
    counts = {}
    for name in witness.CORRELATORS:
        kets = np.kron(axes[name[0]], axes[name[1]])
        shares = np.abs(np.sum(kets.conj() @ rho * kets, 1))
        drawn = rng.multinomial(shots, shares / shares.sum()).tolist()
        counts[name] = dict(zip(("++", "+-", "-+", "--"), drawn, strict=True))
    return witness.from_counts(counts)


@pytest.mark.parametrize("seed", range(4))
def test_the_noise_in_a_run_of_a_product_state_earns_no_plan(seed):
    plan = witness.plan(_earlier_run(labs.projector([1, 1, 0, 0]), 2000, seed))
    assert plan.shots is None and "no number of shots" in str(plan)


def test_a_plan_from_an_undecided_run_names_its_condition(monkeypatch):
    monkeypatch.setattr("witness.proofs._plan._shots", lambda *_: (10, 0.8))
    plan = witness.plan(_earlier_run(labs.werner(0.42), 100, 1))
    assert plan.goal == "entangled" and "earlier run estimates" in plan.reason and "undecided" in plan.reason


def test_partial_values_are_not_called_separable():
    plan = witness.plan({"XX": 0.3, "ZZ": 0.3})  # Whether the source is entangled is left open.
    assert plan.goal is None and plan.reason.startswith("A separable state has these values")
    with pytest.raises(ValueError, match="settings has ZI"):
        witness.plan("phi+", settings="XX,ZI")


@pytest.mark.slow
def test_a_plan_reaches_the_wanted_power_and_little_more():
    plan = witness.plan(np.eye(4) / 4)  # Its power rises far more steeply than a single test's.
    assert 0.8 <= plan.power <= 0.85
    runs = [witness.certify(_earlier_run(np.eye(4) / 4, plan.shots, seed)).status for seed in range(100)]
    assert runs.count("separable") == pytest.approx(81, abs=12)


def test_a_polarised_source_is_not_blamed_on_the_detectors_alone():
    (fault,) = witness.certify(witness.from_counts({"ZZ": {"++": 790, "+-": 12, "-+": 11, "--": 200}})).faults
    assert "polarised source" in fault and "would correct it" not in fault


@pytest.mark.parametrize("ket", ["0.707,0,0,0.707j", "0,0.6,-0.8j,0", "0.6,0,0,0.48-0.64j"])
def test_a_target_is_printed_as_it_is_typed(ket):
    assert f"to {ket}\n" in str(witness.certify({"ZZ": 0.5}, shots=100, target=ket))


@pytest.mark.parametrize(
    ("rate", "verdict"), [(0, "met"), (0.004, "met"), (0.01, "MISSED"), (0.03, "MISSED")]
)
def test_the_suite_passes_a_rate_of_false_proofs_only_if_it_is_shown_to_be_low(rate, verdict):
    rng = np.random.default_rng(0)

    def tally(name, trial, count):
        false = int(rng.binomial(count, rate))
        return Counter(entangled=false, undecided=count - false)

    # With 600 trials and a true rate of 0.4%, the worst of 20 groups can exceed 1% by chance.
    groups = {str(n): {str(n): None} for n in range(20)}
    _, bound = verdicts.false_proofs("test", tally, groups, 600)
    assert bound.verdict == verdict and bound.value > 100 * rate
