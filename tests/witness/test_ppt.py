import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import witness

N = 5000  # More than one chunk, and not a multiple of it.
SINGLET = np.outer([0, 1, -1, 0], [0, 1, -1, 0]) / 2


def ginibre_states(rng, n, size, rank):
    factor = rng.normal(size=(n, size, rank, 2)) @ [1, 1j]
    rho = factor @ factor.conj().mT
    return rho / np.trace(rho, axis1=1, axis2=2)[:, None, None]


def products(rng, n, dims):
    a, b = (ginibre_states(rng, n, size, 1) for size in dims)
    return np.einsum("nij,nkl->nikjl", a, b).reshape(n, np.prod(dims), -1)


def werner(p):
    p = np.asarray(p)[:, None, None]
    return (p * SINGLET + (1 - p) * np.eye(4) / 4).astype(complex)


def reference(rho, dims=(2, 2)):
    transposed = np.einsum("nikjl->niljk", rho.reshape(-1, *dims, *dims)).reshape(rho.shape)
    return np.linalg.eigvalsh(transposed)[:, 0]


@pytest.mark.parametrize("dims", [(2, 2), (2, 3), (3, 2)])
def test_partial_transpose_of_a_product_entry_by_entry(dims):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(size, size, 2)) @ [1, 1j] for size in dims)
    np.testing.assert_allclose(witness.partial_transpose(np.kron(a, b), dims), np.kron(a, b.T), rtol=1e-6)


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_eigenvalue_and_label_match_lapack(rank):
    rho = ginibre_states(np.random.default_rng(rank), N, 4, rank)
    truth = reference(rho)
    np.testing.assert_allclose(witness.min_pt_eigenvalue(rho), truth, atol=2e-6)
    clear = np.abs(truth) > 3e-6
    np.testing.assert_array_equal(np.asarray(witness.is_entangled(rho))[clear], truth[clear] < 0)


def test_degenerate_spectra():
    p = np.linspace(0, 1, N)
    np.testing.assert_allclose(witness.min_pt_eigenvalue(werner(p)), (1 - 3 * p) / 4, atol=2e-6)
    np.testing.assert_array_equal(witness.is_entangled(werner(p)), p > 1 / 3)


def test_pure_product_states_are_never_entangled():
    rho = products(np.random.default_rng(0), N, (2, 2))
    assert not np.any(witness.is_entangled(rho))
    np.testing.assert_allclose(witness.min_pt_eigenvalue(rho), 0, atol=1e-6)


def test_float64_has_its_own_tolerance():
    rho = np.concatenate([products(np.random.default_rng(0), 500, (2, 2)), werner([1 / 3, 1 / 3 + 1e-10])])
    with jax.enable_x64():
        assert np.flatnonzero(witness.is_entangled(rho)).tolist() == [501]
        np.testing.assert_allclose(witness.min_pt_eigenvalue(rho), reference(rho), atol=1e-14)


def test_qubit_and_qutrit():
    rng = np.random.default_rng(0)
    rho = ginibre_states(rng, 4000, 6, 6)
    np.testing.assert_allclose(witness.min_pt_eigenvalue(rho, (2, 3)), reference(rho, (2, 3)), atol=2e-6)
    assert 1 - np.mean(np.asarray(witness.is_entangled(rho, (2, 3)))) == pytest.approx(0.027, abs=0.01)
    assert not np.any(witness.is_entangled(products(rng, 4000, (2, 3)), (2, 3)))


def test_objects_are_asked_for_their_dimensions():
    [rho] = products(np.random.default_rng(0), 1, (2, 3))

    class LikeQiskit:
        def dims(self):
            return 3, 2

        def __array__(self, dtype=None, copy=None):
            return rho

    assert witness.is_entangled(rho, (3, 2))
    assert not witness.is_entangled(LikeQiskit(), (3, 2))
    assert not witness.is_entangled(types.SimpleNamespace(dims=[[2, 3], [2, 3]], full=lambda: rho))


def test_two_qutrits_get_an_eigenvalue_but_no_verdict():
    rho = ginibre_states(np.random.default_rng(0), 5, 9, 9)
    np.testing.assert_allclose(witness.min_pt_eigenvalue(rho, (3, 3)), reference(rho, (3, 3)), atol=2e-6)
    with pytest.raises(ValueError, match="only up to 2x3"):
        witness.is_entangled(np.eye(9) / 9, dims=(3, 3))


def test_gradient_and_leading_axes_under_jit():
    def smallest(p):
        return witness.min_pt_eigenvalue(p * SINGLET + (1 - p) * jnp.eye(4) / 4)

    assert jax.jit(jax.grad(smallest))(0.5) == pytest.approx(-0.75, abs=1e-5)
    rho = werner([0.1, 0.9, np.nan, 0.5, 0.2, 0.3]).reshape(2, 3, 4, 4)
    assert jax.jit(witness.is_entangled)(rho).tolist() == [[False, True, False], [True, False, False]]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (7.5 * np.eye(4), r"rho\[4999\] has trace 30"),
        (np.full((4, 4), np.nan), "NaN"),
        (np.eye(4) / 4 + np.eye(4, k=1) / 10, "not Hermitian"),
        (np.diag([1.1, -0.1, 0, 0]), "eigenvalue -0.1.*certify"),
    ],
)
def test_what_is_no_state_is_refused(matrix, message):
    rho = werner(np.zeros(N))
    rho[-1] = matrix
    with pytest.raises(ValueError, match=message):
        witness.is_entangled(rho)


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"shape \(3, 3\)"):
        witness.min_pt_eigenvalue(np.eye(3) / 3)
    with pytest.raises(ValueError, match="dims is 4"):
        witness.min_pt_eigenvalue(np.eye(4) / 4, dims=4)
