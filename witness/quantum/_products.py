"""Product states by their Bloch vectors a and b, in NumPy alone.

With a 1 put before each vector, the value of the observable with letters i and j of IXYZ is a_i b_j.
"""

from collections.abc import Sequence

import numpy as np

_STARTS, _SWEEPS = 16, 100


def letters(observables: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The position in IXYZ of each observable's first letter, and of its second."""
    first, second = (np.array(["IXYZ".index(name[side]) for name in observables]) for side in (0, 1))
    return first, second


def random_pure(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Pure states of one qubit, uniform on the sphere, as (*shape, 4) rows of 1, x, y, z."""
    vectors = rng.standard_normal((*shape, 3))
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.concatenate([np.ones((*shape, 1)), vectors], axis=-1)


def product_misfit(values: np.ndarray, observables: Sequence[str]) -> np.ndarray:
    """For each row of `values`, the largest error of the nearest product state found, pure or mixed.

    This is least squares from several starts, by projected gradient steps on a and on b in turn.
    """
    sides, rng = letters(observables), np.random.default_rng(0)
    vectors = list(random_pure(rng, 2, _STARTS, 1).repeat(len(values), axis=2))
    for side in (0, 1) * _SWEEPS:
        own, other = vectors[side], vectors[1 - side][..., sides[1 - side]]
        spread = np.eye(4)[sides[side], 1:]
        gradient = ((own[..., sides[side]] * other - values) * other) @ spread
        moved = own[..., 1:] - gradient / ((other**2 @ spread).max(-1, keepdims=True) + 1e-9)
        own[..., 1:] = moved / np.maximum(np.linalg.norm(moved, axis=-1, keepdims=True), 1)
    return abs(vectors[0][..., sides[0]] * vectors[1][..., sides[1]] - values).max(-1).min(0)
