import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import witness
from witness import OBSERVABLES, certify
from witness.lab._measurements import from_values
from witness.proofs._sdp import Fit, verify
from witness.quantum._pauli import TRANSPOSE_SIGNS, to_density, to_paulis

KETS = {"H": [1, 0], "V": [0, 1], "D": [1, 1], "A": [1, -1], "R": [1, 1j], "L": [1, -1j]}
JAMES = "HH HV VV VH RH RV DV DH DR DD RD HD VD VL HL RL"
RANK_12 = "HH HV VH VV HA HL DH AH DA AL DD AA DV AV VA VL"


def projector(ket):
    return np.outer(ket, np.conj(ket)) / np.vdot(ket, ket).real


def werner(p):
    return p * projector([0, 1, -1, 0]) + (1 - p) * np.eye(4) / 4


def product(rng):
    return projector(np.kron(*rng.normal(size=(2, 2, 2)) @ [1, 1j]))


def mixed(rng, rank=4):
    return sum(projector(rng.normal(size=(4, 2)) @ [1, 1j]) for _ in range(rank)) / rank


def smallest(rho):
    return np.linalg.eigvalsh(to_density(to_paulis(rho) * TRANSPOSE_SIGNS))[0]


def boundary(rng):
    rho = mixed(rng, 1)
    return to_density(to_paulis(rho) / (1 - 4 * smallest(rho)))


def named(rho, names=OBSERVABLES):
    return {name: value for name, value in zip(OBSERVABLES, to_paulis(rho), strict=True) if name in names}


def measured(rng, values, shots):
    return {
        name: 2 * rng.binomial(shots, np.clip((1 + v) / 2, 0, 1)) / shots - 1 for name, v in values.items()
    }


def photon_means(rho, labels, total):
    kets = {label: np.kron(KETS[label[0]], KETS[label[1]]) for label in labels.split()}
    return {label: round(total * np.trace(projector(ket) @ rho).real) for label, ket in kets.items()}


def least_on_products(operator, rng):
    """An independent check of a witness: alternate exact minimisation over each qubit, from many starts."""
    tensor = operator.reshape(2, 2, 2, 2)
    ket = rng.normal(size=(30, 2, 2)) @ [1, 1j]
    for _ in range(60):
        values, vectors = np.linalg.eigh(np.einsum("ni,ikjl,nj->nkl", ket.conj(), tensor, ket))
        ket, tensor = vectors[..., 0], tensor.transpose(1, 0, 3, 2)
    return values[:, 0].min()


def test_the_textbook_witness():
    verdict = certify({"xx": 0.9, "ZZ": 0.8}, exact=True)
    assert verdict.status == "entangled"
    assert verdict.coefficients == pytest.approx({"II": 0.5, "XX": -0.5, "ZZ": -0.5}, abs=1e-6)
    assert (verdict.value, verdict.margin) == pytest.approx((-0.35, 0.35), abs=1e-6)
    assert verdict.confidence is None
    assert "survives an error of 0.35" in str(verdict)
    assert json.loads(json.dumps(verdict.as_dict()))["operator"]["real"][0][3] == pytest.approx(-0.5)
    assert 0.25 < certify({"XX": 0.9, "ZZ": 0.8}, shots=1000).margin < 0.33


def test_witnesses_are_witnesses_and_use_only_what_was_measured():
    rng = np.random.default_rng(0)
    found = 0
    for _ in range(20):
        rho, names = mixed(rng, 1), rng.choice(OBSERVABLES, 8, replace=False)
        verdict = certify(named(rho, names), errors=0.002)
        if verdict.status == "entangled":
            found += 1
            assert set(verdict.coefficients) <= {"II", *names}
            assert np.trace(verdict.operator @ rho).real == pytest.approx(verdict.value)
            assert verdict.value < -verdict.margin < 0 <= least_on_products(verdict.operator, rng)
    assert found >= 10


@pytest.mark.parametrize("photons", [False, True])
def test_nonsense_from_the_solver_still_gives_a_witness(photons):
    rng = np.random.default_rng(0)
    data = (
        witness.from_counts(photon_means(werner(1), JAMES, 1000))
        if photons
        else from_values(named(werner(1)), 9, 0)
    )
    for _ in range(5):
        weights, remainder = rng.normal(size=len(data.estimates)), rng.normal(size=(4, 4, 2)) @ [1, 1j]
        nonsense = Fit(1, np.zeros(16), np.zeros(0), weights, remainder, np.zeros(16))
        coefficients = verify(data, nonsense).coefficients(data)
        operator = 4 * to_density(coefficients[1:]) + (coefficients[0] - 1) * np.eye(4)
        assert least_on_products(operator, rng) >= 0


