"""Random two-qubit states with their labels, drawn on the device.

Inside this module the batch is the last axis, where XLA vectorises.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from witness.quantum._pauli import CORRELATORS, FAMILIES, MATRICES, OBSERVABLES, check_family, columns
from witness.quantum._ppt import has_negative_transpose, tolerance

_Tree = TypeVar("_Tree")

_HIGHEST = lax.Precision.HIGHEST
_CHUNK = 16384  # Rows that share a key. A CPU takes that many at a time, so that they stay in the cache.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class States:
    """A batch of labelled two-qubit states. It is a pytree.

    Attributes:
        paulis: (n, 15) measured values, noise included, in the order of `witness.OBSERVABLES`.
        entangled: (n,) labels of the states themselves, which noise never changes.
        exact: (n, 15) values without noise.
    """

    paulis: jax.Array
    entangled: jax.Array
    exact: jax.Array

    @property
    def correlators(self) -> jax.Array:
        """(n, 9) measured values of XX XY XZ YX YY YZ ZX ZY ZZ."""
        return self.paulis[..., : len(CORRELATORS)]

    def values(self, observables: str | Iterable[str]) -> jax.Array:
        """(n, k) measured values of the named observables, such as "XY,ZZ", in the order given."""
        return _take(self.paulis, tuple(columns(observables)))

    def density(self) -> jax.Array:
        """(n, 4, 4) density matrices of the states themselves, without noise."""
        return _density(self.exact)


def sample(key: jax.Array, n: int, family: str = "general", noise: float | jax.Array = 0.0) -> States:
    """Draw labelled two-qubit states. With `n` and `family` static it works inside `jit`, `scan` and `vmap`.

    Args:
        key: A JAX random key. The same key gives the same states at every noise level and, to rounding,
            on every platform.
        n: The number of states.
        family: "general" is a uniform X-state turned by two local Haar unitaries. "symmetric" is uniform
            within each class on the states with XX = YY, XY = -YX and ZZ. Both are half entangled, in
            random order. "hilbert-schmidt" and "bures" are those measures on all states; 8/33 and 25/341
            of them are separable.
        noise: The standard deviation of Gaussian noise added to each of the 15 values.

    Returns:
        `States`, in JAX's default float dtype.

    Example:
        >>> states = sample(jax.random.key(0), 1000)
        >>> states.correlators.shape, int(states.entangled.sum())
        ((1000, 9), 500)
    """
    check_family(family)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key is {key!r}, but it must be a JAX key: pass jax.random.key(seed).")
    if not isinstance(n, int | np.integer) or not 0 <= n < 2**31:
        raise ValueError(f"n is {n!r}, but it must be an integer from 0 to 2**31 - 1, and static under jit.")
    traced = isinstance(noise, jax.core.Tracer)
    if not traced and not 0 <= float(noise) < math.inf:
        raise ValueError(
            f"noise is {noise}, but it is a standard deviation: pass a finite number, 0 or more."
        )
    exact, entangled, noise_key = _draw(key, int(n), family)
    return States(_add_noise(noise_key, exact, noise) if traced or float(noise) else exact, entangled, exact)


@functools.partial(jax.jit, static_argnums=1)
def _take(paulis: jax.Array, indices: tuple[int, ...]) -> jax.Array:
    return jnp.stack([paulis[..., index] for index in indices], -1)


def _entries(paulis: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The real and the imaginary parts of the density matrices (..., 4, 4) with these Pauli values."""
    basis = MATRICES.reshape(-1, 16) / 4
    real = jnp.matmul(paulis, basis.real.astype(paulis.dtype), precision=_HIGHEST)
    imaginary = jnp.matmul(paulis, basis.imag.astype(paulis.dtype), precision=_HIGHEST)
    mixed = jnp.broadcast_to(np.eye(4, dtype=paulis.dtype).ravel() / 4, real.shape)
    shape = (*paulis.shape[:-1], 4, 4)
    return (real + mixed).reshape(shape), imaginary.reshape(shape)


@jax.jit
def _density(paulis: jax.Array) -> jax.Array:
    return lax.complex(*_entries(paulis))


