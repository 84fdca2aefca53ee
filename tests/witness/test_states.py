import re

import jax
import numpy as np
import pytest
from scipy import stats

import witness
from witness.quantum import _states
from witness.quantum._pauli import SINGLE, to_density, to_paulis
from witness.quantum._states import rotation

N = 30_001
KEY = jax.random.key(0)


def draw(family="general", noise=0.0):
    return jax.tree.map(np.asarray, witness.sample(KEY, N, family, noise))


def same_distribution(a, b):
    return stats.ks_2samp(a, b).pvalue > 1e-4


def test_qubit_order_and_the_sign_of_y():
    ket = np.kron([1, 0], [1, 1]) / 2**0.5
    values = dict(zip(witness.OBSERVABLES, to_paulis(np.outer(ket, ket)).round(9), strict=True))
    assert {name for name, value in values.items() if value} == {"ZI", "IX", "ZX"}
    ket = np.kron([1, 1j], [0, 1]) / 2**0.5
    rho = np.outer(ket, ket.conj())
    np.testing.assert_allclose(to_paulis(rho)[witness.columns("YI,IZ,YZ")], [1, -1, -1])
    np.testing.assert_allclose(to_density(to_paulis(rho)), rho, atol=1e-15)


@pytest.mark.parametrize("family", witness.FAMILIES)
def test_states_are_physical_and_labelled_by_ppt(family):
    states = witness.sample(KEY, N, family)
    rho = np.asarray(states.density())
    np.testing.assert_allclose(rho, to_density(states.paulis), atol=2e-7)
    assert np.linalg.eigvalsh(rho).min() > -1e-6
    np.testing.assert_array_equal(states.entangled, witness.is_entangled(rho))
    varying = np.flatnonzero(np.asarray(states.paulis).any(0))
    assert varying.tolist() == witness.columns(witness.FAMILIES[family])


@pytest.mark.parametrize("family", ["general", "symmetric"])
def test_half_are_entangled_in_random_order_by_the_trace_norm_rule(family):
    states = draw(family)
    norms = np.linalg.norm(states.correlators.reshape(-1, 3, 3).astype(float), "nuc", axis=(1, 2))
    np.testing.assert_array_equal(states.entangled, norms > 1)
    assert abs(states.entangled.sum() - N / 2) < 1
    assert states.entangled[:3000].mean() == pytest.approx(0.5, abs=0.04)
    assert (states.entangled[1:] == states.entangled[:-1]).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("family", "share"), [("hilbert-schmidt", 8 / 33), ("bures", 25 / 341)])
def test_known_separable_shares(family, share):
    assert 1 - draw(family).entangled.mean() == pytest.approx(share, abs=4 * (share / N) ** 0.5)


def test_general_family_matches_the_recipe_of_the_paper():
    rng = np.random.default_rng(0)
    t = rng.dirichlet(np.ones(4), N) @ [[-1, -1, -1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]]
    a, b = (stats.special_ortho_group.rvs(3, N, random_state=rng) for _ in range(2))
    theirs, ours = a * t[:, None] @ b.mT, draw().correlators.reshape(-1, 3, 3)
    assert same_distribution(np.linalg.det(ours), np.linalg.det(theirs))
    for i, j in np.ndindex(3, 3):
        assert same_distribution(ours[:, i, j], theirs[:, i, j])
    for a, b in zip(np.linalg.svdvals(ours).T, np.linalg.svdvals(theirs).T, strict=True):
        assert same_distribution(a, b)


def test_symmetric_family_matches_rejection_sampling():
    a, b, c = points = np.random.default_rng(0).uniform(-1, 1, (3, 200_000))
    inside, entangled = 2 * np.hypot(a, b) <= 1 - c, 2 * np.hypot(a, b) > 1 + c
    states = draw("symmetric")
    for label in (False, True):
        ours = np.asarray(states.values("XX,XY,ZZ"))[states.entangled == label]
        for mine, theirs in zip(ours.T, points[:, inside & (entangled == label)], strict=True):
            assert same_distribution(mine, theirs)


