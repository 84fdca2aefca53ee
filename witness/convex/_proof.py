"""The finite check that a convex formula stays below its threshold on every separable state.

1. A separable state is a mixture of pure product states, and its values are the same mixture of theirs.
   So a convex function of the values is largest on a pure product state.
2. For Bloch vectors a and b, the values are a_i b_j, a_i and b_j. They are affine in a for fixed b, and
   in b for fixed a. So the function is convex in each vector alone.
3. If a polytope contains the unit sphere, each vector is a mixture of its vertices. So the function is at
   most its largest value on the pairs of vertices.

The vertices lie outside the sphere and are no states, which is why the formula must be convex everywhere.
"""

import functools
import math

import numpy as np

from witness.convex._formula import Terms
from witness.quantum._products import letters

# The vertices lie at most 1 / cos(pi / SIDES)^2 from the centre, so a threshold is under 0.09% too high.
SIDES = 152
DECIMALS = 3
# Rounding moves the vertices, the constants and the sums here by about 1e-15. The rest of this allowance
# covers values that were stored in float32, whose errors are about 1e-7 each.
_ROUNDING = 1e-5
_BLOCK = 4  # vertices of one sphere at a time, so that the sums stay in the cache


@functools.cache
def polytope() -> np.ndarray:
    """The vertices (n, 4) of a polytope that contains the unit ball, each with a 1 before it.

    A regular polygon around a meridian, turned about the axis, contains the ball and is the convex hull of
    the circles that its corners trace. Each circle is replaced by a regular polygon around it.
    """
    rings = []
    for angle in np.arange(1, SIDES, 2) * math.pi / SIDES:
        radius, height = np.array([math.sin(angle), math.cos(angle)]) / math.cos(math.pi / SIDES)
        count = math.ceil(SIDES * math.sin(angle)) + 1
        turns, reach = np.arange(count) * 2 * math.pi / count, radius / math.cos(math.pi / count)
        rings.append(np.broadcast_arrays(1.0, reach * np.cos(turns), reach * np.sin(turns), height))
    return np.concatenate(rings, axis=1).T


def expected_threshold(maxima: np.ndarray) -> np.ndarray:
    """About what `proven_threshold` gives for branches with these true maxima. This is no proof."""
    return np.ceil(maxima / math.cos(math.pi / SIDES) ** 4 * 10**DECIMALS) / 10**DECIMALS


def proven_threshold(terms: Terms, weights: np.ndarray) -> float:
    """A short decimal that the branch with these weights stays below on all separable states."""
    if (weights[len(terms.observables) :] < 0).any():
        raise ValueError("A branch with a negative weight on a norm is not convex.")
    # Each term is a bilinear form a^T M b of the two vertices.
    matrices = np.zeros((terms.size, 4, 4))
    matrices[:, *letters(terms.observables)] = weights[:, None] * terms.rows
    linear, absolute, squared = (matrices[part][weights[part] != 0] for part in terms.parts)
    vertices, largest = polytope(), -math.inf
    across = np.ascontiguousarray(vertices.T)
    for block in np.array_split(vertices, len(vertices) // _BLOCK):
        total = block @ linear.sum(0) @ across
        for matrix in absolute:
            total += abs(block @ matrix @ across)
        if len(squared):
            total += np.sqrt(sum((block @ matrix @ across) ** 2 for matrix in squared))
        largest = max(largest, total.max())
    return math.ceil((largest + _ROUNDING) * 10**DECIMALS) / 10**DECIMALS