@jax.jit
def _add_noise(key: jax.Array, exact: jax.Array, noise: jax.Array) -> jax.Array:
    def gaussian(key: jax.Array, like: jax.Array) -> jax.Array:
        return jax.random.normal(key, like.shape, like.dtype)

    errors = _piecewise(gaussian, key, exact.ravel())
    return exact + noise * errors.reshape(exact.shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(key: jax.Array, n: int, family: str) -> tuple[jax.Array, ...]:
    """The values, the labels, and a key for the noise."""
    class_key, state_key, noise_key = jax.random.split(key, 3)
    half = max(-(-n // 2), 1)

    def states(key: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Row i + n/2 takes the class that row i did not: exactly half of each, in random order, with no sort.
        # Each row finds its pair's coin by itself, so that a batch split over devices exchanges nothing.
        coins = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(class_key, rows % half))[:, 0]
        return _SAMPLERS[family](key, (coins % 2 == 1) ^ (rows >= half))

    return *_piecewise(states, state_key, jnp.arange(n)), noise_key


def _piecewise(function: Callable[[jax.Array, jax.Array], _Tree], key: jax.Array, rows: jax.Array) -> _Tree:
    """`function(key, rows)`, in pieces with a key for each. Only a CPU takes them one after another."""
    n = len(rows)
    if n <= _CHUNK:
        return function(key, rows)
    pieces = -(-n // _CHUNK)
    padded = jnp.concatenate([rows, rows[: -n % pieces]]).reshape(pieces, -1)
    piece = jax.jit(function)  # so that it is traced once
    results = lax.platform_dependent(
        jax.random.split(key, pieces),
        padded,
        cpu=lambda *parts: lax.map(lambda part: piece(*part), parts),
        default=jax.vmap(piece),
    )
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:n], results)


def _excess(dtype: DTypeLike) -> float:
    """How far past a trace norm of 1 an entangled state is placed, at the least.

    With maximally mixed marginals the PPT eigenvalue is (1 - trace norm) / 4. This keeps it clear of the
    tolerance band, so that the class asked for is the class that `is_entangled` finds.
    """
    return 6 * tolerance(dtype)


def rotation(quaternion: jax.Array) -> jax.Array:
    """The rotations R (3, 3, n) with U s_j U^H = sum_i R_ij s_i, where s = (X, Y, Z).

    U is w - i(xX + yY + zZ), normalised, for `quaternion` = (w, x, y, z) of shape (4, n). Gaussian
    quaternions make it Haar-distributed.
    """
    w, x, y, z = quaternion
    rows = [
        [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
    ]
    return jnp.array(rows) / (w * w + x * x + y * y + z * z)[None, None]


def _rows(values: jax.Array, family: str) -> jax.Array:
    """The family's own values (k, n) as rows (n, 15). XLA's CPU transpose would double a draw's time."""
    places = np.eye(len(OBSERVABLES), dtype=values.dtype)[columns(FAMILIES[family])]
    return jnp.matmul(values.T, places, precision=_HIGHEST)


def _general(key: jax.Array, entangled: jax.Array) -> tuple[jax.Array, jax.Array]:
    shape_key, turn_key = jax.random.split(key)
    u = jax.random.uniform(shape_key, (4, len(entangled)))
    # The gaps between three sorted uniform numbers are uniform on a simplex.
    low, high = jnp.minimum(u[0], u[1]), jnp.maximum(u[0], u[1])
    low, middle, high = jnp.minimum(low, u[2]), jnp.clip(u[2], low, high), jnp.maximum(high, u[2])
    gaps = low, middle - low, high - middle
    # Separable X-states fill the octahedron |t|_1 <= 1 and entangled ones the four corners around it. Local
    # unitaries flip any two signs of t, so one corner and two octants stand for all of them.
    least = _excess(u.dtype) / 2
    corner = [-(1 - least) * (gap + 1 - high) - least for gap in gaps]
    sign = jnp.where(u[3] < 0.5, -1, 1).astype(u.dtype)
    t = [jnp.where(entangled, outer, sign * inner) for outer, inner in zip(corner, gaps, strict=True)]
    a, b = jax.vmap(rotation)(jax.random.normal(turn_key, (2, 4, len(entangled))))
    correlators = sum((a[:, k] * t[k][None])[:, None] * b[None, :, k] for k in range(3))
    return _rows(jnp.reshape(correlators, (9, len(entangled))), "general"), entangled


def _symmetric(key: jax.Array, entangled: jax.Array) -> tuple[jax.Array, jax.Array]:
    # With r = 2 hypot(XX, XY) and c = ZZ, states fill the cone r <= 1 - c, and r > 1 + c is entangled.
    height, area, turn, side = jax.random.uniform(key, (4, len(entangled)))
    least = _excess(height.dtype)
    # At c = -depth the entangled states are a ring of area 4 depth, and the separable ones a disc.
    depth = jnp.maximum(jnp.sqrt(height), least)
    ring = jnp.maximum(jnp.sqrt((1 - depth) ** 2 + 4 * depth * area), 1 - depth + least)
    disc = jnp.cbrt(height)
    c = jnp.where(entangled, -depth, jnp.where(side < 0.5, disc - 1, 1 - disc))
    radius = jnp.where(entangled, ring, disc * jnp.sqrt(area)) / 2
    a, b = radius * jnp.cos(2 * math.pi * turn), radius * jnp.sin(2 * math.pi * turn)
    return _rows(jnp.stack([a, b, -b, a, c]), "symmetric"), entangled


def _ginibre(key: jax.Array, count: int, n: int) -> jax.Array:
    """Matrices (count, 4, 4, n) of complex Gaussians. In x64 mode too they are complex64, as a TPU needs."""
    return lax.complex(*jax.random.normal(key, (2, count, 4, 4, n)).astype(jnp.float32))


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """The matrix product of (4, 4, n) arrays, whose batch is the last axis."""
    return functools.reduce(jnp.add, (left[:, k, None] * right[None, k] for k in range(4)))


def _from_factor(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Values and labels of F F^H / Tr(F F^H), for F of shape (4, 4, n).

    The product is taken in the default float type, in which it is then a state whatever F's own rounding.
    """
    a, b = factor.real.astype(float), factor.imag.astype(float)
    # With F = a + ib, the real part of F F^H is symmetric and the imaginary part antisymmetric. So their sum
    # holds both, and each Pauli matrix reads the one that it needs.
    gram = _product(a + b, a.swapaxes(0, 1)) + _product(b - a, b.swapaxes(0, 1))
    gram = gram.reshape(16, factor.shape[-1])
    weights = (MATRICES.real + MATRICES.imag).reshape(-1, 16).astype(gram.dtype)
    paulis = (jnp.matmul(weights, gram, precision=_HIGHEST) / gram[::5].sum(0, keepdims=True)).T
    # The labels come from the rounded values, so that they agree with `is_entangled(states.density())`.
    re, im = _entries(paulis)
    lower = {(i, j): (re[:, i, j], im[:, i, j]) for i in range(4) for j in range(i + 1)}
    return paulis, has_negative_transpose(lower, (2, 2))


def _hilbert_schmidt(key: jax.Array, unused: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _from_factor(_ginibre(key, 1, len(unused))[0])


def _bures(key: jax.Array, unused: jax.Array) -> tuple[jax.Array, jax.Array]:
    # F = (1 + U) G with U Haar, which Gram-Schmidt on a second Gaussian matrix gives.
    factor, gaussian = _ginibre(key, 2, len(unused))
    unitary: list[jax.Array] = []
    for row in gaussian:
        for done in unitary:
            row = row - done * (done.conj() * row).sum(0, keepdims=True)
        unitary.append(row * lax.rsqrt((row.real**2 + row.imag**2).sum(0, keepdims=True)).astype(row.dtype))
    return _from_factor(factor + _product(jnp.stack(unitary), factor))


_SAMPLERS = {
    "general": _general,
    "symmetric": _symmetric,
    "hilbert-schmidt": _hilbert_schmidt,
    "bures": _bures,
}
