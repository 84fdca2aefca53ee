"""The one Pauli convention, in NumPy alone.

The first letter of a name acts on the first qubit, which is the left factor of the Kronecker product.
|0> is +Z, (|0> + |1>)/sqrt 2 is +X and (|0> + i|1>)/sqrt 2 is +Y. A state is

    rho = (I + sum_k v_k P_k) / 4,    v_k = Tr(rho P_k),

with P_k in the order of `OBSERVABLES`.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

CORRELATORS = ("XX", "XY", "XZ", "YX", "YY", "YZ", "ZX", "ZY", "ZZ")
OBSERVABLES = (*CORRELATORS, "XI", "YI", "ZI", "IX", "IY", "IZ")

# The observables that vary within each family of states; the others are zero.
FAMILIES = {
    "general": CORRELATORS,
    "symmetric": ("XX", "XY", "YX", "YY", "ZZ"),
    "hilbert-schmidt": OBSERVABLES,
    "bures": OBSERVABLES,
}
# What results and model files call a family that the user gave as states.
OWN_FAMILY = "user-supplied"

SINGLE = {
    "I": np.array([[1, 0], [0, 1]], complex),
    "X": np.array([[0, 1], [1, 0]], complex),
    "Y": np.array([[0, -1j], [1j, 0]], complex),
    "Z": np.array([[1, 0], [0, -1]], complex),
}
MATRICES = np.array([np.kron(SINGLE[name[0]], SINGLE[name[1]]) for name in OBSERVABLES])

# Transposing the second qubit negates its Y and nothing else.
TRANSPOSE_SIGNS = np.array([-1.0 if name[1] == "Y" else 1.0 for name in OBSERVABLES])


def check_family(family: str) -> None:
    """Refuse a name that is not in `FAMILIES`."""
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family is {family!r}, which is unknown: choose one of {', '.join(FAMILIES)}.")


def columns(observables: str | Iterable[str]) -> list[int]:
    """Positions of the named observables among the 15 Pauli values.

    Args:
        observables: Names in any letter case, as a sequence or one comma-separated string.

    Returns:
        Indices into `OBSERVABLES`, in the order given.

    Example:
        >>> columns("ZZ,xy")
        [8, 1]
    """
    names = observables.replace(",", " ").split() if isinstance(observables, str) else list(observables)
    if not names:
        raise ValueError("observables is empty: name at least one, such as XX.")
    found: list[int] = []
    for given in names:
        name = str(given).strip().upper()
        if name not in OBSERVABLES:
            raise ValueError(f"observable {given!r} is unknown: choose from {' '.join(OBSERVABLES)}.")
        if OBSERVABLES.index(name) in found:
            raise ValueError(f"observable {name} is named twice: give each one once.")
        found.append(OBSERVABLES.index(name))
    return found


def to_density(paulis: ArrayLike) -> np.ndarray:
    """Matrices (..., 4, 4) with the Pauli values (..., 15)."""
    return (np.eye(4) + np.tensordot(np.asarray(paulis), MATRICES, 1)) / 4


def to_paulis(rho: ArrayLike) -> np.ndarray:
    """Pauli values (..., 15) of Hermitian matrices (..., 4, 4)."""
    return np.einsum("kij,...ji->...k", MATRICES, np.asarray(rho)).real
