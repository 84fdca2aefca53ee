"""Initial weights, and the record that tells whether a layer still has them."""

from typing import NamedTuple

import numpy as np

from jaxkan._arrays import Array, namespace

# Random layers scramble their input more with each one. Beyond this many, gradients no longer find it.
SHALLOW = 4


class Origin(NamedTuple):
    new: bool  # whether the weights are still the random ones, which `fit` may scale to the data
    own_knots: bool  # whether the user has chosen the knots


def initial_weight(noise: Array) -> Array:
    """Weights from standard normal `noise` of their shape: smooth edges whose sum has a scale near 1."""
    _, inputs, features = noise.shape
    # A line, a parabola and a cubic, since independent coefficients would make fine grids rough.
    along = np.linspace(-1, 1, features - 1, dtype=noise.dtype)
    shapes = 0.5 * along, 0.3 * (2 * along**2 - 1), 0.1 * along**3
    spline = sum(noise[..., n : n + 1] * shape for n, shape in zip(range(features - 1), shapes, strict=False))
    return namespace(noise).concatenate([spline, 0.5 * noise[..., -1:]], axis=-1) * inputs**-0.5


def passes_on(weight: Array, products: tuple[int, ...], index: int, depth: int) -> Array:
    """Initial weights for layer `index` of `depth`. A deep network's inner layers begin near the identity.

    Each sum then takes one input along a line, as in a residual network, and its random edges are so
    small that all layers together add about as much as one would.
    """
    if depth <= SHALLOW or index in (0, depth - 1) or products:
        return weight
    sums, inputs, features = weight.shape
    line = np.append(np.linspace(-1, 1, features - 1), 0)
    through = np.arange(sums)[:, None] % inputs == np.arange(inputs)
    return weight / depth + (through[..., None] * line).astype(weight.dtype)


def checksum(*arrays: Array) -> Array:
    """Of the values as float32, and their places: a whole number under 2^24, which float32 holds."""
    xp = namespace(*arrays)
    bits = xp.concatenate([array.astype(np.float32).ravel() for array in arrays]).view(np.uint32)
    # Odd multipliers lose no bit, and the shift brings the high bits, which hold the sign, down.
    mixed = (bits ^ bits >> 16) * (xp.arange(1, 2 * len(bits), 2, np.uint32) * np.uint32(0x9E3779B1))
    return ((mixed ^ mixed >> 15).sum(dtype=np.uint32) >> 8).astype(np.float32)
