"""Initial weights, and the record that tells whether a layer still has them."""

from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array, namespace

# The most layers that are all initialised at random. Each random layer scrambles its input further, and in a
# deeper stack gradient descent no longer finds the signal.
SHALLOW = 4


class Origin(NamedTuple):
    """What has happened to a model since it was constructed.

    It decides how much `fit` may change at the start.
    """

    new: bool  # whether the weights are still the random ones, which `fit` may scale to the data
    own_knots: bool  # whether the user has chosen the knots


def initial_weight(noise: Array) -> Array:
    """Initial weights, from standard normal `noise` of their shape (sums, in, features).

    Each edge is a smooth random curve. The factor 1 / sqrt(in) keeps the size of a node near 1 at any width.
    """
    _, inputs, features = noise.shape
    # A spline is a random mix of a line, a parabola and a cubic, with less of each higher power. Independent
    # coefficients would be rough on a fine grid.
    along = np.linspace(-1, 1, features - 1, dtype=noise.dtype)
    shapes = 0.5 * along, 0.3 * (2 * along**2 - 1), 0.1 * along**3
    spline = sum(noise[..., n : n + 1] * shape for n, shape in zip(range(features - 1), shapes, strict=False))
    return namespace(noise).concatenate([spline, 0.5 * noise[..., -1:]], axis=-1) * inputs**-0.5


def passes_on(weight: Array, products: tuple[int, ...], index: int, depth: int) -> Array:
    """Initial weights for layer `index` of `depth`. A deep network's inner layers begin near the identity.

    Each sum gets one input through a straight line, like the skip connection of a residual network. The
    random edges are divided by `depth`, so that all layers together add about as much as one would.
    """
    if depth <= SHALLOW or index in (0, depth - 1) or products:
        return weight
    sums, inputs, features = weight.shape
    line = np.append(np.linspace(-1, 1, features - 1), 0)
    through = np.arange(sums)[:, None] % inputs == np.arange(inputs)
    return weight / depth + (through[..., None] * line).astype(weight.dtype)


def checksum(*arrays: Array) -> Array:
    """A hash of the arrays' float32 values and their order. It is under 2^24, so float32 holds it exactly."""
    xp = namespace(*arrays)
    bits = xp.concatenate([array.astype(np.float32).ravel() for array in arrays]).view(np.uint32)
    # Multiplying by an odd number loses no bits. The shifts mix the high bits, which hold the sign, into the
    # low ones. The constant is 2^32 over the golden ratio, rounded to a prime, as in Knuth's multiplicative
    # hashing.
    mixed = (bits ^ bits >> 16) * (xp.arange(1, 2 * len(bits), 2, np.uint32) * np.uint32(0x9E3779B1))
    return ((mixed ^ mixed >> 15).sum(dtype=np.uint32) >> 8).astype(np.float32)