def test_rotations_are_haar_and_equal_conjugation_by_unitaries():
    quaternions = np.random.default_rng(0).normal(size=(4, 20_000))
    turns = np.moveaxis(np.asarray(jax.jit(rotation)(quaternions)), -1, 0)
    # The mean projector of the first column is I/2, and the angle follows Haar's (x - sin x) / pi.
    np.testing.assert_allclose(turns[:, :, 2].mean(0), 0, atol=0.02)
    angles = np.arccos(np.clip((np.trace(turns, axis1=1, axis2=2) - 1) / 2, -1, 1))
    assert stats.kstest(angles, lambda x: (x - np.sin(x)) / np.pi).pvalue > 1e-4

    basis = np.array([SINGLE["I"], *(-1j * SINGLE[axis] for axis in "XYZ")])
    unitary = np.kron(*(np.tensordot(q / np.linalg.norm(q), basis, 1) for q in quaternions.T[:2]))
    t = np.diag([-0.7, -0.4, -0.2])
    turned = unitary @ to_density(np.pad(t.ravel(), (0, 6))) @ unitary.conj().T
    np.testing.assert_allclose(to_paulis(turned)[:9], (turns[0] @ t @ turns[1].T).ravel(), atol=1e-6)


def test_noise_touches_only_the_measured_values():
    clean, noisy = draw(), draw(noise=0.1)
    np.testing.assert_array_equal(noisy.entangled, clean.entangled)
    np.testing.assert_array_equal(noisy.exact, clean.paulis)
    noise = (noisy.paulis - clean.paulis) / 0.1
    np.testing.assert_allclose(np.cov(noise.T), np.eye(15), atol=0.04)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4


def test_sampling_inside_scan_equals_sampling_outside():
    keys = jax.random.split(KEY, 2)
    inside = jax.lax.map(lambda key: witness.sample(key, N, "symmetric"), keys)
    outside = witness.sample(keys[1], N, "symmetric")
    np.testing.assert_allclose(np.asarray(inside.paulis)[1], outside.paulis, atol=1e-6)


def test_a_key_gives_the_same_states_on_every_platform(monkeypatch):
    def on(branch):
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **ways: ways[branch](*args))
        return jax.jit(lambda key: _states._draw.__wrapped__(key, 101, "symmetric")[:2])(jax.random.key(3))

    monkeypatch.setattr(_states, "_CHUNK", 40)
    with jax.default_device(jax.devices("cpu")[0]):
        values, labels = on("cpu")
    other_values, other_labels = on("default")
    np.testing.assert_allclose(other_values, values, atol=1e-5)
    np.testing.assert_array_equal(other_labels, labels)


def test_float64_states_need_no_complex128(x64):
    sample = jax.jit(lambda key: witness.sample(key, 20_000, "bures").paulis)
    text = jax.export.export(sample, platforms=["tpu"])(jax.random.key(0)).mlir_module()
    assert "complex<f64>" not in text and "stablehlo.while" not in text
    values = witness.sample(jax.random.key(0), 2000, "hilbert-schmidt").paulis
    assert values.dtype == np.float64 and np.linalg.eigvalsh(to_density(values)).min() > -1e-14


def test_lowers_for_accelerators_and_never_calls_the_host():
    def everything(key):
        batches = [witness.sample(key, 64, family, 0.1) for family in witness.FAMILIES]
        rho = batches[0].density()
        return [batch.paulis for batch in batches], witness.is_entangled(rho), witness.min_pt_eigenvalue(rho)

    text = jax.export.export(jax.jit(everything), platforms=["cuda", "tpu"])(KEY).mlir_module()
    assert not re.findall(r"custom_call @\w*callback|stablehlo.(?:send|recv|infeed|outfeed)", text)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"family": "werner"}, "'werner'.*bures"), ({"n": -1}, "n is -1"), ({"noise": np.nan}, "noise is nan")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        witness.sample(KEY, **{"n": 4, **arguments})


@pytest.mark.parametrize(("names", "message"), [("XX,XQ", "'XQ'"), ("xx,XX", "twice"), ([], "empty")])
def test_bad_observables_are_named(names, message):
    with pytest.raises(ValueError, match=message):
        witness.columns(names)
