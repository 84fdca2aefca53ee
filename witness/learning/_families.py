"""The states that a classifier or a witness is made for: a built-in family, or the user's own."""

import dataclasses
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from witness.learning._scores import draw
from witness.quantum._pauli import FAMILIES, OBSERVABLES, OWN_FAMILY, to_paulis
from witness.quantum._ppt import is_entangled
from witness.quantum._states import States

# Of more states than this, a random choice is used.
MOST_STATES = 1_000_000
MOST_FILE_BYTES = 4 << 30
# A function is called until it has given this many states, or has been called this often.
_FUNCTION_STATES, _MOST_CALLS = 200_000, 4000
# Fewer states are too few to hold any out, so they are scored on themselves.
_FEWEST_TO_SPLIT = 100
_TENTHS = {"training": (0, 7), "validation": (7, 8), "test": (8, 10)}

Part = Literal["training", "validation", "test"]


class Labelled(NamedTuple):
    values: np.ndarray  # (n, 15)
    entangled: np.ndarray  # (n,)


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A built-in family by its name, or with `own` the user's states in random order."""

    name: str
    own: Labelled | None = None

    @property
    def varying(self) -> tuple[str, ...]:
        """The observables that are not always 0."""
        if self.own is None:
            return FAMILIES[self.name]
        return tuple(np.compress(abs(self.own.values).max(0) > 1e-6, OBSERVABLES).tolist())

    @property
    def tested_on(self) -> str:
        """What the states of the "test" part are, for a sentence."""
        if self.own is None:
            return "fresh"
        return "held-out" if len(self.own.values) >= _FEWEST_TO_SPLIT else "training"

    def draw(self, part: Part, key: jax.Array, n: int, noise: float = 0.0) -> Labelled:
        """`n` new states of a built-in family, or up to `n` of this part of the user's."""
        if self.own is None:
            return Labelled(*draw(key, n, self.name, noise))
        size = len(self.own.values)
        rows = slice(*(size * tenths // 10 for tenths in _TENTHS[part])) if size >= _FEWEST_TO_SPLIT else ...
        values, entangled = (array[rows][:n] for array in self.own)
        if noise:
            values = values + noise * np.asarray(jax.random.normal(key, values.shape), values.dtype)
        return Labelled(values, entangled)


StatesLike = str | os.PathLike[str] | ArrayLike | States | Callable[[jax.Array], ArrayLike | States] | Family


def read_family(states: StatesLike, seed: int = 0) -> Family:
    """The family that a name, a file, an array of density matrices or a function of a key stands for."""
    if isinstance(states, Family):
        return states
    if isinstance(states, str) and states in FAMILIES:
        return Family(states)
    if isinstance(states, str | os.PathLike):
        source, matrices = str(states), _matrices(_read_file(Path(states)), str(states))
    elif callable(states) and not hasattr(states, "full"):
        source, matrices = "the result of states(key)", _call(states, seed)
    else:
        source, matrices = "states", _matrices(states, "states")
    try:
        entangled = np.asarray(is_entangled(matrices))
    except ValueError as error:
        raise ValueError(f"In {source}, {error}") from None
    order = np.random.default_rng(seed).permutation(len(matrices))
    return Family(OWN_FAMILY, Labelled(to_paulis(matrices)[order].astype(np.float32), entangled[order]))


def _read_file(path: Path) -> np.ndarray:
    if not path.is_file():
        raise ValueError(
            f"states is {str(path)!r}, which is neither a file nor a family: choose one of "
            f"{', '.join(FAMILIES)}, or name a .npy file of (n, 4, 4) density matrices."
        )
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            if sum(entry.file_size for entry in content.zip.infolist()) <= MOST_FILE_BYTES:
                arrays = {name: np.asarray(array) for name, array in content.items()}
            else:
                arrays = None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(
            f"{path} is damaged, or is no .npy or .npz file of numbers: save the (n, 4, 4) density matrices "
            "with numpy.save. Pickled objects are not read."
        ) from None
    if arrays is None:
        raise ValueError(f"{path} unpacks to over {MOST_FILE_BYTES >> 30} GiB: save it as .npy instead.")
    found = [array for array in arrays.values() if array.shape[-2:] == (4, 4)]
    if not found:
        raise ValueError(f"{path} holds no array of shape (n, 4, 4), but only {', '.join(arrays) or 'none'}.")
    return np.concatenate([array.reshape(-1, 4, 4) for array in found])


def _matrices(states: object, source: str) -> np.ndarray:
    """(n, 4, 4) numbers from an array, `States`, or Qiskit or QuTiP objects."""

    def plain(state: object) -> np.ndarray:
        return np.asarray(state.full() if hasattr(state, "full") else state)

    states = states.density() if isinstance(states, States) else states
    if isinstance(states, list | tuple):
        states = parts = [plain(one) for one in states]
        if len(shapes := {one.shape for one in parts}) > 1:
            raise ValueError(f"{source} mixes the shapes {sorted(shapes)}: pass only (4, 4) matrices.")
    array = plain(states)
    if array.shape[-2:] != (4, 4) or not array.size or array.dtype.kind not in "iufc":
        raise ValueError(
            f"{source} holds {array.dtype} of shape {array.shape}, but must hold density matrices of shape "
            "(n, 4, 4). For a ket, take np.outer(ket, ket.conj())."
        )
    array = array.reshape(-1, 4, 4)
    if len(array) > MOST_STATES:
        return array[np.sort(np.random.default_rng(0).choice(len(array), MOST_STATES, replace=False))]
    return array


def _call(function: Callable[[jax.Array], ArrayLike | States], seed: int) -> np.ndarray:
    """The states that a function gives for many keys. It need not be jittable."""
    parts, count = [], 0
    for key in jax.random.split(jax.random.key(seed), _MOST_CALLS):
        parts.append(_matrices(function(key), "the result of states(key)"))
        count += len(parts[-1])
        if len(parts) == 2 and len(parts[0]) > 1 and np.array_equal(parts[0], parts[1]):
            return parts[0]  # It ignores its key, and copies would be on both sides of the split.
        if count >= _FUNCTION_STATES:
            break
    return np.concatenate(parts)
