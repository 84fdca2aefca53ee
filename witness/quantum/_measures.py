"""Fidelity, concurrence, negativity and the CHSH value of one two-qubit state, in NumPy alone."""

import itertools
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from witness.quantum._pauli import MATRICES, OBSERVABLES, to_paulis

BELL = {
    name: np.array(ket, complex) / 2**0.5
    for name, ket in (
        ("phi+", [1, 0, 0, 1]),
        ("phi-", [1, 0, 0, -1]),
        ("psi+", [0, 1, 1, 0]),
        ("psi-", [0, 1, -1, 0]),
    )
}
FLIP = MATRICES[OBSERVABLES.index("YY")].real

# The magic basis, as columns. Its real combinations are the maximally entangled states (Hill and Wootters).
_MAGIC = np.array(list(BELL.values())).T * [1, 1j, 1j, 1]


class QuTiPObject(Protocol):
    """A `qutip.Qobj`, as far as witness uses it. Qiskit's objects convert to arrays by themselves."""

    def full(self) -> np.ndarray: ...


KetLike = str | ArrayLike | QuTiPObject


def as_ket(target: object, argument: str = "target") -> np.ndarray:
    """A unit vector (4,), from a Bell state's name, four amplitudes as text or numbers, or a QuTiP ket."""
    given = target
    try:
        if isinstance(target, str):
            text = target.strip().lower().replace("φ", "phi").replace("ψ", "psi").replace("\u2212", "-")
            if text in BELL:
                return BELL[text]
            parts = text.strip("[]").replace("i", "j")
            target = [complex(part.replace(" ", "")) for part in parts.split("," if "," in parts else None)]
        ket = np.asarray(target.full() if hasattr(target, "full") else target, complex)
    except (TypeError, ValueError):
        ket = np.zeros(0)
    if ket.shape not in ((4,), (4, 1)) or not 0 < np.linalg.norm(ket) < np.inf:
        seen = f"an array of shape {ket.shape}" if ket.size > 4 else repr(given)
        raise ValueError(
            f"{argument} is {seen}, but it must be {', '.join(BELL)}, or the four amplitudes of "
            "00, 01, 10 and 11, such as 1,0,0,1j."
        )
    return ket.ravel() / np.linalg.norm(ket)


def ket_text(ket: np.ndarray) -> str:
    """The name of a Bell state, or else amplitudes to three decimals. `as_ket` reads either."""
    for name, bell in BELL.items():
        if abs(np.vdot(bell, ket)) ** 2 > 1 - 1e-6:
            return name
    # The first large amplitude is made positive. A unit vector of four always has one of 0.5 or more.
    rounded = (ket * np.exp(-1j * np.angle(ket[np.argmax(np.abs(ket) > 0.3)]))).round(3)
    return ",".join(
        f"{x:g}" if x.real and x.imag else f"{x.imag:g}j" if x.imag else f"{x.real:zg}" for x in rounded
    )


def projector(ket: np.ndarray) -> np.ndarray:
    return np.outer(ket, ket.conj())


def transposed(matrix: np.ndarray) -> np.ndarray:
    """The partial transpose of (..., 4, 4) on the second qubit."""
    return matrix.reshape(-1, 2, 2, 2, 2).swapaxes(2, 4).reshape(matrix.shape)


def correlations(rho: np.ndarray) -> np.ndarray:
    """(3, 3) the correlators, with the first qubit's axis as the row."""
    return to_paulis(rho)[:9].reshape(3, 3)


def aligned_correlations() -> np.ndarray:
    """(24, 3, 3) the correlations of the maximally entangled states that three Pauli settings determine.

    They are the signed permutations of determinant -1, in fours that share their settings. Bell's come first.
    """
    orders, signs = itertools.permutations(np.eye(3)), list(itertools.product((1, -1), repeat=3))
    signed = np.array([np.array(order) * sign for order in orders for sign in signs])
    return signed[np.linalg.det(signed) < 0]


def fidelity(rho: np.ndarray, ket: np.ndarray) -> float:
    """<ket| rho |ket>, with no square root."""
    return float((ket.conj() @ rho @ ket).real)


def nearest_maximal(rho: np.ndarray) -> np.ndarray:
    """The maximally entangled ket of greatest fidelity. Among equals, the first Bell state wins."""
    overlaps = (_MAGIC.conj().T @ rho @ _MAGIC).real + 1e-9 * np.diag([3, 2, 1, 0])
    return _MAGIC @ np.linalg.eigh(overlaps)[1][:, -1]


def negativity(rho: np.ndarray) -> float:
    """The size of the partial transpose's negative eigenvalue: 1/2 for a Bell state (Vidal and Werner)."""
    return max(0.0, -float(np.linalg.eigvalsh(transposed(rho))[0]))


def flip_spectrum(rho: np.ndarray) -> np.ndarray:
    """The square roots of the eigenvalues of rho YY rho* YY, largest first, for a positive matrix."""
    values, vectors = np.linalg.eigh(rho)
    root = vectors * np.sqrt(np.maximum(values, 0))
    return np.linalg.svd(root.T @ FLIP @ root, compute_uv=False)


def concurrence(rho: np.ndarray) -> float:
    """Wootters' concurrence, max(0, l1 - l2 - l3 - l4) over `flip_spectrum`. It scales with the trace."""
    return max(0.0, float(flip_spectrum(rho) @ [1, -1, -1, -1]))


def chsh(rho: np.ndarray) -> float:
    """The CHSH value at the best settings (Horodecki, Horodecki and Horodecki, 1995).

    It is 2 sqrt(s1^2 + s2^2), for the two largest singular values of the correlation matrix.
    """
    return 2 * float(np.linalg.norm(np.linalg.svd(correlations(rho), compute_uv=False)[:2]))