def test_complete_exact_data_agrees_with_ppt():
    rng = np.random.default_rng(0)
    for rho in [
        *(mixed(rng, rank) for rank in (1, 2, 4, 6) * 10),
        werner(1 / 3 + 1e-5),
        werner(1 / 3 - 1e-5),
    ]:
        assert certify(rho, exact=True).status == ("entangled" if smallest(rho) < 0 else "separable")
    for _ in range(10):
        assert certify(product(rng).astype(np.complex64), exact=True).status == "separable"
        assert certify(boundary(rng), exact=True).status == "separable"


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 2**32),
    st.sampled_from([product, boundary]),
    st.sets(st.sampled_from(OBSERVABLES), min_size=1),
)
def test_no_subset_of_a_separable_state_is_entangled(seed, kind, names):
    assert certify(named(kind(np.random.default_rng(seed)), names), exact=True).status in (
        "undecided",
        "separable",
    )


@pytest.mark.parametrize("shots", [1, 20, 10_000])
def test_noise_on_boundary_states_decides_nothing(shots):
    rng = np.random.default_rng(shots)
    for kind in (product, boundary) * 8:
        assert certify(measured(rng, named(kind(rng)), shots), shots=shots).status == "undecided"


@pytest.mark.parametrize("shots", [1, 5, 20, 200])
def test_intervals_cover_exactly_as_promised(shots):
    ups = np.arange(shots + 1)
    means = 2 * ups / shots - 1
    down, up = np.array([from_values({"XX": mean}, shots, None).widths(0.005) for mean in means])[..., 0].T
    for truth in np.linspace(-1, 1, 101):
        missed = (truth < means - down - 1e-12) | (truth > means + up + 1e-12)
        assert stats.binom.pmf(ups, shots, (1 + truth) / 2)[missed].sum() <= 0.01


def test_a_few_perfect_shots_prove_nothing_but_enough_do():
    assert certify({"XX": 1, "ZZ": 1}, shots=10).status == "undecided"
    assert certify({"XX": 1, "ZZ": 1}, shots=10, errors=0).status == "undecided"
    assert certify({"XX": 1, "ZZ": 1}, shots=30).status == "entangled"
    assert certify({"XX": 1, "ZZ": 1}, shots=30, confidence=1 - 1e-9).status == "undecided"


def test_a_werner_state_is_proved_from_three_settings():
    rng = np.random.default_rng(0)
    for _ in range(20):
        assert certify(measured(rng, named(werner(0.5), "XX YY ZZ"), 1000), shots=1000).status == "entangled"


def test_one_poor_value_does_not_spoil_the_good_ones():
    shots = {"XX": 10_000, "YY": 10_000, "ZZ": 10_000, "XY": 1}
    assert certify({"XX": 0.6, "YY": -0.6, "ZZ": 0.6, "XY": 1}, shots=shots).status == "entangled"


@pytest.mark.parametrize("values", [{"XX": 1.09}, {"XX": 0.71, "XZ": 0.71}, {"XX": 1.09, "ZZ": 0.1}])
@pytest.mark.parametrize(
    "statistics", [{"exact": True}, {"errors": 1e-4}, {"errors": 0.03}, {"shots": 10**6}]
)
def test_being_unphysical_is_no_evidence(values, statistics):
    assert certify(values, **statistics).status == "undecided"


def test_rounded_or_overscaled_product_states_prove_nothing():
    rng = np.random.default_rng(0)
    for _ in range(15):
        values = to_paulis(product(rng))
        assert (
            certify(values.round(2), exact=True).status
            == certify(1.09 * values, exact=True).status
            == "undecided"
        )
    assert "rounding exceeds the margin" in str(certify({"XX": 0.34, "YY": -0.34, "ZZ": 0.33}, exact=True))


