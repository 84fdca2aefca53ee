"""Estimates, bounds and p-values, against closed forms, SciPy and simulated coverage."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from scipy import optimize, stats

import witness
from benchmarks import labs, verdicts
from witness import certify

FIGURES = ("fidelity", "concurrence", "negativity", "chsh")
STATUSES = ("entangled", "separable", "undecided")


def bell_values(value, names=verdicts.THREE):
    return {name: -value if name == "YY" else value for name in names}


def test_a_werner_state_has_its_closed_forms():
    verdict = certify(labs.werner(0.8), exact=True)
    for name, expected in zip(FIGURES, (0.85, 0.7, 0.35, 0.8 * 8**0.5), strict=True):
        assert list(vars(getattr(verdict, name)).values()) == pytest.approx([expected] * 3)
    assert verdict.p_value is None and "to phi+, the nearest" in str(verdict)


def test_bounds_close_in_on_the_truth():
    rng = np.random.default_rng(0)
    for _ in range(25):
        rho = verdicts.random_state(rng)
        verdict = certify(rho, errors=1e-6)
        for name, value in verdicts.truth(rho, None).items():
            bounds = getattr(verdict, name)
            assert bounds.estimate == pytest.approx(value, abs=1e-3)
            # Near a state of low rank the concurrence moves as the square root of the error.
            slack = 0.05 if name == "concurrence" else 1e-4
            assert value - slack < bounds.low - 1e-6 <= value <= bounds.high + 1e-6 < value + slack


def test_partial_data_bounds_the_fidelity_as_on_paper():
    # With XX and ZZ alone, (XX + ZZ) / 2 <= F <= (1 + min(XX, ZZ)) / 2.
    verdict = certify({"XX": 0.9, "ZZ": 0.8}, exact=True, target="phi+")
    assert (verdict.fidelity.low, verdict.fidelity.high) == pytest.approx((0.85, 0.9), abs=1e-5)
    assert (verdict.concurrence.low, verdict.negativity.low) == pytest.approx((0.7, 0.35), abs=1e-5)
    assert verdict.chsh.low == pytest.approx(2 * np.hypot(0.9, 0.8), abs=1e-4)
    assert verdict.state is None
    assert certify({"ZI": 0.96}, exact=True).concurrence.high == pytest.approx(0.28, abs=1e-5)


@pytest.mark.parametrize("form", ["counts", "shots", "errors", "projectors"])
def test_all_bounds_cover_together_and_agree_with_the_verdict(form):
    found = Counter(verdicts.coverage_trial(form, 0.9, np.random.default_rng(seed)) for seed in range(60))
    assert not found["contradiction"]
    assert sum(found[status] for status in STATUSES) >= 54


def test_the_nearest_state_does_not_flatter_white_noise():
    rng = np.random.default_rng(0)
    found = [certify(verdicts.counted(rng, np.eye(4) / 4, labs.NINE, 30)).fidelity for _ in range(20)]
    assert min(one.estimate for one in found) > 0.25 > max(one.low for one in found)


def test_the_state_maximises_the_likelihood():
    rng = np.random.default_rng(0)
    for rho, shots in ((labs.werner(1), 50), (verdicts.random_state(rng), 2000)):
        data = verdicts.counted(rng, rho, labs.NINE, shots)
        projectors = np.concatenate([verdicts.outcomes(*name) for name in labs.NINE])

        def cost(state, counts=data.counts.counts, projectors=projectors):
            return -counts @ np.log(np.einsum("nij,ji->n", projectors, state).real + 1e-300)

        def state(x):
            root = x.reshape(4, 4, 2) @ [1, 1j]
            return root @ root.conj().T / (x @ x)

        best = optimize.minimize(lambda x: cost(state(x)), rng.normal(size=32))
        found = certify(data).state
        assert cost(found) < best.fun + 1e-3 and np.linalg.eigvalsh(found)[0] >= 0
        np.testing.assert_allclose(found, state(best.x), atol=2e-3)


@pytest.mark.parametrize(("target", "share"), [("phi+", 0.85), (None, 0.125)])
@pytest.mark.parametrize("ups", [70, 74, 76, 80])
def test_the_p_value_is_a_binomial_tail_over_its_share(target, share, ups):
    verdict = certify(bell_values(ups / 50 - 1), shots=100, target=target)
    tail = stats.binomtest(3 * ups, 300, 2 / 3, alternative="greater").pvalue / share
    assert verdict.p_value == pytest.approx(tail if tail < 0.5 else 1, rel=0.01)
    assert (verdict.status == "entangled") == (tail < 0.01)


def test_a_wrong_target_is_explained():
    verdict = certify(bell_values(0.9), shots=1000, target="psi-")
    assert verdict.status == "entangled" and verdict.fidelity.high < 0.06
    assert "does not rest on this fidelity" in str(verdict)


def test_a_separable_verdict_has_no_entanglement_in_its_bounds():
    verdict = certify(labs.werner(0.1), shots=10_000)
    assert (verdict.status, verdict.concurrence.high, verdict.negativity.high) == ("separable", 0, 0)
    assert verdict.fidelity.high <= 0.5 and verdict.chsh.high <= 2 and verdict.p_value == 1


@pytest.mark.parametrize("values", [bell_values(0.9), {"XX": 1, "YY": 1, "ZZ": 1}])
def test_no_statistics_bound_nothing(values):
    verdict = certify(values)
    assert (verdict.fidelity.low, verdict.concurrence.high, verdict.p_value) == (0, 1, None)
    assert "physical limits" in str(verdict)
    json.dumps(verdict.as_dict(), allow_nan=False)


def test_bounds_cover_both_bit_orders():
    counts = {"ZZ": {"01": 900, "10": 100}}
    either = certify(witness.from_counts(counts), target=[0, 1, 0, 0]).fidelity
    stated = certify(witness.from_counts(counts, bit_order="left"), target=[0, 1, 0, 0]).fidelity
    assert either.low < 0.1 and 0.4 < stated.low < 0.9 < either.high


@pytest.mark.parametrize("target", ["1,0,0,1i", "[1, 0, 0, 1j]", "2 0 0 2j", np.array([[1], [0], [0], [1j]])])
def test_a_target_may_be_written_in_several_ways(target):
    verdict = certify({"XY": 0.8, "YX": 0.8, "ZZ": 0.8}, shots=12, target=target)
    assert (verdict.status, verdict.fidelity.estimate) == ("entangled", pytest.approx(0.85))


@pytest.mark.parametrize("target", ["", "phi", "0,0,0,0", [1, 0, 0], np.eye(4), [1, 0, 0, np.nan], {"XX": 1}])
def test_a_bad_target_is_named(target):
    with pytest.raises(ValueError, match=r"target is .*four amplitudes"):
        certify({"XX": 1}, target=target)


def test_a_verdict_can_be_pickled_before_its_figures_are_read():
    verdict = certify(bell_values(0.9), shots=100)
    assert pickle.loads(pickle.dumps(verdict)).as_dict() == verdict.as_dict()
