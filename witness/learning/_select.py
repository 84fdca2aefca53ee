"""Which correlators to measure, on the general family.

Local rotations permute the rows and the columns of the correlation matrix, and swapping the qubits
transposes it. So only a subset's pattern matters, and the 511 subsets fall into 25 classes.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from flax import nnx

import jaxkan
from witness.learning._scores import draw, score
from witness.learning._train import Batch, default_batch, local_mesh, stream
from witness.proofs._provable import provable
from witness.quantum._pauli import CORRELATORS, columns

Subset = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The best sets of one size.

    Attributes:
        measurements: The size.
        for_accuracy: The set on which a KAN classifies best.
        accuracy: That KAN's accuracy on fresh states of the general family.
        for_proof: The set that proves most states entangled; of equals, the more accurate.
        proved: The share of entangled states that its exact values prove entangled.
    """

    measurements: int
    for_accuracy: tuple[str, ...]
    accuracy: float
    for_proof: tuple[str, ...]
    proved: float


@functools.cache
def pattern(subset: Subset) -> Subset:
    """The first member of the subset's class."""
    cells, orders = [divmod(index, 3) for index in subset], list(itertools.permutations(range(3)))
    return min(
        tuple(sorted(3 * rows[cell[flip]] + cols[cell[1 - flip]] for cell in cells))
        for rows, cols, flip in itertools.product(orders, orders, (0, 1))
    )


def classes(available: Sequence[int], sizes: Iterable[int]) -> list[Subset]:
    """One subset of `available` from each class."""
    found: dict[Subset, Subset] = {}
    for size in sizes:
        for subset in itertools.combinations(sorted(available), size):
            found.setdefault(pattern(subset), subset)
    return list(found.values())


def _masked(rows: int, mask: jax.Array, key: jax.Array) -> Batch:
    """A batch of the general family, with the correlators outside the mask set to 0."""
    return stream(CORRELATORS, "general", 0.0, rows)(key, mask)


def _accuracies(
    subsets: Sequence[Subset], hidden: Sequence[int], steps: int, states: int, seed: int
) -> list[float]:
    # Every model takes all nine columns with some set to 0, so that one program trains them all.
    masks = [np.isin(np.arange(9), subset).astype(np.float32) for subset in subsets]
    batches = functools.partial(_masked, default_batch())
    results = jaxkan.fit_many(
        [jaxkan.KAN([9, *hidden, 1], grid=3, rngs=nnx.Rngs(seed))] * len(masks),
        [jax.tree_util.Partial(batches, mask) for mask in masks],
        seeds=[seed] * len(masks),
        loss="binary",
        steps=steps,
        mesh=local_mesh(),
    )
    x, y = draw(jax.random.key(seed), states)
    logits = (
        jaxkan.predict(result.model, x[:, :9] * mask) for result, mask in zip(results, masks, strict=True)
    )
    return [score(values, y)["accuracy"] for values in logits]


def select(
    observables: str | Iterable[str] = CORRELATORS,
    *,
    measurements: int | None = None,
    quick: bool = False,
    seed: int = 0,
) -> list[Choice]:
    """For each number of measurements, the best correlators for accuracy and for proof.

    A small KAN is trained for each class of subsets. The best of each size is then trained again,
    larger, and scored on new states.

    Args:
        observables: The correlators that can be measured.
        measurements: Only this number of them.
        quick: Train briefly and score on few states.
        seed: Of the states and the models.
    """
    available = [index for index in columns(observables) if index < len(CORRELATORS)]
    if not available:
        raise ValueError("observables holds no correlator, and the other values are 0 in the general family.")
    if measurements is not None and not 1 <= measurements <= len(available):
        raise ValueError(
            f"measurements is {measurements}, but there are {len(available)} correlators to choose from."
        )
    sizes = range(1, len(available) + 1) if measurements is None else [measurements]
    subsets, scale = classes(available, sizes), 10 if quick else 1
    rough = dict(
        zip(subsets, _accuracies(subsets, (16, 8), 2500 // scale, 200_000 // scale, seed), strict=True)
    )
    x, y = draw(jax.random.key(seed), 200_000 // scale)
    entangled = x[y][: 20_000 // scale, :9]
    proved = {subset: float(provable(entangled, _names(subset)).mean()) for subset in subsets}
    by_size = [[subset for subset in subsets if len(subset) == size] for size in sizes]
    best = [max(group, key=rough.__getitem__) for group in by_size]
    surest = [max(group, key=lambda subset: (proved[subset], rough[subset])) for group in by_size]
    final = _accuracies(best, (48, 24), 7000 // scale, 1_000_000 // scale**2, seed + 1)
    return [
        Choice(len(first), _names(first), accuracy, _names(second), proved[second])
        for first, accuracy, second in zip(best, final, surest, strict=True)
    ]


def _names(subset: Subset) -> tuple[str, ...]:
    return tuple(CORRELATORS[index] for index in subset)