def test_far_from_every_state():
    verdict = certify({"XX": 1, "YY": 1, "ZZ": 1})
    assert (verdict.status, verdict.operator) == ("inconsistent", None)
    assert "0.667" in verdict.reason and "sign" in verdict.advice
    assert certify({"XX": 95, "ZZ": 93}, errors=1).status == "inconsistent"
    assert certify({"XX": 1, "YY": 1, "ZZ": 1}, shots=3).status == "undecided"
    assert certify({"XX": 1.09, "YY": -0.98, "ZZ": 0.98}, exact=True).status == "entangled"


def test_separable_needs_all_values_and_room_for_their_errors():
    assert certify(werner(0.2), shots=10_000).status == "separable"
    assert certify(named(werner(0.2), OBSERVABLES[:14]), exact=True).status == "undecided"
    # A wrong sign of Y gives a matrix whose partial transpose is positive, though it is no state.
    assert certify(to_paulis(werner(0.4)) * TRANSPOSE_SIGNS, exact=True).status == "undecided"
    margin = certify(werner(0.2), exact=True).margin
    corners = np.random.default_rng(0).choice([-margin, margin], (2000, 15)) + to_paulis(werner(0.2))
    assert 0 <= np.linalg.eigvalsh(to_density(corners * TRANSPOSE_SIGNS)).min() < smallest(werner(0.2)) / 2


@pytest.mark.parametrize(
    ("p", "names", "outcome"), [(0.37, "XX YY ZZ", "entangled"), (0.25, OBSERVABLES, "separable")]
)
def test_following_the_advice_on_shots_decides(p, names, outcome):
    values = named(werner(p), names)
    verdict = certify(values, shots=500)
    assert verdict.status == "undecided"
    assert certify(values, shots=500 * verdict.shots_factor).status == outcome
    assert certify(values, shots=100 * verdict.shots_factor).status == "undecided"


def test_the_advised_observable_helps_more_often_than_a_random_one():
    assert certify({"XY": 0.4, "YX": 0.4}).next_observable == "ZZ"
    rng = np.random.default_rng(0)
    advised = chance = 0
    for _ in range(50):
        rho, names = mixed(rng, 1), list(rng.choice(OBSERVABLES[:9], 3, replace=False))
        if (verdict := certify(named(rho, names), exact=True)).status == "undecided":
            advised += (
                certify(named(rho, [*names, verdict.next_observable]), exact=True).status == "entangled"
            )
            chance += (
                certify(named(rho, [*names, rng.choice(verdict.missing)]), exact=True).status == "entangled"
            )
    assert advised > 1.5 * chance


def test_photon_counts_of_unknown_rate():
    rng = np.random.default_rng(0)
    for total in (30, 10_000):
        for kind in (product, boundary) * 5:
            counts = {
                label: rng.poisson(mean) for label, mean in photon_means(kind(rng), JAMES, total).items()
            }
            assert certify(witness.from_counts(counts)).status == "undecided"
    verdict = certify(witness.from_counts(photon_means(werner(0.8), JAMES, 10_000)))
    assert np.trace(verdict.operator @ werner(0.8)).real < 0 <= least_on_products(verdict.operator, rng)
    assert certify(witness.from_counts(photon_means(werner(0.1), JAMES, 10**6))).status == "separable"


def test_rank_twelve_projectors_give_a_verdict_and_what_is_missing():
    bell = certify(witness.from_counts(photon_means(werner(1), RANK_12, 10_000)))
    assert bell.status == "entangled"
    assert bell.values["XX"] == pytest.approx(-1)
    assert {"YI", "YX", "YY", "YZ"} <= set(bell.missing)
    weak = certify(witness.from_counts(photon_means(werner(0.45), RANK_12, 10_000)))
    assert (weak.status, weak.next_observable) == ("undecided", "YY")


def test_projectors_that_do_not_fix_the_rate():
    counts = {"HH": 5000, "HV": 3, "VH": 2, "DA": 4, "AD": 1, "DD": 5000}
    verdict = certify(witness.from_counts(counts))
    assert (verdict.status, verdict.values) == ("entangled", {})
    assert least_on_products(verdict.operator, np.random.default_rng(0)) >= 0
    assert certify(witness.from_counts({"HH": 5000, "HV": 0, "DD": 5000, "DA": 0})).status == "undecided"


def test_no_statistics_no_proof():
    verdict = certify({"XX": 0.032, "ZZ": 1.0})
    assert (verdict.status, verdict.confidence, verdict.operator) == ("undecided", None, None)
    assert "entangled if every value is right to 0.016" in verdict.reason
    assert verdict.needed_error == pytest.approx(0.016, abs=1e-6)
    assert "separable if every value" in certify(werner(0.2)).reason
    with pytest.raises(ValueError, match="exact is for computed states"):
        certify({"XX": 1}, shots=10, exact=True)


def test_an_error_of_zero_is_no_statistics():
    verdict = certify({"XX": 0.8, "ZZ": 1}, errors={"XX": 0.1, "ZZ": 0})
    assert verdict.status == "undecided" and "whose error is 0" in verdict.reason
    errors = {"XX": 0.01, "YY": 0.01, "ZZ": 0}
    assert certify({"XX": 0.9, "YY": -0.9, "ZZ": 1}, errors=errors).status == "entangled"


def test_objects_are_asked_for_their_dimensions():
    class Statevector:
        def dims(self):
            return (3, 5)

        def __array__(self, dtype=None, copy=None):
            return np.ones(15) / 15**0.5

    class Qobj:
        dims = ([3, 3], [1])

    for state in (Statevector(), Qobj()):
        with pytest.raises(ValueError, match=r"dimensions \(3, "):
            certify(state)


def test_objects_of_other_libraries():
    class Qobj:
        def full(self):
            return werner(0.9)

    class DensityMatrix:
        def __array__(self, dtype=None, copy=None):
            return werner(0.9)

    for state in (Qobj(), DensityMatrix(), werner(0.9).tolist(), np.array([0, 1, -1, 0]) / 2**0.5):
        assert np.trace(certify(state, exact=True).operator @ werner(0.9)).real < 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (7.5 * np.eye(4), {}, "trace 30"),
        (np.eye(9) / 9, {}, r"shape \(9, 9\)"),
        (np.triu(np.ones((4, 4))) / 4, {}, "not Hermitian"),
        (np.ones(9) / 3, {}, r"shape \(9,\)"),
        ({}, {}, "empty"),
        ({"XQ": 1}, {}, "'XQ'"),
        ({"XX": np.nan}, {}, "XX is nan"),
        ({"XX": "high"}, {}, "one real number"),
        ({"XX": 1, "ZZ": 1}, {"shots": {"XX": 10}}, "no entry for ZZ"),
        ({"XX": 1}, {"shots": 0}, "shots for XX is 0"),
        ({"XX": 1}, {"errors": -0.1}, "errors for XX is -0.1"),
        ({"XX": 1}, {"confidence": 99}, "confidence is 99"),
    ],
)
def test_bad_arguments_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        certify(data, **options)


@pytest.fixture(scope="module")
def entangled_correlators():
    rng = np.random.default_rng(0)
    t = rng.dirichlet(np.ones(4), 20_000) @ [[-1, -1, -1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]]
    t = t[np.abs(t).sum(1) > 1]
    a, b = (stats.special_ortho_group.rvs(3, len(t), random_state=rng) for _ in range(2))
    return (a * t[:, None] @ b.mT).reshape(-1, 9)


@pytest.mark.parametrize(
    ("names", "share"),
    [
        ("XX YY ZZ", 0.22),
        ("XX XY YX YY", 0.175),
        ("XX XY XZ YX YY YZ", 0.48),
        ("XX XY XZ", 0),
        (OBSERVABLES[:9], 1),
    ],
)
def test_shares_that_subsets_prove(entangled_correlators, names, share):
    assert witness.provable(entangled_correlators, names).mean() == pytest.approx(share, abs=0.015)


def test_provable_agrees_with_certify(entangled_correlators):
    rng = np.random.default_rng(0)
    for size in range(3, 9):
        chosen = rng.choice(9, size, replace=False)
        names = [OBSERVABLES[index] for index in chosen]
        rows = entangled_correlators[rng.choice(5000, 12)]
        slow = [
            certify(dict(zip(names, row[chosen], strict=True)), exact=True).status == "entangled"
            for row in rows
        ]
        assert witness.provable(rows, names).tolist() == slow
    products = np.array([to_paulis(product(rng))[:9] for _ in range(500)], np.float32)
    assert not witness.provable(products).any()
    with pytest.raises(ValueError, match="XI"):
        witness.provable(products, "XX,XI")
